"""A short run of `make chaos ARGS="--only runs"`, and proof that its checker sees tampering."""

import copy
from dataclasses import replace

import pytest

from chaos.runs.checker import problems
from chaos.runs.customers import Frame
from chaos.runs.evidence import text_of
from chaos.runs.faults import LOSSY_ROUND, ROUND, Fault
from chaos.runs.run import run
from redis_sessions._runs.ticket import ROLLED_BACK

pytestmark = [pytest.mark.usefixtures("has_server"), pytest.mark.slow]


class Forgery:
    """A copy of the evidence, and ways to tamper with one of its runs."""

    def __init__(self, evidence, number):
        self.evidence = copy.deepcopy(evidence)
        self.case = next(each for each in self.evidence.cases() if each.order.number == number)
        self.order, self.ledger = self.case.order, self.evidence.ledger
        self.session = self.evidence.sessions[self.order.ids]

    def change_run(self, *faults, **fields):
        self.session.runs[0] = replace(self.case.run, **fields)
        self.strike(*faults)

    def strike(self, *kinds):
        at, pid = self.case.run.started_at, self.case.ledger[0].pid
        self.evidence.faults += [Fault(kind, at, at, pid) for kind in kinds]

    def note(self, *faults, **fields):
        self.ledger.append(self.case.noted("called")[0]._replace(**fields))
        self.strike(*faults)

    def drop_events(self, has, *faults):
        self.session.events[:] = [each for each in self.session.events if not has(each)]
        self.strike(*faults)

    def response(self, tool):
        return next(each for each in self.case.responses if each.name == tool)

    def respond(self, tool, response):
        self.response(tool).response = response


def calls_pay(event):
    return any(call.name == "pay" for call in event.get_function_calls())


FULL = {"status": "failed", "error": "StoreFullError: Redis is out of memory"}
UNDONE = {"status": "interrupted", "error": ROLLED_BACK}
WORN_OUT = {"status": "interrupted", "error": "Its replica stopped, and so did all 3 attempts"}
RESTART = Frame("", "restart", {})
# By the number of the order. Those up to 4 come before any fault, each in a session of its own.
TAMPERINGS = {
    0: [  # stopped in the middle of an answer
        ("0 stop markers", lambda f: f.drop_events(lambda each: each.interrupted)),
        ("marker says", lambda f: f.case.events[-1].custom_metadata.clear()),
        ("and kept ''", lambda f: setattr(f.case.events[-1], "content", None)),
        ("without cause", lambda f: setattr(f.order, "cancelled_at", None)),
    ],
    1: [  # stopped between the results of two parallel calls
        ("nor our closing text", lambda f: f.respond("label", {"error": "It was aborted."})),
        ("result was not kept", lambda f: f.respond("pack", f.response("label").response)),
        ("never returned", lambda f: f.respond("label", {"done": "label"})),
    ],
    2: [  # succeeded
        ("ran 2 times", lambda f: f.note()),
        ("did not pair", lambda f: f.note(what="misprompted")),
        ("0 responses", lambda f: f.drop_events(lambda each: each.get_function_responses())),
        ("asked again", lambda f: f.session.events.extend(filter(calls_pay, f.case.events))),
        ("does not show it", lambda f: f.drop_events(calls_pay, "roll_back")),
        ("left out a tool", lambda f: f.drop_events(calls_pay)),
        ("not stored once", lambda f: f.drop_events(lambda each: "Parcel" in text_of(each))),
        ("callback left 0", lambda f: f.drop_events(lambda each: each.actions.state_delta)),
        ("1 stop markers", lambda f: setattr(f.case.events[-1], "interrupted", True)),
        ("never ended", lambda f: f.change_run(ended_at=None)),
        ("without cause", lambda f: f.change_run("pause_writes", **FULL)),
        ("without cause", lambda f: f.change_run("fill_up", status="failed", error="KeyError")),
        ("without cause", lambda f: f.change_run("kill_primary", **UNDONE)),
        ("without cause", lambda f: f.change_run("kill_replica", "pause_writes", **UNDONE)),
        ("without cause", lambda f: f.change_run("kill_replica", "hang_replica", **WORN_OUT)),
        ("living replica: attempt 2", lambda f: f.change_run("pause_writes", attempt=2)),
        ("went on in another", lambda f: f.note("hang_primary", what="prompted", pid=0)),
        ("nobody had vouched", lambda f: f.note("roll_back_and_kill", what="prompted", pid=0)),
        ("started again", lambda f: f.note("roll_back", invocation_id="another")),
        ("was not free", lambda f: f.session.runs.append(f.case.run)),
        ("its run is gone", lambda f: f.order.accepted.update(another=f.case.run.created_at)),
        ("got 404 without", lambda f: f.order.setbacks.append((404, f.case.run.ended_at))),
        ("got 410 without", lambda f: f.order.setbacks.append((410, f.case.run.ended_at))),
        ("once each, one at a time", lambda f: f.session.marks.append(f.session.marks[-1])),
        ("not those of its runs", lambda f: setattr(f.case.events[1], "invocation_id", "other")),
        ("another end", lambda f: f.case.frames[-1].data.update(status="failed")),
        ("0 restarts in 2", lambda f: f.change_run("kill_replica", attempt=2)),
        ("1 restarts in 1", lambda f: f.case.frames.insert(0, RESTART)),
        ("are not the same", lambda f: f.case.frames.pop(-2)),
        ("differ", lambda f: f.order.frames.pop(-3)),
        ("differ", lambda f: f.order.frames.insert(0, f.order.frames[0])),
    ],
    **dict.fromkeys(  # succeeded, by A2A and by AG-UI
        (3, 4),
        (
            ("its client shows", lambda f: f.order.told.said.append(f.order.told.said[-1])),
            ("had ended as cancelled", lambda f: setattr(f.order.told, "status", "cancelled")),
            ("ran 2 times", lambda f: f.note()),
        ),
    ),
}


def test_runs_survive_each_fault_and_any_tampering_is_caught():
    evidence = run("single", runs=24, faults=len(ROUND), seed=1)
    assert problems(evidence) == []
    assert {fault.kind for fault in evidence.faults} == set(ROUND)
    calm = replace(evidence, orders=evidence.orders[:5], faults=[])
    calm.sessions = {order.ids: evidence.sessions[order.ids] for order in calm.orders}
    assert problems(calm) == []
    for number, tamperings in TAMPERINGS.items():
        for symptom, tamper in tamperings:
            tamper(forgery := Forgery(calm, number))
            assert any(symptom in each for each in problems(forgery.evidence)), symptom


def test_no_run_goes_on_from_what_redis_has_rolled_back():
    evidence = run("single", runs=8, faults=len(LOSSY_ROUND), seed=1, loses_writes=True)
    assert problems(evidence) == []
    cases = list(evidence.cases())
    has_forgotten_a_run = len(cases) < len(evidence.orders)
    assert has_forgotten_a_run or any(case.run.error == ROLLED_BACK for case in cases)
