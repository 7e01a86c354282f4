"""Says in A2A's own errors why a request was not done."""

import contextlib
import logging
from collections.abc import Iterator

from a2a.types import TaskState
from a2a.utils import errors
from starlette.exceptions import HTTPException

from ..errors import answer_to, status_of, told
from .tasks import UNDER_WAY, WAITING, Reading

logger = logging.getLogger("redis_sessions")

_STAY_HTTP = 403, 429, 503


def why_ended(reading: Reading) -> str:
    return f"This task has ended, as {TaskState.Name(reading.state)}"


def refusal_by(reading: Reading) -> errors.A2AError:
    if reading.state in WAITING:
        return errors.InvalidParamsError("This task waits for no call with that id")
    if reading.state in UNDER_WAY:
        return errors.UnsupportedOperationError("This task is under way, and waits for no message")
    return errors.UnsupportedOperationError(why_ended(reading))


@contextlib.contextmanager
def as_protocol_errors() -> Iterator[None]:
    """The SDK would quote any other exception to the client."""
    try:
        yield
    except errors.A2AError:
        raise
    except HTTPException as error:
        if error.status_code in _STAY_HTTP:
            raise
        if error.status_code == 404 or error.status_code >= 500:  # the agent did not load
            logger.error("An A2A request failed: %s", error.detail)
            raise errors.InternalError(told(error, error.detail)) from error
        raise errors.InvalidParamsError(error.detail) from error
    except Exception as error:
        status, text = status_of(error), told(error, str(error))
        if status in _STAY_HTTP:
            wait = answer_to(error).headers.get("Retry-After")
            raise HTTPException(status, text, {"Retry-After": wait} if wait else None) from None
        if status == 404:
            raise errors.TaskNotFoundError from None
        if status < 500:
            raise errors.InvalidParamsError(text) from None
        logger.exception("An A2A request failed.")
        raise errors.InternalError(text) from None
