"""`maxagent workloads` and `maxagent targets` as functions."""

from typing import TypedDict

from maxagent.evidence import Basis, Evidence
from maxagent.judge.targets.registry import all_targets
from maxagent.kernels.workload import built_in_workloads


class WorkloadListing(TypedDict):
    """A built-in workload, as `maxagent workloads --json` prints it."""

    name: str
    description: str
    shapes: dict[str, dict[str, int]]  # The default sizes for each back end.
    named: dict[str, dict[str, int]]  # The sizes in real models, by the model's name.


class TargetListing(TypedDict):
    """A target, as `maxagent targets --json` prints it."""

    name: str
    evidence: Evidence | None
    basis: Basis
    description: str
    missing: str | None  # What must be installed to use it here.


def workloads() -> list[WorkloadListing]:
    """List the built-in workloads."""
    return [
        WorkloadListing(name=name, description=row["description"], shapes=row["shapes"], named=row["named"])
        for name, row in built_in_workloads().items()
    ]


def targets() -> list[TargetListing]:
    """List the targets, and say how each would judge on this machine."""
    return [
        TargetListing(
            name=name,
            evidence=target.evidence,
            basis=target.basis,
            description=target.description,
            missing=target.missing(),
        )
        for name, target in all_targets().items()
    ]
