"""How far apart two arrays are."""

import numpy as np
import pytest

from maxagent.migration.protocol.differences import finite_difference, scale_of


@pytest.mark.parametrize(
    ("values", "scale"),
    [([-1e9, 2, -3], 3), ([-2e4, -1e4, 0.5], 0.5), ([-1e9, 0], 1), ([-1e9, -1e9], 1e9), ([9e4, 7e4, 5e4, 3e4, 1], 9e4)],
)
def test_only_masks_are_left_out_of_a_scale(values, scale):
    assert scale_of(np.array(values, np.float32)) == scale


def test_large_integers_that_are_neighbours_differ():
    assert finite_difference(np.array([2**60, 7]), np.array([2**60 + 1, 7])).tolist() == [1, 0]
