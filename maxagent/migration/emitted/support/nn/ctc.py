"""The loss of connectionist temporal classification."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_float32
from maxagent.migration.emitted.support.nn.losses import _Loss, _reduced

# The logarithm of no chance. With minus infinity, the gradients would be NaN.
_NO_CHANCE = -1e30


def _log_chance_of_alignments(log_probs: jax.Array, labels: jax.Array, frames: Any, count: Any, blank: int) -> Any:
    """Of all ways in which the first `frames` rows of `[time, classes]` spell the first `count` labels."""
    labels = jnp.where(jnp.arange(len(labels)) < count, labels, blank)
    # An alignment walks along the labels, with a blank before, between and after them.
    states = jnp.full(2 * len(labels) + 1, blank).at[1::2].set(labels)
    may_skip_blank = states != jnp.roll(states, 2)
    emissions = log_probs.at[:, states].get(mode="fill", wrap_negative_indices=False)

    def advance(chances: jax.Array, frame: Any) -> tuple[jax.Array, None]:
        time, emitted = frame
        before = jnp.pad(chances, (2, 0), constant_values=_NO_CHANCE)
        ways = jnp.stack([chances, before[1:-1], jnp.where(may_skip_blank, before[:-2], _NO_CHANCE)])
        advanced = jnp.maximum(jax.nn.logsumexp(ways, axis=0) + emitted, _NO_CHANCE)
        return jnp.where(time < frames, advanced, chances), None

    start = jnp.full(len(states), _NO_CHANCE, log_probs.dtype).at[0].set(0)
    chances, _ = jax.lax.scan(advance, start, (jnp.arange(len(log_probs)), emissions))
    is_end = jnp.isin(jnp.arange(len(states)), jnp.stack([2 * count - 1, 2 * count]))
    return jax.nn.logsumexp(jnp.where(is_end, chances, _NO_CHANCE))


@_autocasts(autocast_float32)
def ctc_loss(
    log_probs: jax.Array,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> jax.Array:
    """The loss of `[time, batch, classes]`, for targets that are padded to `[batch, length]` or joined end to end."""
    time, batch_shape = len(log_probs), log_probs.shape[1:-1]
    log_probs = jnp.maximum(log_probs.reshape(time, -1, log_probs.shape[-1]), _NO_CHANCE)
    frames, counts, targets = jnp.asarray(input_lengths).ravel(), jnp.asarray(target_lengths).ravel(), targets[...]
    if not isinstance(frames, jax.core.Tracer) and np.asarray(frames).max() > time:
        raise ValueError(f"input_lengths go up to {np.max(frames)}, but log_probs has only {time} frames.")
    if targets.ndim == 1:  # No more labels than frames can be spelled.
        targets = targets[(counts.cumsum() - counts)[:, None] + jnp.arange(min(len(targets), time))]
    chances = jax.vmap(_log_chance_of_alignments, (1, 0, 0, 0, None))(log_probs, targets, frames, counts, blank)
    # PyTorch's gradient has the probabilities added to it, which a log_softmax before this takes out again.
    mass = jnp.exp(log_probs).sum((0, 2), where=(jnp.arange(time)[:, None] < frames)[..., None])
    losses = mass - jax.lax.stop_gradient(mass) - chances
    losses = jnp.where(chances < _NO_CHANCE / 2, 0 if zero_infinity else jnp.inf, losses)
    losses = losses / jnp.maximum(counts, 1) if reduction == "mean" else losses
    return _reduced(losses.reshape(batch_shape), None, None, reduction)


class CTCLoss(_Loss):
    """The loss of a sequence of labels, over all its alignments to a longer sequence of frames."""

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False, *, rngs: nnx.Rngs | None = None
    ) -> None:
        super().__init__(reduction=reduction)
        self.blank, self.zero_infinity = blank, zero_infinity

    def __call__(self, log_probs: jax.Array, targets: Any, input_lengths: Any, target_lengths: Any) -> jax.Array:
        options = self.blank, self.reduction, self.zero_infinity
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *options)
