"""A page that runs `@ag-ui/client` in Node."""

import asyncio
import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path

from support.needs import need

PATH = "/apps/desk/users/ada/ag-ui"


class Page:
    def __init__(self, process):
        self._process = process
        self.events, self.warnings, self.messages, self.state, self.failure = [], [], [], {}, None

    async def run(self, client, text=None, add=(), app="desk", **parameters):
        """Gives the last event, and keeps what the client has made of them all."""
        said = [{"id": str(uuid.uuid4()), "role": "user", "content": text}] if text else []
        headers = {name: client.headers[name] for name in client.headers.keys() & {"authorization"}}
        where = {"url": str(client.base_url.join(PATH.replace("desk", app))), "headers": headers}
        line = json.dumps({**where, "add": [*add, *said], **parameters})
        self._process.stdin.write(f"{line}\n".encode())
        self.events, self.warnings = [], []
        while "messages" not in (told := json.loads(await self._process.stdout.readline())):
            if "shown" in told:
                self.messages = told["shown"]
            else:
                (self.events if "event" in told else self.warnings).extend(told.values())
        self.messages, self.state, self.failure = told["messages"], told["state"], told["failure"]
        return self.events[-1] if self.events else None

    async def finish(self, client, text=None, **parameters):
        """The same, for a run in which the client must find nothing amiss."""
        last = await self.run(client, text, **parameters)
        assert (self.failure, self.warnings) == (None, [])
        return last

    @property
    def story(self):
        """Each message, as its role and its text or the tools that it calls."""
        return [
            (
                m["role"],
                m.get("content") or " ".join(c["function"]["name"] for c in m.get("toolCalls", ())),
            )
            for m in self.messages
        ]

    @property
    def last_call(self):
        return [call for each in self.messages for call in each.get("toolCalls", ())][-1]

    def has_got(self, text):
        return any(each.get("delta") == text for each in self.events)


@contextlib.asynccontextmanager
async def open_page(thread="s1"):
    compiler = need(shutil.which("tsc"), "no tsc is on PATH, beside which @ag-ui/client would be")
    process = await asyncio.create_subprocess_exec(
        *("node", Path(__file__).with_suffix(".cjs"), thread),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"NODE_PATH": str(Path(compiler).parents[1])},
    )
    try:
        yield Page(process)
    finally:
        process.kill()
        await process.wait()


def result_for(call, content, **fields):
    fields |= {"toolCallId": call["id"], "content": json.dumps(content)}
    return {"id": str(uuid.uuid4()), "role": "tool", **fields}
