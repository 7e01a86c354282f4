"""Copies the tables of any release's `DatabaseSessionService` into a file that today's can read.

ADK's `migrate session` is not used: it passes over an event that it cannot load, or empties its
actions, and reports success. ADK's reader raises instead. Pickles are copied as bytes, and only
that reader opens them, with an unpickler that admits nothing but data.
"""

import json
import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

from .. import _adk

logger = logging.getLogger("redis_sessions")

TABLES = {
    "app_states": "app_name",
    "user_states": "app_name, user_id",
    "sessions": "app_name, user_id, id",
    "events": "app_name, user_id, session_id",
}
"""Each with the columns by which ADK looks its rows up."""

SCHEMA_VERSION = "SELECT value FROM adk_internal_metadata m WHERE m.key = 'schema_version'"

# In SQLite a session's own time is UTC. An event with that very time was written in UTC too, as by
# ADK 2.7 or later, which reads the whole session that way.
_UNLESS_WRITTEN_IN_UTC = """
    WHERE json_array(app_name, user_id, session_id) NOT IN (
        SELECT json_array(s.app_name, s.user_id, s.id) FROM sessions s JOIN events e
        ON (e.app_name, e.user_id, e.session_id) = (s.app_name, s.user_id, s.id)
        WHERE e.timestamp = s.update_time AND in_utc(s.update_time) != s.update_time
    )
"""

# A session is never updated after its last event, and some releases give both the same instant.
_SESSIONS_AT_ODDS = """
    SELECT count(*) FROM (
        SELECT update_time, (
            SELECT max(timestamp) FROM events e
            WHERE (e.app_name, e.user_id, e.session_id) = (s.app_name, s.user_id, s.id)
        ) AS last_event FROM sessions s
    )
    WHERE update_time > datetime(last_event, '+14 minutes')
       OR update_time < datetime(last_event, '-14 minutes')
      AND substr(update_time, 20) = substr(last_event, 20)
"""


def check_schema_version(version: object) -> None:
    if version not in (None, "0", "1"):
        raise ValueError(f"The source has ADK's schema {version!r}, which this release cannot read")


class SqlClone:
    """Fills an empty SQLite database. `zone` is the writer's; None stands for this machine's."""

    def __init__(self, database: sqlite3.Connection, zone: ZoneInfo | None) -> None:
        self._database = database
        self._zone = zone
        self._columns: dict[str, list[str]] = {}

    def create(self, table: str, columns: Iterable[str]) -> None:
        self._columns[table] = list(columns)
        quoted = ('"' + name.replace('"', '""') + '"' for name in self._columns[table])
        self._database.execute(f"CREATE TABLE {table} ({', '.join(quoted)})")
        self._database.execute(f"CREATE INDEX {table}_by_owner ON {table} ({TABLES[table]})")

    def insert(self, table: str, rows: Iterable[Sequence[Any]]) -> None:
        marks = ", ".join("?" * len(self._columns[table]))
        values = ([_for_sqlite(value) for value in row] for row in rows)
        self._database.executemany(f"INSERT INTO {table} VALUES ({marks})", values)

    def finish(self, *, from_sqlite: bool) -> None:
        columns = self._columns["events"]
        if "event_data" not in columns:
            self._add_newer_columns()
            self._move_times_to_utc(from_sqlite)
        elif "actions" in columns and self._value("SELECT 1 FROM events WHERE event_data IS NULL"):
            raise ValueError("The source mixes two of ADK's schemas: some events lack event_data")
        self._database.commit()

    def _add_newer_columns(self) -> None:
        if "actions" not in self._columns["events"]:
            raise ValueError("The source is not a session database of ADK's")
        for column in _adk.v0_event_columns():
            if column not in self._columns["events"]:
                self._database.execute(f"ALTER TABLE events ADD COLUMN {column}")

    def _move_times_to_utc(self, from_sqlite: bool) -> None:
        """ADK wrote local times until 2.7, and reads them as UTC since."""
        zone = self._zone or f"this machine's zone, {os.environ.get('TZ') or time.tzname[0]}"
        advice = "" if self._zone else " If it was written in another, pass --source-timezone."
        logger.warning("The source's times have no zone, and are read in %s.%s", zone, advice)
        self._database.create_function("in_utc", 1, self._in_utc)
        move_events = "UPDATE events SET timestamp = in_utc(timestamp)"
        if not from_sqlite:
            self._database.execute(move_events)
            self._database.execute("UPDATE sessions SET update_time = in_utc(update_time)")
            return
        self._database.execute(move_events + _UNLESS_WRITTEN_IN_UTC)
        if count := self._value(_SESSIONS_AT_ODDS):
            logger.warning(
                "That zone looks wrong: it puts the last event far from the session's own time "
                "(sessions: %d). Run this again with the right --source-timezone.",
                count,
            )

    def _in_utc(self, stored: Any) -> Any:
        try:
            moment = datetime.fromisoformat(stored)
            moment = moment.replace(tzinfo=moment.tzinfo or self._zone).astimezone(UTC)
        except (TypeError, ValueError, OverflowError):
            return stored  # ADK's reader then fails that session alone
        return _for_sqlite(moment.replace(tzinfo=None))

    def _value(self, query: str) -> Any:
        return (self._database.execute(query).fetchone() or [None])[0]


def _for_sqlite(value: Any) -> Any:
    match value:
        case None | str() | bytes() | memoryview() | int() | float():
            return value
        case datetime():
            return value.isoformat(" ", "microseconds")
        case dict() | list():
            return json.dumps(value)
    return str(value)
