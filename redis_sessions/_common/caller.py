"""Who asked for the work that this task is doing."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any, TypeGuard

from .errors import RedisSessionsError
from .limits import check_name

_LEFT_BEHIND = "\0"
"""In place of a token that could not be stored. No header can hold it."""


@dataclass(frozen=True, init=False)
class Caller:
    """Whoever has logged in. An operator may act for every user, and an end user only as itself.

    The token is no field, so `repr`, `==` and `dataclasses.asdict` leave it out.
    """

    user_id: str
    is_operator: bool
    claims: Mapping[str, Any]

    def __init__(
        self,
        user_id: str,
        *,
        is_operator: bool = False,
        claims: Mapping[str, Any] | None = None,
        token: str | None = None,
    ) -> None:
        if not isinstance(is_operator, bool):  # "false" would be true
            raise TypeError(f"is_operator must be a bool, not {type(is_operator).__name__}")
        if not isinstance(token, str | None):
            raise TypeError(f"token must be a str, not {type(token).__name__}")
        self._token: str | None
        self.__dict__.update(
            user_id=check_name("user_id", user_id),
            is_operator=is_operator,
            claims=dict(claims or {}),
            _token=token,
        )

    @property
    def token(self) -> str | None:
        """As the caller sent it. It may have expired since.

        Raises:
            RedisSessionsError: The run has moved to another replica, with no `encryption_keys`.
        """
        if self._token == _LEFT_BEHIND:
            raise RedisSessionsError(
                "The caller's token stayed on the replica that accepted this run. "
                "Set encryption_keys, and it is stored with the run."
            )
        return self._token


def fields_of(caller: Caller, *, with_token: bool) -> dict[str, Any]:
    """The arguments that build it again."""
    token = caller._token if with_token or caller._token is None else _LEFT_BEHIND
    return asdict(caller) | {"token": token}


_current: ContextVar[Caller | None] = ContextVar("redis_sessions_caller", default=None)


def current_caller() -> Caller | None:
    """Who started the run or sent the request that this code is serving. None with no login."""
    return _current.get()


def is_for_end_user() -> bool:
    return is_end_user(_current.get())


def is_end_user(caller: Caller | None) -> TypeGuard[Caller]:
    return caller is not None and not caller.is_operator


def act_for(caller: Caller | None) -> None:
    """For this task and those that it starts, until the `acting_for` around it ends."""
    _current.set(caller)


@contextlib.contextmanager
def acting_for(caller: Caller | None) -> Iterator[None]:
    before = _current.set(caller)
    try:
        yield
    finally:
        _current.reset(before)
