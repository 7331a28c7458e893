"""What the judge's children answer. No reply can say that a kernel is correct: only the pipeline decides that."""

import json
from typing import Any, Literal, get_args

from pydantic import BaseModel, field_validator

from maxagent.judge.protocol.diagnosis import DiagnosisField
from maxagent.judge.protocol.flydsl_survey import SurveySummary
from maxagent.judge.protocol.result import Rejected

MAX_REASON_LENGTH = 2000
_MAX_DIAGNOSIS_LENGTH = 4000

ChildVerdict = Literal["wrong", "invalid", "unverified", "crashed"]


class Rejection(BaseModel):
    """A `Rejected` that was raised in a child.

    A child that has run a candidate's code may say anything here. So it can claim only a verdict against the
    candidate, and what it says is cut to a size that can be stored and shown.
    """

    verdict: ChildVerdict
    reason: str
    diagnosis: DiagnosisField = {}

    @classmethod
    def of(cls, rejected: Rejected) -> "Rejection":
        """The reply that stands for an exception. A verdict that no child may give becomes `crashed`."""
        fields = {"verdict": rejected.verdict, "reason": rejected.reason, "diagnosis": rejected.diagnosis}
        return cls.model_validate(fields)

    @field_validator("verdict", mode="before")
    @classmethod
    def _refuse_other_verdicts(cls, verdict: Any) -> Any:
        return verdict if verdict in get_args(ChildVerdict) else "crashed"

    @field_validator("reason")
    @classmethod
    def _shorten(cls, reason: str) -> str:
        return reason[:MAX_REASON_LENGTH]

    @field_validator("diagnosis", mode="before")
    @classmethod
    def _keep_simple_facts(cls, facts: Any) -> dict[str, str | int]:
        if not isinstance(facts, dict) or len(json.dumps(facts)) >= _MAX_DIAGNOSIS_LENGTH:
            return {}
        return {key: fact for key, fact in facts.items() if isinstance(fact, str | int)}


class DraftedKernel(BaseModel):
    """A kernel that rules have written from the reference, with a few words on how it works."""

    source: str
    summary: str


class Drafts(BaseModel):
    """The kernels that rules can write for a workload, or the `reason` why there are none."""

    kernels: list[DraftedKernel] = []
    reason: str = ""


class TraceReply(BaseModel):
    """The reduced shapes at which a candidate was traced, smallest first. The candidate may have forged it."""

    reduced_sizes: list[dict[str, int]]


class Assessment(BaseModel):
    """What a back end finds out about a program at the full shape. With `blind_spots`, its time is a lower bound."""

    flops: float
    kernel_shares: dict[str, float]  # The share of the work that is inside kernels, by each line of the roofline.
    interpretation_seconds: float = 0.0  # Roughly how long an interpreter takes for one variant.
    seconds: float | None = None
    baseline_seconds: float | None = None
    seconds_interval: tuple[float, float] | None = None
    speedup_interval: tuple[float, float] | None = None
    blind_spots: list[str] = []
    vmem_bytes: int | None = None
    diagnosis: DiagnosisField = {}
    notes: list[str] = []


class UnusableTopology(BaseModel):
    """libtpu does not know the chip's topology, which is the fault of the hardware table and not of the kernel."""

    problem: str


class Interpretation(BaseModel):
    """The work of an interpreted program, and how far its shape speaks for the full one.

    An `objection` must be answered by a check at the full shape. A `doubt` is looked into if that is affordable.
    """

    flops: float
    objection: str | None = None
    doubt: str | None = None


class FlydslAssessment(BaseModel):
    """The assessment of a FlyDSL program, with the survey that it comes from."""

    assessment: Assessment
    survey: SurveySummary


class FlydslInterpretation(BaseModel):
    """The survey of an interpreted FlyDSL program, and notes for its verdict."""

    survey: SurveySummary
    notes: list[str]
