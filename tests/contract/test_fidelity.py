import collections
import dataclasses
import datetime
import decimal
import enum
import math
import uuid

import pytest
from fastapi.openapi import models as openapi
from google.adk.auth import AuthConfig, AuthCredential, AuthCredentialTypes, OAuth2Auth
from google.adk.events import Event, EventActions
from google.adk.events.event import NodeInfo
from google.adk.events.event_actions import EventCompaction
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.genai import types
from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python
from support.helpers import SESSION, USER, event, write

from redis_sessions._sessions import drafts

pytestmark = pytest.mark.every_backend


def content(*parts):
    return types.Content(role="model", parts=list(parts))


OAUTH = AuthConfig(
    auth_scheme=openapi.OAuth2(
        flows=openapi.OAuthFlows(
            authorizationCode=openapi.OAuthFlowAuthorizationCode(
                authorizationUrl="https://example.com/a", tokenUrl="https://example.com/t"
            )
        )
    ),
    raw_auth_credential=AuthCredential(
        auth_type=AuthCredentialTypes.OAUTH2,
        oauth2=OAuth2Auth(client_id="id", client_secret="shh", token_endpoint_auth_method=None),
    ),
)
API_KEY = AuthConfig(auth_scheme=openapi.APIKey(**{"in": "header", "name": "key"}))

EVENTS = {
    "bytes": Event(
        content=content(
            types.Part(inline_data=types.Blob(data=bytes(range(256)), mime_type="image/png")),
            types.Part(text="", thought=False, thought_signature=b"\xff\x00"),
        )
    ),
    "tool call": Event(
        content=content(types.Part.from_function_call(name="f", args={"a": [1, None, {}]})),
        long_running_tool_ids={"b", "a"},
        usage_metadata=types.GenerateContentResponseUsageMetadata(
            total_token_count=0,
            prompt_tokens_details=[types.ModalityTokenCount(modality="TEXT", token_count=3)],
        ),
        finish_reason=types.FinishReason.STOP,
    ),
    "compaction": Event(
        actions=EventActions(
            compaction=EventCompaction(
                start_timestamp=0,
                end_timestamp=2.5,
                compacted_content=content(types.Part(text="x")),
            )
        )
    ),
    "confirmation": Event(
        actions=EventActions(
            requested_tool_confirmations={"c": ToolConfirmation(hint="sure?", payload={"n": 1})},
            artifact_delta={"menu.pdf": 0},
        )
    ),
    "auth": Event(actions=EventActions(requested_auth_configs={"a": OAUTH, "b": API_KEY})),
    "node": Event(
        node_info=NodeInfo(path="wf/a@1", output_for=[]),
        output={"rows": [1.0, True]},
        actions=EventActions(route=[True, 1, "x"], agent_state={}),
    ),
    "transcriptions": Event(
        input_transcription=types.Transcription(text="hi", finished=False),
        output_transcription=types.Transcription(),
    ),
    "empty and false": Event(
        content=types.Content(),
        partial=False,
        turn_complete=False,
        output=0,
        custom_metadata={},
        long_running_tool_ids=set(),
        grounding_metadata=types.GroundingMetadata(),
        actions=EventActions(escalate=False),
        timestamp=0.0,
    ),
    "exact time": Event(timestamp=1798000000.1234567),
}


@pytest.mark.parametrize("name", EVENTS)
async def test_an_event_comes_back_equal_and_typed(backend, name):
    writer = backend.service()
    session = await writer.create_session(**SESSION)
    await writer.append_event(session, EVENTS[name])
    for reader in (writer, backend.service()):
        found = await reader.get_session(**SESSION)
        assert found == session
        assert found.events[0].model_dump_json() == EVENTS[name].model_dump_json()


async def test_a_session_equals_a_fresh_read_after_every_call(backend):
    service = backend.service(conflicts={"user:*": "merge", "app:n": "add", "seat": "reject"})
    await service.create_session(**USER, state={"user:old": [1], "app:old": 1})
    session = await service.create_session(**SESSION, state={"seat": 1, "user:b": [], "app:n": 0})
    for delta in ({}, {"z": 1, "a": 2}, {"user:b": [1], "app:n": 1, "seat": 2}, {"user:a": {}}):
        assert session == await service.get_session(**SESSION)
        await write(service, session, delta)
    assert session == await service.get_session(**SESSION)


