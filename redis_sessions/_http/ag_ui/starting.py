"""Gives a request its runs: those that it has had already, and new ones for what is new in it."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ag_ui.core import RunAgentInput
from ag_ui_adk import CONTEXT_STATE_KEY, AGUIToolset
from google.adk.agents import RunConfig
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.agents.run_config import StreamingMode  # type: ignore[attr-defined]
from google.adk.sessions import Session
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from ... import _adk, _adk_server
from ..._common.caller import current_caller, is_end_user
from ..._common.errors import IdempotencyError
from ..._common.limits import check_name
from ..._runs.model import Moves, OnBusy, Run
from ..._runs.observer import page_tools_in
from ..._runs.page import Mark, Page
from ..._runs.request import RunRequest
from ..._runs.store import digest
from ..._runs.worker import Started
from ..._store.keys import Owner
from ..replica import Replica
from .news import news_in
from .state import PageState

FORWARDED_PROPS_KEY = "_ag_ui_forwarded_props"


async def runs_of(replica: Replica, thread: Owner, run_id: str) -> list[Run | None]:
    """Those of a request's answers and of its text."""
    return [await replica.worker.find(thread, key, current_caller()) for key in _keys(run_id)]


async def start(
    replica: Replica, thread: Owner, request: RunAgentInput, session: Session | None
) -> list[Started]:
    """In their order. `session` must have been read first, or a run could slip in between."""
    events = session.events if session else []
    news, earlier = news_in(request, events), await runs_of(replica, thread, request.run_id)
    stored_by = {mark.run_id for mark in map(Mark.on, events) if mark}
    if news.text and earlier[1] and earlier[1].id in stored_by:
        raise IdempotencyError("This runId was already used for another message")
    asked = [
        await _request_for(replica, thread, request, parts, session) if parts and not run else None
        for parts, run in zip(news, earlier, strict=True)
    ]
    if first := next(filter(None, asked), None):
        changes = PageState(replica.rights).changes(request.state, session.state if session else {})
        asked[asked.index(first)] = replace(first, state_delta=changes or None)
    moves: Moves = "once begun" if replica.on_disconnect == "abort" else "always"
    started = list[Started]()
    for key, run, new in zip(_keys(request.run_id), earlier, asked, strict=True):
        on_busy: OnBusy = "enqueue" if started else replica.on_busy
        if run:
            started.append(Started(thread, run))
        elif new and new.page:
            started.append(
                await replica.worker.start(
                    thread,
                    new,
                    on_busy=on_busy,
                    idempotency_key=key,
                    fingerprint=json.dumps(new.page.part_ids),
                    moves=moves,
                    creates_session=True,
                )
            )
    return started


def _keys(run_id: str) -> tuple[str, str]:
    return f"answers/{digest(check_name('runId', run_id))}", run_id


async def _request_for(
    replica: Replica,
    thread: Owner,
    request: RunAgentInput,
    parts: Sequence[tuple[str, types.Part]],
    session: Session | None,
) -> RunRequest:
    message = types.Content(role="user", parts=[part for _, part in parts])
    if is_end_user(caller := current_caller()):
        await replica.rights.check_message(caller, thread, message, may_be_retry=True)
    root = (await _adk_server.enter_app(replica.adk, thread.app)).agent
    values = {
        CONTEXT_STATE_KEY: [each.model_dump() for each in request.context or ()],
        FORWARDED_PROPS_KEY: request.forwarded_props,
    }
    page = Page(
        part_ids=[check_name("A message's id", id) for id, _ in parts],
        events_seen=len(session.events) if session else 0,
        tools=[
            types.FunctionDeclaration(
                name=each.name, description=each.description, parameters_json_schema=each.parameters
            )
            for each in {each.name: each for each in request.tools or ()}.values()
            if each.name not in (*_adk.REQUEST_CALLS, *_adk.CONTROL_CALLS)
        ],
        is_for_every_agent=not _has_toolset(root),
        values={name: value for name, value in values.items() if value},
    )
    config = RunConfig(streaming_mode=StreamingMode.SSE)
    if (limit := _adk_server.max_llm_calls(replica.adk)) is not None:
        config.max_llm_calls = limit
    return RunRequest(new_message=message, run_config=config, caller=caller, page=page)


def _has_toolset(agent: Any) -> bool:
    tools = getattr(agent, "tools", ())
    inner = [
        *getattr(agent, "sub_agents", ()),
        *getattr(getattr(agent, "graph", None), "nodes", ()),
    ]
    return any(isinstance(each, AGUIToolset) for each in tools) or any(map(_has_toolset, inner))


def serve_toolsets() -> None:
    """`AGUIToolset` is a placeholder that raises. Here it says which of a page's tools it wants."""

    async def get_tools(
        toolset: AGUIToolset, readonly_context: ReadonlyContext | None = None
    ) -> list[BaseTool]:
        context, wanted = readonly_context, toolset.tool_filter

        def wants(tool: BaseTool) -> bool:
            return wanted(tool, context) if callable(wanted) else not wanted or tool.name in wanted

        if context and (tools := page_tools_in(context.session)):
            tools.note_wanted(context.agent_name, wants)
        return []

    AGUIToolset.get_tools = get_tools  # type: ignore[assignment,method-assign]
