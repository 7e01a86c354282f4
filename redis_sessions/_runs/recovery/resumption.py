"""Makes a plan for a run that has lost its replica, and has ADK's Runner carry it out."""

from collections.abc import Sequence
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.agents.invocation_context import InvocationContext
from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, Session
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from ... import _adk
from ..._sessions.open_calls import is_on
from . import steps
from .callbacks import Callbacks, ResumedPlugins
from .checkpoint import Checkpoint
from .graphs import plan_graph
from .plan import CannotGoOnError, Plan
from .trail import Trail
from .trees import is_under, plan_tree

_ALREADY_STORED = "redis_sessions:already_stored"


def make_plan(
    root: Any, callbacks: Callbacks, trail: Trail, checkpoint: Checkpoint, repeatable: Sequence[str]
) -> Plan:
    """Raises CannotGoOnError. It stores nothing."""
    unanswered = trail.unanswered(returned_calls(trail, checkpoint))
    plan = Plan(trail, checkpoint, unanswered, repeatable, callbacks)
    if isinstance(root, BaseAgent):
        plan_tree(plan, root)
    else:
        plan_graph(plan, root)
    # Those of sub-agents and branches that do not go on. They come before their callers'.
    decided, plan.closing = plan.closing, []
    plan.close(plan.undecided())
    plan.closing += decided
    return plan


def returned_calls(trail: Trail, checkpoint: Checkpoint) -> set[str]:
    """The ids of the calls of agents that had finished their work."""
    ended = [e for e in checkpoint.top.walk() if e.stage == "after"] if checkpoint.top else []
    events = [e for each in ended for e in trail.since(each.entered_at) if is_under(e, each.branch)]
    return {call.id or "" for event in events for call in event.get_function_calls()}


def is_already_stored(event: Event) -> bool:
    """For a reply that is given to ADK a second time, or another event that is not to be stored."""
    return _ALREADY_STORED in (event.custom_metadata or ())


class Resumption(BasePlugin):
    """For one attempt."""

    def __init__(self, original: Runner, plan: Plan, message: types.Content | None) -> None:
        super().__init__("redis_sessions_resumption")
        self._original, self._plan = original, plan
        self._sessions = _SessionsAsAtTheStart(original.session_service, plan)
        observer, *theirs = original.plugin_manager.plugins
        has_begun = bool(plan.checkpoint.top) or any(e.author != "user" for e in plan.trail.own)
        plugins = ResumedPlugins([observer, self], theirs, plan.past_callbacks, has_begun=has_begun)
        self.runner = _adk.resuming_runner(original, self._sessions, plugins, plan.first, message)
        self._answered = {r.id for e in plan.trail.own for r in e.get_function_responses()}

    def check_it_went_to_plan(self) -> None:
        for name, _ in self._plan.replies:
            raise CannotGoOnError(f"ADK did not go on with {name}")

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """ADK has chosen an agent and its states as for the first attempt. Now it may see all."""
        ctx, plan = invocation_context, self._plan
        if ctx.session is not self._sessions.session:  # AgentTool gives its child our plugins
            return
        ctx.session_service = self._original.session_service
        for name, state in plan.agent_states.items():
            ctx.agent_states.pop(name, None)
            ctx.agent_states.update({name: state} if state else {})
        if plan.first and plan.checkpoint.top:
            ctx.agent, ctx.branch = plan.first, plan.checkpoint.top.branch
        restarted = {event.id for events in plan.restarted.values() for event in events}
        ctx.session.events += self._sessions.held_back
        # ADK passes over a node that has certain events under its path.
        for n, event in enumerate(ctx.session.events):
            if event.id in restarted or _is_repeated_output(event):
                ctx.session.events[n] = _with_path(event, "")
            elif plan.first and event.invocation_id == ctx.invocation_id and event.node_info.path:
                ctx.session.events[n] = _with_path(event, f"earlier@1/{event.node_info.path}")
        # A resumable app would act on these by itself, and might pause, or miss that a task ends.
        parts = [part for reply in plan.replies.values() for part in reply.parts or ()]
        repeated = {p.function_call.id for p in parts if p.function_call}
        for n, event in enumerate(ctx.session.events):
            if any(call.id in repeated for call in event.get_function_calls()):
                ctx.session.events[n] = event.model_copy(update={"invocation_id": ""})

    async def before_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        """ADK puts a node's input last in the history, unstored, and shows it nothing earlier."""
        branch, events = callback_context.branch, callback_context.session.events
        if not (own := self._plan.restarted.pop((agent.name, branch), None)):
            return
        inputs = [
            n
            for n, e in enumerate(events)
            if (e.author, e.invocation_id, e.branch) == ("user", "", branch)
        ]
        first = next((n for n, each in enumerate(events) if each.id == own[0].id), len(events))
        if inputs and inputs[-1] > first:
            events.insert(first, events.pop(inputs[-1]))

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: Any
    ) -> LlmResponse | None:
        key = callback_context.agent_name, callback_context.branch
        if callback_context.session is self._sessions.session and key in self._plan.replies:
            content = self._plan.replies.pop(key).model_copy(deep=True)
            return LlmResponse(content=content, custom_metadata={_ALREADY_STORED: True})
        return None

    async def before_tool_callback(
        self, *, tool: Any, tool_args: Any, tool_context: ToolContext
    ) -> Any:
        return self._plan.results.pop(tool_context.function_call_id or "", None)

    async def on_event_callback(
        self, *, invocation_context: InvocationContext, event: Event
    ) -> Event | None:
        if self._is_surplus(event):
            event.custom_metadata = {_ALREADY_STORED: True}
        if is_already_stored(event):
            return event  # which keeps it from the other plugins
        if invocation_context.session is self._sessions.session:
            self._plan.check(event)
            self._gather_output(event)
        return None

    async def after_agent_callback(
        self, *, agent: BaseAgent, callback_context: CallbackContext
    ) -> None:
        self._plan.outputs.pop((agent.name, callback_context.branch), None)

    def _is_surplus(self, event: Event) -> bool:
        """An undisturbed run would not store it."""
        results = [(r.name, r.id in self._answered) for r in event.get_function_responses()]
        is_early_end = bool(event.actions.end_of_agent) and event.author in self._plan.paused
        return is_early_end or _is_repeated_output(event) or results == [(_adk.OUTPUT_CALL, True)]

    def _gather_output(self, event: Event) -> None:
        delta = event.actions.state_delta
        for (name, branch), output in [*self._plan.outputs.items()]:
            if event.author == "user" and output.ends_at_transfer:  # or at a task's result
                del self._plan.outputs[name, branch]
            elif name == event.author and is_on(event, branch) and not event.partial:
                if (text := steps.text_of(event)) and isinstance(delta.get(output.key), str):
                    delta[output.key] = output.text = output.text + text
                ends = output.ends_at_transfer and event.actions.transfer_to_agent
                if ends or (event.content and event.is_final_response()):
                    del self._plan.outputs[name, branch]


