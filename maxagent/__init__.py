"""Move PyTorch models to Flax NNX, prove them equal, and evolve their kernels.

Names are imported on first use, so that the command line starts quickly.
"""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from maxagent.agents.max_code import migrate, verify
    from maxagent.diagnosis import Diagnosis, doctor
    from maxagent.errors import InputError
    from maxagent.evolve import EvolveResult, JobResult, Mutation, Operator, evolve, evolve_all, resume, resume_all
    from maxagent.judge import CheckResult, check
    from maxagent.judge.catalogue import targets, workloads
    from maxagent.leaderboard import Diff, Leaderboard, diff, leaderboard
    from maxagent.migration.report import MigrationResult, ModuleStatus
    from maxagent.migration.weights import WeightsResult, weights
    from maxagent.progress import Update
    from maxagent.runs import Candidate

_HOMES = {
    "agents.max_code": ("migrate", "verify"),
    "diagnosis": ("Diagnosis", "doctor"),
    "errors": ("InputError",),
    "evolve": ("EvolveResult", "JobResult", "Mutation", "Operator", "evolve", "evolve_all", "resume", "resume_all"),
    "judge": ("CheckResult", "check"),
    "judge.catalogue": ("targets", "workloads"),
    "leaderboard": ("Diff", "Leaderboard", "diff", "leaderboard"),
    "migration.report": ("MigrationResult", "ModuleStatus"),
    "migration.weights": ("WeightsResult", "weights"),
    "progress": ("Update",),
    "runs": ("Candidate",),
}

__all__ = [
    "Candidate",
    "CheckResult",
    "Diagnosis",
    "Diff",
    "EvolveResult",
    "InputError",
    "JobResult",
    "Leaderboard",
    "MigrationResult",
    "ModuleStatus",
    "Mutation",
    "Operator",
    "Update",
    "WeightsResult",
    "check",
    "diff",
    "doctor",
    "evolve",
    "evolve_all",
    "leaderboard",
    "migrate",
    "resume",
    "resume_all",
    "targets",
    "verify",
    "weights",
    "workloads",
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
