"""The approval and the webhook of docs/login.md, from its own files."""

import re

import pytest
from support.agents import http_server, run_request
from support.helpers import REPOSITORY
from support.issuer import Issuer

PAGE = (REPOSITORY / "docs/login.md").read_text()
SCRIPTED_MODEL = """
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

class Scripted(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        part, call = llm_request.contents[-1].parts[0], types.Part.from_function_call
        if part.function_response:
            reply = str(part.function_response.response)
        elif "refund" in part.text:
            reply = call(name="refund", args={"amount": 500})
        else:
            reply = call(name="export_orders", args={})
        yield LlmResponse(content=types.ModelContent(reply))

root_agent.model = Scripted(model="scripted")
"""


SESSIONS = "/apps/shop/users/ada/sessions"


def last(kind, reply):
    parts = [part for event in reply.json() for part in event.get("content", {}).get("parts", [])]
    return [part[kind] for part in parts if kind in part][-1]


@pytest.mark.slow
async def test_only_the_manager_approves_and_only_the_job_reports(server, tmp_path):
    for name, text in re.findall(r'```python title="([\w/]+\.py)"\n(.*?)```', PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + SCRIPTED_MODEL * name.endswith("agent.py"))
    with Issuer() as issuer:
        ada, manager, jobs = (
            {"Authorization": f"Bearer {issuer.token(name, aud='shop', scope=scope)}"}
            for name, scope in (("ada", "read"), ("manager", "operate"), ("jobs", "operate"))
        )
        options = {"env": {"ISSUER": issuer.url, "REDIS_URL": server.url}, "cwd": tmp_path}
        async with http_server("uvicorn", "main:app", "--port={port}", **options) as http:

            async def send(sender, **part):
                message = {"role": "user", "parts": [part]}
                request = run_request("", appName="shop", newMessage=message)
                return await http.post("/run", json=request, headers=sender)

            await http.post(SESSIONS, json={"sessionId": "s1"}, headers=ada)
            asked = last("functionCall", await send(ada, text="Please refund my $500"))
            yes = {"id": asked["id"], "name": asked["name"], "response": {"confirmed": True}}
            assert (await send(ada, functionResponse=yes)).status_code == 403
            result = last("functionResponse", await send(manager, functionResponse=yes))
            assert result["response"] == {"refunded": 500, "approved_by": "manager"}

            job = last("functionCall", await send(ada, text="Please export my orders"))
            done = {"user_id": "ada", "session_id": "s1", "call_id": job["id"], "url": "/a.csv"}
            assert (await http.post("/hooks/export", json=done, headers=ada)).status_code == 403
            run = (await http.post("/hooks/export", json=done, headers=jobs)).json()
            stream = await http.get(f"{SESSIONS}/s1/runs/{run['id']}/events", headers=ada)
            assert "/a.csv" in stream.text
