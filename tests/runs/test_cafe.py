"""The example agent: what it understands and confirms, and how it copes with faults."""

import asyncio

import pytest
from cafe.agent import app
from google.adk.runners import Runner
from google.genai import types
from support.agents import say
from support.helpers import SESSION, texts

from redis_sessions import Runs

IDS = {"user_id": SESSION["user_id"], "session_id": SESSION["session_id"]}


async def test_it_says_that_it_cannot_tell_and_does_not_order_again(simple):
    service, is_in_tool = simple.service(), asyncio.Event()
    await service.create_session(**SESSION)
    runner = Runner(app=app, session_service=service)
    await say(runner, "An oat latte, please")

    async def hang(**_):
        is_in_tool.set()
        await asyncio.Future()

    agent = app.root_agent.clone(update={"before_tool_callback": hang})
    hanging = Runner(app=app.model_copy(update={"root_agent": agent}), session_service=service)
    async with Runs(hanging, shutdown_grace=0) as runs:
        run = await runs.start(**IDS, new_message=types.UserContent("An espresso, please"))
        await is_in_tool.wait()
    async with Runs(runner) as runs:
        frames = [frame async for frame in runs.follow(**IDS, run_id=run.id)]

    assert frames[-1].run.status == "succeeded"
    session = await service.get_session(**SESSION)
    assert "cannot tell whether that went through" in texts(session.events)[-1]
    assert "Your order shows oat latte." in texts(session.events)[-1]
    assert session.state["current_order"] == ["oat latte"]


async def test_it_works_with_no_artifact_or_memory_service(simple):
    service = simple.service()
    await service.create_session(**SESSION)
    runner = Runner(app=app, session_service=service)
    await say(runner, "An oat latte, please")
    for message, reply in [
        ("A receipt, please", "Sorry, the receipt cannot be saved here."),
        ("Do you remember my latte?", "I do not recall that."),
    ]:
        assert texts(await say(runner, message))[-1] == reply


@pytest.fixture
async def cafe(simple):
    service = simple.service()
    await service.create_session(**SESSION)
    return Runner(app=app, session_service=service)


async def state_of(cafe):
    return (await cafe.session_service.get_session(**SESSION)).state


@pytest.mark.parametrize(
    ("message", "order"),
    [
        ("I'd like a latte", ["oat latte"]),
        ("I\N{RIGHT SINGLE QUOTATION MARK}d like a latte.", ["oat latte"]),
        ("Hi! Could I get a flat white?", ["flat white"]),
        ("I'll have two espressos and a bagel", ["espresso", "espresso", "sesame bagel"]),
        ("croissant please", ["almond croissant"]),
        ("A latte", ["oat latte"]),
        ("No, an espresso, please", ["espresso"]),
        ("Never mind. An oat latte, please", ["oat latte"]),
        ("I'd like an espresso, not a latte", ["espresso"]),
        ("I don't want a latte", []),
        ("Is the latte hot?", []),
        ("I'd like to know what is in the bagel", []),
        ("The latte was lovely", []),
    ],
)
async def test_it_orders_what_is_asked_for(cafe, message, order):
    await say(cafe, message)
    assert sorted((await state_of(cafe)).get("current_order", [])) == order


@pytest.mark.parametrize(
    ("message", "reply"),
    [
        ("I'd like a pizza", "Sorry, the pizza is not on the menu."),
        ("I can\N{RIGHT SINGLE QUOTATION MARK}t have dairy", "Noted: no dairy."),
        ("I'm allergic to nuts and sesame", "Noted: no nuts. Noted: no sesame."),
        (
            "I have a nut allergy, but I'd like a croissant",
            "Noted: no nuts. Sorry, the almond croissant contains nuts.",
        ),
        ("Cancel my order", "Sorry, the order is empty."),
    ],
)
async def test_its_replies(cafe, message, reply):
    assert texts(await say(cafe, message))[-1] == reply


async def ask_to_cancel(cafe, message):
    calls = [call for event in await say(cafe, message) for call in event.get_function_calls()]
    assert [call.name for call in calls] == ["cancel_order", "adk_request_confirmation"]
    return calls[-1]


def answer(question, confirmed):
    fields = {"id": question.id, "name": question.name, "response": {"confirmed": confirmed}}
    return types.Part(function_response=types.FunctionResponse(**fields))


@pytest.mark.parametrize(
    ("confirmed", "reply"),
    [
        (True, "Cancelled. Your order: espresso."),
        (False, "Nothing is cancelled. Your order: oat latte, espresso."),
    ],
)
async def test_it_cancels_only_when_confirmed(cafe, confirmed, reply):
    await say(cafe, "I'd like a latte")
    await say(cafe, "I'd like an espresso")
    question = await ask_to_cancel(cafe, "I'd like to cancel the latte")
    assert question.args["toolConfirmation"]["hint"] == "Cancel your oat latte?"
    assert (await state_of(cafe))["current_order"] == ["oat latte", "espresso"]
    assert texts(await say(cafe, answer(question, confirmed)))[-1] == reply


async def test_a_late_yes_cancels_only_what_was_asked_about(cafe):
    await say(cafe, "I'd like a latte")
    question = await ask_to_cancel(cafe, "Cancel my order")
    await say(cafe, "I'd like an espresso")
    replies = texts(await say(cafe, answer(question, True)))
    assert replies[-1] == "Cancelled. Your order: espresso."
    assert (await state_of(cafe))["current_order"] == ["espresso"]
