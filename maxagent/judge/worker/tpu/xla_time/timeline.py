"""XLA's fusions for a jaxpr, one after another, each with its time."""

from dataclasses import dataclass, replace

from jax.extend.core import Jaxpr

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.cost_model.tpu.fusions import NEGLIGIBLE_BYTES, FusionSummary, FusionTimer, Timeline
from maxagent.judge.cost_model.tpu.tiling import REGISTER_BYTES
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.judge.worker.analysis.work import flops
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.tpu.xla_time import links, traffic
from maxagent.judge.worker.tpu.xla_time.fusion import Fusion, fuse
from maxagent.judge.worker.tpu.xla_time.graph import Graph, Node, NodeKind, build_graph
from maxagent.judge.worker.tpu.xla_time.layouts import Copy, assign_layouts
from maxagent.judge.worker.tpu.xla_time.loops import Loop, read_loop
from maxagent.judge.worker.tpu.xla_time.operations import reread_bytes, work_of
from maxagent.judge.worker.tpu.xla_time.residency import Residency
from maxagent.kernels.hardware import TpuChip


def timeline_of(jaxpr: Jaxpr, chip: TpuChip, fitted: FittedConstants) -> Timeline:
    """The timeline of all that XLA compiles itself. The jaxpr's kernels take no time in it."""
    return _TimelineBuilder(chip, fitted).build(jaxpr, _Context(devices=chip.devices))


@dataclass(frozen=True)
class _Context:
    """Where a jaxpr runs: how often, under which named scopes, and over how many devices XLA must divide it."""

    devices: int
    repeats: float = 1
    scope: str = ""
    unroll_factor: int = 1  # It is that of the innermost loop.


