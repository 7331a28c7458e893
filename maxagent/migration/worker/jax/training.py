"""The child that runs a migrated training script from PyTorch's first weights. It sees none of PyTorch's results.

Unlike the child that replays cases, it may import torch, since a migrated script keeps PyTorch's data loaders.
"""

import gc
import importlib
import itertools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import io_callback

from maxagent.migration.protocol.calls import (
    TrainingReply,
    TrainMigratedRequest,
    final_weights_file,
    initial_weights_file,
)
from maxagent.migration.protocol.parallelism import ONE_RANK_VARIABLE
from maxagent.migration.support_library import SUPPORT_MODULE, imported_support_modules, is_support_module
from maxagent.migration.worker.shared import training_run
from maxagent.migration.worker.shared.draws import CountedDraws

_SIMULATED_DEVICES = 8  # For a script that shards.


def train_migrated(request: TrainMigratedRequest) -> TrainingReply:
    """Run the script up to the step after its last loss, and leave its final parameters in the working folder."""
    warnings.simplefilter("ignore")
    jax.config.update("jax_default_matmul_precision", "highest")
    if ONE_RANK_VARIABLE in os.environ:
        jax.config.update("jax_num_cpu_devices", _SIMULATED_DEVICES)
    scratch = Path.cwd()
    sys.path.insert(0, str(request.root))
    support: Any = importlib.import_module(SUPPORT_MODULE)
    # The support library holds only what the project uses, so each of its names may be absent.
    monitor = _TrainingMonitor(support, request)
    if hasattr(support, "value_and_grad"):
        monitor.install()
    if hasattr(support, "torch_data"):
        training_run.seed_data_loaders()
    _switch_dropout_off(support)
    _share_draws(support)
    support.compute_dtype = lambda *args, **options: None  # PyTorch's side ran without its wrappers' casts.

    error = training_run.run_script(request.root, request.arguments)
    for number, model in monitor.models.items():
        arrays: Any = {key: np.asarray(parameter[...], np.float32) for key, parameter in model.named_parameters()}
        np.savez(scratch / final_weights_file(number), **arrays)
    return TrainingReply(monitor.losses, error)


class _TrainingMonitor:
    """Gives the script's models PyTorch's weights before their first step, notes each loss, and ends the script."""

    def __init__(self, support: Any, request: TrainMigratedRequest) -> None:
        self.losses: list[float] = []
        self.models: dict[int, Any] = {}  # By the number of the PyTorch model that each one matches.
        self._support, self._request = support, request
        self._building_order: dict[int, int] = {}  # By a module's identity.

    def install(self) -> None:
        """Patch the support library."""
        self._watch_building()
        self._watch_gradients()

    def _watch_building(self) -> None:
        set_attribute, serial_numbers = self._support.Module.__setattr__, itertools.count()

        def numbering_set_attribute(module: Any, name: str, value: Any) -> None:
            is_new = "_members" not in vars(module)  # Its identity may have been another's before.
            if is_new and not self.models:
                self._building_order[id(module)] = next(serial_numbers)
            set_attribute(module, name, value)

        self._support.Module.__setattr__ = numbering_set_attribute

    def _watch_gradients(self) -> None:
        """A loss counts once its gradients are accumulated, which is where the original called `backward`."""
        value_and_grad, accumulate = self._support.value_and_grad, self._support.accumulate
        pending_losses: dict[int, float] = {}  # By the identity of their gradients.

        def watched_value_and_grad(function: Any, has_aux: bool = False) -> Any:
            def step(*arguments: Any) -> Any:
                if not self.models:
                    self.models = self._load_initial_weights()
                result, grads = value_and_grad(function, has_aux)(*arguments)
                loss = result[0] if has_aux else result
                pending_losses[id(grads)] = float(loss.sum())
                return result, grads

            return step

        def watched_accumulate(grads: Any) -> None:
            if len(self.losses) >= self._request.loss_count:
                raise training_run.EnoughSteps
            self.losses.append(pending_losses.pop(id(grads)))
            accumulate(grads)

        self._support.value_and_grad, self._support.accumulate = watched_value_and_grad, watched_accumulate

    def _load_initial_weights(self) -> dict[int, Any]:
        """Returns the models that took them. Those of one signature are matched in the order of their building."""
        gc.collect()
        modules = [thing for thing in gc.get_objects() if issubclass(type(thing), self._support.Module)]
        modules.sort(key=lambda module: self._building_order.get(id(module), np.inf))  # Copies come last.
        unmatched, matched = training_run.outermost_models(modules), {}
        for number, signature in enumerate(self._request.signatures):
            for position, model in enumerate(unmatched):
                if training_run.signature_of(model) == signature:
                    weights = np.load(self._request.initial_weights / initial_weights_file(number))
                    self._support.load_state_dict(model, dict(weights))
                    matched[number] = unmatched.pop(position)
                    break
        return matched


def _switch_dropout_off(support: Any) -> None:
    for module in imported_support_modules():  # Each has its own reference to the function.
        vars(module)["dropout"] = lambda input, *args, **kwargs: input
    if hasattr(support, "AlphaDropout"):
        support.AlphaDropout.__call__ = lambda self, input: input


def _share_draws(support: Any) -> None:
    """Make the script's own draws give the numbers that PyTorch's side got."""
    draws = CountedDraws()

    def drawn(distribution: Literal["normal", "uniform"], shape: Any) -> jax.Array:
        shape = tuple(map(int, np.atleast_1d(shape))) if np.size(shape) else ()
        # A callback, so that a jitted step gets new numbers each time that it runs.
        result_type = jax.ShapeDtypeStruct(shape, jnp.float32)
        return io_callback(lambda: draws.draw(distribution, shape), result_type, ordered=True)

    def replaced(original: Callable[..., Any], shared: Callable[..., Any]) -> Callable[..., Any]:
        def draw(rngs: nnx.Rngs, *args: Any, **kwargs: Any) -> Any:
            is_library = is_support_module(sys._getframe(1).f_globals.get("__name__", ""))
            if is_library or training_run.is_building_a_module(support.Module):
                return original(rngs, *args, **kwargs)
            return shared(*args, **kwargs)

        return draw

    replacements: dict[str, Callable[..., Any]] = {
        "normal": lambda shape=(), dtype=jnp.float32: drawn("normal", shape).astype(dtype),
        "uniform": lambda shape=(), dtype=jnp.float32: drawn("uniform", shape).astype(dtype),
        "randint": lambda shape, low, high: low + (drawn("uniform", shape) * (high - low)).astype(jnp.int32),
        "permutation": lambda count: drawn("uniform", count).argsort(stable=True),
    }
    for name, shared in replacements.items():
        setattr(nnx.Rngs, name, replaced(getattr(nnx.Rngs, name), shared))
