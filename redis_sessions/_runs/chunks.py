"""A chunk of streamed text is serialised once: to the JSON that both Redis and clients get."""

from google.adk.events import Event, EventActions

_NO_ACTIONS = vars(EventActions())
_TEXT_FIELDS = frozenset({"text", "thought"})


def json_of(event: Event) -> bytes | None:
    """None for any other event: JSON may change its values, or show what a client must not see."""
    if not (event.partial and type(event) is Event):
        return None
    try:
        is_only_text = (
            event.custom_metadata is None
            and event.output is None
            and vars(event.actions) == _NO_ACTIONS
            and all(part.model_fields_set <= _TEXT_FIELDS for part in event.content.parts)  # type: ignore[union-attr]
        )
        if is_only_text:
            return event.model_dump_json(
                exclude_none=True, by_alias=True, warnings="error"
            ).encode()
    except (AttributeError, TypeError, ValueError):  # no parts, or a field set past pydantic
        pass
    return None


def is_json(body: bytes) -> bool:
    """No map in MessagePack starts so."""
    return body.startswith(b"{")
