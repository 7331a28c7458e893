"""The source of the right outputs: it runs the reference at each shape that a check asks for, and keeps the results."""

import contextlib
import hashlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError
from maxagent.judge import entries
from maxagent.judge.checks.reference_outputs import ReferenceOutputs
from maxagent.judge.children import run_reference
from maxagent.judge.locks import compute_once, locked
from maxagent.judge.protocol.requests import ExpectRequest
from maxagent.judge.protocol.task import Expectation, Platform, SeededWorkload, Sizes, Task

USUAL_VARIANTS = 5  # How many a large workload has, at most.
RUNS_PER_VARIANT = 3  # The reference runs as it is, at a higher precision, and on nudged inputs.

_MAX_KEPT_BYTES = 4 * 2**30
_FOLDER_PREFIX = "outputs-"


@dataclass(frozen=True)
class Oracle:
    """Gives the reference's outputs at any shape of one task. All the workers of a job share its `folder`."""

    seeded: SeededWorkload
    task: Task
    platform: Platform
    folder: Path
    busy_seconds: float  # For how long outputs may be in use after they were asked for.

    def at(self, sizes: Sizes, *, only_one_variant: bool = False) -> ReferenceOutputs:
        """The outputs at a shape, computed once for a job. If the reference fails there, they have only a flaw."""
        request = ExpectRequest(self.task, self.platform, self.seeded, sizes, only_one_variant)
        name = hashlib.sha256(repr((sorted(sizes.items()), only_one_variant)).encode()).hexdigest()[:16]
        folder = self.folder / f"{_FOLDER_PREFIX}{name}"
        expectation = compute_once(folder, Expectation, lambda scratch: _run_reference(request, scratch))
        folder.touch()
        self._forget_old_outputs()
        return ReferenceOutputs(self.task, sizes, expectation, folder)

    def _forget_old_outputs(self) -> None:
        """Every block size may have its own reduced shape, and a night's worth of outputs would fill the disk."""
        with contextlib.suppress(FileNotFoundError):  # Another worker is at it too.
            folders = [record.with_suffix("") for record in self.folder.glob(f"{_FOLDER_PREFIX}*.json")]
            kept_bytes = 0
            for folder in sorted(folders, key=_last_use, reverse=True):
                kept_bytes += sum(file.stat().st_size for file in folder.rglob("*"))
                with locked(folder.with_suffix(".lock")):
                    if kept_bytes > _MAX_KEPT_BYTES and time.time() - _last_use(folder) > self.busy_seconds:
                        folder.with_suffix(".json").unlink()
                        shutil.rmtree(folder)


def _last_use(folder: Path) -> float:
    return folder.stat().st_mtime


def _run_reference(request: ExpectRequest, folder: Path) -> Expectation:
    name = request.seeded.workload.name
    variants = 1 if request.only_one_variant else USUAL_VARIANTS
    try:
        return run_reference(entries.compute_reference_outputs, request, folder, workload_name=name, variants=variants)
    except InputError as error:
        return Expectation(variants={}, flaw=str(error).rstrip("."), traced_flops=0)
