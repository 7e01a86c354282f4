"""The only module that touches ADK's private names."""

from google.adk.sessions import Session

_MARKER = "_storage_update_marker"


def read_marker(session: Session) -> str | None:
    return (session.__pydantic_private__ or {}).get(_MARKER)


def write_marker(session: Session, marker: str) -> None:
    session.__pydantic_private__[_MARKER] = marker  # type: ignore[index]
