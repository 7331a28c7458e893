"""Turning what goes wrong in one of FlyDSL's children into a verdict."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from maxagent.judge.protocol.advice import lines_in
from maxagent.judge.protocol.result import Rejected, Verdict
from maxagent.judge.worker.flydsl.compiled import lds_overflow, miscompiled
from maxagent.judge.worker.flydsl.internals import CompilerComplaint
from maxagent.judge.worker.flydsl.interpreter.launch import BadLaunch
from maxagent.judge.worker.flydsl.ir import Unsupported
from maxagent.kernels.hardware import AmdChip
from maxagent.sandbox.child import announce, describe_exception, is_out_of_memory

# LLVM reports these two failures only in the text of its errors.
_LDS_OVERFLOW = re.compile(r"local memory \((\d+)\) exceeds limit")
_NEEDS_LIBRARIES = re.compile(r"no libcall available|bitcode|__ocml")


@contextlib.contextmanager
def stage(name: str, on_error: Verdict, chip: AmdChip) -> Iterator[None]:
    """Run a named stage of judging. An error that has no verdict of its own is rejected with `on_error`."""
    announce(name)
    try:
        yield
    except Rejected:
        raise
    except Unsupported as error:
        raise Rejected("unverified", f"our interpreter does not know {error}", stage=name, rule="unknown") from error
    except BadLaunch as error:
        raise Rejected("invalid", str(error), stage=name) from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise _rejection_for(error, name, on_error, chip) from error


def _rejection_for(error: Exception, stage_name: str, verdict: Verdict, chip: AmdChip) -> Rejected:
    """Classify an error from FlyDSL, from LLVM or from the kernel's own code."""
    if overflow := _LDS_OVERFLOW.search(str(error)):
        return lds_overflow(int(overflow[1]), chip)
    text = describe_exception(error, Path("/nowhere"), limit=600).replace(f"{Path.cwd()}/", "")
    lacks_libraries = stage_name == "compile" and _NEEDS_LIBRARIES.search(text)
    if isinstance(error, CompilerComplaint) or lacks_libraries:
        without_type_name = text.partition(": ")[2]
        return miscompiled(without_type_name)
    line = _line_in_kernel(error, text)
    where = "" if line is None else f" (kernel.py, line {line})"
    return Rejected(verdict, f"{stage_name} failed: {text}{where}", stage=stage_name, line=line)


def _line_in_kernel(error: Exception, text: str) -> int | None:
    """The kernel file's innermost line in the traceback, or else the first that the compiler's message names."""
    if traceback_lines := lines_in("".join(traceback.format_tb(error.__traceback__))):
        return traceback_lines[-1]
    return next(iter(lines_in(text)), None)
