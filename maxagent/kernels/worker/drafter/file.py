"""A whole kernel file: the kernels, the plain JAX around them, and their knobs."""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from maxagent.kernels.worker.drafter import causal_masks
from maxagent.kernels.worker.drafter.algebra import reassociate
from maxagent.kernels.worker.drafter.backends import Backend
from maxagent.kernels.worker.drafter.base_kernel import BaseKernel
from maxagent.kernels.worker.drafter.blocks import Choices
from maxagent.kernels.worker.drafter.graph import CannotDraft, Graph
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.kernel_writer import template
from maxagent.kernels.worker.drafter.picks import picks_as_sums
from maxagent.kernels.worker.drafter.plain import PlainWriter
from maxagent.kernels.worker.drafter.planning import product_anchors
from maxagent.kernels.worker.drafter.reading import read_graph
from maxagent.kernels.worker.drafter.residuals import split_passes
from maxagent.kernels.worker.drafter.scales import move_scales
from maxagent.kernels.worker.drafter.size_names import SizeNames, shape_guard, strided_lengths
from maxagent.kernels.worker.drafter.sizes import Size, Unexplained
from maxagent.kernels.worker.drafter.writing import Names, as_tuple, mentions

# Each pass that changes a graph gives further drafts, whose summaries end with these words.
_REWRITES = {"reassociated": reassociate, "with scales moved": move_scales, "with gathers as sums": picks_as_sums}
_GRADIENT_REMARKS = {"saved for XLA": "with XLA's backward pass", "recomputed": "recomputing"}
_OWN_NAMES = "forward", "backward", "saving", "gradients", "differentiable", "shapes"
_OWN_NAMES_FOR_MASKS = "with_any_mask", "with_causal_mask", "looks_ahead"
# A draft gets an import if its code holds the text before it.
_IMPORTS = {
    "functools.": "import functools",
    "Callable[": "from collections.abc import Callable",
    "Any": "from typing import Any",
    "NamedTuple": "from typing import NamedTuple",
    "def ": "\nimport jax",
    "jnp.": "import jax.numpy as jnp",
    " np.": "import numpy as np",
    "lax.": "from jax import lax",
    " pl.": "from jax.experimental import pallas as pl",
    "plgpu.": "from jax.experimental.pallas import mosaic_gpu as plgpu",
    "pltpu.": "from jax.experimental.pallas import tpu as pltpu",
    "primitives.": "from jax.extend.core import primitives",
}


@dataclass(frozen=True)
class TracedReference:
    """What the drafter starts from: traces of one function at several shapes, the full shape first."""

    traces: Sequence[Any]
    arguments: Sequence[str]  # The names of all its parameters.
    statics: Mapping[int, Any] = field(default_factory=dict)  # Python scalars by position. The traces do not take them.
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # Named sizes, with their value in each trace.
    # If given, a trace for each shape, from the inputs and the cotangents to the outputs and the gradients.
    backward: Sequence[Any] = ()
    config_keys: Collection[str] = ()  # Those of `sizes` that are keys of the workload's `CONFIG`, and not globals.
    primitives: Collection[str] = ()  # The names of all that its traces use, at any depth.

    def size_names(self, kept_traces: list[int]) -> SizeNames:
        """Return what names the sizes of a draft from the traces with these numbers."""
        hints = {Size.of(values[number] for number in kept_traces): name for name, values in self.sizes.items()}
        return SizeNames(hints, self.config_keys)


@dataclass(frozen=True)
class KernelDraft:
    """A kernel file, and a few words on its kernels, such as `2 × matmul`."""

    source: str
    summary: str
    holds_every_product: bool = False  # None of the forward pass is left to XLA.


@dataclass(frozen=True)
class _Way:
    """One way to draft a reference."""

    whole_rows: bool = True
    rewrite: str | None = None
    # The backward pass reads what the forward one saved, or computes it again. Or each kernel has its own.
    gradient: Literal["saved", "saved for XLA", "recomputed", "by kernel"] = "saved"
    tests_the_mask: bool = False  # It has further kernels for a mask that turns out to be causal.


