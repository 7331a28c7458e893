"""Turning what goes wrong in a child into a verdict that names the line and the rule."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from jax.extend.core import JaxprEqn

from maxagent.judge.protocol.advice import lines_in, rule_behind
from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.judge.protocol.result import Rejected, Verdict
from maxagent.judge.worker.jaxpr.jax_internals import kernel_line
from maxagent.judge.worker.jaxpr.serialisation import KERNEL_FILE
from maxagent.kernels.imports.record import IMPORTED_FOLDER
from maxagent.sandbox.child import announce, describe_exception, is_out_of_memory

# What stands before `kernel.py` in a message: the scratch folder, or the place that `rewrites.with_places` wrote.
_PLACE_AND_FOLDER = re.compile(r'(?<![^\s"(])([@/][^\s"(]*)?[@/](?=kernel\.py)')
_MAX_MESSAGE_LENGTH = 600


@contextlib.contextmanager
def stage(name: str, on_error: Verdict, line: int = 0) -> Iterator[None]:
    """Announce a stage to the parent, and turn an error in it into a `Rejected` with the verdict `on_error`.

    `line` is blamed if the error names none. Running out of memory is left for the sandbox to report.
    """
    announce(name)
    try:
        yield
    except Rejected:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise rejection_for(error, name, on_error, line) from error


def rejection_for(error: Exception, stage_name: str, verdict: Verdict, line: int = 0) -> Rejected:
    """Describe an error of the candidate's, JAX's or the compiler's. `line` is blamed if the error names none."""
    line = _line_at_fault(error) or line
    rule = rule_behind(f"{type(error).__name__}: {error}")
    if rule.get("rule") == "bounds":  # JAX finds a constant index that is out of bounds while it traces.
        verdict = "wrong"
    description = describe_exception(error, Path(IMPORTED_FOLDER).resolve(), limit=_MAX_MESSAGE_LENGTH)
    message = _PLACE_AND_FOLDER.sub("", description)
    diagnosis: KernelDiagnosis = {"stage": stage_name, "line": line or None, **rule}
    return Rejected(verdict, f"{stage_name} failed: {message}{line_suffix(line)}", **diagnosis)


def line_suffix(line: int) -> str:
    """Return the end of a reason that points at a line of the kernel. Line 0 stands for none."""
    return f" ({KERNEL_FILE}, line {line})" if line else ""


def _line_at_fault(error: BaseException) -> int:
    """Return the line of the kernel that is behind an error, from the best evidence that there is, or else 0."""
    if lines := _lines_in_traceback(error):
        return lines[-1]  # The innermost frame is exact.
    if lines := lines_in(str(error)):
        return lines[0]  # Mosaic's message has a location.
    if lines := _lines_of_equations_at_work(error):
        return lines[-1]
    return 0


def _lines_in_traceback(error: BaseException) -> list[int]:
    return lines_in("".join(traceback.format_tb(error.__traceback__)))


def _lines_of_equations_at_work(error: BaseException | None) -> list[int]:
    """Return the lines of the equations that JAX was working on at an error and its causes, outermost first."""
    lines = []
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            equation = frame.f_locals.get("eqn")  # JAX's loops over a jaxpr all use this name.
            if isinstance(equation, JaxprEqn):
                lines.append(kernel_line(equation.source_info))
        lines += _lines_in_traceback(error)
        error = error.__cause__
    return [line for line in lines if line]
