"""Turns a run's events into AG-UI's, and keeps track of the messages that the page then has."""

import base64
import itertools
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass

from ag_ui import core
from ag_ui.core import AssistantMessage, BaseEvent, Message, ReasoningMessage, ToolMessage
from ag_ui_adk import adk_events_to_messages
from google.adk.events import Event
from google.genai import types

from ..._runs.page import Mark
from ..._sessions import open_calls
from ..bodies import public_event

_Stream = tuple[str, str | None, bool]
"""An author, a branch, and whether it is of thoughts. Parallel agents stream side by side."""


@dataclass
class _OpenMessage:
    id: str
    is_thought: bool
    text: str = ""

    def whole(self) -> Message:
        kind = ReasoningMessage if self.is_thought else AssistantMessage
        return kind(id=self.id, content=self.text)


class Transcript:
    """For one request. The id of each message of a run starts with the run's id.

    So any replica can tell which of a page's messages it must replace, when it gives a run again.
    """

    def __init__(self, messages: Sequence[Message], hidden_calls: Collection[str]) -> None:
        """`messages` are those that the page has sent."""
        self._messages, self._hidden_calls = [*messages], hidden_calls
        self._open: dict[_Stream, _OpenMessage] = {}
        self._long_running: set[str] = set()
        self._may_have_old_thoughts = False

    @property
    def has_unfinished_text(self) -> bool:
        return bool(self._open)

    def without(self, run_id: str) -> Iterator[BaseEvent]:
        self._messages = [each for each in self._messages if not each.id.startswith(run_id)]
        yield from self.restart()

    def restart(self) -> Iterator[BaseEvent]:
        """Takes back the text that no whole event has confirmed."""
        yield from self.close()
        self._may_have_old_thoughts = True
        yield self._snapshot()

    def close(self) -> Iterator[BaseEvent]:
        while self._open:
            yield from _end(self._open.popitem()[1])

    def history(self, events: Sequence[Event], known: Container[str]) -> Iterator[BaseEvent]:
        """In place of the page's messages, from the first that is `known` to the thread."""
        run_id, whole = None, list[Message]()
        for event in events:
            mark = Mark.on(event)
            run_id = mark.run_id if mark else None if event.author == "user" else run_id
            whole += self._messages_in(event, run_id)
        own = [*itertools.takewhile(lambda each: each.id not in known, self._messages)]
        if len(own) < len(self._messages):  # a client leaves those that it has where they are
            self._messages = own
            has_thoughts = any(isinstance(each, ReasoningMessage) for each in whole)
            yield self._snapshot(*[_OpenMessage("none", is_thought=True)] * has_thoughts)
        self._messages = own + whole
        yield self._snapshot()

    def add(self, event: Event, run_id: str) -> Iterator[BaseEvent]:
        if event.author == "user":
            return
        if not event.partial:
            yield from self._add_whole(event, run_id)
            yield from _files_in(event)
            return
        for part in (event.content and event.content.parts) or ():
            if part.text:
                stream = event.author, event.branch, bool(part.thought)
                if stream not in self._open:
                    id = _id_of(run_id, event.id, "thought" if part.thought else "")
                    self._open[stream] = _OpenMessage(id, bool(part.thought))
                    yield from self._start(self._open[stream], event.author)
                yield from _add_text(self._open[stream], part.text)

    def _add_whole(self, event: Event, run_id: str) -> Iterator[BaseEvent]:
        messages, is_changed = self._messages_in(event, run_id), False
        streams = [(event.author, event.branch, is_thought) for is_thought in (True, False)]
        has_said = any(not isinstance(each, ToolMessage) for each in messages)
        streamed = {s[2]: self._open.pop(s) for s in streams if has_said and s in self._open}
        if True in streamed and not any(isinstance(each, ReasoningMessage) for each in messages):
            messages.insert(0, streamed[True].whole())
        for message in messages:
            if isinstance(message, ToolMessage):
                yield core.ToolCallResultEvent(
                    message_id=message.id,
                    tool_call_id=message.tool_call_id,
                    content=message.content,
                    role="tool",
                )
                continue
            assert isinstance(message, AssistantMessage | ReasoningMessage)
            is_thought, text = isinstance(message, ReasoningMessage), message.content or ""
            begun = streamed.pop(is_thought, None)
            if text and not begun:
                yield from self._start(begun := _OpenMessage(message.id, is_thought), event.author)
            if begun:
                message.id = begun.id
                if text.startswith(begun.text):
                    yield from _add_text(begun, text.removeprefix(begun.text))
                is_changed |= begun.text != text  # by a callback, say
                yield from _end(begun)
            if isinstance(message, AssistantMessage):
                yield from _calls_in(message)
        self._messages += messages
        for left in streamed.values():
            yield from _end(left)
        if is_changed or streamed:
            yield self._snapshot()

    def _messages_in(self, event: Event, run_id: str | None) -> list[Message]:
        event, mark = public_event(event, run_id), Mark.on(event)
        self._long_running |= event.long_running_tool_ids or set()
        if event.content:
            parts = event.content.parts or []
            event.content.parts = [part for part in parts if self._is_shown(part, event)]
        messages: list[Message] = adk_events_to_messages([event])
        for each in messages:
            if each.role == "user":
                each.id = mark.ids[-1] if mark and mark.ids else event.id
            else:
                kind = each.tool_call_id if each.role == "tool" else each.role
                each.id = _id_of(run_id, event.id, kind)
        return messages

    def _is_shown(self, part: types.Part, event: Event) -> bool:
        """A page takes any result as the end of its call, so one that says "not yet" is not."""
        if part.function_call:
            return part.function_call.name not in self._hidden_calls
        if not (result := part.function_response):
            return True
        actions = event.actions
        asks = result.id in (*actions.requested_tool_confirmations, *actions.requested_auth_configs)
        has_only_begun = (
            result.id in self._long_running
            and event.author != "user"
            and not open_calls.is_failure(result)
        )
        return not (asks or has_only_begun or result.name in self._hidden_calls)

    def _start(self, message: _OpenMessage, author: str) -> Iterator[BaseEvent]:
        if not message.is_thought:
            yield core.TextMessageStartEvent(message_id=message.id, role="assistant", name=author)
            return
        if self._may_have_old_thoughts:  # a client keeps them until a snapshot has a thought
            self._may_have_old_thoughts = False
            yield self._snapshot(message)
        yield core.ReasoningStartEvent(message_id=message.id)
        yield core.ReasoningMessageStartEvent(message_id=message.id, role="reasoning")

    def _snapshot(self, *more: _OpenMessage) -> BaseEvent:
        unfinished = {each.id: each.whole() for each in (*self._open.values(), *more)}.values()
        return core.MessagesSnapshotEvent(messages=[*self._messages, *unfinished])


