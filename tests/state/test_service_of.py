"""A tool reaches the service with no global, in each shape of agent and under the server."""

import pytest
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.runners import InMemoryRunner, Runner
from google.adk.tools import AgentTool
from google.genai import types
from support.agents import Replies, call, run_request, say
from support.helpers import APP, SESSION
from support.serving import served

from redis_sessions import RedisSessionsError, service_of


async def count(context):
    await service_of(context).modify_state(
        app_name=context.session.app_name, key="app:n", change=lambda n: (n or 0) + 1
    )


async def tool(tool_context):
    await count(tool_context)


def with_a_tool():
    return LlmAgent(name="clerk", model=Replies(replies=[call(tool)]), tools=[tool])


def with_a_callback():
    async def callback(callback_context):
        await count(callback_context)

    return LlmAgent(name="clerk", model=Replies(), before_agent_callback=callback)


def custom():
    class Counting(BaseAgent):
        async def _run_async_impl(self, ctx):
            await count(ctx)
            return
            yield

    return Counting(name="clerk")


def inside_two_agent_tools():
    agent = with_a_tool()
    for name in "manager", "owner":
        ask = types.Part.from_function_call(name=agent.name, args={"request": "count"})
        agent = LlmAgent(name=name, model=Replies(replies=[ask]), tools=[AgentTool(agent)])
    return agent


@pytest.mark.parametrize("agent", [with_a_tool, with_a_callback, custom, inside_two_agent_tools])
async def test_under_a_runner(service, agent):
    await service.create_session(**SESSION)
    await say(Runner(**APP, agent=agent(), session_service=service), "count")
    assert await service.get_app_state(**APP) == {"n": 1}


@pytest.mark.one_backend
@pytest.mark.parametrize("skip_compacted", [False, True])
async def test_under_the_server(service, tmp_path, skip_compacted):
    app = f"counting_{skip_compacted}".lower()
    (tmp_path / app).mkdir()
    (tmp_path / app / "agent.py").write_text(
        f"from {__name__} import inside_two_agent_tools\nroot_agent = inside_two_agent_tools()"
    )
    await service.create_session(**SESSION | {"app_name": app})
    async with served(service, agents_dir=tmp_path, skip_compacted=skip_compacted) as client:
        (await client.post("/run", json=run_request("count", appName=app))).raise_for_status()
    assert await service.get_app_state(app_name=app) == {"n": 1}


async def test_on_another_service_it_says_which():
    runner = InMemoryRunner(with_a_tool(), **APP)
    await runner.session_service.create_session(**SESSION)
    with pytest.raises(RedisSessionsError, match="runs on InMemorySessionService"):
        await say(runner, "count")


def test_it_takes_only_a_context():
    with pytest.raises(TypeError, match="not dict"):
        service_of({})
