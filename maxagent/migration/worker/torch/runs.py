"""One call of a PyTorch model, forward or backward, and everything in it that JAX is compared on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.labels import ResultKind, ResultLabel
from maxagent.migration.worker.shared.draws import TrialDraws, fixed_draw, seed_python
from maxagent.migration.worker.shared.results import (
    GRADIENT_SAMPLE,
    SUBMODULE_SAMPLE,
    LabelledArrays,
    attribute_arrays,
    output_arrays,
    submodule_arrays,
)
from maxagent.migration.worker.shared.submodule_calls import SubmoduleCall, watching
from maxagent.migration.worker.torch.attributes import AttributeWatch
from maxagent.migration.worker.torch.functions import FunctionModule
from maxagent.migration.worker.torch.modes import SharedDraws
from maxagent.migration.worker.torch.tensors import Tensors, dtype_name, is_tensor, to_numpy

CallArguments = tuple[Any, Any]  # The positional ones and the keywords.


@dataclass
class CallResults:
    """The arrays of one call in the order of their computation, so that the first difference is the others' cause."""

    arrays: dict[ResultLabel, np.ndarray] = field(default_factory=dict)
    dtypes: dict[ResultLabel, str] = field(default_factory=dict)  # Of those that were tensors.
    attributes: list[str] = field(default_factory=list)  # The paths of those that the call changed.
    differentiable: dict[ResultLabel, int] = field(default_factory=dict)  # Outputs and attributes, with their sizes.
    cotangents: dict[ResultLabel, float | None] = field(default_factory=dict)  # As in `Trial`.

    def add(self, leaves: LabelledArrays, sample_size: int | None = None) -> None:
        """Keep a copy of each tensor or number, or of a sample of its elements."""
        for label, leaf in leaves.items():
            array = to_numpy(leaf)
            self.arrays[label] = array if sample_size is None else trees.sample(array, sample_size).copy()
            if is_tensor(leaf):
                self.dtypes[label] = dtype_name(leaf)

    def has_nan(self, *kinds: ResultKind) -> bool:
        """Whether a result of these kinds holds a NaN. Infinities do not count, since masks are written with them."""
        return any(np.isnan(array).any() for label, array in self.arrays.items() if label.kind in kinds)


