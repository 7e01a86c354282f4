"""Leaves a whole history behind a run that is cut short."""

import logging
from collections.abc import Awaitable, Callable

from google.adk.agents.invocation_context import InvocationContext
from google.adk.errors import StaleSessionError
from google.adk.events import Event
from google.adk.sessions import Session
from google.genai import types

from .._common.errors import LimitExceededError, StateConflictError, StoreFullError
from .._sessions import open_calls
from .._sessions.service import RedisSessionService
from .model import Status
from .recovery import steps
from .recovery.trail import STATUS_KEY, Trail

logger = logging.getLogger("redis_sessions")

_STATE_REFUSED = "This call ran, but none of its changes to the state were stored: {problem}"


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

    async def store(self, call: open_calls.Call, result: Event) -> None:
        """If its state is refused, the model learns that too. One that is too large stays open."""
        if call.id not in self._events:
            event = _result_event(call, result)
            self._events[call.id] = await _as_plugins_want_it(self._context, event)
        event = self._events[call.id]
        try:
            await self._append(event)
        except (StateConflictError, StoreFullError) as error:
            (real,) = event.get_function_responses()
            told = {"result": real.response, "error": _STATE_REFUSED.format(problem=error.problem)}
            without_state = open_calls.response_event(
                call.event, [real.model_copy(update={"response": told})]
            )
            await self._append(without_state)
        except LimitExceededError as error:
            logger.warning("The result of %s could not be kept: %s", call.call.name, error)

    async def _append(self, event: Event) -> None:
        """First through the agent's own Session, which knows what each call has read."""
        try:
            await self._service._append_closing(self._context.session, [event])
        except StateConflictError:
            raise
        except StaleSessionError:  # an append was on its way when the agent was cancelled
            await self._service._append_closing(await self._reload(), [event])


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
