"""Drafts of attention over pages, run through XLA against their references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreted_drafts import assert_same, drafts, drawn, traced

from maxagent.judge.worker.analysis.summary import summarise
from maxagent.kernels.workloads.paged_attention.reference import workload as built_in

PAGES, PAGE_SIZE, SLOTS, WIDTH = 9, 8, 5, 16
ROOM = SLOTS * PAGE_SIZE
BLOCKS = {"BLOCK_N": 2 * PAGE_SIZE}  # They do not divide a row of the table.
# It repeats pages, counts from the end, and points past the cache.
TABLE = np.array([[3, 1, 8, 0, 2], [7, 7, -1, 4, 50], [5, 6, 2, -40, 1]], np.int32)


def drafted(function, inputs):
    return drafts(function, inputs)[0]


def assert_one_kernel(function, inputs, tolerance=1e-5, **knobs):
    kernel_draft = drafted(function, inputs)
    assert kernel_draft.summary == "paged_attention"
    assert_same(kernel_draft.source, function, inputs, tolerance=tolerance, **BLOCKS, **knobs)


def attend(queries, keys, values, visible, bias=0):
    """`queries` are [row, head, feature], and the others [page, position, key head, feature]."""
    group = queries.shape[1] // keys.shape[2]
    keys, values = (pages.reshape(-1, *pages.shape[2:]).repeat(group, axis=1) for pages in (keys, values))
    scores = jnp.einsum("qhd,khd->hqk", queries, keys) * queries.shape[2] ** -0.5 + bias
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.where(visible, scores, -1e30)), values)


def decode(queries, keys, values, lengths, table):
    def one_sequence(query, length, pages):
        return attend(query[None], keys[pages], values[pages], jnp.arange(ROOM) < length)

    return jax.vmap(one_sequence)(queries, lengths, table)


def decode_inputs(key_heads, lengths, dtype=np.float32):
    cache = PAGES, PAGE_SIZE, key_heads, WIDTH
    return [*drawn((3, 2 * key_heads, WIDTH), cache, cache, dtype=dtype), np.int32(lengths), TABLE]


def test_decoding_with_an_odd_number_of_packed_heads_and_an_empty_sequence():
    assert_one_kernel(decode, decode_inputs(3, [0, 99, 19], jnp.bfloat16), tolerance=0.03, BUFFERS=3)


def test_the_built_in_reference_whose_softmax_has_two_axes():
    cache = PAGES, 2, PAGE_SIZE, WIDTH
    assert_one_kernel(built_in, [*drawn((3, 4, WIDTH), cache, cache), np.int32([1, 0, 33]), TABLE])


def test_an_unrolled_loop_becomes_one_call():
    def prefill(queries, cache, lengths, table):
        results = []
        for number in range(2):
            rows, columns = lengths[number] - 12 + jnp.arange(12)[:, None], jnp.arange(ROOM)
            bias = jnp.arange(4.0)[:, None, None] / 9 * (columns - rows)
            keys, values = cache[table[number], :, 0::2], cache[table[number], :, 1::2]
            results.append(attend(queries[number], keys, values, (columns <= rows) & (columns > rows - 6), bias))
        return jnp.concatenate(results)

    inputs = [*drawn((2, 12, 4, WIDTH), (PAGES, PAGE_SIZE, 4, WIDTH)), np.int32([38, 9]), TABLE]
    assert_one_kernel(prefill, inputs)


def test_an_attention_does_not_share_a_call_with_one_that_it_needs():
    def twice(queries, *others):
        return decode(decode(queries, *others)[:, 0], *others)

    assert drafted(twice, decode_inputs(2, [1, 2, 3])).summary == "2 × paged_attention"


def test_blocks_past_a_length_are_not_fetched():
    inputs = decode_inputs(2, [1, 17, 16])
    program = summarise(traced(drafted(decode, inputs).source, inputs, **BLOCKS), [None, None, None, *inputs[3:]])
    blocks, pages_per_block, caches = 1 + 2 + 1, 2, 2
    assert (program.copies, program.blind_spots) == (blocks * pages_per_block * caches, set())


NOT_PAGED = {
    "another table for the values": lambda keys, values, pages: (keys[pages], values[pages[::-1]]),
    "zeros for a missing page": lambda *caches, pages: [cache.at[pages].get(mode="fill", fill_value=0) for cache in caches],
    "heads in another order": lambda keys, values, pages: (keys[pages[:, None], :, 1 - jnp.arange(2)].swapaxes(1, 2), values[pages]),
    "part of each page": lambda keys, values, pages: (keys[pages, :4], values[pages, :4]),
}  # fmt: skip


@pytest.mark.parametrize("name", NOT_PAGED)
def test_other_gathers_stay_in_xla(name):
    def function(queries, keys, values, pages):
        return attend(queries, *NOT_PAGED[name](keys, values, pages=pages), visible=True)

    assert "paged" not in drafted(function, [*decode_inputs(2, [])[:3], TABLE[0]]).summary
