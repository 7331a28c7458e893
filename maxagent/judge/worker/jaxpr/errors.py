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
from maxagent.judge.worker.jaxpr.jax_internals import line_in
from maxagent.judge.worker.jaxpr.serialisation import KERNEL_FILE
from maxagent.sandbox.child import announce, describe_exception, is_out_of_memory

_PLACE_AND_FOLDER = re.compile(r'[^\s"(]*[@/](?=kernel\.py)')


@contextlib.contextmanager
def stage(name: str, on_error: Verdict, line: int = 0) -> Iterator[None]:
    """`line` is blamed if the error names none."""
    announce(name)
    try:
        yield
    except Rejected:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise rejection_for(error, name, on_error, line) from error


def _lines_of_open_equations(error: BaseException | None) -> list[int]:
    """Outermost first. JAX's loops over a jaxpr all call their variable `eqn`."""
    if error is None:
        return []
    equations = (frame.f_locals.get("eqn") for frame, _ in traceback.walk_tb(error.__traceback__))
    lines = [line_in(KERNEL_FILE, one.source_info) for one in equations if isinstance(one, JaxprEqn)]
    lines += lines_in("".join(traceback.format_tb(error.__traceback__)))
    return [*filter(None, lines), *_lines_of_open_equations(error.__cause__)]


def rejection_for(error: Exception, stage_name: str, verdict: Verdict, line: int = 0) -> Rejected:
    # The innermost frame is exact. Failing that, Mosaic's message has a location, or JAX was at work on an equation.
    own = lines_in("".join(traceback.format_tb(error.__traceback__)))
    found = own[-1:] or lines_in(str(error))[:1] or _lines_of_open_equations(error)[-1:] or [line]
    text = _PLACE_AND_FOLDER.sub("", describe_exception(error, Path("/nowhere"), limit=600))
    facts: KernelDiagnosis = {
        "stage": stage_name,
        "line": found[0] or None,
        **rule_behind(f"{type(error).__name__}: {error}"),
    }
    if facts.get("rule") == "bounds":  # JAX finds a constant index that is out of bounds while it traces.
        verdict = "wrong"
    return Rejected(verdict, f"{stage_name} failed: {text}{f' (kernel.py, line {found[0]})' * bool(found[0])}", **facts)
