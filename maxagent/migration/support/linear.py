"""Linear layers and embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.support.initialisers import _reset_by_fan_in, init_normal, init_uniform
from maxagent.migration.support.module import FrozenParam, Module, make_rngs


def linear(input: jax.Array, weight: Any, bias: Any = None) -> jax.Array:
    output = jnp.inner(input, weight)
    return output if bias is None else output + bias


class Linear(Module):
    """`weight` is `[out_features, in_features]`."""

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
    output = jnp.einsum("...i,oij,...j->...o", input1, weight[...], input2[...])
    return output if bias is None else output + bias


class Bilinear(Module):
    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = nnx.Param(jnp.zeros((out_features, in1_features, in2_features)))
        self.bias = nnx.Param(jnp.zeros(out_features)) if bias else None
        self.reset_parameters(rngs=make_rngs(rngs))

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        for parameter in self.parameters():
            init_uniform(parameter, -(self.in1_features**-0.5), self.in1_features**-0.5, rngs=rngs)

    def __call__(self, input1: jax.Array, input2: jax.Array) -> jax.Array:
        return bilinear(input1, input2, self.weight, self.bias)


def embedding(input: jax.Array, weight: Any, padding_idx: int | None = None) -> jax.Array:
    """An index out of range gives NaN, where plain indexing would quietly clamp it."""
    rows = jnp.take(weight[...], input, axis=0)
    if padding_idx is None:
        return rows
    return jnp.where((input == padding_idx % len(weight))[..., None], jax.lax.stop_gradient(rows), rows)


class Embedding(Module):
    """`sparse` only chose how PyTorch stored the gradient."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
        device: Any = None,
        dtype: Any = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self.weight: Any = nnx.Param(jnp.zeros((num_embeddings, embedding_dim), dtype))
        self.reset_parameters(rngs=make_rngs(rngs))

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None) -> "Embedding":
        layer = cls(len(embeddings), embeddings.shape[1], padding_idx)
        layer.weight = (FrozenParam if freeze else nnx.Param)(jnp.asarray(embeddings))
        return layer

    def reset_parameters(self, *, rngs: nnx.Rngs | None = None) -> None:
        init_normal(self.weight, rngs=rngs)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def __call__(self, input: jax.Array) -> jax.Array:
        return embedding(input, self.weight, self.padding_idx)
