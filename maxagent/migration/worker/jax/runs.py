"""One call of a migrated model, forward or backward, and everything in it that is compared with PyTorch."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.cases import Case
from maxagent.migration.protocol.labels import ResultLabel, names_in_pytorch
from maxagent.migration.worker.jax.arrays import is_float
from maxagent.migration.worker.shared import results
from maxagent.migration.worker.shared.draws import fixed_draw, seed_python
from maxagent.migration.worker.shared.results import LabelledArrays
from maxagent.migration.worker.shared.submodule_calls import SubmoduleCall, watching


class JaxRunner:
    """Calls a model as a case was called, with given arrays in the places of the recorded tensors.

    `own_arguments` are the example's as the migrated examples file builds them, for what is neither array nor JSON.
    Every method takes the model, so that jit can trace it.
    """

    def __init__(self, case: Case, own_arguments: Any) -> None:
        self._argument_tree, self._own_arguments = case.argument_tree, own_arguments
        self._is_function = case.function is not None
        self.changed_attributes = list(dict.fromkeys(path for trial in case.trials for path in trial.attributes))

    def outputs(self, model: Any, inputs: list[jax.Array], attributes: Iterable[str] = ()) -> LabelledArrays:
        """What the model returns, and what its `attributes` then hold."""
        args, kwargs = trees.decode(self._argument_tree, inputs, self._own_arguments)
        seed_python()
        outputs = _values(results.output_arrays(model(*args, **kwargs), _is_array))
        return outputs | attribute_values(model, attributes)

    def forward(self, model: Any, inputs: list[jax.Array]) -> LabelledArrays:
        """A sample of what each submodule returns, and all that the model returns."""
        if self._is_function:
            return self.outputs(model, inputs)
        samples = {}

        def keep_sample(call: SubmoduleCall, output: Any) -> None:
            for label, array in _values(results.submodule_arrays(call, output, _is_array)).items():
                samples[label] = trees.sample(array, results.SUBMODULE_SAMPLE)

        with watching(model, "__call__", on_return=keep_sample):
            outputs = self.outputs(model, inputs)
        return samples | outputs

    def backward(self, model: Any, inputs: list[jax.Array], cotangents: Mapping[str, Any]) -> LabelledArrays:
        """A sample of each input's and parameter's gradient, from the same weighted sum that PyTorch took."""

        def loss(sources: LabelledArrays) -> jax.Array:
            copy = nnx.clone(model)
            for path, parameter in copy.named_parameters():
                parameter.set_value(sources.get(ResultLabel.of_parameter_gradient(path), parameter[...]))
            given = [sources.get(ResultLabel.of_input_gradient(index), array) for index, array in enumerate(inputs)]
            arrays = self.outputs(copy, given, self.changed_attributes)
            weights = {label: cotangents[name] for label, name in names_in_pytorch(arrays, cotangents).items()}
            terms = (
                jnp.sum(array * fixed_draw("normal", array.shape)) * weights[label]
                for label, array in arrays.items()
                if weights.get(label) is not None and is_float(array)
            )
            return sum(terms, jnp.zeros(()))

        sources = {ResultLabel.of_input_gradient(index): array for index, array in enumerate(inputs)}
        for path, parameter in model.named_parameters():
            sources[ResultLabel.of_parameter_gradient(path)] = parameter[...]
        gradients = jax.grad(loss)({label: array for label, array in sources.items() if is_float(array)})
        return {label: trees.sample(gradient, results.GRADIENT_SAMPLE) for label, gradient in gradients.items()}


def attribute_values(model: Any, paths: Iterable[str]) -> LabelledArrays:
    """The arrays and numbers in the model's attributes at `paths`."""
    return _values(results.attribute_arrays(model, paths, _is_array))


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | nnx.Variable)


def _values(leaves: LabelledArrays) -> LabelledArrays:
    return {label: leaf[...] if isinstance(leaf, nnx.Variable) else leaf for label, leaf in leaves.items()}
