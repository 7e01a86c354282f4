"""Makes redis-py's connections behave alike, from version 5.3 to the newest."""

import inspect
import ssl
from collections.abc import Mapping
from typing import Any

from redis.asyncio.connection import AbstractConnection, SSLConnection

_TLS_PARAMETERS = inspect.signature(SSLConnection.__init__).parameters
CHECKS_HOST_NAME_BY_DEFAULT: bool = _TLS_PARAMETERS["ssl_check_hostname"].default

# What this redis-py cannot take, and we apply to its TLS context.
_TLS_LEFT_TO_US = {
    *("ssl_ca_path", "ssl_password", "ssl_include_verify_flags", "ssl_exclude_verify_flags")
} - _TLS_PARAMETERS.keys()
if "ssl_password" in _TLS_LEFT_TO_US:  # it would ask for the key's password on the terminal
    _TLS_LEFT_TO_US |= {"ssl_certfile", "ssl_keyfile"}


def new_connection(
    connection_class: type[AbstractConnection], settings: Mapping[str, Any]
) -> AbstractConnection:
    """One that checks the host name unless told not to, and does not introduce itself."""
    theirs, ours = dict(settings), {}
    if issubclass(connection_class, SSLConnection):
        verifies = theirs.get("ssl_cert_reqs") not in ("none", ssl.CERT_NONE)
        theirs["ssl_check_hostname"] = verifies and theirs.get("ssl_check_hostname", True)
        ours = {name: theirs.pop(name) for name in _TLS_LEFT_TO_US & theirs.keys()}
    connection = connection_class(**theirs)
    if ours and isinstance(connection, SSLConnection):
        _complete(connection.ssl_context.get(), ours)
    # Each would send CLIENT SETINFO, which Memorystore blocks. As arguments, None means "no" in
    # some versions and "the default" in others.
    for name in ("lib_name", "lib_version", "driver_info"):
        setattr(connection, name, None)
    return connection


def _complete(context: ssl.SSLContext, settings: Mapping[str, Any]) -> None:
    for flag in settings.get("ssl_include_verify_flags", ()):
        context.verify_flags |= flag
    for flag in settings.get("ssl_exclude_verify_flags", ()):
        context.verify_flags &= ~flag
    if folder := settings.get("ssl_ca_path"):
        context.load_verify_locations(capath=folder)
    if certificate := settings.get("ssl_certfile"):
        context.load_cert_chain(
            certificate, settings.get("ssl_keyfile"), settings.get("ssl_password")
        )


async def can_read(connection: AbstractConnection) -> bool:
    """Whether bytes wait to be read, which may be lost. Raises if the server has hung up."""
    ask = getattr(connection, "can_read", None) or connection.can_read_destructive  # before 8
    return bool(await ask())
