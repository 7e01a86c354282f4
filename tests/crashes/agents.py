"""Builds a drawn tree from ADK's own classes. Its models know nothing but their prompts."""

import asyncio
import copy
import re
from dataclasses import dataclass, field
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool, exit_loop
from google.adk.workflow import JoinNode, Workflow
from google.genai import types


@dataclass
class World:
    """All that happens outside Redis."""

    effects: list = field(default_factory=list)
    """The name of each tool, function or custom agent that began, with its call's id."""
    callbacks: list = field(default_factory=list)
    prompts: list = field(default_factory=list)
    """The agent, its prompt as a sorted list of parts, and the calls there that lack a response."""
    inside_tool: Any = None
    model_seconds: Any = None
    """Gives how long a model takes, by its agent's name."""

    def copy(self):
        return World(*map(copy.copy, (self.effects, self.callbacks, self.prompts)))

    async def act(self, name, call_id=None):
        self.effects.append((name, call_id))
        if self.inside_tool:
            await self.inside_tool(name)
        for _ in range(int(name[1:]) % 3):
            await asyncio.sleep(0)


def app_of(tree, is_resumable, world):
    config = ResumabilityConfig(is_resumable=True) if is_resumable else None
    return App(name="cafe", root_agent=_build(tree, world), resumability_config=config)


def _build(node, world):
    if node.kind == "function":
        return _function(node.name, world)
    if node.kind == "workflow":
        chain = ["START"]
        for each in node.children:
            branches = tuple(
                _build(branch, world) for branch in each.children if each.kind == "fork"
            )
            chain += [branches, JoinNode(name=each.name)] if branches else [_build(each, world)]
        return Workflow(name=node.name, edges=[tuple(chain)])
    fields = {
        "name": node.name,
        "sub_agents": [_build(each, world) for each in node.children],
        "before_agent_callback": _callback(f"before_{node.name}", node.before, world),
        "after_agent_callback": _callback(f"after_{node.name}", node.after, world),
    }
    match node.kind:
        case "sequential":
            return SequentialAgent(**fields)
        case "parallel":
            return ParallelAgent(**fields)
        case "loop":
            return LoopAgent(**fields, max_iterations=node.rounds)
        case "custom":
            return _Custom(**fields, world=world)
    modes = [call for call in node.calls() if call.kind in ("single_turn", "task")]
    fields["sub_agents"] += [_build(call.agent, world) for call in modes]
    fields |= {} if node.sees_history else {"include_contents": "none"}
    return LlmAgent(
        **fields,
        mode=node.mode,
        model=_Model(node=node, world=world),
        tools=[exit_loop, *(_tool(call, world) for call in node.calls() if call not in modes)],
        output_key=f"output_{node.name}" if node.has_output_key else None,
    )


def _callback(name, kind, world):
    def callback(callback_context):
        world.callbacks.append(name)
        if kind == "state":
            callback_context.state[name] = callback_context.state.get(name, 0) + 1
        return types.ModelContent(name) if kind == "text" else None

    return callback if kind else None


def _function(name, world):
    async def function():
        await world.act(name)
        return name

    function.__name__ = name
    return function


def _tool(call, world):
    async def function(tool_context):
        await world.act(call.name, tool_context.function_call_id)
        if call.kind == "job":
            return None
        tool_context.state[call.name] = tool_context.state.get(call.name, 0) + 1
        return {"done": call.name}

    function.__name__ = call.name
    if call.kind == "agent_tool":
        return AgentTool(_build(call.agent, world))
    if call.kind.endswith("job"):
        return LongRunningFunctionTool(function)
    return FunctionTool(function, require_confirmation=call.kind == "confirmed")


class _Custom(BaseAgent):
    world: Any

    async def _run_async_impl(self, ctx):
        await self.world.act(self.name)
        where = {"invocation_id": ctx.invocation_id, "branch": ctx.branch}
        yield Event(**where, author=self.name, content=types.ModelContent(f"{self.name} is done"))


class _Model(BaseLlm):
    model: str = "scripted"
    node: Any
    world: Any

    async def generate_content_async(self, llm_request, stream=False):
        node, contents = self.node, llm_request.contents
        parts = [part for content in contents for part in content.parts]
        self.world.prompts.append((node.name, sorted(map(_told, parts)), _unpaired(contents)))
        if self.world.model_seconds:
            await asyncio.sleep(self.world.model_seconds(node.name))
        own = [part for content in contents if content.role == "model" for part in content.parts]
        entries = sum(map(self._ends_an_entry, own))
        script = node.scripts[min(entries, len(node.scripts) - 1)]
        # Where another branch's events fall among its own must not change its script.
        last = next((each.parts for each in reversed(contents) if _told(each.parts[0])), [])
        answered = {part.function_response.name for part in last if part.function_response}
        done = [n for n, step in enumerate(script.steps, 1) if answered & {c.name for c in step}]
        steps, reply = script.steps[max(done, default=0) :], []
        for call in steps[0] if steps else ():
            reply.append(_call(call.name, **{"request": "go"} if call.agent else {}))
        if not steps or (len(steps) == 1 and script.ends_beside_calls):
            reply.append(self._end(script.end))
        elif node.has_output_key:
            reply.insert(0, types.Part(text="One moment. "))
        yield LlmResponse(content=types.Content(role="model", parts=reply))

    def _end(self, end):
        if end == "text":
            return types.Part(text=f"{self.node.name} is done")
        if end in ("exit_loop", "finish_task"):
            return _call(end, **{"result": "finished"} if end == "finish_task" else {})
        return _call("transfer_to_agent", agent_name=end)

    def _ends_an_entry(self, part):
        is_transfer = part.function_call and part.function_call.name == "transfer_to_agent"
        return bool(is_transfer) or part.text == f"{self.node.name} is done"


def _call(name, **args):
    return types.Part.from_function_call(name=name, args=args)


def _told(part):
    """Without what a tool returned, which a crash may change to "outcome unknown"."""
    if called := part.function_call or part.function_response:
        return f"{'call' if part.function_call else 'result'} {called.name}"
    if part.text.startswith("For context:"):  # ADK opens each event of another agent so
        return ""
    return re.sub(r"(?s)returned result:.*", "returned", part.text)


def _unpaired(contents):
    names = []
    for content, following in zip(contents, [*contents[1:], None], strict=False):
        calls = [part.function_call.name for part in content.parts if part.function_call]
        parts = following.parts if following else []
        responses = [part.function_response.name for part in parts if part.function_response]
        names += calls if calls and sorted(calls) != sorted(responses) else []
    return names
