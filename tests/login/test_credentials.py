"""Tools' own logins: a real OAuth flow against a provider on loopback."""

import asyncio
import contextlib
import copy
import json
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from fastapi.openapi.models import OAuth2
from google.adk.agents import LlmAgent
from google.adk.auth import AuthConfig, AuthCredential, OAuth2Auth
from google.adk.cli.utils.base_agent_loader import BaseAgentLoader
from google.adk.sessions import Session
from google.adk.tools.authenticated_function_tool import AuthenticatedFunctionTool
from support import dumps
from support.cli import cli
from support.helpers import eventually
from support.login import SESSION, USER, answering, bank, last_call, parts_in, result_in, say
from support.served.bank.agent import Model
from support.serving import event_stream, reaches

from redis_sessions import RedisCredentialService, RedisSessionService, _credentials

SECRETS = "access-", "refresh-", "client-secret", "consent-code"
ADA = SimpleNamespace(session=Session(id="s1", app_name="bank", user_id="ada"))


def config_for(url, secret="client-secret", **fields):
    flow = {"authorizationUrl": f"{url}/authorize", "tokenUrl": f"{url}/token", "scopes": {"a": ""}}
    client = OAuth2Auth(client_id="bank", client_secret=secret, redirect_uri=f"{url}/back")
    return AuthConfig(
        auth_scheme=OAuth2(flows={"authorizationCode": flow}),
        raw_auth_credential=AuthCredential(auth_type="oauth2", oauth2=client),
        credential_key="calendar",
        **fields,
    )


class Calendar(BaseAgentLoader):
    """The bank with one tool, which notes each access token that it is given."""

    def __init__(self, issuer):
        self.issuer, self.tokens = issuer, []

    def list_agents(self):
        return ["bank"]

    def load_agent(self, agent_name):
        async def calendar(credential):
            self.tokens.append(credential.oauth2.access_token)
            return {"free": True}

        tool = AuthenticatedFunctionTool(func=calendar, auth_config=config_for(self.issuer.url))
        return LlmAgent(name="bank", model=Model(), tools=[tool])


@pytest.fixture
def calendar(issuer):
    return Calendar(issuer)


@contextlib.asynccontextmanager
async def two_replicas(backend, calendar, **options):
    """Gives Ada's client of each."""
    serving = {"agent_loader": calendar, "auto_create_session": True}
    async with (
        bank(backend.service(**options), calendar.issuer, **serving) as a,
        bank(backend.service(**options), calendar.issuer, **serving) as b,
    ):
        yield a.ada, b.ada


def consenting_to(call):
    """As a page does it."""
    config = copy.deepcopy(call["args"]["authConfig"])
    oauth2 = config["exchangedAuthCredential"]["oauth2"]
    (state,) = parse_qs(urlsplit(oauth2["authUri"]).query)["state"]
    oauth2["authResponseUri"] = f"{oauth2['redirectUri']}?code=consent-code&state={state}"
    return answering(call, config)


async def consent(asked, answered):
    """Gives all that the page was told."""
    events = await say(asked, "calendar")
    reply = await answered.post("/run", json=consenting_to(parts_in(events, "functionCall")[-1]))
    return str(events) + reply.raise_for_status().text


async def test_a_user_consents_once_for_every_replica_until_they_are_erased(backend, calendar):
    async with two_replicas(backend, calendar) as (a, b):
        await consent(a, b)
        await say(a, "calendar", sessionId="s2")
        assert calendar.tokens == ["access-1"] * 2
        a.headers["Authorization"] = f"Bearer {calendar.issuer.token('bob')}"
        assert (await last_call(a, "calendar", userId="bob"))["name"] == "adk_request_credential"

        (await b.delete(USER)).raise_for_status()
        assert not backend.mentions("access-1")
        assert (await last_call(b, "calendar"))["name"] == "adk_request_credential"
    assert len(calendar.tokens) == 2


async def test_a_consent_that_is_sent_again_runs_no_tool_again(backend, calendar):
    async with two_replicas(backend, calendar) as (a, b):
        answer = consenting_to(await last_call(a, "calendar"))
        replies = await asyncio.gather(*(each.post("/run", json=answer) for each in (a, b, a)))
    assert sorted(each.status_code for each in replies) == [200, 403, 403]
    assert calendar.tokens == ["access-1"]


async def test_a_credential_is_in_no_reply_and_no_export(backend, calendar):
    async with two_replicas(backend, calendar) as (a, b):
        async with event_stream(a, f"{USER}/changes") as blocks:
            told = await consent(a, b)
            async for block in blocks:
                told += block["data"]
                if "credential:calendar" in block["data"]:
                    break
        for path in SESSION, f"{SESSION}/events", f"{USER}/sessions":
            told += (await a.get(path)).text
    told += (await cli(backend, "export")).stdout
    assert calendar.tokens and [each for each in SECRETS if each in told] == []


