"""The example chat page across tabs, replicas and logins, in headless Chromium."""

import asyncio
import contextlib

import pytest
from cafe.scripted_model import MENU
from playwright.async_api import expect
from support.chat_page import (
    Guest,
    button,
    composer,
    new_tab,
    open_new_conversation,
    rows,
    send,
    until_idle,
    until_writing,
)
from support.helpers import APP
from support.issuer import AUDIENCE, Issuer
from support.servers import HOST, free_port

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]


async def test_a_reply_outlives_its_tab_and_its_replica(cafe, redis, page, hold, service):
    ports = free_port(), free_port()
    origins = [f"http://{HOST}:{port}" for port in ports]
    async with contextlib.AsyncExitStack() as stack:
        flag = f"--allow-origins={origins[1]}"
        starting = (cafe.replica(redis.url, flag, port=port) for port in ports)
        a, b = await asyncio.gather(*map(stack.enter_async_context, starting))
        await page.goto(f"{origins[1]}/?replica={origins[0]}&replica={origins[1]}")

        # A reload, and a second tab that knows only the other replica.
        hold.touch()
        await send(page, "What is on the menu?")
        await until_writing(page, "Gladly.")
        await page.reload()
        other = await new_tab(page, f"{origins[1]}/#{page.url.partition('#')[2]}")
        for tab in page, other:
            await expect(rows(tab)).to_have_text(["What is on the menu?", "Gladly."])
        hold.unlink()
        for tab in page, other:
            await until_idle(tab, "What is on the menu?", MENU)
        await expect(page.get_by_role("log").locator("p")).to_have_text([MENU])

        # One replica saves a file, and the other opens it.
        await send(page, "An oat latte, please")
        await until_idle(page, "Coming up. Your order: oat latte.")
        await send(page, "The receipt, please")
        await until_idle(page, "Here you are: receipt.txt.")
        await other.locator("summary", has_text="receipt.txt").click()
        await expect(other.locator(".file pre")).to_have_text("1 x oat latte")

        # Stop, from the tab that did not ask.
        hold.touch()
        await send(page, "The menu again?")
        await until_writing(other, "Gladly.")
        await button(other, "Stop").click()
        await until_idle(page, "The menu again?", "Gladly. ", "Stopped.")
        await expect(composer(other)).to_be_focused()

        # A correction, and then the replica that is answering it dies.
        await send(page, "The menu once more?")
        await until_writing(page, "Gladly.")
        await send(page, "No, an espresso, please")
        await button(page, "Answer this instead").click()
        await until_writing(page, "Coming")
        await expect(page.locator("#connection")).to_have_text("Connected to replica 1")
        async with page.expect_request(f"{origins[1]}/**/runs/*/events") as moved:
            a.process.kill()
        assert (await moved.value).headers["last-event-id"]
        await until_taken_over(page, (await moved.value).url)
        hold.unlink()
        for tab in page, other:
            asked = "The menu once more?", "Gladly. ", "Stopped.", "No, an espresso, please"
            await until_idle(
                tab,
                *asked,
                'add_to_order("espresso")',
                "Coming up. Your order: oat latte, espresso.",
            )
            await expect(tab.locator("#problem")).to_be_empty()
        state = (await Guest("guest", service, b).only_session()).state
        assert (state["current_order"], state["app:orders"]) == (["oat latte", "espresso"], 2)

        # What the dead replica heard is recalled in a new conversation.
        await open_new_conversation(page)
        await expect(rows(page)).to_have_count(0)
        await send(page, "Do you remember my latte?")
        await until_idle(page, 'On an earlier visit you said: "An oat latte, please"')


async def until_taken_over(page, stream_url):
    """The new replica writes the first word again, and it must replace the old one."""
    script = """async (url) => {
        const { frames } = await import("./stream.js");
        let hasRestarted = false;
        for await (const { event, data } of frames(url)) {
            if (hasRestarted && data?.partial) break;
            hasRestarted ||= event === "restart";
        }
        await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
    }"""
    await page.evaluate(script, stream_url)
    await until_writing(page, "Coming")


def count_streams(context):
    """Gives a list that gets the number of open streams each time that one opens."""
    streams, counts = set(), []

    def note(request):
        if request.url.endswith(("/events", "/live")):
            streams.add(request)
            counts.append(len(streams))

    context.on("request", note)
    for ending in "requestfinished", "requestfailed":
        context.on(ending, lambda request: streams.discard(request))
    return counts


async def test_ten_tabs_each_follow_a_reply(page, guest, hold):
    open_streams = count_streams(page.context)
    sessions = [await guest.visit(f"Visit {number}") for number in range(10)]
    hold.touch()
    for session in sessions:
        await guest.start(session, "What is on the menu?")
    tabs = [await new_tab(page, guest.url_of(session)) for session in sessions]
    for tab in tabs:
        assert await tab.evaluate("document.visibilityState") == "visible"
        await until_writing(tab, "Gladly.")

    await send(tabs[-1], "I'd like a latte")
    await expect(tabs[-1].locator(".pending")).to_contain_text("Waiting for its turn")
    hold.unlink()
    await until_idle(tabs[-1], "Coming up. Your order: oat latte.")
    for tab in tabs[:-1]:
        await until_idle(tab, "What is on the menu?", MENU)
        await expect(tab.locator("#problem")).to_be_empty()
    assert max(open_streams) < 6, "a browser has no more connections to a host"


async def test_a_guest_with_a_token_orders_and_confirms(cafe, redis, page, service):
    with Issuer() as issuer:
        async with cafe.replica(redis.url, "--auth", issuer.url, AUDIENCE) as http:
            urls = []
            page.on("request", lambda request: urls.append(request.url))
            await page.goto(str(http.base_url))
            for token in issuer.token("zoë|1", seconds=-60), issuer.token("zoë|1"):
                await page.get_by_label("Token").fill(token)
                async with page.expect_navigation():
                    await button(page, "Log in").click()
            await send(page, "What is on the menu?")
            await until_idle(page, "What is on the menu?", MENU)
            await expect(page.get_by_label("Token")).to_be_hidden()
            await send(page, "I'd like a latte")
            await send(page, "Cancel my order")
            await button(page, "Yes").click()
            await until_idle(page, "Yes", "Cancelled. Your order: nothing.")
    (session,) = (await service.list_sessions(**APP, user_id="zoë|1")).sessions
    assert session.state["title"] == "What is on the menu?"
    assert not any(token[-20:] in url for url in urls)
