"""What the chat page says and does when a message, Redis or a replica fails."""

import contextlib

import pytest
from playwright.async_api import expect
from support.chat_page import (
    button,
    links,
    open_new_conversation,
    rows,
    send,
    until_idle,
    until_writing,
)
from support.servers import HOST, free_port, frozen

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

LATTE, ORDERED = "An oat latte, please", "Coming up. Your order: oat latte."
UNSURE = "This may not have been sent."
OUTAGE = "The service is not available. Trying again…"
SHOWN_WITHIN_MS = 8_000  # 4 s on a quiet machine


def reasons(page):
    return page.locator(".unsent small")


async def fail_to_send(page, text, route="**/runs"):
    await page.route(route, lambda route: route.abort())
    await send(page, text)
    await expect(rows(page, ".unsent").last).to_have_text(text)
    await page.unroute(route)


@contextlib.contextmanager
def killed(redis):
    redis.admin.save()
    redis.kill()
    try:
        yield
    finally:
        redis.start()


async def test_a_lost_answer_orders_once(page, guest):
    async def lose_answer(route):
        await route.fetch()
        await route.abort()

    await page.goto(guest.url)
    await page.route("**/runs", lose_answer, times=1)
    await send(page, LATTE)
    await until_idle(page, ORDERED)
    await expect(rows(page, ".unsent")).to_have_count(0)
    assert await guest.said() == [LATTE]


async def test_a_conversation_goes_on_after_its_first_message_fails(page, guest):
    await page.goto(guest.url)
    await fail_to_send(page, "Hello", route="**/sessions")
    reason = await reasons(page).text_content()
    await button(page, "Discard").click()
    await page.reload()
    await send(page, LATTE)
    await until_idle(page, ORDERED)
    assert reason == "Not sent."
    await expect(page.locator("#problem")).to_be_empty()
    await expect(links(page)).to_have_text([LATTE])


async def test_a_failed_message_stays_in_sight_and_waits_for_the_user(page, guest):
    await page.goto(guest.url)
    unanswered = []
    await page.route("**/sessions", lambda route: unanswered.append(route))
    async with page.expect_request("**/sessions"):
        await send(page, LATTE)
    await open_new_conversation(page)
    await page.route("**/sessions", lambda route: route.abort())
    await unanswered[0].abort()
    await expect(links(page)).to_have_text([f"{LATTE}Not sent"])
    await page.unroute("**/sessions")

    await page.reload()
    await links(page).click()
    await expect(reasons(page)).to_have_text(["Not sent."])
    await send(page, "Hello")
    await expect(rows(page, ".agent").first).to_contain_text("Welcome!")
    assert await guest.said() == ["Hello"]
    await button(page, "Try again").click()
    await until_idle(page, ORDERED)
    await expect(links(page)).to_have_text(["Hello"])


async def test_a_reload_does_not_send_a_message_again(page, guest):
    await page.goto(guest.url_of(await guest.visit("Monday", lines=1)))
    await page.route("**/runs", lambda route: None, times=1)
    async with page.expect_request("**/runs"):
        await send(page, LATTE)
    await page.route("**/runs", lambda route: route.abort())
    await page.goto("about:blank")
    await page.unroute("**/runs")
    await page.go_back()
    await expect(rows(page, ".user")).to_have_text(["Line 0"])
    await expect(reasons(page)).to_have_text([UNSURE])
    assert await guest.statuses() == []
    await button(page, "Try again").click()
    await until_idle(page, ORDERED)


async def test_an_order_does_not_overtake_a_failed_allergy(page, guest):
    unanswered = []

    async def refuse_the_allergy(route):
        if "allergic" in route.request.post_data:
            unanswered.append(route)
        else:
            await route.continue_()

    await page.goto(guest.url)
    await page.route("**/runs", refuse_the_allergy)
    async with page.expect_request("**/runs"):
        await send(page, "I am allergic to nuts")
    await send(page, "An almond croissant, please")
    await unanswered[0].fulfill(status=429, json={"detail": "Too many"})
    await expect(reasons(page)).to_have_text(
        ["Not sent. Too many.", "Not sent, as an earlier message failed."]
    )
    assert await guest.statuses() == []

    await page.unroute("**/runs")
    for left in 1, 0:
        await button(page, "Try again").last.press("Enter")
        await expect(rows(page, ".unsent")).to_have_count(left)
    await guest.until_statuses("succeeded", "succeeded")
    assert await guest.said() == ["I am allergic to nuts", "An almond croissant, please"]


