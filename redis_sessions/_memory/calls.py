"""The calls of the scripts in lua/memory/."""

from collections.abc import Sequence
from typing import NamedTuple

from .._store.calls import ScriptCall
from .._store.origins import Precondition
from .items import Item

ABSENT, ANY_STATE = "", "*"


class Addition(NamedTuple):
    """An item, and the state that its id must still have in its session."""

    item: Item
    seen: str


class Undone(NamedTuple):
    """An event that a rewind has undone. All three are digests."""

    id: str
    session: str
    rewind: str


class AddMemories(ScriptCall):
    LUA = "memory/add_memories.lua"
    write_id: str
    undone: Sequence[Undone]
    additions: Sequence[Addition]
    origins: Sequence[Precondition]


class DeleteMemory(ScriptCall):
    LUA = "memory/delete_memory.lua"
    write_id: str
    id: str


class ReadMemoryLog(ScriptCall):
    LUA = "memory/read_memory_log.lua"
    last: int
    anchor: int
    stamp: bytes


class ReadMemoryFields(ScriptCall):
    LUA = "memory/read_memory_fields.lua"
    anchor: int
    stamp: bytes
    fields: Sequence[str]
