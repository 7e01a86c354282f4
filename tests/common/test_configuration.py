import asyncio
import traceback
from datetime import timedelta

import fakeredis
import pytest
import redis.asyncio
from google.adk.cli.service_registry import get_service_registry
from support.helpers import SESSION, USER
from support.servers import HOST, free_port

from redis_sessions import (
    FormatVersionError,
    RedisSessionsError,
    RedisSessionService,
    StoreUnavailableError,
    register,
)


def options_of(*args, **kwargs):
    return RedisSessionService(*args, **kwargs)._backend.options


def shown(caught):
    """All that a traceback would print of the error and its causes, less our own source."""
    lines = traceback.format_exception(caught.value)
    return "".join(line for line in lines if not line.startswith("  File"))


def test_options_come_from_the_url_and_keywords_win():
    url = "redis://h/0?ttl=60&user_ttl=9&share_events=true&merge=user:a&merge=user:b&add=app:*"
    options = options_of(
        url, ttl=timedelta(hours=1), conflicts={"user:b": "reject"}, agents_dir="."
    )
    assert (options.ttl, options.user_ttl, options.share_events) == (3600, 9, True)
    assert [*options.conflicts.items()] == [
        ("user:b", "reject"),
        ("user:a", "merge"),
        ("app:*", "add"),
    ]


