"""One call of a PyTorch model, forward or backward, and everything in it that JAX is compared on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.results import attribute_leaves
from maxagent.migration.worker.shared import recording
from maxagent.migration.worker.torch.attributes import AttributeWatch
from maxagent.migration.worker.torch.modes import SharedNoise

Tensors = list[torch.Tensor]


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.array(value)
    tensor = value.detach().to_dense().resolve_conj()
    is_foreign = tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64)
    return (tensor.float() if is_foreign else tensor).numpy().copy()


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def dtype_in_jax(tensor: torch.Tensor) -> str:
    """As a user would pass it: int64 is int32, unless its values need more."""
    values = to_numpy(tensor)
    if tensor.dtype == torch.int64 and np.array_equal(values, values.astype(np.int32)):
        return "int32"
    return dtype_name(tensor)


@dataclass
class Results:
    """In the order in which they were computed, so that the first difference is the cause of the others."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)
    attributes: list[str] = field(default_factory=list)
    differentiable: dict[str, int] = field(default_factory=dict)  # Outputs and attributes, with their sizes.
    cotangents: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, leaf: Any, most: int | None = None) -> None:
        self.arrays[name] = to_numpy(leaf) if most is None else trees.sample(to_numpy(leaf), most).copy()
        if is_tensor(leaf):
            self.dtypes[name] = dtype_name(leaf)

    def has_nan(self, prefixes: str | tuple[str, ...]) -> bool:
        """Infinities are how masks are written, so only NaN counts."""
        return any(np.isnan(array).any() for name, array in self.arrays.items() if name.startswith(prefixes))


class Runner:
    """`root` tells the project's frames from PyTorch's."""

    def __init__(self, model: torch.nn.Module, arguments: tuple[Any, Any], root: Path) -> None:
        self.model, self._arguments, self._root = model, arguments, root
        self.inputs: Tensors = []
        self.tree = trees.encode(arguments, is_tensor, self.inputs)
        self.call_sites: dict[str, str] = {}
        self.draws_in_eval = False
        self.drew_alone = False  # In the last call.
        self.changes_inputs = False

    def _call(self, inputs: Tensors) -> Any:
        copies = [tensor.clone() for tensor in inputs]
        args, kwargs = trees.decode(self.tree, copies, self._arguments)
        recording.seed_python()
        with SharedNoise() as noise:
            output = self.model(*args, **kwargs)
        self.draws_in_eval |= noise.drew and not self.model.training
        self.drew_alone = noise.drew_alone
        self.changes_inputs |= any(tensor._version for tensor in copies)
        return output

    def outputs(self, inputs: Tensors, attributes: Sequence[str] = ()) -> Results:
        results = Results()
        for name, leaf in self._leaves(inputs, attributes, results).items():
            results.add(name, leaf)
        return results

    def forward(self, inputs: Tensors, attributes: Sequence[str] | None = None) -> Results:
        """Without `attributes`, those that the call changes are found."""
        results = Results()
        modules = self.model.named_modules()
        # Grouped experts see their tokens in no fixed order, so only their own output can be compared.
        experts = tuple(f"{path}.".lstrip(".") for path, module in modules if _groups_tokens(module))

        def on_call(path: str, count: int, args: Any, kwargs: Any, frame: Any) -> Callable[[Any], None]:
            if path not in self.call_sites:
                self.call_sites[path] = self._site(frame)

            def on_return(output: Any) -> None:
                for name, leaf in trees.leaves(output, is_tensor, recording.call_name(path, count)):
                    results.add(f"{name} {tuple(leaf.shape)}", leaf, recording.SUBMODULE_SAMPLE)

            return (lambda output: None) if path.startswith(experts) else on_return

        with recording.watching(self.model, "forward", on_call):
            leaves = self._leaves(inputs, attributes, results)
        for name, leaf in leaves.items():
            results.add(name, leaf)
        for name, buffer in self.model.named_buffers():
            results.add(f"buffer {name}", buffer)
        return results

    def backward(
        self, inputs: Tensors, attributes: Sequence[str] | None = None, only: Sequence[str] | None = None
    ) -> Results:
        """From every output and changed attribute, or `only` from some."""
        results = Results()
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        leaves = self._leaves(inputs, attributes, results)
        # An output that takes no gradient counts too, since in JAX it might.
        outputs = [name for name, leaf in leaves.items() if name.startswith("output") and _is_float(leaf)]
        results.cotangents = {name: float(only is None or name in only) for name in (*outputs, *results.differentiable)}
        sources = {f"gradient of input {index}": tensor for index, tensor in enumerate(inputs)}
        sources |= {f"gradient of {name}": parameter for name, parameter in self.model.named_parameters()}
        sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad and _is_float(tensor)}
        with SharedNoise():
            loss = _loss({name: leaves[name] for name in results.differentiable}, results.cotangents)
            gradients = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
        for name, gradient in zip(sources, gradients, strict=True):
            results.add(name, gradient, recording.GRADIENT_SAMPLE)
        return results

    def _leaves(self, inputs: Tensors, attributes: Sequence[str] | None, results: Results) -> dict[str, Any]:
        watch = AttributeWatch(self.model) if attributes is None else None
        leaves = dict(trees.leaves(self._call(inputs), is_tensor, "output"))
        results.attributes = watch.changed() if watch else list(attributes or ())
        leaves |= attribute_leaves(self.model, results.attributes, is_tensor)
        results.differentiable = {
            name: leaf.numel()
            for name, leaf in leaves.items()
            if _is_float(leaf) and leaf.requires_grad and (name.startswith("output") or leaf.grad_fn)
        }
        return leaves

    def _site(self, frame: Any) -> str:
        while frame and not Path(frame.f_code.co_filename).is_relative_to(self._root):
            frame = frame.f_back
        return f"{Path(frame.f_code.co_filename).relative_to(self._root)}, line {frame.f_lineno}" if frame else ""


def _is_float(value: Any) -> bool:
    return is_tensor(value) and value.is_floating_point()


def _loss(leaves: Mapping[str, torch.Tensor], weights: Mapping[str, float]) -> Any:
    return sum(
        (leaf * torch.from_numpy(recording.noise("normal", leaf.shape))).sum() * weights[name]
        for name, leaf in leaves.items()
    )


def _groups_tokens(module: torch.nn.Module) -> bool:
    return {"has_gate", "is_transposed"} <= vars(module).keys()  # Set by transformers' `use_experts_implementation`.
