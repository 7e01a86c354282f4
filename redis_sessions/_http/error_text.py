"""What an end user reads in place of an exception's text, which may quote a key or a path."""

from typing import Any

from .._runs.model import Run

SOMETHING_WENT_WRONG = "Something went wrong"

# Tools and plugins of ADK's report an exception under these names, as most apps' own tools do.
_IN_A_RESULT = "error", "error_details", "error_message", "errorMessage", "reflection_guidance"
_SIGNS = b'"error', b'"reflection_guidance"'


def of_run(run: Run) -> str:
    return f"Run {run.id} was {run.status}" if run.status != "failed" else in_run(run.id)


def in_run(run_id: str) -> str:
    return f"{SOMETHING_WENT_WRONG} in run {run_id}"


def may_be_in(text: bytes) -> bool:
    return any(sign in text for sign in _SIGNS)


def left_out_of_events(value: Any, run_id: str | None) -> Any:
    """For an event, a session or a list of either, as JSON values."""
    match value:
        case list():
            return [left_out_of_events(each, run_id) for each in value]
        case {"events": list(events)}:
            return value | {"events": left_out_of_events(events, run_id)}
        case {"author": str(), "actions": dict()}:
            # A stored event does not name its run, but the run names the invocation.
            invocation = f"{SOMETHING_WENT_WRONG} in invocation {value.get('invocationId')}"
            return _plain_event(value, in_run(run_id) if run_id else invocation)
    return value


def _plain_event(event: dict[str, Any], sentence: str) -> dict[str, Any]:
    event = _replaced(event, ("errorMessage",), sentence)
    if parts := event.get("content", {}).get("parts"):
        plain = [_plain_part(part, sentence) for part in parts]
        return event | {"content": event["content"] | {"parts": plain}}
    return event


def _plain_part(part: dict[str, Any], sentence: str) -> dict[str, Any]:
    match part:
        case {"functionResponse": {"response": dict(result)} as response}:
            plain = _replaced(result, _IN_A_RESULT, sentence)
            return part | {"functionResponse": response | {"response": plain}}
    return part


def _replaced(fields: dict[str, Any], names: tuple[str, ...], sentence: str) -> dict[str, Any]:
    has_text = (name for name in names if fields.get(name) not in (None, "", True, False, [], {}))
    return fields | dict.fromkeys(has_text, sentence)
