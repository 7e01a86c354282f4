"""One call to the service, and what its outcome promises."""

import asyncio
from contextvars import ContextVar
from typing import NamedTuple

from redis_sessions import RedisSessionService, StoreUnavailableError
from simulation.model import APP

ACKNOWLEDGED, REFUSED, IN_DOUBT = "acknowledged", "refused", "in doubt"

current_call = ContextVar("current_call", default=None)


class Fault(Exception):
    """The service broke a guarantee."""


class CallFailed(Exception):
    """The call ended with an error that it was entitled to."""


def require(condition, message):
    if not condition:
        raise Fault(message)


class Replica(NamedTuple):
    name: str
    options: dict
    service: RedisSessionService


class Call:
    def __init__(self, world, number, replica):
        self.world, self.number, self.replica = world, number, replica
        self.service, self.timeout = replica.service, replica.options["call_timeout"]
        self.started, self._first_moment = world.clock.now, len(world.moments) - 1
        self.deadline = self.started + self.timeout
        self.user = self.session_id = self.outcome = self.task = None
        self.effects = None
        """For a write: given the Store and a request, the Stores that the request may leave."""
        self._has_sent = self.has_many_writes = False
        self.may_be_overtaken = False
        """Its resend may find its run erased or taken over, and rightly be refused for that."""
        self.landings = 0
        self.was_needless = False
        """At one of its requests, the store already was as this write would leave it."""
        self.is_resting = False
        """It is inside a long block, and leaves room for other calls."""

    def __str__(self):
        return f"#{self.number}"

    @property
    def ids(self):
        return self.user, self.session_id

    @property
    def address(self):
        named = {"app_name": APP, "user_id": self.user, "session_id": self.session_id}
        return {name: value for name, value in named.items() if value}

    def moments(self):
        """Each Store that there has been since the call began."""
        return self.world.moments[self._first_moment :]

    def ever(self, condition):
        return any(map(condition, self.moments()))

    def require_stored(self, found, stored):
        """`found` must be what `stored` gives for the Store at some moment of the call."""
        was_stored = self.ever(lambda store: stored(store) == found)
        require(was_stored, f"{self} read {found}, not {stored(self.world.store)}")

    def session_was_missing(self):
        return self.ever(lambda store: self.ids not in store.sessions)

    def announce(self, name, details=""):
        self.world.tally[f"calls: {name}"] += 1
        where = "/".join(filter(None, self.ids)) or APP
        self.world.log(f"{self} on {self.replica.name}: {name} {where} {details}".rstrip())

    async def make(self, awaitable, refusals=None):
        """Awaits the service. `refusals` maps each possible error to a test of its cause."""
        refusals = refusals or {}
        try:
            result = await awaitable
        except asyncio.CancelledError:
            self._end(IN_DOUBT, "cancelled")
            raise CallFailed from None
        except StoreUnavailableError as error:
            self._end(IN_DOUBT if error.may_have_landed else REFUSED, type(error).__name__)
            waited = self.world.clock.now - self.started
            require(waited > self.timeout - 0.01, f"{self} gave up after {waited:.3f} s: {error}")
            raise CallFailed from error
        except tuple(refusals) as error:
            self._end(REFUSED, type(error).__name__)
            had_cause = next(test for kind, test in refusals.items() if isinstance(error, kind))
            require(had_cause(), f"{self} was refused without cause: {error}")
            raise CallFailed from error
        self._end(ACKNOWLEDGED)
        return result

    async def write(self, awaitable, effects, refusals=None):
        self.effects = effects
        result = await self.make(awaitable, refusals)
        require(self.landings or self.was_needless, f"{self} was acknowledged, but not stored")
        return result

    def land(self):
        """One of its requests has just changed the store."""
        self.landings += 1
        require(self.outcome in (None, IN_DOUBT), f"{self} landed after it was {self.outcome}")
        if not self.has_many_writes:
            require(self.landings == 1, f"{self} was applied twice")
            require(self.world.clock.now <= self.deadline + 0.002, f"{self} landed too late")

    def note_request(self):
        """The wait behind other calls of its replica, before its first request, does not count."""
        if not self._has_sent:
            self._has_sent = True
            self.deadline = max(self.deadline, self.world.clock.now + self.timeout)

    def note_pause(self):
        """A call that the process's own pause has kept past its deadline gets one more attempt."""
        if self.outcome is None and (now := self.world.clock.now) > self.deadline + 0.1:
            self.deadline = now + self.timeout / 3

    def is_overdue(self, since):
        return self.world.clock.now > since + self.timeout + 0.002  # Redis counts milliseconds

    def _end(self, outcome, reason=""):
        self.outcome = outcome
        line = f"{self} is {outcome} {reason and f'({reason})'}".rstrip()
        self.world.log(line, rank=self.number if self.is_resting else 0)
        if self.effects:
            self.world.tally[f"writes: {outcome}"] += 1
        if self.may_be_overtaken and reason in ("RunLostError", "SessionNotFoundError"):
            return
        require(outcome != REFUSED or not self.landings, f"{self} was refused, but had landed")
