"""The 401 and the 403. Each says why, and names the flag that would allow the request."""

from fastapi import HTTPException

from ..._codec.values import clean_text


def not_logged_in(why: str) -> HTTPException:
    return HTTPException(401, why, {"WWW-Authenticate": "Bearer"})


def forbidden(what: str, flag: str = "") -> HTTPException:
    """Unless a `flag` would allow it to end users, the caller must become an operator."""
    remedy = f", unless {flag} allows it" if flag else " (--auth-operator)"
    return HTTPException(403, clean_text(f"Only an operator may {what}{remedy}"))


def not_yours() -> HTTPException:
    return forbidden("use another user id than the one that they have logged in with")
