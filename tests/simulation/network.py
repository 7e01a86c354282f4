"""A transport in which nothing moves until the scheduler says so."""

import asyncio
from collections import deque
from dataclasses import dataclass

from redis.exceptions import ConnectionError, NoScriptError
from support.wire import SET_UP, name_of

from simulation.calls import Call, current_call


@dataclass(eq=False)
class Request:
    """One sending of a script or a command."""

    call: Call
    task: asyncio.Task
    name: str
    commands: list
    sent_at: float
    reply: asyncio.Future
    superseded: bool = False
    """A resend of it has been answered."""
    published: bool = False

    def __str__(self):
        return f"{self.name} of #{self.call.number}"


class Network:
    def __init__(self, server, clock):
        self.server, self.clock = server, clock
        self.is_scheduled = True
        self.listeners = []
        self._requests = []

    async def connect(self, endpoint, address):
        return _Connection(self)

    async def connect_pubsub(self, endpoint, address):
        self.listeners.append(listener := _PubSubConnection(self, current_call.get()))
        self.listeners.sort(key=lambda each: each.replica.name)
        return listener

    def awaited(self):
        return self._in_order(each for each in self._requests if not each.reply.done())

    def strays(self):
        """Requests that are still on their way, although their senders have stopped waiting."""
        return self._in_order(
            each
            for each in self._requests
            if each.reply.done() and any(map(self.server.may_write, each.commands))
        )

    def send(self, call, commands):
        call.note_request()
        reply = asyncio.get_running_loop().create_future()
        name, task = name_of(commands[0]), asyncio.current_task()
        self._requests.append(Request(call, task, name, commands, self.clock.now, reply))
        return reply

    def drop(self, request):
        self._requests.remove(request)

    def execute(self, request):
        self.drop(request)
        replies = [self.server.execute(command) for command in request.commands]
        if any(map(self.server.may_write, request.commands)):
            for channel, payload in self.server.published():
                request.published = True
                for listener in self.listeners:
                    if channel in listener.channels:
                        listener.on_the_way.append([b"message", channel, payload])
        return replies

    def answer(self, request, replies):
        request.reply.set_result(replies)
        for other in self._requests:
            other.superseded |= (other.task, other.name) == (request.task, request.name)

    @staticmethod
    def _in_order(requests):
        # Not by arrival: the service wakes subscribers in the order of a set.
        return sorted(requests, key=lambda request: request.call.number)


class _Connection:
    _is_open = True

    def __init__(self, network):
        self._network = network

    async def exchange(self, commands, seconds):
        network, server, call = self._network, self._network.server, current_call.get()
        (verb, *arguments), *others = commands
        if verb == "EVALSHA" and not server.knows(arguments[0]):
            return [NoScriptError("the simulation needs the source")] * len(commands)
        if verb == "EVAL":
            commands = [("EVALSHA", server.load(arguments[0]), *arguments[1:]), *others]
        if call is None or verb in SET_UP or not network.is_scheduled:
            return [server.execute(command) for command in commands]
        async with asyncio.timeout(seconds):
            return await network.send(call, commands)

    async def is_open(self):
        return self._is_open

    async def close(self):
        self._is_open = False


class _PubSubConnection:
    """Gets what the real server published on its channels."""

    def __init__(self, network, call):
        self._network, self._arrived = network, asyncio.Queue()
        self.replica, self.channels, self.on_the_way = call.replica, set(), deque()

    def deliver(self):
        while self.on_the_way:
            self._arrived.put_nowait(self.on_the_way.popleft())

    def cut(self):
        self.on_the_way.clear()
        self._arrived.put_nowait(None)

    async def send(self, command):
        verb, *channels = command
        if verb == "PING":
            self._arrived.put_nowait([b"pong", b""])
        for channel in sorted(channels):
            (self.channels.add if verb == "SUBSCRIBE" else self.channels.discard)(channel)
            self._arrived.put_nowait([verb.lower().encode(), channel, len(self.channels)])

    async def receive(self):
        if push := await self._arrived.get():
            return push
        raise ConnectionError("the connection was cut")

    async def close(self):
        self._network.listeners.remove(self)
