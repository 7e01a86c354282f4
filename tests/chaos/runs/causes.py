"""Checks that a run ended early, or changed replica, only where a fault explains it."""

import itertools

from chaos.runs.faults import LOSSY_ROUND, OF_REPLICAS
from redis_sessions._runs.ticket import ROLLED_BACK


def check_ending(case):
    if case.run.ended_at is None:
        yield "it never ended"
    elif not _is_ending_explained(case):
        yield f"it ended without cause: {case.run.error}"


def _is_ending_explained(case):
    """No outage lasts as long as call_timeout, so none may fail a run."""
    run, of_replicas = case.run, case.met(*OF_REPLICAS)
    match run.status:
        case "cancelled":
            return case.order and case.order.cancelled_at
        case "failed":
            return case.met("fill_up") and str(run.error).startswith("StoreFullError")
        case "interrupted" if run.error == ROLLED_BACK:
            # A new primary that has lost nothing still needs a replica to vouch for the run.
            is_unvouched = of_replicas and case.met("kill_primary")
            return is_unvouched or case.met(*LOSSY_ROUND)
        case "interrupted":
            return len(of_replicas) >= 3 and "all 3 attempts" in run.error
    return run.status == "succeeded"


def check_moves(case):
    """A run that ends as rolled back is claimed to close its calls, and again if that is undone."""
    run, of_replicas = case.run, case.met(*OF_REPLICAS)
    closings = max(1, len(case.met(*LOSSY_ROUND))) if run.error == ROLLED_BACK else 0
    if run.attempt > 1 + len(of_replicas) + closings:
        yield f"it was taken from a living replica: attempt {run.attempt}"
    # A replica that wakes from a hang may still note what it was in the middle of.
    hung_at = {fault.pid: fault.began for fault in case.met("hang_replica")}
    pids = dict.fromkeys(e.pid for e in case.ledger if e.at <= hung_at.get(e.pid, e.at))
    for pid, _ in itertools.pairwise(pids):
        if pid in {fault.pid for fault in case.met(*LOSSY_ROUND)}:
            yield "it went on from a record that nobody had vouched for"
        elif pid not in {fault.pid for fault in of_replicas}:
            yield "it was taken from a living replica, and went on in another"
    if len({entry.invocation_id for entry in case.ledger}) > 1:
        yield "it started again"
