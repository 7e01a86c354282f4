"""Events that come between parallel calls and their results, and the calls that come after."""

import asyncio

import pytest
from google.adk.agents import LlmAgent, ParallelAgent, SequentialAgent
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.tools import FunctionTool
from google.adk.workflow import START, RetryConfig, Workflow
from google.genai import types
from support.agents import Replies, call, say
from support.helpers import APP, SESSION
from support.parallel import calling, outcome

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
anywhere = pytest.mark.parametrize("is_in_branch", [False, True])


def in_order(*agents, is_in_branch=False):
    steps = SequentialAgent(name="steps", sub_agents=[*agents])
    return ParallelAgent(name="lone", sub_agents=[steps]) if is_in_branch else steps


async def announce(context, **fields):
    event = Event(author=context.agent_name, branch=context.branch, **fields)
    await context.get_invocation_context().session_service.append_event(context.session, event)


def idle():
    return "done"


def replacing(value):
    def replace(tool_context):
        tool_context.actions.state_delta["cart"] = list(value)

    return replace, {}


class Shoppers:
    """Two calls that both read the cart before either sets it."""

    def __init__(self, *, in_threads=False, then=None):
        self._tasks, self.have_read, both_have_read = [], asyncio.Event(), asyncio.Barrier(2)

        async def add(item: str, tool_context):
            cart = tool_context.state["cart"]
            self._tasks.append(asyncio.current_task())
            await both_have_read.wait()
            self.have_read.set()
            if in_threads:
                await asyncio.to_thread(tool_context.state.update, {"cart": [*cart, item]})
            else:
                tool_context.state["cart"] = [*cart, item]
            if then:
                await then(tool_context)

        self.calls = [(add, {"item": "bun"}), (add, {"item": "jam"})]

    async def finished(self):
        await self.have_read.wait()
        await asyncio.wait(self._tasks)


@anywhere
@pytest.mark.parametrize("in_threads", [False, True])
@pytest.mark.parametrize("note", ["text", "an error", "another key", "the same key"])
async def test_an_event_before_the_results_loses_no_finished_calls_change(
    simple, note, in_threads, is_in_branch
):
    shoppers = Shoppers(in_threads=in_threads)

    async def report(tool_context):
        await shoppers.finished()
        if note == "text":
            await announce(tool_context, content=types.ModelContent("Working on it"))
        elif note == "an error":
            await announce(tool_context, error_code="Slow")
        elif note == "another key":
            await announce(tool_context, state={"progress": 1})
        else:
            cart = tool_context.session.state["cart"]
            await announce(tool_context, state={"cart": [*cart, "gift"]})

    root = in_order(calling([*shoppers.calls, (report, {})]), is_in_branch=is_in_branch)
    state = await outcome(simple, root, {"cart": []})
    assert sorted(state["cart"]) == ["bun", *["gift"] * (note == "the same key"), "jam"]


async def test_nor_when_the_calls_were_confirmed_in_a_later_turn(service):
    shoppers = Shoppers()

    async def report(tool_context):
        await shoppers.finished()
        await announce(tool_context)

    calls = [*shoppers.calls, (report, {})]
    agent = LlmAgent(
        name="a",
        model=Replies(replies=[[call(tool, **args) for tool, args in calls]]),
        tools=[FunctionTool(tool, require_confirmation=True) for tool in dict(calls)],
    )
    runner = Runner(**APP, agent=agent, session_service=service)
    await service.create_session(**SESSION, state={"cart": []})
    events = await say(runner, "go")
    answers = [
        types.FunctionResponse(id=each.id, name=each.name, response={"confirmed": True})
        for event in events
        for each in event.get_function_calls()
        if each.name == "adk_request_confirmation"
    ]
    await say(runner, [types.Part(function_response=each) for each in answers])
    assert sorted((await service.get_session(**SESSION)).state["cart"]) == ["bun", "jam"]


@anywhere
async def test_calls_that_announce_their_own_changes_keep_each_others(simple, is_in_branch):
    one_at_a_time = asyncio.Lock()

    async def publish(tool_context):
        async with one_at_a_time:
            await announce(tool_context, state={"cart": tool_context.state["cart"]})

    root = in_order(calling(Shoppers(then=publish).calls), is_in_branch=is_in_branch)
    assert sorted((await outcome(simple, root, {"cart": []}))["cart"]) == ["bun", "jam"]


async def test_a_calls_last_write_replaces_what_it_has_announced(simple):
    async def work(tool_context):
        tool_context.state["job"] = {"done": 0}
        await announce(tool_context, state={"job": {"done": 50}})
        tool_context.actions.state_delta["job"] = {"done": 100}

    assert await outcome(simple, calling([(work, {}), (idle, {})])) == {"job": {"done": 100}}


@pytest.mark.parametrize("helper_writes", [False, True])
async def test_an_event_hides_nothing_that_a_helper_task_has_done(simple, helper_writes):
    has_read, is_announced = asyncio.Event(), asyncio.Event()

    async def add_bun(tool_context):
        async def helper():
            if helper_writes:
                tool_context.state["cart"] = [*tool_context.state["cart"], "gift"]
            return list(tool_context.state["cart"])

        (cart,) = await asyncio.gather(helper())
        has_read.set()
        await is_announced.wait()
        tool_context.state["cart"] = [*cart, "bun"]

    async def add_jam(tool_context):
        await has_read.wait()
        await announce(tool_context)
        tool_context.state["cart"] = [*tool_context.state["cart"], "jam"]
        is_announced.set()

    state = await outcome(simple, calling([(add_bun, {}), (add_jam, {})]), {"cart": []})
    assert sorted(state["cart"]) == ["bun", *["gift"] * helper_writes, "jam"]


@anywhere
@pytest.mark.parametrize("output_key", [None, "cart"])
@pytest.mark.parametrize("in_threads", [False, True])
@pytest.mark.parametrize(("value", "calls"), [(["bun"], 1), ([], 2)], ids=str)
async def test_calls_that_are_stored_do_not_hide_a_later_calls_delta(
    simple, output_key, in_threads, value, calls, is_in_branch
):
    first = calling(Shoppers(in_threads=in_threads).calls, output_key=output_key)
    second = calling([replacing(value), (idle, {})][:calls], name="b")
    root = in_order(first, second, is_in_branch=is_in_branch)
    assert await outcome(simple, root, {"cart": []}) == {"cart": value}


async def test_nor_do_calls_whose_round_failed(simple):
    shoppers = Shoppers()

    async def fail():
        await shoppers.finished()
        raise ValueError("The till is closed")

    retried = calling(
        [*shoppers.calls, (fail, {})],
        [replacing(["tea"]), (idle, {})],
        retry_config=RetryConfig(max_attempts=2, initial_delay=0),
    )
    root = Workflow(name="all", edges=[(START, retried)])
    assert await outcome(simple, root, {"cart": []}) == {"cart": ["tea"]}


async def test_a_callbacks_write_that_an_output_key_replaced_is_over(simple):
    def clear(callback_context, llm_response):
        callback_context.state["cart"] = []

    first = LlmAgent(
        name="first",
        model=Replies(replies=[[types.Part(text='["tea"]')]]),
        after_model_callback=clear,
        output_schema=list[str],
        output_key="cart",
    )
    second = calling([replacing(["bun"]), (idle, {})])
    assert await outcome(simple, in_order(first, second)) == {"cart": ["bun"]}
