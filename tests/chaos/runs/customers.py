"""HTTP clients that start runs and follow them, with each request on a random replica."""

import asyncio
import contextlib
import json
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import httpx
from support.servers import HOST

APP, USERS = "shop", 8
ORDERS_PER_SESSION = 6
PROTOCOLS = "runs", "runs", "runs", "a2a", "ag-ui"
PATIENCE_SECONDS = 120


class Frame(NamedTuple):
    id: str
    kind: str
    data: object


@dataclass
class Order:
    """One message, and all that its sender was told."""

    number: int
    round: int
    stalls_in: str | None = None
    """Where its agent is to wait for a cancel."""
    accepted: dict = field(default_factory=dict)
    """When each run that it was told of was created, by id. It follows the first."""
    frames: list = field(default_factory=list)
    setbacks: list = field(default_factory=list)
    """The status and the time of each reply that its run (404) or its frames (410) are gone."""
    connections: int = 0
    """Those that brought frames."""
    cancelled_at: float | None = None
    """When it first asked for that."""
    trouble: str | None = None
    told: object = None
    """By A2A or AG-UI, what it has made of the replies, once they have come to an end."""

    @property
    def protocol(self):
        return PROTOCOLS[self.number % len(PROTOCOLS)]

    @property
    def text(self):
        return f"order-{self.number}" + (f" stalls in {self.stalls_in}" if self.stalls_in else "")

    @property
    def ids(self):
        """Neighbouring orders of a user share a session, so runs queue behind each other."""
        session = (
            f"u{self.number % USERS}-{self.round}-{self.number // (USERS * ORDERS_PER_SESSION)}"
        )
        return f"A2A_USER_{session}", session  # as A2A names its user without a login

    @property
    def runs_path(self):
        return "/apps/{}/users/{}/sessions/{}/runs".format(APP, *self.ids)

    @property
    def run_id(self):
        return next(iter(self.accepted), None)

    @property
    def has_ended(self):
        return bool(self.frames) and self.frames[-1].kind == "end"


class Refused(Exception):
    """A reply that asking again would not change. Its first argument is the status."""


class Customers:
    """By the routes for runs. A subclass sends, follows and cancels by another protocol."""

    def __init__(self, client, ports, chance):
        self._client, self._ports, self._chance = client, ports, chance

    async def place(self, order):
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self.send(order)
                if self._chance.random() < 0.1:
                    await self.follow(order, until=self._chance.randint(0, 16))
                    await self.cancel(order)
                await self.follow(order)
        except (Refused, TimeoutError) as error:
            if error.args[:1] == (404,):
                order.setbacks.append((404, time.time()))
            else:
                order.trouble = repr(error)

    async def send(self, order):
        message = {"role": "user", "parts": [{"text": order.text}]}
        request = {"json": {"newMessage": message, "streaming": True}}
        request["headers"] = {"Idempotency-Key": order.text}
        copies = 2 if self._chance.random() < 0.1 else 1
        sendings = (self._post(order.runs_path, **request) for _ in range(copies))
        order.accepted = {run["id"]: run["createdAt"] for run in await asyncio.gather(*sendings)}

    async def follow(self, order, until=math.inf, hops=True):
        while len(order.frames) < until and not order.has_ended:
            had, most = len(order.frames), self._chance.randint(1, 12) if hops else math.inf
            try:
                with contextlib.suppress(httpx.TransportError):
                    await self._read(order, min(until, had + most))
            except Refused as error:
                if error.args[0] != 410:
                    raise
                order.setbacks.append((410, time.time()))
                order.frames.clear()
            order.connections += len(order.frames) > had
            if len(order.frames) == had:
                await asyncio.sleep(0.05)

    async def cancel(self, order):
        order.cancelled_at = time.time()
        await self._post(f"{order.runs_path}/{order.run_id}/cancel")

    async def _read(self, order, enough):
        url = self._anywhere(f"{order.runs_path}/{order.run_id}/events")
        headers = {"Last-Event-ID": order.frames[-1].id} if order.frames else {}
        async with self._client.stream("GET", url, headers=headers) as response:
            if not await is_answered(response):
                return
            fields = {}
            async for line in response.aiter_lines():
                if line:
                    name, _, value = line.partition(": ")
                    fields[name] = value
                    continue
                if fields.get("event") == "error":  # this replica cannot go on
                    if (status := json.loads(fields["data"])["status"]) != 503:
                        raise Refused(status, fields["data"])
                    return
                if "data" in fields:
                    kind = fields.get("event", "event")
                    order.frames.append(Frame(fields["id"], kind, json.loads(fields["data"])))
                if len(order.frames) >= enough:
                    return
                fields = {}
        if not order.has_ended:
            raise Refused(200, "the stream closed with neither the run's end nor an error")

    async def _post(self, path, **request):
        while True:
            with contextlib.suppress(httpx.TransportError):
                response = await self._client.post(self._anywhere(path), **request)
                if await is_answered(response):
                    return response.json()
            await asyncio.sleep(0.05)

    def _anywhere(self, path):
        return f"http://{HOST}:{self._chance.choice(self._ports)}{path}"


async def is_answered(response):
    if not response.is_success and response.status_code != 503:
        raise Refused(response.status_code, response.url.path, await response.aread())
    return response.is_success
