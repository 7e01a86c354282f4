"""Holds what the customers were told, and what the app did, against what is stored."""

import itertools
from collections import Counter, defaultdict

from chaos.runs import causes, history, protocols
from chaos.runs.faults import LOSSY_ROUND


def problems(evidence):
    found, cases_by_order = list(_check_ledger(evidence.ledger)), defaultdict(list)
    for ids, session in evidence.sessions.items():
        found += [f"{'/'.join(ids)}: {each}" for each in _check_session(session)]
    checks = causes.check_ending, causes.check_moves, _check_frames, _check_follower
    checks += history.check_calls, history.check_steps, history.check_stop, protocols.check_told
    for case in evidence.cases():
        name = case.order.text if case.order else case.run.id
        cases_by_order[name].append(case)
        about = f"{name} ({case.run.status}, met {[fault.kind for fault in case.faults]})"
        found += [f"{about}: {each}" for check in checks for each in check(case)]
    losses = [fault for fault in evidence.faults if fault.kind in LOSSY_ROUND]
    for order in evidence.orders:
        of_order = _check_order(order, cases_by_order[order.text], losses)
        found += [f"{order.text}: {each}" for each in of_order]
    return found


def _check_ledger(ledger):
    """It covers the runs that Redis has forgotten too."""
    calls = Counter((e.order, e.invocation_id, e.name) for e in ledger if e.what == "called")
    for (order, _, tool), times in calls.items():
        if times > 1:
            yield f"{order}: {tool} ran {times} times"
    for entry in (each for each in ledger if each.what == "misprompted"):
        yield f"{entry.order}: a prompt of {entry.name} did not pair its calls and responses"


def _check_session(session):
    begun = [run for run in session.runs if run.started_at]
    if session.marks != [(run.id, kind) for run in begun for kind in ("start", "end")]:
        yield "its runs did not start and end once each, one at a time and in order"
    invocations = [key for key, _ in itertools.groupby(e.invocation_id for e in session.events)]
    if invocations != [run.invocation_id for run in begun if run.invocation_id in invocations]:
        yield "its events are not those of its runs, in order"


def _check_order(order, cases, losses):
    if order.trouble:
        yield f"it met {order.trouble}"
    for earlier, later in itertools.pairwise(cases):
        run = earlier.run
        if earlier.events or not run.ended_at or run.ended_at > later.run.created_at:
            yield "its key made a second run, and was not free"
    forgotten = order.accepted.keys() - {case.run.id for case in cases}
    for created in map(order.accepted.get, forgotten):
        if not any(loss.spans(created) for loss in losses):
            yield "its run is gone, and was not accepted just before a rollback"
    created = order.accepted.get(order.run_id, 0)
    for status, at in order.setbacks:
        has_lost = any(loss.spans(created, at) for loss in losses)
        if not (order.run_id in forgotten if status == 404 else has_lost):
            yield f"its follower got {status} without cause"


def _check_follower(case):
    """It may have seen frames that a rollback has since undone, even the end."""
    order = case.order
    if not order or order.protocol != "runs" or order.run_id != case.run.id or order.trouble:
        return
    told = next((frame.data["endedAt"] for frame in order.frames if frame.kind == "end"), 0)
    if told != case.run.ended_at and any(loss.spans(told) for loss in case.met(*LOSSY_ROUND)):
        return
    since = -1 if case.may_have_lost_writes else 0
    seen = _without_withdrawn(order.frames, case.frames)
    for got, wanted in itertools.zip_longest(seen[since:], case.frames[since:]):
        if got != wanted:
            yield f"its follower's frames differ from those stored: {got} is not {wanted}"
            return


def _without_withdrawn(seen, stored):
    """A follower may get partial frames that Redis never does, if a restart comes next."""
    kept, ahead = [], []
    for frame in seen:
        if frame not in stored and frame.kind == "event" and frame.data.get("partial"):
            ahead.append(frame)
            continue
        withdraws = ahead and frame.kind == "restart"
        kept += [frame] * (frame in stored) if withdraws else [*ahead, frame]
        ahead = []
    return kept + ahead


def _check_frames(case):
    run, frames = case.run, case.frames
    if (told := frames[-1].data["status"]) != run.status:
        yield f"its last frame has another end: {told}"
    # A replica can claim a run and die, or find that it must end, before it says that it goes on.
    restarts = sum(frame.kind == "restart" for frame in frames)
    if not (run.status == "succeeded" and run.attempt > 1) <= restarts < run.attempt:
        yield f"it has {restarts} restarts in {run.attempt} attempts"
    framed = [f.data["id"] for f in frames if f.kind == "event" and not f.data.get("partial")]
    stored = [event.id for event in case.events if event.author != "user"]
    if run.status != "succeeded" and case.met("fill_up"):  # a full store takes no frames
        stored = stored[: len(framed)]
    if framed != stored:
        yield "its whole events and its frames are not the same"