@dataclass(frozen=True)
class _IfCausal:
    """The reference with its kernels, as it is if the argument named `mask` hides all above the diagonal."""

    graph: Graph
    kernels: Sequence[BaseKernel]
    mask: str


def draft(reference: TracedReference, backend: Backend) -> list[KernelDraft]:
    """Return a draft for each way to fuse the reference, the boldest first, and then for each way to rewrite it.

    Raises `CannotDraft` if there is none.
    """

    def written(way: _Way) -> KernelDraft:
        return for_most_shapes(reference, lambda kept: _FileWriter(reference, backend, kept, way).write())

    by_source: dict[str, KernelDraft] = {}
    refusals: dict[_Way, CannotDraft] = {}
    for way in _ways(reference, backend):
        try:
            drafted = written(way)
        except CannotDraft as refusal:
            refusals[way] = refusal
            continue
        by_source.setdefault(drafted.source, drafted)
        if way.gradient == "by kernel" or (way == _Way() and not reference.backward):
            with contextlib.suppress(CannotDraft):
                tested = written(dataclasses.replace(way, tests_the_mask=True))
                by_source[tested.source] = tested
        # The other ways would hold all of an attention's scores. They stay if the reference has rules for tangents.
        is_enough = way.gradient == "by kernel" and drafted.holds_every_product
        if is_enough and "custom_jvp_call" not in reference.primitives:
            break
    if not by_source:
        raise refusals[_Way()]
    return list(by_source.values())


def _ways(reference: TracedReference, backend: Backend) -> list[_Way]:
    rewrites = [None, *_REWRITES, *backend.rewrites()]
    ways = [_Way(whole_rows, rewrite) for rewrite, whole_rows in itertools.product(rewrites, (True, False))]
    if not reference.backward:
        return ways
    ways += [_Way(gradient="saved for XLA"), *(_Way(rewrite=rewrite, gradient="recomputed") for rewrite in rewrites)]
    # Plain code that JAX differentiates loses the reference's own rules. The judge's random cotangents show whether
    # one for tangents, which is linear, mattered. They may not reach where one for cotangents does, such as a clip.
    return ways if "custom_vjp_call" in reference.primitives else [_Way(gradient="by kernel"), *ways]


def for_most_shapes(reference: TracedReference, write: Callable[[list[int]], KernelDraft]) -> KernelDraft:
    """Leave out traces until the others' differences can all be explained. `write` gets the numbers of those kept."""
    kept_traces = list(range(len(reference.traces)))
    while True:
        try:
            return write(kept_traces)
        except Unexplained as unexplained:
            kept_traces = [number for index, number in enumerate(kept_traces) if index not in unexplained.traces]


