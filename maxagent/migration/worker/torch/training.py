"""The child that runs a training script under PyTorch, and keeps its first weights, its losses and its last weights."""

import functools
import sys
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maxagent.migration.worker.shared import training_run
from maxagent.migration.worker.torch.observer import Observer
from maxagent.migration.worker.torch.trials import to_numpy

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout".split()


def record(root: str, words: list[str]) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    observer, run = Observer(), _Run(Path.cwd())
    _without_dropout()
    _with_shared_draws(root)
    training_run.seed_each_pass()
    error = training_run.run_script(Path(root), words, observer.instrument)
    run.write(training_run.FINAL)
    return {"error": error, "losses": run.losses, "signatures": run.signatures, "observations": observer.report()}


class _Run:
    def __init__(self, folder: Path) -> None:
        self.losses: list[float] = []
        self.signatures: list[str] = []
        self._folder, self._steps, self._models = folder, 0, list[Any]()
        built, module, backward = list[Any](), torch.nn.Module, torch.Tensor.backward

        def construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            instance: Any = object.__new__(cls)
            built.append(weakref.ref(instance))
            return instance

        def before_forward(*_: Any) -> None:
            if torch.is_grad_enabled() and not self._models and not training_run.is_building_a_module(module):
                self._models = training_run.outermost([one() for one in built if one() is not None])
                self.signatures = list(map(training_run.signature, self._models))
                self.write(training_run.INITIAL)

        def counted(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            self._steps += self._has_stepped()
            if self._steps >= training_run.STEPS or len(self.losses) >= training_run.MOST_LOSSES:
                raise training_run.Finished
            self.losses.append(float(loss.sum()))
            backward(loss, *args, **kwargs)

        self._sums: list[float] | None = None
        module.__new__, torch.Tensor.backward = staticmethod(construct), counted  # type: ignore[assignment,method-assign]
        torch.nn.modules.module.register_module_forward_pre_hook(before_forward)

    def _has_stepped(self) -> bool:
        """Whether the weights have changed since the last loss, by an optimiser or by hand."""
        before = self._sums
        self._sums = [float(one.double().sum()) for model in self._models for one in model.parameters()]
        return before is not None and before != self._sums

    def write(self, name: str) -> None:
        for number, model in enumerate(self._models):
            state = model.state_dict() if name == training_run.INITIAL else dict(model.named_parameters())
            arrays: Any = {key: to_numpy(one) for key, one in state.items()}
            np.savez(self._folder / f"{name}-{number}.npz", **arrays)


def _without_dropout() -> None:
    functional = torch.nn.functional
    for name in _DROPOUTS:
        setattr(functional, name, lambda input, *args, **kwargs: input)
    attend = functional.scaled_dot_product_attention

    def without(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0, *args: Any, **kwargs: Any
    ) -> Any:
        return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)

    def in_recurrent_layers(module: Any, *_: Any) -> None:
        if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention):
            module.dropout = 0.0

    functional.scaled_dot_product_attention = without
    torch.nn.modules.module.register_module_forward_pre_hook(in_recurrent_layers)


def _with_shared_draws(root: str) -> None:
    draws = training_run.Draws()

    def shared(original: Callable[..., Any], values: Callable[..., np.ndarray]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not sys._getframe(1).f_code.co_filename.startswith(root) or training_run.is_building_a_module(
                torch.nn.Module
            ):
                return result
            return (
                result.detach()
                .copy_(torch.from_numpy(np.asarray(values(tuple(result.shape), *args, **kwargs))))
                .requires_grad_(result.requires_grad)
            )

        return draw

    def integers(shape: tuple[int, ...], *args: Any, **kwargs: Any) -> np.ndarray:
        bounds = [one for one in (*args, kwargs.get("low"), kwargs.get("high")) if isinstance(one, int | np.integer)]
        low, high = [0, *bounds][-2:]
        return low + np.floor(draws("uniform", shape) * np.float32(high - low))

    def plain(kind: str, shape: tuple[int, ...], *args: Any, **kwargs: Any) -> np.ndarray:
        return draws(kind, shape)

    normal, uniform = functools.partial(plain, "normal"), functools.partial(plain, "uniform")
    kinds: dict[str, Any] = {
        "randn": normal,
        "randn_like": normal,
        "rand": uniform,
        "rand_like": uniform,
        "randint": integers,
    }
    kinds["randperm"] = lambda *args, **kwargs: uniform(*args).argsort(kind="stable")
    for name, values in kinds.items():
        setattr(torch, name, shared(getattr(torch, name), values))
