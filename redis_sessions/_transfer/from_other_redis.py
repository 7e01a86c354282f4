"""The Redis services of ADK and of google-adk-community as sources, read key by key.

Neither escapes ids in its keys, so a session's identity is taken from its JSON.
"""

import json
import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from google.adk.sessions import Session
from redis.crc import key_slot

from .._redis.client import Client
from .._store.scan import scan
from .model import Entity, Unreadable, cause_of, session_entity, shared_entities_in, shared_entity

logger = logging.getLogger("redis_sessions")


class _OtherRedis:
    session_prefix: str
    app_prefix: str
    user_prefix: str
    state_type: str

    def __init__(self, client: Client, app: str | None) -> None:
        self._client = client
        self._app = app
        self._apps: set[str] = set() if app is None else {app}

    async def has_data(self) -> bool:
        async for _, session in self._sessions():
            if isinstance(session, Session):
                return True
        return False

    async def count_sessions(self) -> int:
        count = 0
        async for _, session in self._sessions():
            if isinstance(session, Session):
                self._apps.add(session.app_name)
                count += self._app in (None, session.app_name)
        return count

    async def entities(self) -> AsyncIterator[Entity | Unreadable]:
        # A session may hold stale copies of shared keys, which count only where no other is.
        known: set[tuple[str, str | None, str]] = set()
        for prefix in self.app_prefix, self.user_prefix:
            async for key in scan(self._client, f"{prefix}*", self.state_type):
                for app, user in self._owners(key.decode(errors="replace"), prefix):
                    now = time.time()
                    try:
                        shared = shared_entity(app, user, await self._state(key), now)
                    except ValueError as error:
                        yield _unreadable(key, error)
                    else:
                        known.update((app, user, name) for name in shared.state)
                        yield shared
        async for now, session in self._sessions():
            if isinstance(session, Unreadable):
                yield session
            elif self._app in (None, session.app_name):
                try:
                    for shared in shared_entities_in(session):
                        owner = shared.app, shared.user
                        rest = {k: v for k, v in shared.state.items() if (*owner, k) not in known}
                        if rest:
                            yield shared._replace(state=rest)
                    yield session_entity(session, now)
                except ValueError as error:
                    yield Unreadable(f"session {session.id!r}", cause_of(error))

    async def _sessions(self) -> AsyncIterator[tuple[float, Session | Unreadable]]:
        shared = (self.app_prefix.encode(), self.user_prefix.encode())
        async for key in scan(self._client, f"{self.session_prefix}*", "string"):
            now = time.time()
            if not key.startswith(shared) and (found := await self._read("GET", key)):
                try:
                    yield now, Session.model_validate_json(found)
                except ValueError as error:
                    yield now, _unreadable(key, error)

    def _owners(self, key: str, prefix: str) -> Iterator[tuple[str, str | None]]:
        """With a colon in an id, only the apps that have sessions tell where the key splits."""
        name = key.removeprefix(prefix)
        owners: list[tuple[str, str | None]] = [(name, None)] if name in self._apps else []
        if prefix == self.user_prefix:
            apps = (app for app in self._apps if name.startswith(f"{app}:"))
            owners = [(app, name[len(app) + 1 :]) for app in apps]
        if not owners and self._app is None:
            owners = self._guess_owner(key, name, is_user=prefix == self.user_prefix)
        return (owner for owner in owners if self._app in (None, owner[0]))

    def _guess_owner(self, key: str, name: str, *, is_user: bool) -> list[tuple[str, str | None]]:
        app, _, user = name.partition(":")
        return [(app, user) if is_user else (name, None)]

    async def _read(self, command: str, key: bytes) -> Any:
        return await self._client.read(command, key, slot=key_slot(key))

    async def _state(self, key: bytes) -> dict[str, Any]:
        raise NotImplementedError


class AdkRedis(_OtherRedis):
    state_type = "string"

    def __init__(self, client: Client, app: str | None, prefix: str = "adk:session:") -> None:
        super().__init__(client, app)
        self.session_prefix = prefix
        self.app_prefix, self.user_prefix = f"{prefix}app_state:", f"{prefix}user_state:"

    async def _state(self, key: bytes) -> dict[str, Any]:
        state = json.loads(await self._read("GET", key) or "{}")
        if not isinstance(state, dict):
            raise ValueError("A JSON object is expected")
        return state


class CommunityRedis(_OtherRedis):
    session_prefix, app_prefix, user_prefix, state_type = "session:", "app:", "user:", "hash"
    _has_warned = False

    async def _state(self, key: bytes) -> dict[str, Any]:
        fields = await self._read("HGETALL", key)
        if not isinstance(fields, dict):
            fields = dict(zip(fields[::2], fields[1::2], strict=True))
        return {name.decode(): json.loads(value) for name, value in fields.items()}

    def _guess_owner(self, key: str, name: str, *, is_user: bool) -> list[tuple[str, str | None]]:
        # Its keys have no prefix, so this one may well be another program's.
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Keys such as %r name no app that has sessions, and are left. "
                "If they are an app's state, run again with --app.",
                key,
            )
        return []


def _unreadable(key: bytes, error: Exception) -> Unreadable:
    return Unreadable(f"the key {key.decode(errors='replace')!r}", cause_of(error))
