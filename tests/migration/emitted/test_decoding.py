"""`DecodingLoop` against the plain call: its results, its side effects, and how often it compiles."""

import itertools
import os
import random
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import counted_compilations
from flax import nnx
from jax import lax
from parity import support

TABLE = jnp.asarray(np.random.default_rng(0).normal(size=(40, 4)), jnp.float32)
VALUES = np.random.default_rng(1).normal(size=(2, 300, 4)).astype(np.float32)
FIXED = jnp.asarray(VALUES[:, :2])


def first(length):
    return jax.device_put(VALUES[:, :length])


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert (np.shape(got), np.asarray(got).dtype) == (np.shape(wanted), np.asarray(wanted).dtype), path
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, err_msg=str(path))


def compare(function, lengths, inputs=first):
    """Calls `function` at each length, and returns how often the last call compiled."""
    loop = support.DecodingLoop()
    for length in lengths:
        with counted_compilations() as compilations:
            actual = loop.call(function, inputs(length))
        assert_close(actual, jax.jit(function)(inputs(length)))
    return len(compilations)


def uses_cache():
    return sys.modules["nnx_support.decoding"]._PROGRAMS[0].may_cache


def attend(x, allowed):
    places = jnp.arange(x.shape[1])
    scores = jnp.where(allowed(places[:, None], places), x @ x.mT, -1e9)
    return jax.nn.softmax(scores) @ x


@jax.jit  # So that the plain first call compiles once.
def looks_back(x):
    n = x.shape[1]
    heads = x.reshape(2, n, 2, 2).swapaxes(1, 2)
    return {
        "attention": support.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
        "window": attend(x + TABLE[:n], lambda query, key: (key <= query) & (key > query - 3)),
        "dense": x @ jnp.tile(TABLE.T, 4),
        "sums": jnp.cumsum(x, 1) * 2,
        "shifted": jnp.pad(x, ((0, 0), (1, 0), (0, 0)), constant_values=7)[:, :-1] + x,
        "convolution": lax.conv_general_dilated(x.mT, TABLE[:12].reshape(4, 4, 3), (1,), [(2, 0)]) * 2,
        "recurrence": lax.scan(lambda h, row: (jnp.tanh(h + row),) * 2, x[:, 0], x.swapaxes(0, 1)),
        "lookup": TABLE[x.argmax(-1)] + jnp.take_along_axis(x, x.argmin(-1, keepdims=True), -1),
        "features": jnp.concatenate([x[..., ::2], -x[..., 1:], jnp.sort(x), jnp.tile(x, 2)[..., ::-1]], -1),
        "written": [x.at[..., ::2].set(x[..., 1::2]), x.at[1, :, 0].add(3), x.at[..., 1:3].set(0)],
        "pairs": jnp.stack(jnp.unstack(x, axis=-1)[:2], 1),
        "ends": (x[:, [-1], :], x[:, -1], x[:, -2:], x[:, 0], x.mean(1)),
    }


@jax.jit
def looks_anywhere(x):
    n, ranks = x.shape[1], (x * 3).astype(int)
    return {
        "reductions": [reduce(-abs(x), 1) for reduce in (jnp.max, jnp.argmax, jnp.sum, jnp.prod, jnp.var)],
        "least": [abs(x).min(1), abs(x).argmin(1), (abs(ranks) + 1).min(1), (-abs(ranks) - 1).max(1)],
        "truth": [(x != 0).all(1), (x == 0).any(1), jnp.isfinite(jnp.log(abs(x))).all()],
        "product": (1 / x).mT @ x,
        "flat": [x.reshape(-1, 4), x.mT.reshape(2, -1), jnp.repeat(x, 2, axis=1)],
        "joined": jnp.concatenate([FIXED, x, FIXED, x[:, 1:]], 1),
        "split": jnp.split(x, [1, n - 1], 1),
        "moved": [x[:, ::-1], x[:, ::2], jnp.tile(x, (1, 2, 1)), lax.pad(x, 5.0, [(0, 0, 0), (-1, 2, 1), (1, 0, 0)])],
        "convolution": lax.conv(jnp.exp(x.mT), TABLE[:12].reshape(4, 4, 3), (1,), "SAME"),
        "outside": [x.at[:, jnp.array([0, 6, 30])].get(mode=mode, fill_value=9) for mode in ("clip", "fill")],
        "offset": [lax.dynamic_slice_in_dim(x, n - 3, 2, 1), TABLE[n : n + 1], TABLE[-n:]],
        "backwards": lax.scan(lambda h, row: (h / 2 + row,) * 2, x[:, 0], x.swapaxes(0, 1), reverse=True),
        "empty": x[:, :0],
    }


