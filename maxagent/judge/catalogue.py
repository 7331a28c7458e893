"""`maxagent workloads` and `maxagent targets` as functions."""

from typing import Any

from maxagent.judge.targets.registry import all_targets
from maxagent.kernels.workload import built_in_workloads


def workloads() -> list[dict[str, Any]]:
    """Each built-in's `name`, `description`, default `shapes` per back end, and `named` shapes of real models."""
    return [{"name": name, **details} for name, details in built_in_workloads().items()]


def targets() -> list[dict[str, Any]]:
    """Each target's `name`, `evidence`, `basis` and `description`, and what is `missing` to use it here, or None."""
    return [
        {
            "name": name,
            "evidence": target.evidence,
            "basis": target.basis,
            "description": target.description,
            "missing": target.missing(),
        }
        for name, target in all_targets().items()
    ]
