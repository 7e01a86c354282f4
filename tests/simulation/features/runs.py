"""Drives the run scripts as replicas and followers would, and as ones that have fallen behind.

It calls the ticket and the store directly, so that it can make any call at any moment.
Each request moves the model, which says what the reply must be and what must then be stored.
"""

import asyncio
from dataclasses import dataclass, field

from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event
from google.genai import types

from redis_sessions import (
    FramesGoneError,
    IdempotencyError,
    RunNotFoundError,
    SessionBusyError,
)
from redis_sessions._runs.calls import NewFrame
from redis_sessions._runs.model import Ending, Settings
from redis_sessions._runs.request import RunRequest
from redis_sessions._runs.store import RunStore
from redis_sessions._runs.ticket import RunLostError, RunTicket
from redis_sessions._store.types import new_write_id
from simulation.calls import require
from simulation.features.erasure import Erasure
from simulation.features.feature import Feature
from simulation.features.sessions import Sessions
from simulation.features.turns import Turn, Turns
from simulation.model import APP
from simulation.run_model import ModelLedger, ModelRun

# Whether a refusal had its cause is checked on the request that brought it.
REFUSALS = dict.fromkeys(
    (RunLostError, RunNotFoundError, SessionNotFoundError, SessionBusyError, IdempotencyError),
    lambda: True,
)


@dataclass(eq=False)
class Keeper:
    """What a process believes of a run."""

    ids: tuple
    run_id: str | None
    token: str = field(default_factory=new_write_id)
    turn: Turn | None = None
    written: int | None = None
    """None until it has heard that it has the turn."""
    pending: list = field(default_factory=list)
    is_writing: bool = False


@dataclass(eq=False)
class Follower:
    ids: tuple
    run: ModelRun
    position: tuple = (None, "")
    seen: int = 0


@dataclass
class Script:
    name: str
    step: object
    status: str | None = None
    """Of its last reply."""
    reply: str = ""
    was_held_up: bool = False
    """For a quarter of a lease, which its script takes for an outage that nobody could renew in."""


