"""Move PyTorch models to Flax NNX, prove them equal, and evolve their kernels.

To make a name public, import it below and add it to `__all__`. Only type checkers run those imports. At run time each
name is imported on first use, so that the command line starts quickly.
"""

import ast
import functools
import importlib
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from maxagent.agents.explanation import Explanation, explain_kernel
    from maxagent.agents.llm import Llm, calls
    from maxagent.agents.max_kernel import KernelResult, port_kernel, resume_kernel, write_kernel
    from maxagent.diagnosis.api import Diagnosis, doctor
    from maxagent.errors import InputError
    from maxagent.evolve import EvolveResult, JobResult, Mutation, Operator, evolve, evolve_all, resume, resume_all
    from maxagent.export import ExportResult, export
    from maxagent.judge import CheckResult, check
    from maxagent.judge.catalogue import targets, workloads
    from maxagent.judge.measuring import MeasureResult, measure
    from maxagent.leaderboard import Diff, Leaderboard, diff, leaderboard
    from maxagent.leaderboard.reviews import Reviews, review
    from maxagent.leaderboard.web import html_report, serve_leaderboard
    from maxagent.maxtext.api import MaxTextResult, maxtext
    from maxagent.mcp_server import serve_mcp
    from maxagent.migration.api import migrate, verify
    from maxagent.migration.output.result import MigrationResult, ModuleStatus
    from maxagent.migration.planning.api import MemoryPlan, plan
    from maxagent.migration.weights import WeightsResult, weights
    from maxagent.optimization.api import OptimizeResult, optimize, profile
    from maxagent.optimization.protocol.profiles import Profile
    from maxagent.progress import Update
    from maxagent.recipes.api import RecipeResult, recipe
    from maxagent.runs import Call, Candidate, Usage
    from maxagent.tuning import TuneResult, tune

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
    "MaxTextResult",
    "MeasureResult",
    "MemoryPlan",
    "MigrationResult",
    "ModuleStatus",
    "Mutation",
    "Operator",
    "OptimizeResult",
    "Profile",
    "RecipeResult",
    "Reviews",
    "TuneResult",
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
    "maxtext",
    "measure",
    "migrate",
    "optimize",
    "plan",
    "port_kernel",
    "profile",
    "recipe",
    "resume",
    "resume_all",
    "resume_kernel",
    "review",
    "serve_leaderboard",
    "serve_mcp",
    "targets",
    "tune",
    "verify",
    "weights",
    "workloads",
    "write_kernel",
]


@functools.cache
def _homes() -> dict[str, str]:
    """The module of each public name, as the imports at the top of this file give it."""
    tree = ast.parse(Path(__file__).read_bytes())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


class _Package(types.ModuleType):
    """The type of this module, which imports each public name when it is used."""

    def __getattr__(self, name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_homes()[name]), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the subpackage `evolve` would otherwise hide the function of that name, and so on.
        if not (name in __all__ and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
