"""Loss scaling, which keeps small gradients from rounding to zero in float16."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.optim.backward import _with_grads, grad_of, set_grad


@jax.jit
def _unscaled(grads: list[jax.Array], scale: jax.Array) -> tuple[list[jax.Array], jax.Array]:
    """The gradients divided by `scale`, and whether all of them are finite."""
    is_finite = jnp.array([jnp.isfinite(grad).all() for grad in grads], bool).all()
    return [(grad / scale).astype(grad.dtype) for grad in grads], is_finite


class GradScaler(nnx.Pytree):
    """Scales the loss. A step whose gradients overflow is skipped and shrinks the scale, and good steps grow it."""

    def __init__(
        self,
        device: Any = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._enabled = bool(enabled) and (device == "cpu" or jax.default_backend() != "cpu")
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval
        self._scale, self._good_steps = nnx.Variable(jnp.float32(init_scale)), nnx.Variable(jnp.int32(0))
        self._is_finite: dict[int, bool] = {}  # By the id of each optimiser that was unscaled since `update`.

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        return jax.tree.map(lambda output: output * self._scale[...], outputs)

    def unscale_(self, optimizer: Any) -> None:
        if not self._enabled:
            return
        if id(optimizer) in self._is_finite:
            raise RuntimeError("This optimiser's gradients are already unscaled. Call update() after each step.")
        parameters = _with_grads([parameter for group in optimizer.param_groups for parameter in group["params"]])
        grads, is_finite = _unscaled(list(map(grad_of, parameters)), self._scale[...])
        for parameter, grad in zip(parameters, grads, strict=True):
            set_grad(parameter, grad)
        self._is_finite = {**self._is_finite, id(optimizer): bool(is_finite)}

    def step(self, optimizer: Any) -> None:
        if id(optimizer) not in self._is_finite:
            self.unscale_(optimizer)
        if not self._enabled or self._is_finite[id(optimizer)]:
            optimizer.step()

    def update(self, new_scale: Any = None) -> None:
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale[...] = jnp.float32(new_scale).reshape(())
        elif not all(self._is_finite.values()):
            self._scale[...] *= self._backoff_factor
            self._good_steps[...] = 0
        else:
            self._good_steps[...] = (self._good_steps[...] + 1) % self._growth_interval
            grown = self._scale[...] * self._growth_factor
            self._scale[...] = jnp.where((self._good_steps[...] == 0) & jnp.isfinite(grown), grown, self._scale[...])
        self._is_finite = {}

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return float(self._scale[...]) if self._enabled else 1.0

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": int(self._good_steps[...]),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled or not state_dict:
            return
        self._scale[...], self._good_steps[...] = state_dict["scale"], state_dict["_growth_tracker"]
        self._growth_factor, self._backoff_factor = state_dict["growth_factor"], state_dict["backoff_factor"]
        self._growth_interval = state_dict["growth_interval"]
