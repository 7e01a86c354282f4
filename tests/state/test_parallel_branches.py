"""Branches, nodes and AgentTools that share one Session, under a plain Runner."""

import asyncio
import json

import pytest
from google.adk.agents import BaseAgent, LlmAgent, ParallelAgent
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import AgentTool
from google.adk.workflow import START, JoinNode, Workflow
from google.genai import types
from pydantic import BaseModel
from support.agents import Replies
from support.helpers import SESSION, USER, eventually, write
from support.parallel import calling, outcome

from redis_sessions import StateConflictError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ITEMS = ["latte", "bagel", "latte"]


@pytest.mark.parametrize("kind", ["tools", "deltas", "nodes"])
async def test_branches_keep_each_others_changes(backend, kind):
    all_have_read = asyncio.Barrier(3)

    async def changed(state, item):
        cart, count = state.get("user:cart", []), state.get("n", 0)
        await all_have_read.wait()
        return {"user:cart": [*cart, item], "n": count + 1}

    async def add(item: str, tool_context):
        tool_context.state.update(await changed(tool_context.state, item))

    class Custom(BaseAgent):
        async def _run_async_impl(self, ctx):
            for _ in range(2):
                delta = await changed(ctx.session.state, self.name[0])
                actions = EventActions(state_delta=delta)
                yield Event(author=self.name, branch=ctx.branch, actions=actions)

    def node(name):
        async def function(ctx):
            for _ in range(2):
                await add(name[0], ctx)

        function.__name__ = name
        return function

    def branch(name):
        step = [(add, {"item": name[0]})]
        return Custom(name=name) if kind == "deltas" else calling(step, step, name=name)

    names = ["a1", "a2", "b"]
    root = ParallelAgent(name="all", sub_agents=[*map(branch, names)])
    if kind == "nodes":
        root = Workflow(name="all", edges=[(START, tuple(map(node, names)), JoinNode(name="j"))])
    state = await outcome(backend, root, conflicts={"n": "add"})
    assert (sorted(state["user:cart"]), state["n"]) == (list("aaaabb"), 6)


@pytest.mark.parametrize("first", "ab")
@pytest.mark.parametrize("kind", ["tools", "callbacks", "nodes"])
async def test_branches_that_read_in_tasks_of_their_own(simple, kind, first):
    service, both_have_read, a_has_read = simple.service(), asyncio.Barrier(2), asyncio.Event()

    async def load(state):
        return state["cart"], state["n"]

    async def add(item: str, tool_context):
        if item == "b":
            await a_has_read.wait()
        cart, count = await asyncio.create_task(load(tool_context.state))
        a_has_read.set()
        await both_have_read.wait()
        if item != first:
            await eventually(has_a_change)
        tool_context.state.update({"cart": [*cart, item], "n": count + 1})

    async def has_a_change():
        return (await service.get_session(**SESSION)).state["n"]

    def branch(name):
        async def node(ctx):
            await add(name, ctx)

        async def callback(callback_context):
            await add(name, callback_context)

        node.__name__ = name
        if kind == "callbacks":
            return calling(name=name, after_agent_callback=callback)
        return node if kind == "nodes" else calling([(add, {"item": name})], name=name)

    if kind == "nodes":
        root = Workflow(name="all", edges=[(START, tuple(map(branch, "ab")), JoinNode(name="j"))])
    else:
        root = ParallelAgent(name="all", sub_agents=[*map(branch, "ab")])
    state = await outcome(simple, root, {"cart": [], "n": 0}, conflicts={"n": "add"})
    assert (sorted(state["cart"]), state["n"]) == (["a", "b"], 2)


async def test_branches_assign_a_key_that_a_finished_branch_had_read(simple):
    service, both_are_here = simple.service(), asyncio.Barrier(2)

    async def look(tool_context):
        return tool_context.state["k"]

    async def assign(number: int, tool_context):
        await eventually(has_looked)
        await both_are_here.wait()
        tool_context.state["k"] = number

    async def has_looked():
        events = (await service.get_session(**SESSION)).events
        return any(each.author == "r" and each.is_final_response() for each in events)

    writers = [calling(*[[(assign, {"number": n})]] * 2, name=f"w{n}") for n in (1, 2)]
    root = ParallelAgent(name="all", sub_agents=[calling([(look, {})], name="r"), *writers])
    assert (await outcome(simple, root, {"k": 0}))["k"] in (1, 2)


async def test_a_branchs_late_event_does_not_undo_another_sessions_change(simple, wire):
    service, both_have_read, both_have_set = simple.service(), *map(asyncio.Barrier, (2, 2))

    async def rival():
        session = await service.create_session(**USER)
        await write(service, session, {"user:cart": [*session.state.get("user:cart", []), "r"]})

    async def add(item: str, tool_context):
        cart = tool_context.state.get("user:cart", [])
        await both_have_read.wait()
        tool_context.state["user:cart"] = [*cart, item]
        if await both_have_set.wait():
            wire.after("append", rival)

    branches = [calling([(add, {"item": name})], name=name) for name in "ab"]
    state = await outcome(simple, ParallelAgent(name="all", sub_agents=branches))
    assert sorted(state["user:cart"]) == ["a", "b", "r"]


