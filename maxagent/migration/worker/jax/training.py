"""The child that runs a migrated training script from PyTorch's first weights. It sees none of PyTorch's results."""

import ast
import gc
import importlib
import itertools
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import io_callback

from maxagent.migration.support_library import SUPPORT_MODULE, imported_support_modules, is_support_module
from maxagent.migration.worker.shared import training_run


def replay(root: str, words: list[str], given: str, signatures: list[str], count: int) -> dict[str, Any]:
    """It stops once it has `count` losses, and the step after the last."""
    warnings.simplefilter("ignore")
    jax.config.update("jax_default_matmul_precision", "highest")
    sys.path.insert(0, root)
    support: Any = importlib.import_module(SUPPORT_MODULE)
    folder, run = Path.cwd(), _Run(support, Path(given), signatures, count)
    for module in imported_support_modules():  # Each has its own reference to the function.
        vars(module)["dropout"] = lambda input, *args, **kwargs: input
    if hasattr(support, "AlphaDropout"):
        support.AlphaDropout.__call__ = lambda self, input: input
    if hasattr(support, "torch_data"):
        training_run.seed_each_pass()
    _with_shared_draws(support)

    def unchanged(path: str, source: str, tree: ast.Module) -> ast.Module:
        return tree

    error = training_run.run_script(Path(root), words, unchanged)
    for number, model in run.models.items():
        arrays: Any = {key: np.asarray(one[...], np.float32) for key, one in model.named_parameters()}
        np.savez(folder / f"{training_run.FINAL}-{number}.npz", **arrays)
    return {"error": error, "losses": run.losses}


class _Run:
    def __init__(self, support: Any, given: Path, signatures: list[str], count: int) -> None:
        self.losses: list[float] = []
        self.models: dict[int, Any] = {}
        self._support, self._given, self._signatures = support, given, signatures
        self._order: dict[int, int] = {}
        if not hasattr(support, "value_and_grad"):
            return
        differentiate, accumulate, assign = support.value_and_grad, support.accumulate, support.Module.__setattr__
        pending: dict[int, float] = {}
        serials = itertools.count()

        def numbered(module: Any, name: str, value: Any) -> None:
            if not self.models and "_members" not in vars(module):  # An id may have been another's before.
                self._order[id(module)] = next(serials)
            assign(module, name, value)

        def watched(function: Any, has_aux: bool = False) -> Any:
            def step(*arguments: Any) -> Any:
                self.models = self.models or self._loaded()
                result, grads = differentiate(function, has_aux)(*arguments)
                pending[id(grads)] = float((result[0] if has_aux else result).sum())
                return result, grads

            return step

        def counted(grads: Any) -> None:
            if len(self.losses) >= count:
                raise training_run.Finished
            self.losses.append(pending.pop(id(grads)))
            accumulate(grads)

        support.value_and_grad, support.accumulate, support.Module.__setattr__ = watched, counted, numbered

    def _loaded(self) -> dict[int, Any]:
        """Models of one kind are matched in the order in which they were built. Copies come last."""
        gc.collect()
        alive = [one for one in gc.get_objects() if issubclass(type(one), self._support.Module)]
        models, matched = training_run.outermost(sorted(alive, key=lambda one: self._order.get(id(one), np.inf))), {}
        for number, signature in enumerate(self._signatures):
            if (model := next((one for one in models if training_run.signature(one) == signature), None)) is not None:
                models, matched[number] = [one for one in models if one is not model], model
                self._support.load_state_dict(
                    model, dict(np.load(self._given / f"{training_run.INITIAL}-{number}.npz"))
                )
        return matched


def _with_shared_draws(support: Any) -> None:
    draws = training_run.Draws()

    def drawn(kind: str, shape: Any) -> jax.Array:
        shape = tuple(map(int, np.atleast_1d(shape))) if np.size(shape) else ()
        return io_callback(lambda: draws(kind, shape), jax.ShapeDtypeStruct(shape, jnp.float32), ordered=True)

    shared: dict[str, Any] = {
        "normal": lambda shape=(), dtype=jnp.float32: drawn("normal", shape).astype(dtype),
        "uniform": lambda shape=(), dtype=jnp.float32: drawn("uniform", shape).astype(dtype),
        "randint": lambda shape, low, high: low + (drawn("uniform", shape) * (high - low)).astype(jnp.int32),
        "permutation": lambda count: drawn("uniform", count).argsort(stable=True),
    }

    def patch(name: str) -> None:
        original = getattr(nnx.Rngs, name)

        def draw(rngs: nnx.Rngs, *args: Any, **kwargs: Any) -> Any:
            is_library = is_support_module(sys._getframe(1).f_globals.get("__name__", ""))
            if is_library or training_run.is_building_a_module(support.Module):
                return original(rngs, *args, **kwargs)
            return shared[name](*args, **kwargs)

        setattr(nnx.Rngs, name, draw)

    for name in shared:
        patch(name)