@pytest.mark.parametrize("name", ["bytes", "auth"])
async def test_an_event_from_a_newer_adk_loads_and_stays_whole(backend, monkeypatch, name):
    def newer(event, delta, _):
        document = to_document(event, delta) | {"mood": "new"}
        document["actions"] = document.get("actions", {}) | {"teleport": True}
        document.get("content", {"parts": [{}]})["parts"][0]["hologram"] = {"depth": 3}
        return document

    to_document = drafts.to_document
    session = await backend.service().create_session(**SESSION)
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "to_document", newer)
        await backend.service().append_event(session, EVENTS[name])
    older = backend.service()
    found = await older.get_session(**SESSION)
    assert found.events == [EVENTS[name]]
    await older.append_event(found, event("next"))
    assert backend.mentions("teleport")


@pytest.mark.parametrize("name", ["tool call", "auth"])
async def test_what_a_call_returns_is_detached(service, name):
    def vandalise(value):
        if isinstance(value, BaseModel):
            vandalise(value.__dict__)
        elif isinstance(value, dict | list | set):
            for item in value.values() if isinstance(value, dict) else value:
                vandalise(item)
            value.clear()

    initial = {"k": {"a": [1]}, "user:k": [[2]], "app:k": [[3]]}
    session = await service.create_session(**SESSION, state=initial)
    await service.append_event(session, EVENTS[name].model_copy(deep=True))
    await write(service, session, {"j": {"b": [4]}})
    expected = session.model_copy(deep=True)
    for returned in (
        initial,
        session,
        await service.get_session(**SESSION),
        await service.list_sessions(**USER),
        await service.get_user_state(**USER),
    ):
        vandalise(returned)
    assert await service.get_session(**SESSION) == expected


async def test_plain_values_keep_their_types(backend):
    values = [True, 1, 1.0, -0.0, [], {}, 2**64, -(2**200), "a\0b", math.nan, math.inf, None, ""]
    state = {f"{scope}{n}": v for scope in ("", "user:", "app:") for n, v in enumerate(values)}
    await write(backend.service(), await backend.service().create_session(**SESSION), state)
    found = await backend.service().get_session(**SESSION)
    assert repr(sorted(found.state.items())) == repr(sorted(state.items()))
    assert repr(found.events[0].actions.state_delta) == repr(state)


class Size(enum.Enum):
    LARGE = "large"


class Cup(BaseModel):
    cup_size: Size = Field(Size.LARGE, alias="cupSize")
    lid: str | None = None


@dataclasses.dataclass
class Table:
    number: int


RICH = {
    "datetime": datetime.datetime(2026, 1, 2, 3, 4, tzinfo=datetime.UTC),
    "date": datetime.date(2026, 1, 2),
    "duration": datetime.timedelta(minutes=5),
    "decimal": decimal.Decimal("3.50"),
    "uuid": uuid.UUID(int=1),
    "set": {1},
    "tuple": (1, (2,)),
    "enum": Size.LARGE,
    "model": Cup(),
    "dataclass": Table(4),
    "bytes": b"text?>",
    "keys": {1: "a", None: "b", Size.LARGE: "c"},
    "ordered": collections.OrderedDict(a=1),
}


async def test_rich_values_reload_as_adk_would_write_them_to_json(backend):
    result = types.Part.from_function_response(name="f", response=RICH)
    appended = event(delta=RICH, content=content(result))
    in_json = appended.model_dump(mode="json", exclude_none=True)
    await backend.service().append_event(
        await backend.service().create_session(**SESSION), appended
    )
    found = await backend.service().get_session(**SESSION)
    assert found.state == to_jsonable_python(RICH)
    response = found.events[0].get_function_responses()[0].response
    assert response == in_json["content"]["parts"][0]["function_response"]["response"]


async def test_a_value_with_no_json_form_becomes_text(service, caplog):
    endless = iter(int, 1)
    delta = {"f": [len, 1], "endless": endless, "binary": b"\xff", "k\ud800": "a\udfffb"}
    appended = event("x", delta)
    appended.content.parts[0].text = "lone \ud83d"
    await service.append_event(await service.create_session(**SESSION), appended)
    found = await service.get_session(**SESSION)
    assert found.state == {
        "f": [str(len), 1],
        "endless": str(endless),
        "binary": "/w==",
        "k\ufffd": "a\ufffdb",
    }
    assert "lone \ufffd" in found.model_dump_json()
    assert "has no JSON form" in caplog.text
