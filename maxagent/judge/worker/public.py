"""All that another part's worker may use of the judge's. Like everything here, it is only for a child to import."""

from maxagent.judge.worker.analysis.hlo import FREE_OPCODES, Computation, Instruction, convolution_flops, parse_module
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.entries.on_device import measure_ceilings, start_device
from maxagent.judge.worker.inputs.pytrees import kernel_over_leaves, rebuild_structure
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr.jaxprs import all_equations, as_chip, byte_count, over_arrays, trace
from maxagent.judge.worker.jaxpr.serialisation import read_program, write_program
from maxagent.judge.worker.jaxpr.untimed import compiling_quickly
from maxagent.judge.worker.libtpu import whole_model as libtpu_estimate
from maxagent.judge.worker.tpu import whole_model as jaxpr_estimate
from maxagent.judge.worker.user_modules import import_source, withdraw_imports

__all__ = [
    "FREE_OPCODES",
    "Computation",
    "Instruction",
    "WorkloadFile",
    "all_equations",
    "as_chip",
    "byte_count",
    "compiling_quickly",
    "convolution_flops",
    "import_source",
    "jaxpr_estimate",
    "kernel_over_leaves",
    "libtpu_estimate",
    "measure_ceilings",
    "over_arrays",
    "parse_module",
    "read_program",
    "rebuild_structure",
    "start_device",
    "summarise",
    "trace",
    "withdraw_imports",
    "write_program",
]
