"""The archive and `migrate` take the same PostgreSQL URLs."""

import pytest

from redis_sessions._common.postgres import for_asyncpg


@pytest.mark.parametrize(
    "scheme",
    ["postgres", "postgresql", "postgres+asyncpg", "postgresql+asyncpg", "postgresql+psycopg2"],
)
def test_any_driver_becomes_asyncpg_and_sslmode_its_ssl(scheme):
    converted = for_asyncpg(f"{scheme}://cafe:p%40ss@db/sessions?timeout=5&sslmode=require")
    assert converted == "postgresql+asyncpg://cafe:p%40ss@db/sessions?timeout=5&ssl=require"


def test_another_database_keeps_its_url():
    url = "mysql+aiomysql://db/sessions?sslmode=require"
    assert for_asyncpg(url) == url
