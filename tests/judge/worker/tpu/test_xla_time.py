"""XLA's time on a TPU from a jaxpr: what it fuses, and so how often it passes over memory."""

import functools

import jax
import jax.extend.random
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from jaxpr_estimates import CHIPS, array, estimate, timeline

SIDE = 8192
LARGE = array(SIDE, SIDE)  # Too large to stay in VMEM.
SLICE = "tpu7x:2x2x1"


def passes(function, *inputs):
    """Its traffic, in units of `LARGE`."""
    return sum(operation.nbytes for operation in timeline(function, *inputs).operations) / (2 * SIDE**2)


def untouched(x, aliases=None, grid=()):
    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        lambda x, out: None,
        array(*x.shape),
        in_specs=[anywhere],
        out_specs=anywhere,
        grid=grid,
        input_output_aliases=aliases or {},
    )(x)


def through_a_reference(x, y):
    reference = jax.empty_ref(jax.typeof(x))
    reference[...] = x @ y
    return reference[:1024]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        pytest.param(through_a_reference, 5.25, id="a mutable reference hides no work"),
        pytest.param(lambda x, y: jax.nn.gelu(x.astype("float32") * y).astype(x.dtype), 3, id="a chain is one pass"),
        pytest.param(lambda x, y: (x + y, x - y), 4, id="siblings share their reads"),
        pytest.param(lambda x, y: (x.sum(1), x.max(1)), 1, id="so do reductions"),
        pytest.param(lambda x, y: jax.nn.softmax(x), 4, id="a softmax reads three times"),
        pytest.param(lambda x, y: jax.nn.relu(jnp.tanh(x) @ y.T + 1), 3, id="a product takes what is around it"),
        pytest.param(lambda x, y: (x @ y).sum(1), 2, id="and a reduction of its result"),
        pytest.param(lambda x, y: jax.nn.softmax(x @ y) @ y, 7, id="attention stores its scores once"),
        pytest.param(lambda x, y: (x @ y) @ y, 6, id="two products never fuse"),
        pytest.param(lambda x, y: x @ y + x @ y, 3, id="a repeated product is one"),
        pytest.param(lambda x, y: (x @ y, -x)[1], 2, id="an unused one is none"),
        pytest.param(lambda x, y: -x[: SIDE // 4], 0.5, id="a slice reads its part"),
        pytest.param(lambda x, y: jnp.where(jnp.tri(SIDE, dtype=bool), x, 0), 2, id="a mask is never stored"),
        pytest.param(lambda x, y: untouched(x.reshape(4, -1, SIDE))[None], 0, id="views around a kernel are free"),
        pytest.param(lambda x, y: untouched(x.T) + y, 5, id="other operations are not"),
        pytest.param(lambda x, y: untouched(x.reshape(SIDE, -1, 64)), 2, id="nor is a reshape of the lanes"),
        pytest.param(
            lambda x, y: lax.dynamic_update_slice(untouched(x), y[:1024], (8, 0)), 0.25, id="an update is in place"
        ),
        pytest.param(
            lambda x, y: lax.dynamic_update_slice(x, y[:1024], (8, 0)), 2.25, id="but not of the caller's array"
        ),
        pytest.param(lambda x, y: untouched(x, {0: 0}), 2, id="which a kernel cannot overwrite either"),
        pytest.param(lambda x, y: untouched(untouched(x), {0: 0}), 0, id="unlike one that nothing else needs"),
        pytest.param(lambda x, y: untouched(x, {0: 0}, (jnp.int32(1) + 0,)), 2, id="whatever its grid"),
        pytest.param(lambda x, y: untouched(lax.reshape(x, x.shape, (1, 0))), 2, id="a reshape may transpose"),
        pytest.param(lambda x, y: untouched(lax.pad(x, x[0, 0], ((1, -1, 0), (0, 0, 0)))), 2, id="padding may shift"),
        pytest.param(lambda x, y: lax.fori_loop(0, 5, lambda _, z: z * y, x), 15, id="a loop takes its turns"),
        pytest.param(
            lambda x, y: lax.cond(x[0, 0] > 0, lambda: -x, lambda: x * y), 3, id="a branch takes the longer way"
        ),
    ],
)
def test_passes_over_memory(function, expected):
    assert passes(function, LARGE, LARGE) == pytest.approx(expected, abs=0.01)


def test_a_small_value_between_two_fusions_stays_in_vmem():
    small = array(1024, 1024)
    assert passes(lambda x, y: (x @ y) @ x, small, small) == pytest.approx(3 / 64)


@pytest.mark.parametrize(("count", "least_reads"), [(2, 2), (16, 16 + 7 * 12)])
def test_a_loop_reads_its_constants_once_and_again_if_vmem_cannot_hold_them(count, least_reads):
    def turn(vector, matrices):
        return sum(vector @ matrix for matrix in matrices)

    def looped(vector, *matrices):
        return lax.fori_loop(0, 8, lambda _, state: turn(state, matrices), vector)

    def unrolled(vector, *matrices):
        return functools.reduce(turn, [matrices] * 8, vector)

    for function in (looped, unrolled):
        reads = 4 * passes(function, array(8, 4096), *[array(4096, 4096)] * count)
        assert least_reads <= reads < 1.2 * least_reads


def test_unrolling_a_loop_by_hand_gains_or_loses_little():
    def turn(x):
        return (x := jnp.sin(x)) - x.mean(-1, keepdims=True)

    by_hand = estimate(lambda x: functools.reduce(lambda x, _: turn(x), range(32), x), LARGE)
    looped = estimate(lambda x: lax.fori_loop(0, 32, lambda _, x: turn(x), x), LARGE)
    assert by_hand.seconds == pytest.approx(looped.seconds, rel=0.35)

    def decayed(rows, unroll):
        return lax.scan(lambda state, row: (0.9 * state + row, None), rows[0], rows, unroll=unroll)[0]

    rows = array(256, 4096)
    by_hand = estimate(lambda rows: functools.reduce(lambda state, row: 0.9 * state + row, rows), rows)
    assert estimate(lambda rows: decayed(rows, True), rows).seconds < 3 * by_hand.seconds
    assert estimate(lambda rows: decayed(rows, 1), rows).seconds > 10 * by_hand.seconds


