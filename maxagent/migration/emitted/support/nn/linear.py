"""Linear layers and embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_low
from maxagent.migration.emitted.support.dtypes.widening import _plus_bias
from maxagent.migration.emitted.support.module import FrozenParam, Module, make_rngs
from maxagent.migration.emitted.support.nn.initialisers import _reset_by_fan_in, assign, init_normal, init_uniform
from maxagent.migration.emitted.support.sharding import _as_batch


def _is_under_qwix(layer: Module) -> bool:
    """Whether qwix has adapted this layer. It sees only a whole weight that is a product's second operand."""
    return hasattr(layer, "qwix_path")


def _times_weight(input: jax.Array, weight: Any, contracting: Any, batch: Any = ((), ())) -> jax.Array:
    """A product with a weight, in the form that tools such as qwix intercept. They do not see `@`."""
    dtype = jnp.result_type(input, weight.dtype)
    axes = tuple(contracting[0]), tuple(contracting[1])
    return jax.lax.dot_general(jnp.asarray(input, dtype), jnp.asarray(weight, dtype), (axes, batch))


@_autocasts(autocast_low)
def linear(input: jax.Array, weight: Any, bias: Any = None) -> jax.Array:
    """From `[..., in]` to `[..., out]`, with `weight` of `[out, in]` and `bias` of `[out]`."""
    output = _times_weight(input, weight, ((input.ndim - 1,), (weight.ndim - 1,)))
    return output if bias is None else _plus_bias(output, bias[...])


class Linear(Module):
    """From `[..., in_features]` to `[..., out_features]`. `weight` is `[out_features, in_features]`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.weight = nnx.Param(jnp.zeros((out_features, in_features), dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, dtype)) if bias else None
        self.reset_parameters(rngs=make_rngs(rngs))

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        _reset_by_fan_in(self, rngs)

    def __call__(self, input: jax.Array) -> jax.Array:
        return linear(input, self.weight, self.bias)


def bilinear(input1: jax.Array, input2: Any, weight: Any, bias: Any = None) -> jax.Array:
    """From `[..., in1]` and `[..., in2]` to `[..., out]`, with `weight` of `[out, in1, in2]`."""
    output = jnp.einsum("...oj,...j->...o", _times_weight(input1, weight, ((input1.ndim - 1,), (1,))), input2[...])
    return output if bias is None else output + bias


class Bilinear(Module):
    """From `[..., in1_features]` and `[..., in2_features]` to `[..., out_features]`."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = nnx.Param(jnp.zeros((out_features, in1_features, in2_features), dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, dtype)) if bias else None
        self.reset_parameters(rngs=make_rngs(rngs))

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        for parameter in self.parameters():
            init_uniform(parameter, -(self.in1_features**-0.5), self.in1_features**-0.5, rngs=rngs)

    def __call__(self, input1: jax.Array, input2: jax.Array) -> jax.Array:
        return bilinear(input1, input2, self.weight, self.bias)


def embedding(
    input: jax.Array,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> jax.Array:
    """The rows `[..., size]` of `weight` at the indices `[...]`. An index out of range gives NaN."""
    table, input = weight[...], input[...]
    if max_norm is not None:
        shrunk = _shrink_rows(jax.lax.stop_gradient(table), input, max_norm, norm_type)
        table = assign(weight, shrunk)[...] + (table - jax.lax.stop_gradient(table))
    rows = _as_batch(table.at[input].get(mode="fill", wrap_negative_indices=False))
    if scale_grad_by_freq:
        uses = jnp.bincount(input.ravel(), length=len(table))[input][..., None].astype(rows.dtype)
        rows = jax.lax.stop_gradient(rows) + (rows - jax.lax.stop_gradient(rows)) / uses
    if padding_idx is None:
        return rows
    return jnp.where((input == padding_idx % len(table))[..., None], jax.lax.stop_gradient(rows), rows)


def _shrink_rows(table: jax.Array, used: jax.Array, max_norm: float, norm_type: float) -> jax.Array:
    rows = table[used]
    norms = jnp.linalg.norm(rows, norm_type, axis=-1, keepdims=True)
    return table.at[used].set(jnp.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows))


class Embedding(Module):
    """From indices `[...]` to vectors `[..., embedding_dim]`. `sparse` has no effect here."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Any = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx is {padding_idx}, but there are only {num_embeddings} embeddings")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type, self.scale_grad_by_freq = max_norm, norm_type, scale_grad_by_freq
        table = jnp.zeros((num_embeddings, embedding_dim), dtype) if _weight is None else jnp.asarray(_weight)
        self.weight: Any = (FrozenParam if _freeze else nnx.Param)(table)
        if _weight is None:
            self.reset_parameters(rngs=make_rngs(rngs))

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, *args: Any, **options: Any) -> "Embedding":
        return cls(*embeddings.shape, *args, **{**options, "_weight": embeddings, "_freeze": freeze})

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        init_normal(self.weight, rngs=rngs)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def __call__(self, input: jax.Array) -> jax.Array:
        return embedding(input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)
