"""The SQL table that holds archived events. It needs the `archive` extra."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from .._common.errors import StoreUnavailableError
from .._common.locks import new_mutex
from .._common.postgres import for_asyncpg

TABLE = sql.Table(
    "redis_sessions_archive",
    sql.MetaData(),
    sql.Column("copy_id", sql.Text, primary_key=True),
    sql.Column("part", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("prefix", sql.Text, nullable=False),
    sql.Column("app", sql.Text, nullable=False),
    sql.Column("store", sql.Text, nullable=False),
    sql.Column("session", sql.Text, nullable=False),
    sql.Column("data", sql.LargeBinary, nullable=False),
    sql.Column("unneeded_since", sql.BigInteger),
    sql.Index("redis_sessions_archive_by_store", "prefix", "app", "store"),
)
_BY_OWNER = "redis_sessions_archive_by_owner"
_COPIES_PER_READ = 100


class StoredCopy(NamedTuple):
    """The rows of one attempt to archive a session."""

    id: str
    member: str
    unneeded_since: int | None


class ArchiveTable:
    """Rows of opaque bytes. It connects, and creates the table, on first use."""

    def __init__(self, url: str, prefix: str, timeout: float) -> None:
        self._url = _async_url(url)
        self._byte_order = "BINARY" if self._url.get_backend_name() == "sqlite" else "C"
        self._prefix = prefix
        self._timeout = timeout
        self._mutex = new_mutex()
        self._engines: dict[tuple[int, asyncio.AbstractEventLoop], AsyncEngine] = {}
        self._has_table = False

    def __str__(self) -> str:
        return self._url.set(query={}).render_as_string(hide_password=True)

    async def insert(
        self, copy: str, part: int, data: bytes, *, app: str, store: str, session: str
    ) -> None:
        row = {"copy_id": copy, "part": part, "prefix": self._prefix, "data": data}
        async with self._connection() as connection:
            await connection.execute(
                TABLE.insert(), row | {"app": app, "store": store, "session": session}
            )

    async def read(self, copy: str, part: int) -> object:
        """None if there is no such row. SQLite lets a damaged one have any type."""
        data: sql.ColumnClause[object] = sql.column("data")
        query = sql.select(data).select_from(TABLE)
        async with self._connection() as connection:
            return await connection.scalar(
                query.where(TABLE.c.copy_id == copy, TABLE.c.part == part)
            )

    async def delete(self, copies: Sequence[str]) -> set[str]:
        """Returns those that had rows."""
        statement = TABLE.delete().where(TABLE.c.copy_id.in_(copies)).returning(TABLE.c.copy_id)
        async with self._connection() as connection:
            return set(await connection.scalars(statement))

    async def mark(self, copies: Sequence[str], unneeded_since: int | None) -> None:
        if copies:
            statement = TABLE.update().where(TABLE.c.copy_id.in_(copies))
            async with self._connection() as connection:
                await connection.execute(statement.values(unneeded_since=unneeded_since))

    async def existing(self, copies: Sequence[str]) -> set[str]:
        query = sql.select(TABLE.c.copy_id).where(TABLE.c.copy_id.in_(copies))
        async with self._connection() as connection:
            return set(await connection.scalars(query))

    async def copies_of_app(self, app: str) -> AsyncIterator[list[StoredCopy]]:
        """A few at a time. The table must be upgraded."""
        owners = TABLE.c.copy_id, TABLE.c.session
        query = (
            sql.select(*owners, sql.func.min(TABLE.c.unneeded_since))
            .where(TABLE.c.prefix == self._prefix, TABLE.c.app == app)
            .group_by(*owners)
            .order_by(*owners)
            .limit(_COPIES_PER_READ)
        )
        after = ""
        while True:
            async with self._connection() as connection:
                rows = (await connection.execute(query.where(TABLE.c.copy_id > after))).all()
            if not rows:
                return
            yield [StoredCopy(*row) for row in rows]
            after = rows[-1].copy_id

    async def copies_of_owner(self, app: str, member_prefix: str) -> list[StoredCopy]:
        """A user's or a session's. `member_prefix` ends in the colon that follows each id."""
        member = TABLE.c.session.collate(self._byte_order)
        # ";" is the character after ":". Unlike LIKE, this heeds case in SQLite too.
        is_users = sql.and_(member >= member_prefix, member < member_prefix[:-1] + ";")
        query = sql.select(TABLE.c.copy_id, TABLE.c.session).where(
            TABLE.c.prefix == self._prefix,
            TABLE.c.app == app,
            is_users | (member == member_prefix[:-1]),
        )
        async with self._connection() as connection:
            rows = await connection.execute(query.distinct())
        return [StoredCopy(id, session, None) for id, session in rows]

    async def upgrade(self) -> None:
        """Adds what a table of format 1 lacks. Reading and erasing work without that."""
        async with self._connection(is_timed=False) as connection:  # a large index takes a while
            for step in self._add_column, self._add_index:
                try:
                    await connection.run_sync(step)
                except DBAPIError:  # another archiver did it between our look and our statement
                    await connection.run_sync(step)

    def _add_column(self, connection: sql.Connection) -> None:
        columns = sql.inspect(connection).get_columns(TABLE.name)
        if all(column["name"] != "unneeded_since" for column in columns):
            connection.exec_driver_sql(f"ALTER TABLE {TABLE.name} ADD unneeded_since BIGINT")

    def _add_index(self, connection: sql.Connection) -> None:
        if not sql.inspect(connection).has_index(TABLE.name, _BY_OWNER):
            columns = f'prefix, app, session COLLATE "{self._byte_order}"'
            connection.exec_driver_sql(f"CREATE INDEX {_BY_OWNER} ON {TABLE.name} ({columns})")

    async def stores(self) -> set[tuple[str, str]]:
        """Each app that has rows under our prefix, with the id of the Redis that they came from."""
        query = sql.select(TABLE.c.app, TABLE.c.store).where(TABLE.c.prefix == self._prefix)
        async with self._connection() as connection:
            return {(app, store) for app, store in await connection.execute(query.distinct())}

    async def close(self) -> None:
        with self._mutex:
            engine = self._engines.pop((os.getpid(), asyncio.get_running_loop()), None)
        if engine:
            # asyncpg waits for the server to hang up, which a silent one never does.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await engine.dispose()

    @contextlib.asynccontextmanager
    async def _connection(self, *, is_timed: bool = True) -> AsyncIterator[AsyncConnection]:
        """Each statement on it commits by itself."""
        try:
            async with (
                asyncio.timeout(self._timeout) as limit,
                self._engine().connect() as connection,
            ):
                if not self._has_table:
                    await self._create_table(connection)
                if not is_timed:
                    limit.reschedule(None)
                yield connection
        except Exception as error:  # asyncpg's errors in connecting are not SQLAlchemy's
            self._has_table = False
            raise StoreUnavailableError(
                f"The archive at {self} is unavailable: {self._cause_of(error)}"
            ) from None

    async def _create_table(self, connection: AsyncConnection) -> None:
        try:
            await connection.run_sync(TABLE.metadata.create_all)
        except DBAPIError:  # another replica created it between our look and our statement
            await connection.run_sync(TABLE.metadata.create_all)
        self._has_table = True

    def _engine(self) -> AsyncEngine:
        """One for each event loop and process, as its connections work in no other."""
        place = os.getpid(), asyncio.get_running_loop()
        with self._mutex:
            if place not in self._engines:
                self._engines = {p: e for p, e in self._engines.items() if not p[1].is_closed()}
                # Each SQLite connection has a thread, which would keep the process from ending.
                is_sqlite = self._url.get_backend_name() == "sqlite"
                self._engines[place] = create_async_engine(
                    self._url,
                    isolation_level="AUTOCOMMIT",
                    hide_parameters=True,
                    **({"poolclass": sql.NullPool} if is_sqlite else {"pool_pre_ping": True}),
                )
            return self._engines[place]

    def _cause_of(self, error: Exception) -> str:
        cause = error.orig if isinstance(error, DBAPIError) else error
        text = str(cause).partition("\n")[0] or type(cause).__name__
        for password in (self._url.password, *self._url.normalized_query.get("password", ())):
            text = text.replace(password, "***") if password else text
        return text


def _async_url(text: str) -> sql.URL:
    try:
        url = sql.make_url(for_asyncpg(text))
    except (ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("postgresql", "sqlite"):
        raise ValueError("archive must be a postgresql:// or a sqlite:/// URL")
    if url.get_backend_name() == "sqlite":
        if (
            url.database in (None, "", ":memory:")
            or "memory" in str(url.query)
            or "uri" in url.query
        ):
            raise ValueError("A SQLite archive needs a file, as in sqlite:///archive.db")
        return url.set("sqlite+aiosqlite", database=os.path.abspath(url.database or ""))
    if "@" in f"{url.host}{url.database}":  # the rest of a password, which errors would show
        raise ValueError("In the URL of the archive, write a password's @ as %40")
    return url
