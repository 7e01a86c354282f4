"""Every patch of ADK, every name that it does not make public, and what differs by its version.

Those of its server are in _adk_server.py. tests/contract/test_adk_internals.py fails when a release
of ADK changes one of them.
"""

import asyncio
import concurrent.futures
import contextlib
import copy
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.apps import ResumabilityConfig
from google.adk.events import Event
from google.adk.plugins import PluginManager
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, Session, State
from google.genai import types

T = TypeVar("T")

# Names that ADK uses in what it stores and reports

CONFIRMATION_CALL = "adk_request_confirmation"
CREDENTIAL_CALL = "adk_request_credential"
INPUT_CALL = "adk_request_input"
REQUEST_CALLS = CONFIRMATION_CALL, CREDENTIAL_CALL, INPUT_CALL
"""By these it asks a person for something."""
FINISH_TASK_CALL = "finish_task"
TASK_RESULTS = "Task completed.", "Task failed."
OUTPUT_CALL = "set_model_response"
CONTROL_CALLS = "transfer_to_agent", "exit_loop", OUTPUT_CALL, FINISH_TASK_CALL
"""Its tools that only steer the invocation, and have no effect outside the session."""
CONFIRMATION_ERRORS = (
    "This tool call requires confirmation, please approve or reject.",
    "This tool call is rejected.",
)
EXCEPTION_PREFIXES = "Error running ", "Error validating input"
"""Of the result of a call to a sub-agent or a node that has raised."""
SPAN_ATTRIBUTE_PREFIX = "gcp.vertex.agent."
TOKEN_CACHE_SUFFIXES = ("_token_cache", "_existing_exchanged_credential")
"""Of the state keys in which its Google Cloud tools and its OpenAPI tool keep their tokens."""
BOOKKEEPING_PREFIXES = (
    *("_adk", "adk_oauth_", "_code_execut", "_vmaas_", "_antigravity_", "model_consult:"),
    *("grounding:session_fact:", "grounding:turn_fact:"),
    *("multimodal_tool_results_plugin:", "PARTS_RETURNED_BY_TOOLS_ID"),
)
BOOKKEEPING_SUFFIX = ":pending_delta"
"""These two are of the state keys that its tools and plugins keep for themselves."""
METADATA_PREFIXES = "__adk_internal_", "adk:", "a2a:", "adkFile", "file_uri"
"""Of the keys that it keeps in the `custom_metadata` of an event, or of a file in Cloud Storage."""
LOCAL_SERVICES = {
    "InMemoryArtifactService": "in this process",
    "InMemoryMemoryService": "in this process",
    "FileArtifactService": "on disk",
    "PerAgentFileArtifactService": "on disk",
    "SqliteMemoryService": "in SQLite",
}
"""Where each keeps its data. By name, as some are private, and some are not in every version."""


def ends_a_task(event: Event) -> bool:
    return any(
        each.name == FINISH_TASK_CALL and (each.response or {}).get("result") in TASK_RESULTS
        for each in event.get_function_responses()
    )


def task_failure() -> types.FunctionResponse:
    return types.FunctionResponse(name=FINISH_TASK_CALL, response={"result": TASK_RESULTS[1]})


def node_of(event: Event) -> Any:
    """The `node_info` for another event of the same node, which is not that node's output."""
    return type(event.node_info)(path=event.node_info.path)


def v0_event_columns() -> list[str]:
    """Of the first schema of its database service."""
    from google.adk.sessions.schemas.v0 import StorageEvent

    return [column.name for column in StorageEvent.__table__.columns]


# Sessions and the Runner

_MARKER = "_storage_update_marker"


def marker_of(session: Session) -> str | None:
    """The text that a session service may keep on a Session. ADK's copies and wrappers keep it."""
    return (session.__pydantic_private__ or {}).get(_MARKER)


def set_marker(session: Session, text: str) -> None:
    session.__pydantic_private__[_MARKER] = text  # type: ignore[index]


def on_call_stack(kind: type[T]) -> Iterator[T]:
    """The values of that type in those of ADK's functions that led to this call, nearest first.

    ADK's interfaces pass a service only ids or bare values, and not what they belong to.
    """
    return (value for value in _locals_on_call_stack() if isinstance(value, kind))


def session_in_use() -> Session | None:
    """That of the invocation, or of the tool's or callback's context, which made this call."""
    for value in _locals_on_call_stack():
        if isinstance(value, InvocationContext | ReadonlyContext):
            return value.session
    return None