class Runs(Feature):
    def __init__(self, world):
        super().__init__(world)
        choice = self.random.choice
        self._settings = Settings(
            lease=choice([1, 10]), stream_ttl=choice([5, 600]), run_ttl=choice([60, 86400])
        )
        self._lease_ms = self._settings.lease * 1000
        self._models, self._steps, self._keepers, self._followers = {}, {}, [], []

    @staticmethod
    def is_in_world(seed):
        """A run takes many calls, which would crowd the other features out of every world."""
        return seed % 3 == 0

    def operations(self):
        own = {self.accept: 15, self.keep: 150, self.adopt: 15, self.cancel: 6, self.follow: 20}
        return own | {self._turns.take: 8}

    async def accept(self, call):
        if not self.world.store.sessions and self.random.random() < 0.8:
            return await self.world.features[Sessions].create(call)
        call.user, call.session_id = self.world.draw_ids()
        keeper, choice = Keeper(call.ids, self.world.unique()), self.random.choice
        key, is_tied = choice([None, "k1", "k2"]), choice([False, False, True])
        on_busy = choice(["enqueue", "enqueue", "reject", "interrupt"])
        body = choice(["tea", "tea", "coffee"]) if key else self.world.unique()
        is_answer = not key and call.number % 3 == 0

        def step(model, now, status):
            if call.landings:  # and if its session is gone, it does not start in the next one
                return "ok" if model.find(now, id=keeper.run_id) else "missing"
            if not model.born:
                return "missing"
            if earlier := model.find(now, key=key):
                return "repeated" if earlier.body == body else "other_body"
            if on_busy == "reject" and (model.unfinished() or self._turns.is_held(call)):
                return "busy"
            if on_busy == "reject" and status == "busy" and self._turns.may_be_held(call):
                return "busy"
            for run in model.unfinished() if on_busy == "interrupt" else ():
                if not run.is_answer:
                    self._cancel(run, now)
            has_turn = '"running"' in self._steps[call].reply
            must_wait = is_tied or model.unfinished()
            require(not (has_turn and must_wait), f"{call} got the turn at once")
            fields = keeper.run_id, key, body, not is_tied, keeper, now + self._lease_ms
            model.runs.append(run := ModelRun(*fields, is_answer=is_answer))
            self._keepers.append(keeper)
            keeper.turn = self._turns.expect(call, self._settings.lease)
            if has_turn:
                self._grant(call, run)
            self._note_stored(call, keeper.run_id, *[body] * (not key))
            self._land(call, model)
            return "ok"

        answer = types.Part.from_function_response(name="job", response={})
        message = types.UserContent([types.Part(text=body), *[answer] * is_answer])
        request = RunRequest(new_message=message).encode(2**20)
        moves = "once begun" if is_tied else "always"
        ticket = self._ticket(call, keeper)
        accepting = ticket.accept(request, on_busy=on_busy, key=key, moves=moves)
        details = f"{keeper.run_id} {on_busy} key={key} {body}"
        run = await self._make(call, "accept_run", details, accepting, step, may_be_overtaken=True)
        model = self._model(call.ids)
        wanted = model.find(self._now, id=keeper.run_id) or model.find(self._now, key=key)
        require(run.id == wanted.id, f"{call} returned the run {run.id}, not {wanted.id}")
        if ticket.claim and keeper.written is None:
            keeper.written = ticket.claim.frames_written

    async def keep(self, call):
        """Mostly by a keeper that can get on. The others have been replaced, or must wait."""
        heads = [run for ids in self._models for run in self._model(ids).unfinished()[:1]]
        able = [run.keeper for run in heads if run.keeper in self._keepers]
        if self.random.random() < 0.15:
            able = self._keepers[-6:]
        if not (able := [keeper for keeper in able if not keeper.is_writing]):
            others = [self.accept, self.adopt, self.follow] if heads else [self.accept]
            return await self.random.choice(others)(call)
        keeper = self.random.choice(able)
        call.user, call.session_id = keeper.ids
        moves = [self._claim] if keeper.written is None else [self._add_frames] * 4 + [self._end]
        if self.random.random() < 0.2:
            moves = [self._renew, self._renew, self._hand_over]
        await self.random.choice(moves)(call, keeper)

    async def _claim(self, call, keeper):
        def step(model, now, status):
            if not (run := model.find(now, keeper=keeper)):
                return "lost"
            if keeper.turn.entered is None:
                run.kept_until, (first, *later) = now + self._lease_ms, model.unfinished()
                ours = [each.keeper.turn for each in (first, *later) if each.keeper]
                if run is not first or (
                    status == "waiting" and self._turns.may_be_held(call, apart_from=ours)
                ):
                    return "waiting"
                self._grant(call, run)
                self._land(call, model)
            return "ok"

        ticket = self._ticket(call, keeper)
        outcome = await self._make(
            call, "claim_run", keeper.run_id, ticket.ask(), step, may_be_overtaken=True
        )
        if outcome.status == "ok" and keeper.written is None:
            claim = ticket.claim_in(*outcome.details)
            run = self._model(call.ids).find(self._now, keeper=keeper)
            found = ticket.request_in(claim).new_message.parts[0].text, ticket.cancelled.done()
            require(found == (run.body, run.is_cancelled), f"{call} is off")
            keeper.written = claim.frames_written
            keeper.pending = [] if claim.is_new else [("restart", None)]

    async def _renew(self, call, keeper):
        def step(model, now, status):
            if not (run := model.find(now, keeper=keeper)) or self._has_lost_turn(keeper, status):
                return "lost"
            run.kept_until = now + self._lease_ms
            if keeper.turn.entered is not None:
                keeper.turn.entered = self.world.clock.now
            model.restart_lifetime(now)
            return "ok"

        ticket = self._ticket(call, keeper)
        await self._make(call, "renew_runs", "", ticket.renew(), step)
        await asyncio.sleep(0)  # a renewal reports to the ticket's event loop
        if self._steps[call].status == "ok":
            self._check_told(call, keeper, ticket)

    async def _add_frames(self, call, keeper):
        """With those of any call that failed, as FrameWriter does."""
        ticket = self._ticket(call, keeper)
        keeper.pending += [("event", self.world.unique()) for _ in range(self.random.randint(1, 2))]
        batch, written = [*keeper.pending], keeper.written

        def step(model, now, status):
            if not (run := model.find(now, keeper=keeper)) or self._has_lost_turn(keeper, status):
                return "lost"
            # A restart is followed by an event of the same batch, which tells it from others.
            stored = [i for i, frame in enumerate(batch, 1) if frame[1] and frame in run.frames]
            if new := batch[max(stored, default=0) :]:
                run.frames += new
                self._note_stored(call, *(text for _, text in new if text))
                call.land()
            return "ok"

        frames = [
            ticket.store.frame_of(
                Event(author="clerk", content=types.ModelContent(text), partial=True)
            )
            if text
            else NewFrame(kind, b"", "")
            for kind, text in batch
        ]
        keeper.is_writing = True
        try:
            adding = ticket.add_frames(written, frames, None)
            await self._make(call, "add_frames", batch, adding, step, may_be_overtaken=True)
        finally:
            keeper.is_writing = False
        keeper.written, keeper.pending = written + len(batch), []
        self._check_told(call, keeper, ticket)

    async def _end(self, call, keeper):
        final = self.random.choice(["succeeded", "failed", "cancelled", "interrupted"])
        error = self.world.unique() if final == "failed" else None

        def step(model, now, status):
            if run := model.find(now, keeper=keeper):
                run.end(final, now, self._events(call))
                self._turns.release(keeper.turn)
                self._note_stored(call, *filter(None, [error]))
                self._land(call, model)
            return "ok" if call.landings else "lost"

        ending = self._ticket(call, keeper).end(Ending(final, error), None, has_closed_calls=True)
        await self._make(call, "end_run", f"{keeper.run_id} {final}", ending, step)

    async def _hand_over(self, call, keeper):
        def step(model, now, status):
            keeper.turn.is_inside, keeper.turn.queued_until = False, 0
            if not (run := model.find(now, keeper=keeper)):
                return "lost"
            run.keeper, run.kept_until = None, 0
            self._land(call, model)
            return "ok"

        handing = self._ticket(call, keeper).hand_over()
        await self._make(call, "hand_over_run", keeper.run_id, handing, step)

    async def adopt(self, call):
        lapsed = [ids for ids in self._models if self._model(ids).orphan(self._now)]
        call.user, call.session_id = self.random.choice([*lapsed * 4, self.world.draw_ids()])
        keeper, call.has_many_writes = Keeper(call.ids, None), True

        def step(model, now, status):
            if model.find(now, keeper=keeper):
                return "ok"
            run, script = model.orphan(now), self._steps[call]
            if script.was_held_up:  # a lapsed ticket counts, unless it has left the queue
                lapsed = (each for each in model.unfinished() if each.kept_until <= now)
                run = next((e for e in lapsed if not e.keeper or f'"{e.id}"' in script.reply), None)
            if not run:
                return "none"
            if run.frames or run.can_start_elsewhere:
                run.keeper, run.kept_until = keeper, now + self._lease_ms
                keeper.turn = self._turns.expect(call, self._settings.lease)
            else:
                run.end("interrupted", now)
            self._land(call, model)
            return "ok"

        run = await self._make(call, "adopt_run", "", self._ticket(call, keeper).adopt(), step)
        if run and run.ended_at is None:
            keeper.run_id = run.id
            self._keepers.append(keeper)

    async def cancel(self, call):
        if not self._keepers:
            return await self.accept(call)
        keeper, withdraws = self.random.choice(self._keepers[-4:]), self.random.random() < 0.3
        call.user, call.session_id = keeper.ids

        def step(model, now, status):
            if not (run := model.find(now, id=keeper.run_id)):
                return "missing"
            if not run.ended and not (withdraws and run.frames):
                self._cancel(run, now)
                model.restart_lifetime(now)
            return "ok"

        cancelling = self._store(call).cancel(keeper.run_id, withdraws=withdraws)
        await self._make(call, "cancel_run", f"{keeper.run_id} {withdraws=}", cancelling, step)

    async def follow(self, call):
        """One read, on any replica, from where a follower had got to."""
        begun = [(ids, run) for ids in self._models for run in self._model(ids).runs if run.frames]
        if not begun:
            return await self.accept(call)
        if not self._followers or self.random.random() < 0.3:
            self._followers.append(Follower(*self.random.choice(begun[-3:])))
        follower = self.random.choice(self._followers[-4:])
        (call.user, call.session_id), run, seen = follower.ids, follower.run, follower.seen
        store = self._store(call)
        call.announce("read_frames", f"{run.id} after {seen}")
        refusals = {
            RunNotFoundError: lambda: not self._model(call.ids).find(self._now, id=run.id),
            FramesGoneError: lambda: self._are_frames_gone(run),
        }
        reading = await call.make(store.read_frames(run.id, *follower.position), refusals)
        found = _told(reading.frames)
        require(found == run.frames[seen:], f"{call} read {found}, not {run.frames[seen:]}")
        self.world.tally["runs: frames followed"] += len(found)
        for frame in reading.frames[-1:]:
            follower.position, follower.seen = (frame.number, frame.token), len(run.frames)

    async def executed(self, request, replies):
        script = self._steps.get(request.call)
        if not script or script.name != request.name:
            return
        call, reply = request.call, replies[0]
        if isinstance(reply, list) and (status := reply[0].decode()) != "no_layout":
            if script.name in ("renew_runs", "add_frames"):
                status = reply[1][0][0].decode()
            script.status, script.reply = status, repr(reply)
            if script.name == "adopt_run":
                began = int(request.commands[0][-2]) - call.timeout * 1000
                script.was_held_up = self._now - began > self._lease_ms / 4
            wanted = script.step(self._model(call.ids), self._now, status)
            require(status == wanted, f"{request} replied {status}, not {wanted}")
            self.world.tally[f"runs: {script.name} {status}"] += 1
        await self._compare(call.ids, f"After {request}")

    async def audit(self):
        for ids in self._models:
            await self._compare(ids, "In the end")

    async def _compare(self, ids, when):
        model, store = self._model(ids), self._store_on(self.world.observer, ids)
        if not model.born:
            return
        runs = model.remembered(self._now)
        found = [(run.id, run.status, run.attempt) for _, run in await store.newest(1000, None)]
        wanted = [(run.id, run.status, run.attempt) for run in reversed(runs)]
        require(found == wanted, f"{when}, the runs are {found}, not {wanted}")
        has_orphan = bool(model.orphan(self._now))
        require(store.has_orphan == has_orphan, f"{when}, has_orphan is not {has_orphan}")
        for run in [run for run in runs if run.frames and not self._are_frames_gone(run)][-2:]:
            found = _told((await store.read_frames(run.id, None, "")).frames)
            require(found == run.frames, f"{when}, {run.id} has {found}, not {run.frames}")

    async def _make(self, call, script, details, awaitable, step, may_be_overtaken=False):
        """`step` moves the model for one request, and gives the status that it must reply with.

        See Call for `may_be_overtaken`.
        """
        call.announce(script, details)
        self._steps[call], call.may_be_overtaken = Script(script, step), may_be_overtaken
        return await call.make(awaitable, REFUSALS)

    def _grant(self, call, run):
        self._turns.grant(run.keeper.turn)
        run.status, run.claims = "running", run.claims + 1
        run.events_before = run.events_before if run.frames else self._events(call)
        run.frames = run.frames or [("start", None)]

    def _cancel(self, run, now):
        if run.keeper and not run.frames:
            self._turns.release(run.keeper.turn)
        run.cancel(now)

    def _events(self, call):
        return len(self.world.store.sessions[call.ids].events)

    def _land(self, call, model):
        model.restart_lifetime(self._now)
        call.land()

    def _has_lost_turn(self, keeper, status):
        if keeper.turn.entered is None:
            return False
        may_be_lost = status == "lost" and self._turns.may_be_lost(keeper.turn)
        return may_be_lost or self._turns.is_taken_over(keeper.turn)

    def _check_told(self, call, keeper, ticket):
        run, is_told = self._model(call.ids).find(self._now, keeper=keeper), ticket.cancelled.done()
        require(is_told == run.is_cancelled, f"{call} was told that cancelled is {is_told}")

    def _are_frames_gone(self, run):
        return run.ended and run.ended + self._settings.stream_ttl * 1000 <= self._now

    def _note_stored(self, call, *texts):
        self.world.features[Erasure].note(call.ids, set(texts))

    def _model(self, ids):
        session, model = self.world.store.sessions.get(ids), self._models.get(ids)
        born = session and session.state["born"]
        if not model or model.born != born or model.expires < self._now:
            model = self._models[ids] = ModelLedger(born, self._settings.run_ttl * 1000)
        return model

    def _ticket(self, call, keeper):
        """On the call's replica, whichever that is."""
        ticket = RunTicket(self._store(call), self._settings)
        ticket.run_id, ticket.token = keeper.run_id, keeper.token
        return ticket

    def _store(self, call):
        return self._store_on(call.service, call.ids)

    def _store_on(self, service, ids):
        backend = service._backend
        return RunStore(backend, backend.session(APP, *ids))

    @property
    def _now(self):
        return self.world.server.now_ms

    @property
    def _turns(self):
        return self.world.features[Turns]


def _told(frames):
    def detail(frame):
        if frame.kind == "event":
            return frame.event().content.parts[0].text
        return frame.run().status if frame.kind == "end" else None

    return [(frame.kind, detail(frame)) for frame in frames]
