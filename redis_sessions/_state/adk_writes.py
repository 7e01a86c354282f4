"""Recognises the state that ADK writes for itself. No user could choose a policy for it."""

import json
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.agents.invocation_context import InvocationContext
from google.adk.auth import AuthCredential
from google.adk.events import Event
from google.adk.tools.agent_tool import AgentTool
from google.genai import types

from .. import _adk
from .records import TEMP_PREFIX
from .secrets import is_token_cache, is_whole_credential


def is_adks_own(key: str, value: Any) -> bool:
    """A token cache, a credential, or the bookkeeping of one of ADK's tools and plugins."""
    return (
        key.removeprefix(TEMP_PREFIX).startswith(_adk.BOOKKEEPING_PREFIXES)
        or key.endswith(_adk.BOOKKEEPING_SUFFIX)
        or is_token_cache(key)
        or (key.startswith("adk_") and value is None)  # a credential that could not be had
        or isinstance(value, AuthCredential)
        or is_whole_credential(value)
    )


def assigns(event: Event, key: str) -> bool:
    """Whether ADK has put the key into the event's delta, for a rewind or as an `output_key`."""
    if event.actions.rewind_before_invocation_id:
        return True
    return _is_reply(event, event.actions.state_delta.get(key)) and not _is_of_custom_agent(event)


def forwards_an_assignment(delta: object, key: str) -> bool:
    """For the delta of a child's event, which AgentTool is copying to the parent's state."""
    event = next((e for e in _adk.on_call_stack(Event) if e.actions.state_delta is delta), None)
    if event is None:
        return False
    return assigns(event, key) or (bool(count_results(event)) and key in _nested_output_keys())


def _nested_output_keys() -> set[str | None]:
    """Those of the AgentTools inside the current one's child, which arrive with a tool's result."""
    child = getattr(next(_adk.on_call_stack(AgentTool), None), "agent", None)
    keys, seen, to_visit = set(), set(), [(child, False)]
    while to_visit:
        agent, is_nested = to_visit.pop()
        if (id(agent), is_nested) not in seen:  # agents may call each other
            seen.add((id(agent), is_nested))
            keys.add(getattr(agent, "output_key", None) if is_nested else None)
            to_visit += [(each, is_nested) for each in getattr(agent, "sub_agents", ())]
            tools = getattr(agent, "tools", ())
            to_visit += [(each.agent, True) for each in tools if isinstance(each, AgentTool)]
    return keys


def _is_of_custom_agent(event: Event) -> bool:
    agent = getattr(next(_adk.on_call_stack(InvocationContext), None), "agent", None)
    author = agent.root_agent.find_agent(event.author) if isinstance(agent, BaseAgent) else None
    return author is not None and not hasattr(author, "output_key")


def _is_reply(event: Event, value: Any) -> bool:
    """ADK does not mark an `output_key`, so it is known by its value."""
    if event.output is not None and value is event.output and count_results(event):
        return True  # a task's result
    parts = parts_of(event) if event.author != "user" else []
    texts = [part.text for part in parts if isinstance(part.text, str) and not part.thought]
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


def count_results(event: Event) -> int:
    return sum(bool(part.function_response) for part in parts_of(event))


def may_end_a_turn(event: Event) -> bool:
    if event.author == "user" and event.content is not None:
        return False
    waits = event.actions.skip_summarization or event.long_running_tool_ids
    return bool(waits) or not any(p.function_call or p.function_response for p in parts_of(event))


def parts_of(event: Event) -> list[types.Part]:
    """ADK's own methods fail on content that was assigned past pydantic's checks. We store it."""
    parts = getattr(event.content, "parts", None)
    return [each for each in parts if isinstance(each, types.Part)] if type(parts) is list else []


def is_from_request(event: Event) -> bool:
    """ADK wraps the state delta of a request, or of a call to the Runner, in such an event."""
    is_users = event.author == "user" and bool(event.invocation_id)
    return is_users and not event.actions.rewind_before_invocation_id
