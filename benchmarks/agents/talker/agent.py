"""Streams the reply that the message describes, in JSON. Each chunk starts with its time."""

import asyncio
import json
import os
import time

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import ToolContext
from google.genai import types


class Talker(BaseLlm):
    model: str = "talker"

    async def generate_content_async(self, llm_request, stream=False):
        has_result = llm_request.contents[-1].parts[-1].function_response
        reply = json.loads(llm_request.contents[-3 if has_result else -1].parts[-1].text)
        if reply.get("tool") and not has_result:
            call = types.Part.from_function_call(name="order", args={"item": "tea"})
            yield LlmResponse(content=types.ModelContent([call]))
            return
        for _ in range(reply.get("chunks", 1)):
            text = f"{time.time():.4f} {os.urandom(reply.get('size', 0) // 2).hex()}"
            yield LlmResponse(content=types.ModelContent(text), partial=True)
            await asyncio.sleep(reply.get("gap", 0))  # even 0, as a model's come from a socket
        await asyncio.sleep(reply.get("seconds", 0))
        yield LlmResponse(content=types.ModelContent("That is all."))


async def order(item: str, tool_context: ToolContext) -> str:
    tool_context.state.update({"current_order": [item], "user:last_item": item})
    return "ordered"


app = App(name="talker", root_agent=LlmAgent(name="talker", model=Talker(), tools=[order]))
