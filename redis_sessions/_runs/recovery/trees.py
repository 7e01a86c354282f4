"""Builds, from a checkpoint and the events since, the part of an agent tree that is left to run.

ADK's own resuming needs a checkpoint event for every step, and picks the wrong agent behind a
transfer. Here each agent that was under way is replaced by a copy or a stand-in, for one entry.
"""

from collections import Counter

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event
from google.genai import types

from ... import _adk
from ..._sessions import open_calls
from ..._sessions.open_calls import Call, is_on
from . import steps
from .checkpoint import Activation, is_delegated
from .plan import CannotGoOnError, Output, Plan
from .stand_ins import Ending, Placeholder, past_its_callbacks


def plan_tree(plan: Plan, root: BaseAgent) -> None:
    names = Counter(each.name for each in _agents(root))
    if isinstance(root, LlmAgent) and any(map(_task_names, _agents(root))):
        # As ADK sets them on its way down. A transfer back up needs them, to call a task.
        root = root.clone({"mode": root.mode or "chat"})
        for caller in filter(_task_names, _agents(root)):
            caller.rerun_on_resume = True
    if not (plan.checkpoint.top or plan.trail.keeps_checkpoints):
        _check_it_needed_no_checkpoint(plan, root)
    if top := plan.checkpoint.top or _only_agent(plan, root):
        plan.checkpoint.top = top
        for name in (each.name for each in top.walk() if names[each.name] != 1):
            raise CannotGoOnError(f"the app has {names[name]} agents named {name}")
        plan.first = _Entry(plan, root, top).rest() or Placeholder(name=top.name)
        # Under a root with tasks, ADK brings an answer to its agent by the node paths of the
        # invocation's transfers. Those of a run that goes on further down are not the same.
        plan.can_wait = not _task_names(root) or plan.first.name == root.name == top.name
        for event in (each for each in plan.trail.own if each.long_running_tool_ids):
            plan.check(event)
    else:
        _plan_tasks(plan, root, plan.unanswered.open, plan.unanswered.waiting)


def _check_it_needed_no_checkpoint(plan: Plan, root: BaseAgent) -> None:
    """A run of format 1 may be inside agents that have stored no event of their own."""
    authors = [each.author for each in plan.trail.own if each.author != "user"]
    if authors:
        around = _with_those_above(root.find_agent(authors[0]))
        unknown = [each for each in around if _adk.stock_class_of(each) is not LlmAgent]
    else:  # it starts again, which only a custom agent would notice
        inside = [] if _adk.stock_class_of(root) is LlmAgent else _agents(root)
        unknown = [e for e in inside if not (_adk.stock_class_of(e) or plan.may_repeat(e.name))]
    if unknown:
        raise CannotGoOnError(f"it has no record of how far {unknown[0].name} had got")


def _only_agent(plan: Plan, root: BaseAgent) -> Activation | None:
    """With no checkpoint, the run has entered one LlmAgent at most."""
    approved = [each.event for each in plan.unanswered.open if not _task_of(root, each)]
    for event in (each for each in [*plan.trail.own, *approved] if each.author != "user"):
        agent = root.find_agent(event.author)
        if not (agent and is_delegated(agent, ["task"])):
            if not agent or is_delegated(agent) or _adk.stock_class_of(agent) is not LlmAgent:
                raise CannotGoOnError(f"it has no record of how far {event.author} had got")
            count = plan.trail.start
            return Activation(
                name=event.author, branch=event.branch, entered_at=count, stage="working"
            )
    return None


