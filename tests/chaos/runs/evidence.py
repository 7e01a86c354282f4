"""What a chaos run leaves for the checker, and the part of it that concerns one run."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from chaos.runs.faults import LOSSY_ROUND
from redis_sessions._runs.ticket import ROLLED_BACK


class StoredSession(NamedTuple):
    events: list
    runs: list
    """In order of acceptance."""
    marks: list
    """The run's id and the kind, of each frame that starts or ends a run."""
    frames: dict
    """By run id: what a follower gets in one go, once the session is done."""


@dataclass
class Case:
    """One stored run."""

    run: object
    order: object
    """None if nobody was told of the run, and it stored no message."""
    events: list
    frames: list
    ledger: list
    faults: list
    """Those that overlap the time from its acceptance to its end."""

    def met(self, *kinds):
        return [fault for fault in self.faults if fault.kind in kinds]

    def noted(self, what):
        return [entry for entry in self.ledger if entry.what == what]

    @property
    def calls(self):
        return [call for event in self.events for call in event.get_function_calls()]

    @property
    def responses(self):
        return [response for event in self.events for response in event.get_function_responses()]

    @property
    def was_cancelled_in_a_rollback(self):
        """Its replica may have stored the stop before the end found that Redis had lost writes."""
        return self.run.error == ROLLED_BACK and bool(self.order and self.order.cancelled_at)

    @property
    def may_have_lost_writes(self):
        """It met a rollback, and did not go on. A cancel can end it before anyone has noticed."""
        is_unbegun = self.run.status == "cancelled" and not self.run.started_at
        return bool(self.met(*LOSSY_ROUND)) and (self.run.error == ROLLED_BACK or is_unbegun)


@dataclass
class Evidence:
    orders: list
    ledger: list
    sessions: dict
    faults: list

    def cases(self):
        by_id = {run_id: order for order in self.orders for run_id in order.accepted}
        by_text, invocations = {order.text: order for order in self.orders}, defaultdict(dict)
        for entry in self.ledger:
            invocations[entry.order].setdefault(entry.invocation_id, []).append(entry)
        for session in self.sessions.values():
            for run in session.runs:
                own = [each for each in session.events if each.invocation_id == run.invocation_id]
                order = by_id.get(run.id) or by_text.get(text_of(own[0]) if own else None)
                began, ended = run.created_at, run.ended_at or float("inf")
                # What began outside its life is the work of another run with the same key.
                work = invocations[order.text].values() if order else ()
                ledger = [entry for each in work if began <= each[0].at <= ended for entry in each]
                faults = [f for f in self.faults if f.spans(began, ended)]
                yield Case(run, order, own, session.frames[run.id], ledger, faults)

    def __str__(self):
        cases = list(self.cases())
        ends = Counter("rolled back" if c.run.error == ROLLED_BACK else c.run.status for c in cases)
        stored = {case.run.id for case in cases}
        forgotten = sum(each not in stored for order in self.orders for each in order.accepted)
        met = Counter(kind for case in cases for kind in {fault.kind for fault in case.faults})
        stops = [event for case in cases for event in case.events if event.interrupted]
        moved = sum(any(frame.kind == "restart" for frame in case.frames) for case in cases)
        closed = sum("error" in each.response for case in cases for each in case.responses)
        return (
            f"{len(cases):,} runs {dict(ends)}, {forgotten} forgotten, "
            f"{moved:,} went on elsewhere; "
            f"{sum(entry.what == 'called' for entry in self.ledger):,} tool calls made, "
            f"{closed:,} closed as unknown; "
            f"{len(stops):,} stops marked, {sum(bool(e.content) for e in stops):,} with text; "
            f"{sum(len(order.frames) for order in self.orders):,} frames followed over "
            f"{sum(order.connections for order in self.orders):,} connections; "
            f"orders by protocol: {dict(Counter(order.protocol for order in self.orders))}; "
            f"{len(self.faults)} faults, met by so many runs: {dict(met)}"
        )


def text_of(event):
    return "".join(part.text or "" for part in event.content.parts) if event.content else ""
