"""One kernel in, one verdict out: lint, trace, compile, check, score.

Start reading at `api.check`, which opens a `Judge` and has it evaluate one kernel. Other parts of maxagent use the
names below and the types in `protocol`. Their workers may also use `worker/public.py`.
"""

from maxagent.judge.api import check
from maxagent.judge.checks.options import FULL_SHAPE_SECONDS
from maxagent.judge.children import DEVICE_START_SECONDS, require_started
from maxagent.judge.correctness.lint import lint
from maxagent.judge.emitted import GPU_INTERPRETER_FILE, TIMING_FILES, emitted_sources
from maxagent.judge.entries import preload_jax
from maxagent.judge.flydsl_submission import device_libraries
from maxagent.judge.languages import language_of
from maxagent.judge.measuring import MeasureResult, measure
from maxagent.judge.pipeline import DEFAULT_TIMEOUT, Judge, open_judge, require_timeout
from maxagent.judge.protocol.result import CheckResult
from maxagent.judge.reproduction import check_command, check_command_in_export
from maxagent.judge.targets.base import Target
from maxagent.judge.targets.detection import is_present
from maxagent.judge.targets.device import DEVICE_BUSY_SECONDS, Accelerator
from maxagent.judge.targets.registry import all_targets, find_target, stored_target
from maxagent.judge.user_files import read_kernel, require_jax_reference
from maxagent.judge.versions import tool_versions

__all__ = [
    "DEFAULT_TIMEOUT",
    "DEVICE_BUSY_SECONDS",
    "DEVICE_START_SECONDS",
    "FULL_SHAPE_SECONDS",
    "GPU_INTERPRETER_FILE",
    "TIMING_FILES",
    "Accelerator",
    "CheckResult",
    "Judge",
    "MeasureResult",
    "Target",
    "all_targets",
    "check",
    "check_command",
    "check_command_in_export",
    "device_libraries",
    "emitted_sources",
    "find_target",
    "is_present",
    "language_of",
    "lint",
    "measure",
    "open_judge",
    "preload_jax",
    "read_kernel",
    "require_jax_reference",
    "require_started",
    "require_timeout",
    "stored_target",
    "tool_versions",
]
