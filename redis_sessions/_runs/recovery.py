"""Reads from a session's events how far a run got, and which tool calls it left open."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.events import Event, EventActions
from google.genai import types

from .. import _adk
from .._sessions.rewinds import undone
from .request import RunRequest
from .ticket import Claim

OUTCOME_UNKNOWN = (
    "This call was {how} before its result was recorded, so its outcome is unknown: it may or may "
    "not have taken effect. Check before you repeat it."
)


class OpenCall(NamedTuple):
    """A tool call that has no result."""

    event: Event
    call: types.FunctionCall


class Trail:
    """What one run left in its session."""

    def __init__(
        self, events: list[Event], claim: Claim, request: RunRequest, invocation_id: str | None
    ) -> None:
        new = events[claim.events_before :]
        # A turn that is no run can take a lapsed lease first, so the newest events may be its own.
        is_first_ours = bool(new) and (claim.is_undisturbed or _is_message(new[0], request))
        self.invocation_id = invocation_id or (
            new[0].invocation_id if is_first_ours else request.invocation_id
        )
        # A custom agent may give its events no invocation id.
        ours = {self.invocation_id, ""} if claim.is_undisturbed else {self.invocation_id}
        self.own = [each for each in new if each.invocation_id in ours]
        self.new = new
        # A request that only resumes an invocation stores nothing before it runs a tool.
        self.has_begun = bool(new) or request.new_message is None
        self.is_overtaken = any(
            (each.content or each.actions.rewind_before_invocation_id)
            and each.invocation_id not in ours
            for each in new
        )
        # A call that a rewind has undone needs no response.
        targets = [each.actions.rewind_before_invocation_id for each in events]
        gone = undone([each.invocation_id for each in events], targets)
        self._invocation = [
            each
            for index, each in enumerate(events)
            if each.invocation_id == self.invocation_id and index not in gone
        ]

    def open_calls(self) -> list[OpenCall]:
        """Without those that wait for a person, or for the answer to a question that does."""
        unanswered = self._unanswered()
        waiting = [each.call for each in unanswered if _waits_for_person(each)]
        kept_open = {call.id for call in waiting} | set(map(_asked_about, waiting))
        return [each for each in unanswered if each.call.id not in kept_open]

    def waits_for_person(self) -> bool:
        return any(map(_waits_for_person, self._unanswered()))

    def is_finished(self, root: object) -> bool:
        """ADK would answer a second time if a finished invocation were resumed."""
        steps = self._steps()
        if not steps or not isinstance(root, BaseAgent):  # a graph resumes node by node
            return False
        done = _agent_done(steps, root)
        return done is not None and done.parent_agent is None

    def would_forget_a_call(self, root: object, repeatable: Sequence[str]) -> bool:
        """A graph runs an unfinished node from its start, and hides its calls from the model."""
        if isinstance(root, BaseAgent):
            return False
        steps = self._invocation
        finished = {each.node_info.path for each in steps if each.actions.end_of_agent}
        finished.update(path for each in steps for path in each.node_info.output_for or ())
        return any(
            not _is_repeatable(call, repeatable)
            for each in steps
            if each.node_info.path not in finished
            for call in each.get_function_calls()
        )

    def missing_checkpoints(self, root: object) -> list[Event]:
        """What ADK was about to record of agents that had finished. Without it they run again."""
        if not isinstance(root, BaseAgent):
            return []
        checkpoints = []
        for branch in dict.fromkeys(each.branch for each in self._steps()):
            steps = [each for each in self._steps() if each.branch == branch]
            done = _agent_done(steps, root)
            if done and (checkpoint := _checkpoint_after(done, steps[-1])):
                checkpoints.append(checkpoint)
        return checkpoints

    def _steps(self) -> list[Event]:
        """The events that show an agent's progress."""
        return [e for e in self.own if e.content or e.actions.end_of_agent or e.actions.agent_state]

    def _unanswered(self) -> list[OpenCall]:
        calls: dict[str | None, OpenCall] = {}
        unanswered: dict[str | None, OpenCall] = {}
        for event in self._invocation:
            for call in event.get_function_calls():
                calls[call.id] = unanswered[call.id] = OpenCall(event, call)
            for response in event.get_function_responses():
                answered = unanswered.pop(response.id, None)
                # A person's approval or login makes ADK run the tool under its first call's id.
                if answered and (tool := _asked_about(answered.call)) and tool in calls:
                    unanswered[tool] = calls[tool]
        return list(unanswered.values())


