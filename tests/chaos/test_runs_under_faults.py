"""A short run of `make chaos ARGS="--only runs"`, and proof that its checker sees tampering."""

import copy
from dataclasses import replace

import pytest

from chaos.runs.checker import problems
from chaos.runs.fleet import ROUND
from chaos.runs.run import run

pytestmark = pytest.mark.usefixtures("has_server")


@pytest.mark.slow
def test_runs_survive_each_fault_and_any_tampering_is_caught():
    evidence = run("single", runs=30, faults=len(ROUND), seed=1)
    assert problems(evidence) == []
    assert set(evidence.faults) == set(ROUND)
    number = next(
        order.number
        for order in evidence.orders
        if order.frames[-1].data["status"] == "succeeded" and "'placed'" in repr(order.frames)
    )

    def change_runs(**fields):
        session.runs[:] = [replace(each, **fields) for each in session.runs]

    def drop_events(has):
        session.events[:] = [each for each in session.events if not has(each)]

    tamperings = [
        ("ran 2 times", lambda: forged.ledger.append(order.text)),
        ("never ran", lambda: forged.ledger.remove(order.text)),
        ("not one run each", lambda: order.run_ids.append("another")),
        ("never ended", lambda: change_runs(ended_at=None)),
        ("another end", lambda: order.frames[-1].data.update(status="failed")),
        ("without cause", lambda: change_runs(status="failed")),
        ("restarts in", lambda: change_runs(attempt=9)),
        ("once each, one at a time", lambda: session.marks.append(session.marks[-1])),
        ("not those of its runs", lambda: session.events.reverse()),
        ("0 responses", lambda: drop_events(lambda each: each.get_function_responses())),
        ("does not show it", lambda: drop_events(lambda each: each.get_function_calls())),
        ("not stored once", lambda: drop_events(lambda each: each.author == "user")),
        ("are not the same", lambda: drop_events(lambda each: each.actions.end_of_agent)),
        ("differ", lambda: order.frames.pop(-3)),
        ("differ", lambda: order.frames.insert(0, order.frames[0])),
    ]
    for symptom, tamper in tamperings:
        forged = copy.deepcopy(evidence)
        order = forged.orders[number]
        session = forged.sessions[order.ids]
        tamper()
        assert any(symptom in each for each in problems(forged)), symptom
