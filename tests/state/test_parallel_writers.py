"""Tool calls that share one Session, under a plain Runner."""

import asyncio
import copy
import threading

import pytest
from google.adk.agents import BaseAgent, ParallelAgent, RunConfig, SequentialAgent
from google.adk.agents.run_config import ToolThreadPoolConfig
from google.adk.auth import AuthCredential
from google.adk.events import Event, EventActions
from google.adk.runners import Runner
from google.adk.sessions import State
from pydantic import BaseModel
from support.agents import say
from support.helpers import APP, SESSION, USER, take
from support.parallel import calling, outcome

from redis_sessions import StateConflictError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ITEMS = ["latte", "bagel", "latte"]
RECORDS_NESTED_WRITES = hasattr(State, "_record_nested_writes")  # google-adk 2.8 does not


@pytest.mark.parametrize("key", ["cart", "user:cart", "app:cart"])
@pytest.mark.parametrize("start", [None, ["tea"]])
async def test_three_calls_read_the_cart_await_and_set_it(backend, caplog, key, start):
    all_have_read = asyncio.Barrier(3)

    async def add_item(item: str, tool_context):
        cart = tool_context.state.get(key, [])
        await all_have_read.wait()  # which also shows that they run at once
        tool_context.state[key] = [*cart, item]

    agent = calling([(add_item, {"item": item}) for item in ITEMS], instruction=f"{{{key}?}}")
    state = await outcome(backend, agent, start and {key: start})
    assert sorted(state[key]) == sorted([*(start or ()), *ITEMS])
    assert "overwritten" not in caplog.text


async def by_copy(state, item, pause):
    cart = list(state["cart"])
    await pause()
    state["cart"] = [*cart, item]


async def in_place(state, item, pause):
    cart = state["cart"]
    await pause()
    cart.append(item)
    state["cart"] = cart


async def in_place_and_copied(state, item, pause):
    cart = state["cart"]
    await pause()
    cart.append(item)
    state["cart"] = list(cart)


async def in_place_before_the_pause(state, item, pause):
    cart = state["cart"]
    await asyncio.sleep(0)  # so that the others have read it
    cart.append(item)
    await pause()
    state["cart"] = cart


async def without_setting(state, item, pause):
    cart = state["cart"]
    await pause()
    cart.append(item)


async def reading_again(state, item, pause):
    assert "tea" in state["cart"]
    await pause()
    state["cart"] = [*state["cart"], item]


async def with_an_idle_read(state, item, pause):
    cart = list(state["cart"])
    await pause()
    assert "tea" in state["cart"] and state.has_delta() in (True, False)
    state["cart"] = [*cart, item]


async def reading_in_a_thread(state, item, pause):
    cart = await asyncio.to_thread(lambda: list(state["cart"]))
    await pause()
    state["cart"] = [*cart, item]


async def setting_in_a_task(state, item, pause):
    async def save():
        state["cart"] = [*cart, item]

    cart = list(state["cart"])
    await pause()
    await asyncio.create_task(save())


async def from_a_whole_copy(state, item, pause):
    cart = list(state.to_dict()["cart"])
    await pause()
    state["cart"] = [*cart, item]


async def in_two_steps(state, item, pause):
    state["cart"] = [*state["cart"], "placeholder " + item]
    await pause()
    state["cart"] = [item if each == "placeholder " + item else each for each in state["cart"]]


STYLES = [by_copy, in_place, in_place_and_copied, reading_again, with_an_idle_read, in_two_steps]
STYLES += [in_place_before_the_pause, reading_in_a_thread, setting_in_a_task, from_a_whole_copy]
STYLES += [without_setting] * RECORDS_NESTED_WRITES


@pytest.mark.parametrize("other", STYLES)
@pytest.mark.parametrize("style", STYLES)
async def test_any_two_styles_of_tool_keep_each_others_items(simple, style, other):
    all_have_read = asyncio.Barrier(3)

    async def add_item(item: str, tool_context):
        await (other if item == "b" else style)(tool_context.state, item, all_have_read.wait)

    agent = calling([(add_item, {"item": item}) for item in "abc"])
    state = await outcome(simple, agent, {"cart": ["tea"]})
    assert sorted(state["cart"]) == ["a", "b", "c", "tea"]


async def test_calls_that_change_one_dict_in_place_and_set_copies_of_it(simple):
    all_have_read = asyncio.Barrier(3)

    async def sell(item: str, tool_context):
        shop = tool_context.state["shop"]
        await all_have_read.wait()
        shop["sold"] += 1
        shop["left"].remove(item)
        tool_context.state["shop"] = copy.deepcopy(shop)

    agent = calling([(sell, {"item": item}) for item in "abc"])
    state = await outcome(simple, agent, {"shop": {"sold": 0, "left": list("abcd")}})
    assert state == {"shop": {"sold": 3, "left": ["d"]}}


