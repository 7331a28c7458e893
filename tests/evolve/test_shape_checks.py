"""Which sizes a kernel is checked at, and which it may serve afterwards."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from judging import kernel, task_of

from maxagent.evolve import check_range
from maxagent.evolve.shapes.judges import Judges
from maxagent.evolve.shapes.sizes import uneven_sizes
from maxagent.judge import CheckResult, find_target
from maxagent.kernels.shapes import SizeRange
from maxagent.kernels.workload import Workload

WORKLOAD = Workload("task", 'CONFIG = {"batch": 4, "seq": 1024}')
RANGES = {"batch": SizeRange(1, 64), "seq": SizeRange(128, 8192)}
BLOCKED = 'BLOCK = 256\nKNOBS = {"BLOCK": [256]}'


def test_uneven_sizes_lie_beside_a_multiple_of_the_blocks():
    assert uneven_sizes(SizeRange(512, 8192), [1024, 512]) == (1024, [2047, 4097])
    assert uneven_sizes(SizeRange(500, 2000), [384]) == (384, [767, 1537, 1536])
    assert uneven_sizes(SizeRange(1, 64), [1024]) == (8, [15, 33])
    assert uneven_sizes(SizeRange(512, 8192, 64), [1024]) == (1024, [1984, 4160])


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 5), st.lists(st.sampled_from([8, 96, 512])))
def test_uneven_sizes_stay_in_their_range(low, width, step, blocks):
    sizes = SizeRange(low * step, (low + width) * step, step)
    chosen = uneven_sizes(sizes, blocks).sizes
    assert chosen and all(map(sizes.holds, chosen))


@pytest.mark.parametrize(
    ("verdict", "fails", "expected"),
    [
        ("wrong", lambda batch, seq: False, "1..64 128..8192"),
        ("invalid", lambda batch, seq: seq > 5000, "1..64 128..4096"),
        ("invalid", lambda batch, seq: batch * seq > 2**17, "1..32 128..4096"),
        ("wrong", lambda batch, seq: batch == 1, "4..64 128..8192"),
        ("wrong", lambda batch, seq: seq % 256, "1..64 1024"),
        ("wrong", lambda batch, seq: seq % 256 == 1, "1..64 1024"),
        ("wrong", lambda batch, seq: True, None),
    ],
)
def test_a_range_is_narrowed_until_the_kernel_passes(monkeypatch, verdict, fails, expected):
    def check(self, source, shape, **options):
        return CheckResult(verdict if fails(**shape) else "correct", "", "cpu", "measured")

    monkeypatch.setattr(Judges, "check", check)
    monkeypatch.setattr(Judges, "task", lambda self, shape: task_of(*shape.values()))
    checked = check_range(WORKLOAD, BLOCKED, find_target("cpu"), RANGES)
    assert (checked.ranges and " ".join(map(str, checked.ranges.values()))) == expected
    if checked.ranges == RANGES:
        assert [tuple(check.shape.values()) for check in checked.checks] == [
            (1, 128),
            (64, 8192),
            (15, 511),
            (33, 4097),
        ]


TANH = """import jax
CONFIG = {"rows": 4096}
create_inputs = lambda: jax.random.normal(jax.random.key(0), (CONFIG["rows"], 128))
workload = lambda x: jax.numpy.tanh(x)
"""
WRONG_IF_ONE_ROW_SHORT = kernel("""
def body(x_ref, out_ref, rows):
    row = 128 * pl.program_id(0) + jax.lax.broadcasted_iota(jnp.int32, x_ref.shape, 0)
    out_ref[...] = jnp.where((row == rows - 1) & (row % 128 == 126), 0, jnp.tanh(x_ref[...]))

def workload(x):
    block = pl.BlockSpec((128, 128), lambda i: (i, 0))
    return pl.pallas_call(lambda a, b: body(a, b, len(x)), x, grid=(pl.cdiv(len(x), 128),), in_specs=[block], out_specs=block)(x)
""")


def test_a_reduced_shape_keeps_the_remainder_of_an_uneven_size():
    with Judges(Workload("task", TANH), find_target("tpu-v6e"), 120, None) as judges:
        result = judges.check(WRONG_IF_ONE_ROW_SHORT, {"rows": 8191}, held=[0], modulus=128)
    assert result.verdict == "wrong" and result.diagnosis["index"][0] < 4096