class _Entry:
    """An activation, with its agent and its events."""

    def __init__(self, plan: Plan, root: BaseAgent, activation: Activation) -> None:
        agent, branch = root.find_agent(activation.name), activation.branch
        assert agent
        self._plan, self._root, self._activation, self._agent = plan, root, activation, agent
        self._inside = [e for e in plan.trail.since(activation.entered_at) if is_under(e, branch)]
        self._own = [e for e in self._inside if e.author == agent.name and is_on(e, branch)]
        self._is_paused = any(e.long_running_tool_ids for e in self._inside)
        self._is_dropped_by_adk = activation is plan.checkpoint.top and isinstance(root, LlmAgent)
        """When it transfers. Further down, the target runs inside its source."""

    def rest(self) -> BaseAgent | None:
        """The agent that does what is left of this entry, if anything is."""
        activation, agent = self._activation, self._agent
        if activation.stage == "after":
            later = [e for e in self._plan.trail.since(activation.worked_until) if e in self._own]
            has_run = steps.has_callback_event(agent.name, later)
            return None if has_run or not self._plan.callbacks.after(agent) else self._ending()
        kind = _adk.stock_class_of(agent)
        if kind is None:
            return self._rest_of_custom()
        if activation.stage == "before" and self._plan.callbacks.before(agent):
            if any(map(steps.text_of, self._own)):  # the callback has answered in its place
                return None
            if not self._own:
                return self._reenter(agent)
        if isinstance(agent, LlmAgent):
            if agent.output_key and not agent.output_schema:
                text = "".join(map(steps.text_of, self._own))
                output = Output(agent.output_key, text, self._is_dropped_by_adk)
                self._plan.outputs.setdefault((agent.name, activation.branch), output)
            return self._ending(self._child()) if activation.children else self._rest_of_llm(agent)
        if not activation.children:
            return self._copy()
        if {each.name for each in activation.children} - {each.name for each in agent.sub_agents}:
            raise CannotGoOnError(f"the sub-agents of {agent.name} have changed")
        ways = {
            SequentialAgent: self._sequence,
            LoopAgent: self._loop,
            ParallelAgent: self._branches,
        }
        return ways[kind]()

    def _rest_of_llm(self, agent: LlmAgent) -> BaseAgent | None:
        plan, branch = self._plan, self._activation.branch
        for event in self._inside:
            if (
                event.content
                and event.branch == branch
                and event.author not in (agent.name, "user")
            ):
                raise CannotGoOnError(f"it has no record of how far {event.author} had got")
        calls, waiting = (
            [each for each in found if each.is_made_by(agent.name, branch)]
            for found in (plan.unanswered.open, plan.unanswered.waiting)
        )
        has_tasks = self._is_dropped_by_adk and _plan_tasks(plan, self._root, calls, waiting)
        if self._is_held_up(waiting):
            return None
        last = steps.last_step(
            e for e in reversed(self._inside) if e.author in (agent.name, "user")
        )
        answered = {each.name for each in last.get_function_responses()} if last else set()
        if has_tasks or (self._is_dropped_by_adk and answered & _task_names(agent)):
            plan.outputs.pop((agent.name, branch), None)
            return agent  # ADK enters it anew behind each task
        if self._own:
            plan.agent_states[agent.name] = None
        puts_off_transfer = self._is_dropped_by_adk and self._is_paused
        if not (end := plan.settle(agent, branch, self._own)):
            plan.paused.update([agent.name] * self._is_paused)
            plan.must_not_transfer = agent.name if puts_off_transfer else None
            return self._copy()
        if not (name := end.actions.transfer_to_agent):
            return self._ending()
        if puts_off_transfer:
            return None
        if not (target := self._root.find_agent(name)):
            raise CannotGoOnError(f"the app has 0 agents named {name}")
        if not self._is_dropped_by_adk:
            return self._ending(target)
        plan.outputs.pop((agent.name, branch), None)
        return target

    def _is_held_up(self, waiting: list[Call]) -> bool:
        """By a login or a sub-agent that waits. ADK then leaves, without the agent's callbacks."""
        for each in waiting:
            if sub_agent := self._agent.find_sub_agent(each.call.name or ""):
                _check_callbacks(self._plan, sub_agent, each)
                return True
        return any(
            each.call.name == _adk.CREDENTIAL_CALL and each.event in self._own for each in waiting
        )

    def _sequence(self) -> BaseAgent:
        child, later = self._child(), self._agent.sub_agents[self._child_index() + 1 :]
        if self._is_paused or not later:
            return self._ending(child)
        self._plan.agent_states[self._agent.name] = None
        return self._copy(sub_agents=[child, *later] if child else later)

    def _loop(self) -> BaseAgent:
        child, index, name = self._child(), self._child_index(), self._agent.name
        if self._is_paused or any(each.actions.escalate for each in self._inside):
            return self._ending(child)
        sub_agents, rounds = list(self._agent.sub_agents), iter([child])
        original = sub_agents[index]

        def choose(ctx: InvocationContext) -> BaseAgent | None:
            ctx.agent_states.pop(name, None)  # or a later entry into the loop would resume too
            return next(rounds, original)

        sub_agents[index] = Placeholder(name=original.name, choose=choose)
        sub_agents[index].sub_agents = original.sub_agents  # whose states each round resets
        state = {"current_sub_agent": original.name, "times_looped": self._activation.loops}
        self._plan.agent_states[name] = state
        return self._copy(sub_agents=sub_agents)

    def _branches(self) -> BaseAgent:
        rests = {each.name: each for each in self._agent.sub_agents}
        if any(each.actions.escalate and each.author in rests for each in self._inside):
            return self._ending()
        for each in self._activation.children:
            if rest := _Entry(self._plan, self._root, each).rest():
                rests[each.name] = rest
            elif self._is_paused:  # it stays, so that ADK does not record the end of all branches
                rests[each.name] = Placeholder(name=each.name)
            else:
                del rests[each.name]
        return self._copy(sub_agents=list(rests.values())) if rests else self._ending()

    def _rest_of_custom(self) -> BaseAgent:
        """Only its own code knows where it was, unless it stores that as ADK's resuming asks."""
        agent, plan = self._agent, self._plan
        if any(each.actions.end_of_agent for each in self._own):
            return self._ending()
        if states := [each for each in self._own if each.actions.agent_state is not None]:
            plan.agent_states[agent.name] = states[-1].actions.agent_state
            if later := self._inside[self._inside.index(states[-1]) + 1 :]:
                plan.restart(agent.find_sub_agent(later[0].author) or agent, later)
            return self._copy()
        calls = [call.name for each in self._inside for call in each.get_function_calls()]
        if not all(map(plan.may_repeat, [agent.name, *calls])):
            raise CannotGoOnError(f"the code of {agent.name} would run again")
        return self._reenter(agent)

    def _child(self) -> BaseAgent | None:
        return _Entry(self._plan, self._root, self._activation.children[0]).rest()

    def _child_index(self) -> int:
        names = [each.name for each in self._agent.sub_agents]
        return names.index(self._activation.children[0].name)

    def _copy(self, **changes: object) -> BaseAgent:
        self._plan.past_callbacks.append((self._agent.name, self._activation.branch))
        return self._reenter(past_its_callbacks(self._agent, **changes))

    def _ending(self, last: BaseAgent | None = None) -> BaseAgent:
        self._plan.past_callbacks.append((self._agent.name, self._activation.branch))
        return self._reenter(Ending.of(self._agent, last, is_paused=self._is_paused))

    def _reenter(self, agent: BaseAgent) -> BaseAgent:
        self._plan.reentered.append(self._activation)
        return agent


