"""Turns our errors into HTTP answers."""

import contextlib
from collections.abc import Iterator

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler, request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from google.adk.errors import StaleSessionError
from google.adk.errors.input_validation_error import InputValidationError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from starlette.exceptions import HTTPException

from .._codec.values import clean_text
from .._common import errors
from .._common.caller import is_end_user, is_for_end_user
from .._common.limits import BadTextError
from .._runs.model import AlreadyAnsweredError, RunEndedError
from .._runs.task_store import TaskRefusesError
from . import error_text
from .scope_keys import CALLER
from .shutdown import ShuttingDownError

_STATUSES: dict[type[Exception], int] = {
    BadTextError: 400,
    AlreadyAnsweredError: 403,
    SessionNotFoundError: 404,
    errors.RunNotFoundError: 404,
    errors.TurnTimeoutError: 409,
    errors.TurnLostError: 409,
    errors.SessionBusyError: 409,
    StaleSessionError: 409,
    TaskRefusesError: 409,
    errors.FramesGoneError: 410,
    errors.LimitExceededError: 413,
    errors.IdempotencyError: 422,
    errors.QueueFullError: 429,
    errors.StoreUnavailableError: 503,
    errors.StoreFullError: 503,
    ShuttingDownError: 503,
}
_CUT_SHORT = {"cancelled": 409, "interrupted": 503}
_RETRY_AFTER = {409: "1", 429: "1", 503: "2"}
REFUSALS: tuple[type[Exception], ...] = (*_STATUSES, RunEndedError)


def status_of(error: BaseException) -> int:
    if not isinstance(error, RunEndedError):
        return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    of_failure = next((status for kind, status in _STATUSES.items() if error.is_of(kind)), 500)
    return _CUT_SHORT.get(error.run.status, of_failure)


def answer_to(error: BaseException, detail: str | None = None) -> Response:
    status = status_of(error)
    # Sending the message of a run that was cut short again might repeat a tool.
    was_cut_short = isinstance(error, RunEndedError) and error.run.status in _CUT_SHORT
    is_final = was_cut_short or isinstance(error, TaskRefusesError)
    seconds = None if is_final else _RETRY_AFTER.get(status)
    headers = {"Retry-After": seconds} if seconds else None
    return JSONResponse({"detail": told(error, detail or str(error))}, status, headers)


def told(error: BaseException, text: str) -> str:
    """The text, unless the caller is an end user and the error is not about their request."""
    if is_for_end_user():
        if isinstance(error, RunEndedError) and not error.is_of(AlreadyAnsweredError):
            return error_text.of_run(error.run)
        if status_of(error) >= 500:
            return f"{error_text.SOMETHING_WENT_WRONG} on the server. Try again shortly"
    return clean_text(text)


def add_error_handlers(app: FastAPI) -> None:
    app.add_exception_handler(HTTPException, _unwrap)
    app.add_exception_handler(InputValidationError, _refuse_artifact_request)
    app.add_exception_handler(RequestValidationError, _name_invalid_fields)


@contextlib.contextmanager
def bad_input(status: int) -> Iterator[None]:
    """For a call whose plain ValueError is the client's fault."""
    try:
        yield
    except REFUSALS:
        raise
    except ValueError as error:
        raise HTTPException(status, clean_text(str(error))) from None


async def _unwrap(request: Request, error: Exception) -> Response:
    """ADK's routes that create a session or save an artifact report our errors as 400 or 500."""
    assert isinstance(error, HTTPException)
    if error.status_code in (400, 500) and isinstance(error.__cause__, REFUSALS):
        return answer_to(error.__cause__)
    if is_end_user(request.scope.get(CALLER)) and _may_quote_an_exception(error):
        is_missing = error.status_code == 404
        detail = "There is no such app" if is_missing else error_text.SOMETHING_WENT_WRONG
        error = HTTPException(error.status_code, detail, error.headers)
    return await http_exception_handler(request, error)


def _may_quote_an_exception(error: HTTPException) -> bool:
    """ADK's 404 for an app has whatever ValueError came of loading it, with paths on this disk."""
    cause = error.__cause__
    is_from_loader = cause and not type(cause).__module__.startswith("google.adk.errors")
    return error.status_code >= 500 or (error.status_code == 404 and bool(is_from_loader))


async def _refuse_artifact_request(request: Request, error: Exception) -> Response:
    """ADK gives 400 only when it saves. Outside its artifact routes, the agent is at fault."""
    if "artifacts" not in request.scope["route"].path.split("/"):
        raise error
    return JSONResponse({"detail": clean_text(str(error))}, 400)


async def _name_invalid_fields(request: Request, error: Exception) -> Response:
    """FastAPI's 422 quotes the input, and becomes a 500 if that is not valid JSON."""
    assert isinstance(error, RequestValidationError)
    try:
        return await request_validation_exception_handler(request, error)
    except (ValueError, RecursionError):
        detail = [
            {
                "type": each["type"],
                "loc": [clean_text(at) if isinstance(at, str) else at for at in each["loc"]],
                "msg": clean_text(each["msg"]),
            }
            for each in error.errors()
        ]
        return JSONResponse({"detail": detail}, 422)
