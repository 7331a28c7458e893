"""`maxagent optimize` as a function."""

import dataclasses
import math
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.atomic_files import NewFile, replacing, require_writable, update_folder, write_files
from maxagent.errors import InputError
from maxagent.evidence import describe_evidence
from maxagent.evolve import evolve
from maxagent.evolve.assistance import Assistant
from maxagent.judge import Target, find_target
from maxagent.judge.protocol.result import Basis, Evidence
from maxagent.optimization.patching import PACKAGE, Winner, as_patch, patched_files
from maxagent.optimization.profiling import profile_of
from maxagent.optimization.records import Profile
from maxagent.optimization.subject import Subject, drives_accelerator, find_subject, run_child, run_on_device
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER

_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class Attempt:
    """What came of one hot spot."""

    hot_spot: str
    is_kept: bool
    reason: str
    run: str | None = None
    candidate: str | None = None


@dataclass(frozen=True)
class OptimizeResult:
    """`patch` is None if no kernel sped the model up. `speedup` is that of the whole forward pass."""

    profile: Profile
    attempts: list[Attempt]
    patch: Path | None
    is_applied: bool
    speedup: float | None
    evidence: Evidence
    checks: list[str] = field(default_factory=list)

    @property
    def basis(self) -> Basis:
        return self.profile.basis

    def to_json(self) -> dict[str, Any]:
        attempts = list(map(dataclasses.asdict, self.attempts))
        return {
            **vars(self),
            "basis": self.basis,
            "profile": self.profile.to_json(),
            "attempts": attempts,
            "patch": self.patch and str(self.patch),
        }


def optimize(
    model: str | Path,
    *,
    target: str | None = None,
    examples: str | Path | None = None,
    example: int = 1,
    top: int = 2,
    evaluations: int = 12,
    out: str | Path | None = None,
    apply: bool = False,
    llm: Assistant | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> OptimizeResult:
    """Evolve kernels for the `top` hot spots of a migrated folder, and write a patch with those that speed it up."""
    chosen, root = find_target(target), Path(model).resolve()
    if not root.is_dir():
        raise InputError(
            f"{model} is no folder. Give the one that `maxagent migrate` wrote; a workload needs `evolve`."
        )
    if top < 1 or evaluations < 1:
        raise InputError("Give --top and --evaluations of 1 or more.")
    subject, patch = find_subject(model, chosen, examples, example, None, None), Path(out or f"{root.name}.patch")
    if any((root / PACKAGE).glob("*.py")):  # Undoing a patch leaves its __pycache__.
        raise InputError(f"{model} already has {PACKAGE}/. Undo the earlier patch first, with `patch -R -p1`.")
    if os.path.lexists(patch) or not patch.parent.is_dir():
        problem = "exists" if os.path.lexists(patch) else "is in no folder"
        raise InputError(f"{patch} {problem}. Choose another file with -o.")
    if apply:
        require_writable(root, [f"{PACKAGE}/__init__.py"])
    found = profile_of(subject, chosen, Path(runs, "hot_spots", root.name), None, on_progress)
    if apply:
        require_writable(root, [spot.site.file for spot in found.hot_spots[:top]])
    evidence = describe_evidence(chosen.evidence, chosen.basis)
    kept: list[Winner] = []
    attempts, speedup, checks = [], 1.0, []
    for spot in found.hot_spots[:top]:
        options: dict[str, Any] = {
            "llm": llm,
            "allow_unconfined": allow_unconfined,
            "runs": runs,
            "on_progress": on_progress,
        }
        try:
            search = evolve(str(spot.workload), target=chosen.name, evaluations=evaluations, **options)
        except sandbox.Outage:
            raise
        except InputError as error:
            attempts.append(Attempt(spot.name, False, str(error)))
            continue
        if (best := search.best) is None or (best.result["speedup"] or math.inf) <= 1:
            attempts.append(Attempt(spot.name, False, "no kernel beats XLA", search.run, best.id if best else None))
            continue
        if best.result.get("time_is_lower_bound"):
            reason = "its kernel's time is only a lower bound, which shows no gain"
            attempts.append(Attempt(spot.name, False, reason, search.run, best.id))
            continue
        on_progress(Update(f"Checking the model with {best.id} in it"))
        trial = _try([*kept, winner := Winner(spot, best.id, best.source)], subject, chosen)
        if trial["problem"]:
            attempts.append(Attempt(spot.name, False, trial["problem"], search.run, best.id))
            continue
        gained = trial.get("speedup") or found.time_ms / trial["time_ms"]
        is_kept = gained >= _LEAST_GAIN * speedup and trial.get("least_speedup", gained) > speedup
        reason = f"with it the model is {gained:.2f}× as fast ({evidence})"
        attempts.append(Attempt(spot.name, is_kept, reason, search.run, best.id))
        if is_kept:
            kept, speedup, checks = [*kept, winner], gained, trial["checks"]
    if kept:
        files = patched_files(root, kept, chosen.platform)
        try:
            with replacing(patch) as partial:
                partial.write_bytes(as_patch(root, files))
            if apply:
                update_folder(root, lambda: {path: NewFile(content) for path, content in files.items()})
        except OSError as error:
            raise InputError(
                f"Cannot write {error.filename or patch} ({error.strerror}). Make it writable and run again; "
                f"the kernels are kept in {runs}."
            ) from None
    return OptimizeResult(
        found,
        attempts,
        patch if kept else None,
        apply and bool(kept),
        speedup if kept else None,
        found.evidence,
        checks,
    )


def _try(winners: list[Winner], subject: Subject, target: Target) -> dict[str, Any]:
    """The patched model against the original."""
    root = Path(subject.root or "")
    with sandbox.scratch_folder() as scratch:
        for file in root.rglob("*"):
            if file.is_file():
                (copy := scratch / "patched" / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                if file.suffix == ".py":
                    shutil.copyfile(file, copy)
                else:  # The model may read it, and it may be a checkpoint.
                    copy.symlink_to(file)
        write_files(scratch / "patched", patched_files(root, winners, target.platform))
        try:
            return dict(_compare(subject, target, scratch / "patched", scratch))
        except sandbox.Outage:
            raise
        except InputError as error:
            return {"problem": str(error)}


def _compare(subject: Subject, target: Target, patched: Path, scratch: Path) -> Any:
    if not drives_accelerator(target):
        options: dict[str, Any] = {"is_present": target.has_device, "basis": target.basis}
        return run_child("comparison:compare", subject, target, scratch, patched=str(patched), **options)
    before, after = scratch / "before", scratch / "after"
    run_child("comparison:export", subject, target, before, patched=None)
    report = run_child("comparison:export", subject, target, after, (patched,), patched=str(patched))
    if report["problem"]:
        return {"problem": str(report["problem"])}
    return run_on_device("compare", subject, target, scratch / "device", original=str(before), patched=str(after))
