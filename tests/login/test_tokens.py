"""`JwtAuth` against an issuer on loopback."""

import asyncio
import base64
import hmac
import json
import logging
import time

import pytest
from cryptography.hazmat.primitives import serialization
from fastapi import HTTPException
from opentelemetry import trace
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.requests import HTTPConnection
from support.cli import cli
from support.helpers import eventually
from support.issuer import AUDIENCE, private_key, public_jwk
from support.login import SESSION, bank, bearer, jwt_auth, live, request, say

from redis_sessions._http.login import signing_keys
from redis_sessions.server import JwtAuth


async def log_in(auth, token, header="authorization", scheme="Bearer "):
    headers = [(header.encode(), f"{scheme}{token}".encode())]
    return await auth(HTTPConnection({"type": "http", "headers": headers}))


async def refusal_of(auth, token):
    with pytest.raises(HTTPException) as raised:
        await log_in(auth, token)
    assert token not in raised.value.detail
    return f"{raised.value.status_code} {raised.value.detail}"


def hand_made(issuer, algorithm, secret=None, kid="first"):
    """PyJWT refuses to make these."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    header = encoded(json.dumps({"alg": algorithm, "kid": kid}).encode())
    signed = f"{header}.{issuer.token('ada').split('.')[1]}"
    return f"{signed}.{encoded(hmac.digest(secret, signed.encode(), 'sha256')) if secret else ''}"


async def test_a_good_token_gives_its_caller(issuer):
    token = issuer.token("auth0|ada", aud=["other", AUDIENCE], email="ada@example.com")
    caller = await log_in(jwt_auth(issuer), token, scheme="bearer  ")
    assert (caller.user_id, caller.is_operator, caller.token) == ("auth0|ada", False, token)
    assert caller.claims["email"] == "ada@example.com"
    assert await log_in(jwt_auth(issuer), token, scheme="Basic ") is None


async def test_a_bad_token_is_refused_with_the_reason(issuer):
    issuer.keys.append({"kty": "oct", "kid": "shared", "k": "c2VjcmV0"})
    public = private_key("first").public_key()
    pem = public.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    auth, now, unsigned = jwt_auth(issuer), time.time(), "not signed with a key"
    for token, reason in [
        (issuer.token("ada", iss=issuer.url + "/other"), "another issuer than --auth-issuer"),
        (issuer.token("ada", iss=issuer.url[:-1]), "another issuer"),
        (issuer.token("ada", aud="other"), "another audience than --auth-audience"),
        (issuer.token("ada", "second", kid="first"), unsigned),
        (issuer.token("ada", "second"), unsigned),
        (issuer.token("ada").rpartition(".")[0] + ".", unsigned),
        (hand_made(issuer, "none"), unsigned),
        (hand_made(issuer, "HS256", pem), unsigned),
        (hand_made(issuer, "HS256", b"secret", kid="shared"), unsigned),
        (issuer.token("ada", seconds=-60), "expired"),
        (issuer.token("ada", nbf=now + 60), "not valid yet"),
        *((issuer.token("ada", **{name: None}), f"no {name}") for name in ("exp", "aud", "iss")),
        (issuer.token(None), "no sub"),
        (issuer.token(""), "no user"),
        (issuer.token("a" * 2000), "no user"),
        (hand_made(issuer, "RS256", kid=[1]), "malformed"),
        ("not.a.token", "malformed"),
    ]:
        refusal = await refusal_of(auth, token)
        assert refusal.startswith("401") and reason in refusal, refusal


async def test_clocks_may_differ_a_little(issuer):
    auth, soon = jwt_auth(issuer), time.time() + 20
    assert await log_in(auth, issuer.token("ada", iat=soon, nbf=soon))
    assert await log_in(auth, issuer.token("ada", seconds=-5))


async def test_tokens_shaped_like_those_of_iap(issuer):
    issuer.keys = [public_jwk("ec")]
    iap, header = "https://cloud.google.com/iap", "x-goog-iap-jwt-assertion"
    auth = jwt_auth(issuer, issuer=iap, jwks_url=f"{issuer.url}/keys", header=header.title())
    token = issuer.token("accounts.google.com:1", "ec", iss=iap)
    assert (await log_in(auth, token, header, scheme="")).user_id == "accounts.google.com:1"
    assert await log_in(auth, token) is None
    assert issuer.requests == ["/keys"]


@pytest.mark.parametrize(
    ("operators", "claims", "is_operator"),
    [
        (None, {"scope": "operate"}, False),
        ({"scope": "operate"}, {"scope": "read operate"}, True),
        ({"scope": "operate"}, {"scope": "cooperate"}, False),
        ({"groups": ["a", "on call"]}, {"groups": ["b", "on call"]}, True),
        ({"groups": "call"}, {"groups": ["on call"]}, False),
        ({"admin": "true"}, {"admin": True}, True),
        ({"admin": True}, {"admin": False}, False),
        ({"admin": "null"}, {}, False),
        ({"realm_access.roles": "ops"}, {"realm_access": {"roles": ["ops"]}}, True),
        ({"https://example.com/roles": "ops"}, {"https://example.com/roles": ["ops"]}, True),
    ],
)
async def test_who_is_an_operator(issuer, operators, claims, is_operator):
    caller = await log_in(jwt_auth(issuer, operators=operators), issuer.token("ada", **claims))
    assert caller.is_operator is is_operator


@pytest.mark.parametrize(
    "wrong",
    [
        {"audience": ""},
        {"audience": None},
        {"issuer": "http://example.com"},
        {"issuer": "example.com"},
        {"jwks_url": "http://example.com/keys"},
        {"jwks_url": ""},
        {"operators": {"scope": ""}},
    ],
)
def test_an_unsafe_setting_is_refused(wrong):
    with pytest.raises(ValueError, match="must be"):
        JwtAuth(**{"issuer": "https://example.com", "audience": AUDIENCE} | wrong)


@pytest.mark.parametrize("wrong", [{"issuer": "https://example.com"}, {"jwks_uri": "file:///keys"}])
async def test_a_wrong_discovery_document_is_not_followed(issuer, caplog, wrong):
    issuer.discovery |= wrong
    assert (await refusal_of(jwt_auth(issuer), issuer.token("ada"))).startswith("503")
    assert [*wrong.values()][-1] in caplog.text and "/keys" not in issuer.requests


async def test_a_new_key_works_at_once_and_a_withdrawn_one_soon_stops(issuer, monkeypatch):
    auth = jwt_auth(issuer)
    monkeypatch.setattr(signing_keys, "_FRESH_SECONDS", 60)
    await log_in(auth, issuer.token("ada"))
    monkeypatch.setattr(signing_keys, "_FRESH_SECONDS", 0)
    issuer.keys.append(public_jwk("second"))
    assert await log_in(auth, issuer.token("ada", "second"))

    monkeypatch.setattr(signing_keys, "_WITHIN_SECONDS", 0)
    del issuer.keys[0]

    async def is_refused():
        (outcome,) = await asyncio.gather(log_in(auth, issuer.token("ada")), return_exceptions=True)
        return isinstance(outcome, HTTPException)

    await eventually(is_refused)


@pytest.mark.parametrize("is_down", [False, True], ids=["up", "down"])
async def test_unknown_key_ids_do_not_flood_the_issuer(issuer, monkeypatch, is_down):
    monkeypatch.setattr(signing_keys, "_WITHIN_SECONDS", 600)
    auth, issuer.is_down = jwt_auth(issuer, jwks_url=f"{issuer.url}/keys"), is_down
    tokens = [hand_made(issuer, "RS256", kid=str(number)) for number in range(100)]
    await asyncio.gather(*(refusal_of(auth, each) for each in tokens))
    assert len(issuer.requests) == 1
    for token in tokens:
        await refusal_of(auth, token)
    assert len(issuer.requests) == 2


async def test_known_keys_go_on_while_the_issuer_is_down(issuer, monkeypatch):
    monkeypatch.setattr(signing_keys, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(signing_keys, "_WITHIN_SECONDS", 0)
    auth = jwt_auth(issuer)
    await log_in(auth, issuer.token("ada"))
    issuer.is_down = True
    issuer.keys.append(public_jwk("second"))
    assert (await refusal_of(auth, issuer.token("ada", "second"))).startswith("503")
    assert await log_in(auth, issuer.token("ada"))
    issuer.is_down = False
    await asyncio.gather(log_in(auth, issuer.token("ada", "second")), return_exceptions=True)
    assert await log_in(auth, issuer.token("ada", "second"))


async def test_an_issuer_that_hangs_holds_up_only_unknown_keys(service, issuer, monkeypatch):
    monkeypatch.setattr(signing_keys, "_FRESH_SECONDS", 0)
    async with bank(service, issuer) as nobody:
        await nobody.ada.get(SESSION)
        monkeypatch.setattr(signing_keys, "_FETCH_SECONDS", 600)
        issuer.may_answer.clear()
        unknown = bearer(issuer.token("ada", "second"))
        waiting = asyncio.create_task(nobody.get(SESSION, headers=unknown))
        await eventually(lambda: len(issuer.requests) == 3)
        assert await say(nobody.ada, "hello") and not waiting.done()
        issuer.may_answer.set()
        assert (await waiting).status_code == 401


async def test_a_fetch_that_hangs_is_given_up(issuer, monkeypatch):
    monkeypatch.setattr(signing_keys, "_FETCH_SECONDS", 0.2)
    auth = jwt_auth(issuer)
    issuer.may_answer.clear()

    async def has_asked_again():
        assert (await refusal_of(auth, issuer.token("ada"))).startswith("503")
        return len(issuer.requests) == 2

    await eventually(has_asked_again)


def test_one_login_serves_several_event_loops(issuer):
    auth = jwt_auth(issuer)
    issuer.may_answer.clear()
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(log_in(auth, issuer.token("ada")), 0.05))
    issuer.may_answer.set()
    assert asyncio.run(log_in(auth, issuer.token("ada")))


async def test_a_token_in_the_url_is_no_login(service, issuer):
    async with bank(service, issuer) as nobody:
        query = dict.fromkeys(["token", "access_token"], nobody.ada.token)
        assert (await nobody.get(SESSION, params=query)).status_code == 401


async def test_no_token_is_in_a_log_a_span_an_error_redis_or_an_export(
    backend, issuer, caplog, tmp_path
):
    caplog.set_level(logging.DEBUG)
    caplog.handler.addFilter(lambda record: not record.name.startswith("websockets.client"))
    async with bank(backend.service(), issuer, a2a=True) as nobody:
        trace.get_tracer_provider().add_span_processor(
            SimpleSpanProcessor(spans := InMemorySpanExporter())
        )
        ada, expired = nobody.ada, issuer.token("ada", seconds=-60)
        seen = [(await ada.post("/run", json=request(text))).text for text in ("whoami", "boom")]
        seen.append((await ada.get(SESSION, headers=bearer(expired))).text)
        message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "whoami"}]}
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
        seen.append((await ada.post("/a2a/bank", json=call, headers={"A2A-Version": "1.0"})).text)
        async with live(ada):
            pass
        await ada.post(f"{SESSION}/runs", json=request(f"wait {tmp_path / 'go'}"))
        seen.append(repr(backend.contents()))
        (tmp_path / "go").touch()
        await say(ada, "hello")
    spans.shutdown()
    seen += [caplog.text, (await cli(backend, "export", "--secrets")).stdout]
    seen += [each.to_json() for each in spans.get_finished_spans()]
    assert "sec-websocket-key" in caplog.text.lower() and spans.get_finished_spans()
    for token in ada.token, expired:
        assert [text[:80] for text in seen if token.rpartition(".")[2][:20] in text] == []
