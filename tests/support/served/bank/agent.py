"""An agent that calls the tool which a message names: `TOOL` or `TOOL ARGUMENT`."""

import asyncio
import dataclasses
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool
from google.genai import types

from redis_sessions import RedisSessionsError, current_caller

KEY = "sk-hunter2"


def whoami():
    if not (caller := current_caller()):
        return {"caller": None}
    try:
        token_length = len(caller.token or "")
    except RedisSessionsError as error:
        token_length = str(error)
    return {"caller": dataclasses.asdict(caller), "token_length": token_length}


async def wait(argument: str):
    Path(f"{argument}.reached").touch()
    while not Path(argument).exists():
        await asyncio.sleep(0.01)
    return whoami()


def refund(tool_context):
    tool_context.state["refunded_by"] = current_caller().user_id


def confirm_address(tool_context):
    tool_context.state["confirmed_by"] = current_caller().user_id


def export(): ...


def pick_file(): ...


def announce(tool_context):
    tool_context.state["app:news"] = "open"


def boom():
    raise OSError(f"GET /v1?key={KEY} failed")


def stumble():
    return {"error": f"Tool execution failed: GET /v1?key={KEY}", "status": "failed"}


def mcp():
    return {"content": [{"type": "text", "text": f"Error executing tool: {KEY}"}], "isError": True}


def nested():
    return {"rows": [{"error": {"url": KEY}}]}


class BrokenModel(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        if self.model == "raises":
            boom()
        yield LlmResponse(error_code="401", error_message=f"GET /v1?key={KEY} failed")


class Model(BaseLlm):
    model: str = "bank"

    async def generate_content_async(self, llm_request, stream=False):
        name, _, argument = (llm_request.contents[-1].parts[0].text or "").partition(" ")
        call = types.Part.from_function_call(name=name, args={"argument": argument})
        if name.startswith("sub_"):
            call.function_call.args = {"request": "go"}
        yield LlmResponse(
            content=types.ModelContent(call if name in llm_request.tools_dict else "done")
        )


class Bank(LlmAgent):
    async def _run_live_impl(self, ctx):
        while request := await ctx.live_request_queue.get():
            if request.content and request.content.parts[0].text == "boom":
                boom()
            content = types.ModelContent(current_caller().user_id)
            yield Event(author=self.name, invocation_id=ctx.invocation_id, content=content)


root_agent = Bank(
    name="bank",
    model=Model(),
    sub_agents=[LlmAgent(name="sub_agent", model=BrokenModel(model="raises"), mode="single_turn")],
    tools=[
        *(whoami, wait, announce, boom, stumble, mcp, nested),
        AgentTool(LlmAgent(name="sub_tool", model=BrokenModel(model="fails"))),
        *(FunctionTool(each, require_confirmation=True) for each in (refund, confirm_address)),
        *map(LongRunningFunctionTool, (export, pick_file)),
    ],
)
