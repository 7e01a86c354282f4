"""Leaves a whole history behind a run that is cut short."""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator

from google.adk.agents.invocation_context import InvocationContext
from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from .._common.errors import LimitExceededError, StateConflictError, StoreFullError
from .._sessions import open_calls
from .._sessions.drafts import draft
from .._sessions.service import RedisSessionService
from .model import Status
from .recovery import steps
from .recovery.trail import STATUS_KEY, Trail

logger = logging.getLogger("redis_sessions")

_STATE_REFUSED = "This call ran, but none of its changes to the state were stored{but}: {problem}"


class UnfinishedText:
    """What followers were given in partial events, and no whole event has replaced yet."""

    def __init__(self) -> None:
        self._by_speaker: dict[tuple[str, str | None], tuple[Event, list[str]]] = {}

    def add(self, event: Event) -> None:
        speaker = event.author, event.branch
        if not event.partial:
            if event.content:
                self._by_speaker.pop(speaker, None)
        elif text := steps.text_of(event):
            self._by_speaker.setdefault(speaker, (event, []))[1].append(text)

    def clear(self) -> None:
        self._by_speaker.clear()

    def events(self) -> list[Event]:
        return [
            open_calls.event_beside(
                first, types.Content(role="model", parts=[types.Part(text="".join(texts))])
            )
            for first, texts in self._by_speaker.values()
        ]


async def stop_events(
    trail: Trail, text: UnfinishedText, status: Status, context: InvocationContext | None
) -> list[Event]:
    """The unfinished text, or else an event with no content, marked as stopped."""
    if not trail.own or trail.is_overtaken or trail.is_stopped:
        return []
    # ADK gives the next message to whoever spoke last, and this must not change who that is.
    last = next((e for e in reversed(trail.events) if e.author != "user" and e.content), None)
    author = (last.actions.transfer_to_agent or last.author) if last else "user"
    marks = {"interrupted": True, "custom_metadata": {STATUS_KEY: status}}
    events = [await _as_plugins_want_it(context, e) if context else e for e in text.events()]
    events = events or [Event(invocation_id=trail.invocation_id or "", author=author)]
    return [each.model_copy(update=marks) for each in events]


def asks_a_person(result: Event) -> bool:
    return bool(
        result.actions.requested_tool_confirmations or result.actions.requested_auth_configs
    )


class Results:
    """Stores the results that ADK was holding back until their parallel calls had finished."""

    def __init__(
        self,
        service: RedisSessionService,
        context: InvocationContext,
        reload: Callable[[], Awaitable[Session]],
    ) -> None:
        self._service, self._context, self._reload = service, context, reload
        self._events: dict[str, Event] = {}
        """By call id. A retry must send the same Event, which knows what its delta was based on."""

    async def store(self, finished: list[tuple[open_calls.Call, Event]]) -> None:
        """In one write, as ADK would, so that calls which changed one key keep all their changes.

        If a call's state is refused, the model learns that too. One that is too large stays open.
        """
        calls = [call for call, result in finished if await self._prepare(call, result)]
        if len(calls) > 1:
            with contextlib.suppress(StateConflictError, StoreFullError, LimitExceededError):
                return await self._append(*(self._events[call.id] for call in calls))
        for call in calls:
            with _left_open_if_too_large(call):
                await self._store_alone(call)

    async def _prepare(self, call: open_calls.Call, result: Event) -> bool:
        if call.id not in self._events:
            event = await _as_plugins_want_it(self._context, _result_event(call, result))
            with _left_open_if_too_large(call):
                draft(event, self._service._backend.options.max_event_bytes)
                self._events[call.id] = event
        return call.id in self._events

    async def _store_alone(self, call: open_calls.Call) -> None:
        event = self._events[call.id]
        try:
            await self._append(event)
        except (StateConflictError, StoreFullError) as error:
            (real,) = event.get_function_responses()
            others = (
                each.actions.state_delta for each in self._events.values() if each is not event
            )
            shared = sorted(event.actions.state_delta.keys() & set[str]().union(*others))
            but = f", except perhaps to {shared}, which a parallel call also set" if shared else ""
            refusal = _STATE_REFUSED.format(but=but, problem=error.problem)
            told = {"result": real.response, "error": refusal}
            without_state = open_calls.response_event(
                call.event, [real.model_copy(update={"response": told})]
            )
            await self._append(without_state)

    async def _append(self, *events: Event) -> None:
        """First through the agent's own Session, which knows what each call has read."""
        try:
            await self._service._append_closing(self._context.session, [*events])
        except StateConflictError:
            raise
        except StaleSessionError:  # an append was on its way when the agent was cancelled
            await self._service._append_closing(await self._reload(), [*events])


@contextlib.contextmanager
def _left_open_if_too_large(call: open_calls.Call) -> Iterator[None]:
    try:
        yield
    except LimitExceededError as error:
        logger.warning("The result of %s could not be kept: %s", call.call.name, error)


def _result_event(call: open_calls.Call, result: Event) -> Event:
    event = open_calls.event_beside(call.event, result.content)
    # The event that would ask the person is not stored.
    asks_nobody: dict[str, object] = {
        "requested_tool_confirmations": {},
        "requested_auth_configs": {},
    }
    event.actions = result.actions.model_copy(update=asks_nobody)
    return event


async def _as_plugins_want_it(context: InvocationContext, event: Event) -> Event:
    plugins = context.plugin_manager
    changed = await plugins.run_on_event_callback(invocation_context=context, event=event)
    fields = changed.model_fields_set & {"content", "actions", "custom_metadata"} if changed else ()
    return event.model_copy(update={name: getattr(changed, name) for name in fields})
