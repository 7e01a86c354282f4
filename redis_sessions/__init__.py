"""Sessions, runs, artifacts and memory in Redis, for Google's Agent Development Kit."""

from ._artifacts.service import RedisArtifactService
from ._changes.model import StateChange
from ._codec.cursors import Page
from ._common.caller import Caller, current_caller
from ._common.errors import (
    DamagedSessionError,
    FeedGapError,
    FormatVersionError,
    FramesGoneError,
    IdempotencyError,
    LimitExceededError,
    QueueFullError,
    RedisSessionsError,
    RunNotFoundError,
    SessionBusyError,
    StateConflictError,
    StoreFullError,
    StoreUnavailableError,
    TurnLostError,
    TurnTimeoutError,
)
from ._credentials import RedisCredentialService
from ._memory.service import RedisMemoryService
from ._registry import register
from ._runs.model import Frame, Run
from ._runs.runs import Runs
from ._sessions.compacted.config import SkipCompacted
from ._sessions.lookup import service_of
from ._sessions.service import RedisSessionService

__all__ = [
    "Caller",
    "DamagedSessionError",
    "FeedGapError",
    "FormatVersionError",
    "Frame",
    "FramesGoneError",
    "IdempotencyError",
    "LimitExceededError",
    "Page",
    "QueueFullError",
    "RedisArtifactService",
    "RedisCredentialService",
    "RedisMemoryService",
    "RedisSessionService",
    "RedisSessionsError",
    "Run",
    "RunNotFoundError",
    "Runs",
    "SessionBusyError",
    "SkipCompacted",
    "StateChange",
    "StateConflictError",
    "StoreFullError",
    "StoreUnavailableError",
    "TurnLostError",
    "TurnTimeoutError",
    "current_caller",
    "register",
    "service_of",
]
