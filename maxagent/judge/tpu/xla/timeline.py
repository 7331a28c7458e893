"""XLA's fusions one after another, each with its time."""

import collections
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr

from maxagent.judge.tpu.fitted import Fitted
from maxagent.judge.tpu.pace import Pace
from maxagent.judge.tpu.time_model import OutsideTime
from maxagent.judge.tpu.units import REGISTER_BYTES, Work
from maxagent.judge.tpu.xla import links
from maxagent.judge.tpu.xla.fusion import Fusion, fuse
from maxagent.judge.tpu.xla.graph import Graph, Kind, Node
from maxagent.judge.tpu.xla.layouts import assign_layouts
from maxagent.judge.tpu.xla.operations import reread_bytes, work_of
from maxagent.judge.tracing import jaxprs, loop_turns, work
from maxagent.judge.tracing.scalars import Frame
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


def timeline_of(jaxpr: Jaxpr, chip: TpuChip, fitted: Fitted) -> Timeline:
    """Kernels take no time in it."""
    return _Pricer(chip, fitted).run(jaxpr, _Context(devices=chip.devices))


class _Pricer:
    def __init__(self, chip: TpuChip, fitted: Fitted) -> None:
        self._chip, self._fitted, self._pace = chip, fitted, Pace.of(chip, "bfloat16")

    def run(self, jaxpr: Jaxpr, context: _Context, fixed: int = 0, carried: int = 0) -> Timeline:
        """A loop's body has `fixed` inputs, and then `carried` ones whose next values are its first outputs."""
        graph, timeline = Graph(jaxpr, context.scope), Timeline()
        state = {*graph.inputs[fixed : fixed + carried], *graph.outputs[:carried]}
        copies = assign_layouts(graph) + _copies_before_overwriting(graph, state)
        fusions = fuse(graph)
        in_vmem = self._in_vmem(graph, state.union(graph.inputs[:fixed]), context)
        inner_peak = 0.0
        for fusion in fusions:
            root = fusion.written[0]
            if jaxprs.is_kernel(root.equation):
                continue
            if root.kind is Kind.UNFUSED and (inner := self._nested(root, context)):
                timeline.operations += inner.operations
                timeline.link_seconds += inner.link_seconds
                timeline.blind_spots |= inner.blind_spots
                inner_peak = max(inner_peak, inner.peak_bytes)
            else:
                timeline.operations.append(self._operation(fusion, in_vmem, context, timeline.blind_spots))
            in_vmem.update(node for node in fusion.read if node.nbytes <= self._vmem_bytes(context))
        timeline.operations += [self._copy(node, nbytes, context) for node, nbytes in copies]
        timeline.peak_bytes = inner_peak + _peak_bytes(fusions, graph)
        return timeline

    def _in_vmem(self, graph: Graph, of_loop: set[Node], context: _Context) -> set[Node]:
        """A kernel's copies are priced as those from main memory, so its operands and results are there."""
        kernels = [node for node in graph.nodes if node.equation and jaxprs.is_kernel(node.equation)]
        in_memory = {node for node in graph.nodes if node.kind is Kind.GIVEN} | set(graph.outputs)
        in_memory = (in_memory - of_loop).union(kernels, *(kernel.operands for kernel in kernels))
        return {node for node in graph.nodes if node not in in_memory and node.nbytes <= self._vmem_bytes(context)}

    def _vmem_bytes(self, context: _Context) -> float:
        """Of the largest value that stays in VMEM once it has been computed or read."""
        return self._fitted.vmem_share * self._chip.vmem_mib * 2**20 * context.devices

    def _copy(self, node: Node, nbytes: float, context: _Context) -> Operation:
        moved = context.repeats * nbytes if nbytes / 2 > self._vmem_bytes(context) else 0
        memory = moved / self._pace.bytes_per_second / context.devices
        seconds = memory + context.repeats * self._fitted.fusion_start_seconds
        return Operation("copy", [node.scope], 0, moved, seconds, memory, "memory")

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
            fixed, carries = work.scan_arity(equation)
            turns = replace(context, repeats=context.repeats * params["length"])
            return self.run(bodies[0], turns, fixed, carries)
        if node.name == "while":
            body, count = jaxprs.opened(params["body_jaxpr"]), _counted_turns(equation)
            turns = replace(context, repeats=context.repeats * (1 if count is None else count))
            inner = self.run(body, turns, params["body_nconsts"], len(body.outvars))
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

    def _operation(
        self, fusion: Fusion, in_vmem: Collection[Node], context: _Context, blind_spots: set[str]
    ) -> Operation:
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
        parts = sorted(weights, key=lambda node: -weights[node])
        return Operation(
            name=parts[0].name,
            scopes=[node.scope for node in parts],
            flops=context.repeats * sum(weights.values()),
            nbytes=context.repeats * moved,
            seconds=context.repeats * (seconds + fitted.fusion_start_seconds),
            memory_seconds=context.repeats * memory,
            bound="compute" if compute > memory else "memory",
        )


def _copies_before_overwriting(graph: Graph, state: set[Node]) -> list[tuple[Node, float]]:
    """An array that is changed in place is copied first if it is the caller's, or is needed afterwards."""
    kept, copies = {*graph.inputs, *graph.outputs} - state, []
    for node in graph.nodes:
        aliases = node.equation.params.get("input_output_aliases", ()) if node.equation else ()
        for place in [0] if node.name.startswith(_IN_PLACE) else dict(aliases):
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
    last_reads = {node: fusion.number for fusion in fusions for node in fusion.read}
    changes = np.zeros(len(fusions) + 1)
    for fusion in fusions:
        for node in set(fusion.written) - set(graph.outputs):
            changes[fusion.number] += node.nbytes
            changes[max(last_reads.get(node, 0), fusion.number) + 1] -= node.nbytes
    return float(changes.cumsum().max())


def _counted_turns(loop: Any) -> int | None:
    """Of a `while` whose test depends on constants alone."""
    params = loop.params
    test, body = jaxprs.opened(params["cond_jaxpr"]), jaxprs.opened(params["body_jaxpr"])
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def new_frame(jaxpr: Jaxpr, arguments: Any) -> Frame:
        return Frame(jaxpr, arguments, lambda _: None)

    operands = new_frame(body, ()).deferred(loop.invars)
    carry = loop_turns.Carry(body, operands[tested:fixed], operands[fixed:], new_frame)
    with np.errstate(all="ignore"):
        lengths = carry.lengths(test, operands[:tested], np.ones(1, bool), _MOST_TURNS)
    return None if lengths is None else int(lengths[0])
