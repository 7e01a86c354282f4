"""The calls of the scripts in lua/state/."""

from collections.abc import Sequence

from .._store.calls import ScriptCall
from .._store.cross_slot import StateWrite
from .._store.origins import Precondition


class ReadState(ScriptCall):
    LUA = "state/read_state.lua"
    key: str | None
    """The one key wanted, or None for all."""
    committed_intent: bytes | None = None
    """An intent that is known to be committed. If it is still pending, its changes are shown."""
    version: str = ""
    """Of the state that the caller has, or "". It does not go with an intent."""


class Update(StateWrite):
    LUA = "state/update.lua"
    origins: Sequence[Precondition]
    sets_keys: bool
    """If it only removes keys it needs no encryption key: that is the way out once one is lost."""
