"""The TPU targets' children: libtpu's compiler and Pallas's interpreter, neither of which needs the chip."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu

from maxagent.judge.arrays import INPUT_VARIANTS, variant_inputs, write_arrays
from maxagent.judge.program import Program
from maxagent.judge.result import Rejected
from maxagent.judge.targets.tpu_schedule import kernel_name
from maxagent.judge.task import Task
from maxagent.judge.tracing import jaxprs
from maxagent.judge.tracing.candidate import Candidate, Trace, reports_rejection, stage
from maxagent.judge.tracing.reduction import reduce_for_check
from maxagent.judge.tracing.reference import reference_function
from maxagent.judge.tracing.summary import live_operations
from maxagent.kernels.hardware import TpuChip, tpu_chips

_MIB = 2**20


@contextlib.contextmanager
def _as_chip(chip: TpuChip) -> Iterator[Any]:
    """Yields a device to compile for. Inside, `pltpu.get_tpu_info()` describes it."""
    one_chip = topologies.get_topology_desc(
        platform="tpu", topology_name=chip.topology, chips_per_host_bounds=(1, 1, 1)
    )
    device: Any = one_chip.devices[0]
    described = jax.sharding.AbstractDevice(device.device_kind, device.num_cores, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=described)):
        yield device


def _compile(function: Callable[..., Any], task: Task, device: Any) -> dict[str, Any]:
    inputs = jaxprs.abstract(task.inputs, jax.sharding.SingleDeviceSharding(device))
    compiled = jax.jit(function).lower(*inputs).compile()
    vmem = re.findall(
        r'"used_scoped_memory_configs":\[\{"memory_space":"1"[^}]*"size":"(\d+)"', compiled.as_text() or ""
    )
    costs: Any = compiled.cost_analysis() or {}
    # Negative where XLA does not know some part.
    return {"xla_seconds": max(costs.get("optimal_seconds", 0.0), 0.0), "vmem_bytes": max(map(int, vmem), default=None)}


def prepare(workload: dict[str, Any], task: dict[str, Any], chip: str) -> dict[str, Any]:
    """Compile the baseline the way a candidate is compiled."""
    known = Task(**task)
    with _as_chip(tpu_chips()[chip]) as device:
        return _compile_trace(Candidate(reference_function(workload, known), known).trace({}), known, device)


@reports_rejection
def evaluate(source: str, task: dict[str, Any], chip: str, interpret: bool) -> dict[str, Any]:
    known, hardware = Task(**task), tpu_chips()[chip]
    with _as_chip(hardware) as device:
        candidate = Candidate.from_source(source, known)
        full = candidate.trace({})
        _refuse_plain_overflow(full.program, hardware)
        with stage("compile", "invalid"):
            report = _compile_trace(full, known, device)
        if not interpret:
            return report
        reduced = reduce_for_check(candidate, full)
        _interpret(reduced, known)
    return {**report, "sizes": reduced.sizes}


def _compile_trace(trace: Trace, task: Task, device: Any) -> dict[str, Any]:
    live = [equation for equation, _ in live_operations(trace.jaxpr.jaxpr) if jaxprs.is_kernel(equation)]

    def for_compiler(kernel: Any) -> dict[str, Any]:
        # A name finds the kernel's schedule among the dumps. Its author's cost estimate must not reach XLA's.
        name = kernel_name(live.index(kernel)) if kernel in live else "unused"
        return {"interpret": False, "cost_estimate": None, "name": name}

    try:
        compiled = _compile(jaxprs.with_kernel_params(trace.jaxpr, for_compiler), task, device)
    except jax.errors.JaxRuntimeError as error:
        if "memory space vmem" not in str(error).lower() and "space=vmem" not in str(error):
            raise
        sizes = re.search(r"size ([\d.]+)M and limit ([\d.]+)M", str(error))
        detail = f"needs {sizes[1]} MiB, and the limit is {sizes[2]} MiB" if sizes else "needs more than the chip has"
        raise _overflow(f"with its temporaries the kernel {detail}") from None
    return {**compiled, "program": trace.program.model_dump(mode="json")}


def _refuse_plain_overflow(program: Program, chip: TpuChip) -> None:
    """The compiler can take minutes to find this out."""
    for call in program.kernels:
        limit = min(call.vmem_limit_bytes or chip.scoped_vmem_mib * _MIB, chip.vmem_mib * _MIB)
        if call.buffer_bytes > limit:
            raise _overflow(
                f"the blocks and scratch alone need {call.buffer_bytes / _MIB:.1f} MiB, "
                f"and the limit is {limit / _MIB:.0f} MiB"
            )


def _overflow(detail: str) -> Rejected:
    return Rejected("invalid", f"VMEM overflow: {detail}; use smaller blocks or raise vmem_limit_bytes")


def _interpret(trace: Trace, task: Task) -> None:
    mode = pltpu.InterpretParams()
    with stage("interpretation", "wrong"):
        function = jax.jit(jaxprs.with_kernel_params(trace.jaxpr, lambda _: {"interpret": mode}))
        for variant in INPUT_VARIANTS:
            write_arrays(
                Path(), variant, function(*variant_inputs(task.inputs_folder, task.inputs, trace.sizes, variant))
            )
