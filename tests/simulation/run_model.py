"""What a session's runs must be, in plain Python. Times are the server's, in milliseconds."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class ModelRun:
    id: str
    key: str | None
    body: str
    can_start_elsewhere: bool
    keeper: object
    kept_until: int
    status: str = "queued"
    frames: list = field(default_factory=list)
    """The kind of each, and an event's text or an end's status. Empty until it has begun."""
    is_cancelled: bool = False
    ended: int | None = None
    is_answer: bool = False
    claims: int = 0
    events_before: int | None = None

    @property
    def attempt(self):
        return min(max(self.claims, 1), 3)

    def end(self, status, now, events=None):
        """`events` is how many its session has, for a run that has begun."""
        self.status, self.ended, self.keeper = status, now, None
        if status != "succeeded" and events == self.events_before:
            self.key = None
        if self.frames:
            self.frames.append(("end", status))

    def cancel(self, now):
        self.is_cancelled = True
        if not self.frames:
            self.end("cancelled", now)


@dataclass(eq=False)
class ModelLedger:
    """The runs of one life of a session, in order of acceptance."""

    born: str | None
    run_ttl: int
    runs: list = field(default_factory=list)
    expires: float = float("inf")

    def remembered(self, now):
        return [run for run in self.runs if not run.ended or now < run.ended + self.run_ttl]

    def unfinished(self):
        return [run for run in self.runs if not run.ended]

    def find(self, now, **wanted):
        ((name, value),) = wanted.items()
        found = (run for run in self.remembered(now) if value and getattr(run, name) == value)
        return next(found, None)

    def orphan(self, now):
        return next((run for run in self.unfinished() if run.kept_until <= now), None)

    def restart_lifetime(self, now):
        """Unfinished runs are forgotten too, if no replica adopts them for run_ttl."""
        due = min((run.kept_until for run in self.unfinished()), default=now)
        self.expires = max(due, now) + self.run_ttl
