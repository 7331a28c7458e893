"""The child that runs a training script under PyTorch, and keeps its first weights, its losses and its last weights."""

import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maxagent.migration.protocol.calls import (
    TrainingReply,
    TrainOriginalRequest,
    final_weights_file,
    initial_weights_file,
)
from maxagent.migration.worker.shared import training_run
from maxagent.migration.worker.shared.draws import CountedDraws
from maxagent.migration.worker.torch.observer import Observer
from maxagent.migration.worker.torch.one_rank import run_as_one_rank
from maxagent.migration.worker.torch.tensors import to_numpy

_STEPS = 20
_MOST_LOSSES = 2000  # With gradient accumulation, a step has many.
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")

Shape = tuple[int, ...]


def train_original(request: TrainOriginalRequest) -> TrainingReply:
    """Run the script's first steps, and leave each model's initial and final weights in the working folder."""
    warnings.simplefilter("ignore")
    run_as_one_rank()
    observer, recorder = Observer(), _TrainingRecorder(Path.cwd())
    recorder.install()
    _switch_dropout_off()
    _share_draws(request.root)
    training_run.seed_data_loaders()
    error = training_run.run_script(request.root, request.arguments, observer.instrument)
    recorder.save_final_parameters()
    return TrainingReply(recorder.losses, error, recorder.signatures, observer.observations())


class _TrainingRecorder:
    """Finds the script's models at its first forward pass, notes each loss, and ends the script after `_STEPS`."""

    def __init__(self, folder: Path) -> None:
        self.losses: list[float] = []
        self.signatures: list[str] = []
        self._folder = folder
        self._built: list[weakref.ref[torch.nn.Module]] = []
        self._models: list[torch.nn.Module] = []
        self._steps = 0
        self._parameter_sums: list[float] | None = None  # At the last loss.

    def install(self) -> None:
        """Patch PyTorch."""
        backward = torch.Tensor.backward

        def noted_backward(loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            self._note_loss(loss)
            backward(loss, *args, **kwargs)

        torch.Tensor.backward = noted_backward  # type: ignore[assignment,method-assign]
        torch.nn.Module.__new__ = staticmethod(self._new_module)  # type: ignore[assignment]
        torch.nn.modules.module.register_module_forward_pre_hook(self._before_forward)

    def save_final_parameters(self) -> None:
        for number, model in enumerate(self._models):
            self._save(final_weights_file(number), dict(model.named_parameters()))

    def _new_module(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = object.__new__(cls)
        self._built.append(weakref.ref(module))
        return module

    def _before_forward(self, *_: Any) -> None:
        """The first forward pass that can take gradients is where training starts."""
        if self._models or not torch.is_grad_enabled() or training_run.is_building_a_module(torch.nn.Module):
            return
        modules = [reference() for reference in self._built]
        self._models = training_run.outermost_models([module for module in modules if module is not None])
        self.signatures = list(map(training_run.signature_of, self._models))
        for number, model in enumerate(self._models):
            self._save(initial_weights_file(number), model.state_dict())

    def _note_loss(self, loss: torch.Tensor) -> None:
        if self._has_stepped():
            self._steps += 1
        if self._steps >= _STEPS or len(self.losses) >= _MOST_LOSSES:
            raise training_run.EnoughSteps
        self.losses.append(float(loss.sum()))

    def _has_stepped(self) -> bool:
        """Whether the weights have changed since the last loss, by an optimiser or by hand."""
        before = self._parameter_sums
        parameters = (parameter for model in self._models for parameter in model.parameters())
        self._parameter_sums = [float(parameter.double().sum()) for parameter in parameters]
        return before is not None and before != self._parameter_sums

    def _save(self, file: str, weights: Mapping[str, Any]) -> None:
        arrays: Any = {key: to_numpy(weight) for key, weight in weights.items()}
        np.savez(self._folder / file, **arrays)


def _switch_dropout_off() -> None:
    functional = torch.nn.functional
    for name in _DROPOUTS:
        setattr(functional, name, lambda input, *args, **kwargs: input)
    attend = functional.scaled_dot_product_attention

    def attend_without_dropout(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0, *args: Any, **kwargs: Any
    ) -> Any:
        return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)

    def switch_off_in_fused_layers(module: Any, *_: Any) -> None:
        if isinstance(module, torch.nn.RNNBase | torch.nn.MultiheadAttention):
            module.dropout = 0.0

    functional.scaled_dot_product_attention = attend_without_dropout
    torch.nn.modules.module.register_module_forward_pre_hook(switch_off_in_fused_layers)


def _share_draws(root: Path) -> None:
    """Make the script's own draws give the numbers that JAX's side will get."""
    draws = CountedDraws()

    # Each of these takes the shape of PyTorch's own result, and then the arguments of the call.

    def normal(shape: Shape, *args: Any, **kwargs: Any) -> np.ndarray:
        return draws.draw("normal", shape)

    def uniform(shape: Shape, *args: Any, **kwargs: Any) -> np.ndarray:
        return draws.draw("uniform", shape)

    def permutation(shape: Shape, *args: Any, **kwargs: Any) -> np.ndarray:
        return uniform(shape).argsort(kind="stable")

    def integers(shape: Shape, *args: Any, **kwargs: Any) -> np.ndarray:
        given = (*args, kwargs.get("low"), kwargs.get("high"))
        *_, low, high = 0, *(bound for bound in given if isinstance(bound, int | np.integer))
        return low + np.floor(uniform(shape) * np.float32(high - low))

    def replaced(original: Callable[..., Any], shared: Callable[..., np.ndarray]) -> Callable[..., Any]:
        def draw(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            is_from_script = sys._getframe(1).f_code.co_filename.startswith(str(root))
            if not is_from_script or training_run.is_building_a_module(torch.nn.Module):
                return result
            values = torch.from_numpy(np.asarray(shared(tuple(result.shape), *args, **kwargs)))
            return result.detach().copy_(values).requires_grad_(result.requires_grad)

        return draw

    replacements = {
        "randn": normal,
        "randn_like": normal,
        "rand": uniform,
        "rand_like": uniform,
        "randint": integers,
        "randperm": permutation,
    }
    for name, shared in replacements.items():
        setattr(torch, name, replaced(getattr(torch, name), shared))
