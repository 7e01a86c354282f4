"""Holds one tree's conversation undisturbed, and then again from each point at which it may stop.

A kill is a copy of Redis and of the world, taken as the undisturbed conversation passes that point.
A hand-over is the real thing.
"""

import asyncio
import contextlib
import functools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.genai import types
from support.helpers import SESSION
from support.shopkeeper import IDS, end_of, story
from support.wire import name_of

from crashes import checks, trees
from crashes.agents import World, app_of
from crashes.checks import Outcome
from redis_sessions import RedisSessionService, Runs
from redis_sessions._redis import transport

_MOST_ANSWERS, _OTHER_ORDERS, _SHARE_KILLED_AGAIN = 3, 20, 0.15
_FIRST, _LAST = "please begin", "please go on"


@dataclass
class Result:
    seed: int
    tree: trees.Node
    is_resumable: bool | None
    faults: list = field(default_factory=list)
    tally: Counter = field(default_factory=Counter)
    obstacles: Counter = field(default_factory=Counter)
    first_faulty: Outcome | None = None

    def report(self):
        lines = [f"Seed {self.seed}, resumable: {self.is_resumable}", str(self.tree)]
        lines += [*self.faults[:3], f"{len(self.faults)} faults. The first left these events:"]
        for each in self.first_faulty.session.events if self.first_faulty else ():
            said = [*story([each]), each.actions.state_delta]
            lines += [
                f"  {each.author} {each.branch} {each.node_info.path} {[*filter(None, said)]}"
            ]
        return "\n".join(lines)


@dataclass
class Kill:
    name: str
    keys: dict
    world: World


