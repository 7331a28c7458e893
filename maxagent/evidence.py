"""Where a time comes from, and the words for that. Times from different sources are never compared."""

from collections.abc import Mapping
from typing import Any, Literal

TimeSource = Literal["measured", "compiled", "lowered"]
TIME_SOURCES: tuple[TimeSource, ...] = ("measured", "compiled", "lowered")  # The most certain first.

BASIS_WORDS = {"compiled": "compiled", "lowered": "lowered only"}


def time_source(evidence: str | None, basis: str) -> TimeSource:
    if evidence == "measured":
        return "measured"
    return "lowered" if basis == "lowered" else "compiled"


def describe_evidence(evidence: str | None, basis: str) -> str:
    """For example "estimated, lowered only". What was measured was compiled, so that goes unsaid."""
    return "measured" if evidence == "measured" else f"{evidence or 'no times'}, {BASIS_WORDS[basis]}"


def describe_time(time_ms: float, evidence: str | None, basis: str, *, is_lower_bound: bool = False) -> str:
    """For example "4.9 ms estimated, lowered only"."""
    return f"{'at least ' if is_lower_bound else ''}{time_ms:.4g} ms {describe_evidence(evidence, basis)}"


def describe_speedup(speedup: float) -> str:
    """Two decimals would show a very slow kernel's as 0."""
    return f"{speedup:.2f}×" if speedup >= 0.01 else f"{speedup:#.2g}×"


def describe_result_time(result: Mapping[str, Any]) -> str:
    """`result` holds the `check` fields."""
    if result["time_ms"] is None:
        return "no time"
    is_lower_bound = bool(result.get("time_is_lower_bound"))
    return describe_time(result["time_ms"], result["evidence"], result["basis"], is_lower_bound=is_lower_bound)


def describe_verdict(result: Mapping[str, Any]) -> str:
    """For example "invalid (lowered only): it needs 40 MiB of VMEM". `result` holds the `check` fields."""
    caveat = f" ({BASIS_WORDS['lowered']})" if result["basis"] == "lowered" else ""
    return f"{result['verdict']}{caveat}: {result['reason']}"
