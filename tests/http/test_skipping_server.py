"""`skip_compacted`: which of the server's reads skip events, and which must not."""

import sys

import pytest
from google.genai import types
from support.serving import served

from redis_sessions import RedisSessionService, SkipCompacted
from redis_sessions._adk_server import api_server_of, can_rewind
from redis_sessions.server import create_app

AGENT = """
from google.adk.agents import LlmAgent
from google.adk.apps.app import App, EventsCompactionConfig
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

class Model(BaseLlm):
    model: str = "brief"

    async def generate_content_async(self, llm_request, stream=False):
        yield LlmResponse(content=types.Content(role="model", parts=[types.Part(text="ok")]))

async def remember(callback_context):
    if callback_context.user_content.parts[0].text == "remember":
        await callback_context.add_session_to_memory()

app = App(
    name="diary",
    root_agent=LlmAgent(name="diary", model=Model(), after_agent_callback=remember),
    events_compaction_config=EventsCompactionConfig({compaction}),
)
"""
SLIDING = "compaction_interval=2, overlap_size=2"
IDS = {"app_name": "diary", "user_id": "ada", "session_id": "s1"}
S1 = "/apps/diary/users/ada/sessions/s1"


@pytest.fixture
def agents(tmp_path):
    def write(compaction):
        (tmp_path / "diary").mkdir()
        (tmp_path / "diary/agent.py").write_text(AGENT.format(compaction=compaction))
        return tmp_path

    yield write
    for name in "diary", "diary.agent":
        sys.modules.pop(name, None)


class Recording(RedisSessionService):
    def __init__(self, url):
        super().__init__(url)
        self.reads = []

    async def get_session(self, *, config=None, **ids):
        self.reads.append(config)
        return await super().get_session(**ids, config=config)


def message(text):
    return {"newMessage": {"role": "user", "parts": [{"text": text}]}}


async def test_turns_skip_but_memory_a_get_and_a_rewind_do_not(server, agents):
    service, folder = Recording(server.url), agents(SLIDING)
    await service.create_session(**IDS)
    async with served(service, agents_dir=folder, skip_compacted=True) as client:
        for text in "zebra " * 200, *["hay " * 200] * 5:
            (await client.post("/run", json=IDS | message(text))).raise_for_status()
        (await client.post("/run_sse", json=IDS | message("hay"))).raise_for_status()
        run = (await client.post(f"{S1}/runs", json=message("hay"))).json()
        assert "succeeded" in (await client.get(f"{S1}/runs/{run['id']}/events")).text
        assert service.reads == [SkipCompacted(overlap=2)] * 8

        assert "zebra" not in str(await service.get_session(**IDS, config=service.reads[0]))
        service.reads.clear()
        stored = (await client.get(S1)).json()["events"]
        assert "zebra" in str(stored[0])
        if can_rewind():
            target = {"rewindBeforeInvocationId": stored[0]["invocationId"]}
            (await client.post(f"{S1}/rewind", json=target)).raise_for_status()
        assert not any(isinstance(each, SkipCompacted) for each in service.reads)


async def test_adks_own_memory_gets_the_events_that_a_turn_skipped(server, agents):
    service, folder = Recording(server.url), agents("token_threshold=1, event_retention_size=0")
    app = create_app(
        agents_dir=folder,
        service=service,
        skip_compacted=True,
        share_all=False,
        use_local_storage=False,
    )
    adk = api_server_of(app)
    runner = await adk.get_runner_async("diary")  # as the reasoning-engine routes get theirs
    await service.create_session(**IDS)
    for text in "zebra " * 200, "hay " * 200, "hay " * 200, "remember":
        said = types.UserContent(text)
        async for _ in runner.run_async(user_id="ada", session_id="s1", new_message=said):
            pass
    skipping = await service.get_session(**IDS, config=SkipCompacted(overlap=0))
    assert "zebra" not in str(skipping.events)
    assert service.reads == [SkipCompacted(overlap=0)] * 5
    found = await adk.memory_service.search_memory(app_name="diary", user_id="ada", query="zebra")
    assert len(found.memories) == 1
