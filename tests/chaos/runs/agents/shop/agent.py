"""A clerk transfers each order to two steps. All that they do goes in a ledger outside Redis."""

import asyncio
import json
import os
import random
import time

from google.adk.agents import LlmAgent, SequentialAgent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types


class Script(BaseLlm):
    """It never asks for a tool again, so a second call can only be a repeat of the first."""

    model: str = "script"
    calls: dict[str, dict]
    answer: str = ""

    async def generate_content_async(self, llm_request, stream=False):
        await _work(0.03)
        if not llm_request.contents[-1].parts[-1].function_response:
            calls = [types.Part.from_function_call(name=n, args=a) for n, a in self.calls.items()]
            yield LlmResponse(content=types.ModelContent(calls))
            return
        for word in self.answer.partition(" "):
            yield LlmResponse(content=types.ModelContent(word), partial=True)
            await _work(0.04)
        yield LlmResponse(content=types.ModelContent(self.answer), finish_reason="STOP")


async def pay(tool_context):
    return await _act(tool_context, "pay", 0.1)


async def pack(tool_context):
    return await _act(tool_context, "pack", 0.05)


async def label(tool_context):
    return await _act(tool_context, "label", 0.2)


async def _act(context, tool, most_seconds):
    await _work(0.02)
    _note(context, "called", tool)
    await _work(most_seconds)
    await _stall_if_told(context, tool)
    _note(context, "returned", tool)
    return {"done": tool}


def note_prompt(callback_context, llm_request):
    """A model refuses a prompt unless each message's calls are answered in the next."""
    parts = [each.parts or [] for each in llm_request.contents]
    calls = [sorted(p.function_call.name for p in each if p.function_call) for each in parts]
    responses = [
        sorted(p.function_response.name for p in each if p.function_response) for each in parts
    ]
    is_paired = [[], *calls] == [*responses, []]
    _note(callback_context, "prompted" if is_paired else "misprompted", callback_context.agent_name)


async def stall_in_answer(callback_context, llm_response):
    if llm_response.partial and llm_response.content.parts[0].text == " ":
        await _stall_if_told(callback_context, "answer")


def file_order(callback_context):
    callback_context.state["filed"] = _order(callback_context)


async def _stall_if_told(context, place):
    if _order(context).endswith(f" stalls in {place}"):
        _note(context, "stalled", place)
        await asyncio.Event().wait()


def _note(context, what, name):
    entry = _order(context), context.invocation_id, what, name, os.getpid(), time.time()
    with open(os.environ["ORDER_LEDGER"], "ab", buffering=0) as ledger:  # it may be killed
        ledger.write(f"{json.dumps(entry)}\n".encode())


def _order(context):
    message = next(each for each in reversed(context.session.events) if each.author == "user")
    return message.content.parts[0].text


async def _work(most_seconds):
    await asyncio.sleep(random.SystemRandom().uniform(0, most_seconds))  # forks share a seed


def _step(name, answer, *tools):
    return LlmAgent(
        name=name,
        model=Script(calls={tool.__name__: {} for tool in tools}, answer=answer),
        tools=list(tools),
        before_model_callback=note_prompt,
        after_model_callback=stall_in_answer,
    )


steps = [_step("charge", "Card charged.", pay), _step("ship", "Parcel sent.", pack, label)]
root_agent = LlmAgent(
    name="clerk",
    model=Script(calls={"transfer_to_agent": {"agent_name": "fulfil"}}),
    before_model_callback=note_prompt,
    sub_agents=[SequentialAgent(name="fulfil", sub_agents=steps, after_agent_callback=file_order)],
)
