"""The names that a draft gives to sizes: variables read from its inputs' shapes, and the workload's constants."""

import json
from collections.abc import Collection, Mapping
from typing import NamedTuple

from maxagent.kernels.worker.drafter.graph import Graph, Node
from maxagent.kernels.worker.drafter.sizes import Size, Unexplained, formula
from maxagent.kernels.worker.drafter.writing import Names, as_tuple, mentions


class ShapeVariable(NamedTuple):
    """A variable that holds the length of an input's axis."""

    name: str
    array: str
    axis: int

    def __str__(self) -> str:
        return f"{self.name} = {self.array}.shape[{self.axis}]"


class SizeNames:
    """Names the sizes of one file. `hints` are the workload's own names, of which `config_keys` are in its `CONFIG`."""

    def __init__(self, hints: Mapping[Size, str], config_keys: Collection[str]) -> None:
        self._hints = hints
        self._config_keys = config_keys
        self._constants: dict[str, int] = {}  # The workload's sizes that the draft keeps a copy of.

    def variables(self, inputs: Mapping[Node, str], names: Names) -> dict[Size, ShapeVariable]:
        """Return a variable for each length of the named `inputs` that is not fixed."""
        variables: dict[Size, ShapeVariable] = {}
        for node, array in inputs.items():
            for axis, size in enumerate(node.shape):
                if not size.is_fixed and size not in variables:
                    hint = self._hints.get(size, f"{array}_{_word_for_axis(axis, len(node.shape))}")
                    variables[size] = ShapeVariable(names.fresh(hint), array, axis)
        return variables

    def add_constants(self, sizes: dict[Size, str], taken: Collection[str]) -> None:
        """Name the workload's sizes that no shape gives away, such as a number of heads that a reshape splits off.

        The judge sets a kernel's copy of such a constant together with the workload's, and so can shrink it.
        """
        for size, name in self._hints.items():
            is_in_config = name in self._config_keys
            is_free = name.isupper() and name not in (*taken, "KNOBS")  # In capitals it hides no variable.
            if not name.isidentifier() or not (is_in_config or is_free):
                continue
            try:
                formula(size, sizes)
            except Unexplained:
                sizes[size] = f'CONFIG["{name}"]' if is_in_config else name
                self._constants[name] = size.full

    def constant_lines(self, code: str) -> list[str]:
        """Write the definitions of the constants that the code uses."""
        used = {name: value for name, value in self._constants.items() if mentions(code, name)}
        config = {name: value for name, value in used.items() if name in self._config_keys}
        lines = [f"{name} = {value}" for name, value in used.items() if name not in config]
        return [f"CONFIG = {json.dumps(config)}", *lines] if config else lines


def _word_for_axis(axis: int, rank: int) -> str:
    if axis == 0:
        return "length"
    return "width" if axis == rank - 1 else f"axis_{axis}"


def strided_lengths(graph: Graph) -> list[tuple[Size, int]]:
    """Return the lengths that windows stride over, with their strides, where every trace leaves the same remainder.

    `"SAME"` padding depends on that remainder, and the traces then show nothing of how.
    """
    found = []
    for node in graph.nodes():
        if strides := node.params.get("window_strides"):
            numbers, shape = node.params.get("dimension_numbers"), node.inputs[0].shape
            lengths = [shape[axis] for axis in numbers.lhs_spec[2:]] if numbers else shape
            for length, stride in zip(lengths, strides, strict=True):
                is_strided = isinstance(stride, int) and stride > 1 and not length.is_fixed
                if is_strided and len({value % stride for value in length.values}) == 1:
                    found.append((length, stride))
    return list(dict.fromkeys(found))


def shape_guard(
    inputs: Mapping[Node, str], sizes: Mapping[Size, str], strided: Collection[tuple[Size, int]] = ()
) -> list[str]:
    """Write statements that refuse the shapes for which the draft's formulas are not known to hold."""
    lines = ["shapes = ["]
    for node, array in inputs.items():
        expected = as_tuple(formula(size, sizes) for size in node.shape)
        lines.append(f"    ({array}.shape, {expected}),")
    for length, stride in strided:
        lines.append(f"    (({formula(length, sizes)}) % {stride}, {length.full % stride}),")
    return [
        *lines,
        "]",
        "if any(given != drafted for given, drafted in shapes):",
        '    raise ValueError(f"this kernel was drafted for other shapes; given and expected: {shapes}")',
    ]
