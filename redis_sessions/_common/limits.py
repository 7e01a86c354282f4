"""The stated limits, and the checks on ids that every call starts with."""

from collections.abc import Collection, Iterable
from typing import Any

from .errors import LimitExceededError

MAX_NAME_BYTES = 1024
MAX_NESTING = 100
MAX_DELTA_KEYS = 20_000
MAX_PAGE = 1000

# A list or an item can take one byte in Redis, and a hundred in a process.
_BYTES_PER_CONTAINER, _BYTES_PER_ITEM = 32, 8
_LEAST_ROOM = 32 * 2**20
_CONTAINERS = dict, list, tuple, set, frozenset
_SMALL = frozenset({int, float, bool, type(None)})


class BadTextError(ValueError):
    """An id or a state key that is not valid Unicode."""


def check_name(what: str, name: object) -> str:
    """Returns `name` if it can serve as an id or a state key."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {type(name).__name__}")
    try:
        size = len(name[: MAX_NAME_BYTES + 1].encode())
    except UnicodeEncodeError:
        raise BadTextError(f"{what} is not valid Unicode: it has a lone surrogate") from None
    if size > MAX_NAME_BYTES:
        raise LimitExceededError(f"{what} is longer than the limit of {MAX_NAME_BYTES} bytes")
    return name


def check_globs(what: str, given: Iterable[str]) -> tuple[str, ...]:
    globs = tuple(given)
    if isinstance(given, str) or not all(isinstance(each, str) for each in globs):
        raise TypeError(f"{what} must be a list of names or globs")
    return globs


def check_key_count(count: int) -> None:
    if count > MAX_DELTA_KEYS:
        raise LimitExceededError(f"A delta of {count} keys is past the limit of {MAX_DELTA_KEYS}")


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise LimitExceededError(f"{what} of {size} bytes is past max_event_bytes ({limit})")


def check_item_count(what: str, containers: int, items: int, max_bytes: int) -> None:
    room = max(max_bytes, _LEAST_ROOM)
    if containers > (most := room // _BYTES_PER_CONTAINER):
        raise LimitExceededError(f"{what} is past the limit of {most} lists and dicts")
    if items > (most := room // _BYTES_PER_ITEM):
        raise LimitExceededError(f"{what} is past the limit of {most} items")


def check_before_copying(what: str, values: Collection[Any], max_bytes: int) -> None:
    """Refuses values that are too large even to convert."""
    level, containers, items, size = [values], 0, 0, 0
    for _ in range(2 * MAX_NESTING):  # the conversion names that limit
        items += sum(map(len, level))
        check_item_count(what, containers, items, max_bytes)
        found, level = [e for each in level for e in each if type(e) not in _SMALL], []
        for each in found:
            if isinstance(each, str | bytes):
                size += len(each)
            elif isinstance(each, _CONTAINERS):
                level.append(each.values() if isinstance(each, dict) else each)
            elif hasattr(type(each), "__pydantic_fields__"):
                level.append(vars(each).values())
        containers += len(level)
        if size > max(max_bytes, _LEAST_ROOM):
            check_size(what, size, max_bytes)
        if not level:
            return


def check_count(what: str, count: object) -> int:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise ValueError(f"{what} must be a whole number, 1 or more")
    return count


def check_page_limit(limit: object) -> None:
    if check_count("limit", limit) > MAX_PAGE:
        raise LimitExceededError(f"A page of {limit} items is past the limit of {MAX_PAGE}")