class _FileWriter:
    """Fuses the reference, from the traces numbered `kept_traces`, and writes the result as one file."""

    def __init__(self, reference: TracedReference, backend: Backend, kept_traces: list[int], way: _Way) -> None:
        def kept(items: Sequence[Any]) -> list[Any]:
            return [items[number] for number in kept_traces if items]

        self._backend = backend
        self._helpers = _helpers_of(backend)
        self._names = Names([*self._helpers, *_OWN_NAMES, *_OWN_NAMES_FOR_MASKS])
        self._arguments = [self._names.fresh(name) for name in reference.arguments]
        self._arrays = [name for position, name in enumerate(self._arguments) if position not in reference.statics]
        self._size_names = reference.size_names(kept_traces)
        self._knobs: dict[str, Choices] = {}
        self._output_count = len(reference.traces[0].outvars)
        self._forward, self._backward = _read_passes(kept(reference.traces), kept(reference.backward), way)
        self._strided = strided_lengths(self._forward)  # Before kernels take the place of its convolutions.
        self._remarks = list(filter(None, [way.rewrite, _GRADIENT_REMARKS.get(way.gradient)]))
        rewrite = way.rewrite
        graphs = [graph for graph in (self._forward, self._backward) if graph]
        rewrites = _REWRITES | backend.rewrites()
        if rewrite and not sum(map(rewrites[rewrite], graphs)):
            raise CannotDraft("the rewrite changes nothing")

        self._kernels: list[BaseKernel] = []
        for graph in graphs:
            if graph is self._forward or way.gradient != "saved for XLA":
                self._kernels += self._fuse(graph, way)
        if not self._kernels:
            raise CannotDraft(", or ".join(filter(None, [_why_no_kernel(self._forward), backend.limits])))
        self._if_causal = self._fuse_as_causal(kept(reference.traces), way) if way.tests_the_mask else None

    def _fuse(self, graph: Graph, way: _Way) -> Sequence[BaseKernel]:
        input_names = dict(zip(graph.inputs, self._arrays, strict=False))
        if way.gradient == "by kernel":
            return self._backend.fuse_trainable(graph, input_names)
        return self._backend.fuse(graph, input_names, whole_rows=way.whole_rows)

    def _fuse_as_causal(self, traces: list[Any], way: _Way) -> _IfCausal:
        graph = read_graph(traces, keeps_stop_gradient=way.gradient == "by kernel")
        mask = self._arrays[causal_masks.make_mask_causal(graph)]
        kernels = self._fuse(graph, way)
        if len(kernels) != len(self._kernels) or _count_skipping(kernels) <= _count_skipping(self._kernels):
            raise CannotDraft("a causal mask lets it skip nothing more")
        self._remarks.append("with a path for a causal mask")
        return _IfCausal(graph, kernels, mask)

    def write(self) -> KernelDraft:
        definitions = []
        names = [self._names.fresh(kernel.kind) for kernel in self._kernels]
        prefixes = [f"{name.upper()}_" if len(names) > 1 else "" for name in names]
        kernels = list(zip(self._kernels, names, prefixes, strict=True))
        if self._if_causal:  # Only one path is timed, so the two share their knobs.
            causal_names = [self._names.fresh(f"causal_{name}") for name in names]
            kernels += zip(self._if_causal.kernels, causal_names, prefixes, strict=True)
        for kernel, name, knob_prefix in kernels:
            kernel.set_name(name)
            self._knobs |= {knob_prefix + knob: choices for knob, choices in self._backend.knobs(kernel).items()}
            definitions.append(self._backend.write(kernel, name, knob_prefix))
        definitions += self._workload_functions()
        definitions += _helpers_used_in("\n".join(definitions), self._helpers)

        code = "\n".join(definitions)
        summary = ", ".join([counted(kernel.summary for kernel in self._kernels), *self._remarks])
        source = template("file").render(
            summary=f"Drafted by maxagent from the reference's jaxpr: {summary}.",
            imports=[line for marker, line in _IMPORTS.items() if marker in code],
            knobs={name: choices for name, choices in self._knobs.items() if mentions(code, name)},
            constants=self._size_names.constant_lines(code),
            vmem_mib=self._backend.vmem_mib if "VMEM_LIMIT_BYTES" in code else None,
            definitions=definitions,
        )
        # With no import from the standard library, the blank line before JAX's is one too many.
        source = source.replace('"""\n\n\nimport', '"""\n\nimport')
        return KernelDraft(source, summary, holds_every_product=not product_anchors(self._forward))

    def _workload_functions(self) -> list[str]:
        """Write `workload`, and if there is a backward pass, the two halves of its custom gradient."""
        if causal := self._if_causal:
            arguments, arrays = ", ".join(self._arguments), ", ".join(self._arrays)
            return [
                self._function("with_any_mask", self._forward, self._arrays, self._arrays),
                self._function("with_causal_mask", causal.graph, self._arrays, self._arrays),
                causal_masks.CHOICE.format(arguments=arguments, arrays=arrays, mask=causal.mask),
            ]
        if self._backward is None:
            return [self._function("workload", self._forward, self._arguments, self._arrays)]
        saved = [self._names.fresh("saved") for _ in self._forward.outputs[self._output_count :]]
        cotangents = [self._names.fresh("cotangent") for _ in self._backward.inputs[len(self._arrays) + len(saved) :]]
        backward_arrays = [*self._arrays, *saved, *cotangents]
        return [
            self._function("forward", self._forward, self._arrays, self._arrays),
            self._function("backward", self._backward, backward_arrays, backward_arrays),
            template("gradient").render(
                arguments=", ".join(self._arguments), arrays=", ".join(self._arrays), output_count=self._output_count
            ),
        ]

    def _function(self, name: str, graph: Graph, parameters: list[str], arrays: list[str]) -> str:
        """Write a graph as a function. `arrays` are those of its parameters that are the graph's inputs."""
        names = Names(self._names.taken)
        inputs = dict(zip(graph.inputs, arrays, strict=True))
        variables = self._size_names.variables(inputs, names)
        sizes = {size: variable.name for size, variable in variables.items()}
        lines = list(map(str, variables.values()))
        is_backward = graph is self._backward
        if not is_backward:
            lines += shape_guard(inputs, sizes, self._strided)
        self._size_names.add_constants(sizes, taken=[*self._knobs, "VMEM_LIMIT_BYTES", *self._arguments])
        body = PlainWriter(graph, arrays, sizes, names)
        returns_bare_array = len(body.results) == 1 and self._backward is None
        lines += [*body.lines, f"return {body.results[0] if returns_bare_array else as_tuple(body.results)}"]
        return f"def {name}({', '.join(parameters)}):\n" + textwrap.indent("\n".join(lines), "    ")


