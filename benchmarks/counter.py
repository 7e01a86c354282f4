"""How often conversations are refused when they all count on one `app:` key."""

import asyncio
import random
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.models import LlmRequest, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import ToolContext
from google.genai import types
from support.servers import Server
from timing import print_table
from workload import InstantModel

from redis_sessions import RedisSessionService, StateConflictError

CONVERSATIONS = 20

_random = random.Random(3)


class OneSecondModel(InstantModel):
    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse]:
        await asyncio.sleep(_random.uniform(0.5, 1.5))
        async for response in super().generate_content_async(llm_request, stream):
            yield response


def _agent(*, pause: float = 0, instruction: str = "") -> LlmAgent:
    async def order(item: str, tool_context: ToolContext) -> dict[str, Any]:
        orders = tool_context.state.get("app:orders", 0)
        await asyncio.sleep(pause)
        tool_context.state["app:orders"] = orders + 1
        return {"ordered": item}

    return LlmAgent(name="till", model=OneSecondModel(), tools=[order], instruction=instruction)


async def _refusals(runner: Runner, turns: int) -> int:
    session = await runner.session_service.create_session(app_name=runner.app_name, user_id="ada")
    refused = 0
    for _ in range(turns):
        try:
            async for _ in runner.run_async(
                user_id="ada", session_id=session.id, new_message=types.UserContent("One more")
            ):
                pass
        except StateConflictError:
            refused += 1
    return refused


async def _share_refused(url: str, app: str, agent: LlmAgent, turns: int) -> str:
    async with RedisSessionService(url) as one, RedisSessionService(url) as other:
        runners = [Runner(app_name=app, agent=agent, session_service=each) for each in (one, other)]
        conversations = (_refusals(runners[n % 2], turns) for n in range(CONVERSATIONS))
        refused, total = sum(await asyncio.gather(*conversations)), CONVERSATIONS * turns
        counted = (await one.get_app_state(app_name=app))["orders"]
    assert counted == total - refused, f"{total - refused} turns succeeded, and {counted} count"
    return f"{refused / total:.1%}"


async def measure(server: Server, rounds: int) -> None:
    agents = {
        "In the tool, just before it is set": _agent(),
        "In the tool, 100 ms before it is set": _agent(pause=0.1),
        "By the instruction, before the model's call": _agent(instruction="Orders: {app:orders?}"),
    }
    rows, turns = [], rounds // 2
    for number, (name, agent) in enumerate(agents.items()):
        plain = await _share_refused(server.url, f"plain{number}", agent, turns)
        added = await _share_refused(f"{server.url}?add=app:orders", f"add{number}", agent, turns)
        rows.append((name, plain, added))
    print_table(("The counter is read", "Turns refused, no policy", "With add"), rows)
