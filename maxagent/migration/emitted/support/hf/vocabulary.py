"""Changing the number of tokens that a model's embeddings and head have rows for."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.explicit_axes import _gathered
from maxagent.migration.emitted.support.nn.linear import Embedding, Linear

# New rows get this share of the old rows' covariance, which is just enough to tell them apart.
_SHARE_OF_COVARIANCE = 1e-9


def _rows_near_the_mean(rows: jax.Array, count: int, rngs: nnx.Rngs) -> jax.Array:
    rows = rows.astype(jnp.float32)
    mixtures = rngs.normal((count, len(rows))) * (_SHARE_OF_COVARIANCE / len(rows)) ** 0.5
    return rows.mean(0) + mixtures @ (rows - rows.mean(0))


def _resize_layer(model: Any, layer: Any, size: int, uses_mean: bool, rngs: nnx.Rngs) -> None:
    """Give an embedding or a head `size` rows. Its variables stay the same objects, so what is tied stays tied."""
    if not isinstance(layer, Embedding | Linear):
        raise TypeError(f"Only an Embedding or a Linear can be resized, and this model has a {type(layer).__name__}.")
    added, width = max(size - layer.weight.shape[0], 0), layer.weight.shape[1]
    drawn = None
    if added and not uses_mean:
        drawn = Embedding(added, width, rngs=rngs) if isinstance(layer, Embedding) else Linear(width, added, rngs=rngs)
        model._init_weights(drawn, rngs=rngs)
    for name in ("weight", "bias"):
        if (variable := getattr(layer, name, None)) is None or variable.shape[0] == size:
            continue
        rows = _gathered(variable[...])
        if not added:  # The bias of a head that is tied to the embeddings grows by zeros.
            new = jnp.zeros((max(size - len(rows), 0), *rows.shape[1:]))
        else:
            new = _rows_near_the_mean(rows, added, rngs) if drawn is None else getattr(drawn, name)[...]
        variable.set_value(jnp.concatenate([rows[:size], new.astype(rows.dtype)]))


def _resize_vocabulary(model: Any, size: int, uses_mean: bool, rngs: nnx.Rngs) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [layer for layer in (embeddings, head) if layer is not None]
    for layer in layers:
        _resize_layer(model, layer, size, uses_mean, rngs)
    for module in model.modules():
        if not any(vars(module).get("weight") is layer.weight for layer in layers):
            continue
        if isinstance(module, Linear):
            module.out_features = size
        elif isinstance(module, Embedding):
            module.num_embeddings = size
            module.padding_idx = module.padding_idx if (module.padding_idx or 0) < size else None
    # A model's own setters may hand the layers, or parts of them, to other places.
    model.set_input_embeddings(embeddings)
    if head is not None:
        model.set_output_embeddings(head)
    model.config.get_text_config().vocab_size = model.vocab_size = size
