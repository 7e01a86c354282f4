"""An agent whose synchronous tool blocks until the file that the message names exists."""

import threading
import time
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types


def wait_for(path: str) -> dict:
    Path(f"{path}.began").touch()
    while not Path(path).exists():
        time.sleep(0.01)
    return {"is_on_main_thread": threading.current_thread() is threading.main_thread()}


class Model(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[0]
        call = last.text and types.Part.from_function_call(
            name="wait_for", args={"path": last.text}
        )
        yield LlmResponse(content=types.ModelContent(call or "done"))


root_agent = LlmAgent(name="sleeper", model=Model(model="sleeper"), tools=[wait_for])