def test_a_model_that_only_looks_back_runs_from_its_cache():
    assert compare(lambda x: looks_back(x), [3, 4, 7]) == 0
    assert uses_cache()


def test_a_convolutional_model_is_not_padded_to_the_size_of_a_cache():
    compare(lambda x: lax.conv_general_dilated(x.mT, TABLE[:12].reshape(4, 4, 3), (1,), [(2, 0)]), [3, 4, 5])
    assert not uses_cache()


def test_later_loops_read_a_short_prompt_in_one_piece():
    attention = jax.jit(lambda x: attend(x, lambda query, key: key <= query))
    for _ in range(3):
        compare(lambda x: attention(x), [20, 21])
    assert uses_cache() and sys.modules["nnx_support.decoding"]._PROGRAMS[0].single_rows < 20


def test_no_operation_lets_the_padding_through():
    assert (
        compare(
            lambda x: looks_anywhere(x), [4, 5, 9, 32], lambda length: jax.device_put(VALUES[:, length:][:, :length])
        )
        == 0
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: attend(x, lambda query, key: key >= 0),
        lambda x: attend(x, lambda query, key: (key <= query) | (key == 5)),
        lambda x: jnp.tanh(x - x.mean(1, keepdims=True)),
        lambda x: jnp.tanh(x[:, ::-1]),
        lambda x: x * jnp.maximum(x.shape[1], 5),
        lambda x: (x @ x.mT).max(-1) + 1,
    ],
    ids=["unmasked", "one late key", "centred", "reversed", "scaled by the length", "largest score"],
)
def test_the_cache_is_dropped_when_an_old_position_depends_on_a_new_one(function):
    compiled = jax.jit(function)
    compare(lambda x: compiled(x), [3, 4, 6, 30])
    assert not uses_cache()


def test_a_long_prompt_and_a_sequence_that_outgrows_its_cache():
    attention = jax.jit(lambda x: attend(x, lambda query, key: key <= query))
    assert compare(lambda x: attention(x), [250, 256, 257, 259]) == 0
    assert uses_cache()


def test_a_changed_prefix_and_changed_weights_are_noticed():
    layer, loop = support.Linear(4, 4, rngs=nnx.Rngs(0)), support.DecodingLoop()
    for length in range(2, 8):
        layer.bias[...] += length == 4
        x = -first(length) if length == 6 else first(length)
        assert_close(loop.call(layer, x), np.asarray(x) @ np.asarray(layer.weight[...]).T + np.asarray(layer.bias[...]))


@pytest.mark.parametrize(
    "condition",
    [lambda n: n == 5, lambda n: n % 3 == 0, lambda n: n > 5, lambda n: n - 6, lambda n: n in {5}, lambda n: n < 5.5],
)
def test_a_branch_on_the_length_is_taken_as_written(condition):
    loop = support.DecodingLoop()

    def branch(x):
        return -x if condition(x.shape[1]) else x

    for length in range(1, 9):
        assert_close(loop.call(branch, first(length)), -VALUES[:, :length] if condition(length) else first(length))


def test_errors_are_raised_at_the_step_that_causes_them():
    def limited(x, index):
        assert x.shape[1] <= 5, f"{x.shape[1]} is too long"
        return support.at(x)[:, index].get()

    loop = support.DecodingLoop()
    for length in range(2, 5):
        loop.call(limited, first(length), jnp.array([1]))
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        loop.call(limited, first(5), jnp.array([5]))
    with pytest.raises(AssertionError, match="6 is too long"):
        loop.call(limited, first(6), jnp.array([1]))


@pytest.mark.parametrize("read", [lambda x: x[:, -3], lambda x: x[:, 2, ::2], lambda x: support.at(x)[:, -3].get()])
def test_a_position_past_the_end_raises_and_is_not_clamped(read, caplog):
    loop, was_checked = support.DecodingLoop(), jax.config.jax_check_static_indices
    jax.config.update("jax_check_static_indices", True)
    try:
        for length in range(3, 6):
            assert_close(loop.call(read, first(length)), read(first(length)))
        with pytest.raises(IndexError):
            loop.call(read, first(2))
    finally:
        jax.config.update("jax_check_static_indices", was_checked)
    assert not caplog.text