async def test_calls_in_adks_thread_pool(simple):
    all_have_read = threading.Barrier(3)

    def add_item(item: str, tool_context):
        cart = tool_context.state.get("cart", [])
        if not in_main_thread():  # google-adk 2.8 has the pool for live calls only
            all_have_read.wait(20)
        tool_context.state["cart"] = [*cart, item]

    def in_main_thread():
        return threading.current_thread() is threading.main_thread()

    step = [(add_item, {"item": item}) for item in ITEMS]
    config = RunConfig(tool_thread_pool_config=ToolThreadPoolConfig(max_workers=3))
    state = await outcome(simple, calling(step, step), run_config=config)
    assert sorted(state["cart"]) == sorted(ITEMS * 2)


@pytest.mark.parametrize("key", ["n", "app:n"])
async def test_increments_count_in_whatever_order_the_calls_finish(backend, key):
    finished = [asyncio.Event() for _ in range(4)]
    finished[3].set()

    async def count(number: int, tool_context):
        await finished[number + 1].wait()
        tool_context.state[key] += 1
        finished[number].set()

    agent = calling([(count, {"number": number}) for number in range(3)])
    assert await outcome(backend, agent, {key: 0}) == {key: 3}


async def test_the_callers_event_and_later_steps_have_the_result(simple):
    service, all_have_read, seen = simple.service(), asyncio.Barrier(2), []

    async def add(item: str, tool_context):
        carts = [tool_context.state.get(key, []) for key in ("cart", "temp:cart")]
        await all_have_read.wait()
        tool_context.state["cart"], tool_context.state["temp:cart"] = ([*c, item] for c in carts)

    def look(tool_context):
        seen.extend(sorted(tool_context.state[key]) for key in ("cart", "temp:cart"))

    await service.create_session(**SESSION)
    agent = calling([(add, {"item": "a"}), (add, {"item": "b"})], [(look, {})])
    events = await say(Runner(**APP, agent=agent, session_service=service), "go")
    assert seen == [["a", "b"]] * 2 == [sorted(events[1].actions.state_delta["cart"])] * 2


@pytest.mark.parametrize("waits", [False, True])
async def test_an_entry_that_one_call_removed_stays_removed(backend, waits):
    both_have_read = asyncio.Barrier(2 if waits else 1)

    async def change(name: str, count: int, tool_context):
        stock = dict(tool_context.state["stock"])
        await both_have_read.wait()
        stock[name] = count
        tool_context.state["stock"] = {name: count for name, count in stock.items() if count}

    calls = [(change, {"name": "bagel", "count": 5}), (change, {"name": "tea", "count": 0})]
    state = await outcome(backend, calling(calls), {"stock": {"tea": 1, "bagel": 1}})
    assert state == {"stock": {"bagel": 5}}


async def test_models_in_a_list_are_kept(simple):
    class Line(BaseModel):
        item: str
        note: str | None = None

    all_have_read = asyncio.Barrier(3)

    async def add(item: str, tool_context):
        cart = tool_context.state.get("cart", [])
        await all_have_read.wait()
        tool_context.state["cart"] = [*cart, Line(item=item)]

    state = await outcome(simple, calling([(add, {"item": item}) for item in ITEMS]))
    assert sorted(line["item"] for line in state["cart"]) == sorted(ITEMS)


def counting(calls=3):
    all_have_read = asyncio.Barrier(calls)

    async def count(tool_context):
        before = tool_context.state.get("n", 0)
        await all_have_read.wait()
        tool_context.state["n"] = before + 1

    return calling([(count, {})] * calls)


async def test_a_count_that_awaits_between_its_read_and_its_write_is_refused(simple):
    with pytest.raises(StateConflictError, match="add=n in the URL"):
        await outcome(simple, counting())


@pytest.mark.parametrize(
    ("policy", "result"),
    [("add", 3), ("overwrite", 1), ("merge", 1), (lambda base, theirs, ours: theirs * 10, 100)],
)
async def test_a_policy_applies_between_calls(simple, policy, result):
    assert await outcome(simple, counting(), conflicts={"n": policy}) == {"n": result}


def assign(value: str, tool_context):
    tool_context.state["k"] = value


async def test_reject_refuses_the_second_of_two_claims(simple):
    agent = calling([(assign, {"value": "Ada"}), (assign, {"value": "Bob"})])
    with pytest.raises(StateConflictError):
        await outcome(simple, agent, conflicts={"k": "reject"})


