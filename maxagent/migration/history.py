"""Recording a migration in the run store, from which the leaderboard shows it."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from maxagent.migration.output.result import MigrationResult
from maxagent.migration.project import checked_code
from maxagent.migration.project.layout import PARITY_TESTS_FOLDER
from maxagent.migration.project.tree import SourceTree
from maxagent.runs import MigrationRun, Store
from maxagent.runs.settings import MigrationSettings


@contextlib.contextmanager
def open_store(source: Path, runs: str | Path) -> Iterator[Store | None]:
    """Open the store in `runs`, unless that lies inside the source, which is never changed."""
    if not source.exists() or Path(runs).resolve().is_relative_to(source.resolve()):
        yield None
    else:
        with Store(runs) as store:
            yield store


def record(
    store: Store,
    source: Path,
    tree: SourceTree,
    code: Mapping[str, str],
    result: MigrationResult,
    *,
    only_verifies: bool,
    run: MigrationRun | None = None,
) -> None:
    """Store a result with the `code` that was checked. It goes under `run` if an assistant has begun one."""
    reported_files = {*result.unrun_lines, *(module.file for module in result.modules)}
    has_tests = (result.out / PARITY_TESTS_FOLDER).is_dir()
    settings: MigrationSettings = {
        "only_verifies": only_verifies,
        "tests": PARITY_TESTS_FOLDER if has_tests else None,
        "finished": datetime.now(UTC).isoformat(),  # A run that was taken up again may end after a later one.
    }
    run = run or store.add_migration_run(str(source.resolve()), {})
    store.add_migrated_files(run, checked_code.beside_originals(tree, code, reported_files))
    store.update_settings(run, run.settings | settings)
    store.set_result(run, result.to_json())