def _id_of(run_id: str | None, event_id: str, kind: str) -> str:
    return "/".join(filter(None, (run_id, event_id, kind)))


def _add_text(message: _OpenMessage, text: str) -> Iterator[BaseEvent]:
    message.text += text
    if text and message.is_thought:
        yield core.ReasoningMessageContentEvent(message_id=message.id, delta=text)
    elif text:
        yield core.TextMessageContentEvent(message_id=message.id, delta=text)


def _end(message: _OpenMessage) -> Iterator[BaseEvent]:
    if message.is_thought:
        yield core.ReasoningMessageEndEvent(message_id=message.id)
        yield core.ReasoningEndEvent(message_id=message.id)
    else:
        yield core.TextMessageEndEvent(message_id=message.id)


def _files_in(event: Event) -> Iterator[BaseEvent]:
    """AG-UI's assistant messages hold only text."""
    for part in (event.content and event.content.parts) or ():
        if file := part.inline_data or part.file_data:
            value = file.model_dump(mode="json", by_alias=True, exclude_none=True)
            if part.inline_data:  # pydantic's alphabet is not the one that `atob` reads
                value["data"] = base64.b64encode(part.inline_data.data or b"").decode()
            yield core.CustomEvent(name="file", value=value)


def _calls_in(message: AssistantMessage) -> Iterator[BaseEvent]:
    for call in message.tool_calls or ():
        yield core.ToolCallStartEvent(
            tool_call_id=call.id, tool_call_name=call.function.name, parent_message_id=message.id
        )
        yield core.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments)
        yield core.ToolCallEndEvent(tool_call_id=call.id)
