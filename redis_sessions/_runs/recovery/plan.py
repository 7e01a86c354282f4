"""What a resumed run must do, and what becomes of the calls that were left open."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.events import Event
from google.genai import types

from ... import _adk
from ..._sessions import open_calls
from ..._sessions.open_calls import Call, Unanswered
from . import steps
from .callbacks import AgentOnBranch, Callbacks
from .checkpoint import Activation, Checkpoint
from .trail import Trail


class CannotGoOnError(Exception):
    """We cannot make sure that the run would do what it does undisturbed. The text says why."""


@dataclass
class Output:
    """An agent gathers its text in its `output_key`, also if a transfer leads back into it."""

    key: str
    text: str
    ends_at_transfer: bool


@dataclass
class Plan:
    """Filled in as each agent that was under way is looked at."""

    trail: Trail
    checkpoint: Checkpoint
    unanswered: Unanswered
    repeatable: Sequence[str]
    callbacks: Callbacks

    first: BaseAgent | None = None
    """The agent to begin with. None for the one that the run began with."""
    closing: list[Event] = field(default_factory=list)
    """To store before the run goes on."""
    reentered: list[Activation] = field(default_factory=list)
    past_callbacks: list[AgentOnBranch] = field(default_factory=list)
    """Those of the `reentered` whose callbacks before their work have run."""
    agent_states: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """In the form of ADK's own checkpoints. None forgets that of an earlier run."""
    replies: dict[AgentOnBranch, types.Content] = field(default_factory=dict)
    """For an agent's first step: a stored reply of its model, on which ADK has still to act."""
    results: dict[str, Any] = field(default_factory=dict)
    """By call id, those of the sub-agents that had finished."""
    restarted: dict[AgentOnBranch, list[Event]] = field(default_factory=dict)
    """The events of each LlmAgent that will be run from its start."""
    outputs: dict[AgentOnBranch, Output] = field(default_factory=dict)
    decided: set[str] = field(default_factory=set)
    """The ids of the open calls that are closed, or will be made again."""
    can_wait: bool = True
    """False if ADK would not find the way back to a call, once its answer comes."""
    paused: set[str] = field(default_factory=set)
    """The agents that had begun a job. A resumable app must not record their end."""
    must_not_transfer: str | None = None
    """ADK would have put off its transfer until its job's result comes. Now it would not."""

    def check(self, event: Event) -> None:
        """For each that the run is about to store."""
        if event.actions.transfer_to_agent and event.author == self.must_not_transfer:
            raise CannotGoOnError(f"{event.author} would transfer before its job's result comes")
        if event.long_running_tool_ids and not self.can_wait:
            raise CannotGoOnError(f"an answer to {event.author} might go to another agent")

    def may_repeat(self, name: str | None) -> bool:
        globs = *_adk.CONTROL_CALLS, *self.repeatable
        return any(fnmatchcase(name or "", glob) for glob in globs)

    def settle(self, agent: LlmAgent, branch: str | None, own: list[Event]) -> Event | None:
        """Decides on the agent's open calls. Gives the event that ends its work, if it has one."""
        calls = [each for each in self.undecided() if each.is_made_by(agent.name, branch)]
        last = steps.last_step(reversed(own))
        if last and agent.code_executor and steps.ends_with_code(last):
            self.closing.append(open_calls.closing_of_code(last))
            return None
        is_streamed = self.trail.is_streamed and not agent.output_schema  # whose text is its end
        if last and steps.may_be_cut_short(last, is_streamed=is_streamed):
            raise CannotGoOnError(f"the model of {agent.name} may not have finished its reply")
        # With any of these, ADK would not come back for a call.
        is_over = last is not None and steps.ends_the_work(last)
        is_over |= any(each.event.long_running_tool_ids for each in calls)
        again = [each for each in calls if not is_over and self._can_make_again(agent, each)]
        self.decided.update(each.id for each in again)
        own = own + self.close([each for each in calls if each.id not in self.decided])
        # One that an earlier run made has been approved since, and ADK makes it again by itself.
        if reply := [each.call for each in again if each.event in own] or _unsaid_output(own):
            parts = [types.Part(function_call=each) for each in reply]
            self.replies[agent.name, branch] = types.Content(role="model", parts=parts)
        if again or reply or not (last := steps.last_step(reversed(own))):
            return None
        requests = {open_calls.asked_about(each.call) for each in self.unanswered.waiting}
        if {*last.actions.requested_tool_confirmations} - requests:
            raise CannotGoOnError(f"{agent.name} was about to ask for a confirmation")
        return last if steps.ends_the_work(last) else None

    def restart(self, agent: BaseAgent, events: list[Event]) -> None:
        """For an agent that ADK or a custom agent will run from its start, whatever we do.

        An LlmAgent then goes on from its own events, as long as it is shown them.
        """
        if not isinstance(agent, LlmAgent) or not _adk.stock_class_of(agent):
            raise CannotGoOnError(f"{agent.name} would start again")
        if not (own := [each for each in events if each.author != "user"]):
            return
        if any(each.author != agent.name or each.actions.transfer_to_agent for each in own):
            raise CannotGoOnError(f"the agents under {agent.name} would start again")
        in_this_run = [each for each in own if each in self.trail.own]
        if self.callbacks.before(agent) and in_this_run and not in_this_run[0].content:
            raise CannotGoOnError(f"the before_agent_callback of {agent.name} would run again")
        branch, closed_before = own[0].branch, len(self.closing)
        last = self.settle(agent, branch, in_this_run)
        if last and (last.get_function_calls() or last.get_function_responses()):
            raise CannotGoOnError(f"{agent.name} would go on past its end")
        if last and steps.has_callback_event(agent.name, own[own.index(last) + 1 :]):
            raise CannotGoOnError(f"the after_agent_callback of {agent.name} would run again")
        if last and last.content:
            self.replies[agent.name, branch] = last.content
        self.restarted[agent.name, branch] = own + self.closing[closed_before:]

    def has_ended(self, agent: BaseAgent, events: list[Event]) -> bool:
        """For a sub-agent or a node whose work is over: whether its callbacks are too."""
        said = [n for n, each in enumerate(events) if each.content]
        has_run = steps.has_callback_event(agent.name, events[max(said, default=0) + 1 :])
        return has_run or not self.callbacks.after(agent)

    def undecided(self) -> list[Call]:
        return [each for each in self.unanswered.open if each.id not in self.decided]

    def close(self, calls: list[Call]) -> list[Event]:
        unanswered = Unanswered(calls, self.unanswered.waiting, [])
        self.decided.update(each.id for each in calls)
        self.closing += (events := open_calls.closing_events(unanswered, "interrupted"))
        return events

    def _can_make_again(self, caller: LlmAgent, each: Call) -> bool:
        sub_agent = next((a for a in caller.sub_agents if a.name == each.call.name), None)
        if not sub_agent or getattr(sub_agent, "mode", None) != "single_turn":
            return self.may_repeat(each.call.name)
        if each.event not in self.trail.own:
            raise CannotGoOnError(f"{sub_agent.name} would not find the answer that it waited for")
        inside = [event for event in self.trail.own if each.has_led_to(event)]
        if any(event.long_running_tool_ids for event in inside):
            raise CannotGoOnError(f"{sub_agent.name} would not wait for its job's result")
        outputs = [e for e in inside if e.author == sub_agent.name and e.node_info.output_for]
        if outputs and self.has_ended(sub_agent, inside):
            output = outputs[-1].output
            self.results[each.id] = steps.text_of(outputs[-1]) if output is None else output
            return True
        try:
            self.restart(sub_agent, inside)
        except CannotGoOnError:
            return False
        return True


def _unsaid_output(own: list[Event]) -> list[types.FunctionCall]:
    """With tools and an `output_schema` the model answers by a call, which ADK turns into text."""
    last = steps.last_step(reversed(own))
    ids = (
        {r.id for r in last.get_function_responses() if r.name == _adk.OUTPUT_CALL} if last else ()
    )
    return [call for event in own for call in event.get_function_calls() if call.id in ids]
