"""A transport that watches and disturbs the round trips of this process, on any topology."""

import inspect

from redis.exceptions import ConnectionError

from redis_sessions._redis import scripts
from redis_sessions._redis.transport import NetworkTransport

SET_UP = {"INFO", "TIME", "CLUSTER", "SENTINEL"}


def name_of(command):
    """The script that a command runs, or else its verb."""
    return scripts.by_sha[command[1]].name if command[0] == "EVALSHA" else command[0]


class Wire(NetworkTransport):
    def __init__(self):
        self.trips = []
        """The script or command of each round trip, bar the set-up of a connection or script."""
        self.replies = []
        self.connections = []
        self.loses_message = lambda: False
        """Asked about each pub/sub message."""
        self._hooks = []

    async def connect(self, endpoint, address):
        self.connections.append(connection := await super().connect(endpoint, address))
        return _Watched(self, connection, (endpoint, address))

    async def connect_pubsub(self, endpoint, address):
        return _Lossy(self, await super().connect_pubsub(endpoint, address))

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

    def hold_up(self, script, meanwhile=lambda: None):
        """The next sending of `script` times out on its way. Await the result to deliver it."""
        held = []

        async def deliver():
            ((where, commands),) = held
            connection = await NetworkTransport().connect(*where)
            try:
                return (await connection.exchange(commands, 20))[0]
            finally:
                await connection.close()

        async def hold(*sending):
            held.append(sending)
            await _call(meanwhile)
            raise TimeoutError

        self._hooks.append(("instead", script, hold))
        return deliver

    @property
    def all_fired(self):
        return not self._hooks

    def forget_plans(self):
        self._hooks.clear()

    def reset(self):
        self.trips.clear()
        self.replies.clear()

    async def fire(self, moment, name, *details):
        for hook in self._hooks:
            if hook[:2] == (moment, name):
                self._hooks.remove(hook)
                return await _call(hook[2], *details)


class _Watched:
    def __init__(self, wire, connection, where):
        self._wire, self._connection, self._where = wire, connection, where
        self.close = connection.close

    async def is_open(self):
        return await self._connection.is_open()

    async def exchange(self, commands, seconds):
        wire, name = self._wire, name_of(commands[0])
        if commands[0][0] == "EVALSHA":
            load = ("SCRIPT", "LOAD", scripts.by_sha[commands[0][1]].source)
            await self._connection.exchange([load], seconds)
        await wire.fire("before", name)
        await wire.fire("instead", name, self._where, commands)
        replies = await self._connection.exchange(commands, seconds)
        if name not in SET_UP:
            wire.trips.append(name)
            wire.replies.append(replies[0])
        await wire.fire("after", name)
        return replies


class _Lossy:
    def __init__(self, wire, connection):
        self._wire, self._connection = wire, connection
        self.send, self.close = connection.send, connection.close

    async def receive(self):
        while True:
            push = await self._connection.receive()
            if push[0] != b"message" or not self._wire.loses_message():
                return push


async def _call(action, *arguments):
    if inspect.isawaitable(result := action(*arguments)):
        await result
