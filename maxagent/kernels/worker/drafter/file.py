"""A whole kernel file: the kernels, the plain JAX around them, and their knobs."""

import collections
import inspect
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from maxagent.kernels.worker.drafter import helpers
from maxagent.kernels.worker.drafter.blocks import Choices
from maxagent.kernels.worker.drafter.graph import CannotDraft, Graph
from maxagent.kernels.worker.drafter.kernel import Kernel, template
from maxagent.kernels.worker.drafter.plain import PlainWriter
from maxagent.kernels.worker.drafter.planning import fuse
from maxagent.kernels.worker.drafter.sizes import Size, Unexplained, formula
from maxagent.kernels.worker.drafter.writing import Names, as_tuple

_HELPERS = {name: one for name, one in vars(helpers).items() if getattr(one, "__module__", "") == helpers.__name__}
_IMPORTS = {
    "functools.": "import functools",
    "Callable[": "from collections.abc import Callable",
    "Any": "from typing import Any",
    "def ": "\nimport jax",
    "jnp.": "import jax.numpy as jnp",
    " np.": "import numpy as np",
    "lax.": "from jax import lax",
    " pl.": "from jax.experimental import pallas as pl",
    "pltpu.": "from jax.experimental.pallas import tpu as pltpu",
    "primitives.": "from jax.extend.core import primitives",
}


@dataclass(frozen=True)
class TracedReference:
    """`traces` are of one function at several shapes, the full one first.

    `arguments` names all its parameters. Those at the positions in `statics` are Python scalars, and are no inputs of
    the traces. `sizes` are names for sizes, each with its value in every trace. `backward`, if given, has a trace for
    each shape too: from the inputs and the outputs' cotangents to the gradients of the float inputs.
    """

    traces: Sequence[Any]
    arguments: Sequence[str]
    statics: Mapping[int, Any] = field(default_factory=dict)
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    backward: Sequence[Any] = ()


@dataclass(frozen=True)
class KernelDraft:
    source: str
    summary: str


def draft(reference: TracedReference, vmem_mib: int, for_cpu: bool = False) -> list[KernelDraft]:
    """One for each way to fuse the reference, the boldest first. Raises `CannotDraft` if there is none."""
    drafts = [_for_most_shapes(reference, vmem_mib, for_cpu, whole_rows) for whole_rows in (True, False)]
    return list({one.source: one for one in drafts}.values())


def _for_most_shapes(reference: TracedReference, vmem_mib: int, for_cpu: bool, whole_rows: bool) -> KernelDraft:
    kept = list(range(len(reference.traces)))
    while True:
        try:
            return _File(reference, kept, whole_rows).draft(vmem_mib, for_cpu)
        except Unexplained as unexplained:
            kept = [number for place, number in enumerate(kept) if place not in unexplained.traces]


