"""For the message "CHUNKS BYTES SECONDS": streams that much at once, waits, and then answers."""

import asyncio
import os

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types


class Talker(BaseLlm):
    model: str = "talker"

    async def generate_content_async(self, llm_request, stream=False):
        chunks, size, seconds = llm_request.contents[-1].parts[-1].text.split()
        for _ in range(int(chunks)):
            text = os.urandom(int(size) // 2).hex()
            yield LlmResponse(content=types.ModelContent(text), partial=True)
            await asyncio.sleep(0)  # as a model's chunks come from a socket
        await asyncio.sleep(float(seconds))
        yield LlmResponse(content=types.ModelContent("That is all."))


app = App(
    name="talker",
    root_agent=LlmAgent(name="talker", model=Talker()),
)
