"""`maxagent profile` and `maxagent optimize` as functions."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.atomic_files import NewFile, replacing, require_writable, update_folder
from maxagent.errors import InputError
from maxagent.evidence import Basis, Evidence, describe_evidence
from maxagent.evolve import Assistant, EvolveResult, check_range, evolve
from maxagent.judge import Target, find_target
from maxagent.kernels.shapes import SizeRange
from maxagent.kernels.workload import load_workload
from maxagent.optimization.patch_check import check_patch
from maxagent.optimization.patching import PatchKernel, as_patch, patched_files
from maxagent.optimization.profiling import profile_subject
from maxagent.optimization.protocol.names import KERNELS_PACKAGE
from maxagent.optimization.protocol.profiles import Coverage, HotSpot, Profile
from maxagent.optimization.protocol.replies import ModelSpeedup, PatchPassed, PatchRejected
from maxagent.optimization.protocol.requests import ModelSubject
from maxagent.optimization.subject import find_model, find_subject, require_one_xla_device
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER

_LEAST_GAIN = 1.02  # Each kernel must make the whole model at least this much faster than it is without that kernel.


@dataclass(frozen=True)
class HotSpotOutcome:
    """What came of one hot spot: whether its kernel is in the patch and why, and the search that bred it.

    `sizes` says where a kernel that was kept is in effect.
    """

    hot_spot: str
    is_kept: bool
    reason: str
    run: str | None = None
    candidate: str | None = None
    sizes: str | None = None


@dataclass(frozen=True)
class OptimizeResult:
    """The outcome of `optimize`. `patch` is None if no kernel sped the model up.

    `speedup` is that of the whole forward pass or training step, and `checks` are those that the patched model passed.
    """

    profile: Profile
    attempts: list[HotSpotOutcome]
    patch: Path | None
    is_applied: bool
    speedup: float | None
    evidence: Evidence
    checks: list[str] = field(default_factory=list)

    @property
    def basis(self) -> Basis:
        return self.profile.basis

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "basis": self.basis,
            "profile": self.profile.to_json(),
            "attempts": [dataclasses.asdict(outcome) for outcome in self.attempts],
            "patch": str(self.patch) if self.patch else None,
        }


def profile(
    subject: str | Path,
    *,
    target: str | None = None,
    examples: str | Path | None = None,
    example: int = 1,
    train: bool = False,
    shape: str | None = None,
    dtype: str | None = None,
    out: str | Path | None = None,
    stablehlo: str | Path | None = None,
    on_progress: Listener = ignore,
) -> Profile:
    """Find where a model's `example`, or a workload, spends its time: in a forward pass, or with `train` a whole step.

    Each hot spot is written into the folder `out` as a workload, if that is given.
    """
    chosen_target = find_target(target)
    require_one_xla_device(chosen_target)
    return profile_subject(
        find_subject(subject, chosen_target, examples, example, shape, dtype, train),
        chosen_target,
        workloads_folder=Path(out) if out else None,
        stablehlo=Path(stablehlo) if stablehlo else None,
        on_progress=on_progress,
    )


def optimize(
    model: str | Path,
    *,
    target: str | None = None,
    examples: str | Path | None = None,
    example: int = 1,
    train: bool = False,
    top: int = 2,
    evaluations: int = 12,
    out: str | Path | None = None,
    apply: bool = False,
    llm: Assistant | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> OptimizeResult:
    """Evolve kernels for the `top` hot spots of a model, and write a patch with those that speed it up.

    With `train`, they have backward passes, and must speed up its training step.
    """
    chosen_target = find_target(target)
    if not Path(model).is_dir():
        raise InputError(f"{model} is no folder. Give the one that holds the model's code; a workload needs `evolve`.")
    if top < 1 or evaluations < 1:
        raise InputError("Give --top and --evaluations of 1 or more.")
    require_one_xla_device(chosen_target)
    subject = find_model(model, examples, example, train)
    root, patch_file = subject.root, Path(out or f"{subject.root.name}.patch")
    _require_room_for_a_patch(subject, patch_file, apply)

    original = profile_subject(subject, chosen_target, Path(runs, "hot_spots", root.name), None, on_progress)
    hot_spots = original.hot_spots[:top]
    if apply:
        require_writable(root, [spot.site.file for spot in hot_spots])

    patch = _GrowingPatch(subject, chosen_target, original, Path(runs), on_progress)
    outcomes = []
    for spot in hot_spots:
        try:
            search = evolve(
                str(spot.workload),
                target=chosen_target.name,
                grad=train,
                evaluations=evaluations,
                llm=llm,
                allow_unconfined=allow_unconfined,
                runs=runs,
                on_progress=on_progress,
            )
        except sandbox.Outage:
            raise
        except InputError as error:
            outcomes.append(HotSpotOutcome(spot.name, is_kept=False, reason=str(error)))
        else:
            outcomes.append(patch.consider(spot, search))

    if not patch.kernels:
        return OptimizeResult(original, outcomes, None, is_applied=False, speedup=None, evidence=original.evidence)
    _write_patch(root, patched_files(root, patch.kernels, chosen_target.platform), patch_file, apply, runs)
    return OptimizeResult(original, outcomes, patch_file, apply, patch.speedup, original.evidence, patch.checks)


@dataclass
class _GrowingPatch:
    """The kernels that have been kept so far, with the model's speed-up with all of them and the checks it passed."""

    model: ModelSubject
    target: Target
    original: Profile
    runs: Path
    on_progress: Listener
    kernels: list[PatchKernel] = field(default_factory=list)
    speedup: float = 1.0
    checks: list[str] = field(default_factory=list)

    def consider(self, spot: HotSpot, search: EvolveResult) -> HotSpotOutcome:
        """Add a search's winner to the patch, if the whole model stays right with it and gets faster."""
        best = search.best

        def outcome(reason: str, sizes: str | None = None) -> HotSpotOutcome:
            return HotSpotOutcome(spot.name, bool(sizes), reason, search.run, best.id if best else None, sizes)

        if best is None:
            return outcome(f"no kernel is correct; `maxagent leaderboard {search.run}` says why")
        if _is_no_faster(best.result["speedup"]):
            return outcome("no kernel beats XLA")
        if best.result.get("time_is_lower_bound"):
            return outcome("its kernel's time is only a lower bound, which shows no gain")

        self.on_progress(Update(f"Checking the model with {best.id} in it"))
        kernel = PatchKernel(spot, best.id, best.source, spot.coverage, has_backward=self.model.train)
        check = check_patch([*self.kernels, kernel], self.model, self.target)
        if isinstance(check, PatchRejected):
            return outcome(check.reason)

        speedup = self._speedup_in(check)
        evidence = describe_evidence(self.target.evidence, self.target.basis)
        reason = f"with it the model is {speedup.value:.2f}× as fast ({evidence})"
        if speedup.value < _LEAST_GAIN * self.speedup or speedup.at_least <= self.speedup:
            return outcome(reason)
        coverage = self._checked_coverage(kernel)
        if coverage is None:
            return outcome("its kernel failed when it was checked again")
        self.kernels.append(dataclasses.replace(kernel, coverage=coverage))
        self.speedup, self.checks = speedup.value, check.checks
        return outcome(reason, coverage.describe())

    def _checked_coverage(self, kernel: PatchKernel) -> Coverage | None:
        """Narrow a hot spot's sizes to those at which the judge finds its kernel correct."""
        coverage = kernel.coverage
        ranges = {size.name: SizeRange(size.smallest, size.largest, size.step) for size in coverage.sizes}
        wanted = {name: span for name, span in ranges.items() if span.low < span.high}
        if not wanted:
            return coverage
        workload = load_workload(str(kernel.spot.workload), self.target.backend, grad=self.model.train)
        checked = check_range(
            workload, kernel.source, self.target, wanted, cache=self.runs, on_progress=self.on_progress
        )
        if checked.ranges is None:
            return None
        ranges |= checked.ranges
        sizes = [
            size.model_copy(update={"smallest": ranges[size.name].low, "largest": ranges[size.name].high})
            for size in coverage.sizes
        ]
        return coverage.model_copy(update={"sizes": sizes})

    def _speedup_in(self, check: PatchPassed) -> ModelSpeedup:
        if check.speedup:
            return check.speedup
        assert check.estimated_time_ms is not None
        estimated = self.original.time_ms / check.estimated_time_ms
        return ModelSpeedup(estimated, at_least=estimated)  # An estimate has no noise.