CALLS, SEEN, SETTINGS = 0, [], {"scale": 1.0}


def counts_globally(x):
    global CALLS
    CALLS += 1
    return x


def test_globals_change_once_for_each_call(caplog):
    for function in (counts_globally, lambda x: SEEN.append(-x)):
        loop = support.DecodingLoop()
        for length in range(1, 5):
            loop.call(function, first(length))
    assert CALLS == 4
    assert_close(SEEN, [-VALUES[:, :length] for length in range(1, 5)])
    assert caplog.text.count("because it changes a global or class variable") == 2


def test_settings_that_change_between_steps_are_followed():
    class Scaled(support.Module):
        shift = 0.0

        def __call__(self, x):
            return x * SETTINGS["scale"] + Scaled.shift + self.options["extra"]

    model, loop = Scaled(), support.DecodingLoop()
    model.options = {"extra": 0.0}
    for length in range(1, 13):
        SETTINGS["scale"], Scaled.shift, model.options["extra"] = (
            1.0 + (length > 3),
            float(length > 6),
            length // 10 / 2,
        )
        expected = VALUES[:, :length] * SETTINGS["scale"] + Scaled.shift + model.options["extra"]
        assert_close(loop.call(model, first(length)), expected)


def test_settings_that_are_read_indirectly_are_followed(monkeypatch):
    class Options:
        named = 1.0

    def imported():
        from decoding_settings import scale

        return scale

    module, state = types.ModuleType("decoding_settings"), types.SimpleNamespace(scale=1.0)
    module.scale, mapped = 1.0, jax.vmap(lambda row: row * state.scale)
    monkeypatch.setitem(sys.modules, "decoding_settings", module)
    monkeypatch.setenv("DECODING_SCALE", "1")
    for function, change in [
        (lambda x: x * getattr(Options, "named", 0), lambda: setattr(Options, "named", 2.0)),
        (lambda x: x * (Options.late if hasattr(Options, "late") else 1), lambda: setattr(Options, "late", 2.0)),
        (lambda x: x * imported(), lambda: setattr(module, "scale", 2.0)),
        (lambda x: x * int(os.environ.get("DECODING_SCALE")), lambda: monkeypatch.setenv("DECODING_SCALE", "2")),
        (lambda x: mapped(x), lambda: setattr(state, "scale", 2.0)),
    ]:
        loop = support.DecodingLoop()
        for length in range(1, 4):
            assert_close(loop.call(function, first(length)), first(length))
        change()
        assert_close(loop.call(function, first(4)), 2 * VALUES[:, :4])


def scheduled(step):
    try:
        return [4, 4, 4, 4, 5, 6][step]
    except Exception:
        return 4


@pytest.mark.parametrize(
    "factor",
    [
        scheduled,
        lambda step: step * 500_000_003 % 97,
        lambda step: step**14 / 1e9,
        lambda step: 2 if isinstance(step, int) and step > 4 else 1,
    ],
    ids=["a caught error", "a hash", "a power", "a test of its type"],
)
def test_a_counter_acts_as_a_python_integer(factor):
    def scaled(x, step):
        return x * factor(step)

    loop = support.DecodingLoop()
    for step in range(2, 7):
        assert_close(loop.call(scaled, FIXED, step), FIXED * factor(step))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: (x + support.index_select(TABLE[:4], 0, jnp.arange(x.shape[1]))).argmax(-1), IndexError),
        (lambda x: x * (8 // (x.shape[1] - 5)), ZeroDivisionError),
    ],
)
def test_an_error_that_leaves_no_nan_in_the_result_is_raised(function, error, caplog):
    loop = support.DecodingLoop()
    for length in range(2, 5):
        loop.call(function, first(length))
    assert not caplog.text
    with pytest.raises(error):
        loop.call(function, first(5))


def test_a_call_that_cannot_be_compiled_is_tried_and_reported_once(caplog):
    def needs_value(x):
        return float(x[0, 0, 0])

    for loop in support.DecodingLoop(), support.DecodingLoop():
        assert [loop.call(needs_value, first(length)) for length in (1, 2, 3)] == [VALUES[0, 0, 0]] * 3
    assert len(caplog.records) == 1


