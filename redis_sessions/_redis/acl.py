"""The commands that a Redis user needs. docs/production.md gives the same list as an ACL rule."""

import itertools

from redis.crc import key_slot

from .._common.errors import StoreUnavailableError
from .._common.options import Options
from . import scripts
from .client import Client
from .endpoint import Endpoint

COMMANDS = (
    *("eval", "evalsha", "ping", "info", "select", "time", "wait", "cluster|slots"),
    *("publish", "subscribe", "unsubscribe"),
    *("exists", "persist", "pexpireat", "pttl", "rename", "scan", "type", "unlink"),
    *("hdel", "hexists", "hget", "hgetall", "hkeys", "hlen", "hmget", "hscan", "hset"),
    *("lrange", "rpush"),
    *("xadd", "xlen", "xrange", "xrevrange", "xtrim"),
    *("zadd", "zcard", "zcount", "zrange", "zrank", "zrem", "zscan"),
)


def unused(endpoint: Endpoint, options: Options) -> set[str]:
    """Those that these settings never send. A managed service may well lack them."""
    is_sent = {
        "wait": options.wait_replicas not in (0, "auto"),  # auto does without
        "select": endpoint.db != 0,
        "cluster|slots": endpoint.kind == "cluster",
    }
    return {command for command in is_sent if not is_sent[command]}


def acl_rule(prefix: str) -> str:
    return " ".join([f"~{prefix}:*", f"&{prefix}:*", *(f"+{command}" for command in COMMANDS)])


async def denied(client: Client, prefix: str, slot: int) -> list[str]:
    """The commands that the primary of `slot` would refuse on our keys and channels."""
    script = scripts.load("redis/check_rights.lua", with_shebang=client.endpoint.kind != "embedded")
    args = (f"{prefix}:x", *COMMANDS)
    try:
        # With a key, a user who has no right to it would learn nothing more.
        reply = await client.run(script, slot, (), args, client.deadline())
    except StoreUnavailableError as error:
        if "without any input keys" not in str(error):  # as ElastiCache Serverless says
            raise
        keys = (f"{prefix}:{{{tag}}}".encode() for tag in itertools.count())
        key = next(key for key in keys if key_slot(key) == slot)
        reply = await client.run(script, slot, (key,), args, client.deadline())
    return [command.decode() for command in reply[1]]
