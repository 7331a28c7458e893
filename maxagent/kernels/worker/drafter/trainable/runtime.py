"""Attention's backward kernels. A draft stands alone, so those that it calls are copied into it.

`operands` are the query, the key, the value and whatever else enters the scores, each with two axes after its batch
axes. `wanted` numbers those that need a gradient. Each gets one for every batch, even if several batches share it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from maxagent.kernels.worker.drafter.helpers import (
    column_indices,
    dot,
    edge_tiles,
    first_along,
    for_each_head,
    padded_to,
    row_indices,
    rows_per_block,
    spans_to_visit,
)


class AttentionForm(NamedTuple):
    """What sets one attention apart from another."""

    score: Callable[..., jax.Array]  # From products, their rows and columns, `is_masked` and the further operands.
    is_visible: Any  # From rows and columns, if a mask follows from positions.
    locate: Callable[..., list[tuple[Any, ...]]]  # From the batch indices to those of each operand.
    dtypes: tuple[Any, Any]  # In which the keys and the values are multiplied.
    precisions: tuple[Any, Any]


def with_backward(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., jax.Array]:
    """Join the two passes. The gradient of a mask is as large as the scores, so only what is asked for is computed."""

    def saving(*arguments: Any) -> tuple[jax.Array, Any]:
        operands = [argument.value for argument in arguments]
        out, statistics, *unrounded = forward(*operands)
        wanted = dict.fromkeys(number for number, argument in enumerate(arguments) if argument.perturbed)
        return out, (
            operands,
            wanted,
            unrounded[0] if unrounded else out,
            statistics,
        )  # The keys of a dict stay Python's numbers.

    def pull_back(saved: Any, cotangent: Any) -> tuple[Any, ...]:
        operands, wanted, out, statistics = saved
        is_zero = isinstance(cotangent, jax.custom_derivatives.SymbolicZero)
        found = {} if is_zero else backward(operands, list(wanted), [out, statistics, cotangent])
        return tuple(found.get(number) for number in range(len(operands)))

    function = jax.custom_vjp(lambda *operands: forward(*operands)[0])
    function.defvjp(saving, pull_back, symbolic_zeros=True)
    return function


def minus_peak(peak: jax.Array, scores: jax.Array) -> jax.Array:
    """`scores - peak`, alike in both passes: a compiler could otherwise fuse it with a scale, and not round between."""
    return jnp.minimum(scores, peak) - peak


def axis_letters(operands: list[jax.Array]) -> list[str]:
    """Name each operand's last two axes: `m` runs along the queries, `n` along the keys, and `-` along neither."""
    further = [operand.shape[-2:] for operand in operands[3:]]
    return [
        "m-",
        "n-",
        "n-",
        *(("m" if rows > 1 else "-") + ("n" if columns > 1 else "-") for rows, columns in further),
    ]


def per_axis(letters: str, for_queries: Any, for_keys: Any, otherwise: tuple[Any, ...]) -> tuple[Any, ...]:
    """Choose something for each of an operand's last two axes."""
    choices = {"m": for_queries, "n": for_keys}
    return tuple(choices.get(letter, other) for letter, other in zip(letters, otherwise[-2:], strict=True))


def row_terms(out: jax.Array, statistics: jax.Array, cotangent: jax.Array) -> list[jax.Array]:
    """For each row: its largest score, the reciprocal of its sum, its cotangent, and its weights' mean cotangent.

    That mean nearly cancels if one weight is large, so `out` is in float32 and `cotangent` is as products round it.
    """
    mean = (out * cotangent.astype(jnp.float32)).sum(axis=1, keepdims=True)
    return [statistics[:, :1], 1 / statistics[:, 1:], cotangent, mean]


