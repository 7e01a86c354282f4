"""Watches and disturbs the round trips of this process, on any topology."""

import functools
import inspect

from redis.exceptions import ConnectionError

from redis_sessions._store import lines, scripts
from support.helpers import REPOSITORY

SCRIPT_NAMES = {
    scripts.load(path.stem, with_shebang=shebang).sha: path.stem
    for path in (REPOSITORY / "lua").glob("*.lua")
    for shebang in (True, False)
}


class Wire:
    def __init__(self):
        self.trips = []
        """The script or command of each round trip, bar the set-up of a connection or script."""
        self.replies = []
        self._hooks = []

    def install(self, patch=setattr):
        for kind in (lines.Line, lines.SocketLine):
            patch(kind, "exchange", functools.partialmethod(_pass_on, self, kind.exchange))

    def before(self, script, action):
        """Runs `action` once, before `script` is next sent."""
        self._hooks.append(("before", script, action))

    def after(self, script, action):
        """Runs `action` once, when the server has next run `script`."""
        self._hooks.append(("after", script, action))

    def lose_reply(self, script, meanwhile=lambda: None):
        async def lose():
            await _call(meanwhile)
            raise ConnectionError("the reply was lost")

        self.after(script, lose)

    @property
    def all_fired(self):
        return not self._hooks

    def reset(self):
        self.trips.clear()
        self.replies.clear()

    async def exchange(self, send, commands):
        verb, *rest = commands[0]
        name = SCRIPT_NAMES[rest[0]] if verb == "EVALSHA" else verb
        if verb == "EVALSHA":
            await send([("SCRIPT", "LOAD", _source(name, rest[0]))])
        await self._fire("before", name)
        replies = await send(commands)
        if verb != "INFO":
            self.trips.append(name)
            self.replies.append(replies[0])
        await self._fire("after", name)
        return replies

    async def _fire(self, moment, name):
        for hook in self._hooks:
            if hook[:2] == (moment, name):
                self._hooks.remove(hook)
                return await _call(hook[2])


def _pass_on(line, wire, exchange, commands, seconds):
    return wire.exchange(lambda sent: exchange(line, sent, seconds), commands)


def _source(name, sha):
    variants = (scripts.load(name, with_shebang=shebang) for shebang in (True, False))
    return next(script.source for script in variants if script.sha == sha)


async def _call(action):
    if inspect.isawaitable(result := action()):
        await result
