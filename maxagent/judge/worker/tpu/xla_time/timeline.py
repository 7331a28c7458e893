"""XLA's fusions one after another, each with its time."""

import collections
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.worker.analysis import loop_carry, work
from maxagent.judge.worker.analysis.scalars import Frame
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.time_model import OutsideTime
from maxagent.judge.worker.tpu.units import REGISTER_BYTES, Work
from maxagent.judge.worker.tpu.xla_time import links
from maxagent.judge.worker.tpu.xla_time.fusion import Fusion, fuse, last_reads
from maxagent.judge.worker.tpu.xla_time.graph import Graph, Kind, Node
from maxagent.judge.worker.tpu.xla_time.layouts import assign_layouts
from maxagent.judge.worker.tpu.xla_time.operations import reread_bytes, work_of
from maxagent.judge.worker.tpu.xla_time.residency import Residency
from maxagent.kernels.hardware import TpuChip

_TRIFLE = 2**16  # Bytes. Bookkeeping on arrays this small, such as group sizes, cannot decide a ranking.
_IN_PLACE = ("dynamic_update_slice", "scatter")
_MOST_TURNS = 2**16


@dataclass(frozen=True)
class Operation:
    """One fusion with all its runs. `scopes` are those of its parts, the heaviest first."""

    name: str
    scopes: list[str]
    flops: float
    nbytes: float
    seconds: float
    memory_seconds: float
    bound: str


@dataclass
class Timeline:
    """`peak_bytes` is the most that the values between its fusions take at once."""

    operations: list[Operation] = field(default_factory=list)
    link_seconds: float = 0.0
    peak_bytes: float = 0.0
    blind_spots: set[str] = field(default_factory=set)
    kernel_scopes: dict[int, str] = field(default_factory=dict)  # By the identity of each kernel's equation.

    def add(self, inner: "Timeline") -> None:
        self.operations += inner.operations
        self.link_seconds += inner.link_seconds
        self.peak_bytes = max(self.peak_bytes, inner.peak_bytes)
        self.blind_spots |= inner.blind_spots
        self.kernel_scopes |= inner.kernel_scopes

    @property
    def seconds(self) -> float:
        return self.link_seconds + sum(operation.seconds for operation in self.operations)

    def as_outside_time(self) -> OutsideTime:
        parts: dict[str, float] = collections.defaultdict(float, memory=0.0)
        for operation in self.operations:
            parts[operation.bound] += operation.seconds
        traffic = sum(operation.memory_seconds for operation in self.operations)
        bound = max(parts, key=lambda part: parts[part])
        return OutsideTime(self.seconds, self.link_seconds, traffic, bound, self.blind_spots)


@dataclass(frozen=True)
class _Context:
    """Where a jaxpr runs: how often, under which scopes, and over how many devices XLA must divide it."""

    repeats: float = 1
    scope: str = ""
    devices: int = 1
    unrolled: int = 1  # Elementwise work of this many turns of a loop is one fusion.


@dataclass(frozen=True)
class _Loop:
    """Its body has `fixed` inputs, and then `carried` ones whose next values are its first outputs."""

    fixed: int
    carried: int
    turns: int
    unrolled: int = 1


def timeline_of(jaxpr: Jaxpr, chip: TpuChip, fitted: FittedConstants) -> Timeline:
    """Kernels take no time in it."""
    return _Pricer(chip, fitted).run(jaxpr, _Context(devices=chip.devices))


