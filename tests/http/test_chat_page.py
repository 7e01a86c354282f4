"""The example chat page, in headless Chromium."""

import asyncio
import contextlib
import re
import shutil

import pytest
from cafe.scripted_model import MENU
from playwright.async_api import expect
from support.agents import http_server
from support.browser import browser_page
from support.helpers import APP, REPOSITORY, event, texts
from support.issuer import AUDIENCE, Issuer
from support.servers import HOST, free_port

from redis_sessions import RedisSessionService

pytestmark = pytest.mark.slow

GUEST = {**APP, "user_id": "guest"}
MARKUP = '<img src=x onerror="document.title=1"> <b>&amp;</b>'

# While the file exists, the model stops after each word, so a test can act in mid-reply.
# It raises at the message "fail".
MODEL_CHANGES = """
async def _pause(variable):
    while variable == "CAFE_WORD_SECONDS" and os.path.exists({path!r}):
        await asyncio.sleep(0.01)

def _answer(message, instruction, answer=_answer):
    assert message != "fail", "the model is out of order"
    return answer(message, instruction)
"""


@pytest.fixture
async def page():
    async with browser_page(900, 600) as page:
        errors = []
        page.context.on("weberror", lambda each: errors.append(each.error))
        yield page
        assert errors == []


@pytest.fixture
def hold(tmp_path):
    return tmp_path / "hold"


@pytest.fixture
def replica(server, tmp_path, hold):
    examples = shutil.copytree(REPOSITORY / "examples", tmp_path / "examples")
    with (examples / "cafe/scripted_model.py").open("a") as model:
        model.write(MODEL_CHANGES.format(path=str(hold)))
    command = (examples / "serve_chat.py", f"{server.url}?call_timeout=2", "--port={port}")
    return lambda *flags, port=None: http_server(*command, *flags, port=port)


@pytest.fixture
async def service(server):
    async with RedisSessionService(server.url) as service:
        yield service


async def send(page, text):
    await page.get_by_role("textbox", name="Message").fill(text)
    await page.keyboard.press("Enter")


def rows(page, kind=""):
    return page.locator(f"#messages li{kind} p")


async def until_idle(page, *last_rows):
    await expect(rows(page).last).to_have_text(last_rows[-1])
    await expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    await expect(rows(page, ".pending")).to_have_count(0)
    assert (await rows(page).all_text_contents())[-len(last_rows) :] == list(last_rows)


async def until_writing(page, text):
    await expect(rows(page, "[aria-busy]")).to_have_text(text)


async def only_session(service):
    (listed,) = (await service.list_sessions(**GUEST)).sessions
    return await service.get_session(**GUEST, session_id=listed.id)


async def test_a_reply_outlives_its_tab_and_its_replica(replica, page, hold, service):
    ports = free_port(), free_port()
    origins = [f"http://{HOST}:{port}" for port in ports]
    async with contextlib.AsyncExitStack() as stack:
        starting = (replica(f"--allow-origins={origins[1]}", port=port) for port in ports)
        a, _ = await asyncio.gather(*map(stack.enter_async_context, starting))
        await page.goto(f"{origins[1]}/?replica={origins[0]}&replica={origins[1]}")

        # A reload, and a second tab that knows only the other replica.
        hold.touch()
        await send(page, "What is on the menu?")
        await until_writing(page, "Gladly.")
        await page.reload()
        other = await page.context.new_page()
        await other.goto(f"{origins[1]}/#{page.url.partition('#')[2]}")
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
        await other.get_by_role("button", name="Stop").click()
        await until_idle(page, "The menu again?", "Gladly. ", "Stopped.")
        await expect(other.get_by_role("textbox", name="Message")).to_be_focused()

        # A correction, and then the replica that is answering it dies.
        await send(page, "The menu once more?")
        await until_writing(page, "Gladly.")
        await send(page, "No, an espresso, please")
        await until_writing(page, "Coming")
        await expect(page.get_by_text(f"Connected to {HOST}:{ports[0]}")).to_be_visible()
        async with page.expect_request(f"{origins[1]}/**/live") as moved:
            a.process.kill()
        assert (await moved.value).headers["last-event-id"]
        await until_taken_over(page)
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
        state = (await only_session(service)).state
        assert (state["current_order"], state["app:orders"]) == (["oat latte", "espresso"], 2)

        # What the dead replica heard is recalled in a new conversation.
        await page.get_by_role("link", name="New conversation").click()
        await expect(rows(page)).to_have_count(0)
        await send(page, "Do you remember my latte?")
        await until_idle(page, 'On an earlier visit you said: "An oat latte, please"')