def outermost_invocation(context: Context | InvocationContext) -> InvocationContext:
    """An AgentTool runs its agent on services in memory. Only the artifacts' one leads back out."""
    invocation = context.get_invocation_context() if isinstance(context, Context) else context
    caller = getattr(invocation.artifact_service, "tool_context", None)
    return outermost_invocation(caller) if isinstance(caller, Context) else invocation


def state_in_use() -> State | None:
    """The one through which a Session's dict is being used. Each call and callback has its own."""
    frame = inspect.currentframe()
    for _ in range(10):  # only our own frames lie between, and the whole stack is slow to walk
        frame = frame and frame.f_back
        if frame and frame.f_globals.get("__name__") == State.__module__:
            found = frame.f_locals.get("self")
            return found if isinstance(found, State) else None
    return None


def _locals_on_call_stack() -> Iterator[object]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("google.adk."):
            yield from [*frame.f_locals.values()]


def abort_argument(runner: Runner, signal: asyncio.Event) -> dict[str, Any]:
    """For `run_async`. ADK 2.8 takes no signal."""
    run_async = getattr(runner.run_async, "__func__", runner.run_async)
    return {"abort_signal": signal} if _takes_abort_signal(run_async) else {}


@functools.lru_cache(maxsize=16)
def _takes_abort_signal(run_async: Callable[..., Any]) -> bool:
    return "abort_signal" in inspect.signature(run_async).parameters


def stock_class_of(agent: object) -> type[BaseAgent] | None:
    """The class of ADK's whose control flow the agent has, or None if it has its own."""
    for kind in LlmAgent, SequentialAgent, LoopAgent, ParallelAgent:
        flow = (getattr(type(agent), n, None) is getattr(kind, n) for n in _CONTROL_FLOW)
        if isinstance(agent, kind) and all(flow):
            return kind
    return None


_CONTROL_FLOW = "run_async", "_run_async_impl"


def resuming_runner(
    runner: Runner,
    sessions: BaseSessionService,
    plugins: PluginManager,
    first: BaseAgent | None,
    message: types.Content | None,
) -> Runner:
    """A copy that takes up the invocation of a stored message, and begins it with `first`.

    A plugin must set the context's agent, which is how `first` begins unless the root is an
    LlmAgent.
    """
    resuming = copy.copy(runner)
    resuming.session_service, resuming.plugin_manager = sessions, plugins
    find = resuming._find_user_message_for_invocation  # 2.8's passes over one with no text
    vars(resuming)["_find_user_message_for_invocation"] = lambda *a, **k: find(*a, **k) or message
    if not isinstance(runner.agent, LlmAgent):
        # Only a resumable Runner takes no new message. All else must follow the app's own config.
        as_configured = copy.copy(resuming)
        resuming.resumability_config = ResumabilityConfig(is_resumable=True)
        for name in "_new_invocation_context", "_find_agent_to_run":
            vars(resuming)[name] = getattr(as_configured, name)
    elif first:
        if isinstance(first, LlmAgent) and first.name == runner.agent.name:
            first.mode = first.mode or "chat"  # 2.8 sets the root's only as it first runs it
        run_node = resuming._run_node_async
        vars(resuming)["_run_node_async"] = lambda **given: run_node(**given | {"node": first})
    elif message and not routes_by_the_message():
        vars(resuming)["_find_agent_to_run"] = lambda session, root: runner._find_agent_to_run(
            session.model_copy(update={"events": session.events[:-1]}), root
        )
    return resuming


def routes_by_the_message() -> bool:
    """Under an LlmAgent root, 2.8 picks the agent before it has seen the new message."""
    return hasattr(inspect.getmodule(Runner), "_session_for_routing")


ThreadCall = concurrent.futures.Future[Any]


def watch_tool_threads(max_workers: int | None, note: Callable[[ThreadCall], ThreadCall]) -> None:
    """From now on, `note` gets each call in one of ADK's pools, in the context that submits it.

    ADK waits for what it returns. Its own toolsets use the default pool. 2.8 has pools for live
    calls only.
    """
    if get_pool := _tool_pools():
        for pool in [get_pool(), *([get_pool(max_workers)] if max_workers else [])]:
            vars(pool).setdefault("submit", functools.partial(_submit, pool, note))


def has_tool_threads() -> bool:
    return _tool_pools() is not None


def _submit(pool: Any, note: Callable[[ThreadCall], ThreadCall], *call: Any) -> ThreadCall:
    return note(type(pool).submit(pool, *call))


@functools.cache
def _tool_pools() -> Any:
    with contextlib.suppress(ImportError, AttributeError):
        return importlib.import_module("google.adk.utils._sync_runner").get_tool_thread_pool
    return None