class _SessionsAsAtTheStart(BaseSessionService):
    """For the Runner alone. It gives the session without what the run's agents have stored."""

    def __init__(self, service: BaseSessionService, plan: Plan) -> None:
        self._service, trail = service, plan.trail
        self._added = len(trail.new) + len(plan.closing)
        self._message = next((e.id for e in trail.own[:1] if e.author == "user"), None)
        self._last_before = trail.events[trail.start - 1].id if trail.start else None
        self.session: Session | None = None
        self.held_back: list[Event] = []

    async def get_session(self, **arguments: Any) -> Session | None:
        if (config := arguments.get("config")) and config.num_recent_events is not None:
            wider = {"num_recent_events": config.num_recent_events + self._added}
            arguments["config"] = config.model_copy(update=wider)
        self.session = session = await self._service.get_session(**arguments)
        if session:
            ids = [each.id for each in session.events]
            last = self._message or self._last_before
            count = ids.index(last) + 1 if last in ids else len(ids)
            session.events, self.held_back = session.events[:count], session.events[count:]
        return session

    async def append_event(self, session: Session, event: Event) -> Event:
        return (
            event if is_already_stored(event) else await self._service.append_event(session, event)
        )

    async def create_session(self, **arguments: Any) -> Session:
        return await self._service.create_session(**arguments)

    async def list_sessions(self, **arguments: Any) -> Any:
        return await self._service.list_sessions(**arguments)

    async def delete_session(self, **arguments: Any) -> None:
        await self._service.delete_session(**arguments)


def _is_repeated_output(event: Event) -> bool:
    """A resumable workflow repeats that of each node that it passes over.

    ADK 2.8 cannot resume it again, as it then takes the nodes to have ended in that order.
    """
    node = event.node_info
    is_by_workflow = f"/{event.author}@" in f"/{node.path.rpartition('/')[0]}"
    return event.output is not None and is_by_workflow and not node.output_for


def _with_path(event: Event, path: str) -> Event:
    return event.model_copy(update={"node_info": event.node_info.model_copy(update={"path": path})})
