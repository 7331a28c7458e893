"""A whole FlyDSL kernel file: its knobs, the parts that it uses, its kernels, their launcher and `workload`."""

import ast
import functools
import re
import textwrap
from pathlib import Path
from typing import Any

from maxagent.kernels import seeds
from maxagent.kernels.worker.drafter.amd import layouts
from maxagent.kernels.worker.drafter.amd.kernel_writer import KernelWriter
from maxagent.kernels.worker.drafter.amd.planning import cover
from maxagent.kernels.worker.drafter.file import KernelDraft, TracedReference, counted, for_most_shapes
from maxagent.kernels.worker.drafter.graph import Node
from maxagent.kernels.worker.drafter.reading import read_graph
from maxagent.kernels.worker.drafter.size_names import shape_guard
from maxagent.kernels.worker.drafter.sizes import Size, formula
from maxagent.kernels.worker.drafter.views import Axis, Labels
from maxagent.kernels.worker.drafter.writing import Names, as_tuple
from maxagent.source_files import read_source, variables_in

_PARTS = [
    Path(seeds.__file__).parent / "workloads" / "amd_parts.py",
    *(
        Path(__file__).parent / "parts" / f"{name}.py"
        for name in "view memory functions rows products attention".split()
    ),
]
# A draft gets an import if its code has the name before it.
_IMPORTS = {
    "builtins": "import builtins",
    "math": "import math",
    "operator": "import operator",
    "Callable": "from collections.abc import Callable",
    "Any": "from typing import Any",
    "flyc": "\nimport flydsl.compiler as flyc",
    "fx": "import flydsl.expr as fx",
    "torch": "import torch",
    "ir": "from flydsl._mlir import ir",
    "get_rocm_arch": "from flydsl.runtime.device import get_rocm_arch",
}
_OWN_NAMES = "launch launch_kernels stream sizes shapes indices float int bool any map".split()


def draft_flydsl(reference: TracedReference) -> list[KernelDraft]:
    """Return a draft whose kernels cover the whole reference. Raises `CannotDraft` with what is in the way."""
    return [for_most_shapes(reference, lambda kept: _FileWriter(reference, kept).write())]


@functools.cache
def _parts_source() -> str:
    """Return the code of all the parts, without their docstrings and imports."""
    bodies = []
    for source in map(read_source, _PARTS):
        imports = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        bodies.append("\n".join(source.splitlines()[imports[-1].end_lineno :]).strip())
    return "\n\n\n".join(bodies) + "\n"