@pytest.mark.parametrize(
    ("function", "inputs", "published_ms"),
    [
        (jnp.dot, [array(8192, 8192), array(8192, 28672)], 5.32),
        (lambda x, w: jax.nn.softmax(x @ w), [array(4096, 8192), array(8192, 8192)], 0.845),
        (
            lambda q, k, v: jax.nn.softmax(jnp.where(jnp.tri(4096), q @ k.mT * 0.1, -1e9)) @ v,
            [array(4, 64, 4096, 128)] * 3,
            22.98,
        ),
    ],
)
def test_jaxbenchs_published_times_are_met(function, inputs, published_ms):
    assert 1e3 * estimate(function, *inputs).seconds == pytest.approx(published_ms, rel=0.2)


def test_a_loop_is_charged_its_turns_whatever_it_counts_by():
    def counting(x):
        return lax.while_loop(
            lambda state: state[0] < 9000, lambda state: (state[0] + 1000, jnp.tanh(state[1]) + x), (1000, x)
        )[1]

    counted = estimate(counting, LARGE)
    scanned = estimate(lambda x: lax.fori_loop(0, 8, lambda _, y: jnp.tanh(y) + x, x), LARGE)
    assert counted.seconds == pytest.approx(scanned.seconds, rel=0.02)
    assert not timeline(counting, LARGE).blind_spots


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: lax.while_loop(lambda y: y.sum() > 0, lambda y: y - 1, x), "depends on data"),
        (lambda x: jnp.linalg.cholesky(x.astype("float32")), "cholesky is counted by its traffic"),
    ],
)
def test_what_cannot_be_priced_makes_the_time_a_lower_bound(function, phrase):
    assert any(phrase in spot for spot in estimate(function, LARGE).blind_spots)


def test_asking_for_an_input_on_every_device_is_charged_its_transfer():
    def link_seconds(spec):
        mapped = jax.shard_map(lambda x: -x[:8], in_specs=spec, out_specs=jax.P("devices"), check_vma=False)
        return timeline(mapped, LARGE, chip=SLICE).link_seconds

    gathered = 2 * SIDE**2 * 7 / 8 / 87e9
    assert link_seconds(jax.P("devices")) == 0
    assert link_seconds(jax.P()) == pytest.approx(gathered)
    assert link_seconds(jax.P(None, "devices")) == pytest.approx(gathered / 8)


def test_the_gradient_of_an_integer_takes_no_room():
    gradient = jax.grad(lambda x, count: (x * count).sum(), (0, 1), allow_int=True)
    assert passes(gradient, LARGE, array(SIDE, SIDE, dtype=jnp.int32)) == pytest.approx(3, abs=0.01)


OPERATIONS = [
    *(jnp.exp, jnp.transpose, jnp.flip, jnp.sort, jnp.tril, jnp.square, jax.nn.softmax, jax.nn.standardize),
    lambda x: x @ x.T,
    lambda x: x.cumsum(0),
    lambda x: x.sum(0, keepdims=True),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x[::2, 1:],
    lambda x: x[:0],
    lambda x: x[jnp.argsort(x.sum(1))],
    lambda x: x.at[jnp.argsort(x.sum(1))].add(x),
    lambda x: x.at[:1].set(0),
    lambda x: jnp.concatenate([x, -x], 1),
    lambda x: jnp.pad(x, 1),
    lambda x: jnp.repeat(x, 2, 0),
    lambda x: lax.top_k(x, min(2, x.shape[1]))[0],
    lambda x: lax.scan(lambda total, row: (total + row, total), x.sum(0), x)[1],
    lambda x: lax.conv(x[None, None], jnp.ones((4, 1, 3, 3)), (1, 1), "SAME")[0, 0],
    lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME"),
    lambda x: lax.ragged_dot(x, jnp.stack([x.T, x.T]), jnp.array([0, len(x)])),
    lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
    lambda x: jax.extend.random.threefry2x32_p.bind(*[x.astype("uint32")] * 4)[1].astype(x.dtype),
    jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "SAME").sum()),
    lambda x: x * x.sum().at[()].set(1),
    lambda x: x * lax.conv(x.sum().reshape(1, 1, 1), jnp.ones((1, 1, 1)), (1,), "SAME")[0],
    lambda x: (x * 1j * x).real,
    jax.grad(lambda x: jax.nn.logsumexp(x @ x.T)),
]


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("shape", [(1, 1), (300, 130)])
def test_every_kind_of_operation_has_a_time(operation, shape):
    found = estimate(operation, array(*shape, dtype=jnp.float32))
    assert 0 < found.seconds < 1e-3 and not found.blind_spots


@given(
    st.lists(st.sampled_from(OPERATIONS[:-1]), min_size=1, max_size=4),
    st.sampled_from([1, 7, 640]),
    st.sampled_from(["tpu-v5e", "tpu-7x"]),
)
def test_no_program_is_faster_than_writing_its_output(operations, rows, chip):
    def program(x):
        for operation in operations:
            x = operation(x) if x.size else x
        return x

    x = array(rows, 256, dtype=jnp.float32)
    written = 4 * jax.eval_shape(program, x).size
    assert written / CHIPS[chip].ceilings("float32").bytes_per_second < estimate(program, x, chip=chip).seconds < 1
