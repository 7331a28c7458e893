"""The losses that transformers' models compute from `labels`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from maxagent.migration.emitted.support.nn.ctc import ctc_loss
from maxagent.migration.emitted.support.nn.losses import binary_cross_entropy_with_logits, cross_entropy


def _row_loss(
    logits: jax.Array, labels: Any, *args: Any, num_items_in_batch: Any = None, ignore_index: int = -100, **options: Any
) -> jax.Array:
    rows, reduction = logits.reshape(-1, logits.shape[-1]), "mean" if num_items_in_batch is None else "sum"
    loss = cross_entropy(rows, labels.ravel(), ignore_index=ignore_index, reduction=reduction)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _token_loss(logits: jax.Array, labels: Any, *args: Any, **options: Any) -> jax.Array:
    return _row_loss(logits.astype(jnp.float32), labels, **options)


def _next_token_loss(logits: jax.Array, labels: Any, *args: Any, shift_labels: Any = None, **options: Any) -> jax.Array:
    if shift_labels is None:
        shift_labels = jnp.roll(labels, -1, axis=-1).at[..., -1].set(options.get("ignore_index", -100))
    return _token_loss(logits, shift_labels, **options)


def _sequence_loss(labels: Any, pooled_logits: jax.Array, config: Any, **options: Any) -> jax.Array:
    kind = config.problem_type
    if kind == "regression" or (kind is None and config.num_labels == 1):
        return jnp.square(pooled_logits.squeeze() - labels.squeeze()).mean()
    if kind == "single_label_classification" or (kind is None and jnp.issubdtype(labels.dtype, jnp.integer)):
        return _row_loss(pooled_logits, labels, num_items_in_batch=options.get("num_items_in_batch"))
    return binary_cross_entropy_with_logits(pooled_logits, labels)


def _span_loss(start_logits: Any, end_logits: Any, start_positions: Any, end_positions: Any, **options: Any) -> Any:
    """The mean loss of an answer's start and end. An answer outside the text is ignored."""
    length = start_logits.shape[1]
    pairs = (start_logits, start_positions), (end_logits, end_positions)
    return sum(_row_loss(logits, places.clip(0, length), ignore_index=length) for logits, places in pairs) / 2


def _alignment_loss(
    logits: jax.Array,
    labels: Any,
    logit_lengths: Any,
    blank_token_id: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    ignore_index: int = -100,
    **options: Any,
) -> jax.Array:
    """The CTC loss of `[batch, frames, classes]`. Labels that are ignored or blank drop out, wherever they stand."""
    is_padding = (labels == ignore_index) | (labels == blank_token_id)
    targets = jnp.take_along_axis(labels, jnp.argsort(is_padding, -1), -1)
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32)).swapaxes(0, 1)
    return ctc_loss(log_probs, targets, logit_lengths, (~is_padding).sum(-1), blank_token_id, reduction, zero_infinity)


def _loss_for(class_name: str) -> Callable[..., jax.Array]:
    """The loss for a model's task, which ends its class's name as in `BertForMaskedLM`."""
    task = class_name.rpartition("For")[2]
    if task in ("MaskedLM", "TokenClassification"):
        return _token_loss
    if task.endswith("Classification"):
        return _sequence_loss
    if task == "QuestionAnswering":
        return _span_loss
    if task.endswith("CTC"):
        return _alignment_loss
    if task.endswith(("Segmentation", "Detection", "RNNT", "TDT")):
        raise NotImplementedError(f"The loss of {class_name} was not translated to JAX")
    return _next_token_loss