class _FileWriter:
    """Covers the reference with kernels, from the traces numbered `kept_traces`, and writes them as one file."""

    def __init__(self, reference: TracedReference, kept_traces: list[int]) -> None:
        self._graph = read_graph([reference.traces[number] for number in kept_traces])
        self._kernels = cover(self._graph)
        part_names = re.findall(r"(?m)^(?:def |class )?(\w+)", _parts_source())
        self._global_names = Names([*part_names, *_IMPORTS, *_OWN_NAMES])
        self._kernel_names = [self._global_names.fresh(kernel.kind) for kernel in self._kernels]

        names = Names(self._global_names.taken)
        self._arguments = [names.fresh(name) for name in reference.arguments]
        arrays = [name for position, name in enumerate(self._arguments) if position not in reference.statics]
        self._inputs = dict(zip(self._graph.inputs, arrays, strict=True))
        # Each tensor that a kernel writes, with the node in whose shape it is allocated. The outputs come first.
        self._allocated = {layouts.view_of(output).tensor: output for output in self._graph.outputs}
        self._tensors = self._inputs | {tensor: names.fresh("out") for tensor in self._allocated}
        for kernel, name in zip(self._kernels, self._kernel_names, strict=True):
            for tensor in (layouts.view_of(stored).tensor for stored in kernel.stored):
                if tensor not in self._allocated:
                    self._allocated[tensor], self._tensors[tensor] = tensor, names.fresh(f"{name}_out")

        # An export calls a `launch` with JAX's arrays as they are, and has no scratch tensors to give it.
        arrays_as_they_are = all(node.shape and node.dtype != bool for node in (*self._inputs, *self._graph.outputs))
        has_scratch = len(self._allocated) > len(self._graph.outputs)
        self._launcher_name = "launch" if arrays_as_they_are and not has_scratch else "launch_kernels"

        self._size_names = reference.size_names(kept_traces)
        self._variables = self._size_names.variables(self._inputs, names)
        self._sizes = {size: variable.name for size, variable in self._variables.items()}

    def write(self) -> KernelDraft:
        writers = []
        for kernel, name in zip(self._kernels, self._kernel_names, strict=True):
            prefix = f"{name.upper()}_" if len(self._kernels) > 1 else ""
            hints = [self._tensors[layouts.view_of(operand).tensor] for operand in kernel.call.inputs]
            writers.append(KernelWriter(kernel, name, prefix, hints, self._global_names.taken))
        knobs = {name: setting for writer in writers for name, setting in writer.knobs.items()}
        self._size_names.add_constants(self._sizes, taken=[*knobs, *self._global_names.taken, *self._arguments])
        own_code = "\n\n\n".join(
            [*(writer.definition for writer in writers), self._launcher(writers), self._workload()]
        )
        parts = seeds.definitions(_parts_source(), variables_in(ast.parse(own_code))).strip()
        code = f"{parts}\n\n\n{own_code}\n"

        summary = counted(kernel.kind for kernel in self._kernels)
        used_names = variables_in(ast.parse(code))
        header = [
            f'"""Drafted by maxagent from the reference\'s jaxpr: {summary}."""\n',
            *(line for name, line in _IMPORTS.items() if name in used_names),
            "",
            *(f"{name} = {setting.value!r}" for name, setting in knobs.items()),
            "KNOBS = {",
            *(f"    {name!r}: {setting.choices}," for name, setting in knobs.items()),
            "}",
            *self._size_names.constant_lines(own_code),
        ]
        return KernelDraft("\n".join(header) + f"\n\n{code}", summary)

    def _launcher(self, writers: list[KernelWriter]) -> str:
        lines = [f"{name} = shape_of({array})[{axis}]" for name, array, axis in self._variables.values()]
        for kernel, name, writer in zip(self._kernels, self._kernel_names, writers, strict=True):
            loaded = zip(kernel.call.inputs, (load.detail.labels for load in kernel.loads), strict=True)
            stored = zip(
                kernel.stored, (kernel.region.fused[node].labels for node in kernel.region.outputs), strict=True
            )
            sizes = ", ".join(f"{axis.name!r}: {self._value(size)}" for axis, size in kernel.region.sizes.items())
            arguments = [self._operand(node, labels) for node, labels in (*loaded, *stored)]
            arguments += [*map(self._value, writer.numbers), f"{{{sizes}}}", "stream"]
            lines += [f"{name}(", *(f"    {argument}," for argument in arguments), ")"]
        parameters = ", ".join(f"{name}: fx.Tensor" for name in self._tensors.values())
        return f"@flyc.jit\ndef {self._launcher_name}({parameters}, stream: fx.Stream):\n" + textwrap.indent(
            "\n".join(lines), "    "
        )

    def _workload(self) -> str:
        lines = [*map(str, self._variables.values()), *shape_guard(self._inputs, self._sizes)]
        for tensor, node in self._allocated.items():
            allocation = f'torch.empty({self._value(node.shape)}, dtype=torch.{node.dtype.name}, device="cuda")'
            lines.append(f"{self._tensors[tensor]} = {allocation}")
        returned = [self._tensors[layouts.view_of(output).tensor] for output in self._graph.outputs]
        tensors = as_tuple(self._tensors.values())
        lines += [
            f"{self._launcher_name}(*map(as_argument, {tensors}), torch.cuda.current_stream())",
            f"return {', '.join(returned)}",
        ]
        return f"def workload({', '.join(self._arguments)}):\n" + textwrap.indent("\n".join(lines), "    ")

    def _operand(self, node: Node, labels: Labels) -> str:
        return f"Operand({', '.join([self._view(node), *map(self._axis, labels)])})"

    def _view(self, node: Node) -> str:
        if call := layouts.view_call(node):
            method, arguments = call
            return f"{self._view(layouts.viewed(node))}.{method}({', '.join(map(self._value, arguments))})"
        return f"View({self._tensors[node]}, {self._value(node.shape)})"

    def _axis(self, axis: Axis | None) -> str:
        if axis is None or not axis.steps:
            return repr(axis and axis.name)
        steps = [f"{operator} ({self._value(size)})" for operator, size in axis.steps]
        return f"lambda indices: indices[{axis.name!r}] {' '.join(steps)}"

    def _value(self, value: Any) -> str:
        """Write a number, a size, or a tuple of them."""
        if isinstance(value, tuple):
            return as_tuple(map(self._value, value))
        return formula(value, self._sizes) if isinstance(value, Size) else str(value)
