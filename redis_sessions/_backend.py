"""What every service on one store shares."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ._codec.envelope import Envelope
from ._common.limits import check_name
from ._common.options import read_options
from ._redis import borrowing, endpoint
from ._redis.client import Client
from ._redis.pubsub import PubSub
from ._store.cross_slot import CrossSlot
from ._store.executor import Executor
from ._store.keys import KeySpace, Owner


class Backend:
    """One store's options, client, keys, encryption and pub/sub. It knows no feature."""

    def __init__(
        self, url: str | None, client: object = None, keywords: Mapping[str, Any] | None = None
    ) -> None:
        if (url is None) == (client is None):
            raise ValueError("Give either a Redis URL or client=")
        where, parameters = (
            (borrowing.from_client(client), []) if url is None else endpoint.from_url(url)
        )
        self.options = options = read_options(parameters, keywords or {})
        self.client = Client(where, options)
        self.keys = KeySpace(options.prefix, options.partitions, where.db)
        self.envelope = Envelope(options.encryption_keys)
        self.pubsub = PubSub(self.client)
        self.executor = Executor(self.client, self.keys, options, self.envelope.key_ids)
        self.cross_slot = CrossSlot(self.executor)
        self._closers: list[Callable[[], Awaitable[None]]] = [self.client.close]
        # So that a session's ids are checked once, not on each call.
        self._recent_session = functools.lru_cache(maxsize=2048)(
            functools.partial(_session, self.keys)
        )

    def close_with(self, close: Callable[[], Awaitable[None]]) -> None:
        """Has each `close` of the backend close a feature's own connections too."""
        self._closers.append(close)

    async def close(self) -> None:
        for close in self._closers:
            await close()

    def owner(
        self, app_name: str, user_id: str | None = None, session_id: str | None = None
    ) -> Owner:
        """An app, a user or a session, by the ids that a caller gave."""
        if session_id is not None:
            if user_id is None:
                raise ValueError("A session_id needs its user_id")
            return self.session(app_name, user_id, session_id)
        if user_id is not None:
            return self.user(app_name, user_id)
        return self.keys.owner(check_name("app_name", app_name))

    def user(self, app_name: str, user_id: str) -> Owner:
        return self.keys.owner(check_name("app_name", app_name), check_name("user_id", user_id))

    def session(self, app_name: str, user_id: str, session_id: str) -> Owner:
        # Anything else may be unhashable, and must get check_name's error rather than the cache's.
        if type(app_name) is type(user_id) is type(session_id) is str:
            return self._recent_session(app_name, user_id, session_id)
        return _session(self.keys, app_name, user_id, session_id)


def _session(keys: KeySpace, app_name: str, user_id: str, session_id: str) -> Owner:
    return keys.owner(
        check_name("app_name", app_name),
        check_name("user_id", user_id),
        check_name("session_id", session_id).strip(),
    )
