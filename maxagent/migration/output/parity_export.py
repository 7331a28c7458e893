"""Writing the verified examples out as tests that need neither torch nor maxagent."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.migration import notebooks
from maxagent.migration.project.layout import PARITY_TESTS_FOLDER
from maxagent.migration.protocol.arrays import load_arrays
from maxagent.migration.protocol.differences import scale_of
from maxagent.migration.verify.trial_comparison import tolerance_for
from maxagent.migration.verify.verification import CaseResult
from maxagent.source_files import encode_source

_KIT = Path(__file__).parents[1] / "emitted" / "parity_kit"
_CONFTEST = '''"""The tests import their neighbours, whichever import mode the surrounding project has chosen."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
'''
_MOST_BYTES_PER_CASE = 16 * 2**20


def parity_files(
    case_results: Sequence[CaseResult], recorded: Path, jax_examples: str, package: str | None
) -> dict[str, bytes]:
    """The files of the parity tests by their paths in `OUT`, or none if no example can be repeated.

    `recorded` is the folder with PyTorch's arrays.
    """
    files, plans = {}, []
    for result in filter(_can_be_repeated, case_results):
        plan, arrays = _plan_and_arrays(result, recorded)
        if len(json.dumps(plan)) + sum(array.nbytes for array in arrays.values()) <= _MOST_BYTES_PER_CASE:
            content = io.BytesIO()
            np.savez_compressed(content, allow_pickle=False, **arrays)
            files[plan["file"]] = content.getvalue()
            plans.append(plan)
    if not plans:
        return {}

    for file in _KIT.glob("[!_]*.py"):  # In `OUT`, the kit's modules import each other by their bare names.
        files[file.name] = file.read_bytes().replace(b"maxagent.migration.emitted.parity_kit.", b"")
    files["conftest.py"] = _CONFTEST.encode()
    files["migrated_examples.py"] = encode_source(jax_examples)
    fatal = {statement: problem for result in case_results for statement, problem in result.fatal_statements.items()}
    files["cases.json"] = json.dumps({"package": package, "cases": plans, "fatal_statements": fatal}).encode()
    return {f"{PARITY_TESTS_FOLDER}/{name}": content for name, content in files.items()}


def _can_be_repeated(result: CaseResult) -> bool:
    """Whether it is a whole example that matched, draws no random numbers in eval mode, and imports cleanly."""
    case = result.case
    is_whole_example = not case.path
    imports_cleanly = not any(file in result.skipped or file.endswith(notebooks.SUFFIX) for file in case.files)
    if not (is_whole_example and result.parity.matches_as_given and imports_cleanly) or case.draws_in_eval:
        return False
    return not case.function or case.function.only_returns


def _plan_and_arrays(result: CaseResult, recorded: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A case's entry in `cases.json`, as `parity_kit/parity_test.py` reads it, and the arrays that it names."""
    case, trial = result.case, result.case.trials[0]
    arrays: dict[str, np.ndarray] = {}

    def store(array: np.ndarray) -> str:
        name = f"array_{len(arrays)}"
        arrays[name] = array
        return name

    weights, inputs = load_arrays(recorded, case.weights_file), load_arrays(recorded, case.inputs_file(trial))
    results = load_arrays(recorded, case.results_file(trial))
    plan = {
        "name": f"{case.name}-{case.example}",
        "file": f"example_{case.example}.npz",
        "example": case.example,
        "arguments": case.argument_tree,
        "jittable": result.parity.jittable,
        "function": case.function.model_dump(include={"modules", "captured"}) if case.function else None,
        "attributes": [] if case.function else trial.attributes,
        "seeded_weights": case.seeded_weights,
        "weights": {key: store(array) for key, array in weights.items() if key not in case.seeded_weights},
        "inputs": [(store(array), dtype) for array, dtype in zip(inputs.values(), trial.dtypes, strict=True)],
        "results": {
            item.name: {
                "array": store(results[item.name]),
                "dtype": item.dtype,
                "tolerance": tolerance_for(trial, item),
                "scale": scale_of(results[item.name]),
            }
            for item in trial.expected
            if item.label.kind == "output" or item.name in result.parity.repeatable_attributes
        },
    }
    return plan, arrays
