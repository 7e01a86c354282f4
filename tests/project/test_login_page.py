"""The approval and the webhook of docs/login.md, from its own files."""

import asyncio
import re
import subprocess
import sys

import pytest
from support.agents import http_server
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


@pytest.mark.slow
async def test_its_files_print_what_it_shows(server, tmp_path):
    for name, text in re.findall(r'```python title="([\w/]+\.py)"\n(.*?)```', PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + SCRIPTED_MODEL * name.endswith("agent.py"))
    with Issuer() as issuer:
        env = {"ISSUER": issuer.url, "REDIS_URL": server.url, "CUSTOMER_ID": "customer"}
        for name, scope in ("customer", "read"), ("manager", "operate"), ("jobs", "operate"):
            env[f"{name.upper()}_TOKEN"] = issuer.token(name, aud="shop", scope=scope)
        async with http_server(
            "uvicorn", "main:app", "--port={port}", env=env, cwd=tmp_path
        ) as http:
            printed = await asyncio.to_thread(
                subprocess.check_output,
                [sys.executable, tmp_path / "try_it.py"],
                env=env | {"SERVER": str(http.base_url)},
                text=True,
            )
    assert printed == re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
