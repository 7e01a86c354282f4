"""A file's tests share a browser, a Redis and a replica. Each has its own user and tabs."""

import uuid

import pytest
import pytest_asyncio
from support.browser import chromium
from support.chat_page import Cafe, Guest
from support.servers import Server

from redis_sessions import RedisSessionService

for_the_file = pytest_asyncio.fixture(scope="module", loop_scope="module")


@for_the_file
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def cafe(tmp_path_factory):
    return Cafe(tmp_path_factory.mktemp("cafe"))


@pytest.fixture(scope="module")
def redis(has_server):
    with Server() as started:
        yield started


@for_the_file
async def service(redis):
    async with RedisSessionService(redis.url) as service:
        yield service


@for_the_file
async def http(cafe, redis):
    async with cafe.replica(redis.url) as http:
        yield http


@pytest.fixture
def guest(service, http):
    return Guest(f"guest-{uuid.uuid4().hex[:8]}", service, http)


@pytest.fixture
def hold(cafe):
    yield cafe.hold
    cafe.hold.unlink(missing_ok=True)


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    async with await browser.new_context(viewport={"width": 900, "height": 600}) as context:
        errors = []
        context.on("weberror", lambda each: errors.append(each.error))
        yield await context.new_page()
        assert errors == []