class _File:
    def __init__(self, reference: TracedReference, kept: list[int], whole_rows: bool) -> None:
        self._statics, self._names = reference.statics, Names([*_HELPERS, "forward", "backward", "gradients", "shapes"])
        self._arguments = [self._names.fresh(name) for name in reference.arguments]
        self._arrays = [name for place, name in enumerate(self._arguments) if place not in self._statics]
        self._size_hints = {
            Size.of(values[number] for number in kept): name for name, values in reference.sizes.items()
        }
        self._graphs = [
            Graph.of([traces[number] for number in kept]) for traces in (reference.traces, reference.backward) if traces
        ]
        self._kernels: list[Kernel] = []
        for graph in self._graphs:
            self._kernels += fuse(graph, dict(zip(graph.inputs, self._arrays, strict=False)), whole_rows=whole_rows)
        if not self._kernels:
            raise CannotDraft(_why_not(self._graphs[0]))

    def draft(self, vmem_mib: int, for_cpu: bool) -> KernelDraft:
        knobs: dict[str, Choices] = {}
        kernels = []
        for kernel in self._kernels:
            name = self._names.fresh(kernel.kind)
            prefix = f"{name.upper()}_" if len(self._kernels) > 1 else ""
            knobs |= {prefix + knob: choices for knob, choices in kernel.knobs().items()}
            kernels.append(kernel.write(name, prefix, for_cpu))
        definitions = [*kernels, *self._functions()]
        text = "\n".join(definitions)
        definitions += [
            inspect.getsource(one).rstrip() for name, one in _HELPERS.items() if re.search(rf"\b{name}\b", text)
        ]
        text = "\n".join(definitions)
        kinds = collections.Counter(
            f"{kernel.kind}{' over whole rows' * (kernel.has_whole_rows and kernel.kind == 'matmul')}"
            for kernel in self._kernels
        )
        summary = ", ".join(f"{count} × {kind}" if count > 1 else kind for kind, count in kinds.items())
        source = template("file").render(
            summary=f"Drafted by maxagent from the reference's jaxpr: {summary}.",
            imports=[line for sign, line in _IMPORTS.items() if sign in text],
            knobs={name: choices for name, choices in knobs.items() if re.search(rf"\b{name}\b", text)},
            vmem_mib=vmem_mib if "VMEM_LIMIT_BYTES" in text else None,
            definitions=definitions,
        )
        return KernelDraft(source.replace('"""\n\n\nimport', '"""\n\nimport'), summary)

    def _functions(self) -> list[str]:
        forward, arguments = self._graphs[0], ", ".join(self._arguments)
        if len(self._graphs) == 1:
            return [self._function("workload", forward, self._arguments, self._arrays)]
        cotangents = [self._names.fresh("cotangent") for _ in self._graphs[1].inputs[len(self._arrays) :]]
        both = [*self._arrays, *cotangents]
        return [
            "@jax.custom_vjp\n" + self._function("forward", forward, self._arrays, self._arrays),
            self._function("backward", self._graphs[1], both, both),
            template("gradient").render(arguments=arguments, arrays=", ".join(self._arrays)),
        ]

    def _function(self, name: str, graph: Graph, arguments: list[str], arrays: list[str]) -> str:
        names, sizes, lines = Names(self._names.taken), dict[Size, str](), []
        for array, node in zip(arrays, graph.inputs, strict=True):
            for axis, size in enumerate(node.shape):
                if not size.is_fixed and size not in sizes:
                    place = {len(node.shape) - 1: "width", 0: "length"}.get(axis, f"axis_{axis}")
                    sizes[size] = names.fresh(self._size_hints.get(size, f"{array}_{place}"))
                    lines.append(f"{sizes[size]} = {array}.shape[{axis}]")
        expected = [as_tuple(formula(size, sizes) for size in node.shape) for node in graph.inputs]
        if name != "backward":
            lines.append("shapes = [")
            lines += [f"    ({array}.shape, {shape})," for array, shape in zip(arrays, expected, strict=True)]
            lines += [
                "]",
                "if any(given != drafted for given, drafted in shapes):",
                '    raise ValueError(f"this kernel was drafted for other shapes; given and expected: {shapes}")',
            ]
        body = PlainWriter(graph, arrays, sizes, names)
        is_bare = len(body.results) == 1 and name != "backward"
        lines += [*body.lines, f"return {body.results[0] if is_bare else as_tuple(body.results)}"]
        return f"def {name}({', '.join(arguments)}):\n" + textwrap.indent("\n".join(lines), "    ")


def _why_not(graph: Graph) -> str:
    trivial = ("input", "literal", "constant", "result", "reshape", "broadcast_in_dim", "squeeze")
    operations = sorted({node.op for node in graph.nodes()}.difference(trivial))
    return (
        "it has no float matmul, row reduction or elementwise chain outside a loop"
        f"{' (it uses ' + ', '.join(operations[:8]) + ')' if operations else ''}"
    )