async def test_of_parallel_assignments_the_later_wins_and_that_is_reported(simple):
    agent = calling([(assign, {"value": value}) for value in "xyz"], instruction="{k?}")
    async with simple.service().subscribe(**USER) as changes:
        assert await outcome(simple, agent) == {"k": "z"}
        assert [each.overwritten for each in await take(changes, 2)] == [[], ["k"]]


async def test_steps_that_follow_each_other_never_clash(simple, caplog):
    def peek(callback_context):
        callback_context.state.get("k"), callback_context.state.get("cart")

    def reset(callback_context):
        callback_context.state["k"], callback_context.state["cart"] = 0, ["only"]

    def fill(tool_context):
        tool_context.state["k"], tool_context.state["cart"] = 5, ["a"]

    class Custom(BaseAgent):
        async def _run_async_impl(self, ctx):
            count = ctx.session.state["k"]
            for step in 1, 2:
                yield Event(author=self.name, actions=EventActions(state_delta={"k": count + step}))
            async for each in self.sub_agents[0].run_async(ctx):
                yield each

    def step(name):
        hooks = {"before_agent_callback": peek, "after_agent_callback": reset}
        return calling([(fill, {})], name=name, instruction="{k?}", output_key="k", **hooks)

    def steps():
        custom = Custom(name="custom", sub_agents=[calling([(fill, {})], name="inner")])
        return SequentialAgent(name="steps", sub_agents=[step("first"), custom, step("last")])

    for prefix, root in ("a", steps()), ("b", ParallelAgent(name="lone", sub_agents=[steps()])):
        simple.url += f"&prefix={prefix}"
        assert await outcome(simple, root) == {"k": 0, "cart": ["only"]}
    assert "overwritten" not in caplog.text


async def test_logging_the_whole_state_hides_no_earlier_read(simple):
    all_have_read = asyncio.Barrier(3)

    async def spend(tool_context):
        spent, cart = tool_context.state["n"], list(tool_context.state["cart"])
        await all_have_read.wait()
        tool_context.state.to_dict()
        tool_context.state.update({"n": spent + 1, "cart": [*cart, "tea"]})

    agent, start = calling([(spend, {})] * 3), {"n": 0, "cart": []}
    assert await outcome(simple, agent, start, conflicts={"n": "add"}) == {
        "n": 3,
        "cart": ["tea"] * 3,
    }


async def test_nor_does_it_hide_a_later_one(simple):
    all_have_read = asyncio.Barrier(3)

    async def spend(tool_context):
        assert tool_context.state["n"] < 10 and tool_context.state.to_dict()
        await all_have_read.wait()
        tool_context.state["n"] += 1

    assert await outcome(simple, calling([(spend, {})] * 3), {"n": 0}) == {"n": 3}


async def test_a_total_beside_a_list_that_is_changed_in_place_is_refused(simple):
    all_have_read = asyncio.Barrier(2)

    async def add(item: str, tool_context):
        cart = dict(tool_context.state["cart"])
        await all_have_read.wait()
        cart["items"].append(item)
        tool_context.state["cart"] = cart | {"total": cart["total"] + 5}

    agent = calling([(add, {"item": item}) for item in "ab"])
    with pytest.raises(StateConflictError, match="adds up no number"):
        await outcome(simple, agent, {"cart": {"items": [], "total": 0}})


async def test_a_refused_update_sets_none_of_its_keys(simple):
    both_have_read = asyncio.Barrier(2)

    async def add(item: str, tool_context):
        state = tool_context.state
        count = state["n"]
        await both_have_read.wait()
        try:
            state.update({"cart": [*state["cart"], item], "n": count + 1})
        except StateConflictError:
            state.update({"cart": [*state["cart"], item], "n": state["n"] + 1})

    agent = calling([(add, {"item": item}) for item in "ab"])
    state = await outcome(simple, agent, {"cart": [], "n": 0})
    assert (sorted(state["cart"]), state["n"]) == (["a", "b"], 2)


async def test_calls_that_each_make_a_token_or_a_client_are_not_refused(simple, caplog):
    all_have_read = asyncio.Barrier(2)

    async def connect(name: str, tool_context):
        made = {
            "temp:token": name,
            "temp:client": object(),
            "temp:login": {"token": name},
            "login": AuthCredential(auth_type="apiKey", api_key=name),
        }
        assert not any(map(tool_context.state.get, made))
        await all_have_read.wait()
        tool_context.state.update(made)

    service = simple.service()
    await service.create_session(**SESSION)
    agent = calling([(connect, {"name": name}) for name in "ab"])
    await say(Runner(**APP, agent=agent, session_service=service), "go")
    assert (await service.get_session(**SESSION)).state["login"]["apiKey"] in "ab"
    assert "no JSON form" not in caplog.text
