"""A verdict, with its figures and its evidence."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, cast

if TYPE_CHECKING:  # Workers import this module, and have no use for the store.
    from maxagent.runs import StoredResult

Verdict = Literal["correct", "wrong", "invalid", "timeout", "crashed", "unverified"]
Evidence = Literal["measured", "estimated"]
# How far a program got: through the chip's own compiler, or only through JAX's lowering and our rules.
Basis = Literal["compiled", "lowered"]


@dataclass(frozen=True)
class CheckResult:
    """A kernel that failed has no figures, nor has one for a target without `evidence`.

    `basis` says how the target judges, so a kernel that failed before it got that far has one too.
    `checked_shapes` lists the inputs' shapes for each check that ran. The intervals are 95% confidence intervals of
    measurements. `docs/judge.md` lists the keys of `diagnosis`.
    """

    verdict: Verdict
    reason: str
    target: str
    evidence: Evidence | None
    basis: Basis = field(default="compiled", kw_only=True)
    time_ms: float | None = None
    baseline_ms: float | None = None
    roofline_ms: float | None = None
    speedup: float | None = None
    roofline_fraction: float | None = None
    kernel_share: float | None = None
    checked_shapes: list[list[list[int]]] = field(default_factory=list)
    full_shape_checked: bool = False
    flops_source: Literal["get_flops", "jaxpr"] | None = None
    vmem_bytes: int | None = None
    notes: list[str] = field(default_factory=list)
    time_is_lower_bound: bool = False
    time_interval_ms: list[float] | None = None
    speedup_interval: list[float] | None = None
    diagnosis: dict[str, Any] = field(default_factory=dict)
    cached: bool = False
    confirmed: bool = False  # A search's winner, after it was judged a second time.
    checked_sizes: list[dict[str, int]] = field(default_factory=list)  # What was turned down, for each checked shape.
    roofline: dict[str, float] | None = None  # The work and the peaks that `roofline_ms` comes from.
    seed_speedup: float | None = None  # From a timing in turns with the kernel that it was bred from.
    seed_speedup_interval: list[float] | None = None

    def to_json(self) -> "StoredResult":
        return cast("StoredResult", dataclasses.asdict(self))


class Rejected(Exception):
    """A stage has reached a verdict, so the later ones do not run. Keywords go into its diagnosis."""

    def __init__(self, verdict: Verdict, reason: str, **diagnosis: Any) -> None:
        super().__init__(reason)
        self.verdict = verdict
        self.reason = reason
        self.diagnosis = diagnosis


def reports_rejection(entry: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """For a child's entry point: hand a `Rejected` to the parent as data."""

    @functools.wraps(entry)
    def wrapped(**arguments: Any) -> dict[str, Any]:
        try:
            return entry(**arguments)
        except Rejected as rejection:
            return {"rejected": rejection.verdict, "reason": rejection.reason, "diagnosis": rejection.diagnosis}

    return wrapped
