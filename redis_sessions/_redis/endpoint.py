"""Where Redis is and how to connect to it, and how a URL says so."""

import difflib
import os
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from redis.asyncio.connection import (
    AbstractConnection,
    Connection,
    SSLConnection,
    UnixDomainSocketConnection,
    to_bool,
)

from .._common.options import URL_OPTIONS
from . import compat
from .credentials import GuardedProvider

Address = tuple[str, int]
Kind = Literal["single", "sentinel", "cluster", "embedded"]

SCHEMES: Mapping[str, tuple[Kind, type[AbstractConnection]]] = {
    "redis": ("single", Connection),
    "rediss": ("single", SSLConnection),
    "valkey": ("single", Connection),
    "valkeys": ("single", SSLConnection),
    "unix": ("single", UnixDomainSocketConnection),
    "redis+sentinel": ("sentinel", Connection),
    "rediss+sentinel": ("sentinel", SSLConnection),
    "redis+cluster": ("cluster", Connection),
    "rediss+cluster": ("cluster", SSLConnection),
    "embedded": ("embedded", Connection),
}

_LOGIN = {"username", "password", "db", "credential_provider"}
_GENERAL = {
    *("username", "password", "auth", "db", "protocol", "client_name"),
    *("socket_timeout", "socket_connect_timeout", "socket_read_size"),
}
_TCP = {"socket_keepalive"}
_TLS = {
    *("ssl_ca_certs", "ssl_ca_data", "ssl_ca_path", "ssl_certfile", "ssl_keyfile", "ssl_password"),
    *("ssl_cert_reqs", "ssl_check_hostname", "ssl_ciphers", "ssl_min_version"),
    *("ssl_include_verify_flags", "ssl_exclude_verify_flags"),
}
_SENTINEL = {"sentinel_username", "sentinel_password"}
# Valid for redis-py, but we decode and retry for ourselves.
IGNORED = {
    *("decode_responses", "encoding", "encoding_errors", "legacy_responses"),
    *("retry_on_timeout", "retry_on_error", "health_check_interval"),
}
# Each version of redis-py converts another few of these, and leaves the rest as text.
_PARSERS: Mapping[str, Callable[[str], Any]] = {
    **dict.fromkeys(("db", "protocol", "socket_read_size", "ssl_min_version"), int),
    **dict.fromkeys(("socket_timeout", "socket_connect_timeout"), float),
    **dict.fromkeys(("socket_keepalive", "ssl_check_hostname"), to_bool),
    **dict.fromkeys(
        ("ssl_include_verify_flags", "ssl_exclude_verify_flags"),
        lambda names: [ssl.VerifyFlags[name.strip("[] ")] for name in names.split(",")],
    ),
}
# Left to redis-py, these mistakes would look like a server that does not answer.
_CHECKS: Mapping[str, tuple[str, Callable[[Any], bool]]] = {
    "auth": ("gcp-iam", lambda given: given == "gcp-iam"),
    "protocol": ("2 or 3", lambda given: given in (2, 3)),
    "ssl_cert_reqs": ("required, optional or none", {"required", "optional", "none"}.__contains__),
    **dict.fromkeys(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"), ("a file", os.path.isfile)),
    **dict.fromkeys(
        ("socket_timeout", "socket_connect_timeout", "socket_read_size"),
        ("above 0", lambda given: given > 0),
    ),
}
_ESCAPING = "Percent-encode any / ? # @ & [ ] in a password"

_embedded_servers: dict[str, Any] = {}


@dataclass(frozen=True)
class Endpoint:
    kind: Kind
    addresses: tuple[Address, ...]
    connection_class: type[AbstractConnection]
    settings: Mapping[str, Any] = field(repr=False)
    primary_name: str = ""
    sentinel_login: Mapping[str, Any] = field(default_factory=dict, repr=False)
    sentinels: "Endpoint | None" = None
    """How to reach the Sentinels, if more than their login differs."""
    remap: Callable[[Address], Address] | None = None
    """Turns an address that Sentinel or the cluster announces into one that we can reach."""

    def __str__(self) -> str:
        if self.kind == "embedded":
            return "the embedded store"
        return ",".join(f"{host}:{port}" if port else host for host, port in self.addresses)

    @property
    def db(self) -> int:
        return int(self.settings.get("db") or 0)

    def span_attributes(self) -> dict[str, str | int]:
        """By OpenTelemetry's conventions for databases. Of several addresses, the first."""
        attributes: dict[str, str | int] = {"db.namespace": str(self.db)}
        if self.kind != "embedded":
            host, port = self.addresses[0]
            attributes["server.address"] = host
            attributes |= {"server.port": port} if port else {}
        return attributes

    def of_sentinels(self) -> "Endpoint":
        """The Sentinels themselves, which have a login of their own."""
        shared = {name: value for name, value in self.settings.items() if name not in _LOGIN}
        return self.sentinels or replace(self, settings={**shared, **self.sentinel_login})

    def connection(self, address: Address) -> AbstractConnection:
        host, port = (
            self.remap(address) if self.remap and address not in self.addresses else address
        )
        where: dict[str, Any] = {"host": host, "port": port} if port else {"path": host}
        # The client times each attempt itself.
        defaults = {"protocol": 2, "socket_connect_timeout": None}
        settings = {**defaults, **self.settings, **where, "socket_timeout": None}
        if provider := settings.get("credential_provider"):
            settings["credential_provider"] = GuardedProvider(provider)
        return compat.new_connection(self.connection_class, settings)


def from_url(url: str) -> tuple[Endpoint, list[tuple[str, str]]]:
    """Returns the endpoint, and the URL's parameters that are options of ours.

    No error quotes the URL: a badly escaped password can end up in any part of it.
    """
    if not isinstance(url, str):
        raise TypeError(f"The Redis URL must be a str, not {type(url).__name__}")
    scheme, separator, rest = url.strip().partition("://")
    if not separator or scheme.lower() not in SCHEMES:
        raise ValueError(f"The Redis URL must start with one of: {'://, '.join(SCHEMES)}://")
    kind, connection_class = SCHEMES[scheme.lower()]
    if "#" in rest:
        raise ValueError(f"The Redis URL has a '#'. {_ESCAPING}")
    # Split by hand, as urlsplit refuses a list of hosts with an IPv6 address among them.
    location, _, query = rest.partition("?")
    authority, _, path = location.partition("/")
    login, _, hosts = authority.rpartition("@")

    addresses: tuple[Address, ...]
    if kind == "embedded":
        addresses = (("embedded", 6379),)
    elif connection_class is UnixDomainSocketConnection:
        if hosts or not path:
            raise ValueError("A unix:// URL needs an absolute path, as in unix:///run/redis.sock")
        addresses, path = ((unquote(f"/{path}"), 0),), ""
    else:
        addresses = tuple(_address(host, kind) for host in hosts.split(","))
        if kind == "single" and len(addresses) > 1:
            raise ValueError("Several hosts need a redis+sentinel:// or redis+cluster:// URL")

    parameters = parse_qsl(query, keep_blank_values=True)
    theirs = {name: value for name, value in parameters if name not in URL_OPTIONS}
    settings = _connection_settings(theirs, kind, connection_class)
    username, _, password = login.partition(":")
    settings |= {"username": unquote(username)} if username else {}
    settings |= {"password": unquote(password)} if password else {}
    if settings.pop("auth", None):
        if "username" in settings or "password" in settings:
            raise ValueError("Give a login in the URL or auth=gcp-iam, not both")
        from .memorystore import MemorystoreCredentials  # it brings in `requests`

        settings["credential_provider"] = MemorystoreCredentials()

    primary_name = ""
    if kind == "sentinel":
        primary_name, _, path = path.partition("/")
        if not primary_name:
            raise ValueError("A Sentinel URL names its primary: redis+sentinel://host:port/NAME/0")
    if path := path.rstrip("/"):
        if not re.fullmatch(r"[0-9]{1,5}", path):
            raise ValueError(f"The Redis URL's path must be a database number. {_ESCAPING}")
        settings.setdefault("db", int(path))
    if kind == "cluster" and settings.get("db"):
        raise ValueError("Redis Cluster has only database 0")
    if kind == "embedded":
        connection_class, settings["server"] = _embedded(hosts)

    sentinel_login = {
        name.removeprefix("sentinel_"): settings.pop(name) for name in _SENTINEL & settings.keys()
    }
    endpoint = Endpoint(
        kind, addresses, connection_class, settings, unquote(primary_name), sentinel_login
    )
    return endpoint, [(name, value) for name, value in parameters if name in URL_OPTIONS]


def _address(text: str, kind: Kind) -> Address:
    try:
        parts: SplitResult = urlsplit(f"//{text}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or port == 0:
        raise ValueError(f"The Redis URL needs a host, and a port from 1 to 65535. {_ESCAPING}")
    return host, port or (26379 if kind == "sentinel" else 6379)


def _accepted(connection_class: type[AbstractConnection]) -> set[str]:
    tcp = _TCP if issubclass(connection_class, Connection) else set()
    return _GENERAL | tcp | (_TLS if issubclass(connection_class, SSLConnection) else set())


def _connection_settings(
    parameters: dict[str, str], kind: Kind, connection_class: type[AbstractConnection]
) -> dict[str, Any]:
    known = _accepted(connection_class) | IGNORED | (_SENTINEL if kind == "sentinel" else set())
    for name in parameters.keys() - known:
        if name == "encryption_keys":
            raise ValueError("encryption_keys goes in a keyword or the environment, not the URL")
        if name in _TLS:
            raise ValueError(f"The URL parameter {name!r} needs a TLS scheme such as rediss://")
        if any("@" in key + value or "password" in key for key, value in parameters.items()):
            raise ValueError(f"The Redis URL has an unknown parameter. {_ESCAPING}")
        close = difflib.get_close_matches(name, known | URL_OPTIONS, n=1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"Unknown URL parameter {name!r}{hint}")
    settings = {
        name: _parse(name, text)
        for name, text in parameters.items()
        if text and name not in IGNORED
    }
    for name, (wanted, is_valid) in _CHECKS.items():
        if name in settings and not is_valid(settings[name]):
            raise ValueError(f"The URL parameter {name!r} must be {wanted}")
    return settings


def _parse(name: str, text: str) -> Any:
    try:
        return _PARSERS.get(name, str)(text)
    except (ValueError, KeyError):
        raise ValueError(f"Invalid value for the URL parameter {name!r}") from None


def _embedded(name: str) -> tuple[type[AbstractConnection], Any]:
    try:
        from fakeredis import FakeAsyncRedisConnection, FakeServer
    except ImportError:
        raise ImportError("embedded:// needs the 'embedded' extra of redis-sessions") from None
    return FakeAsyncRedisConnection, _embedded_servers.setdefault(name, FakeServer())
