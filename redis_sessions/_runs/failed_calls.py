"""An AgentTool gives its agent's error as a plain result, which no end user may read."""

from google.adk.events import Event

FAILED_CALLS_KEY = "failed_calls"
"""In an event's `custom_metadata`, the ids of the calls whose result is an agent's error text."""


class FailedCalls:
    """It must see every event of a turn, those of an AgentTool's agent too."""

    def __init__(self) -> None:
        self._error_texts: list[str] = []

    def mark(self, event: Event) -> None:
        if event.error_message:
            self._error_texts.append(event.error_message)
        responses = event.get_function_responses() if self._error_texts else ()
        if ids := [
            r.id for r in responses if (r.response or {}).get("result") in self._error_texts
        ]:
            event.custom_metadata = {**(event.custom_metadata or {}), FAILED_CALLS_KEY: ids}
