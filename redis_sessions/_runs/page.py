"""What an AG-UI page adds to a run: the ids of its messages, its own tools, and its context."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types
from pydantic import BaseModel

from .._sessions import open_calls

MESSAGE_KEY = "ag_ui"
"""In the `custom_metadata` of a page's message: a `Mark`."""
PAGE_CALLS_KEY = "page_calls"
"""In an event's `custom_metadata`, the ids of its calls to tools that run in the page."""


class Mark(NamedTuple):
    """The run that stored a message, and the ids that the page has for what is in it."""

    run_id: str
    ids: list[str]

    @classmethod
    def on(cls, event: Event) -> "Mark | None":
        match event.author, (event.custom_metadata or {}).get(MESSAGE_KEY):
            case "user", {"run_id": str(run_id), "ids": list(ids)}:
                return cls(run_id, [*map(str, ids)])
        return None


class Page(BaseModel):
    """It is stored with the run's request, and is no part of what makes two requests the same."""

    part_ids: list[str]
    """For each part of the message, the id of the page's message, or of the call it answers."""
    events_seen: int
    """So many of the session's events had none of those."""
    is_only_stored: bool = False
    """The message has results for some of an agent's calls, and it must wait for the others."""
    tools: list[types.FunctionDeclaration] = []
    is_for_every_agent: bool = True
    """If not, an agent gets only the tools that it asks for."""
    values: dict[str, Any] = {}
    """The agent finds them in the state. They are not stored there."""

    def not_stored_in(self, events: Sequence[Event]) -> list[bool]:
        """For each part. Another request may have had the same history, and have run first."""
        stored = {*marked_ids(events[self.events_seen :])}
        return [each not in stored for each in self.part_ids]

    def mark(self, run_id: str, is_kept: Iterable[bool]) -> dict[str, Any]:
        ids = dict.fromkeys(itertools.compress(self.part_ids, is_kept))
        return {MESSAGE_KEY: Mark(run_id, [*ids])._asdict()}


def marked_ids(events: Iterable[Event]) -> Iterator[str]:
    return (each for event in events if (mark := Mark.on(event)) for each in mark.ids)


class _PageTool(BaseTool):
    """It returns nothing, so its agent stops until the page sends the result."""

    def __init__(self, declaration: types.FunctionDeclaration) -> None:
        name, description = declaration.name or "", declaration.description or ""
        super().__init__(name=name, description=description, is_long_running=True)
        self._declaration = declaration

    def _get_declaration(self) -> types.FunctionDeclaration:
        return self._declaration

    async def run_async(self, *, args: dict[str, Any], tool_context: Any) -> None:
        return None


class PageTools:
    """Offers a page's tools to the models of one attempt, and marks the calls to them."""

    def __init__(self, page: Page) -> None:
        self._tools = [*map(_PageTool, page.tools)]
        self._is_for_every_agent = page.is_for_every_agent
        self._wanted: dict[str, set[str]] = {}
        self._offered: dict[str, set[str]] = {}

    def note_wanted(self, agent: str, wants: Callable[[BaseTool], bool]) -> None:
        self._wanted.setdefault(agent, set()).update(t.name for t in self._tools if wants(t))

    def offer(self, agent: str, request: LlmRequest) -> None:
        """A page cannot take the place of one of the agent's own tools."""
        wanted = self._wanted.pop(agent, ())
        tools = [
            each
            for each in self._tools
            if each.name not in request.tools_dict
            and (self._is_for_every_agent or each.name in wanted)
        ]
        request.append_tools([*tools])
        self._offered[agent] = {each.name for each in tools}

    def mark_calls(self, event: Event) -> None:
        offered = self._offered.get(event.author)
        calls = event.get_function_calls() if offered else ()
        if ids := [call.id for call in calls if call.name in (offered or ())]:
            event.custom_metadata = {**(event.custom_metadata or {}), PAGE_CALLS_KEY: ids}


def stop_if_page_is_due(context: ToolContext) -> None:
    """Or the model would go on behind this tool, and again when the page's result has come."""
    for each in open_calls.waiting_for_client(context.session.events):
        is_beside = each.is_made_by(context.agent_name, context.branch)
        is_current = each.event.invocation_id == context.invocation_id
        is_other = each.id != context.function_call_id
        if is_beside and is_current and is_other and is_page_call(each.event, each.id):
            context.actions.skip_summarization = True


def is_page_call(event: Event, call_id: str | None) -> bool:
    ids = (event.custom_metadata or {}).get(PAGE_CALLS_KEY)
    return isinstance(ids, list) and call_id in ids