class _TimelineBuilder:
    """Builds the timeline of a jaxpr, and of each loop, branch and `shard_map` in it."""

    def __init__(self, chip: TpuChip, fitted: FittedConstants) -> None:
        self._chip, self._fitted = chip, fitted
        self._timer = FusionTimer(chip, fitted)

    def build(self, jaxpr: Jaxpr, context: _Context, loop: Loop | None = None) -> Timeline:
        """If the jaxpr is the body of a `loop`, then `context` is that around the loop."""
        graph = build_graph(jaxpr, context.scope)
        layout_copies = assign_layouts(graph)
        fusions = fuse(graph)
        vmem_bytes = self._chip.vmem_mib * 2**20 * context.devices
        largest_kept = self._fitted.vmem_share * vmem_bytes
        # Fusions need room for their own tiles too.
        residency = Residency(graph, fusions, largest_kept, room_bytes=vmem_bytes - largest_kept)

        timeline = Timeline()
        loop_state: set[Node] = set()
        if loop:
            loop_state = {*_carried_inputs(graph, loop), *graph.outputs[: loop.carried]}
            self._add_copy(timeline, context.scope, _pin_loop_operands(graph, loop, residency), context)
            context = _inside(loop, context)

        for fusion in fusions:
            residency.start(fusion)
            self._add_fusion(timeline, fusion, residency, context)
            residency.finish(fusion)

        copies = [_free_if_in_vmem(copy, largest_kept) for copy in layout_copies]
        copies += traffic.copies_before_overwriting(graph, loop_state) + traffic.mask_conversions(graph)
        for copy in copies:
            self._add_copy(timeline, copy.node.scope, copy.moved_bytes, context)
        timeline.peak_bytes += traffic.peak_bytes(graph, fusions)
        return timeline

    def _add_copy(self, timeline: Timeline, scope: str, moved_bytes: float, context: _Context) -> None:
        timeline.operations.append(self._timer.copy(scope, moved_bytes, context.repeats, context.devices))

    def _add_fusion(self, timeline: Timeline, fusion: Fusion, residency: Residency, context: _Context) -> None:
        root = fusion.root
        if jaxprs.is_kernel(root.equation):
            timeline.kernel_scopes[id(root.equation)] = root.scope
        elif nested := self._nested_timeline(root, replace(context, scope=root.scope)):
            timeline.extend(nested)
        else:
            summary, blind_spots = self._summarise(fusion, residency, context)
            timeline.operations.append(self._timer.fusion(summary, context.repeats, context.devices))
            timeline.blind_spots |= blind_spots

    def _nested_timeline(self, node: Node, context: _Context) -> Timeline | None:
        """The timeline of a collective, a `shard_map`, a loop or a branch. It is None for any other operation."""
        if node.kind is not NodeKind.UNFUSED:
            return None
        equation, bodies = node.equation, jaxprs.inner_jaxprs(node.equation)
        sent_bytes = links.sent_bytes(equation, self._chip.devices)
        if sent_bytes is not None:
            timeline = Timeline()
            timeline.add_transfer(context.repeats * sent_bytes, self._timer.rates)
            return timeline
        if node.name == "shard_map":
            timeline = self.build(bodies[0], replace(context, devices=1))
            resharded_bytes = links.resharded_bytes(equation, equation.params["mesh"].size)
            timeline.add_transfer(context.repeats * resharded_bytes, self._timer.rates)
            return timeline
        if node.name in ("scan", "while"):
            loop = read_loop(equation)
            timeline = self.build(loop.body, context, loop)
            if loop.iterations is None:
                timeline.blind_spots.add("a loop whose length depends on data is counted once")
            return timeline
        if not bodies or node.name.startswith("scatter"):  # A scatter's jaxpr only combines two elements.
            return None
        branches = [self.build(body, context) for body in bodies]
        return max(branches, key=lambda branch: branch.seconds)

    def _summarise(self, fusion: Fusion, in_vmem: Residency, context: _Context) -> tuple[FusionSummary, set[str]]:
        """What one run of the fusion does, and the blind spots of that account."""
        read, written = traffic.bytes_by_array(fusion)
        read_bytes, written_bytes = sum(read.values()), sum(written.values())
        moved_bytes = sum(nbytes for node, nbytes in (*read.items(), *written.items()) if node not in in_vmem)
        moved_bytes += sum(map(reread_bytes, fusion.computed))

        work = Work(loads=read_bytes / REGISTER_BYTES, stores=written_bytes / REGISTER_BYTES)
        blind_spots = set()
        for node, share in fusion.computed.items():
            node_work = work_of(node, self._chip, self._fitted)
            if node_work is None:
                blind_spots.add(f"a {node.name} is counted by its traffic alone")
            else:
                work += node_work * share
        is_elementwise = all(node.kind is NodeKind.ELEMENTWISE for node in fusion.computed)
        if context.devices > 1 and not is_elementwise:
            blind_spots.add("transfers that XLA adds outside a shard_map are not counted")
        if read_bytes + written_bytes <= NEGLIGIBLE_BYTES:
            blind_spots.clear()

        node_flops = {node: share * flops(node.equation) for node, share in fusion.computed.items()}
        heaviest_first = sorted(node_flops, key=lambda node: -node_flops[node])
        summary = FusionSummary(
            name=heaviest_first[0].name,
            scopes=[node.scope for node in heaviest_first],
            flops=sum(node_flops.values()),
            work=work,
            moved_bytes=moved_bytes,
            iterations_per_launch=context.unroll_factor if is_elementwise else 1,
        )
        return summary, blind_spots


def _inside(loop: Loop, context: _Context) -> _Context:
    iterations = 1 if loop.iterations is None else loop.iterations
    return replace(context, repeats=context.repeats * iterations, unroll_factor=loop.unroll_factor)


def _carried_inputs(body: Graph, loop: Loop) -> list[Node]:
    return body.inputs[loop.constants : loop.constants + loop.carried]


def _pin_loop_operands(body: Graph, loop: Loop, residency: Residency) -> float:
    """Keep as many of a loop's operands in VMEM as fit, and return the bytes that then move once for all iterations."""
    carried_bytes = constant_bytes = 0.0
    for node, successor in zip(_carried_inputs(body, loop), body.outputs, strict=False):
        if residency.pin(node, [successor]):
            carried_bytes += node.nbytes
    for node in body.inputs[: loop.constants]:
        if node.users and residency.pin(node):
            constant_bytes += node.nbytes
    return 2 * carried_bytes + constant_bytes  # What is carried is also written back at the end.


def _free_if_in_vmem(copy: Copy, largest_kept: float) -> Copy:
    """An array that is small enough changes its layout within VMEM, so its copy costs only a launch."""
    array_bytes = copy.moved_bytes / 2
    return copy if array_bytes > largest_kept else Copy(copy.node, 0)