def _read_passes(traces: list[Any], with_gradients: list[Any], way: _Way) -> tuple[Graph, Graph | None]:
    """Return the forward pass, and the backward pass if it is to be written as a function."""
    if not with_gradients or way.gradient == "by kernel":
        return read_graph(traces, keeps_stop_gradient=bool(with_gradients)), None
    both, output_count = read_graph(with_gradients), len(traces[0].outvars)
    if way.gradient == "recomputed":
        return read_graph(traces), Graph(both.inputs, both.outputs[output_count:])
    return split_passes(both, len(traces[0].invars), output_count)


def _count_skipping(kernels: Sequence[BaseKernel]) -> int:
    """Count the attentions that skip what a positional mask hides."""
    return sum(bool(isinstance(kernel, Kernel) and kernel.attention and kernel.attention.visible) for kernel in kernels)


def _helpers_of(backend: Backend) -> dict[str, Any]:
    return {
        name: function
        for module in backend.helper_modules
        for name, function in vars(module).items()
        if getattr(function, "__module__", "") == module.__name__
    }


def _helpers_used_in(code: str, helpers: Mapping[str, Any]) -> list[str]:
    """Return the sources of the helpers that the code needs. A helper may use those that are defined before it."""
    sources: list[str] = []
    for name, helper in reversed(list(helpers.items())):
        if any(mentions(text, name) for text in (code, *sources)):
            sources.insert(0, inspect.getsource(helper).rstrip())
    return sources


def counted(kinds: Iterable[str]) -> str:
    """List the kinds of some kernels, as in `2 × matmul, rowwise`."""
    counts = collections.Counter(kinds)
    return ", ".join(f"{count} × {words}" if count > 1 else words for words, count in counts.items())


def _why_no_kernel(graph: Graph) -> str:
    trivial = ("input", "literal", "constant", "result", "reshape", "broadcast_in_dim", "squeeze")
    operations = sorted({node.op for node in graph.nodes()}.difference(trivial))
    reason = "it has no float matmul, row reduction or elementwise chain outside a loop"
    return f"{reason} (it uses {', '.join(operations[:8])})" if operations else reason