def _is_no_faster(speedup: float | None) -> bool:
    """A kernel without a baseline has no speed-up of its own, and still gets its chance in the whole model."""
    return speedup is not None and 0 < speedup <= 1


def _require_room_for_a_patch(model: ModelSubject, patch_file: Path, apply: bool) -> None:
    """Refuse now what would stop the patch from being written after hours of search."""
    if any((model.root / KERNELS_PACKAGE).glob("*.py")):  # Undoing a patch leaves its __pycache__.
        raise InputError(
            f"{model.name} already has {KERNELS_PACKAGE}/. Undo the earlier patch first, with `patch -R -p1`."
        )
    if os.path.lexists(patch_file):
        raise InputError(f"{patch_file} exists. Choose another file with -o.")
    if not patch_file.parent.is_dir():
        raise InputError(f"{patch_file} is in no folder. Choose another file with -o.")
    if apply:
        require_writable(model.root, [f"{KERNELS_PACKAGE}/__init__.py"])


def _write_patch(root: Path, files: Mapping[str, bytes], patch_file: Path, apply: bool, runs: str | Path) -> None:
    try:
        with replacing(patch_file) as partial:
            partial.write_bytes(as_patch(root, files))
        if apply:
            update_folder(root, lambda: {path: NewFile(content) for path, content in files.items()})
    except OSError as error:
        raise InputError(
            f"Cannot write {error.filename or patch_file} ({error.strerror}). Make it writable and run again; "
            f"the kernels are kept in {runs}."
        ) from None
