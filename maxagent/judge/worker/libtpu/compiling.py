"""Compiling a traced program with libtpu, and estimating its time from what the compiler leaves."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jax.extend.core import JaxprEqn

from maxagent.judge.cost_model.tpu.program import TpuEstimate, estimate_program
from maxagent.judge.cost_model.tpu.rates import TpuRates
from maxagent.judge.protocol.files import DUMP_FOLDER
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.task import Task
from maxagent.judge.worker.analysis import admission
from maxagent.judge.worker.analysis.summary import ProgramSummary
from maxagent.judge.worker.jaxpr import jaxprs, rewrites, slices
from maxagent.judge.worker.jaxpr.serialisation import KERNEL_FILE
from maxagent.judge.worker.libtpu.hlo_time import HloTimer
from maxagent.judge.worker.libtpu.schedule import Dumps, kernel_name
from maxagent.judge.worker.libtpu.step_cycles import scheduled_cycles
from maxagent.judge.worker.tpu.kernel_time.summary import summarise_with_cycles
from maxagent.kernels.hardware import TpuChip

_USED_VMEM = re.compile(r'"used_scoped_memory_configs":\[\{"memory_space":"1"[^}]*"size":"(\d+)"')
# libtpu reports an overflow only in the text of its error.
_VMEM_OVERFLOW = re.compile("memory space vmem|space=vmem", re.IGNORECASE)
_NEEDED_MIB = re.compile(r"size ([\d.]+)M and limit")


class BadTopology(Exception):
    """libtpu does not accept a chip's `topology`. The hardware table is at fault, and not the kernel."""


@dataclass(frozen=True)
class CompiledProgram:
    """The optimised HLO, and for each of the program's kernels the name under which its schedule was dumped."""

    module: str
    kernel_names: list[str]

    @property
    def vmem_bytes(self) -> int | None:
        """The most VMEM that the compiler gave any of the kernels."""
        sizes = []
        for line in self.module.splitlines():
            defined_name = line.partition(" = ")[0]
            if any(f"%{name}" in defined_name for name in self.kernel_names):
                sizes += [int(size) for size in _USED_VMEM.findall(line)]
        return max(sizes, default=None)

    def estimate(self, program: ProgramSummary, chip: TpuChip, task: Task) -> TpuEstimate:
        """Estimate the program's time at the task's full shape, from the schedules in the dump folder."""
        dumps, rates = Dumps(Path(DUMP_FOLDER)), TpuRates.of(chip, task.dtype)
        xla = HloTimer(self.module, dumps, rates, chip.cores, self.kernel_names).total()
        kernels = []
        for call, name in zip(program.kernels, self.kernel_names, strict=True):
            schedule = dumps.of_kernel(name)
            if schedule is None or not len(schedule.owners):
                problem = "libtpu left no schedule that we can read, so the kernel's time is unknown"
                raise Rejected("unverified", problem)
            kernels.append(summarise_with_cycles(call, scheduled_cycles(schedule, call.walk)))
        output_bytes = sum(spec.nbytes for spec in task.full.outputs)
        return estimate_program(kernels, xla, output_bytes, program.blind_spots, chip, rates)


def devices_of(chip: TpuChip) -> list[Any]:
    """libtpu's stand-ins for the chip's devices, for which a program can be compiled. Raises `BadTopology`."""
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if chip.devices == 1 else {}
    try:
        devices = topologies.get_topology_desc(chip.topology, "tpu", **bounds).devices[: chip.devices]
    except (RuntimeError, ValueError) as error:
        raise BadTopology(str(error).splitlines()[0][:300]) from error
    if len(devices) < chip.devices:
        raise BadTopology(f"it has {len(devices)} devices, and `devices` is {chip.devices}")
    return list(devices)


def compile_program(program: ProgramSummary, task: Task, devices: list[Any], vmem_limit: int | None) -> CompiledProgram:
    """Compile the program at the task's full shape. `vmem_limit` is the most that any of its kernels may use."""
    jax.config.update("jax_traceback_in_locations_limit", 1)
    kernels = [call.equation for call in program.kernels]

    def name_of(kernel: JaxprEqn) -> str:
        return kernel_name(kernels.index(kernel)) if kernel in kernels else "unused"

    function = rewrites.with_kernels(program.as_timed, lambda kernel: _labelled(kernel, name_of(kernel)))
    inputs = jaxprs.abstract(task.full.inputs)
    try:
        module = slices.jit_on_devices(function, inputs, task.full.outputs, devices).lower(*inputs).compile().as_text()
    except jax.errors.JaxRuntimeError as error:
        if not vmem_limit or not _VMEM_OVERFLOW.search(str(error)):
            raise
        needed_mib = _NEEDED_MIB.search(str(error))
        needed_bytes = int(float(needed_mib[1]) * admission.MIB) if needed_mib else None
        raise admission.overflow("with its temporaries the kernel needs", needed_bytes, vmem_limit) from None
    return CompiledProgram(module or "", [name_of(kernel) for kernel in kernels])


def _labelled(kernel: JaxprEqn, name: str) -> JaxprEqn:
    """The kernel under this name, with each equation's place in its source location, where the schedule shows it."""
    placed = jaxprs.with_inner_jaxprs(kernel, lambda body: rewrites.with_places(body, KERNEL_FILE))
    # The compiler names a kernel after its innermost scope. Its author's cost estimate must not reach XLA.
    scope = kernel.source_info.replace(name_stack=kernel.source_info.name_stack.extend(name))
    return rewrites.with_params(placed.replace(source_info=scope), interpret=False, cost_estimate=None, name=name)
