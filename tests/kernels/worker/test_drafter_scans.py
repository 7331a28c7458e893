"""Drafts of attention without a softmax and of loops over time, run through XLA against their references."""

import jax
import jax.numpy as jnp
import pytest
from interpreted_drafts import assert_same, drafts, drawn
from jax import lax

from maxagent.kernels.worker.drafter import CannotDraft, Cpu, TracedReference, draft
from maxagent.kernels.worker.drafter.recurrence.associative import associative_scans_as_loops

STREAMED, CHUNKED = "linear attention", "linear attention in chunks"
LENGTH = 270
HEADS = drawn((2, LENGTH, 8), (2, LENGTH, 8), (2, LENGTH, 16), (2, LENGTH))


def gaps():
    return jnp.arange(LENGTH)[:, None] - jnp.arange(LENGTH)


def level_gaps(rates):
    levels = jnp.cumsum(rates, -1)
    return levels[:, :, None] - levels[:, None, :]


def normalised(weights, total):
    return weights / jnp.maximum(abs(total(weights).sum(-1, keepdims=True)), 1)


def attention(weigh):
    return lambda q, k, v, extra: weigh(q @ k.mT, extra) @ v


def selective(scores, rates):
    """The levels fall by hundreds, so `exp(-level)` would overflow, though some keys outlast their chunk."""
    rates = jnp.where(jnp.arange(LENGTH) % 128 == 30, -100, -abs(rates) / 30)
    return normalised(scores * jnp.exp(jnp.where(gaps() >= 0, level_gaps(rates), -1e30)), jnp.positive)


def retention(scores, rates):
    return scores * (jnp.exp(-abs(rates[:, :1, None]) / 50 * jnp.maximum(gaps(), 0)) * (gaps() >= 0))


FORMS = {
    "selective decay": (CHUNKED, selective),
    "a power, with scales on both sides": (CHUNKED, lambda s, x: jnp.tril(s * x[:, None] * (-0.99) ** gaps().astype(float) / jnp.exp(x)[..., None], -1)),
    "a sum of absolute values": (STREAMED, lambda s, x: normalised(retention(s, x), abs)),
    "a band": (STREAMED, lambda s, x: jnp.where(gaps() < 70, jnp.tril(s + 1), 0) ** 2),
    "a sum that the mask does not reach": (STREAMED, lambda s, x: jnp.tril(s) / (s * s).sum(-1, keepdims=True)),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMS)
def test_attention_without_a_softmax(name):
    summary, weigh = FORMS[name]
    kernel_draft = drafts(attention(weigh), HEADS)[0]
    assert kernel_draft.summary == summary
    assert_same(kernel_draft.source, attention(weigh), HEADS)


def test_heads_may_share_their_queries_and_keys():
    def function(q, k, v, rates):
        return retention(q[0] @ k[0].T, rates) @ (v * rates[..., None])

    kernel_draft = drafts(function, HEADS)[0]
    assert kernel_draft.summary == CHUNKED
    assert_same(kernel_draft.source, function, HEADS)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s, x: jnp.tril(s, 1),
        lambda s, x: jnp.tril(s, -2),
        lambda s, x: jnp.triu(s),
        lambda s, x: jnp.tril(s * s),
        lambda s, x: jnp.tril(s * jnp.exp(x[:, :, None] - 2 * x[:, None, :])),
        lambda s, x: jnp.tril(s * jnp.exp(x[:, :, None] * gaps())),
        lambda s, x: jnp.tril(s * jnp.exp(jnp.minimum(level_gaps(x), 0))),
        lambda s, x: jnp.tril(s * 0.9 ** jnp.maximum(gaps() - 5.0, 0)),
    ],
)
def test_no_state_is_carried_for_weights_that_only_look_as_if_they_factorise(weigh):
    assert drafts(attention(weigh), HEADS)[0].summary == STREAMED


def briefly_unrolled(source):
    """Only a TPU needs whole tiles of steps, which take long to compile."""
    return source.replace("chunk = UNROLL", "chunk = 2")


def selective_scan(x, dt, b, c, a):
    def step(h, inputs):
        decay, update, c_t = inputs
        h = decay * h + update
        return h, jnp.einsum("bdn,bn->bd", h, c_t)

    sequences = jnp.exp(-abs(jnp.einsum("btd,dn->btdn", dt, a))), x[..., None] * b[:, :, None], c
    last, y = lax.scan(step, jnp.zeros((len(x), *a.shape)), [array.swapaxes(0, 1) for array in sequences])
    return y.swapaxes(0, 1) * jnp.tanh(x), last


def delta_rule(k, v, beta, initial):
    def step(carry, inputs):
        (state, key_sum), (k_t, v_t, beta_t) = carry, inputs
        k_t /= jnp.linalg.norm(k_t)
        state += jnp.outer(k_t, beta_t * (v_t - k_t @ state))
        return (state, key_sum + k_t), (state.max(1), k_t @ key_sum)

    return lax.scan(step, (jnp.ones((k.shape[1], v.shape[1])), initial), (k, v, beta))


def backwards_with_resets(x, resets, initial):
    def step(h, inputs):
        return jnp.where(inputs[1][:, None], 0, 0.9 * h) + inputs[0], h

    last, y = lax.scan(step, initial, (x.swapaxes(0, 1), resets.T > 0.5), reverse=True)
    return last, y.swapaxes(0, 1)


LOOPS = {
    "a selective scan": (selective_scan, [(2, 40, 200), (2, 40, 200), (2, 40, 4), (2, 40, 4), (200, 4)]),
    "the delta rule": (delta_rule, [(40, 8), (40, 130), (40,), (8,)]),
    "backwards, with resets": (backwards_with_resets, [(3, 40, 200), (3, 40), (3, 200)]),
    "a cumulative sum": (lambda x: lax.cumsum(x, 1, reverse=True), [(2, 32, 128)]),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_time(name):
    function, shapes = LOOPS[name]
    inputs = drawn(*shapes)
    kernel_draft = drafts(function, inputs)[0]
    assert kernel_draft.summary == "recurrence"
    assert_same(briefly_unrolled(kernel_draft.source), function, inputs)


def test_an_associative_scan_is_drafted_as_a_loop(monkeypatch):
    def function(a, b):
        return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), reverse=True)[1]

    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Other tests would have to compile again.
    inputs = drawn((33, 128), (33, 128))
    with associative_scans_as_loops():
        kernel_draft = drafts(lambda *arrays: function(*arrays), inputs)[0]
    assert kernel_draft.summary == "recurrence"
    assert_same(briefly_unrolled(kernel_draft.source), function, inputs)


@pytest.mark.parametrize("mix", [lambda h: h @ h, jnp.transpose, lambda h: jnp.roll(h, 1, 1), lambda h: h * h.sum(1)])
def test_a_loop_that_mixes_its_state_stays_in_xla(mix):
    with pytest.raises(CannotDraft):
        drafts(lambda x, h: lax.scan(lambda h, x_t: (mix(h) + x_t, h), h, x), drawn((40, 128, 128), (128, 128)))


def test_a_cpu_gets_neither_form():
    for function, inputs in (attention(retention), HEADS), (selective_scan, drawn(*LOOPS["a selective scan"][1])):
        reference = TracedReference([jax.make_jaxpr(function)(*inputs)], list("abcde"[: len(inputs)]))
        assert draft(reference, Cpu(64))[0].summary.endswith(("matmul over whole rows", "rowwise"))
