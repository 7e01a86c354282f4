"""Copies of cached events: detached, ordinary models, at a bounded cost."""

import contextlib
import copy
import gc
import math
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.openapi.models import APIKey
from google.adk.auth import AuthConfig
from google.adk.events import Event, EventActions
from google.genai import types
from pydantic import BaseModel
from support.helpers import SESSION, event

from redis_sessions._codec.events import to_document
from redis_sessions._codec.fast_copy import builders, plans
from redis_sessions._codec.values import pack, unpack
from redis_sessions._sessions.cache import weigh


def plan_of(original):
    return plans.prepare(to_document(original, original.actions.state_delta))


def rich_event(part_count=2, text="hi"):
    call = types.Part.from_function_call(name="order", args={"items": [{"tea": 1}]})
    return Event(
        author="barista",
        content=types.Content(parts=[call, *[types.Part(text=text)] * (part_count - 1)]),
        actions=EventActions(state_delta={"k": [1]}, artifact_delta={"menu": 1, "bill": 2}),
        long_running_tool_ids={"a", "b"},
        finish_reason=types.FinishReason.STOP,
    )


def mutable_parts(value):
    if isinstance(value, BaseModel):
        yield from [value, value.model_fields_set, *mutable_parts(vars(value))]
    elif isinstance(value, dict | list | set):
        yield value
        for each in value.values() if isinstance(value, dict) else value:
            yield from mutable_parts(each)


@pytest.mark.parametrize("part_count", [1, 3])
def test_copies_share_nothing_that_can_change(part_count):
    plan = plan_of(rich_event(part_count))
    parts = [*mutable_parts(plans.build(plan)), *mutable_parts(plans.build(plan))]
    assert type(plan) is tuple
    assert len(set(map(id, parts))) == len(parts) > 40


def test_a_copy_behaves_as_any_event():
    original = rich_event()
    plan = plan_of(original)
    built = plans.build(plan)
    assert pickle.loads(pickle.dumps(built)) == copy.deepcopy(built) == original
    assert built.content.model_dump_json() == original.content.model_dump_json()

    built.actions.escalate = True
    assert "escalate" in built.actions.model_fields_set
    with pytest.raises(ValueError, match="no field"):
        built.actions.escalated = True
    del built.content.role
    vars(built.content)["note"] = "mine"
    assert plans.build(plan) == original


def test_the_collector_stops_tracking_plans():
    simple, nested = plan_of(event("hi", {"k": [{"a": 1}]})), plan_of(rich_event())
    gc.collect(0)
    assert not gc.is_tracked(simple)
    for _ in range(2):  # one level of nesting a pass
        gc.collect()
    assert not gc.is_tracked(nested)


async def test_the_collector_stays_on_during_a_long_read(simple, monkeypatch):
    service, build, settings = simple.service(), plans.build, []
    session = await service.create_session(**SESSION)
    await service.append_events(session, [event("hi") for _ in range(1200)])

    def collector():
        return gc.isenabled(), gc.get_threshold()

    before = collector()
    monkeypatch.setattr(plans, "build", lambda plan: settings.append(collector()) or build(plan))
    assert await service.get_session(**SESSION) == session
    assert gc.isenabled() and settings == [before] * 1200


def test_the_parts_of_a_plan_count_towards_its_weight():
    assert weigh(plan_of(rich_event(3, "x" * 10_000))) > 20_000


@pytest.mark.parametrize("built", [False, True], ids=["plans", "shared_events"])
@pytest.mark.parametrize("length", [8, 16])  # 16 letters waste the most of their last block
def test_weight_covers_what_the_allocator_rounds_up(length, built):
    def packed(number):
        names = ("id", "author", "invocation_id", "branch", "error_code", "error_message")
        texts = {name: f"{index}{number}".ljust(length, "x") for index, name in enumerate(names)}
        return pack(to_document(Event(**texts), {}))

    def item(payload):
        plan = plans.prepare(unpack(payload))
        return plans.build(plan) if built else plan

    assert_weight_covers_memory(item, [packed(number) for number in range(2000)])


@pytest.mark.parametrize("load", [Event.model_validate, lambda d: plans.build(plans.prepare(d))])
def test_weight_covers_the_nested_fields_of_a_shared_event(load):
    rich = rich_event(3, "x" * 100)
    payloads = [pack(to_document(rich, rich.actions.state_delta))] * 300
    assert_weight_covers_memory(lambda payload: load(unpack(payload)), payloads)


def test_fields_that_a_model_does_not_declare_count_towards_its_weight():
    scheme = APIKey(**{"in": "header", "name": "key", "x-notes": "x" * 50_000})
    actions = EventActions(requested_auth_configs={"call": AuthConfig(auth_scheme=scheme)})
    assert weigh(plan_of(Event(author="barista", actions=actions))) > 50_000


def assert_weight_covers_memory(item, payloads):
    item(payloads[0])  # compiles the builder
    gc.collect()  # empties the free lists, whose objects would go untraced
    tracemalloc.start()
    try:
        items = [item(payload) for payload in payloads]
        traces = tracemalloc.take_snapshot().traces
    finally:
        tracemalloc.stop()
    allocated = sum(math.ceil(trace.size / 16) * 16 for trace in traces)
    assert allocated <= sum(map(weigh, items)) < 1.5 * allocated


def test_the_number_of_parts_makes_no_new_builders():
    plan_of(rich_event(2))
    before = len(builders.by_number)
    assert {type(plan_of(rich_event(count))) for count in range(3, 30)} == {tuple}
    assert len(builders.by_number) == before


def test_past_the_most_builders_a_new_shape_goes_through_pydantic(monkeypatch, caplog):
    most = len(builders.by_number) + 1
    monkeypatch.setattr(builders, "_numbers", {})
    monkeypatch.setattr(builders, "_MOST_BUILDERS", most)
    plan_of(event("known"))
    original = rich_event()
    plan = plan_of(original)
    assert len(builders.by_number) == most
    assert plans.build(plan) == original
    assert plans.build(plan).content is not plans.build(plan).content
    assert type(plan_of(event("known too"))) is tuple
    assert caplog.text.count("slower to read") == 1


def test_two_threads_never_give_two_builders_one_number(monkeypatch):
    both_compiling, compile_shape = threading.Barrier(2), builders._Source.compile

    def compile_together(source, shape):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_compiling.wait(0.2)
        return compile_shape(source, shape)

    monkeypatch.setattr(builders, "_numbers", {})
    monkeypatch.setattr(builders._Source, "compile", compile_together)
    originals = [event("hi"), Event(author="nobody")]
    with ThreadPoolExecutor(2) as threads:
        assert plans.build_all(list(threads.map(plan_of, originals))) == originals


def test_a_model_with_slots_of_its_own_gets_no_builder():
    class Slotted(BaseModel):
        __slots__ = ("one", "two")

    with pytest.raises(builders.UnusualError):
        builders.number_of(builders.Model(Slotted, (), ()))
