"""Names the data that other features keep beside a session, so that deleting it reaches them."""

from .calls import Key
from .keys import KeySpace, Owner

RUNS, FRAMES = "runs", "frames"
SESSION_PARTS = (RUNS, FRAMES)

RUN_SCHEDULE = "runs"
"""In each partition."""


def of_session(session: Owner, part: str) -> Key:
    return Key(session.key(f"session:{session.member}:{part}"))


def of_user(user: Owner, part: str) -> Key:
    return Key(user.keys.user_state.removesuffix(b"state") + part.encode())


def index_of(user: Owner) -> Key:
    """The user's sessions that have such data. See lua/lib/attachments.lua."""
    return of_user(user, "attached")


def indexes_that_list(session: Owner) -> list[Key]:
    return [index_of(session), Key(session.key(RUN_SCHEDULE))]


def run_channel(keys: KeySpace, session: Owner) -> bytes:
    return keys.channel(session.keys.turn + b":runs")
