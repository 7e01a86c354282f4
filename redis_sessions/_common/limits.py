"""The stated limits, and the checks on ids that every call starts with."""

from .errors import LimitExceededError

MAX_NAME_BYTES = 1024
MAX_NESTING = 100
MAX_DELTA_KEYS = 20_000
MAX_PAGE = 1000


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


def check_key_count(count: int) -> None:
    if count > MAX_DELTA_KEYS:
        raise LimitExceededError(f"A delta of {count} keys is past the limit of {MAX_DELTA_KEYS}")


def check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise LimitExceededError(f"{what} of {size} bytes is past max_event_bytes ({limit})")


def check_count(what: str, count: object) -> int:
    if not isinstance(count, int) or isinstance(count, bool) or count < 1:
        raise ValueError(f"{what} must be a whole number, 1 or more")
    return count


def check_page_limit(limit: object) -> None:
    if check_count("limit", limit) > MAX_PAGE:
        raise LimitExceededError(f"A page of {limit} items is past the limit of {MAX_PAGE}")
