"""The race detector, against a comparison of every access with every other."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from maxagent.judge.worker.hazards.races import RaceDetector

CORES, SIDE = 3, 4
PARTS = st.integers(0, SIDE - 1) | st.builds(slice, st.integers(0, SIDE), st.integers(0, SIDE), st.integers(1, 2))
# A core, the cores that it waits for first, whether it writes, and where.
STEPS = st.tuples(
    st.integers(0, CORES - 1), st.sets(st.integers(0, CORES - 1)), st.booleans(), st.lists(PARTS, max_size=2).map(tuple)
)


@settings(max_examples=100)
@given(st.lists(STEPS, max_size=12))
def test_it_finds_a_race_exactly_when_two_unordered_accesses_conflict(steps):
    detector, clocks, accesses = RaceDetector(), np.zeros((CORES, CORES), int), []
    for core, awaited, is_write, index in steps:
        clocks[core] = clocks[[core, *awaited]].max(axis=0)
        clocks[core, core] += 1
        touched = np.zeros((SIDE, SIDE), bool)
        touched[index] = True
        accesses.append((clocks[core].copy(), is_write, touched))
        (detector.check_write if is_write else detector.check_read)("kernel", clocks[core].copy(), "buffer", index)

    def conflict(earlier, later):
        return (earlier[0] > later[0]).any() and (earlier[1] or later[1]) and (earlier[2] & later[2]).any()

    assert bool(detector.race) == any(itertools.starmap(conflict, itertools.combinations(accesses, 2)))


def test_a_race_with_the_first_of_many_copies_is_found():
    detector = RaceDetector()
    for row in range(3000):
        detector.check_write("kernel", np.array([row + 1, 0]), "buffer", (row,), source_info=row)
    assert detector.race is None
    detector.check_read("kernel", np.array([0, 1]), "buffer", (0, slice(0, 8)), source_info="late")
    assert [access.source_info for access in detector.race] == [0, "late"]
