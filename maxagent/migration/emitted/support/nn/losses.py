"""Losses. `size_average` and `reduce` are PyTorch's older way to give a `reduction`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.dtypes.autocast import _autocasts, autocast_float32
from maxagent.migration.emitted.support.dtypes.promotion import strong, weak
from maxagent.migration.emitted.support.dtypes.widening import _widened
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.nn.distances import pairwise_distance


def reduction_name(size_average: bool | None, reduce: bool | None, reduction: str = "mean") -> str:
    """The reduction to use. `size_average` and `reduce` are PyTorch's older way to give one, and win."""
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def _reduced(losses: jax.Array, size_average: bool | None, reduce: bool | None, reduction: str) -> jax.Array:
    name = reduction_name(size_average, reduce, reduction)
    if name not in ("none", "sum", "mean", "elementwise_mean"):
        raise ValueError(f"{name!r} is not a reduction. Use 'none', 'mean' or 'sum', or for kl_div 'batchmean'.")
    if name == "sum":
        return losses.sum(dtype=jnp.int32 if losses.dtype == jnp.uint8 else None)
    return losses if name == "none" else losses.mean()


def _operands(*arrays: Any) -> list[Any]:
    """The arguments as arrays, of which a 0-d one leaves the dtype to any that has axes."""
    values = [jnp.asarray(array) for array in arrays]
    return list(map(weak, values)) if any(value.ndim for value in values) else values


def _magnitude(difference: jax.Array) -> jax.Array:
    """Like `jnp.abs`, with a gradient of zero at zero."""
    return jnp.where(difference == 0, 0, jnp.abs(difference))


def _hinge(excess: jax.Array) -> jax.Array:
    """Like `jax.nn.relu`, with a gradient of one at zero."""
    return jnp.where(excess < 0, 0, excess).astype(excess.dtype)