class TorchRunner:
    """Calls `model` as its example does, with given tensors in the places of the example's own, its `inputs`.

    Where a method takes `attributes`, these are the paths of those to read afterwards. None means all that changed.
    """

    def __init__(self, model: torch.nn.Module, arguments: CallArguments, root: Path) -> None:
        self.model, self._arguments, self._root = model, arguments, root
        self.inputs: Tensors = []
        self.argument_tree = trees.encode(arguments, is_tensor, self.inputs)
        self._is_function = isinstance(model, FunctionModule)
        if self._is_function:
            self.argument_tree = _without_absolute_paths(self.argument_tree)
        # What the calls so far have shown:
        self.call_sites: dict[str, str] = {}
        self.draws_in_eval = False
        self.changes_inputs = False
        self.last_call_drew_unshared = False  # It drew numbers that JAX will not get.

    def outputs(self, inputs: Tensors, attributes: Sequence[str] = ()) -> CallResults:
        """What the model returns, and what its `attributes` then hold."""
        results = CallResults()
        results.add(self._call(inputs, attributes, results))
        return results

    def forward(self, inputs: Tensors, attributes: Sequence[str] | None = None) -> CallResults:
        """A sample of what each submodule returns, and then the outputs, the attributes and the buffers."""
        results = CallResults()
        # Grouped experts see their tokens in no fixed order, so only their own output can be compared.
        inside_experts = tuple(
            f"{path}.".lstrip(".") for path, module in self.model.named_modules() if _groups_tokens(module)
        )

        def keep_sample(call: SubmoduleCall, output: Any) -> None:
            # A function may call its model on padded inputs, and inside a compiled loop.
            if not self._is_function and not call.path.startswith(inside_experts):
                results.add(submodule_arrays(call, output, is_tensor), SUBMODULE_SAMPLE)

        with watching(self.model, "forward", self._note_call_site, keep_sample):
            leaves = self._call(inputs, attributes, results)
        results.add(leaves)
        results.add({ResultLabel.of_buffer(path): buffer for path, buffer in self.model.named_buffers()})
        return results

    def backward(
        self, inputs: Tensors, attributes: Sequence[str] | None = None, only: Sequence[ResultLabel] | None = None
    ) -> CallResults:
        """A sample of each input's and parameter's gradient, from all outputs and attributes, or `only` from some."""
        results = CallResults()
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        # Where a mask adds the least float to a whole row, the fused kernel's gradient is too large by its length.
        with sdpa_kernel(SDPBackend.MATH):
            leaves = self._call(inputs, attributes, results, for_gradients=True)
        # An output that takes no gradient is in JAX's loss too, since there it might take one by mistake.
        float_outputs = [label for label, leaf in leaves.items() if label.kind == "output" and _is_float(leaf)]
        loss_weights = {
            label: float(only is None or label in only) for label in (*float_outputs, *results.differentiable)
        }
        # JAX's side pairs a cache's entries by their order, so it must know of those that are not in the loss too.
        cached = [label for label in loss_weights if label.kind == "attribute"]
        neighbours = [label for label in leaves if any(map(label.is_entry_beside, cached))]
        results.cotangents = {**dict.fromkeys(neighbours), **loss_weights}

        sources = {ResultLabel.of_input_gradient(index): tensor for index, tensor in enumerate(inputs)}
        sources |= {ResultLabel.of_parameter_gradient(path): weight for path, weight in self.model.named_parameters()}
        sources = {label: tensor for label, tensor in sources.items() if tensor.requires_grad and _is_float(tensor)}
        with SharedDraws():
            loss: Any = sum(_projection(leaves[label]) * loss_weights[label] for label in results.differentiable)
            gradients = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
        results.add(dict(zip(sources, gradients, strict=True)), GRADIENT_SAMPLE)
        return results

    def _call(
        self, inputs: Tensors, attributes: Sequence[str] | None, results: CallResults, for_gradients: bool = False
    ) -> LabelledArrays:
        """Returns the live outputs and attributes, and notes in `results` which they are and which take gradients."""
        watch = AttributeWatch(self.model) if attributes is None else None
        counts = self._is_function and not (for_gradients or self.model.training)
        draws = TrialDraws(of_function=self._is_function, counts=counts)
        output = self._call_model(inputs, draws)
        leaves: LabelledArrays = {**draws.probabilities, **output_arrays(output, is_tensor)}
        results.attributes = watch.changed() if watch else list(attributes or ())
        leaves |= attribute_arrays(self.model, results.attributes, is_tensor)
        for label, leaf in leaves.items():
            takes_gradient = _is_float(leaf) and leaf.requires_grad
            # An attribute that no operation computed is a parameter, and so a source of the loss, not a term.
            if takes_gradient and (label.kind == "output" or leaf.grad_fn):
                results.differentiable[label] = leaf.numel()
        return leaves

    def _call_model(self, inputs: Tensors, draws: TrialDraws) -> Any:
        copies = [tensor.clone() for tensor in inputs]
        args, kwargs = trees.decode(self.argument_tree, copies, self._arguments)
        seed_python()
        with SharedDraws(draws) as mode:
            output = self.model(*args, **kwargs)
        self.draws_in_eval |= mode.drew and not self.model.training
        self.last_call_drew_unshared = mode.drew_unshared
        self.changes_inputs |= any(tensor._version for tensor in copies)
        return output

    def _note_call_site(self, call: SubmoduleCall) -> None:
        if call.path not in self.call_sites:
            self.call_sites[call.path] = self._line_in_project(call.caller)

    def _line_in_project(self, frame: FrameType | None) -> str:
        """The innermost of the project's lines that led to `frame`, or nothing if none did."""
        while frame:
            file = Path(frame.f_code.co_filename)
            if file.is_relative_to(self._root):
                return f"{file.relative_to(self._root)}, line {frame.f_lineno}"
            frame = frame.f_back
        return ""


def _without_absolute_paths(tree: Any) -> Any:
    """Each side has its own folders, so JAX's takes such a path from its own run of the examples file."""
    match tree:
        case {"constant": str(text)} if text.startswith("/"):
            return {"opaque": "str"}
        case {"numpy": _}:
            return tree
        case dict():
            return {kind: _without_absolute_paths(content) for kind, content in tree.items()}
        case list():
            return list(map(_without_absolute_paths, tree))
    return tree


def _is_float(value: Any) -> bool:
    return is_tensor(value) and value.is_floating_point()


def _projection(tensor: torch.Tensor) -> torch.Tensor:
    """A sum with random weights, since the gradient of a plain sum vanishes behind a softmax or a normalisation."""
    return (tensor * torch.from_numpy(fixed_draw("normal", tensor.shape))).sum()


def _groups_tokens(module: torch.nn.Module) -> bool:
    return {"has_gate", "is_transposed"} <= vars(module).keys()  # Set by transformers' `use_experts_implementation`.
