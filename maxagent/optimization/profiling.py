"""`maxagent profile` as a function."""

import shutil
from pathlib import Path
from typing import Any

import psutil

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import Target, find_target
from maxagent.optimization.records import Profile
from maxagent.optimization.subject import Subject, drives_accelerator, find_subject, run_child, run_on_device
from maxagent.progress import Listener, Update, ignore

STABLEHLO_FILE = "model.stablehlo.mlir"


def profile(
    subject: str | Path,
    *,
    target: str | None = None,
    examples: str | Path | None = None,
    example: int = 1,
    shape: str | None = None,
    dtype: str | None = None,
    out: str | Path | None = None,
    stablehlo: str | Path | None = None,
    on_progress: Listener = ignore,
) -> Profile:
    """Where the forward pass of a migrated folder's `example`, or of a workload, spends its time.

    Each hot spot is written into the folder `out` as a workload, if that is given.
    """
    chosen = find_target(target)
    found = find_subject(subject, chosen, examples, example, shape, dtype)
    return profile_of(found, chosen, Path(out) if out else None, Path(stablehlo) if stablehlo else None, on_progress)


def profile_of(
    subject: Subject, target: Target, out: Path | None, stablehlo: Path | None, on_progress: Listener
) -> Profile:
    on_progress(Update(f"Profiling {subject.name} for {target.name}"))
    chip = target.platform.chip
    memory = int((chip.memory_gib or 0) * 2**30) if chip else psutil.virtual_memory().total
    with sandbox.scratch_folder() as scratch:
        report = _report(subject, target, scratch, writes_stablehlo=bool(stablehlo))
        report |= {"subject": subject.name, "target": target.name, "evidence": target.evidence, "basis": target.basis}
        result = Profile(**report, device_memory_bytes=memory or None)
        try:
            if stablehlo:
                stablehlo.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(scratch / STABLEHLO_FILE, stablehlo)
            for spot in result.hot_spots if out else ():
                file = _unused(Path(out or "", f"{spot.name}.py"), spot.source)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_text(spot.source, encoding="utf-8")
                spot.workload = str(file)
        except OSError as error:
            raise InputError(f"Cannot write {error.filename} ({error.strerror}). Choose another place.") from None
    return result


def _report(subject: Subject, target: Target, scratch: Path, writes_stablehlo: bool) -> Any:
    """The child that compiles the subject leaves its StableHLO in `scratch`."""
    options: dict[str, Any] = {"default_dtype": target.default_dtype}
    if not drives_accelerator(target):
        options |= {"is_present": target.has_device, "writes_stablehlo": writes_stablehlo}
        return run_child("profiler:profile", subject, target, scratch, basis=target.basis, **options)
    with sandbox.scratch_folder() as traced:
        dtype = run_child("profiler:export", subject, target, traced, **options)["dtype"]
        measurement = run_on_device(
            "profile", subject, target, scratch, traced=str(traced), dtype=dtype, writes_stablehlo=writes_stablehlo
        )
        return run_child("profiler:attribute", subject, target, traced, measurement=measurement, **options)


def _unused(file: Path, text: str) -> Path:
    """A file that holds something else may have been edited."""
    number, stem = 1, file.stem
    while file.is_symlink() or (file.exists() and file.read_bytes() != text.encode()):
        file = file.with_stem(f"{stem}_{(number := number + 1)}")
    return file
