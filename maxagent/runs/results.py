"""The results that the store keeps: a candidate's verdict, and the outcome of a search or of a migration.

Like the types in `settings.py`, these describe JSON, and rows of earlier formats lack the keys that are `NotRequired`.
"""

from typing import Literal, NotRequired, TypedDict

from maxagent.evidence import BASIS_WORDS, Basis, Evidence, describe_time
from maxagent.runs.dispatch import StoredDispatch

StoredVerdict = Literal["correct", "wrong", "invalid", "timeout", "crashed", "unverified"]
MigrationStatus = Literal["verified", "unverified", "mismatch", "unsupported"]


class StoredDiagnosis(TypedDict, total=False):
    """The keys of the judge's `KernelDiagnosis` that are read back from the store by name. A row may hold others."""

    advice: str
    bound: Literal["compute", "memory", "latency", "links", "xla"]
    rule: str  # Only shown and grouped by, so it may be a name that the judge no longer uses.
    stage: str
    vmem_bytes: int | None
    vmem_limit_bytes: int | float | None
    estimated_ms: float | None
    estimate_basis: Basis
    withdrawn_verdict: StoredVerdict  # Only the upgrade to format 6 writes this.


class StoredResult(TypedDict):
    """A `CheckResult` as JSON, as `maxagent check --json` prints it. That class describes the fields."""

    verdict: StoredVerdict
    reason: str
    target: str
    evidence: Evidence | None
    basis: Basis
    time_ms: float | None
    baseline_ms: float | None
    roofline_ms: float | None
    speedup: float | None
    roofline_fraction: float | None
    kernel_share: float | None
    checked_shapes: list[list[list[int]]]
    full_shape_checked: bool
    flops_source: Literal["get_flops", "jaxpr"] | None
    vmem_bytes: int | None
    notes: list[str]
    time_is_lower_bound: NotRequired[bool]
    time_interval_ms: NotRequired[list[float] | None]
    speedup_interval: NotRequired[list[float] | None]
    diagnosis: NotRequired[StoredDiagnosis]
    cached: NotRequired[bool]
    confirmed: NotRequired[bool]
    checked_sizes: NotRequired[list[dict[str, int]]]
    roofline: NotRequired[dict[str, float] | None]
    seed_speedup: NotRequired[float | None]
    seed_speedup_interval: NotRequired[list[float] | None]


class SearchOutcome(TypedDict):
    """Why a search ended, and the id of its winner at that time."""

    stopped_because: str
    best: str | None
    dispatch: NotRequired[StoredDispatch]  # The first of the searches for several shapes has it, once all have ended.


class StoredModule(TypedDict):
    """The fields of a `ModuleStatus` that are read back from the store."""

    file: str
    name: str
    status: MigrationStatus
    reason: str
    error: float | None


class StoredRepair(TypedDict):
    """A function of a migration that a language model wrote."""

    file: str
    function: str
    model: str


class StoredMigration(TypedDict):
    """The fields of a `MigrationResult` that are read back from the store. A row holds the others too."""

    out: NotRequired[str]
    modules: list[StoredModule]
    notes: list[str]
    repairs: NotRequired[list[StoredRepair]]
    unrun_lines: NotRequired[dict[str, list[int]]]


def current_result(in_run: StoredResult, on_device: StoredResult | None) -> StoredResult:
    """The result that holds for a candidate, given what its run found and what a device found later.

    The device gives every figure. What only a compiler or an estimate can tell is kept beside them.
    """
    if on_device is None:
        return in_run
    if on_device["verdict"] != "correct":
        return on_device
    return on_device | {
        "diagnosis": in_run.get("diagnosis", {}) | on_device.get("diagnosis", {}),
        "vmem_bytes": on_device.get("vmem_bytes") or in_run.get("vmem_bytes"),
        "confirmed": in_run.get("confirmed", False),
    }


def is_unchecked(result: StoredResult) -> bool:
    """Whether a kernel has a time, and nothing but the check of its outputs is missing."""
    return result["verdict"] == "unverified" and bool(result["time_ms"])


def presumed_correct(result: StoredResult) -> StoredResult:
    """The result that an unchecked kernel would have if it passed. Any other result stays as it is."""
    return result | {"verdict": "correct"} if is_unchecked(result) else result


def describe_result_time(result: StoredResult) -> str:
    """A result's time with its evidence, such as "at least 4.9 ms estimated, compiled"."""
    if result["time_ms"] is None:
        return "no time"
    is_lower_bound = bool(result.get("time_is_lower_bound"))
    return describe_time(result["time_ms"], result["evidence"], result["basis"], is_lower_bound=is_lower_bound)


def describe_verdict(result: StoredResult) -> str:
    """A result's verdict with its reason, such as "invalid (lowered only): it needs 40 MiB of VMEM"."""
    caveat = f" ({BASIS_WORDS['lowered']})" if result["basis"] == "lowered" else ""
    return f"{result['verdict']}{caveat}: {result['reason']}"
