"""The child that runs the migrated code. It cannot import torch, and never sees what PyTorch computed."""

import ast
import contextlib
import importlib.util
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import psutil

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.example_guard import Example, as_example
from maxagent.migration.protocol.cases import EXAMPLES_FILE, PRECISION_SECONDS, Case, Replay
from maxagent.migration.support_library import is_support_file
from maxagent.migration.worker.jax.lenient_building import LenientBuilding
from maxagent.migration.worker.jax.trials import Replayer, described, load_inputs
from maxagent.migration.worker.shared.importer import ProjectImporter, TookTooLong, time_limit
from maxagent.migration.worker.shared.stages import AnnouncingGuard, ending_a_hang, stage
from maxagent.sandbox.child import announce

_CASE_SECONDS = 600
_MOST_CACHED_BYTES = 2 * 2**30


class _NoTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch":
            raise ModuleNotFoundError("it needs a library that is built on torch", name=name)


def replay(
    root: str,
    package: str | None,
    examples: str,
    cases: list[dict[str, Any]],
    given: str,
    lenient: list[str],
    fatal: dict[str, str],
) -> None:
    """Writes each case's `Replay` and arrays as it goes. Files in `lenient` did not import cleanly under PyTorch.

    The statements of the examples in `fatal` ended earlier children, and are left out.
    """
    warnings.simplefilter("ignore")
    jax.config.update("jax_default_matmul_precision", "highest")
    sys.meta_path.insert(0, _NoTorch())
    # A library that only looks for torch, as transformers does for its tokenizers, must find none and go on.
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, package=None: None if name == "torch" else find_spec(name, package)
    pending = [Case(**case) for case in cases]
    unbuilt = {case.example for case in pending if case.construction}
    guard, building = AnnouncingGuard(fatal), LenientBuilding()

    def transform(path: str, source: str, tree: ast.Module) -> ast.Module:
        tree = building.transform(tree) if unbuilt and not is_support_file(path) else tree
        return guard.guard(tree) if path == EXAMPLES_FILE else tree

    def tolerates(path: str, error: BaseException) -> bool:
        return path in lenient or path in importer.skipped or isinstance(error, NotImplementedError | TookTooLong)

    importer = ProjectImporter(Path(root), package, transform, tolerates)
    try:
        with building.active(bool(unbuilt)):
            remaining = iter(importer.run_file(EXAMPLES_FILE, examples).examples())
        for index in range(pending[-1].example + 1):
            with building.active(index in unbuilt):
                if (yielded := next(remaining, None)) is None:
                    raise ValueError("the migrated examples ended early")
            while pending and pending[0].example == index:
                _replay_case(pending.pop(0), as_example(yielded), importer, building, Path(given))
    except (Exception, SystemExit) as error:
        for case in pending:
            Path(case.replay_file).write_text(Replay(error=described(error, importer.root)).model_dump_json())


def _replay_case(
    case: Case, example: Example, importer: ProjectImporter, building: LenientBuilding, given: Path
) -> None:
    outcome = Replay()
    precision_runs: Callable[[], None] | None = None
    announce(case.stage)
    try:
        with ending_a_hang(_CASE_SECONDS + 20), time_limit(_CASE_SECONDS):
            if case.construction:
                model = _built_alone(case, example, importer, building, given)
            else:
                model = dict(example.model().named_modules())[case.path]
            twin = None if trees.is_portable(case.argument_tree) else example.arguments()
            precision_runs = Replayer(case, model, twin, given, importer.root, outcome).run()
    except (Exception, TookTooLong) as error:
        outcome.error = described(error, importer.root)
    outcome.skipped = importer.skipped
    Path(case.replay_file).write_text(outcome.model_dump_json())
    # These come once the `Replay` is written, so that a crash in them costs nothing else.
    if precision_runs:
        with contextlib.suppress(Exception), stage(case.precision_stage, PRECISION_SECONDS, {}):
            precision_runs()
    if psutil.Process().memory_info().rss > _MOST_CACHED_BYTES:
        jax.clear_caches()


def _built_alone(
    case: Case, example: Example, importer: ProjectImporter, building: LenientBuilding, given: Path
) -> Any:
    """As its parents' constructors leave it when they go on past their failures, or else from its own arguments."""
    failure: Exception | None = None
    try:
        with building.active(True):
            part = dict(example.model().named_modules())[case.path]
        if not (failure := building.failure_in(part)):
            return part
    except Exception as error:
        failure = error
    assert case.construction is not None
    file, name = case.classes[""][0]
    cls = getattr(importer.modules.get(file), name, None)
    if cls is None or case.construction.tree is None:
        raise failure
    arrays = load_inputs(given, case.construction_file, case.construction.dtypes)
    args, kwargs = trees.decode(case.construction.tree, arrays, None)
    return cls(*args, **kwargs)
