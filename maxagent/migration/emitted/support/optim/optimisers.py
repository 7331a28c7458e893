"""Optimisers on optax, with PyTorch's arithmetic and its groups of parameters."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from maxagent.migration.emitted.support.optim.backward import grad_of, zero_grad

_IMPLEMENTATION_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stepped(kind: Any, switches: Any, settings: Any, values: Any, grads: Any, states: Any) -> Any:
    """Each parameter's new value and state. States are apart, since one with no gradient sits a step out."""
    transformation = kind.transformation({**settings, **dict(switches)})
    results = []
    for value, grad, state in zip(values, grads, states, strict=True):
        fresh = transformation.init(value)
        state = fresh if state is None else jax.tree.unflatten(jax.tree.structure(fresh), state)
        update, state = transformation.update(grad, state, value)
        results.append((optax.apply_updates(value, update), jax.tree.leaves(state)))
    return results


def _is_on(setting: Any) -> bool:
    return isinstance(setting, jax.Array) or bool(setting)


class Optimizer:
    """The base of the optimisers. A subclass gives the optax `direction` for a group's settings."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if unknown := defaults.pop("options", {}).keys() - set(_IMPLEMENTATION_OPTIONS):
            raise TypeError(f"{type(self).__name__} has no option {', '.join(unknown)}")
        self.defaults = {name: value for name, value in defaults.items() if name not in ("self", "params", "__class__")}
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[int, list[jax.Array]] = {}  # By the id of the parameter.
        if not (given := list(params)):
            raise ValueError("The optimiser got no parameters.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    @staticmethod
    def direction(group: dict[str, Any]) -> optax.GradientTransformation:
        raise NotImplementedError

    @staticmethod
    def state_names(group: dict[str, Any]) -> list[str]:
        """PyTorch's names for the arrays in the state of `direction`, in their order."""
        raise NotImplementedError

    @classmethod
    def transformation(cls, group: dict[str, Any]) -> optax.GradientTransformation:
        decay = optax.add_decayed_weights(group["weight_decay"])
        steps = [cls.direction(group), decay] if group.get("decoupled_weight_decay") else [decay, cls.direction(group)]
        return optax.chain(optax.scale(-1 if group["maximize"] else 1), *steps, optax.scale(-group["lr"]))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        entries = [given] if isinstance(given, nnx.Variable) else given
        params = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]  # An entry may have a name.
        if not all(isinstance(parameter, nnx.Variable) for parameter in params):
            raise TypeError("An optimiser can change only parameters. Wrap each array in nnx.Param.")
        self.param_groups.append({**self.defaults, **param_group, "params": params})

    def zero_grad(self, set_to_none: bool = True) -> None:
        zero_grad(self._all_parameters(), set_to_none)

    def step(self) -> None:
        """Update each parameter that has a gradient waiting. A new learning rate needs no new compilation."""
        for group in self.param_groups:
            due = [parameter for parameter in group["params"] if grad_of(parameter) is not None]
            # Flags and zeros decide which steps the update has, so they are static under jit. The rest is traced.
            switches = tuple(
                (name, group[name]) for name in self.defaults if type(group[name]) is bool or not _is_on(group[name])
            )
            settings = {name: group[name] for name in self.defaults if name not in dict(switches)}
            values = [parameter[...] for parameter in due]
            states = [self.state.get(id(parameter)) for parameter in due]
            results = _stepped(type(self), switches, settings, values, list(map(grad_of, due)), states)
            for parameter, (value, state) in zip(due, results, strict=True):
                parameter.set_value(value)
                self.state[id(parameter)] = state

    def state_dict(self) -> dict[str, Any]:
        places = {id(parameter): place for place, parameter in enumerate(self._all_parameters())}
        groups = [
            {**group, "params": [places[id(parameter)] for parameter in group["params"]]} for group in self.param_groups
        ]
        return {"state": {places[key]: state for key, state in self.state.items()}, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a `state_dict`, or that of PyTorch's optimiser of the same name."""
        saved = state_dict["param_groups"]
        if [len(group["params"]) for group in saved] != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("This state is of an optimiser with other groups of parameters.")
        self.state = {}
        for group, settings in zip(self.param_groups, saved, strict=True):
            group.update(settings, params=group["params"])
            for parameter, place in zip(group["params"], settings["params"], strict=True):
                state = state_dict["state"].get(place)
                if isinstance(state, dict):
                    state = self._from_pytorch(state, group)
                if state:
                    self.state[id(parameter)] = list(state)

    def _from_pytorch(self, state: dict[str, Any], group: dict[str, Any]) -> list[jax.Array]:
        if all(value is None for value in state.values()):
            return []
        names = self.state_names(group)
        if missing := [name for name in names if name != "step" and name not in state]:
            raise ValueError(f"This state has no {missing[0]}, so it is not that of {type(self).__name__}.")
        # PyTorch's SGD counts no steps. Ours only needs to know that the first is over.
        return [jnp.asarray(int(state.get(name, 1))) if name == "step" else jnp.asarray(state[name]) for name in names]

    def __getstate__(self) -> dict[str, Any]:
        """The attributes, with the states in order, since the ids of parameters mean nothing to a copy."""
        return {**vars(self), "state": [self.state.get(id(parameter)) for parameter in self._all_parameters()]}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        pairs = zip(self._all_parameters(), attributes["state"], strict=True)
        self.state = {id(parameter): state for parameter, state in pairs if state is not None}

    def _all_parameters(self) -> list[nnx.Variable]:
        return [parameter for group in self.param_groups for parameter in group["params"]]


def _momentum(group: dict[str, Any]) -> optax.GradientTransformation:
    if not _is_on(group["momentum"]):
        return optax.identity()
    return optax.trace(group["momentum"], group.get("nesterov", False))


class SGD(Optimizer):
    """Stochastic gradient descent, perhaps with momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(locals()))

    @staticmethod
    def direction(group: dict[str, Any]) -> optax.GradientTransformation:
        if not _is_on(group["momentum"]):
            return optax.identity()
        dampen = optax.scale_by_schedule(lambda count: jnp.where(count == 0, 1.0, 1 - group["dampening"]))
        return optax.chain(dampen, _momentum(group))

    @staticmethod
    def state_names(group: dict[str, Any]) -> list[str]:
        return ["step", "momentum_buffer"] if _is_on(group["momentum"]) else []


class Adam(Optimizer):
    """Adam, whose weight decay is added to the gradient unless it is decoupled."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(locals()))

    @staticmethod
    def direction(group: dict[str, Any]) -> optax.GradientTransformation:
        (first, second), eps = group["betas"], group["eps"]
        adam = optax.scale_by_adam(first, second, eps)

        def with_peak(grad: Any, state: Any, params: Any = None) -> Any:
            """PyTorch keeps the largest second moment before correcting its bias, and optax after."""
            moments = adam.update(grad, state[0])[1]
            peak = jnp.maximum(state[1], moments.nu)
            mean, spread = (
                moment / (1 - beta**moments.count) for moment, beta in ((moments.mu, first), (peak, second))
            )
            return mean / (jnp.sqrt(spread) + eps), (moments, peak)

        amsgrad = optax.GradientTransformation(lambda params: (adam.init(params), 0 * params), with_peak)
        return amsgrad if group["amsgrad"] else adam

    @staticmethod
    def state_names(group: dict[str, Any]) -> list[str]:
        return ["step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)


class RMSprop(Optimizer):
    """RMSprop, with `eps` added outside the square root as in PyTorch."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(locals()))

    @staticmethod
    def direction(group: dict[str, Any]) -> optax.GradientTransformation:
        scale = optax.scale_by_stddev if group["centered"] else optax.scale_by_rms
        return optax.chain(scale(group["alpha"], group["eps"], eps_in_sqrt=False), _momentum(group))

    @staticmethod
    def state_names(group: dict[str, Any]) -> list[str]:
        names = ["grad_avg", "square_avg"] if group["centered"] else ["square_avg"]
        return [*names, "momentum_buffer"] if _is_on(group["momentum"]) else names


class Adadelta(Optimizer):
    """Adadelta, whose steps are scaled by `lr` as in PyTorch."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, dict(locals()))

    @staticmethod
    def direction(group: dict[str, Any]) -> optax.GradientTransformation:
        return optax.scale_by_adadelta(group["rho"], group["eps"])

    @staticmethod
    def state_names(group: dict[str, Any]) -> list[str]:
        return ["square_avg", "acc_delta"]
