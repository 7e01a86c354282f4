"""TLS is checked in the same way on every redis-py and every Python."""

import asyncio
import shutil
import ssl
import subprocess

import pytest
import redis.asyncio
from cryptography.hazmat.primitives import serialization
from support import certificates
from support.needs import need
from support.servers import HOST, Server, free_port

from redis_sessions import RedisSessionService, StoreUnavailableError
from redis_sessions._redis import failures

pytestmark = pytest.mark.usefixtures("has_server")

IS_STRICT = ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
AS_IN_PYTHON_313 = "" if IS_STRICT else "&ssl_include_verify_flags=VERIFY_X509_STRICT"
REMEDY = "ssl_exclude_verify_flags=VERIFY_X509_STRICT"


@pytest.fixture(autouse=True)
def _no_grace(monkeypatch):
    monkeypatch.setattr(failures, "_GRACE_SECONDS", 0)


def tls_server(folder, port, *config):
    files = f"tls-cert-file {folder}/server.pem", f"tls-key-file {folder}/server.key"
    return Server(f"tls-port {port}", *files, "tls-auth-clients no", *config)


async def ping(url=None, **options):
    async with RedisSessionService(url, **options) as service:
        await service.ping()


async def test_the_host_name_is_checked_by_default(tmp_path):
    folder, port = certificates.issue(tmp_path / "ca", address="127.0.0.2"), free_port()
    url = f"rediss://{HOST}:{port}?ssl_ca_certs={folder}/ca.pem"
    built = redis.asyncio.Redis(host=HOST, port=port, ssl=True, ssl_ca_certs=f"{folder}/ca.pem")
    with tls_server(folder, port):
        for given in {"url": url}, {"client": built}, {"client": redis.asyncio.from_url(url)}:
            with pytest.raises(StoreUnavailableError, match="IP address mismatch") as raised:
                await ping(**given)
            assert REMEDY not in str(raised.value)
        await ping(f"{url}&ssl_check_hostname=false")
        await ping(f"rediss://{HOST}:{port}?ssl_cert_reqs=none")
        await ping(client=redis.asyncio.Redis(host=HOST, port=port, ssl=True, ssl_cert_reqs=None))


async def test_strict_checks_name_a_remedy_that_still_verifies(tmp_path):
    lax, other = (certificates.issue(tmp_path / name, is_lax=True) for name in ("lax", "other"))
    url = f"rediss://{HOST}:{(port := free_port())}?ssl_ca_certs={{}}/ca.pem{AS_IN_PYTHON_313}"
    with tls_server(lax, port):
        for scheme in "rediss:", "rediss+cluster:":
            with pytest.raises(StoreUnavailableError, match=REMEDY):
                await ping(url.format(lax).replace("rediss:", scheme))
        await ping(f"{url.format(lax)}&{REMEDY}")
        with pytest.raises(StoreUnavailableError, match="certificate verify failed"):
            await ping(f"{url.format(other)}&{REMEDY}")


async def test_a_folder_of_authorities_and_a_client_key_with_a_password(tmp_path):
    folder, port = certificates.issue(tmp_path / "ca"), free_port()
    (trusted := tmp_path / "trusted").mkdir()
    shutil.copy(folder / "ca.pem", trusted)
    subprocess.run([need(shutil.which("openssl"), "no openssl"), "rehash", trusted], check=True)
    key = serialization.load_pem_private_key((folder / "server.key").read_bytes(), None)
    (folder / "locked.key").write_bytes(
        key.private_bytes(
            certificates.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"pw"),
        )
    )
    url = f"rediss://{HOST}:{port}?ssl_ca_path={trusted}&ssl_min_version={ssl.TLSVersion.TLSv1_2:d}"
    ours = f"ssl_certfile={folder}/server.pem&ssl_keyfile={folder}/locked.key&ssl_password=pw"
    with tls_server(folder, port, "tls-auth-clients yes", f"tls-ca-cert-file {folder}/ca.pem"):
        await ping(f"{url}&{ours}")
        with pytest.raises(StoreUnavailableError):
            await ping(url, call_timeout=0.5)


async def test_a_connection_that_the_server_closed_is_replaced(tmp_path):
    folder, port = certificates.issue(tmp_path / "ca"), free_port()
    url = f"rediss://{HOST}:{port}?ssl_ca_certs={folder}/ca.pem"
    with tls_server(folder, port) as server:
        async with RedisSessionService(url) as service:
            for pause in 0, 0.2:  # before and after the event loop has heard of it
                await service.ping()
                assert server.admin.client_kill_filter(_type="normal", skipme=True) == 1
                await asyncio.sleep(pause)
                assert await service.ping()
