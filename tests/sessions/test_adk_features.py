"""ADK's features across replicas, as far as test_runner.py does not cover them."""

import contextlib

import pytest
from fastapi.openapi.models import APIKey
from google.adk.agents import BaseAgent, LiveRequestQueue, LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.artifacts import FileArtifactService, InMemoryArtifactService
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.auth.credential_service.in_memory_credential_service import (
    InMemoryCredentialService,
)
from google.adk.auth.credential_service.session_state_credential_service import (
    SessionStateCredentialService,
)
from google.adk.events import Event
from google.adk.memory import InMemoryMemoryService
from google.adk.runners import Runner
from google.adk.tools import LongRunningFunctionTool
from google.genai import types
from support.agents import Replies, call, say
from support.cli import cli
from support.helpers import SESSION, USER, texts, write
from support.serving import GATED, SESSIONS, served

IDS = {"user_id": SESSION["user_id"], "session_id": SESSION["session_id"]}


@pytest.fixture
async def replica(extremes):
    """Builds a runner that shares nothing with any other but Redis."""
    await extremes.service().create_session(**SESSION)

    def build(agent, *, resumable=False, **services):
        config = ResumabilityConfig(is_resumable=resumable)
        app = App(name="cafe", root_agent=agent, resumability_config=config)
        return Runner(app=app, session_service=extremes.service(), **services)

    return build


def calling(tool):
    return LlmAgent(name="till", model=Replies(replies=[call(tool)]), tools=[tool])


def results(events):
    return [response.response for each in events for response in each.get_function_responses()]


async def load(runner):
    return await runner.session_service.get_session(**SESSION)


@pytest.mark.parametrize("resumable", [False, True])
async def test_a_long_running_tool_is_answered_on_the_other_replica(replica, resumable):
    def roast():
        return {"status": "pending"}

    def agent(reply):
        model = Replies(replies=[reply])
        return LlmAgent(name="till", model=model, tools=[LongRunningFunctionTool(roast)])

    a = replica(agent(call(roast)), resumable=resumable)
    b = replica(agent("Roasted."), resumable=resumable)
    (asking,) = [each for each in await say(a, "roast") if each.long_running_tool_ids]
    (call_id,) = asking.long_running_tool_ids
    answer = types.FunctionResponse(id=call_id, name="roast", response={"status": "ready"})
    assert texts(await say(b, types.Part(function_response=answer))) == ["Roasted."]
    assert results((await load(a)).events) == [{"status": "pending"}, {"status": "ready"}]


async def test_resuming_on_the_other_replica_repeats_the_open_tool_call(replica):
    call_ids = []

    def pay(tool_context):
        call_ids.append(tool_context.function_call_id)
        if len(call_ids) == 1:
            raise Died
        return {"paid": True}

    class Died(BaseException):
        """Not an Exception, so that ADK records no failure, as when the process is killed."""

    a = replica(calling(pay), resumable=True)
    b = replica(LlmAgent(name="till", model=Replies(), tools=[pay]), resumable=True)
    with pytest.raises(Died):
        await say(a, "pay")
    invocation_id = (await load(b)).events[-1].invocation_id
    resumed = [each async for each in b.run_async(**IDS, invocation_id=invocation_id)]
    assert texts(resumed)[-1] == "done"
    assert call_ids == [call_ids[0]] * 2
    assert results((await load(a)).events) == [{"paid": True}]


async def test_a_live_conversation_goes_on_on_the_other_replica(replica):
    class Counting(BaseAgent):
        async def _run_live_impl(self, ctx):
            content = types.ModelContent(f"{len(ctx.session.events)} before")
            for partial in True, False:
                yield Event(author=self.name, content=content, partial=partial)

    a, b = replica(Counting(name="till")), replica(Counting(name="till"))
    for runner in a, b:
        run = runner.run_live(**IDS, live_request_queue=LiveRequestQueue())
        async with contextlib.aclosing(run):
            assert len([each async for each in run]) == 2
    assert texts((await load(a)).events) == ["0 before", "1 before"]


@pytest.mark.parametrize("shared", [False, True])
async def test_an_artifact_needs_a_shared_artifact_service(replica, tmp_path, shared):
    async def save(tool_context):
        return {"version": await tool_context.save_artifact("bill", types.Part(text="4 euros"))}

    async def fetch(tool_context):
        bill = await tool_context.load_artifact("bill")
        return {"bill": bill and bill.text}

    def artifacts():
        return FileArtifactService(tmp_path) if shared else InMemoryArtifactService()

    a, b = (replica(calling(tool), artifact_service=artifacts()) for tool in (save, fetch))
    await say(a, "save")
    assert results(await say(b, "fetch")) == [{"bill": "4 euros" if shared else None}]
    assert {"bill": 0} in [each.actions.artifact_delta for each in (await load(b)).events]


async def test_the_default_memory_stays_on_its_replica(replica):
    async def remember(tool_context):
        await tool_context.add_session_to_memory()

    a, b = (replica(calling(remember), memory_service=InMemoryMemoryService()) for _ in range(2))
    await say(a, "I like espresso")
    assert (await a.memory_service.search_memory(**USER, query="espresso")).memories
    assert not (await b.memory_service.search_memory(**USER, query="espresso")).memories


@pytest.mark.parametrize(
    ("credentials", "found"),
    [(InMemoryCredentialService, None), (SessionStateCredentialService, "k1")],
)
async def test_a_credential_is_shared_only_through_session_state(replica, credentials, found):
    def config(**fields):
        scheme = APIKey(**{"in": "header", "name": "key"})
        return AuthConfig(auth_scheme=scheme, credential_key="bank", **fields)

    async def save(tool_context):
        credential = AuthCredential(auth_type="apiKey", api_key="k1")
        await tool_context.save_credential(config(exchanged_auth_credential=credential))

    async def fetch(tool_context):
        credential = await tool_context.load_credential(config())
        return {"key": credential and credential.api_key}

    a, b = (replica(calling(tool), credential_service=credentials()) for tool in (save, fetch))
    await say(a, "save")
    assert results(await say(b, "fetch")) == [{"key": found}]


async def test_the_web_ui_cannot_import_a_session_that_changed_state(simple, tmp_path):
    service = simple.service()
    await write(service, await service.create_session(**GATED), {"order": ["latte"]})
    async with served(service) as client:
        exported = await client.get(f"{SESSIONS}/{GATED['session_id']}")
        # The request that the UI's Import button makes.
        fields = {name: exported.json()[name] for name in ("events", "state")}
        refused = await client.post(SESSIONS, json=fields)
    assert refused.status_code == 400
    assert "event actions" in refused.json()["detail"]

    await service.delete_session(**GATED)
    (tmp_path / "session.json").write_bytes(exported.content)
    await cli(simple, "import", tmp_path / "session.json")
    (imported,) = (await service.get_session(**GATED)).events
    assert imported.actions.state_delta == {"order": ["latte"]}
