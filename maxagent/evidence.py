"""Where a time comes from, and the words for that. Times from different sources are never compared."""

from typing import Literal

Evidence = Literal["measured", "estimated"]
# How far a program got: through the chip's own compiler, or only through JAX's lowering and our rules.
Basis = Literal["compiled", "lowered"]
# A time is measured on a device, or else it is an estimate on one of the two bases.
TimeSource = Literal["measured", "compiled", "lowered"]
TIME_SOURCES: tuple[TimeSource, ...] = ("measured", "compiled", "lowered")  # The most certain first.

BASIS_WORDS = {"compiled": "compiled", "lowered": "lowered only"}


def time_source(evidence: str | None, basis: str) -> TimeSource:
    """The source of the times that have this evidence and this basis."""
    if evidence == "measured":
        return "measured"
    return "lowered" if basis == "lowered" else "compiled"


def describe_evidence(evidence: str | None, basis: str) -> str:
    """The words that go with a time, such as "estimated, lowered only". What was measured needs no basis."""
    return "measured" if evidence == "measured" else f"{evidence or 'no times'}, {BASIS_WORDS[basis]}"


def describe_time(time_ms: float, evidence: str | None, basis: str, *, is_lower_bound: bool = False) -> str:
    """A time with its evidence, such as "4.9 ms estimated, lowered only"."""
    return f"{'at least ' if is_lower_bound else ''}{time_ms:.4g} ms {describe_evidence(evidence, basis)}"


def describe_speedup(speedup: float) -> str:
    """A speed-up with two decimals, or with two digits where two decimals would show it as 0."""
    return f"{speedup:.2f}×" if speedup >= 0.01 else f"{speedup:#.2g}×"
