"""A stand-in for Gemini that follows a few rules, so the cafe runs with no key or network."""

import asyncio
import os
import re
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from google.adk.models import BaseLlm, LlmRequest, LlmResponse
from google.genai import types

from . import phrases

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
        heard = llm_request.contents[-1].parts or [types.Part()]
        if results := [each.function_response.response for each in heard if each.function_response]:
            parts = [types.Part(text=_report_all(results, instruction))]
        else:
            parts = _answer(phrases.plain(heard[-1].text or ""), instruction)
        # ADK logs a warning for a response that reports no usage.
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=0)
        if stream and parts[0].text:
            for word in re.findall(r"\S+\s*", parts[0].text):
                yield LlmResponse(
                    content=types.ModelContent(word), partial=True, usage_metadata=usage
                )
                await _pause("CAFE_WORD_SECONDS")
        content = types.Content(role="model", parts=parts)
        yield LlmResponse(
            content=content, usage_metadata=usage, finish_reason=types.FinishReason.STOP
        )


async def _pause(variable: str) -> None:
    await asyncio.sleep(float(os.environ.get(variable, "0")))


def _shown(label: str, instruction: str) -> list[str]:
    """Like a real model, it knows of the state only what the instruction shows."""
    return re.findall(r"\w[\w ]*", instruction.partition(label)[2].partition("\n")[0])


def _answer(message: str, instruction: str) -> list[types.Part]:
    if calls := [*_calls_for(message, instruction)]:
        return [types.Part.from_function_call(name=name, args=args) for name, args in calls]
    if "menu" in message:
        return [types.Part(text=MENU)]
    if avoided := _shown("The guest avoids:", instruction):
        return [types.Part(text=f"Welcome back! I remember: no {', no '.join(avoided)}.")]
    return [types.Part(text='Welcome! Try "An oat latte, please" or "I am allergic to nuts".')]


def _calls_for(message: str, instruction: str) -> Iterator[tuple[str, dict[str, Any]]]:
    menu = _shown("The menu is:", instruction)
    for ingredient in phrases.avoided(message):
        yield "note_dietary_preference", {"avoid": ingredient}
    if found := re.search(r"do you remember (?:the |my )?([^?]+)", message):
        yield "recall_visits", {"topic": found[1]}
    elif phrases.asks_to_cancel(message):
        order = _shown("The order so far:", instruction)
        yield "cancel_order", {"items": phrases.named(message, menu) or order}
    elif "receipt" in message:
        yield "save_receipt", {}
    else:
        for item in phrases.ordered(message, menu):
            yield "add_to_order", {"item": item}


def _report_all(results: list[Any], instruction: str) -> str:
    # Calls that were made together would each say the same of the order.
    return " ".join(dict.fromkeys(_report(each or {}, instruction) for each in results))


def _report(result: dict[str, Any], instruction: str) -> str:
    order = ", ".join(_shown("The order so far:", instruction)) or "nothing"
    if "error" in result:  # the call was cut off, and may or may not have taken effect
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
    if "cancelled" in result:
        return f"Cancelled. Your order: {order}."
    if "kept" in result:
        return f"Nothing is cancelled. Your order: {order}."
    return f"Coming up. Your order: {order}."
