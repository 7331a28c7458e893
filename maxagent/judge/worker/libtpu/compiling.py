"""Compiling a traced program with libtpu, which needs no chip, and estimating its time from what that leaves."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.files import DUMP_FOLDER
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Task
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs, rewrites, slices
from maxagent.judge.worker.jaxpr.serialisation import KERNEL_FILE
from maxagent.judge.worker.libtpu.schedule import Dumps, kernel_name
from maxagent.judge.worker.libtpu.step_cycles import scheduled_cycles
from maxagent.judge.worker.libtpu.xla_time import XlaModel
from maxagent.judge.worker.tpu.time_model import Estimate, OutsideTime, estimate_program
from maxagent.kernels.hardware import TpuChip


class BadTopology(Exception):
    """The hardware table is at fault, and not the kernel."""


@dataclass(frozen=True)
class Compiled:
    """The optimised HLO, and the name under which each kernel's schedule was dumped."""

    module: str
    names: list[str]

    @property
    def vmem_bytes(self) -> int | None:
        lines = self.module.splitlines()
        kernels = (line for line in lines if any(f"%{name}" in line.partition(" = ")[0] for name in self.names))
        pattern = r'"used_scoped_memory_configs":\[\{"memory_space":"1"[^}]*"size":"(\d+)"'
        return max(map(int, re.findall(pattern, "\n".join(kernels))), default=None)

    def estimate(self, program: ProgramSummary, chip: TpuChip, task: Task) -> Estimate:
        dumps = Dumps(Path(DUMP_FOLDER))
        xla = XlaModel(self.module, dumps, TpuRates.of(chip, task.dtype), chip.cores, skipped=self.names)
        steps = []
        for call, name in zip(program.kernels, self.names, strict=True):
            schedule = dumps.of_kernel(name)
            if schedule is None or not len(schedule.owners):
                problem = "libtpu left no schedule that we can read, so the kernel's time is unknown"
                raise Rejected("unverified", problem)
            steps.append(scheduled_cycles(schedule, call.walk))
        outside = OutsideTime(xla.seconds, xla.link_seconds, xla.traffic_seconds, xla.bound, xla.blind_spots)
        return estimate_program(program, steps, outside, chip, task)


def devices_of(chip: TpuChip) -> list[Any]:
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if chip.devices == 1 else {}
    try:
        devices = topologies.get_topology_desc(chip.topology, "tpu", **bounds).devices[: chip.devices]
    except (RuntimeError, ValueError) as error:
        raise BadTopology(str(error).splitlines()[0][:300]) from error
    if len(devices) < chip.devices:
        raise BadTopology(f"it has {len(devices)} devices, and `devices` is {chip.devices}")
    return list(devices)


def compile_program(program: ProgramSummary, task: Task, devices: list[Any], limit: int | None) -> Compiled:
    """`limit` is the most VMEM that any of its kernels may use."""
    jax.config.update("jax_traceback_in_locations_limit", 1)
    equations = [call.equation for call in program.kernels]

    def for_compiler(kernel: Any) -> Any:
        name = kernel_name(equations.index(kernel)) if kernel in equations else "unused"
        placed = jaxprs.with_inner_jaxprs(kernel, lambda body: rewrites.with_places(body, KERNEL_FILE))
        # The compiler names a kernel after its innermost scope. Its author's cost estimate must not reach XLA.
        scope = kernel.source_info.replace(name_stack=kernel.source_info.name_stack.extend(name))
        return rewrites.with_params(placed.replace(source_info=scope), interpret=False, cost_estimate=None, name=name)

    inputs, function = jaxprs.abstract(task.full.inputs), rewrites.with_kernels(program.as_timed, for_compiler)
    try:
        module = slices.jit_on_devices(function, inputs, task.full.outputs, devices).lower(*inputs).compile().as_text()
    except jax.errors.JaxRuntimeError as error:
        if not limit or not re.search("memory space vmem|space=vmem", str(error), re.IGNORECASE):
            raise
        size = re.search(r"size ([\d.]+)M and limit", str(error))
        needed = int(float(size[1]) * admission.MIB) if size else None
        raise admission.overflow("with its temporaries the kernel needs", needed, limit) from None
    return Compiled(module or "", [kernel_name(equations.index(one)) for one in equations])
