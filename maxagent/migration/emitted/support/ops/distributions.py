"""The common distributions of `torch.distributions`. None of them validates its arguments."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.module import make_rngs


def kl_divergence(p: Any, q: Any) -> jax.Array:
    """The Kullback-Leibler divergence between two distributions of one kind."""
    if type(p) is not type(q) or not hasattr(p, "kl_to"):
        raise NotImplementedError(f"kl_divergence from {type(p).__name__} to {type(q).__name__} was not translated")
    return p.kl_to(q)


def _as_floats(*values: Any) -> list[jax.Array]:
    """Arrays of one shape and one floating dtype, from arrays, variables and numbers."""
    arrays = [value[...] if isinstance(value, nnx.Variable) else value for value in values]
    dtype = jnp.result_type(*arrays, float)
    return jnp.broadcast_arrays(*(jnp.asarray(array, dtype) for array in arrays))


class _Distribution:
    """A pytree of its attributes, so that a jitted function can return one, as a policy does."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node_class(cls)

    def tree_flatten(self) -> tuple[Any, Any]:
        settings = {name: value for name, value in vars(self).items() if isinstance(value, int | str)}
        others = {name: value for name, value in vars(self).items() if name not in settings}
        return tuple(others.values()), (tuple(others), tuple(settings.items()))

    @classmethod
    def tree_unflatten(cls, structure: Any, children: Any) -> Self:
        (names, settings), distribution = structure, object.__new__(cls)
        vars(distribution).update([*zip(names, children, strict=True), *settings])
        return distribution