async def test_it_is_encrypted_and_expires_with_its_user(backend, calendar):
    options = {"encryption_keys": [dumps.KEY], "ttl": 500, "user_ttl": 1000}
    async with two_replicas(backend, calendar, **options) as (a, b):
        await consent(a, b)
    assert calendar.tokens and not any(map(backend.mentions, SECRETS))
    holders = [key for key in backend.mentions("credential:calendar") if "feed" not in key]
    assert holders and all(0 < backend.keys()[key].ttl(key) <= 1000 for key in holders)


async def test_two_replicas_at_once_refresh_a_token_once(backend, calendar, issuer):
    async def turn_on_another_replica():
        """It needs a loop of its own, as ADK has a lock for each."""
        async with bank(backend.service(), issuer, agent_loader=calendar, auth=False) as other:
            await say(other.ada, "calendar")

    service = backend.service()
    async with two_replicas(backend, calendar) as (a, b):
        await consent(a, b)
        await service.modify_state(
            app_name="bank",
            user_id="ada",
            key="user:secret:credential:calendar",
            change=lambda old: old | {"oauth2": old["oauth2"] | {"expires_at": 1}},
        )
        issuer.may_answer.clear()
        turns = asyncio.gather(
            say(a, "calendar", sessionId="s2"),
            asyncio.to_thread(asyncio.run, turn_on_another_replica()),
        )

        def both_have_come():
            refreshes = issuer.requests.count("/token") - 1
            return refreshes + len(backend.keys("*:turn:*:queue")) == 2

        await eventually(both_have_come)
        issuer.may_answer.set()
        await turns
        await say(a, "calendar")
    assert issuer.grants == ["authorization_code", "refresh_token"]
    assert calendar.tokens == ["access-1", *["access-2"] * 3]
    assert not backend.keys("*:turn:*:queue")


def holding(**oauth2):
    credential = AuthCredential(auth_type="oauth2", oauth2=OAuth2Auth(**oauth2))
    return config_for("https://example.com", exchanged_auth_credential=credential)


async def test_the_apps_own_secret_is_not_stored_with_a_user(backend):
    async with RedisCredentialService(backend.url) as credentials:
        await credentials.save_credential(holding(client_secret="client-secret"), ADA)
        assert not backend.mentions("client-secret")
        rotated = config_for("https://example.com", "new")
        assert (await credentials.load_credential(rotated, ADA)).oauth2.client_secret == "new"
        await credentials.save_credential(rotated, ADA)
        assert await credentials.load_credential(rotated, ADA) is None


async def test_a_task_that_loads_an_expired_token_and_saves_none_holds_nobody_up(
    service, monkeypatch
):
    monkeypatch.setattr(_credentials, "_REFRESH_SECONDS", 600)
    credentials, config = RedisCredentialService(service), holding(refresh_token="r", expires_at=1)
    await credentials.save_credential(config, ADA)

    async def load_twice():
        return [await credentials.load_credential(config, ADA) for _ in range(2)]

    found = await asyncio.wait_for(asyncio.gather(load_twice(), load_twice()), 20)
    assert {each.oauth2.refresh_token for pair in found for each in pair} == {"r"}
    await eventually(lambda: not credentials._refreshes)


@pytest.mark.parametrize("store", dumps.STORES)
async def test_a_stored_credential_and_a_runs_stored_caller_open(server, issuer, store):
    """Never regenerate the dump. Its replica was stopped with Ada's run still in the queue."""
    url, keys = dumps.load(server, "dumps/logins.jsonl", store)
    service = RedisSessionService(url, encryption_keys=keys)
    found = await RedisCredentialService(service).load_credential(holding(), ADA)
    assert (found.oauth2.access_token, found.oauth2.refresh_token) == ("access-1", "refresh-1")
    (key,) = server.admin.keys(f"{store}:*:s1:runs")
    record = json.loads(server.admin.hget(key, "1:record"))
    record["replication_id"] = str(server.admin.info("replication")["master_replid"])
    server.admin.hset(key, "1:record", json.dumps(record))
    async with bank(service, issuer) as nobody:
        await reaches(nobody.ada, "succeeded", session=SESSION)
        result = result_in((await nobody.ada.get(SESSION)).json()["events"])
    assert result["caller"] == {"user_id": "ada", "is_operator": False, "claims": {"plan": "gold"}}
    assert result["token_length"] == 7 if keys else "encryption_keys" in result["token_length"]
