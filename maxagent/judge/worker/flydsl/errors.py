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
from maxagent.judge.worker.flydsl.interpreter.machine import BadLaunch
from maxagent.judge.worker.flydsl.ir import Unsupported
from maxagent.kernels.hardware import AmdChip
from maxagent.sandbox.child import announce, describe_exception, is_out_of_memory

_LDS_OVERFLOW = re.compile(r"local memory \((\d+)\) exceeds limit")
_NEEDS_LIBRARIES = re.compile(r"no libcall available|bitcode|__ocml")


@contextlib.contextmanager
def stage(name: str, on_error: Verdict, chip: AmdChip) -> Iterator[None]:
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
        if overflow := _LDS_OVERFLOW.search(str(error)):
            raise lds_overflow(int(overflow[1]), chip) from error
        text = describe_exception(error, Path("/nowhere"), limit=600).replace(f"{Path.cwd()}/", "")
        if isinstance(error, CompilerComplaint) or (name == "compile" and _NEEDS_LIBRARIES.search(text)):
            raise miscompiled(text.partition(": ")[2]) from error
        lines = lines_in("".join(traceback.format_tb(error.__traceback__)))[-1:] or lines_in(text)[:1]
        where = "".join(f" (kernel.py, line {line})" for line in lines)
        raise Rejected(
            on_error, f"{name} failed: {text}{where}", stage=name, line=lines[0] if lines else None
        ) from error