async def test_a_message_that_is_dropped_from_the_queue_says_so(page, guest, service):
    session = await guest.visit("Monday")
    await page.goto(guest.url_of(session))
    async with service.turn(**guest.ids, session_id=session.id):
        await send(page, LATTE)
        await expect(page.locator(".pending")).to_contain_text("Waiting for its turn")
        await open_new_conversation(page)
        await guest.start(session, "Hi", onBusy="interrupt")
    await expect(links(page)).to_have_text(["MondayNot sent"])
    await links(page).click()
    await expect(reasons(page)).to_have_text(["The agent did not get this."])
    await button(page, "Try again").click()
    await until_idle(page, ORDERED)


async def test_a_deleted_conversation_takes_no_message(page, guest, service):
    await page.goto(guest.url_of(await guest.visit("Monday", lines=1)))
    await expect(rows(page)).to_have_count(1)
    await service.delete_user(**guest.ids)
    await expect(page.locator("#problem")).to_contain_text("cannot be opened")
    await send(page, "Anyone there?")
    await expect(reasons(page)).to_contain_text("Not sent.")
    await button(page, "Discard").click()
    await expect(rows(page, ".unsent")).to_have_count(0)


async def test_a_failed_reply_shows_the_kind_of_error_and_not_its_text(page, guest):
    await page.goto(guest.url)
    await send(page, "fail at 10.1.2.3")
    await until_idle(page, "fail at 10.1.2.3", "The reply broke off: AssertionError.")
    assert "FAIL AT" not in await page.content()


@pytest.mark.parametrize("fault", ["Redis is killed", "the replica is frozen"])
async def test_an_outage_soon_shows(page, guest, redis, http, fault):
    await page.goto(guest.url)
    await send(page, "Hello")
    await expect(rows(page, ".agent").first).to_contain_text("Welcome!")
    await guest.until_statuses("succeeded")
    with killed(redis) if "Redis" in fault else frozen(http.process):
        await send(page, LATTE)
        await expect(page.locator("#problem")).to_have_text(OUTAGE, timeout=SHOWN_WITHIN_MS)
        assert await page.locator("#connection").text_content() == "Reconnecting…"
        await expect(reasons(page)).to_have_text([UNSURE], timeout=SHOWN_WITHIN_MS)
        shown = await page.locator("body").text_content()
        assert HOST not in shown and "written" not in shown
        # The first attempt is still on its way, so this is a second copy.
        await button(page, "Try again").click()
    await until_idle(page, ORDERED)
    await expect(page.locator("#connection")).to_have_text("Connected")
    await expect(page.locator("#problem")).to_be_empty()
    assert await guest.said() == ["Hello", LATTE]


async def test_the_servers_text_for_operators_is_not_shown(page, guest):
    await page.goto(guest.url_of(await guest.visit("Monday", lines=1)))
    await expect(rows(page)).to_have_count(1)
    detail = "Redis at 10.1.2.3:6379 did not answer. Nothing was written."
    await page.route("**/apps/**", lambda route: route.fulfill(status=503, json={"detail": detail}))
    await send(page, LATTE)
    await expect(reasons(page)).to_have_text([UNSURE])
    await expect(page.locator("#problem")).to_have_text(OUTAGE)
    assert "10.1.2.3" not in await page.content()


async def test_a_reply_leaves_a_frozen_replica(page, guest, cafe, redis, http, hold):
    origin, port = f"http://{HOST}:{http.base_url.port}", free_port()
    async with cafe.replica(redis.url, f"--allow-origins={origin}", port=port) as first:
        await page.goto(f"{guest.url}&replica=http://{HOST}:{port}&replica={origin}")
        hold.touch()
        await send(page, LATTE)
        await until_writing(page, "Coming")
        with frozen(first.process):
            async with page.expect_request(f"{origin}/**/runs/*/events", timeout=SHOWN_WITHIN_MS):
                pass
            await expect(page.locator("#connection")).to_have_text("Connected to replica 2")
            hold.unlink()
            await until_idle(page, LATTE, 'add_to_order("oat latte")', ORDERED)