def calls_to_close(calls: Sequence[OpenCall], repeatable: Sequence[str]) -> list[OpenCall]:
    """ADK repeats parallel calls only if none of them has a result, so they are closed together."""
    unrepeatable = {id(each.event) for each in calls if not _is_repeatable(each.call, repeatable)}
    return [each for each in calls if id(each.event) in unrepeatable]


def closing_events(calls: Sequence[OpenCall], how: str) -> list[Event]:
    """One for each event that made calls, in the name of the agent that made them."""
    by_event: dict[int, list[OpenCall]] = {}
    for each in calls:
        by_event.setdefault(id(each.event), []).append(each)
    return [_closing_event(group, OUTCOME_UNKNOWN.format(how=how)) for group in by_event.values()]


def _closing_event(calls: Sequence[OpenCall], text: str) -> Event:
    responses = (
        types.FunctionResponse(id=each.call.id, name=each.call.name, response={"error": text})
        for each in calls
    )
    asking = calls[0].event
    return Event(
        invocation_id=asking.invocation_id,
        author=asking.author,
        branch=asking.branch,
        isolation_scope=asking.isolation_scope,
        node_info=asking.node_info,
        content=types.Content(
            role="user", parts=[types.Part(function_response=r) for r in responses]
        ),
    )


def _agent_done(steps: Sequence[Event], root: BaseAgent) -> BaseAgent | None:
    """The outermost agent that the last of these steps brings to an end."""
    last, said = steps[-1], [each for each in steps if each.content]
    agent = root.find_agent(last.author)
    if isinstance(agent, LlmAgent):
        # One that transfers also records its end, before the next agent has said anything.
        if not said or said[-1].actions.transfer_to_agent or said[-1].author == "user":
            return None
        if not (last.actions.end_of_agent or last.is_final_response()):
            return None
    elif not last.actions.end_of_agent:
        return None
    while agent and isinstance(agent.parent_agent, LlmAgent):
        agent = agent.parent_agent
    return agent


def _checkpoint_after(done: BaseAgent, last: Event) -> Event | None:
    parent = done.parent_agent
    where: dict[str, Any] = {"invocation_id": last.invocation_id, "branch": last.branch}
    if isinstance(parent, SequentialAgent):
        names = [each.name for each in parent.sub_agents]
        following = [*names, ""][names.index(done.name) + 1]
        actions = EventActions(agent_state={"current_sub_agent": following})
        return Event(**where, author=parent.name, actions=actions)
    if last.actions.end_of_agent and last.author == done.name:
        return None
    return Event(**where, author=done.name, actions=EventActions(end_of_agent=True))


def _is_repeatable(call: types.FunctionCall, repeatable: Sequence[str]) -> bool:
    return any(fnmatchcase(call.name or "", glob) for glob in repeatable)


def _is_message(event: Event, request: RunRequest) -> bool:
    ours, theirs = request.new_message, event.content
    return event.author == "user" and bool(ours and theirs and ours.parts == theirs.parts)


def _waits_for_person(open_call: OpenCall) -> bool:
    return open_call.call.id in (open_call.event.long_running_tool_ids or ())


def _asked_about(call: types.FunctionCall) -> str | None:
    """The id of the tool call for which ADK asked for a confirmation or a credential."""
    match call.name, call.args:
        case _adk.CONFIRMATION_CALL, {"originalFunctionCall": {"id": str(tool)}}:
            return tool
        case _adk.CREDENTIAL_CALL, {"functionCallId": str(tool)}:
            return tool
    return None
