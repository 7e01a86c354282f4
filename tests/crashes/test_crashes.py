"""A seeded part of `make crashes`, and proof that it sees a run that goes on wrongly."""

from collections import Counter

import pytest

from crashes import trees
from crashes.search import Search
from redis_sessions._runs.recovery import trees as recovery

SEEDS = ()

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
async def test_a_tree_goes_on_from_every_point(server, seed):
    result = await Search(server).examine(seed)
    assert not result.faults, result.report()
    assert result.tally["trees"] == 1 and result.tally.total() > 3
