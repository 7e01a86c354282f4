"""A seeded part of `make crashes`, and proof that it sees a run that goes on wrongly."""

import pytest

from crashes.search import Search
from redis_sessions._runs.recovery.plan import Plan
from redis_sessions._runs.recovery.trees import _Entry

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# Between them these have every kind of agent and call. Most have found a fault before.
SEEDS = 1, 2, 3, 4, 8, 24, 42, 44, 47, 66, 68, 78, 145, 394


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_tree_does_the_same_work_from_every_point(server, seed):
    result = await Search(server).examine(seed)
    assert not result.faults, result.report()
    assert result.tally["trees"] == 1 and result.tally.total() > 10


@pytest.mark.parametrize(
    ("owner", "name", "wrong", "complaint"),
    [
        (Plan, "may_repeat", lambda *_: True, "ran twice"),
        (_Entry, "_sequence", lambda entry: entry._ending(entry._child()), "other texts"),
    ],
)
async def test_a_wrong_recovery_is_caught(server, monkeypatch, owner, name, wrong, complaint):
    monkeypatch.setattr(owner, name, wrong)
    result = await Search(server).examine(1)
    assert any(complaint in each for each in result.faults)
