"""What an end user may send. A field that is not named here is refused, so a new one is too."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from fastapi import HTTPException
from google.adk.artifacts.artifact_util import parse_artifact_uri
from google.adk.events import Event
from google.adk.sessions import BaseSessionService
from google.genai import types
from pydantic.alias_generators import to_camel

from ... import _adk
from ..._common.caller import Caller
from ..._common.limits import check_globs
from ..._runs.failed_calls import FAILED_CALLS_KEY
from ..._runs.model import AlreadyAnsweredError
from ..._runs.page import MESSAGE_KEY, PAGE_CALLS_KEY, is_page_call
from ..._runs.recovery.trail import STATUS_KEY
from ..._sessions.open_calls import Call, has_been_answered
from ..._state.secrets import is_secret
from ..._store.keys import Owner
from .refusals import forbidden, not_yours

_FREE_FIELDS = frozenset(
    {
        *("app_name", "session_id", "streaming", "on_busy", "function_call_event_id"),
        *("filename", "rewind_before_invocation_id", "thread_id", "run_id"),
        *("blob", "activity_start", "activity_end", "audio_stream_end", "partial", "close"),
    }
)
_FREE_IN_A_PART = frozenset(
    {"text", "inline_data", "media_resolution", "video_metadata", "part_metadata"}
)
_OUR_METADATA = STATUS_KEY, FAILED_CALLS_KEY, MESSAGE_KEY, PAGE_CALLS_KEY
_SHOWN_CHARACTERS = 40  # a WebSocket's reason for closing is short


def fields_in(body: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Those of a model that say something. Clients send null or an empty value for the others."""
    return {name: value for name, value in body if value or name in ("user_id", "session_id")}


class Rights:
    """Each check raises a 403. It reads nothing, except a session whose call is being answered."""

    def __init__(
        self, sessions: BaseSessionService, client_state: Iterable[str], client_tools: Iterable[str]
    ) -> None:
        self._sessions = sessions
        self._client_state = check_globs("client_state", client_state)
        self._client_tools = check_globs("client_tools", client_tools)

    async def check(
        self, caller: Caller, fields: Mapping[str, Any], *, may_be_retry: bool = False
    ) -> None:
        """`fields` are those of a request's path and body, or of a WebSocket's query and frame.

        If it `may_be_retry`, its run is left to refuse an answer that has been given before.
        """
        answers: list[types.FunctionResponse] = []
        for name, value in fields.items():
            match name:
                case "user_id":
                    if value != caller.user_id:
                        raise not_yours()
                case "state" | "state_delta":
                    self._check_state(value)
                case "new_message" | "content":
                    answers += _answers_in(value)
                case "artifact":
                    _check_file(value, fields["app_name"], caller)
                case "custom_metadata":
                    _check_metadata(value)
                case "invocation_id":
                    pass
                case _ if name not in _FREE_FIELDS:
                    raise forbidden(f"send {to_camel(name)}")
        if "invocation_id" in fields and not answers:  # its tools might run again
            raise forbidden("resume an invocation without answering one of its calls")
        if answers:
            events = await self._check_answers(
                answers, fields["app_name"], caller, fields["session_id"]
            )
            if not may_be_retry and any(has_been_answered(each.id, events) for each in answers):
                raise HTTPException(403, str(AlreadyAnsweredError()))

    async def check_message(
        self, caller: Caller, session: Owner, message: types.Content | None, *, may_be_retry: bool
    ) -> None:
        """For one that another protocol's request has been turned into."""
        fields = dict(zip(("app_name", "user_id", "session_id"), session.ids, strict=True))
        await self.check(caller, {**fields, "new_message": message}, may_be_retry=may_be_retry)

    @property
    def has_client_state(self) -> bool:
        return bool(self._client_state)

    def is_client_state(self, key: str) -> bool:
        """A wildcard does not reach a secret, such as the token that a tool will use."""
        is_listed = key in self._client_state
        return is_listed or (_matches(key, self._client_state) and not is_secret(key, None))

    def may_answer(self, waiting: Call) -> bool:
        is_own = waiting.call.name == _adk.CREDENTIAL_CALL or is_page_call(
            waiting.event, waiting.id
        )
        return is_own or _matches(_tool_of(waiting.call), self._client_tools)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        for key in state:
            if not self.is_client_state(key):
                raise forbidden(f"write the state key {_shown(key)}", "--client-state")

    async def _check_answers(
        self, answers: list[types.FunctionResponse], app: str, caller: Caller, session_id: str
    ) -> list[Event]:
        """By the stored call, as ADK goes by an answer's id. Gives the session's events."""
        session = await self._sessions.get_session(
            app_name=app, user_id=caller.user_id, session_id=session_id
        )
        calls_by_id: dict[str | None, list[tuple[Event, types.FunctionCall]]] = {}
        for event in (events := session.events if session else []):
            for call in event.get_function_calls():
                calls_by_id.setdefault(call.id, []).append((event, call))
        for answer in answers:
            calls = calls_by_id.get(answer.id, [])
            is_for_page = calls and all(is_page_call(event, call.id) for event, call in calls)
            if not (is_for_page or answer.name in (_adk.CONFIRMATION_CALL, _adk.CREDENTIAL_CALL)):
                self._check_tool(answer.name or "")
            if not calls or not all(_waits_for(answer, *each) for each in calls):
                raise forbidden("give a result for an id and a name that no waiting call has")
            for _, call in calls:
                if call.name == _adk.CONFIRMATION_CALL:
                    self._check_tool(_tool_of(call))
        return events

    def _check_tool(self, name: str) -> None:
        if not _matches(name, self._client_tools):
            raise forbidden(f"answer a call of {_shown(name)}", "--client-tool")