@pytest.mark.parametrize(
    ("url", "kind", "addresses", "settings"),
    [
        ("valkey://h", "single", [("h", 6379)], {}),
        (
            "REDIS://u:p%2F%40@[::1]:7/3",
            "single",
            [("::1", 7)],
            {"username": "u", "password": "p/@", "db": 3},
        ),
        (
            "valkeys://h?ssl_check_hostname=false",
            "single",
            [("h", 6379)],
            {"ssl_check_hostname": False},
        ),
        ("unix:///run/r.sock?db=2", "single", [("/run/r.sock", 0)], {"db": 2}),
        ("rediss+sentinel://a,[::1]:2/main/1", "sentinel", [("a", 26379), ("::1", 2)], {"db": 1}),
        ("redis+cluster://:p@a:1,b:2", "cluster", [("a", 1), ("b", 2)], {"password": "p"}),
    ],
)
def test_urls(url, kind, addresses, settings):
    endpoint = RedisSessionService(uri=url)._backend.client.endpoint
    assert (endpoint.kind, list(endpoint.addresses), endpoint.settings) == (
        kind,
        addresses,
        settings,
    )


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://:hunter2@h", "must start with"),
        (":hunter2@h:6379", "must start with"),
        ("redis://:hunter2@", "needs a host"),
        ("redis://:hunter2@h:port", "port from 1"),
        ("redis://:hunter2/x@h", "Percent-encode"),
        ("redis://u:1/hunter2@h", "Percent-encode"),
        ("redis://u:1?hunter2@h", "Percent-encode"),
        ("redis://:x#hunter2@h", "Percent-encode"),
        ("redis://:hunter2@h/zero", "database number"),
        ("redis://:hunter2@h?tll=5", "'tll'; did you mean 'ttl'"),
        ("redis://:hunter2@h?ttl=soon", "ttl: .*valid number"),
        ("redis://:hunter2@h?ttl=", "ttl"),
        ("redis://:hunter2@h?ttl=0", "ttl: .*greater than 0"),
        ("redis://:hunter2@h?merge=", "needs a state key"),
        ("redis://:hunter2@h?socket_timeout=x", "socket_timeout"),
        ("redis://:hunter2@h?ssl_ca_certs=ca.pem", "needs a TLS scheme"),
        ("redis://h?password=x&hunter2", "Percent-encode"),
        ("redis://h?password:hunter2", "Percent-encode"),
        ("redis://:hunter2@h?socket_timeout=-1", "'socket_timeout' must be above 0"),
        ("rediss://:hunter2@h?ssl_cert_reqs=yes", "'ssl_cert_reqs' must be required"),
        ("rediss://:hunter2@h?ssl_ca_certs=absent.pem", "'ssl_ca_certs' must be a file"),
        ("redis://h?encryption_keys=hunter2", "not the URL"),
        ("redis://:hunter2@a,b", "Several hosts"),
        ("redis+sentinel://:hunter2@a", "names its primary"),
        ("redis+cluster://:hunter2@a/1", "only database 0"),
        ("unix://r.sock", "absolute path"),
        ("embedded://?wait_replicas=1", "real server"),
    ],
)
def test_a_wrong_url_names_the_cause_and_hides_the_password(url, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        RedisSessionService(url)
    assert "hunter2" not in shown(caught)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tll": 5}, "tll: no such option"),
        ({"ttl": True}, "ttl"),
        ({"ttl": float("nan")}, "ttl"),
        ({"prefix": "a{b"}, "prefix"),
        ({"partitions": 0}, "partitions"),
        ({"conflicts": {"k": "mrege"}}, "'k' needs overwrite, merge, add, reject"),
        ({"conflicts": {"k": asyncio.sleep}}, "not an async one"),
        ({"encryption_keys": ["hunter2"]}, "32 bytes in base64"),
        ({"client": redis.asyncio.Redis()}, "either"),
    ],
)
def test_a_wrong_option_names_the_cause(options, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        RedisSessionService("redis://h", **options)
    assert "hunter2" not in shown(caught)


def test_no_store_is_chosen_silently():
    with pytest.raises(ValueError, match="URL"):
        RedisSessionService()
    with pytest.raises(TypeError, match=r"redis\.asyncio\.Redis"):
        RedisSessionService(client=redis.Redis())


async def test_an_unreachable_server_fails_long_before_the_deadline():
    port = free_port()
    service = RedisSessionService(f"redis://:hunter2@{HOST}:{port}", call_timeout=3600)
    with pytest.raises(StoreUnavailableError, match=f"{port} cannot be reached") as caught:
        await service.create_session(**SESSION)
    assert not caught.value.may_have_landed
    assert "hunter2" not in shown(caught) + repr(service)


@pytest.mark.every_backend
async def test_a_refused_handshake_does_not_quote_the_login(start_server):
    server = start_server('rename-command HELLO ""')
    with pytest.raises(StoreUnavailableError, match="unknown command") as caught:
        await RedisSessionService(f"redis://:hunter2@{HOST}:{server.port}?protocol=3").ping()
    assert "hunter2" not in shown(caught)


@pytest.mark.parametrize("login", [":hunter2@", "nobody:hunter2@", ""])
@pytest.mark.every_backend
async def test_a_wrong_password_fails_at_once(start_server, login):
    server = start_server("requirepass right")
    service = RedisSessionService(f"redis://{login}{HOST}:{server.port}", call_timeout=3600)
    with pytest.raises(StoreUnavailableError, match="check the user and password") as caught:
        await service.create_session(**SESSION)
    assert not caught.value.may_have_landed
    assert "hunter2" not in shown(caught)


async def test_a_unix_socket_resp3_and_a_database(start_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("u") / "s"
    server = start_server(f"unixsocket {path}")
    async with RedisSessionService(f"unix://{path}?db=3&protocol=3") as service:
        session = await service.create_session(**SESSION, state={"user:k": 1})
        assert await service.get_session(**SESSION) == session
    assert list(server.admin.info("keyspace")) == ["db3"]


async def test_a_borrowed_client_may_decode_and_is_left_open(start_server):
    server = start_server("requirepass right")
    options = {"host": HOST, "port": server.port, "password": "right", "decode_responses": True}
    async with redis.asyncio.Redis(**options) as client:
        connection_id = await client.client_id()
        async with RedisSessionService(client=client) as service:
            session = await service.create_session(**SESSION, state={"k": 1})
            assert await service.get_session(**SESSION) == session
        assert await client.client_id() == connection_id
        assert await client.keys("*s1:head")


async def test_a_borrowed_cluster_client(partitioned):
    await partitioned.service().create_session(**SESSION)
    client = redis.asyncio.RedisCluster(HOST, partitioned.admins[0].get_connection_kwargs()["port"])
    async with RedisSessionService(
        client=client, prefix=partitioned.prefix, partitions=4
    ) as service:
        assert await service.get_session(**SESSION)


async def test_a_borrowed_fake_client():
    client = fakeredis.FakeAsyncRedis()
    await RedisSessionService(client=client).create_session(**SESSION)
    assert await client.keys("*s1:head")


async def test_a_cluster_needs_a_cluster_url(partitioned):
    port = partitioned.admins[0].get_connection_kwargs()["port"]
    with pytest.raises(RedisSessionsError, match=r"use a redis\+cluster://"):
        await RedisSessionService(f"redis://{HOST}:{port}").ping()


async def test_embedded_stores_are_shared_by_name():
    await RedisSessionService("embedded://one").create_session(**SESSION)
    assert await RedisSessionService("embedded://one").get_session(**SESSION)
    assert not await RedisSessionService("embedded://two").get_session(**SESSION)


def test_register_passes_its_options_on():
    register(ttl=5)
    service = get_service_registry().create_session_service("valkeys://h?add=n", agents_dir=".")
    assert (service._backend.options.ttl, service._backend.options.conflicts) == (5, {"n": "add"})


async def test_a_replica_that_disagrees_on_partitions_is_refused(backend):
    await backend.service().create_session(**SESSION)
    before = backend.data()
    for count in {1, 2, 4} - {backend.partitions}:
        other = backend.service(partitions=count)
        for call in (other.get_session, other.create_session, other.delete_session):
            with pytest.raises(FormatVersionError, match=f"partitions={backend.partitions}"):
                await call(**SESSION)
    assert backend.data() == before


async def test_a_newer_format_is_refused(service, backend):
    await service.create_session(**SESSION)
    for key, admin in backend.keys("*layout").items():
        admin.hset(key, "format", 3)
    for call in (service.list_sessions, service.create_session, service.get_user_state):
        with pytest.raises(FormatVersionError, match="format 3"):
            await call(**USER)
