"""Lets a user give the PostgreSQL URL that they already have, whichever driver it is for."""

import re

_SCHEME = re.compile(r"^postgres(ql)?(\+\w+)?://")
_LIBPQ_SSL_MODE = re.compile(r"(?<=[?&])sslmode=")


def for_asyncpg(url: str) -> str:
    """The URL as SQLAlchemy takes it for asyncpg. Another database's is returned as it is."""
    if not _SCHEME.match(url):
        return url
    return _LIBPQ_SSL_MODE.sub("ssl=", _SCHEME.sub("postgresql+asyncpg://", url))
