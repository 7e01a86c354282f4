"""Recognises the state that ADK writes for itself. No user could choose a policy for it."""

import json
from typing import Any

from google.adk.events import Event

from .records import TEMP_PREFIX
from .secrets import holds_credential, is_token_cache

_PREFIXES = (
    *("_adk", "adk_", "_code_execut", "_vmaas_", "_antigravity_", "grounding:", "model_consult:"),
    *("multimodal_tool_results_plugin:", "PARTS_RETURNED_BY_TOOLS_ID"),
)


def is_adks_own(key: str, value: Any) -> bool:
    """A token cache, a credential, or the bookkeeping of one of ADK's tools and plugins."""
    return (
        key.removeprefix(TEMP_PREFIX).startswith(_PREFIXES)
        or key.endswith(":pending_delta")
        or is_token_cache(key)
        or holds_credential(value)
    )


def assigns(event: Event, key: str) -> bool:
    """Whether ADK has put the key into the event's delta, for a rewind or as an `output_key`."""
    actions = event.actions
    return bool(actions.rewind_before_invocation_id) or _is_reply(
        event, actions.state_delta.get(key)
    )


def _is_reply(event: Event, value: Any) -> bool:
    """ADK does not mark an `output_key`, so it is known by its value."""
    if event.output is not None and value is event.output:
        return True
    parts = event.content.parts if event.content and event.author != "user" else None
    texts = [part.text for part in parts or () if part.text is not None and not part.thought]
    if not texts:
        return False
    reply = "".join(texts)
    if isinstance(value, str) and value.endswith(reply):  # it may follow earlier replies
        return bool(reply) or not value
    try:
        parsed = json.loads(reply.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return False
    # An output_schema adds defaults and converts fields.
    return type(parsed) is type(value) and (isinstance(value, dict | list) or parsed == value)


def is_from_request(event: Event) -> bool:
    """ADK wraps the state delta of a request, or of a call to the Runner, in such an event."""
    is_users = event.author == "user" and bool(event.invocation_id)
    return is_users and not event.actions.rewind_before_invocation_id
