"""The chat page's list, its long conversations, its drafts and its layout."""

import pytest
from playwright.async_api import expect
from support.chat_page import (
    button,
    composer,
    double_enter,
    links,
    open_new_conversation,
    rows,
    send,
    until_idle,
    until_writing,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

MARKUP = '<img src=x onerror="document.title=1"> <b>&amp;</b>'


def lines(numbers):
    return [f"Line {number}" for number in numbers]


async def show_all_messages(page):
    await expect(button(page, "Earlier messages")).to_be_visible()
    while await button(page, "Earlier messages").is_visible():
        count = await rows(page).count()
        await button(page, "Earlier messages").press("Enter")
        await expect(rows(page)).not_to_have_count(count)


async def test_earlier_messages_keep_the_readers_place(page, guest):
    await page.goto(guest.url_of(await guest.visit("Monday", lines=120)))
    await expect(rows(page)).to_have_text(lines(range(70, 120)))
    await expect(rows(page).last).to_be_in_viewport()
    for top, new_top in (70, 20), (20, 0):
        await page.locator("#scroller").evaluate("(scroller) => scroller.scrollTo(0, 0)")
        row = rows(page).get_by_text(f"Line {top}", exact=True)
        before = await row.bounding_box()
        await button(page, "Earlier messages").press("Enter")
        await expect(rows(page)).to_have_text(lines(range(new_top, 120)))
        assert (await row.bounding_box())["y"] == pytest.approx(before["y"], abs=1)


async def test_a_hidden_tab_catches_up_and_keeps_what_it_had(page, guest):
    set_hidden = """(hidden) => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    session = await guest.visit("Monday", lines=2)
    await page.goto(guest.url_of(session))
    await expect(rows(page)).to_have_count(2)
    await page.evaluate(set_hidden, True)
    await guest.add_lines(session, range(2, 110))
    await page.evaluate(set_hidden, False)
    await expect(rows(page)).to_have_text(lines(range(110)))


async def test_endings_outlast_fifty_turns(page, guest, hold):
    session = await guest.visit("Monday")
    await page.goto(guest.url_of(session))
    await send(page, "fail")
    await until_idle(page, "The reply broke off: AssertionError.")
    hold.touch()
    await send(page, "What is on the menu?")
    await until_writing(page, "Gladly.")
    await button(page, "Stop").click()
    await until_idle(page, "Stopped.")
    hold.unlink()
    await send(page, "ponder")
    await expect(rows(page, ".user").last).to_have_text("ponder")
    await page.keyboard.press("Escape")
    await until_idle(page, "ponder", "Stopped.")
    first = await rows(page).all_text_contents()
    for turns in 26, 52:  # a session's queue takes 32
        for _ in range(26):
            await guest.start(session, "Hello", streaming=False)
        await guest.until_statuses("failed", "cancelled", "cancelled", *["succeeded"] * turns)

    await expect(rows(page)).to_have_count(len(first) + 2 * 52)
    assert (await rows(page).all_text_contents())[: len(first)] == first
    await page.reload()
    await show_all_messages(page)
    assert (await rows(page).all_text_contents())[: len(first)] == first


async def test_a_long_list_stays_fresh(page, guest, service):
    sessions = [await guest.visit(f"Visit {number}", lines=1) for number in range(18)]
    titles = [f"Visit {number}" for number in reversed(range(18))]
    await page.goto(guest.url)
    await expect(links(page)).to_have_text(titles[:15])
    await button(page, "More conversations").click()
    await expect(links(page)).to_have_text(titles)
    await expect(button(page, "More conversations")).to_be_hidden()

    await service.delete_session(**guest.ids, session_id=sessions[1].id)
    await service.update_state(**guest.ids, session_id=sessions[17].id, delta={"title": "Renamed"})
    await page.get_by_role("link", name="Visit 0").press("Enter")
    await expect(rows(page)).to_have_text(["Line 0"])
    await send(page, "Hello")
    await expect(links(page)).to_have_text(["Visit 0", "Renamed", *titles[1:16]])


async def test_a_draft_stays_in_its_conversation(page, guest):
    monday, _ = await guest.visit("Monday"), await guest.visit("Tuesday")
    await page.goto(guest.url_of(monday))
    await composer(page).fill("For Monday")
    await page.get_by_role("link", name="Tuesday").click()
    await expect(composer(page)).to_have_value("")
    await open_new_conversation(page)
    await composer(page).fill("For a new one")
    await page.get_by_role("link", name="Monday").click()
    await expect(composer(page)).to_have_value("For Monday")
    await page.reload()
    await expect(composer(page)).to_have_value("For Monday")
    await open_new_conversation(page)
    await expect(composer(page)).to_have_value("For a new one")
    await button(page, "Send").click()
    await expect(rows(page, ".user")).to_have_text(["For a new one"])
    await open_new_conversation(page)
    await expect(composer(page)).to_have_value("")


async def test_a_double_enter_on_a_conversation_keeps_its_draft(page, guest):
    await page.goto(guest.url_of(await guest.visit("Monday")))
    await composer(page).fill("A latte")
    await open_new_conversation(page)
    await double_enter(page, page.get_by_role("link", name="Monday"))
    assert await composer(page).input_value() == "A latte"


async def test_text_stays_text_and_fits_a_phone(page, guest):
    await page.set_viewport_size({"width": 360, "height": 640})
    await page.goto(guest.url)
    await send(page, MARKUP)
    await expect(rows(page, ".user")).to_have_text([MARKUP])
    await expect(links(page)).to_have_text([MARKUP])
    await expect(rows(page, ".agent").first).to_contain_text("Welcome!")
    await expect(page.locator("img, b")).to_have_count(0)
    await send(page, "m" * 60)
    await expect(rows(page, ".user")).to_have_count(2)
    for each in rows(page, ".user").last, composer(page), button(page, "Send"):
        await expect(each).to_be_in_viewport(ratio=0.99)
