"""A script gets its call's fields by name, and its modules with their text unchanged."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import NamedTuple

import pytest
from support.helpers import REPOSITORY, SESSION

import redis_sessions._cli  # noqa: F401 - defines the calls of every feature
from redis_sessions._backend import Backend
from redis_sessions._redis import scripts
from redis_sessions._store.calls import Key, ScriptCall, prepared
from redis_sessions._store.keys import Keys

LUA = REPOSITORY / "lua"


def calls(base=ScriptCall):
    found = {}
    for kind in base.__subclasses__():
        if kind.__module__.startswith("redis_sessions") and hasattr(kind, "LUA"):
            found[kind.LUA] = kind
        found |= calls(kind)
    return found


def test_every_script_has_a_call():
    files = {path.relative_to(LUA).as_posix() for path in LUA.glob("*/*.lua")}
    others = ("lib/", "preamble/", "redis/")
    assert {name for name in files if not name.startswith(others)} == calls().keys()


@pytest.mark.parametrize("path", calls())
def test_a_script_reads_exactly_the_fields_of_its_call(path):
    """A name that Lua does not know would be nil, and no error."""
    source = prepared(calls()[path], True).script.source.decode()
    given = {f.name for f in fields(calls()[path])} | set(re.findall(r"\bargs\.(\w+) = ", source))
    assert set(re.findall(r"\bargs\.(\w+)", source)) == given
    assert set(re.findall(r"(?<![\w/])keys\.(\w+)", source)) <= set(Keys._fields)


@pytest.mark.parametrize("path", calls())
def test_a_script_that_skips_its_receipt_answers_a_resend_itself(path):
    answers = "request.earlier_reply" in (LUA / path).read_text()
    assert answers == ("receipt" in calls()[path].SKIPS)


def test_the_text_of_a_script_and_of_its_modules_is_left_as_it_is():
    source = prepared(calls()["sessions/append.lua"], True).script.source.decode()
    assert (LUA / "sessions/append.lua").read_text().partition("\n")[2] in source
    assert (LUA / "lib/feed.lua").read_text() in source


class Pair(NamedTuple):
    key: Key
    numbers: Sequence[int]


class Echo(ScriptCall):
    LUA = "echo.lua"
    absent: str | None
    empty: str | None
    pairs: Sequence[Pair]
    flag: bool


async def test_each_kind_of_field_arrives_by_name(extremes, monkeypatch):
    echo = """#!lua flags=no-writes
    return { 'ok', type(args.absent), args.empty, args.pairs[2].key, args.pairs[2].numbers[2] + 1,
      tostring(args.flag), keys.layout, keys.turn_queue }"""
    read = scripts.read
    monkeypatch.setattr(scripts, "read", lambda path: echo if path == Echo.LUA else read(path))
    backend = Backend(extremes.url)
    owner = backend.session(**SESSION)
    pairs = [Pair(owner.key("a"), []), Pair(owner.key("b"), [1, 2])]
    outcome = await backend.executor.run(
        Echo(absent=None, empty="", pairs=pairs, flag=False), owner
    )
    await backend.client.close()
    keys = [owner.keys.layout, owner.keys.turn_queue]
    assert outcome.details == [b"nil", b"", owner.key("b"), 3, b"false", *keys]