def _answers_in(message: types.Content) -> Iterator[types.FunctionResponse]:
    """It checks the rest of the message."""
    if message.role not in (None, "user"):
        raise forbidden("send a message in another role than the user's")
    for part in message.parts or ():
        _check_part(part, "function_response")
        if answer := part.function_response:
            if any(each.file_data for each in answer.parts or ()):
                raise _forbidden_part("file_data")
            yield answer


def _check_file(part: types.Part, app: str, caller: Caller) -> None:
    """The model would read a file's address with the app's own rights."""
    _check_part(part, "file_data")
    if part.file_data:
        if not (target := parse_artifact_uri(part.file_data.file_uri or "")):
            raise _forbidden_part("file_data")
        if (target.app_name, target.user_id) != (app, caller.user_id):
            raise not_yours()


def _check_metadata(metadata: Mapping[str, Any]) -> None:
    """ADK copies it to the agent's events, where it keeps such things as a remote agent's task."""
    for key in metadata:
        if key in _OUR_METADATA or key.startswith(_adk.METADATA_PREFIXES):
            raise forbidden(f"send the customMetadata key {_shown(key)}")


def _check_part(part: types.Part, also_allowed: str) -> None:
    for name in fields_in(part).keys() - _FREE_IN_A_PART - {also_allowed}:
        raise _forbidden_part(name)


def _forbidden_part(field: str) -> HTTPException:
    return forbidden(f"send a part with {to_camel(field)}")


def _waits_for(answer: types.FunctionResponse, event: Event, call: types.FunctionCall) -> bool:
    is_waiting = call.name in _adk.REQUEST_CALLS or call.id in (event.long_running_tool_ids or ())
    return is_waiting and call.name == answer.name


def _tool_of(call: types.FunctionCall) -> str:
    """For a confirmation, the tool that it is about."""
    is_confirmation = call.name == _adk.CONFIRMATION_CALL
    return (call.args or {})["originalFunctionCall"]["name"] if is_confirmation else call.name or ""


def _matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _shown(name: str) -> str:
    return repr(name[:_SHOWN_CHARACTERS])
