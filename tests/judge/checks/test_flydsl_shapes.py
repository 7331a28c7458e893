"""The order in which reduced shapes are tried for a FlyDSL kernel."""

import math
from types import SimpleNamespace

from maxagent.judge.checks.flydsl_shapes import reduced_shapes


def test_each_output_axis_is_left_whole_before_a_large_shape_is_tried():
    def dimension(output_lengths):
        return SimpleNamespace(
            full=4096, part_of=None, extents={2**bit: output_lengths(2**bit) for bit in range(4, 12)}
        )

    dimensions = {"m": dimension(lambda m: (m, 4096)), "n": dimension(lambda n: (4096, n)), "k": dimension(lambda k: (4096, 4096))}  # fmt: skip
    signature = SimpleNamespace(inputs=[], outputs=[SimpleNamespace(shape=(4096, 4096))])
    task = SimpleNamespace(dimensions=dimensions, full=signature, at=lambda sizes: None)
    shapes = list(reduced_shapes(task, SimpleNamespace(tile=[64, 64], trips=[128])))[:4]
    assert [sorted(sizes) for sizes in shapes] == [["k", "m", "n"]] * 2 + [["k", "m"], ["k", "n"]]
    assert all(math.prod(sizes.get(name, 4096) for name in dimensions) <= 2**27 for sizes in shapes)
