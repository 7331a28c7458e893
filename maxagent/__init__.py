"""Move PyTorch models to Flax NNX, prove them equal, and evolve their kernels.

Names are imported on first use, so that the command line starts quickly.
"""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from maxagent.agents.explanation import Explanation, explain_kernel
    from maxagent.agents.llm import Llm, calls
    from maxagent.agents.max_kernel import KernelResult, port_kernel, resume_kernel, write_kernel
    from maxagent.diagnosis import Diagnosis, doctor
    from maxagent.errors import InputError
    from maxagent.evolve import EvolveResult, JobResult, Mutation, Operator, evolve, evolve_all, resume, resume_all
    from maxagent.export import ExportResult, export
    from maxagent.judge import CheckResult, check
    from maxagent.judge.catalogue import targets, workloads
    from maxagent.judge.measuring import MeasureResult, measure
    from maxagent.leaderboard import Diff, Leaderboard, diff, leaderboard
    from maxagent.leaderboard.reviews import Reviews, review
    from maxagent.leaderboard.web import html_report, serve_leaderboard
    from maxagent.mcp_server import serve_mcp
    from maxagent.migration.api import migrate, verify
    from maxagent.migration.output.result import MigrationResult, ModuleStatus
    from maxagent.migration.weights import WeightsResult, weights
    from maxagent.optimization import OptimizeResult, Profile, optimize, profile
    from maxagent.progress import Update
    from maxagent.runs import Call, Candidate, Usage

_HOMES = {
    "agents.explanation": ("Explanation", "explain_kernel"),
    "agents.llm": ("Llm", "calls"),
    "agents.max_kernel": ("KernelResult", "port_kernel", "resume_kernel", "write_kernel"),
    "mcp_server": ("serve_mcp",),
    "migration.api": ("migrate", "verify"),
    "diagnosis": ("Diagnosis", "doctor"),
    "errors": ("InputError",),
    "evolve": ("EvolveResult", "JobResult", "Mutation", "Operator", "evolve", "evolve_all", "resume", "resume_all"),
    "export": ("ExportResult", "export"),
    "judge": ("CheckResult", "check"),
    "judge.catalogue": ("targets", "workloads"),
    "leaderboard": ("Diff", "Leaderboard", "diff", "leaderboard"),
    "judge.measuring": ("MeasureResult", "measure"),
    "leaderboard.reviews": ("Reviews", "review"),
    "leaderboard.web": ("html_report", "serve_leaderboard"),
    "migration.output.result": ("MigrationResult", "ModuleStatus"),
    "migration.weights": ("WeightsResult", "weights"),
    "optimization": ("OptimizeResult", "Profile", "optimize", "profile"),
    "progress": ("Update",),
    "runs": ("Call", "Candidate", "Usage"),
}

__all__ = [
    "Call",
    "Candidate",
    "CheckResult",
    "Diagnosis",
    "Diff",
    "EvolveResult",
    "Explanation",
    "ExportResult",
    "InputError",
    "JobResult",
    "KernelResult",
    "Leaderboard",
    "Llm",
    "MeasureResult",
    "MigrationResult",
    "ModuleStatus",
    "Mutation",
    "Operator",
    "OptimizeResult",
    "Profile",
    "Reviews",
    "Update",
    "Usage",
    "WeightsResult",
    "calls",
    "check",
    "diff",
    "doctor",
    "evolve",
    "evolve_all",
    "explain_kernel",
    "export",
    "html_report",
    "leaderboard",
    "measure",
    "migrate",
    "optimize",
    "port_kernel",
    "profile",
    "resume",
    "resume_all",
    "resume_kernel",
    "review",
    "serve_leaderboard",
    "serve_mcp",
    "targets",
    "verify",
    "weights",
    "workloads",
    "write_kernel",
]


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `evolve` would otherwise hide the function of that name, and so on.
        if not (name in __all__ and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