@_autocasts(autocast_float32)
def mse_loss(
    input: jax.Array, target: Any, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> jax.Array:
    return _reduced(jnp.square(input - target), size_average, reduce, reduction)


@_autocasts(autocast_float32)
def l1_loss(
    input: jax.Array, target: Any, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> jax.Array:
    return _reduced(_magnitude(input - target), size_average, reduce, reduction)


@_autocasts(autocast_float32)
def smooth_l1_loss(
    input: jax.Array,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> jax.Array:
    distance = _magnitude(input - target)
    near = jnp.where(distance < beta, distance, 0)
    losses = jnp.where(distance < beta, near**2 / (2 * beta), distance - beta / 2) if beta else distance
    return _reduced(losses, size_average, reduce, reduction)


@_autocasts(autocast_float32)
def huber_loss(input: jax.Array, target: Any, reduction: str = "mean", delta: float = 1.0) -> jax.Array:
    if delta <= 0:
        raise ValueError(f"delta must be positive, and is {delta}")
    losses = smooth_l1_loss(_widened(input), target, reduction=reduction, beta=delta)
    return (delta * losses).astype(input.dtype)


@_autocasts(autocast_float32)
def nll_loss(
    input: jax.Array,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    """The loss for log-probabilities `[batch, classes, ...]` and class indices `[batch, ...]`."""
    return _class_loss(input, target, weight, ignore_index, reduction_name(size_average, reduce, reduction), 0.0)


@_autocasts(autocast_float32)
def cross_entropy(
    input: jax.Array,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> jax.Array:
    """The loss for logits `[batch, classes, ...]`, and class indices `[batch, ...]` or probabilities."""
    log_probabilities = jax.nn.log_softmax(input, axis=min(1, input.ndim - 1))
    reduction = reduction_name(size_average, reduce, reduction)
    return _class_loss(log_probabilities, target, weight, ignore_index, reduction, label_smoothing)


def _class_loss(
    log_probabilities: jax.Array, target: Any, weight: Any, ignore_index: int, reduction: str, smoothing: float
) -> jax.Array:
    costs = -jnp.moveaxis(log_probabilities, min(1, log_probabilities.ndim - 1), -1)
    weights = jnp.ones(costs.shape[-1], costs.dtype) if weight is None else weight[...]
    if weights.shape != costs.shape[-1:]:
        raise ValueError(f"There are {costs.shape[-1]} classes, and their weights have the shape {weights.shape}")
    if jnp.issubdtype(target.dtype, jnp.floating):
        shares = jnp.moveaxis(target, min(1, target.ndim - 1), -1) * (1 - smoothing) + smoothing / len(weights)
        return _reduced(jnp.sum(costs * weights * shares, axis=-1), None, None, reduction)
    if target.shape != costs.shape[:-1] and not (costs.ndim == 1 and target.size == 1):
        raise ValueError(
            f"For an input of {log_probabilities.shape}, labels must be {costs.shape[:-1]}, not {target.shape}"
        )
    labels = target.reshape(costs.shape[:-1]).astype(jnp.promote_types(target.dtype, jnp.int32))
    counted = labels != ignore_index
    labels = jnp.where(counted, labels, 0)
    # A label that is no class gets a weight of NaN, which reaches the loss and its gradient.
    label_weights = jnp.where(counted, weights.at[labels].get(mode="fill", wrap_negative_indices=False), 0)
    losses = jnp.take_along_axis(costs, labels[..., None], axis=-1, mode="clip")[..., 0] * label_weights
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * jnp.mean(costs * weights, axis=-1)
    losses = jnp.where(counted, losses, 0)
    if reduction == "mean":
        return (_widened(losses).sum() / _widened(label_weights).sum()).astype(losses.dtype)
    return _reduced(losses, None, None, reduction)


def _bernoulli_loss(probability: jax.Array, target: jax.Array) -> jax.Array:
    """Binary cross-entropy whose logarithms stop at -100. Either argument outside [0, 1] gives NaN."""
    hit, miss = jnp.maximum(jnp.log(probability), -100), jnp.maximum(jnp.log1p(-probability), -100)
    return jnp.where((target < 0) | (target > 1), jnp.nan, (target - 1) * miss - target * hit)


def _bernoulli_loss_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    probability, target = primals
    slope = (probability - target) / jnp.maximum(probability * (1 - probability), 1e-12)
    return _bernoulli_loss(*primals), slope * tangents[0] - jax.scipy.special.logit(probability) * tangents[1]


@_autocasts(autocast_float32)
def binary_cross_entropy(
    input: jax.Array,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    loss = jax.custom_jvp(_bernoulli_loss)
    loss.defjvp(_bernoulli_loss_jvp)
    losses = loss(_widened(input), _widened(target[...]))
    return _reduced(losses if weight is None else losses * weight, size_average, reduce, reduction).astype(input.dtype)


@_autocasts(autocast_float32)
def binary_cross_entropy_with_logits(
    input: jax.Array,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> jax.Array:
    positives = target if pos_weight is None else target * pos_weight
    losses = positives * jax.nn.softplus(-input) + (1 - target) * jax.nn.softplus(input)
    return _reduced(losses if weight is None else losses * weight, size_average, reduce, reduction).astype(target.dtype)


def multilabel_soft_margin_loss(
    input: jax.Array,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    input, target = _operands(input, target)
    losses = target * jax.nn.softplus(-input) + (1 - target) * jax.nn.softplus(input)
    return _reduced((losses if weight is None else losses * weight).mean(axis=-1), size_average, reduce, reduction)


@_autocasts(autocast_float32)
def soft_margin_loss(
    input: jax.Array, target: Any, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> jax.Array:
    return _reduced(jax.nn.softplus(-input * target), size_average, reduce, reduction).astype(input.dtype)


@_autocasts(autocast_float32)
def kl_div(
    input: jax.Array,
    target: Any,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> jax.Array:
    input, target = _operands(input, target)
    losses = (
        jnp.exp(target) * (target - input) if log_target else jax.scipy.special.xlogy(target, target) - target * input
    )
    if reduction_name(size_average, reduce, reduction) == "batchmean":
        return losses.sum() / len(jnp.atleast_1d(input))
    return _reduced(losses, size_average, reduce, reduction)


@_autocasts(autocast_float32)
def margin_ranking_loss(
    input1: jax.Array,
    input2: Any,
    target: Any,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    input1, input2, target = _operands(input1, input2, target)
    return _reduced(_hinge(-target * (input1 - input2) + 1.0 * margin), size_average, reduce, reduction)


@_autocasts(autocast_float32)
def hinge_embedding_loss(
    input: jax.Array,
    target: Any,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    shortfall = _hinge(jnp.asarray(margin, input.dtype) - input)
    losses = jnp.where(target != -1, input, 0) + jnp.where(target != 1, shortfall, 0)
    return _reduced(losses, size_average, reduce, reduction)


@_autocasts(autocast_float32)
def cosine_embedding_loss(
    input1: jax.Array,
    input2: Any,
    target: Any,
    margin: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    first, second = (_widened(array) if array.dtype == jnp.float16 else array for array in (input1, input2))
    squares = strong(jnp.square(first).sum(-1) + 1e-12) * strong(jnp.square(second).sum(-1) + 1e-12)
    dtype = jnp.result_type(strong(1.0 * input1), strong(1.0 * input2))
    cosine = ((first * second).sum(-1) / jnp.sqrt(squares)).astype(dtype)
    losses = jnp.where(target == 1, 1 - cosine, 0) + jnp.where(target == -1, _hinge(cosine - margin), 0)
    return _reduced(losses, size_average, reduce, reduction)


@_autocasts(autocast_float32)
def triplet_margin_loss(
    anchor: jax.Array,
    positive: Any,
    negative: Any,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> jax.Array:
    near, far = pairwise_distance(anchor, positive, p, eps), pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = jnp.minimum(far, pairwise_distance(positive, negative, p, eps))
    return _reduced(_hinge(margin + near - far), size_average, reduce, reduction)


class _Loss(Module):
    """The base of the losses, which holds the `reduction`: "none", "mean" or "sum"."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.reduction = reduction_name(size_average, reduce, reduction)


class _WeightedLoss(_Loss):
    """The base of the losses that have a `weight` for each class or element."""

    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    """The squared error."""

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute error."""

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return l1_loss(input, target, reduction=self.reduction)


class SoftMarginLoss(_Loss):
    """The logistic loss, for targets of 1 and -1."""

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return soft_margin_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(_Loss):
    """An error that is quadratic below `beta`, and has a slope of one above it."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        beta: float = 1.0,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.beta = beta

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class HuberLoss(_Loss):
    """An error that is quadratic below `delta`, and has a slope of `delta` above it."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0, *, rngs: nnx.Rngs | None = None) -> None:
        self.reduction, self.delta = reduction, delta

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return huber_loss(input, target, self.reduction, self.delta)


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence, for an input of log-probabilities."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        log_target: bool = False,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.log_target = log_target

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class BCELoss(_WeightedLoss):
    """Binary cross-entropy, for an input of probabilities."""

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class MultiLabelSoftMarginLoss(_WeightedLoss):
    """Binary cross-entropy of logits `[batch, classes]`, averaged over the classes."""

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return multilabel_soft_margin_loss(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """Binary cross-entropy, for an input of logits."""

    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: Any = None,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.register_buffer("pos_weight", pos_weight)

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class NLLLoss(_WeightedLoss):
    """The loss for log-probabilities `[batch, classes, ...]` and class indices `[batch, ...]`."""

    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index = ignore_index

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class CrossEntropyLoss(_WeightedLoss):
    """The loss for logits `[batch, classes, ...]`, and class indices `[batch, ...]` or probabilities."""

    def __init__(
        self,
        weight: Any = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(weight, size_average, reduce, reduction)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return cross_entropy(
            input, target, self.weight, None, self.ignore_index, None, self.reduction, self.label_smoothing
        )


class _MarginLoss(_Loss):
    """The base of the losses that have a `margin`."""

    def __init__(
        self,
        margin: float = 0.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self.margin = margin


class MarginRankingLoss(_MarginLoss):
    """A hinge that wants the first input higher where the target is 1, and lower where it is -1."""

    def __call__(self, input1: jax.Array, input2: jax.Array, target: jax.Array) -> jax.Array:
        return margin_ranking_loss(input1, input2, target, self.margin, reduction=self.reduction)


class CosineEmbeddingLoss(_MarginLoss):
    """A loss that wants two vectors alike where the target is 1, and unlike where it is -1."""

    def __call__(self, input1: jax.Array, input2: jax.Array, target: jax.Array) -> jax.Array:
        return cosine_embedding_loss(input1, input2, target, self.margin, reduction=self.reduction)


class HingeEmbeddingLoss(_MarginLoss):
    """A loss that wants distances small where the target is 1, and above `margin` where it is -1."""

    def __init__(
        self,
        margin: float = 1.0,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(margin, size_average, reduce, reduction)

    def __call__(self, input: jax.Array, target: jax.Array) -> jax.Array:
        return hinge_embedding_loss(input, target, self.margin, reduction=self.reduction)


class TripletMarginLoss(_MarginLoss):
    """A hinge that wants the anchor nearer to the positive than to the negative, by `margin`."""

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        super().__init__(margin, size_average, reduce, reduction)
        self.p, self.eps, self.swap = p, eps, swap

    def __call__(self, anchor: jax.Array, positive: jax.Array, negative: jax.Array) -> jax.Array:
        return triplet_margin_loss(
            anchor, positive, negative, self.margin, self.p, self.eps, self.swap, reduction=self.reduction
        )