class Normal(_Distribution):
    """A normal distribution, like `torch.distributions.Normal`."""

    def __init__(self, loc: Any, scale: Any, validate_args: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        self.loc, self.scale = self.mean, self.stddev = _as_floats(loc, scale)
        self.variance, self._rngs = self.scale**2, rngs

    def rsample(self, sample_shape: Any = ()) -> jax.Array:
        return self.loc + self.scale * make_rngs(self._rngs).normal((*sample_shape, *self.loc.shape))

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return jax.lax.stop_gradient(self.rsample(sample_shape))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(value, self.loc, self.scale)

    def cdf(self, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.cdf(value, self.loc, self.scale)

    def entropy(self) -> jax.Array:
        return jnp.log(self.scale) + jnp.log(2 * jnp.pi * jnp.e) / 2

    def kl_to(self, other: Self) -> jax.Array:
        ratio = (self.scale / other.scale) ** 2
        return (ratio + ((self.loc - other.loc) / other.scale) ** 2 - 1 - jnp.log(ratio)) / 2


class Categorical(_Distribution):
    """A distribution over the classes on the last axis, like `torch.distributions.Categorical`."""

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        if logits is None:
            self.probs, tiny = probs / probs.sum(-1, keepdims=True), jnp.finfo(probs.dtype).eps
            self.logits = jnp.log(jnp.clip(self.probs, tiny, 1 - tiny))
        else:
            self.probs, self.logits = jax.nn.softmax(logits[...]), jax.nn.log_softmax(logits[...])
        self._rngs = rngs

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return make_rngs(self._rngs).categorical(self.logits, shape=(*sample_shape, *self.logits.shape[:-1]))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jnp.where(value[..., None] == jnp.arange(self.logits.shape[-1]), self.logits, 0).sum(-1)

    def entropy(self) -> jax.Array:
        return -jnp.sum(self.probs * jnp.where(self.probs > 0, self.logits, 0), axis=-1)

    def kl_to(self, other: Self) -> jax.Array:
        terms = self.probs * jnp.where((self.probs > 0) & (other.probs > 0), self.logits - other.logits, 0)
        return jnp.where((self.probs > 0) & (other.probs == 0), jnp.inf, terms).sum(-1)


class OneHotCategorical(Categorical):
    """A categorical distribution whose values are one-hot rows."""

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return jax.nn.one_hot(super().sample(sample_shape), self.probs.shape[-1], dtype=self.probs.dtype)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return super().log_prob(value.argmax(-1))


class Bernoulli(_Distribution):
    """A distribution over 0 and 1, like `torch.distributions.Bernoulli`."""

    def __init__(
        self, probs: Any = None, logits: Any = None, validate_args: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        if logits is None:
            (self.probs,) = _as_floats(probs)
            tiny = jnp.finfo(self.probs.dtype).eps
            self.logits = jax.scipy.special.logit(jnp.clip(self.probs, tiny, 1 - tiny))
        else:
            (self.logits,) = _as_floats(logits)
            self.probs = jax.nn.sigmoid(self.logits)
        self.mean, self.variance, self._rngs = self.probs, self.probs * (1 - self.probs), rngs

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        shape = (*sample_shape, *self.probs.shape)
        return make_rngs(self._rngs).bernoulli(self.probs, shape).astype(self.probs.dtype)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return value * jax.nn.log_sigmoid(self.logits) + (1 - value) * jax.nn.log_sigmoid(-self.logits)

    def entropy(self) -> jax.Array:
        return -self.log_prob(self.probs)

    def kl_to(self, other: Self) -> jax.Array:
        is_impossible = ((other.probs == 0) & (self.probs > 0)) | ((other.probs == 1) & (self.probs < 1))
        return jnp.where(is_impossible, jnp.inf, self.log_prob(self.probs) - other.log_prob(self.probs))


class Uniform(_Distribution):
    """A uniform distribution from `low` up to `high`, like `torch.distributions.Uniform`."""

    def __init__(self, low: Any, high: Any, validate_args: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        self.low, self.high = _as_floats(low, high)
        self.mean, self.variance, self._rngs = (self.low + self.high) / 2, (self.high - self.low) ** 2 / 12, rngs

    def rsample(self, sample_shape: Any = ()) -> jax.Array:
        shape = (*sample_shape, *self.low.shape)
        return self.low + (self.high - self.low) * make_rngs(self._rngs).uniform(shape, self.low.dtype)

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return jax.lax.stop_gradient(self.rsample(sample_shape))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jnp.where((self.low <= value) & (value < self.high), 0, -jnp.inf) - self.entropy()

    def cdf(self, value: jax.Array) -> jax.Array:
        return jnp.clip((value - self.low) / (self.high - self.low), 0, 1)

    def entropy(self) -> jax.Array:
        return jnp.log(self.high - self.low)


class Gamma(_Distribution):
    """A gamma distribution, like `torch.distributions.Gamma`."""

    def __init__(
        self, concentration: Any, rate: Any, validate_args: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        self.concentration, self.rate = _as_floats(concentration, rate)
        self.mean, self.variance, self._rngs = self.concentration / self.rate, self.concentration / self.rate**2, rngs

    def rsample(self, sample_shape: Any = ()) -> jax.Array:
        draws = make_rngs(self._rngs).gamma(self.concentration, (*sample_shape, *self.rate.shape), self.rate.dtype)
        return jnp.maximum(draws / self.rate, jnp.finfo(draws.dtype).tiny)

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return jax.lax.stop_gradient(self.rsample(sample_shape))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.gamma.logpdf(value, self.concentration, scale=1 / self.rate)

    def entropy(self) -> jax.Array:
        shape, special = self.concentration, jax.scipy.special
        return shape - jnp.log(self.rate) + special.gammaln(shape) + (1 - shape) * special.digamma(shape)


class Beta(_Distribution):
    """A beta distribution, like `torch.distributions.Beta`."""

    def __init__(
        self, concentration1: Any, concentration0: Any, validate_args: Any = None, *, rngs: nnx.Rngs | None = None
    ) -> None:
        self.concentration1, self.concentration0 = ones, zeros = _as_floats(concentration1, concentration0)
        self.mean, self._rngs = ones / (ones + zeros), rngs
        self.variance = self.mean * (1 - self.mean) / (ones + zeros + 1)

    def rsample(self, sample_shape: Any = ()) -> jax.Array:
        shape = (*sample_shape, *self.mean.shape)
        return make_rngs(self._rngs).beta(self.concentration1, self.concentration0, shape, self.mean.dtype)

    def sample(self, sample_shape: Any = ()) -> jax.Array:
        return jax.lax.stop_gradient(self.rsample(sample_shape))

    def log_prob(self, value: jax.Array) -> jax.Array:
        return jax.scipy.stats.beta.logpdf(value, self.concentration1, self.concentration0)

    def entropy(self) -> jax.Array:
        ones, zeros, digamma = self.concentration1, self.concentration0, jax.scipy.special.digamma
        own_terms = (ones - 1) * digamma(ones) + (zeros - 1) * digamma(zeros)
        return jax.scipy.special.betaln(ones, zeros) - own_terms + (ones + zeros - 2) * digamma(ones + zeros)


class Independent(_Distribution):
    """A distribution whose last axes are those of one event, like `torch.distributions.Independent`."""

    def __init__(self, base_distribution: Any, reinterpreted_batch_ndims: int, validate_args: Any = None) -> None:
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims

    def __getattr__(self, name: str) -> Any:
        if name in ("sample", "rsample", "mean", "variance", "stddev"):
            return getattr(self.base_dist, name)
        raise AttributeError(name)

    def log_prob(self, value: jax.Array) -> jax.Array:
        return self._summed(self.base_dist.log_prob(value))

    def entropy(self) -> jax.Array:
        return self._summed(self.base_dist.entropy())

    def kl_to(self, other: Self) -> jax.Array:
        if self.reinterpreted_batch_ndims != other.reinterpreted_batch_ndims:
            raise NotImplementedError("kl_divergence needs events with the same number of axes")
        return self._summed(kl_divergence(self.base_dist, other.base_dist))

    def _summed(self, values: jax.Array) -> jax.Array:
        return values.sum(tuple(range(-self.reinterpreted_batch_ndims, 0)))
