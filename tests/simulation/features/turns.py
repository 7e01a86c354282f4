"""Takes turns, and makes writes inside them and in tasks that outlive them."""

import asyncio
import contextvars
import math
from dataclasses import dataclass, field

from redis_sessions import TurnLostError, TurnTimeoutError
from simulation.calls import Call, current_call, require
from simulation.features.feature import Feature


@dataclass(eq=False)
class Turn:
    call: Call
    lease: float
    leave: asyncio.Event = field(default_factory=asyncio.Event)
    context: contextvars.Context | None = None
    """What a task that is started in the block inherits."""
    taken: float = math.inf
    """When Redis gave it the turn. It may have calls to close before it enters."""
    entered: float | None = None
    is_inside: bool = False
    free_by: float = math.inf
    """From then on, it keeps no one else out."""
    left_in_time: bool = False
    is_of_run: bool = False
    queued_until: float = 0
    """Until then its run is sure to be in the queue, unless it has had the turn."""
    behind: list = field(default_factory=list)


class Turns(Feature):
    def __init__(self, world):
        super().__init__(world)
        self._turns, self._entered, self._writers = [], [], {}

    def operations(self):
        return {self.take: 2.5, self.leave: 2.5}

    async def take(self, call):
        call.user, call.session_id = self.world.draw_ids()
        clock, wait = self.world.clock, self.random.choice([0, 0, 0.1, 1])
        self._turns.append(turn := Turn(call, lease=self.random.choice([1, 10])))
        turn.behind = [each for each in self._rivals(turn, clock.now) if each.queued_until]
        call.announce("turn", f"wait={wait} lease={turn.lease}")
        refusals = {
            TurnTimeoutError: lambda: any(self._rivals(turn, since=call.started)),
            TurnLostError: lambda: self.may_be_lost(turn),
        }
        try:
            await call.make(self._hold(turn, wait), refusals)
        finally:
            # After a failure, a request on its way may yet take the turn.
            turn.free_by = min(turn.free_by, clock.now + call.timeout + turn.lease + 1)

    async def leave(self, call):
        if inside := [turn for turn in self._entered if turn.is_inside and not turn.is_of_run]:
            self.random.choice(inside).leave.set()

    def wind_down(self):
        for turn in self._turns:
            turn.leave.set()

    async def write(self, call, coroutine, effects, refusals):
        """Call.write, for a write that a turn fences. It may be made as part of one."""
        turns = [turn for turn in self._entered if turn.call.ids == call.ids and not turn.is_of_run]
        turns = [turn for turn in turns if turn.call.replica is call.replica][-2:]
        if turns and self.random.random() < 0.7:
            turn = self._writers[call] = self.random.choice(turns)
            self.world.log(f"{call} runs in a task from the turn {turn.call}")
            context = turn.context.copy()
            context.run(current_call.set, call)
            coroutine = asyncio.create_task(coroutine, context=context)
        return await call.write(coroutine, effects, refusals | self._refusals(call))

    def _refusals(self, call):
        """A write carries the token of its own turn, or of one that is open on its replica."""

        def had_lost_turn():
            own = self._writers.get(call)
            return any(
                turn is own or turn.free_by >= call.started
                for turn in self._entered
                if (turn.call.replica, turn.call.ids) == (call.replica, call.ids)
                and not turn.is_of_run
                and (not turn.is_inside or self.may_be_lost(turn))
            )

        return {TurnLostError: had_lost_turn}

    def may_have_been_taken_over(self, ids):
        turns = [turn for turn in self._turns if turn.call.ids == ids]
        is_doubtful = turns and turns[-1].is_of_run
        return len(turns) > 1 and (is_doubtful or not all(turn.left_in_time for turn in turns[:-1]))

    def expect(self, call, lease):
        """A run has a new ticket in the queue."""
        self._turns.append(turn := Turn(call, lease, is_of_run=True))
        turn.queued_until = self.world.clock.now + lease - 0.002
        return turn

    def grant(self, turn):
        call = turn.call
        self.world.log(f"{call} has the turn")
        for other in self._within_lease(turn):
            require(False, f"{call} got the turn during the lease of {other.call}")
        for other in turn.behind:
            is_passed = other.entered is None and self.world.clock.now < other.queued_until
            require(not is_passed, f"{call} got the turn ahead of the run of {other.call}")
        turn.entered, turn.is_inside = self.world.clock.now, True
        self._entered.append(turn)

    def release(self, turn):
        turn.is_inside, turn.free_by, turn.queued_until = False, self.world.clock.now, 0

    def is_held(self, call):
        return any(self._within_lease(Turn(call, lease=0)))

    def may_be_held(self, call, apart_from=()):
        """Or waited for."""
        rivals = self._rivals(Turn(call, lease=0), since=self.world.clock.now)
        return any(each not in apart_from for each in rivals)

    def is_taken_over(self, turn):
        return [each for each in self._entered if each.call.ids == turn.call.ids][-1] is not turn

    def landed(self, call, before, after):
        if own := self._writers.get(call):
            last = [turn for turn in self._entered if turn.call.ids == call.ids][-1]
            is_fenced = last is not own and (last.is_inside or own.is_inside)
            require(not is_fenced, f"{call} landed, though {last.call} had taken over its turn")

    async def executed(self, request, replies):
        if request.name == "take_turn" and isinstance(replies[0], list) and replies[0][0] == b"ok":
            turn = next(each for each in self._turns if each.call is request.call)
            turn.taken = self.world.clock.now

    def _enter(self, turn):
        """One that stalled past its lease while it closed calls may have lost the turn by now."""
        lease_end = turn.taken + turn.lease - 0.002
        for index, other in enumerate(self._entered):
            if other.call.ids == turn.call.ids and other.entered >= lease_end:
                turn.entered, turn.is_inside = turn.taken, True
                return self._entered.insert(index, turn)
        self.grant(turn)

    async def _hold(self, turn, wait):
        call, clock = turn.call, self.world.clock
        async with call.service.turn(**call.address, wait=wait, lease=turn.lease):
            self._enter(turn)
            turn.context, call.is_resting = contextvars.copy_context(), True
            try:
                await turn.leave.wait()
            finally:
                turn.is_inside = call.is_resting = False
                leaving = clock.now
                self.world.log(f"{call} leaves the turn")
        if clock.now - leaving < 1:  # otherwise the service may have stopped trying to release it
            turn.free_by = clock.now
            turn.left_in_time = clock.now < turn.entered + turn.lease - 0.002

    def _within_lease(self, turn):
        now = self.world.clock.now
        for other in self._rivals(turn, since=now):
            if other.is_inside and now < other.entered + other.lease - 0.002:
                yield other

    def _rivals(self, turn, since):
        for other in self._turns:
            if other is not turn and other.call.ids == turn.call.ids and other.free_by >= since:
                yield other

    def may_be_lost(self, turn):
        lease_end = turn.entered + turn.lease - 0.002
        return self.world.clock.now >= lease_end and any(self._rivals(turn, since=lease_end))