def tile_gradients(
    form: AttentionForm, tiles: list[Any], wanted: list[int], terms: list[Any], where: tuple[Any, ...], is_inside: Any
) -> dict[int, jax.Array]:
    """What a tile of scores adds to each wanted gradient. Those of the key and the value are transposed."""
    (key_dtype, value_dtype), (key_precision, value_precision) = form.dtypes, form.precisions
    peak, reciprocal, cotangent, mean = terms
    query, key, value = tiles[0].astype(key_dtype), tiles[1].astype(key_dtype), tiles[2].astype(value_dtype)

    def score(products: jax.Array, varied: dict[int, jax.Array]) -> jax.Array:
        return form.score(products, *where, *(varied.get(number, tiles[number]) for number in range(3, len(tiles))))

    def without_padding(array: jax.Array) -> jax.Array:
        return array if is_inside is None else jnp.where(is_inside, array, 0)

    products = dot(query, key, transposed=True, precision=key_precision)
    varied = {number: jnp.broadcast_to(jnp.float32(tiles[number]), products.shape) for number in wanted if number > 2}
    scores, pull_back = jax.vjp(score, products, varied)
    weights = without_padding(jnp.exp(minus_peak(peak, scores)) * reciprocal)
    to_weights = dot(cotangent, value, transposed=True, precision=value_precision)
    # Where one score takes all the weight, the difference is nothing but rounding.
    to_scores = jnp.where(weights == 1, 0, weights * (to_weights - mean))
    to_products, to_varied = jax.tree.map(without_padding, pull_back(to_scores))

    gradients = {}
    if 0 in wanted:
        gradients[0] = dot(to_products.astype(key_dtype), key, precision=key_precision)
    if 1 in wanted:
        gradients[1] = dot(query.T, to_products.astype(key_dtype), precision=key_precision)
    if 2 in wanted:
        gradients[2] = dot(cotangent.T, weights.astype(value_dtype), precision=value_precision)
    for number, gradient in to_varied.items():
        for axis, length in enumerate(tiles[number].shape or (1, 1)):
            gradient = gradient.sum(axis=axis, keepdims=True) if length == 1 else gradient
        gradients[number] = gradient
    return gradients