async def until_taken_over(page):
    """The new replica writes the first word again, and it must replace the old one."""
    await page.evaluate("""async () => {
        const { frames, sessionsPath } = await import("./api.js");
        let hasRestarted = false;
        const path = `${sessionsPath}/${location.hash.split("=")[1]}/live`;
        for await (const { event, data } of frames(path)) {
            if (hasRestarted && data?.partial) break;
            hasRestarted ||= event === "restart";
        }
        await new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)));
    }""")
    await until_writing(page, "Coming")


async def test_lists_and_failed_sends(replica, page, service, server):
    for number in range(16):
        session = await service.create_session(**GUEST, state={"title": f"Visit {number}"})
    for number in range(60):
        await service.append_event(session, event(f"Line {number}"))

    async with replica() as http:
        await page.goto(str(http.base_url))
        links = page.locator("#conversations").get_by_role("link")
        await expect(links).to_have_count(15)
        await page.get_by_role("button", name="More conversations").click()
        await expect(links).to_have_count(16)
        await page.get_by_role("link", name="Visit 15").press("Enter")
        await expect(rows(page)).to_have_count(50)
        await page.get_by_role("button", name="Earlier messages").click()
        await expect(rows(page)).to_have_text([f"Line {number}" for number in range(60)])
        await service.delete_user(**GUEST)
        await expect(page.locator("#problem")).to_contain_text("cannot be opened")
        await send(page, "Anyone there?")
        await expect(page.locator(".unsent")).to_contain_text("Not sent.")
        await page.get_by_role("button", name="Discard").click()
        await expect(page.locator(".unsent")).to_have_count(0)

        # Text stays text, in the list too.
        await page.get_by_role("link", name="New conversation").click()
        await expect(rows(page)).to_have_count(0)
        await send(page, MARKUP)
        await expect(rows(page, ".user")).to_have_text([MARKUP])
        await expect(links.first).to_have_text(MARKUP)
        await expect(page.locator("img, b")).to_have_count(0)
        await expect(rows(page).last).to_contain_text("Welcome!")

        # The first answer to a send is lost, so the page sends it again.
        async def lose_answer(route):
            await route.fetch()
            await route.abort()

        await page.route("**/runs", lose_answer, times=1)
        async with page.expect_response(lambda response: response.status == 202):
            await send(page, "An oat latte, please")
        await until_idle(page, "Coming up. Your order: oat latte.")

        # Nothing gets through. The message says so, even after a reload, until it is sent.
        await page.route("**/runs", lambda route: route.abort())
        await send(page, "An espresso, please")
        await expect(page.locator(".unsent")).to_contain_text("may not have been sent")
        await page.unroute("**/runs")
        await page.reload()
        await expect(rows(page, ".user")).to_have_text([MARKUP, "An oat latte, please"])
        await page.get_by_role("button", name="Try again").click()
        await until_idle(page, "Coming up. Your order: oat latte, espresso.")
        said = [each for each in (await only_session(service)).events if each.author == "user"]
        assert texts(said) == [MARKUP, "An oat latte, please", "An espresso, please"]

        # It waits behind a turn, and a message from elsewhere takes its place.
        session_id = page.url.partition("=")[2]
        async with service.turn(**GUEST, session_id=session_id):
            await send(page, "A flat white, please")
            await expect(page.locator(".pending")).to_contain_text("Waiting for its turn")
            body = {
                "newMessage": {"role": "user", "parts": [{"text": "Hi"}]},
                "onBusy": "interrupt",
            }
            await http.post(f"/apps/cafe/users/guest/sessions/{session_id}/runs", json=body)
        await expect(page.locator(".unsent")).to_contain_text("The agent did not get this.")
        await page.get_by_role("button", name="Discard").click()

        await send(page, "fail")
        await expect(rows(page).last).to_contain_text("The reply broke off: AssertionError")

        server.kill()
        await send(page, "A sesame bagel, please")
        await expect(page.locator(".unsent")).to_contain_text(
            re.compile("not have been sent.*Redis")
        )
        await expect(rows(page, ".user").last).not_to_contain_text("bagel")


async def test_the_page_asks_for_a_token_and_sends_it(replica, page, service):
    with Issuer() as issuer:
        async with replica("--auth", issuer.url, AUDIENCE) as http:
            urls = []
            page.on("request", lambda request: urls.append(request.url))
            await page.goto(str(http.base_url))
            for token in issuer.token("zoë|1", seconds=-60), issuer.token("zoë|1"):
                await page.get_by_label("Token").fill(token)
                async with page.expect_navigation():
                    await page.get_by_role("button", name="Log in").click()
            await send(page, "What is on the menu?")
            await until_idle(page, "What is on the menu?", MENU)
            await expect(page.get_by_label("Token")).to_be_hidden()
    (session,) = (await service.list_sessions(**APP)).sessions
    assert (session.user_id, session.state["title"]) == ("zoë|1", "What is on the menu?")
    assert not any(token[-20:] in url for url in urls)
