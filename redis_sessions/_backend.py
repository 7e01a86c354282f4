"""What every service on one store shares."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ._codec.envelope import Envelope
from ._common.errors import StoreUnavailableError
from ._common.limits import check_name
from ._common.options import ARCHIVE_VARIABLE, Options, check_archive, read_options
from ._redis import borrowing, endpoint
from ._redis.client import Client
from ._redis.pubsub import PubSub
from ._store.cross_slot import CrossSlot
from ._store.executor import Executor
from ._store.keys import KeySpace, Owner

if TYPE_CHECKING:
    from ._store.archive_table import ArchiveTable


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
        self.cross_slot = CrossSlot(self.executor, self.keys)
        self._archive_table = _archive_table(options)
        # So that a session's ids are checked once, not on each call.
        self._recent_session = functools.lru_cache(maxsize=2048)(
            functools.partial(_session, self.keys)
        )

    def use_archive(self, url: str) -> None:
        options = self.options.model_copy(
            update={"archive": read_options((), {"archive": url}).archive}
        )
        check_archive(options)
        self._archive_table, self.options = _archive_table(options), options

    def archive_table(self, why_needed: str) -> "ArchiveTable":
        if self._archive_table is None:
            raise StoreUnavailableError(
                f"{why_needed}, and this replica has no archive. Give it the option archive, "
                f"the flag --archive or the variable {ARCHIVE_VARIABLE}"
            )
        return self._archive_table

    async def close(self) -> None:
        await self.client.close()
        if self._archive_table:
            await self._archive_table.close()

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


def _archive_table(options: Options) -> "ArchiveTable | None":
    if options.archive is None:
        return None
    try:
        from ._store.archive_table import ArchiveTable
    except ImportError:
        raise ImportError(
            "The option archive needs: pip install 'redis-sessions[archive]'"
        ) from None
    return ArchiveTable(options.archive.get_secret_value(), options.prefix, options.call_timeout)


def _session(keys: KeySpace, app_name: str, user_id: str, session_id: str) -> Owner:
    return keys.owner(
        check_name("app_name", app_name),
        check_name("user_id", user_id),
        check_name("session_id", session_id).strip(),
    )
