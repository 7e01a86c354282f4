"""Between ADK's events and A2A's messages, in the shapes that ADK's own executor gives."""

import contextlib
import hashlib
import itertools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from a2a.server.agent_execution import RequestContext
from a2a.server.context import ServerCallContext
from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    SendMessageRequest,
    SendMessageResponse,
    Task,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)
from google.adk.a2a.converters.event_converter import convert_event_to_a2a_message
from google.adk.a2a.converters.request_converter import convert_a2a_request_to_agent_run_request
from google.adk.events import Event
from google.genai import types
from google.protobuf.json_format import MessageToDict, ParseDict

from ..._common.caller import current_caller
from ..._runs import task_store
from ..._runs.request import RunRequest
from ..._runs.task_store import WAITING, StoredTask, TaskTurn
from ..._sessions import open_calls
from .. import error_text
from ..bodies import public_event, until_next_message

ANONYMOUS = "A2A_USER_"
"""Without a login, ADK's user for a context is this and the context's id."""

_METADATA = {
    *("invocation_id", "author", "branch", "error_code", "actions"),
    *("grounding_metadata", "custom_metadata", "usage_metadata"),
}


def state_of(state: task_store.TaskState) -> TaskState:
    value: TaskState = getattr(TaskState, f"TASK_STATE_{state.upper()}")
    return value


def request_in(params: SendMessageRequest, max_llm_calls: int | None) -> RunRequest:
    copy = SendMessageRequest()  # to which the SDK adds ids of its own
    copy.CopyFrom(params)
    converted = convert_a2a_request_to_agent_run_request(RequestContext(ServerCallContext(), copy))
    config = converted.run_config
    if config and max_llm_calls is not None:
        config.max_llm_calls = max_llm_calls
    return RunRequest(new_message=converted.new_message, run_config=config, caller=current_caller())


def fingerprint_of(message: Message) -> str:
    """Each process has its own order for a data part's fields, and so for the converted part's."""
    parts = Message(parts=message.parts).SerializeToString(deterministic=True)
    return hashlib.sha256(parts).hexdigest()


def events_of(turn: TaskTurn, stretch: Sequence[Event]) -> list[Event]:
    """From its message on. Before that, a run may have closed an earlier run's calls."""
    own = [*itertools.dropwhile(lambda each: each.author != "user", stretch)]
    return until_next_message(own) if turn.events_after is None else own


def task_of(stored: StoredTask, events: Mapping[str, Sequence[Event]], run_error: str) -> Task:
    """`events` are by the id of each of its runs. `run_error` is what may be told of the last."""
    record, shown = stored.record, list[Event]()
    task = Task(id=stored.id, context_id=stored.session.session)
    for turn in record.turns:
        for index, event in enumerate(events[turn.run_id or ""]):
            shown.append(public_event(event, turn.run_id))
            if message := _message_of(shown[-1], task):
                message.message_id = (index == 0 and turn.message_id) or message.message_id
                task.history.append(message)
    app, user, session = stored.session.ids
    run_id = next((turn.run_id for turn in reversed(record.turns) if turn.run_id), None)
    task.metadata.update({"adk_app_name": app, "adk_user_id": user, "adk_session_id": session})
    task.metadata.update({"run_id": run_id} | (_ids_of(shown[-1]) if shown else {}))
    task.status.state = state_of(record.state)
    task.status.timestamp.FromMilliseconds(record.time)

    if record.state == "completed" and task.history and task.history[-1].role == Role.ROLE_AGENT:
        reply = task.history[-1]
        task.artifacts.append(Artifact(artifact_id=reply.message_id, parts=reply.parts))
    elif record.state in WAITING:
        waiting = [c for c in open_calls.waiting_for_client(shown) if record.waits_for(c.id)]
        _set_status_message(task, run_id, _parts_that_ask(waiting, task))
    elif record.state == "failed":
        error = None if record.turns[-1].has_run_failed else open_calls.last_error(shown)
        text = run_error or (error and (error.error_message or error.error_code))
        text = text or error_text.in_run(run_id or "")
        _set_status_message(task, run_id, [Part(text=text)])
    return task


def update_for(event: Event, task: Task, run_id: str) -> TaskStatusUpdateEvent | None:
    event = public_event(event, run_id)
    message = _message_of(event, task)
    if not (message or event.actions.state_delta or event.actions.artifact_delta):
        return None
    if message and event.partial:  # ADK may give it the id of the whole event
        message.message_id = str(uuid.uuid4())
    update = status_update(task, TaskStatus(state=TaskState.TASK_STATE_WORKING, message=message))
    update.status.timestamp.FromMilliseconds(int(event.timestamp * 1000))
    values = event.model_dump(mode="json", by_alias=True, exclude_none=True)
    for name in _METADATA:
        if (alias := Event.model_fields[name].alias or name) in values:
            with contextlib.suppress(Exception):  # as for a part
                update.metadata.MergeFrom(
                    _checked(Message(metadata={f"adk_{name}": values[alias]})).metadata
                )
    update.metadata.update(_ids_of(event))
    return update


def status_update(task: Task, status: TaskStatus) -> TaskStatusUpdateEvent:
    return TaskStatusUpdateEvent(
        task_id=task.id, context_id=task.context_id, status=status, metadata=task.metadata
    )


def _ids_of(event: Event) -> dict[str, Any]:
    ids = {"invocation_id": event.invocation_id, "author": event.author, "event_id": event.id}
    return {f"adk_{name}": value for name, value in ids.items()}


def _message_of(event: Event, task: Task) -> Message | None:
    given = (event.content and event.content.parts) or ()
    if not (parts := [each for part in given for each in _parts_of(part, event)]):
        return None
    role = Role.ROLE_USER if event.author == "user" else Role.ROLE_AGENT
    return _message(task, event.id, role, parts)


def _message(task: Task, id: str, role: Role, parts: Sequence[Part]) -> Message:
    return Message(
        message_id=id, task_id=task.id, context_id=task.context_id, role=role, parts=parts
    )


def _parts_of(part: types.Part, event: Event) -> Sequence[Part]:
    """One that A2A cannot hold as data must not make its task unreadable, so it goes as it is."""
    alone = event.model_copy(update={"content": types.Content(parts=[part])})
    with contextlib.suppress(Exception):  # protobuf has many, for depth, range and shape
        message = convert_event_to_a2a_message(alone)
        return _checked(message).parts if message else []
    if blob := part.inline_data:
        return [Part(raw=blob.data, media_type=blob.mime_type)]
    return [Part(text=part.model_dump_json(by_alias=True, exclude_none=True))]


def _checked(message: Message) -> Message:
    """Raises if it is nested too deeply for a reply."""
    reply = SendMessageResponse(task=Task(history=[message]))
    ParseDict(MessageToDict(reply), SendMessageResponse.FromString(reply.SerializeToString()))
    return message


def _parts_that_ask(waiting: Sequence[open_calls.Call], task: Task) -> list[Part]:
    """Those calls, with the text that came with them."""
    ids, parts = {each.id for each in waiting}, list[Part]()
    for event in {each.event.id: each.event for each in waiting}.values():
        assert event.content
        kept = [
            part
            for part in event.content.parts or ()
            if not part.function_call or part.function_call.id in ids
        ]
        asking = {"content": types.ModelContent(kept), "long_running_tool_ids": ids}
        if message := _message_of(event.model_copy(update=asking), task):
            parts += message.parts
    return parts


def _set_status_message(task: Task, run_id: str | None, parts: Sequence[Part]) -> None:
    if parts:
        task.status.message.CopyFrom(_message(task, run_id or task.id, Role.ROLE_AGENT, parts))
