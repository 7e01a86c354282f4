"""An agent for every protocol. A message is `WORD[,WORD...] PATH`, and each word names a tool.

What a tool has done is in `PATH.done`. A step that waits does so until `PATH` exists.
"""

import asyncio
import contextlib
import json
from pathlib import Path

from fastapi.openapi.models import APIKey
from google.adk.agents import LlmAgent
from google.adk.auth import AuthConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.models.base_llm_connection import BaseLlmConnection
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.genai import types

KEY = "sk-hunter2"


async def _wait_for(path):
    Path(f"{path}.reached").touch()
    while not Path(path).exists():
        await asyncio.sleep(0.01)


def _note(path, what):
    with open(f"{path}.done", "a") as ledger:
        print(what, file=ledger)


async def order(path: str, tool_context):
    await _wait_for(path)
    _note(path, "order")
    tool_context.state["orders"] = [*tool_context.state.get("orders", []), "tea"]
    return {"ordered": "tea"}


def refund(path: str):
    _note(path, "refund")
    return {"refunded": True}


def export(path: str):
    return {"status": "begun"}


def log_in(path: str, tool_context):
    scheme = APIKey(**{"in": "header", "name": "key"})
    tool_context.request_credential(AuthConfig(auth_scheme=scheme))


def keep(path: str, tool_context):
    tool_context.state.update({"secret:key": KEY, "user:bq_token_cache": KEY, "a/b~c": None})
    tool_context.actions.skip_summarization = True  # or the model would repeat it
    return {"secret:key": KEY}


def peek(path: str, tool_context):
    return {"found": tool_context.state.get(path)}


def count(path: str, tool_context):
    tool_context.state[path] = tool_context.state.get(path, 0) + 1
    return {"found": tool_context.state[path]}


def bloat(path: str):
    return {"text": "é" * int(path)}


def huge(path: str, tool_context):
    tool_context.state["huge"] = 10**400
    return {"number": 10**400}


def deep(path: str):
    return json.loads('{"a":' * 40 + "1" + "}" * 40)


def boom(path: str):
    raise OSError(f"GET /v1?key={KEY} failed")


def _reply_to(content, tools):
    if results := [p.function_response.response for p in content.parts if p.function_response]:
        return [types.Part(text=f"got {results}")]
    names, _, path = (content.parts[-1].text or "").partition(" ")
    calls = [
        types.Part.from_function_call(name=name, args={"path": path})
        for name in names.split(",")
        if name in tools
    ]
    return calls or [types.Part(text=f"you said {names}")]


class Model(BaseLlm):
    model: str = "desk"

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1]
        word, _, path = (last.parts[-1].text or "").partition(" ")
        parts = _reply_to(last, llm_request.tools_dict)
        if word == "refuse":
            yield LlmResponse(error_code="SAFETY", error_message=f"Blocked for {KEY}")
            return
        if word == "stutter":
            yield LlmResponse(content=types.ModelContent("one "), partial=True)
            boom(path)
        if word == "slowly":
            parts = [types.Part(text="hm", thought=True), types.Part(text="one two")]
            for chunk in (parts[0], types.Part(text="one ")) if stream else ():
                yield LlmResponse(content=types.ModelContent([chunk]), partial=True)
            await _wait_for(path)
            if stream:
                yield LlmResponse(content=types.ModelContent("two"), partial=True)
        yield LlmResponse(content=types.ModelContent(parts))

    @contextlib.asynccontextmanager
    async def connect(self, llm_request):
        yield Connection(llm_request.tools_dict)


class Connection(BaseLlmConnection):
    def __init__(self, tools):
        self._tools, self._heard = tools, asyncio.Queue()

    async def send_content(self, content):
        self._heard.put_nowait(content)

    async def receive(self):
        while True:
            parts = _reply_to(await self._heard.get(), self._tools)
            yield LlmResponse(content=types.ModelContent(parts))

    async def send_history(self, history): ...

    async def send_realtime(self, blob): ...

    async def close(self): ...


root_agent = LlmAgent(
    name="desk",
    model=Model(),
    instruction="The page is {page?}.",
    tools=[
        *(order, log_in, keep, peek, count, bloat, huge, deep, boom),
        FunctionTool(refund, require_confirmation=True),
        LongRunningFunctionTool(export),
    ],
)
