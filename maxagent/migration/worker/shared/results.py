"""Picking out and labelling the arrays of a call, in the same way under both frameworks."""

from collections.abc import Iterable
from typing import Any

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.results import attribute_leaves
from maxagent.migration.protocol.labels import ResultLabel
from maxagent.migration.worker.shared.submodule_calls import SubmoduleCall

# Of larger arrays only about so many elements are compared.
SUBMODULE_SAMPLE = 4096
GRADIENT_SAMPLE = 65536

LabelledArrays = dict[ResultLabel, Any]


class FunctionResults(dict[ResultLabel, Any]):
    """What a function returned, wrote and changed, each already under its label."""


def output_arrays(output: Any, is_array: trees.IsArray) -> LabelledArrays:
    """The arrays and numbers in what a model returned."""
    if isinstance(output, FunctionResults):
        return dict(output)
    return {ResultLabel(text, "output"): leaf for text, leaf in trees.leaves(output, is_array, "output")}


def attribute_arrays(model: Any, paths: Iterable[str], is_array: trees.IsArray) -> LabelledArrays:
    """The arrays and numbers in the model's attributes at `paths`."""
    return {ResultLabel(text, "attribute"): leaf for text, leaf in attribute_leaves(model, paths, is_array)}


def submodule_arrays(call: SubmoduleCall, output: Any, is_array: trees.IsArray) -> LabelledArrays:
    """The arrays and numbers in what one call of a submodule returned."""
    which_call = f" (call {call.number})" if call.number > 1 else ""
    leaves = trees.leaves(output, is_array, f"submodule {call.path}{which_call}: output")
    return {ResultLabel(text, "submodule", call.path, tuple(leaf.shape)): leaf for text, leaf in leaves}
