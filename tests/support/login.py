"""Our server with a login, on the bank agent, and its callers."""

import contextlib

from websockets.asyncio.client import connect

from redis_sessions.server import JwtAuth
from support.agents import http_client, run_request
from support.issuer import AUDIENCE
from support.serving import served

BANK = {"app_name": "bank", "user_id": "ada", "session_id": "s1"}
USER = "/apps/bank/users/ada"
SESSION = f"{USER}/sessions/s1"


def jwt_auth(issuer, /, **options):
    usual = {"issuer": issuer.url, "audience": AUDIENCE, "operators": {"scope": "operate"}}
    return JwtAuth(**usual | options)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@contextlib.asynccontextmanager
async def bank(service, issuer, **options):
    """Gives nobody's client, with `.ada`, `.bob` and `.operator`. Ada has the session s1."""
    if not await service.get_session(**BANK):
        await service.create_session(**BANK)
    async with contextlib.AsyncExitStack() as stack:
        serving = served(service, **{"auth": jwt_auth(issuer)} | options)
        nobody = await stack.enter_async_context(serving)
        for name, scope in ("ada", "read"), ("bob", "read"), ("operator", "read operate"):
            client = await stack.enter_async_context(http_client(nobody.base_url.port, 30))
            client.token = issuer.token(name, scope=scope)
            client.headers = bearer(client.token)
            setattr(nobody, name, client)
        yield nobody


def request(text="hello", **fields):
    return run_request(text, appName="bank") | fields


def answering(call, response, **fields):
    answer = {"id": call["id"], "name": call["name"], "response": response} | fields
    return request(newMessage={"role": "user", "parts": [{"functionResponse": answer}]})


async def say(client, text, **fields):
    """Gives the events."""
    return (await client.post("/run", json=request(text, **fields))).raise_for_status().json()


def parts_in(events, kind):
    parts = [part for each in events for part in each.get("content", {}).get("parts", ())]
    return [part[kind] for part in parts if kind in part]


async def last_call(client, text, **fields):
    return parts_in(await say(client, text, **fields), "functionCall")[-1]


def result_in(events):
    return parts_in(events, "functionResponse")[-1]["response"]


def live(client, token=None, **query):
    """As a browser connects."""
    url = client.base_url.copy_with(scheme="ws", path="/run_live", params=BANK | query)
    token = token or getattr(client, "token", None)
    return connect(str(url), proxy=None, subprotocols=token and ["bearer", token])