async def test_tasks_that_append_through_one_session(service):
    session, all_have_read = await service.create_session(**SESSION), asyncio.Barrier(3)

    async def add(item):
        cart = session.state.get("cart", [])
        await all_have_read.wait()
        return await write(service, session, {"cart": [*cart, item]})

    for appended in await asyncio.gather(*map(add, ITEMS)):
        await service.append_event(session, appended)
    stored = await service.get_session(**SESSION)
    assert stored.state == session.state and len(stored.events) == 3
    assert sorted(stored.state["cart"]) == sorted(ITEMS)


def asking_thrice(child, **fields):
    calls = [types.Part.from_function_call(name="child", args={"request": n}) for n in "abc"]
    return LlmAgent(name="a", model=Replies(replies=[calls]), tools=[AgentTool(child)], **fields)


async def test_three_calls_to_an_agent_tool_with_an_output_key(simple):
    all_are_here = asyncio.Barrier(3)

    async def wait(callback_context, llm_request):
        await all_are_here.wait()

    model = Replies(replies=["x", "y", "z"])
    child = LlmAgent(name="child", model=model, output_key="answer", before_model_callback=wait)
    state = await outcome(simple, asking_thrice(child, instruction="{answer?}"), {"answer": "old"})
    assert state["answer"] in "xyz"


async def test_the_children_of_agent_tools_keep_each_others_items(simple):
    all_have_read = asyncio.Barrier(3)

    async def add(callback_context):
        cart = callback_context.state.get("cart", [])
        await all_have_read.wait()
        callback_context.state["cart"] = [*cart, callback_context.user_content.parts[0].text]

    child = LlmAgent(name="child", model=Replies(), before_agent_callback=add)
    assert sorted((await outcome(simple, asking_thrice(child)))["cart"]) == ["a", "b", "c"]


@pytest.mark.parametrize("start", [{}, {"cart": {"items": [], "total": 0}}])
async def test_the_children_of_agent_tools_are_refused_where_an_item_would_be_lost(simple, start):
    all_have_read = asyncio.Barrier(3)

    async def add(callback_context):
        cart = callback_context.state.get("cart", {"items": [], "total": 0})
        await all_have_read.wait()
        items = [*cart["items"], callback_context.user_content.parts[0].text]
        callback_context.state["cart"] = {"items": items, "total": cart["total"] + 3}

    child = LlmAgent(name="child", model=Replies(), before_agent_callback=add)
    with pytest.raises(StateConflictError, match=r"may have read it.*merge=cart"):
        await outcome(simple, asking_thrice(child), start)


class Plan(BaseModel):
    steps: list[str]


class AsksItsChild(BaseLlm):
    model: str = "asks"

    async def generate_content_async(self, llm_request, stream=False):
        has_asked = llm_request.contents[-1].parts[0].function_response
        call = types.Part.from_function_call(name="inner", args={"request": "plan"})
        yield LlmResponse(content=types.ModelContent("done" if has_asked else [call]))


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("schema", "outputs"),
    [(Plan, [{"steps": [name, "serve"]} for name in "xyz"]), (int, [1, 2, 3])],
)
async def test_structured_outputs_of_an_agent_tool_are_not_mixed(
    simple, schema, outputs, is_nested
):
    all_are_here = asyncio.Barrier(3)

    async def wait(callback_context, llm_request):
        await all_are_here.wait()

    child = LlmAgent(
        name="inner" if is_nested else "child",
        model=Replies(replies=[*map(json.dumps, outputs)]),
        output_key="answer",
        output_schema=schema,
        before_model_callback=wait,
    )
    if is_nested:
        child = LlmAgent(name="child", model=AsksItsChild(), tools=[AgentTool(child)])
    assert (await outcome(simple, asking_thrice(child)))["answer"] in outputs


@pytest.mark.parametrize("kind", ["nodes", "agents"])
async def test_a_value_that_is_also_the_output_is_no_output_key(simple, kind):
    all_have_read = asyncio.Barrier(3)

    async def with_item(state, item):
        cart = [*state["cart"], item]
        await all_have_read.wait()
        return cart

    def node(name):
        async def function(ctx):
            cart = await with_item(ctx.state, name)
            return Event(output=cart, state={"cart": cart})

        function.__name__ = name
        return function

    class Custom(BaseAgent):
        async def _run_async_impl(self, ctx):
            cart = await with_item(ctx.session.state, self.name)
            reply = types.ModelContent(json.dumps(cart))
            yield Event(author=self.name, branch=ctx.branch, content=reply, state={"cart": cart})

    root = ParallelAgent(name="all", sub_agents=[Custom(name=name) for name in "abc"])
    if kind == "nodes":
        root = Workflow(name="all", edges=[(START, tuple(map(node, "abc")), JoinNode(name="j"))])
    assert sorted((await outcome(simple, root, {"cart": []}))["cart"]) == ["a", "b", "c"]
