"""Where a session's runs are kept. The queue, a delete and the archive must all reach them."""

from typing import NamedTuple

from .._store.calls import Key
from .._store.keys import Owner


class RunKeys(NamedTuple):
    """The keys of one session's runs, and its name in the two indexes among them."""

    runs: Key
    frames: Key
    schedule: Key
    user_index: Key
    member: str


def of(session: Owner) -> RunKeys:
    runs, frames = (session.key(f"session:{session.member}:{part}") for part in ("runs", "frames"))
    return RunKeys(Key(runs), Key(frames), schedule(session), user_index(session), session.member)


def schedule(owner: Owner) -> Key:
    """The partition's sessions that have unfinished runs, by when the first lease ends."""
    return Key(owner.key("runs"))


def user_index(owner: Owner) -> Key:
    """The user's sessions that have runs. See lua/lib/attachments.lua."""
    return Key(owner.keys.user_state.removesuffix(b"state") + b"attached")
