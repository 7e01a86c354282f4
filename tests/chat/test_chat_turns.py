"""The chat page stops a reply only when asked to, and answers a confirmation once."""

import pytest
from cafe.scripted_model import MENU
from playwright.async_api import expect
from support.chat_page import (
    button,
    composer,
    double_click,
    double_enter,
    new_tab,
    rows,
    send,
    until_idle,
    until_writing,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

LATTE = "An oat latte, please"
ORDERED = 'add_to_order("oat latte")', "Coming up. Your order: oat latte."


async def start_a_long_reply(page, guest, hold):
    await page.goto(guest.url)
    hold.touch()
    await send(page, "What is on the menu?")
    await until_writing(page, "Gladly.")


@pytest.mark.parametrize("gap", [0.08, 0.2, 0.4])
async def test_a_double_click_on_send_sends_once(page, guest, hold, gap):
    await page.goto(guest.url_of(await guest.visit("Monday")))
    await expect(page.get_by_text("Connected")).to_be_visible()
    hold.touch()
    await composer(page).fill(LATTE)
    place = await button(page, "Send").bounding_box()
    await double_click(page, button(page, "Send"), gap)
    await until_writing(page, "Coming")
    assert await button(page, "Send").bounding_box() == place
    hold.unlink()
    await until_idle(page, LATTE, *ORDERED)
    assert await guest.statuses() == ["succeeded"]


async def test_a_double_click_on_stop_spares_the_next_reply(page, guest, hold):
    await start_a_long_reply(page, guest, hold)
    await send(page, LATTE)
    await guest.until_statuses("running", "queued")
    await double_click(page, button(page, "Stop"), 0.4)
    await until_writing(page, "Coming")
    hold.unlink()
    await until_idle(page, "Stopped.", LATTE, *ORDERED)


async def test_a_stop_says_what_it_does_not_undo(page, guest, hold):
    await page.goto(guest.url)
    hold.touch()
    await send(page, LATTE)
    await until_writing(page, "Coming")
    await page.keyboard.press("Escape")
    await until_idle(page, 'Stopped. That does not undo add_to_order("oat latte").')


async def test_messages_wait_their_turn(page, guest, hold):
    await start_a_long_reply(page, guest, hold)
    await send(page, "I am allergic to nuts")
    await send(page, "An almond croissant, please")
    await expect(page.get_by_text("Waiting for its turn")).to_have_count(2)
    assert await guest.statuses() == ["running", "queued", "queued"]
    hold.unlink()
    await until_idle(page, "Sorry, the almond croissant contains nuts.")
    assert await guest.statuses() == ["succeeded"] * 3


@pytest.mark.parametrize("allergy", ["I'm allergic to almonds", "I have a tree nut allergy"])
async def test_a_nut_allergy_by_another_name_counts(page, guest, allergy):
    await page.goto(guest.url)
    await send(page, allergy)
    await send(page, "An almond croissant, please")
    await until_idle(page, "Sorry, the almond croissant contains nuts.")


async def test_a_correction_stops_one_reply_and_keeps_the_queue(page, guest, hold):
    await start_a_long_reply(page, guest, hold)
    for text in "I am allergic to nuts", "An espresso, please", "An almond croissant, please":
        await send(page, text)
    await expect(button(page, "Withdraw")).to_have_count(3)
    await button(page, "Withdraw").nth(1).press("Enter")
    await expect(button(page, "Withdraw")).to_have_count(2)
    await button(page, "Answer this instead").click()
    await until_writing(page, "Noted:")
    hold.unlink()
    await until_idle(page, "Sorry, the almond croissant contains nuts.")
    assert await guest.statuses() == ["cancelled", "succeeded", "cancelled", "succeeded"]
    assert "An espresso, please" not in await guest.said()


async def test_try_again_stops_no_reply(page, guest, hold):
    await start_a_long_reply(page, guest, hold)
    await page.route("**/runs", lambda route: route.abort())
    await send(page, LATTE)
    await expect(button(page, "Try again")).to_be_visible()
    await page.unroute("**/runs")
    # "Answer this instead" soon takes its place.
    await double_click(page, button(page, "Try again"), 0.4)
    await expect(page.locator(".pending")).to_contain_text("Waiting for its turn")
    hold.unlink()
    await until_idle(page, MENU, LATTE, *ORDERED)
    assert await guest.statuses() == ["succeeded", "succeeded"]


async def ask_to_cancel(page, guest):
    await page.goto(guest.url)
    await send(page, "I\N{RIGHT SINGLE QUOTATION MARK}d like a latte")
    await send(page, "Cancel my order")
    await until_idle(page, "Cancel your oat latte?")


@pytest.mark.parametrize(
    ("answer", "reply", "order"),
    [
        ("Yes", "Cancelled. Your order: nothing.", []),
        ("No", "Nothing is cancelled. Your order: oat latte.", ["oat latte"]),
    ],
)
async def test_a_confirmation_waits_in_every_tab(page, guest, answer, reply, order):
    await ask_to_cancel(page, guest)
    await page.reload()
    other = await new_tab(page)
    for tab in page, other:
        await expect(tab.locator("#messages").get_by_role("button")).to_have_text(["Yes", "No"])
    await button(other, answer).click()
    for tab in page, other:
        await until_idle(tab, "Cancel your oat latte?", answer, reply)
        await expect(tab.locator("#messages").get_by_role("button")).to_have_count(0)
    assert (await guest.only_session()).state["current_order"] == order


async def test_a_double_enter_on_an_answer_keeps_the_draft(page, guest):
    await ask_to_cancel(page, guest)
    await composer(page).fill("An espresso")
    await double_enter(page, button(page, "No"))
    assert await composer(page).input_value() == "An espresso"
    await until_idle(page, "No", "Nothing is cancelled. Your order: oat latte.")


async def test_only_the_first_of_two_answers_counts(page, guest, service):
    await ask_to_cancel(page, guest)
    other = await new_tab(page)
    # While the turn is held, neither tab can see the other's answer.
    async with service.turn(**guest.ids, session_id=(await guest.only_session()).id):
        await button(page, "No").click()
        await expect(page.locator(".pending")).to_contain_text("Waiting for its turn")
        await button(other, "Yes").click()
        await expect(other.locator(".unsent")).to_contain_text("already been answered")
    for tab in page, other:
        await until_idle(tab, "No", "Nothing is cancelled. Your order: oat latte.")
        await expect(rows(tab, ".unsent")).to_have_count(0)
    assert await guest.statuses() == ["succeeded"] * 3