class Search(transport.NetworkTransport):
    def __init__(self, server):
        self._server, self._admin = server, server.admin
        self._after_write = None

    async def connect(self, endpoint, address):
        connection = await super().connect(endpoint, address)
        return _Watched(connection, lambda name: self._after_write and self._after_write(name))

    async def examine(self, seed, only=None):
        self._result = result = Result(seed, *trees.draw(seed))
        self._random, self._others = random.Random(seed), []
        try:
            stock = await self._on_adk_alone()
        except Exception:
            result.tally["trees that fail on ADK alone"] += 1
            return result
        with transport.using(self):
            async with RedisSessionService(self._server.url) as self._service:
                await self._begin()
                self._expected = await self._converse(World(), kills := [])
                differs = functools.partial(checks.prompts_differ, result.tree, self._expected)
                if differs(stock) and all(map(differs, await self._in_other_orders())):
                    result.faults.append("undisturbed, its prompts are not those of ADK alone")
                for kill in kills:
                    if only in (None, kill.name):
                        await self._after(kill)
                for number in range(len(self._expected.world.effects)):
                    if only in (None, f"hand-over in tool {number}"):
                        await self._hand_over_in_tool(number)
        result.tally["trees"] += 1
        return result

    async def _in_other_orders(self):
        """What ADK does with calls that wait depends on how parallel branches interleave."""
        kinds = self._result.tree.kinds()
        if not self._others and kinds & trees.WAITING_KINDS and kinds & {"parallel", "fork"}:
            for _ in range(_OTHER_ORDERS):
                seconds = defaultdict(lambda: self._random.choice([0, 0.002, 0.01, 0.03]))
                self._others.append(await self._on_adk_alone(seconds.__getitem__))
        return self._others

    async def _on_adk_alone(self, model_seconds=None):
        service, world = InMemorySessionService(), World(model_seconds=model_seconds)
        runner = Runner(app=self._app(world), session_service=service)
        session = await service.create_session(**SESSION)
        while message := _next_message(session):
            async for _ in runner.run_async(**IDS, new_message=message):
                pass
            session = await service.get_session(**SESSION)
        return Outcome(world, session)

    async def _after(self, kill, *, is_second=False):
        self._admin.flushall()
        with self._admin.pipeline(transaction=False) as restoring:
            for key, value in kill.keys.items():
                restoring.restore(key, 0, value)
                if b"}:turn:" in key and restoring.execute() and self._admin.type(key) == b"hash":
                    restoring.hset(key, "until", 0)
            restoring.execute()
        later = [] if not is_second and self._random.random() < _SHARE_KILLED_AGAIN else None
        found = await self._converse(kill.world.copy(), later, adopts=True)
        await self._judge(kill.name, found)
        if later:
            again = self._random.choice(later[:4])
            again.name = f"{kill.name}, then {again.name}"
            await self._after(again, is_second=True)

    async def _hand_over_in_tool(self, number):
        world, is_inside = World(), asyncio.Event()

        async def inside_tool(_):
            if len(world.effects) == number + 1:
                await asyncio.sleep(0.002)  # for its parallel calls to finish; they need not
                is_inside.set()
                await asyncio.Future()

        await self._begin()
        world.inside_tool = inside_tool
        conversing = asyncio.create_task(self._converse(world))
        await asyncio.wait(
            [conversing, waiting := asyncio.create_task(is_inside.wait())],
            return_when="FIRST_COMPLETED",
        )
        for task in conversing, waiting:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
        found = await self._converse(world.copy(), adopts=True)
        await self._judge(f"hand-over in tool {number}", found)

    async def _judge(self, name, found):
        result = self._result
        group = "basic" if result.tree.kinds() <= trees.BASIC_KINDS else "other"
        result.tally[f"stops in {group} trees: {found.status}"] += 1
        result.obstacles.update(filter(None, [found.error]))
        faults = [*checks.faults(result.tree, self._expected, found)]
        others = await self._in_other_orders() if faults else []
        if all([*checks.faults(result.tree, each, found)] for each in others):
            result.faults += [f"{name}: {each}" for each in faults]
        if result.faults and not result.first_faulty:
            result.first_faulty = found

    async def _begin(self):
        self._admin.flushall()
        await self._service.create_session(**SESSION)

    async def _converse(self, world, kills=None, *, adopts=False):
        """Until the client has nothing more to say. It notes `kills` before the last message."""

        def note_kill(name):
            keys = self._admin.keys()
            with self._admin.pipeline(transaction=True) as dumping:
                values = [dumping.dump(key) for key in keys] and dumping.execute()
            dump = {key: value for key, value in zip(keys, values, strict=True) if value}
            kills.append(Kill(f"kill {len(kills)} ({name})", dump, world.copy()))

        async def inside_tool(name):
            if self._after_write:
                note_kill(f"inside {name}")

        if kills is not None:
            world.inside_tool, self._after_write = inside_tool, note_kill
        runner, crashed = Runner(app=self._app(world), session_service=self._service), None
        try:
            async with Runs(runner, shutdown_grace=0) as runs:
                if adopts:
                    crashed = await end_of(runs, (await runs.page(**IDS, limit=1)).items[0])
                    self._after_write = None
                while message := _next_message(await self._service.get_session(**SESSION)):
                    if message.parts[0].text == _LAST:
                        self._after_write = None
                    run = await end_of(runs, await runs.start(**IDS, new_message=message))
                    if run.status != "succeeded":
                        crashed = run
                        break
        finally:
            self._after_write = None
        ending = (crashed.status, crashed.error) if crashed else ()
        return Outcome(world, await self._service.get_session(**SESSION), *ending)

    def _app(self, world):
        return app_of(self._result.tree, self._result.is_resumable, world)


class _Watched:
    def __init__(self, connection, note):
        self._connection, self._note = connection, note
        self.close, self.is_open = connection.close, connection.is_open

    async def exchange(self, commands, seconds):
        replies = await self._connection.exchange(commands, seconds)
        if name_of(commands[0]) == "append" or "checkpoint" in commands[0]:
            self._note(name_of(commands[0]))
        return replies


def _next_message(session):
    """A client that begins, answers the first few calls that wait for it, and says one more."""
    own = [
        p
        for event in session.events
        if event.author == "user" and event.content
        for p in event.content.parts
    ]
    answered = {part.function_response.id for part in own if part.function_response}
    if not own or any(part.text == _LAST for part in own):
        return None if own else types.UserContent(_FIRST)
    for event in session.events if len(answered) < _MOST_ANSWERS else ():
        for call in event.get_function_calls():
            if call.id in (event.long_running_tool_ids or set()) - answered:
                answer = types.FunctionResponse(
                    id=call.id, name=call.name, response={"confirmed": True}
                )
                return types.UserContent([types.Part(function_response=answer)])
    return types.UserContent(_LAST)