class _Pricer:
    def __init__(self, chip: TpuChip, fitted: FittedConstants) -> None:
        self._chip, self._fitted, self._pace = chip, fitted, TpuRates.of(chip, "bfloat16")

    def run(self, jaxpr: Jaxpr, context: _Context, loop: _Loop | None = None) -> Timeline:
        """`loop` is given for a loop's body, with the `context` around the loop."""
        graph, timeline = Graph(jaxpr, context.scope), Timeline()
        layout_copies, fusions = assign_layouts(graph), fuse(graph)
        vmem_bytes = self._chip.vmem_mib * 2**20 * context.devices
        largest = self._fitted.vmem_share * vmem_bytes
        residency = Residency(graph, fusions, largest, vmem_bytes - largest)  # Fusions need room for their own tiles.
        state: set[Node] = set()
        if loop:
            timeline.operations.append(self._copy(context.scope, _pin_operands(graph, loop, residency), context))
            state = {*graph.inputs[loop.fixed : loop.fixed + loop.carried], *graph.outputs[: loop.carried]}
            context = replace(context, repeats=context.repeats * loop.turns, unrolled=loop.unrolled)

        for fusion in fusions:
            root = fusion.written[0]
            residency.before(fusion)
            if jaxprs.is_kernel(root.equation):
                timeline.kernel_scopes[id(root.equation)] = root.scope
            elif root.kind is Kind.UNFUSED and (inner := self._nested(root, context)):
                timeline.add(inner)
            else:
                timeline.operations.append(self._operation(fusion, residency, context, timeline.blind_spots))
            residency.after(fusion)
        copies = [(node, nbytes if nbytes / 2 > largest else 0) for node, nbytes in layout_copies]
        copies += _copies_before_overwriting(graph, state) + _widened_masks(graph)
        timeline.operations += [self._copy(node.scope, nbytes, context) for node, nbytes in copies]
        timeline.peak_bytes += _peak_bytes(fusions, graph)
        return timeline

    def _copy(self, scope: str, nbytes: float, context: _Context) -> Operation:
        memory = context.repeats * nbytes / self._pace.bytes_per_second / context.devices
        seconds = memory + context.repeats * self._fitted.fusion_start_seconds
        return Operation("copy", [scope], 0, context.repeats * nbytes, seconds, memory, "memory")

    def _nested(self, node: Node, context: _Context) -> Timeline | None:
        """Of a loop, a branch, a `shard_map` or a collective."""
        equation, context = node.equation, replace(context, scope=node.scope)
        params, bodies = equation.params, jaxprs.inner_jaxprs(equation)
        if (sent := links.sent_bytes(equation, self._chip.devices)) is not None:
            return self._with_transfer(Timeline(), sent * context.repeats)
        if node.name == "shard_map":
            inner = self.run(bodies[0], replace(context, devices=1))
            return self._with_transfer(inner, context.repeats * links.resharded_bytes(equation, params["mesh"].size))
        if node.name == "scan":
            unrolled = work.unroll_factor(equation)
            return self.run(bodies[0], context, _Loop(*jaxprs.scan_arity(equation), params["length"], unrolled))
        if node.name == "while":
            body, count = jaxprs.opened(params["body_jaxpr"]), _counted_turns(equation)
            turns = 1 if count is None else count
            inner = self.run(body, context, _Loop(params["body_nconsts"], len(body.outvars), turns))
            if count is None:
                inner.blind_spots.add("a loop whose length depends on data is counted once")
            return inner
        if not bodies or node.name.startswith("scatter"):
            return None
        return max((self.run(body, context) for body in bodies), key=lambda branch: branch.seconds)

    def _with_transfer(self, timeline: Timeline, sent: float) -> Timeline:
        if sent and self._pace.link_bytes_per_second is None:
            timeline.blind_spots.add("transfers between chips are not counted")
        timeline.link_seconds += sent / (self._pace.link_bytes_per_second or math.inf)
        return timeline

    def _operation(self, fusion: Fusion, in_vmem: Residency, context: _Context, blind_spots: set[str]) -> Operation:
        chip, fitted = self._chip, self._fitted
        read, written = _traffic(fusion)
        total = Work(loads=sum(read.values()) / REGISTER_BYTES, stores=sum(written.values()) / REGISTER_BYTES)
        is_large = sum(read.values()) + sum(written.values()) > _TRIFLE
        weights: dict[Node, float] = {}
        for node, share in fusion.computed.items():
            own = work_of(node, chip, fitted)
            if own is None and is_large:
                blind_spots.add(f"a {node.name} is counted by its traffic alone")
            total += (own or Work()) * share
            weights[node] = share * work.flops(node.equation)
        if context.devices > 1 and is_large and any(node.kind is not Kind.ELEMENTWISE for node in fusion.computed):
            blind_spots.add("transfers that XLA adds outside a shard_map are not counted")

        moved = sum(nbytes for node, nbytes in (*read.items(), *written.items()) if node not in in_vmem)
        moved += sum(map(reread_bytes, fusion.computed))
        memory = moved / self._pace.bytes_per_second / context.devices
        cycles = total.cycles(chip.units, fitted)
        compute = cycles * self._pace.seconds_per_bundle / chip.cores / context.devices
        seconds = max(compute, memory + fitted.fusion_overlap_loss * compute)
        is_elementwise = all(node.kind is Kind.ELEMENTWISE for node in fusion.computed)
        seconds += fitted.fusion_start_seconds / (context.unrolled if is_elementwise else 1)
        parts = sorted(weights, key=lambda node: -weights[node])
        return Operation(
            name=parts[0].name,
            scopes=[node.scope for node in parts],
            flops=context.repeats * sum(weights.values()),
            nbytes=context.repeats * moved,
            seconds=context.repeats * seconds,
            memory_seconds=context.repeats * memory,
            bound="compute" if compute > memory else "memory",
        )


