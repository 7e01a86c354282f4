"""A cafe concierge. Its tools are plain read-modify-write code that knows nothing of Redis."""

import os
from collections import Counter

from google.adk.agents import LlmAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.apps import App
from google.adk.tools import ToolContext
from google.genai import types

from .scripted_model import ScriptedBarista

# Two conversations that both make 4 into 5 mean 6. Lists such as the guest's need no policy.
CONFLICTS = {"app:orders": "add"}

RECEIPT = "receipt.txt"

ALLERGENS = {
    "espresso": [],
    "oat latte": [],
    "flat white": ["dairy"],
    "almond croissant": ["nuts", "gluten", "dairy"],
    "sesame bagel": ["sesame", "gluten"],
}


def note_dietary_preference(avoid: str, tool_context: ToolContext) -> dict[str, object]:
    """Remembers, for all later visits, an ingredient that the guest avoids, such as "nuts"."""
    avoided = tool_context.state.get("user:dietary_preferences", [])
    if avoid not in avoided:
        tool_context.state["user:dietary_preferences"] = [*avoided, avoid]
    return {"noted": avoid}


def add_to_order(item: str, tool_context: ToolContext) -> dict[str, object]:
    """Adds one menu item to the order, unless it has an ingredient that the guest avoids."""
    state = tool_context.state
    if item not in ALLERGENS:
        return {"refused": item, "reason": "is not on the menu"}
    avoided = state.get("user:dietary_preferences", [])
    state["temp:clashes"] = [each for each in ALLERGENS[item] if each in avoided]
    if state["temp:clashes"]:
        return {"refused": item, "reason": f"contains {' and '.join(state['temp:clashes'])}"}
    state["current_order"] = [*state.get("current_order", []), item]
    state["app:orders"] = state.get("app:orders", 0) + 1
    return {"order": state["current_order"]}


def cancel_order(items: list[str], tool_context: ToolContext) -> dict[str, object]:
    """Takes these items off the order. It asks the guest to confirm, so do not ask first."""
    order = Counter(tool_context.state.get("current_order", []))
    if not (cancelled := list((order & Counter(items)).elements())):
        return {"refused": "order", "reason": "has no such item" if order else "is empty"}
    if tool_context.tool_confirmation is None:
        # The turn ends here. With the guest's answer, ADK calls this tool again.
        tool_context.request_confirmation(hint=f"Cancel your {', '.join(cancelled)}?")
        tool_context.actions.skip_summarization = True
        return {"waiting_for": "the guest's confirmation"}
    if not tool_context.tool_confirmation.confirmed:
        return {"kept": cancelled}
    tool_context.state["current_order"] = list((order - Counter(cancelled)).elements())
    return {"cancelled": cancelled, "order": tool_context.state["current_order"]}


async def save_receipt(tool_context: ToolContext) -> dict[str, object]:
    """Saves a receipt for the order so far, as a file that the guest can open."""
    if tool_context.get_invocation_context().artifact_service is None:
        return {"refused": "receipt", "reason": "cannot be saved here"}
    if not (order := tool_context.state.get("current_order")):
        return {"refused": "receipt", "reason": "would be empty"}
    lines = [f"{count} x {item}" for item, count in Counter(order).items()]
    await tool_context.save_artifact(RECEIPT, types.Part(text="\n".join(lines)))
    return {"saved": RECEIPT}


async def recall_visits(topic: str, tool_context: ToolContext) -> dict[str, object]:
    """Finds what the guest said about a topic, such as "latte", on earlier visits."""
    if tool_context.get_invocation_context().memory_service is None:
        return {"guest_said": []}
    this_visit = {event.id for event in tool_context.session.events}
    found = (await tool_context.search_memory(topic)).memories
    earlier = [each for each in found if each.author == "user" and each.id not in this_visit]
    return {"guest_said": [p.text for each in earlier for p in each.content.parts or () if p.text]}


async def remember_visit(callback_context: CallbackContext) -> None:
    if callback_context.get_invocation_context().memory_service is not None:
        await callback_context.add_session_to_memory()


_has_key = os.environ.get("GOOGLE_API_KEY") or os.environ.get("GEMINI_API_KEY")

root_agent = LlmAgent(
    name="concierge",
    model="gemini-flash-latest" if _has_key else ScriptedBarista(),
    instruction=(
        f"You take orders at a small cafe. The menu is: {', '.join(ALLERGENS)}.\n"
        "Note any allergy or diet as soon as you hear of it, and keep your replies short.\n"
        "If a call's outcome is unknown, say so, and ask the guest before you repeat it.\n"
        "The guest avoids: {user:dietary_preferences?}\n"
        "The order so far: {current_order?}\n"
    ),
    tools=[note_dietary_preference, add_to_order, cancel_order, save_receipt, recall_visits],
    after_agent_callback=remember_visit,
    output_key="last_reply",
)

app = App(name="cafe", root_agent=root_agent)
