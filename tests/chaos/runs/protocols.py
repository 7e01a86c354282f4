"""Customers that talk A2A and AG-UI, and the check of what they were told."""

import asyncio
import contextlib
import json
import math
import time
from dataclasses import dataclass, field

import httpx

from chaos.runs.customers import APP, Customers, Refused, is_answered
from chaos.runs.evidence import text_of
from chaos.runs.faults import LOSSY_ROUND

NOT_FOUND, NOT_CANCELABLE = -32001, -32002
STATUS_OF_TASK = {
    "TASK_STATE_COMPLETED": "succeeded",
    "TASK_STATE_CANCELED": "cancelled",
    "TASK_STATE_FAILED": "failed",
}


@dataclass
class Told:
    run_id: str = ""
    status: str | None = None
    said: list = field(default_factory=list)
    """The agent's texts and the ids of its calls, in order."""


class _Translated(Customers):
    async def _blocks(self, order, path, body, most):
        """Those of one connection, which may bring none."""
        request = {"json": body, "headers": {"A2A-Version": "1.0"}}
        with contextlib.suppress(httpx.TransportError):
            async with self._client.stream("POST", self._anywhere(path), **request) as response:
                if await is_answered(response):
                    order.connections += 1
                    if run_id := response.headers.get("x-run-id"):
                        self._note_run(order, run_id)
                    async for line in response.aiter_lines():
                        if line.startswith(("data: ", "{")):
                            yield json.loads(line.removeprefix("data: "))
                            if (most := most - 1) <= 0:
                                return
        await asyncio.sleep(0.05)

    def _note_run(self, order, run_id):
        order.accepted.setdefault(run_id, time.time())
        order.told = order.told or Told()
        order.told.run_id = run_id


class A2aCustomers(_Translated):
    async def send(self, order):
        message = {"messageId": order.text, "contextId": order.ids[1], "role": "ROLE_USER"}
        params = {"message": message | {"parts": [{"text": order.text}]}}
        params["configuration"] = {"returnImmediately": True}
        copies = 2 if self._chance.random() < 0.1 else 1
        await asyncio.gather(*(self._send_once(order, params) for _ in range(copies)))

    async def _send_once(self, order, params):
        task = (await self._call("SendMessage", params))["task"]
        self._note_run(order, task["metadata"]["run_id"])
        order.task = {"id": task["id"]}

    async def follow(self, order, until=math.inf):
        while not order.told.status:
            most = min(until + 1, self._chance.randint(1, 12))
            body, seen = _rpc("SubscribeToTask", order.task), []
            async for block in self._blocks(order, f"/a2a/{APP}", body, most):
                seen += _message_ids_in(block.get("result", {}))
                if len({*seen}) < len(seen):
                    raise Refused(200, "a stream had a message twice")
            task = await self._call("GetTask", order.task)
            if status := STATUS_OF_TASK.get(task["status"]["state"]):
                parts = [part for each in task.get("history", [])[1:] for part in each["parts"]]
                calls = (
                    p for p in parts if p.get("metadata", {}).get("adk_type") != "function_response"
                )
                order.told.said = [p.get("text") or p["data"]["id"] for p in calls]
                order.told.status, order.told.run_id = status, task["metadata"]["run_id"]
            if until < math.inf:
                return

    async def cancel(self, order):
        order.cancelled_at = time.time()
        await self._call("CancelTask", order.task)

    async def _call(self, method, params):
        reply = await self._post(
            f"/a2a/{APP}", json=_rpc(method, params), headers={"A2A-Version": "1.0"}
        )
        if (code := reply.get("error", {}).get("code")) not in (None, NOT_CANCELABLE):
            raise Refused(404 if code == NOT_FOUND else code, reply)
        return reply.get("result")


def _rpc(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def _message_ids_in(result):
    update = result.get("statusUpdate", {}).get("status", {}).get("message")
    messages = result.get("task", {}).get("history", [update] if update else [])
    return [each["messageId"] for each in messages]


class AgUiCustomers(_Translated):
    """It sends its request again for every connection, with the messages that it has by then."""

    async def send(self, order):
        order.messages = {order.text: {"id": order.text, "role": "user", "content": order.text}}
        copies = 2 if self._chance.random() < 0.1 else 1
        while not order.accepted:
            await asyncio.gather(*(self._connect(order, 1) for _ in range(copies)))

    async def follow(self, order, until=math.inf):
        while not order.told.status:
            # Each connection gives the run from its start, so one must be let run to the end.
            await self._connect(order, min(until + 1, self._chance.choice([3, 8, 20, math.inf])))
            if until < math.inf:
                return

    async def cancel(self, order):
        order.cancelled_at = time.time()
        try:
            await self._post(f"{_path(order)}/stop", json=_ids(order))
        except Refused as error:  # a run that has stored nothing gives up its runId
            if error.args[0] != 404:
                raise

    async def _connect(self, order, most):
        body, open_ids = _ids(order) | {"messages": [*order.messages.values()]}, set()
        async for event in self._blocks(order, _path(order), body, most):
            _apply(event, order.messages, open_ids)
            outcome = event.get("outcome", {}).get("type") or event.get("code")
            if outcome and outcome not in ("503", "404"):
                said = [each for each in order.messages.values() if each["role"] == "assistant"]
                order.told.said = [word for each in said for word in _words_of(each)]
                order.told.status = "succeeded" if outcome == "success" else outcome


def _path(order):
    return f"/apps/{APP}/users/{order.ids[0]}/ag-ui"


def _ids(order):
    return {"threadId": order.ids[1], "runId": order.text}


def _words_of(message):
    return filter(None, [message.get("content"), *(c["id"] for c in message.get("toolCalls", ()))])


def _apply(event, messages, open_ids):
    """As AG-UI's client does."""
    id = event.get("messageId") or event.get("parentMessageId")
    match event["type"]:
        case "MESSAGES_SNAPSHOT":
            messages.clear()
            messages.update((each["id"], each) for each in event["messages"])
        case "TEXT_MESSAGE_START" if id not in open_ids:
            open_ids.add(id)
            messages.setdefault(id, {"id": id, "role": "assistant", "content": ""})
        case "TEXT_MESSAGE_CONTENT" if id in open_ids:
            messages[id]["content"] += event["delta"]
        case "TEXT_MESSAGE_END" if id in open_ids:
            open_ids.remove(id)
        case "TOOL_CALL_START":
            function = {"name": event["toolCallName"], "arguments": "{}"}
            message = messages.setdefault(id, {"id": id, "role": "assistant"})
            message.setdefault("toolCalls", []).append(
                {"id": event["toolCallId"], "function": function}
            )
        case kind if kind.startswith("TEXT_MESSAGE") or (kind == "RUN_FINISHED" and open_ids):
            raise Refused(200, f"{kind} came out of order")


def check_told(case):
    """The client has each of the agent's stored texts and calls once, and the run's real end."""
    told = case.order and case.order.told
    if not told or told.run_id != case.run.id or case.order.trouble or case.met(*LOSSY_ROUND):
        return
    is_a2a, status = case.order.protocol == "a2a", case.run.status
    if told.status != ("failed" if is_a2a and status == "interrupted" else status):
        yield f"its client was told that it had ended as {told.status}"
    stored = [
        word
        for event in case.events
        if event.author != "user"
        for word in filter(None, [text_of(event), *(c.id for c in event.get_function_calls())])
    ]
    if told.said != stored:
        yield f"its client shows {told.said}, and the session has {stored}"
