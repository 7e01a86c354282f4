"""A stand-in for Gemini that follows a few rules, so the cafe runs with no key or network."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator
from typing import Any

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import types

MENU = (
    "Gladly. The espresso is short and strong, the oat latte is mild and has no dairy, and the "
    "flat white lies between the two. To eat, there is an almond croissant, still warm from the "
    "oven, or a sesame bagel. Tell me of any allergy, and I will remember it on every visit."
)


class ScriptedBarista(BaseLlm):
    model: str = "scripted-barista"

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse]:
        # A real model takes a while, and that is when turns overlap.
        await _pause("CAFE_THINK_SECONDS")
        instruction = str(llm_request.config.system_instruction)
        heard = (llm_request.contents[-1].parts or [types.Part()])[-1]
        if heard.function_response:
            part = types.Part(text=_report(heard.function_response.response or {}, instruction))
        else:
            part = _answer((heard.text or "").lower(), instruction)
        # ADK logs a warning for a response that reports no usage.
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=0)
        if stream and part.text:
            for word in re.findall(r"\S+\s*", part.text):
                yield LlmResponse(
                    content=types.ModelContent(word), partial=True, usage_metadata=usage
                )
                await _pause("CAFE_WORD_SECONDS")
        content = types.Content(role="model", parts=[part])
        yield LlmResponse(
            content=content, usage_metadata=usage, finish_reason=types.FinishReason.STOP
        )


async def _pause(variable: str) -> None:
    await asyncio.sleep(float(os.environ.get(variable, "0")))


def _shown(label: str, instruction: str) -> list[str]:
    """Like a real model, it knows of the state only what the instruction shows."""
    return re.findall(r"\w[\w ]*", instruction.partition(label)[2].partition("\n")[0])


def _answer(message: str, instruction: str) -> types.Part:
    if found := re.search(r"(?:allergic to|can't have) (\w+)", message):
        return types.Part.from_function_call(
            name="note_dietary_preference", args={"avoid": found[1]}
        )
    if found := re.search(r"do you remember (?:the |my )?([^?]+)", message):
        return types.Part.from_function_call(name="recall_visits", args={"topic": found[1]})
    if "receipt" in message:
        return types.Part.from_function_call(name="save_receipt", args={})
    if found := re.search(r"\ban? ([\w ]+), please", message):
        return types.Part.from_function_call(name="add_to_order", args={"item": found[1]})
    if "menu" in message:
        return types.Part(text=MENU)
    if avoided := _shown("The guest avoids:", instruction):
        return types.Part(text=f"Welcome back! I remember: no {', no '.join(avoided)}.")
    return types.Part(text='Welcome! Try "An oat latte, please" or "I am allergic to nuts".')


def _report(result: dict[str, Any], instruction: str) -> str:
    if "error" in result:  # the call was cut off, and may or may not have taken effect
        order = ", ".join(_shown("The order so far:", instruction)) or "nothing"
        return (
            "Sorry, I was interrupted, and I cannot tell whether that went through. I have not "
            f"tried again. Your order shows {order}. Please ask again if something is missing."
        )
    if "noted" in result:
        return f"Noted: no {result['noted']}."
    if "saved" in result:
        return f"Here you are: {result['saved']}."
    if "guest_said" in result:
        said = [text for text in result["guest_said"] if not text.endswith("?")]
        return f'On an earlier visit you said: "{said[0]}"' if said else "I do not recall that."
    if "refused" in result:
        return f"Sorry, the {result['refused']} {result['reason']}."
    return f"Coming up. Your order: {', '.join(result['order'])}."