def _plan_tasks(plan: Plan, root: BaseAgent, calls: list[Call], waiting: list[Call]) -> bool:
    """Returns whether any of the calls is to a task. ADK takes an open one up again by itself."""
    for each in waiting:
        if task := _task_of(root, each):
            _check_callbacks(plan, task, each)
    tasks = [(each, task) for each in calls if (task := _task_of(root, each))]
    for each, task in tasks:
        plan.decided.add(each.id)
        inside = [event for event in plan.trail.events if each.has_led_to(event)]
        if outputs := [event.output for event in inside if event.output is not None]:
            _check_callbacks(plan, task, each)
            result = outputs[-1] if isinstance(outputs[-1], dict) else {"output": outputs[-1]}
            response = types.FunctionResponse(id=each.id, name=task.name, response=result)
            plan.closing.append(open_calls.response_event(each.event, [response]))
        else:
            plan.restart(task, inside)
    return bool(tasks)


def _check_callbacks(plan: Plan, sub_agent: BaseAgent, call: Call) -> None:
    inside = [event for event in plan.trail.own if call.has_led_to(event)]
    if inside and not plan.has_ended(sub_agent, inside):
        raise CannotGoOnError(f"the after_agent_callback of {sub_agent.name} may not have run")


def _task_of(root: BaseAgent, call: Call) -> BaseAgent | None:
    caller = root.find_agent(call.event.author)
    is_task = caller and call.call.name in _task_names(caller)
    return root.find_agent(call.call.name or "") if is_task else None


def _task_names(agent: BaseAgent) -> set[str | None]:
    return {each.name for each in agent.sub_agents if getattr(each, "mode", None) == "task"}


def _agents(root: BaseAgent) -> list[BaseAgent]:
    return [root, *(agent for each in root.sub_agents for agent in _agents(each))]


def _with_those_above(agent: BaseAgent | None) -> list[BaseAgent]:
    return [agent, *_with_those_above(agent.parent_agent)] if agent else []


def is_under(event: Event, branch: str | None) -> bool:
    return branch is None or f"{event.branch}.".startswith(f"{branch}.")
