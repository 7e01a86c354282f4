"""Two changes to a key that has no policy, as plain values."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redis_sessions._state.combine import ClashError, combine
from redis_sessions._state.merge import MISSING


@pytest.mark.parametrize(
    ("base", "theirs", "ours", "both"),
    [
        (MISSING, ["nuts"], ["soy"], ["nuts", "soy"]),
        (None, ["nuts"], ["soy"], ["nuts", "soy"]),
        ([], ["latte"], ["latte"], ["latte", "latte"]),
        (["a"], ["a", "b"], ["c", "a"], ["c", "a", "b"]),
        (["a"], ["b", "a"], ["c", "a"], ["b", "c", "a"]),
        (["a", "b"], ["b"], ["a", "b", "c"], ["b", "c"]),
        (["a", "b"], ["b"], ["a"], []),
        (["a", "b"], ["a", "b", "c"], [], ["c"]),
        (["b", "a"], ["b", "a", "d"], ["a", "b", "c"], ["a", "b", "c", "d"]),
        (["a", "b"], ["c", "b", "a"], ["b", "d", "a"], ["b", "d", "a", "c"]),
        ([0, 0, 0], [0, 2, 0], [1, 0, 0], [1, 2, 0]),
        ([0, 0, 0], [0, 0, 0, 7], [0, 1, 0], [0, 1, 0, 7]),
        ([{"q": 1}, {"r": 1}], [{"q": 2}, {"r": 1}], [{"q": 1}, {"r": 2}], [{"q": 2}, {"r": 2}]),
        (["todo", "x"], ["done", "x"], ["done", "x"], ["done", "x"]),
        ([1], [1, True], [1, 1.0], [1, True, 1.0]),
        ({"x": 1, "y": 1}, {"x": 2, "y": 1}, {"x": 1, "z": 3}, {"x": 2, "z": 3}),
        ({}, {"d": {"l": [1]}}, {"d": {"l": [1]}}, {"d": {"l": [1, 1]}}),
        ({"seat": None}, {"seat": "4a", "n": 1}, {"seat": "4a"}, {"seat": "4a", "n": 1}),
        ("old", "new", "new", "new"),
        (False, True, True, True),
        (4, None, None, None),
        (4, 5, 4, 5),
        (4, 4, 5, 5),
    ],
)
def test_changes_to_different_things_are_both_kept(base, theirs, ours, both):
    assert repr(combine(base, theirs, ours, base)) == repr(both)


@pytest.mark.parametrize(
    ("base", "theirs", "ours"),
    [
        (4, 5, 5),
        (4, 5, 6),
        (MISSING, 1, 1),
        (0, True, 1),
        ("old", "a", "b"),
        ({"n": 4}, {"n": 5}, {"n": 5}),
        ({"job": 1}, {}, {}),
        ({"p": {"a": 1}}, {}, {"p": {"a": 1, "b": 2}}),
        (["job"], [], []),
        (["job", "job"], ["job"], ["job"]),
        ([0, 0], [1, 0], [1, 0]),
        ([{"q": 1}], [{"q": 2}], [{"q": 3}]),
        ([{"q": 1}], [{"q": 2}], [{"q": 2}]),
        ([{"q": 1}], [], [{"q": 2}]),
        (["a"], MISSING, ["a", "b"]),
        ([], "text", [1]),
        ("text", [1], [2]),
    ],
)
def test_changes_to_the_same_thing_clash(base, theirs, ours):
    for sides in (theirs, ours), (ours, theirs):
        with pytest.raises(ClashError):
            combine(base, *sides, base)


@given(st.data(), st.integers(0, 6), *[st.lists(st.integers(10, 12), max_size=3)] * 2)
def test_a_list_gets_each_addition_and_each_removal_once(data, length, they_add, we_add):
    base = list(range(length))
    removers = [data.draw(st.sampled_from([None, "they", "we"])) for _ in base]
    theirs, ours = (
        data.draw(st.permutations([n for n in base if removers[n] != who] + added))
        for who, added in (("they", they_add), ("we", we_add))
    )
    kept = [n for n in base if removers[n] is None]
    assert Counter(combine(base, theirs, ours, base)) == Counter(kept + they_add + we_add)
