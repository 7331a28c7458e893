"""The facts that go with a verdict: what limits a kernel's speed, or where and why it failed."""

from typing import Annotated, Any, Literal

from pydantic import ValidatorFunctionWrapHandler, WrapValidator
from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot read the one in `typing`.

from maxagent.evidence import Basis

RooflineBound = Literal["compute", "memory"]
Bound = Literal["compute", "memory", "latency", "links", "xla"]  # What sets the pace. "xla" is all outside kernels.
RuleName = Literal[
    # Those that `advice.py` has advice on.
    "bounds",
    "block-alignment",
    "slice-alignment",
    "strided-slice",
    "vmem",
    "smem",
    "hbm",
    "python-control-flow",
    "dynamic-slice",
    "unsupported-operation",
    "store",
    "scalar-store",
    "captured-array",
    "block-spec",
    "dtype",
    "layout",
    # What an interpreter finds, or does not know.
    "race",
    "out-of-range",
    "uninitialised",
    "writes-input",
    "unknown",
    # What FlyDSL's compiled code shows.
    "lds",
    "miscompile",
]


class KernelDiagnosis(TypedDict, total=False):
    """A verdict's `diagnosis`, which holds whichever of these keys apply. `docs/judge.md` explains each."""

    # Of any kernel that has figures.
    roofline_bound: RooflineBound
    bound: Bound
    advice: str

    # Of a kernel for a TPU.
    time_shares: dict[str, float]
    grid_steps: int
    busiest_unit: str
    unit_usage: dict[str, float]
    spill_share: float
    vmem_bytes: int | None
    vmem_limit_bytes: int | float | None  # As the kernel gives it, which need not be a whole number.

    # Of the longest kernel in a FlyDSL program.
    kernel: str
    limit: str
    limit_shares: dict[str, float]
    workgroups: int
    vgprs: int
    agprs: int
    sgprs: int
    lds_bytes: int
    spilled_registers: int
    waves_per_simd: int | float
    mfma_instructions: int
    mfmas_per_wave: int

    # Of a measured kernel that has an estimate too.
    estimated_ms: float | None
    estimate_basis: Basis

    # Of a wrong result.
    output: int
    inputs: str  # The name of the variant.
    index: list[int] | str
    actual: str  # Text, since JSON has no NaN.
    expected: str
    wrong_elements: int
    elements: int
    region: list[list[int]]
    typical_error: float
    allowed_error: float

    # Of an error.
    stage: str
    line: int | None
    rule: RuleName


def _keep_order(facts: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Reports list the facts in the order in which they were found, and pydantic would sort them as declared."""
    valid = validate(facts)
    return {key: valid[key] for key in facts if key in valid}


DiagnosisField = Annotated[KernelDiagnosis, WrapValidator(_keep_order)]  # The type to use in a pydantic model.
