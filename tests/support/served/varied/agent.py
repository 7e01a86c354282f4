"""An agent that gives the kind of output which the message names."""

import asyncio
from pathlib import Path

from google.adk.agents import BaseAgent
from google.adk.events import Event, EventActions
from google.genai import types

CREDENTIAL = {"authType": "oauth2", "oauth2": {"clientId": "us", "clientSecret": "hunter2"}}


class Varied(BaseAgent):
    async def _run_async_impl(self, ctx):
        def say(part, **fields):
            where = {"author": self.name, "invocation_id": ctx.invocation_id}
            return Event(**where, content=types.ModelContent(part), **fields)

        yield say("began")
        match ctx.user_content.parts[0].text.split():
            case ["fail"]:
                raise RuntimeError("out of milk")
            case ["fail", *words]:
                raise OSError(" ".join(words))
            case ["quote", encoded]:
                text = f"Not a profile: {bytes.fromhex(encoded).decode()}"
                yield say("trying", error_code="ValueError", error_message=text)
                raise ValueError(text)
            case ["config"]:
                config = ctx.run_config
                tier = getattr(config, "service_tier", None)
                yield say(f"{config.streaming_mode} {config.custom_metadata} {tier}")
                yield say(f"{config.max_llm_calls} {ctx.session.state}")
            case ["artifact"]:
                yield say("a menu", actions=EventActions(artifact_delta={"menu.pdf": 0}))
            case ["credential"]:
                args = {"authConfig": {"rawAuthCredential": CREDENTIAL}}
                call = types.FunctionCall(id="c1", name="adk_request_credential", args=args)
                yield say(types.Part(function_call=call))
            case ["large", size]:
                yield say("x" * int(size))
            case ["chunks", count, size, *gates]:
                for _ in range(int(count)):
                    yield say("x" * int(size), partial=True)
                for gate in gates:
                    yield say("waiting")
                    while not Path(gate).exists():
                        await asyncio.sleep(0.01)
        yield say("ended")


root_agent = Varied(name="varied")
