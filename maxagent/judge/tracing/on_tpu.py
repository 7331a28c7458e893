"""The child that compiles a traced program with libtpu, which needs no chip, and estimates its time."""

import re
from typing import Any

import jax
from jax.experimental import topologies

from maxagent.judge.result import reports_rejection
from maxagent.judge.targets.base import BAD_TOPOLOGY, Assessment
from maxagent.judge.task import Platform, Task
from maxagent.judge.timing import tpu_schedule
from maxagent.judge.timing.tpu_time import estimate_program
from maxagent.judge.tracing import admission, jaxprs, rewrites, slices
from maxagent.judge.tracing.errors import stage
from maxagent.judge.tracing.exchange import KERNEL_FILE
from maxagent.judge.tracing.reduction import interpretation_seconds
from maxagent.judge.tracing.summary import Program
from maxagent.kernels.hardware import TpuChip


@reports_rejection
def assess(program: str, task: dict[str, Any], platform: dict[str, Any]) -> dict[str, Any]:
    known, target = Task(**task), Platform(**platform)
    chip = target.chip
    assert isinstance(chip, TpuChip)
    jax.config.update("jax_traceback_in_locations_limit", 1)
    slices.simulate(chip.devices)
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if chip.devices == 1 else {}
    try:
        devices = topologies.get_topology_desc(chip.topology, "tpu", **bounds).devices[: chip.devices]
    except (RuntimeError, ValueError) as error:
        return {BAD_TOPOLOGY: str(error).splitlines()[0][:300]}
    if len(devices) < chip.devices:
        return {BAD_TOPOLOGY: f"it has {len(devices)} devices, and `devices` is {chip.devices}"}
    with jaxprs.as_chip(target):
        loaded = admission.load(program, known, known.full, target, known.known_inputs())
        limit = max((admission.vmem_limit(call.vmem_limit_bytes, chip) for call in loaded.kernels), default=None)
        with stage("compile", "invalid", admission.first_kernel_line(loaded)):
            module, names = _compile(loaded, known, devices, limit)
    estimate = estimate_program(loaded, names, module, chip, known)
    lines = (line for line in module.splitlines() if any(f"%{name}" in line.partition(" = ")[0] for name in names))
    sizes = re.findall(r'"used_scoped_memory_configs":\[\{"memory_space":"1"[^}]*"size":"(\d+)"', "\n".join(lines))
    vmem = max(map(int, sizes), default=None)
    return Assessment(
        seconds=estimate.seconds,
        blind_spots=sorted(estimate.blind_spots),
        vmem_bytes=vmem,
        diagnosis={**estimate.diagnosis, "vmem_bytes": vmem, "vmem_limit_bytes": limit},
        flops=loaded.flops,
        kernel_shares=loaded.kernel_shares(known.traced_flops),
        interpretation_seconds=interpretation_seconds(loaded, known.full),
    ).model_dump(mode="json")


def _compile(program: Program, task: Task, devices: list[Any], limit: int | None) -> tuple[str, list[str]]:
    """The optimised HLO, and the name under which each kernel's schedule was dumped."""
    equations = [call.equation for call in program.kernels]

    def for_compiler(kernel: Any) -> Any:
        name = tpu_schedule.kernel_name(equations.index(kernel)) if kernel in equations else "unused"
        placed = jaxprs.with_inner_jaxprs(kernel, lambda body: rewrites.with_places(body, KERNEL_FILE))
        # The compiler names a kernel after its innermost scope. Its author's cost estimate must not reach XLA.
        scope = kernel.source_info.replace(name_stack=kernel.source_info.name_stack.extend(name))
        return rewrites.with_params(placed.replace(source_info=scope), interpret=False, cost_estimate=None, name=name)

    inputs, function = jaxprs.abstract(task.full.inputs), rewrites.with_kernels(program.traced, for_compiler)
    try:
        module = slices.spread(function, inputs, task.full.outputs, devices).lower(*inputs).compile().as_text()
    except jax.errors.JaxRuntimeError as error:
        if not limit or not re.search("memory space vmem|space=vmem", str(error), re.IGNORECASE):
            raise
        size = re.search(r"size ([\d.]+)M and limit", str(error))
        needed = int(float(size[1]) * admission.MIB) if size else None
        raise admission.overflow("with its temporaries the kernel needs", needed, limit) from None
    return module or "", [tpu_schedule.kernel_name(equations.index(one)) for one in equations]
