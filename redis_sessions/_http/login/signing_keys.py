"""An issuer's public keys: fetched seldom, off the event loop, and kept while it is away."""

import asyncio
import concurrent.futures
import logging
import math
import threading
import time
from collections import deque
from typing import Any
from urllib.parse import urlsplit

import httpx
import jwt

from ..._common.addresses import is_loopback
from ..._common.locks import new_mutex

logger = logging.getLogger("redis_sessions")

_FRESH_SECONDS = 300.0
_FETCH_SECONDS = 5.0
# Two, so that a key which appears just behind one fetch is found at once.
_MOST_FETCHES, _WITHIN_SECONDS = 2, 10.0


class KeysUnavailableError(Exception):
    """No known key has this id, and the issuer could not be asked."""


def check_url(what: str, url: str) -> str:
    parts = urlsplit(url)
    host = parts.hostname or ""
    if not (host and (parts.scheme == "https" or (parts.scheme == "http" and is_loopback(host)))):
        raise ValueError(f"{what} must be an https:// URL, or an http:// one on loopback: {url!r}")
    return url


class SigningKeys:
    """It serves any number of event loops, so a fetch has a thread and a loop of its own."""

    def __init__(self, issuer: str, jwks_url: str | None) -> None:
        """With no `jwks_url`, OpenID Connect discovery finds it."""
        self._issuer, self._jwks_url = issuer, jwks_url
        self._keys: list[jwt.PyJWK] = []
        self._fresh_until = -math.inf
        self._has_failed = False
        self._mutex = new_mutex()
        self._fetch_times = deque([-math.inf] * _MOST_FETCHES, _MOST_FETCHES)
        self._fetch: concurrent.futures.Future[None] | None = None

    async def find(self, key_id: str | None) -> jwt.PyJWK | None:
        """Only a key that is not known waits for the issuer."""
        if key := self._known(key_id):
            if time.monotonic() > self._fresh_until:  # the issuer may have withdrawn it
                self._begin_fetch()
            return key
        if fetch := self._begin_fetch():
            await asyncio.wait([asyncio.wrap_future(fetch)], timeout=_FETCH_SECONDS)
        key = self._known(key_id)
        if not key and (self._has_failed or (fetch and not fetch.done())):
            raise KeysUnavailableError
        return key

    def _known(self, key_id: str | None) -> jwt.PyJWK | None:
        keys = self._keys
        if key_id is None and len(keys) == 1:
            return keys[0]
        return next((key for key in keys if key.key_id == key_id), None)

    def _begin_fetch(self) -> concurrent.futures.Future[None] | None:
        """Gives the one under way, or None if there have been too many."""
        with self._mutex:
            if not self._fetch and (now := time.monotonic()) > self._next_fetch_at:
                self._fetch_times.append(now)
                self._fetch = concurrent.futures.Future()
                name = "redis-sessions: fetch signing keys"
                threading.Thread(target=self._refresh, name=name, daemon=True).start()
            return self._fetch

    @property
    def _next_fetch_at(self) -> float:
        return self._fetch_times[0] + _WITHIN_SECONDS

    def _refresh(self) -> None:
        try:
            self._keys = asyncio.run(asyncio.wait_for(self._download(), _FETCH_SECONDS))
            self._fresh_until, self._has_failed = time.monotonic() + _FRESH_SECONDS, False
        except Exception as error:
            self._has_failed = True
            logger.error("The signing keys of %s could not be fetched: %r", self._issuer, error)
        with self._mutex:
            fetch, self._fetch = self._fetch, None
        assert fetch
        fetch.set_result(None)

    async def _download(self) -> list[jwt.PyJWK]:
        if not (url := self._jwks_url):
            found = await _get(self._issuer.rstrip("/") + "/.well-known/openid-configuration")
            if found.get("issuer") != self._issuer:
                raise ValueError(f"It calls itself {found.get('issuer')!r}. Use that as the issuer")
            url = check_url("Its jwks_uri", found["jwks_uri"])
        keys = jwt.PyJWKSet.from_dict(await _get(url)).keys
        # Anyone who can read a symmetric key could sign with it.
        return [key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"]


async def _get(url: str) -> Any:
    is_local = urlsplit(url).scheme == "http"  # which needs no proxy
    async with httpx.AsyncClient(trust_env=not is_local, timeout=None) as client:
        return (await client.get(url)).raise_for_status().json()
