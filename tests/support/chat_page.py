"""Serves the example chat page, and does on it what a guest would."""

import asyncio
import shutil
import time

from playwright.async_api import expect

from support.agents import http_server
from support.helpers import APP, REPOSITORY, event, eventually, texts

# While the file exists, the model stops after each word, so a test can act in mid-reply.
# It raises at a message that starts with "fail", and never begins to answer "ponder".
_MODEL_CHANGES = """
async def _pause(variable):
    while variable == "CAFE_WORD_SECONDS" and os.path.exists({path!r}):
        await asyncio.sleep(0.01)

def _answer(message, instruction, answer=_answer):
    assert not message.startswith("fail"), message.upper()
    return answer(message, instruction)

async def _generate(self, request, stream=False, generate=ScriptedBarista.generate_content_async):
    if request.contents[-1].parts[-1].text == "ponder":
        await asyncio.Future()
    async for response in generate(self, request, stream):
        yield response

ScriptedBarista.generate_content_async = _generate
"""


class Cafe:
    """A copy of the examples, whose model waits while the file `hold` exists."""

    def __init__(self, folder):
        self.hold = folder / "hold"
        self._examples = shutil.copytree(REPOSITORY / "examples", folder / "examples")
        with (self._examples / "cafe/scripted_model.py").open("a") as model:
            model.write(_MODEL_CHANGES.format(path=str(self.hold)))

    def replica(self, url, *flags, port=None):
        command = self._examples / "serve_chat.py", url, "--port={port}"
        return http_server(*command, *flags, port=port)


class Guest:
    """One user, as the server knows them."""

    def __init__(self, name, service, http):
        self.name, self.ids = name, APP | {"user_id": name}
        self._service, self._http = service, http
        self.url = str(http.base_url.copy_with(path="/", params={"user": name}))

    def url_of(self, session):
        return f"{self.url}#session={session.id}"

    async def visit(self, title, lines=0):
        session = await self._service.create_session(**self.ids, state={"title": title})
        await self.add_lines(session, range(lines))
        return session

    async def add_lines(self, session, numbers):
        for number in numbers:
            await self._service.append_event(session, event(f"Line {number}"))

    async def only_session(self):
        (listed,) = (await self._service.list_sessions(**self.ids)).sessions
        return await self._service.get_session(**self.ids, session_id=listed.id)

    async def said(self):
        return texts(each for each in (await self.only_session()).events if each.author == "user")

    async def start(self, session, text, **fields):
        """As from another device. Gives the run's path."""
        body = {"newMessage": {"role": "user", "parts": [{"text": text}]}, "streaming": True}
        reply = await self._http.post(self._runs_of(session), json=body | fields)
        return f"{self._runs_of(session)}/{reply.raise_for_status().json()['id']}"

    async def statuses(self, session=None):
        """Of its runs, oldest first."""
        path = self._runs_of(session or await self.only_session())
        runs = (await self._http.get(path, params={"limit": 1000})).json()
        return [run["status"] for run in reversed(runs)]

    async def until_statuses(self, *wanted, session=None):
        async def has_reached():
            return await self.statuses(session) == list(wanted)

        await eventually(has_reached, 60)

    def _runs_of(self, session):
        return f"/apps/cafe/users/{self.name}/sessions/{session.id}/runs"


def composer(page):
    return page.get_by_role("textbox", name="Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def links(page):
    return page.locator("#conversations").get_by_role("link")


def rows(page, kind=""):
    return page.locator(f"#messages li{kind} p")


async def send(page, text):
    await composer(page).fill(text)
    await page.keyboard.press("Enter")


async def new_tab(page, url=None):
    tab = await page.context.new_page()
    await tab.goto(url or page.url)
    return tab


async def open_new_conversation(page):
    await page.get_by_role("link", name="New conversation").press("Enter")
    await expect(page.locator("#empty")).to_be_visible()


async def double_click(page, target, gap):
    """Two clicks on one spot, whatever is there by the second."""
    await expect(target).to_be_visible()
    box = await target.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    devtools = await page.context.new_cdp_session(page)
    began = await page.evaluate("Date.now() / 1000")
    for delay in 0, gap:
        await asyncio.sleep(delay)
        # With its own time, as a real click has, however late a busy machine delivers it.
        click = {"x": x, "y": y, "button": "left", "clickCount": 1, "timestamp": began + delay}
        for kind in "mousePressed", "mouseReleased":
            await devtools.send("Input.dispatchMouseEvent", click | {"type": kind})


async def double_enter(page, target):
    """Two presses in 0.2 s by their own times, the second once the composer has the focus."""
    await target.focus()
    devtools = await page.context.new_cdp_session(page)
    began = await page.evaluate("Date.now() / 1000")
    for delay in 0, 0.2:
        key = {"key": "Enter", "windowsVirtualKeyCode": 13, "timestamp": began + delay}
        await devtools.send("Input.dispatchKeyEvent", key | {"type": "keyDown", "text": "\r"})
        await devtools.send("Input.dispatchKeyEvent", key | {"type": "keyUp"})
        await expect(composer(page)).to_be_focused()


async def until_idle(page, *last_rows):
    is_idle = "main:has(#stop[hidden]):not(:has(.pending, [aria-busy]))"
    await _until_ends_with(page.locator(f"{is_idle} #messages li p"), last_rows)


async def until_writing(page, word):
    await _until_ends_with(rows(page, "[aria-busy]"), [f"{word} "])


async def _until_ends_with(locator, wanted):
    """Playwright's own `expect` soon looks only once a second."""
    deadline = time.monotonic() + 30
    while (await locator.all_text_contents())[-len(wanted) :] != list(wanted):
        assert time.monotonic() < deadline, (wanted, await rows(locator.page).all_text_contents())
        await asyncio.sleep(0.05)
