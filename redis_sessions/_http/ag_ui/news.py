"""Finds what is new in a request. A page sends its whole conversation every time."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ag_ui.core import ResumeEntry, RunAgentInput, ToolMessage, UserMessage
from ag_ui_adk.utils.converters import convert_message_content_to_parts
from google.adk.events import Event
from google.genai import types

from ... import _adk
from ..._runs.page import Mark, marked_ids
from ..._sessions import open_calls
from ..._sessions.rewinds import undone


class News(NamedTuple):
    """Parts, each with the page's id for it. ADK takes answers and text in separate messages."""

    answers: list[tuple[str, types.Part]]
    text: list[tuple[str, types.Part]]


def active(events: Sequence[Event]) -> list[Event]:
    targets = [each.actions.rewind_before_invocation_id for each in events]
    gone = undone([each.invocation_id for each in events], targets)
    return [event for position, event in enumerate(events) if position not in gone]


def news_in(request: RunAgentInput, events: Sequence[Event]) -> News:
    """Raises ValueError for a message or an answer that the agent could not be given."""
    known = {*marked_ids(events), *(event.id for event in events)}
    trailing = itertools.takewhile(lambda m: m.role != "assistant", reversed(request.messages))
    new = {m.id: m for m in [*trailing][::-1] if isinstance(m, UserMessage) and m.id not in known}
    text = [(id, part) for id, message in new.items() for part in _parts_of(message)]
    return News(_answers_in(request, events), text)


def last_run_of(request: RunAgentInput, events: Sequence[Event]) -> str | None:
    """The id of the last one that stored something which the request has too."""
    ids = {m.tool_call_id if isinstance(m, ToolMessage) else m.id for m in request.messages}
    ids |= {each.interrupt_id for each in request.resume or ()}
    marks = filter(None, map(Mark.on, reversed(events)))
    return next((mark.run_id for mark in marks if not ids.isdisjoint(mark.ids)), None)


def _parts_of(message: UserMessage) -> list[types.Part]:
    parts: list[types.Part] = convert_message_content_to_parts(message.content)
    given = [] if isinstance(message.content, str) else message.content
    if len(parts) < sum(each.type != "text" or bool(each.text) for each in given):
        raise ValueError("A file in a message needs a MIME type and valid base64, or a URL")
    return parts


def _answers_in(request: RunAgentInput, events: Sequence[Event]) -> list[tuple[str, types.Part]]:
    given: dict[str, ToolMessage | ResumeEntry] = {
        each.tool_call_id: each for each in request.messages if isinstance(each, ToolMessage)
    }
    given |= {each.interrupt_id: each for each in request.resume or ()}
    if request.resume:
        calls = {call.id for event in events for call in event.get_function_calls()}
        if not calls >= {each.interrupt_id for each in request.resume}:
            raise ValueError("`resume` names an interrupt that this thread has not had")
    answered = [each for each in open_calls.waiting_for_client(active(events)) if each.id in given]
    return [
        (each.id, _answer(each.call, given[each.id]))
        for each in answered
        # ADK takes up one invocation at a time. The page sends the other results again.
        if each.event.invocation_id == answered[-1].event.invocation_id
    ]


def _answer(call: types.FunctionCall, given: ToolMessage | ResumeEntry) -> types.Part:
    value: Any
    if isinstance(given, ResumeEntry):
        value, error = given.payload, "It was cancelled" if given.status == "cancelled" else None
    else:
        value, error = _value_in(given), given.error
    if call.name == _adk.CONFIRMATION_CALL:
        response = {"confirmed": False} if error else _confirmation_in(value)
    else:
        response = value if isinstance(value, dict) else {"result": value}
        response = response | {"error": error} if error else response
    answer = types.FunctionResponse(id=call.id, name=call.name, response=response)
    return types.Part(function_response=answer)


def _value_in(message: ToolMessage) -> Any:
    if not isinstance(message.content, str):
        return [part.model_dump(mode="json", by_alias=True) for part in message.content]
    try:
        return json.loads(message.content)
    except ValueError:
        return message.content


def _confirmation_in(value: Any) -> dict[str, Any]:
    """Nothing but a plain yes lets the tool run."""
    match value:
        case bool():
            return {"confirmed": value}
        case {"confirmed": bool(confirmed)} | {"approved": bool(confirmed)}:
            payload = {"payload": value["payload"]} if "payload" in value else {}
            return {"confirmed": confirmed, **payload}
    raise ValueError('Answer a confirmation with {"confirmed": true} or {"confirmed": false}')
