"""Headless Chromium."""

import contextlib
import shutil

from playwright.async_api import async_playwright, expect

from support.needs import need
from support.servers import HOST

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # ADK's UI names fonts on the internet; nothing but our own servers may be reached.
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
]


@contextlib.asynccontextmanager
async def chromium():
    path = need(shutil.which("chromium"), "no chromium is on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        expect.set_options(timeout=30_000)
        yield browser
        await browser.close()


@contextlib.asynccontextmanager
async def browser_page(width, height):
    async with chromium() as browser:
        context = await browser.new_context(viewport={"width": width, "height": height})
        yield await context.new_page()
