"""`client=` carries each setting over, or refuses it by name."""

import socket

import pytest
from redis.asyncio import Connection, ConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.sentinel import SentinelManagedConnection
from redis.credentials import UsernamePasswordCredentialProvider
from support.helpers import SESSION
from support.managed import Managed
from support.servers import HOST, Server

from redis_sessions import RedisSessionService
from redis_sessions._redis import transport
from redis_sessions._redis.borrowing import from_client


async def use(client, **options):
    async with RedisSessionService(client=client, **options) as service:
        session = await service.create_session(**SESSION)
        assert await service.get_session(**SESSION) == session


async def test_keepalive_options_reach_the_socket(server):
    options = {"socket_keepalive": True, "socket_keepalive_options": {socket.TCP_KEEPCNT: 17}}
    endpoint = from_client(Redis(host=HOST, port=server.port, **options))
    connection = await transport.current().connect(endpoint, endpoint.addresses[0])
    opened = connection.socket.raw
    assert opened.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 17
    await connection.close()


async def test_a_connect_function_logs_in(server):
    async def log_in(connection):
        await connection.on_connect()
        await connection.send_command("AUTH", "pw")
        await connection.read_response()

    server.admin.config_set("requirepass", "pw")
    async with Managed(server) as managed:
        await use(Redis(host=HOST, port=managed.port, redis_connect_func=log_in))
    assert "CLIENT" not in managed.seen


async def test_a_connection_class_gets_its_own_arguments(server):
    class Tunnelled(Connection):
        def __init__(self, *, tunnel_port, port, **settings):
            super().__init__(port=tunnel_port, **settings)

    pool = ConnectionPool(connection_class=Tunnelled, host=HOST, tunnel_port=server.port)
    await use(Redis(connection_pool=pool))


@pytest.mark.filterwarnings("ignore:.*read_from_replicas")
async def test_a_clusters_addresses_are_remapped_and_replicas_are_not_read(partitioned):
    ports = [admin.get_connection_kwargs()["port"] for admin in partitioned.admins]
    seed, *others = (Managed(type("Node", (), {"port": port})) for port in ports)
    async with seed, others[0], others[1]:
        outside = dict(zip(ports, (each.port for each in (seed, *others)), strict=True))
        client = RedisCluster(
            HOST,
            seed.port,
            address_remap=lambda address: (HOST, outside[address[1]]),
            read_from_replicas=True,
            protocol=3,
        )
        async with RedisSessionService(client=client) as service:
            await service.ping()
    for node in seed, *others:
        assert "PING" in node.seen
        assert not {"READONLY", "CLIENT"} & set(node.seen)


async def test_sentinels_keep_their_own_settings(server):
    with Server(
        f"sentinel monitor m {HOST} {server.port} 1", "requirepass s", sentinel=True
    ) as one:
        login = {"credential_provider": UsernamePasswordCredentialProvider("default", "s")}
        await use(Sentinel([(HOST, one.port)], sentinel_kwargs=login).master_for("m", db=2))
    assert list(server.admin.info("keyspace")) == ["db2"]


def test_what_cannot_be_carried_is_refused_by_name():
    class Custom(SentinelManagedConnection):
        pass

    with pytest.raises(ValueError, match="connection_class=Custom"):
        from_client(Sentinel([(HOST, 1)]).master_for("m", connection_class=Custom))
    with pytest.raises(ValueError, match="no_such_setting"):
        from_client(Redis(connection_pool=ConnectionPool(host=HOST, no_such_setting=1)))