def _pin_operands(graph: Graph, loop: _Loop, residency: Residency) -> float:
    """The bytes that move once, for those of a loop's operands that then stay in VMEM."""
    fixed, carried = graph.inputs[: loop.fixed], graph.inputs[loop.fixed : loop.fixed + loop.carried]
    pairs = zip(carried, graph.outputs, strict=False)
    moved = sum(2 * node.nbytes for node, successor in pairs if residency.pin(node, [successor]))
    return moved + sum(node.nbytes for node in fixed if node.users and residency.pin(node))


def _widened_masks(graph: Graph) -> list[tuple[Node, float]]:
    """A kernel takes and gives booleans as words, so XLA converts them: a byte read, and four written."""
    arrays = ((node, array) for node in graph.kernels for array in (*node.equation.invars, *node.equation.outvars))
    return [(node, 5 * jaxprs.element_count(array)) for node, array in arrays if array.aval.dtype == bool]


def _overwritten(node: Node) -> list[int]:
    """The places of the operands that it changes in place."""
    if node.name.startswith(_IN_PLACE):
        return [0]
    params = node.equation.params if node.equation else {}
    first = getattr(params.get("grid_mapping"), "num_dynamic_grid_bounds", 0)
    return [first + place for place in dict(params.get("input_output_aliases", ()))]


def _copies_before_overwriting(graph: Graph, state: set[Node]) -> list[tuple[Node, float]]:
    """An array that is changed in place is copied first if it is the caller's, or is needed afterwards."""
    kept, copies = {*graph.inputs, *graph.outputs} - state, []
    for node in graph.nodes:
        for place in _overwritten(node):
            array = node.operands[place]
            if array in kept or array.users[-1] is not node:
                copies.append((node, 2 * array.nbytes))
    return copies


def _traffic(fusion: Fusion) -> tuple[dict[Node, float], dict[Node, float]]:
    """The bytes that it reads of each array, and those that it writes."""
    read = {node: share * node.nbytes for node, share in fusion.read.items()}
    results = [user for node in fusion.written for user in node.users if user.kind is Kind.GIVEN]
    written = {node: node.nbytes for node in (*fusion.written, *results)}
    root = fusion.written[0]
    if root.name.startswith(_IN_PLACE):
        update = root.operands[1 if root.name == "dynamic_update_slice" else 2]
        written[root] = min(root.nbytes, update.nbytes)
        read[root.operands[0]] = 0 if root.name == "dynamic_update_slice" else written[root]
    if root.name == "swap" and not root.users:
        read[root.operands[0]] = 0
    return read, written


def _peak_bytes(fusions: list[Fusion], graph: Graph) -> float:
    last_uses = last_reads(fusions)
    changes = np.zeros(len(fusions) + 1)
    for fusion in fusions:
        for node in set(fusion.written) - set(graph.outputs):
            changes[fusion.number] += node.nbytes
            changes[max(last_uses.get(node, 0), fusion.number) + 1] -= node.nbytes
    return float(changes.cumsum().max())


def _counted_turns(loop: Any) -> int | None:
    """Of a `while` whose test depends on constants alone."""
    params = loop.params
    test, body = jaxprs.opened(params["cond_jaxpr"]), jaxprs.opened(params["body_jaxpr"])
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    operands = Frame(body, (), lambda _: None).deferred(loop.invars)
    carry = loop_carry.Carry(body, operands[tested:fixed], operands[fixed:], lambda _: None)
    with np.errstate(all="ignore"):
        lengths = carry.trip_counts(test, operands[:tested], np.ones(1, bool), _MOST_TURNS)
    return None if lengths is None else int(lengths[0])
