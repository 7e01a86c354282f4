"""The public way to ask for such a read."""

from google.adk.agents import RunConfig
from google.adk.runners import Runner
from google.adk.sessions.base_session_service import GetSessionConfig
from pydantic import ConfigDict, Field


class SkipCompacted(GetSessionConfig):
    """Reads only the events that ADK's prompt and summarizer still use.

    With `num_recent_events` or `after_timestamp`, those decide instead.

    Attributes:
        overlap: At least the `overlap_size` of the app's compaction settings.
    """

    model_config = ConfigDict(extra="forbid")

    overlap: int = Field(default=1, ge=0)


def for_app_of(runner: Runner) -> SkipCompacted:
    compaction = runner.app.events_compaction_config if runner.app else None
    return SkipCompacted(overlap=(compaction.overlap_size if compaction else None) or 0)


def skipping_compacted(runner: Runner, config: RunConfig | None) -> RunConfig:
    """Unless the config says itself what to read."""
    config = config or RunConfig()
    reading = config.get_session_config or for_app_of(runner)
    return config.model_copy(update={"get_session_config": reading})