def gradients_on_cpu(
    form: AttentionForm, operands: list[jax.Array], wanted: list[int], saved: list[jax.Array], block_m: int, skips: bool
) -> dict[int, jax.Array]:
    """A block of queries takes all the keys that it sees at once. XLA runs a head's blocks side by side."""
    batches, m, n = saved[0].shape[:-2], operands[0].shape[-2], operands[1].shape[-2]
    block_m = max(block_m, m // 32)  # The loop over blocks is unrolled.
    spans = spans_to_visit(m, n, block_m, block_m, form.is_visible, skips)
    letters = axis_letters(operands)

    def of_head(arrays: list[jax.Array], head: jax.Array) -> list[jax.Array]:
        batch = jnp.unravel_index(head, batches)
        indices = [*form.locate(*batch), batch, batch, batch]
        *inputs, out, statistics, cotangent = (array[index] for array, index in zip(arrays, indices, strict=True))
        all_terms = row_terms(out, statistics, cotangent.astype(form.dtypes[1]))
        parts: dict[int, list[jax.Array]] = {number: [] for number in wanted}
        for i, (start, *_, stop) in enumerate((block_m * spans.T).tolist()):
            rows, columns = slice(i * block_m, min(i * block_m + block_m, m)), slice(start, min(stop, n))
            tiles = [
                array[per_axis(axes, rows, columns, (slice(None),) * 2)]
                for array, axes in zip(inputs, letters, strict=True)
            ]
            where = row_indices(rows.start, rows.stop - rows.start), column_indices(start, columns.stop - start), True
            terms = [term[rows] for term in all_terms]
            for number, part in tile_gradients(form, tiles, wanted, terms, where, None).items():
                unseen = (start, n - columns.stop) if "n" in letters[number] else (0, 0)
                parts[number].append(jnp.pad(part, ((0, 0), unseen)))
        totals = {
            number: jnp.concatenate(arrays) if "m" in letters[number] else functools.reduce(jnp.add, arrays)
            for number, arrays in parts.items()
        }
        return [total.T if number in (1, 2) else total for number, total in totals.items()]

    shapes = [jax.ShapeDtypeStruct(batches + operands[number].shape[-2:], operands[number].dtype) for number in wanted]
    return dict(zip(wanted, for_each_head(of_head, batches, [*operands, *saved], shapes), strict=True))


def gradients_on_tpu(
    form: AttentionForm,
    operands: list[jax.Array],
    wanted: list[int],
    saved: list[jax.Array],
    block: tuple[int, int],
    skips: bool,
    vmem_limit_bytes: int,
) -> dict[int, jax.Array]:
    """A block of queries walks the keys. A head's keys, values and their gradients stay in VMEM meanwhile."""
    batches, m, n = saved[0].shape[:-2], operands[0].shape[-2], operands[1].shape[-2]
    block_m, block_n = rows_per_block(block[0], m), min(block[1], n + -n % 128)
    row_blocks, padded_n = pl.cdiv(m, block_m), n + -n % block_n
    spans = spans_to_visit(m, n, block_m, block_n, form.is_visible, skips)
    arrays, letters = [*operands, *saved], [*axis_letters(operands), "m-", "m-", "m-"]
    whole = slice(None), slice(None)

    def kernel(spans_ref: Any, input_refs: list[Any], gradient_refs: dict[int, Any], totals: dict[int, Any]) -> None:
        i = pl.program_id(len(batches))
        out, statistics, cotangent = (ref[...] for ref in input_refs[len(operands) :])
        rows_left = m - i * block_m if m % block_m else None
        query, cotangent = (first_along(array, 0, rows_left) for array in (input_refs[0][...], cotangent))
        cotangent = cotangent.astype(form.dtypes[1])
        if cotangent.dtype == jnp.float32:  # A product rounds it, by as much as the precision in force allows.
            identity = row_indices(0, out.shape[1]) == column_indices(0, out.shape[1])
            cotangent = dot(cotangent, jnp.float32(identity), precision=form.precisions[1])
        all_terms = row_terms(out, statistics, cotangent)

        def attend(top: int, bottom: int, columns: Any, is_masked: bool) -> None:
            rows = pl.ds(top, bottom - top)
            tiles = [query[top:bottom]]
            for ref, axes in zip(input_refs[1 : len(operands)], letters[1:], strict=False):
                tiles.append(ref[0, 0] if ref.shape == (1, 1) else ref[per_axis(axes, rows, columns, whole)])
            where = row_indices(i * block_m + top, bottom - top), column_indices(columns.start, columns.size), is_masked
            has_padding = m % block_m or (is_masked and padded_n > n)
            is_inside = (where[0] < m) & (where[1] < n) if has_padding else None
            terms = [term[top:bottom] for term in all_terms]
            for number, part in tile_gradients(form, tiles, wanted, terms, where, is_inside).items():
                totals[number][per_axis("-n" if number in (1, 2) else letters[number], rows, columns, whole)] += part

        def visit(tiles: list[tuple[int, int, int, int]], is_masked: bool, j: jax.Array) -> None:
            for top, bottom, start, stop in tiles:
                if start < stop:
                    attend(top, bottom, pl.ds(pl.multiple_of(j * block_n + start, 128), stop - start), is_masked)

        def clear(number: int) -> None:
            totals[number][...] = jnp.zeros(totals[number].shape, jnp.float32)

        def store(number: int) -> None:
            total = totals[number][...].T if number in (1, 2) else totals[number][...]
            gradient_refs[number][...] = total.astype(gradient_refs[number].dtype)

        for number in wanted:
            pl.when("m" in letters[number] or i == 0)(functools.partial(clear, number))
        for span, is_masked in enumerate((True, False, True)):
            if (spans[span] < spans[span + 1]).any():
                tiles = [(0, block_m, 0, block_n)]
                if is_masked and skips:
                    tiles = edge_tiles(m, n, block_m, block_n, form.is_visible, spans[span : span + 2])
                pl.loop(spans_ref[span, i], spans_ref[span + 1, i])(functools.partial(visit, tiles, is_masked))
        for number in wanted:
            pl.when("m" in letters[number] or i == row_blocks - 1)(functools.partial(store, number))

    def block_shape(number: int) -> tuple[int, ...]:
        return per_axis(letters[number], block_m, padded_n, arrays[number].shape)

    def spec(number: int, is_operand: bool) -> pl.BlockSpec:
        def index(*step: Any) -> tuple[Any, ...]:
            *batch, i, _ = step
            return *(form.locate(*batch)[number] if is_operand else batch), i if "m" in letters[number] else 0, 0

        batch_rank = arrays[number].ndim - 2 if is_operand else len(batches)
        return pl.BlockSpec((None,) * batch_rank + block_shape(number), index)

    padded = [
        padded_to(padded_n, array, axes.index("n") - 2) if "n" in axes else array
        for array, axes in zip(arrays, letters, strict=True)
    ]
    total_shapes = {number: block_shape(number)[:: -1 if number in (1, 2) else 1] for number in wanted}
    semantics: Any = *["parallel"] * len(batches), "arbitrary"
    scratch: Any = {number: pltpu.VMEM(shape, jnp.float32) for number, shape in total_shapes.items()}
    (gradients,) = pl.pallas_call(
        kernel,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(*batches, row_blocks),
            in_specs=[[spec(number, is_operand=number < len(operands)) for number in range(len(arrays))]],
            out_specs=[{number: spec(number, is_operand=False) for number in wanted}],
            scratch_shapes=[scratch],
        ),
        out_shape=[
            {
                number: jax.ShapeDtypeStruct(batches + padded[number].shape[-2:], padded[number].dtype)
                for number in wanted
            }
        ],
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=vmem_limit_bytes),
    )(spans, padded)
    return {number: gradients[number][..., : arrays[number].shape[-2], : arrays[number].shape[-1]] for number in wanted}


def summed_over_sharers(gradient: jax.Array, lengths: tuple[int, ...], kept: tuple[int, ...]) -> jax.Array:
    """Split the batch axes into `lengths`, and add up all but the `kept` ones, which then come in that order."""
    gradient = gradient.reshape(lengths + gradient.shape[-2:])
    gradient = jnp.moveaxis(gradient, kept, range(len(kept)))
    return gradient.sum(axis=range(len(kept), len(lengths)))