def impure_functions():
    counter, generator = itertools.count(), np.random.default_rng(0)
    return {
        "calls print": lambda x: print("step"),
        "calls random": lambda x: random.random(),
        "calls perf_counter_ns": lambda x: time.perf_counter_ns(),
        "draws from NumPy's generator": lambda x: np.random.rand(),
        "uses a Generator": lambda x: generator.random(),
        "uses a count": lambda x: next(counter),
    }


@pytest.mark.parametrize("reason", impure_functions())
def test_a_call_with_an_outside_effect_runs_every_time(reason, caplog, capsys):
    loop, function = support.DecodingLoop(), impure_functions()[reason]
    results = [loop.call(function, first(length)) for length in range(1, 5)]
    assert capsys.readouterr().out == "step\n" * 4 or len(set(results)) == 4
    assert reason in caplog.text and len(caplog.records) == 1


def test_an_operation_without_a_rule_runs_as_written(caplog):
    for function in (lambda x: jnp.sort(x, 1), lambda x: x.at[:, 1:].set(0)):
        compare(function, [2, 3, 4])
    assert "applies sort to an array that grows" in caplog.text and "applies scatter" in caplog.text


def test_a_trace_that_takes_another_path_is_caught_by_the_first_result(caplog):
    loop = support.DecodingLoop()

    def asks_type(x):
        return x if type(x.shape[1]) is int else -x

    for length in range(1, 4):
        assert_close(loop.call(asks_type, first(length)), first(length))
    assert "gave another result" in caplog.text


def test_state_and_random_streams_advance_as_they_would():
    class Noisy(support.Module):
        def __init__(self):
            self.rngs, self.steps, self.total = nnx.Rngs(0), 0, support.new_buffer(jnp.zeros(4))

        def __call__(self, x):
            self.steps += 1
            self.total[...] += x[0, -1]
            return x[:, -1] * self.steps + self.rngs.normal((4,))

    model, twin, loop = Noisy(), Noisy(), support.DecodingLoop()
    for length in range(1, 6):
        with counted_compilations() as compilations:
            actual = loop.call(model, first(length))
        assert_close(actual, twin(first(length)))
    assert not compilations and model.steps == 5
    assert_close([model.total[...], model.rngs.normal((4,))], [twin.total[...], twin.rngs.normal((4,))])


def test_one_hook_on_two_layers_that_refers_to_their_model(caplog):
    model, outputs = support.Sequential(support.Identity(), support.Identity()), {}

    def keep(layer, inputs, output):
        outputs[layer] = output * len(model)

    handles, loop = [support.register_forward_hook(layer, keep) for layer in model], support.DecodingLoop()
    for length in range(1, 6):
        with counted_compilations() as compilations:
            loop.call(model, first(length))
    for handle in handles:
        handle.remove()
    loop.call(model, first(6))
    assert_close([outputs[layer] for layer in model], [2 * VALUES[:, :5]] * 2)
    assert not compilations and not caplog.text


def test_a_hook_may_be_the_first_to_name_the_support_library(caplog):
    layer, loop = support.Identity(), support.DecodingLoop()
    support.register_forward_hook(layer, lambda layer, inputs, output: support.subtract(0, output))
    for length in range(1, 4):
        assert_close(loop.call(layer, first(length)), -VALUES[:, :length])
    assert not caplog.text


def test_under_jit_and_grad_the_call_is_plain():
    def total(x):
        loop = support.DecodingLoop()
        return sum(loop.call(jnp.sum, support.growing(x)[:, :length]) for length in range(1, 4))

    expected = np.broadcast_to(np.float32([3, 2, 1])[:, None], (2, 3, 4))
    assert_close([jax.grad(total)(first(3)), jax.jit(jax.grad(total))(first(3))], [expected, expected])


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.bfloat16, bool, support.int64])
def test_joins_and_slices_keep_their_dtype_and_do_not_compile(dtype):
    values = np.arange(26).reshape(2, 13).astype(dtype)
    array = support.x64(jnp.asarray)(values)
    with counted_compilations() as compilations:
        joined = support.join_growing([array, support.growing(array)[:, None, -1]], axis=-1)
    assert not compilations and joined.dtype == dtype
    np.testing.assert_array_equal(joined, np.concatenate([values, values[:, -1:]], -1))
    assert support.join_growing([jnp.zeros(0), array]).shape == (2, 13)
