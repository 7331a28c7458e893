"""Profiling a subject on a target, and writing its hot spots out as workloads."""

import shutil
from pathlib import Path

import psutil

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.judge import Accelerator, Target
from maxagent.optimization import entries
from maxagent.optimization.children import run_confined, run_on_device
from maxagent.optimization.protocol.names import STABLEHLO_FILE
from maxagent.optimization.protocol.profiles import HotSpot, Profile
from maxagent.optimization.protocol.replies import ProfileReply
from maxagent.optimization.protocol.requests import (
    AttributionRequest,
    DeviceProfileRequest,
    ModelSubject,
    ProfileRequest,
    Subject,
    SubjectRequest,
)
from maxagent.progress import Listener, Update


def profile_subject(
    subject: Subject, target: Target, workloads_folder: Path | None, stablehlo: Path | None, on_progress: Listener
) -> Profile:
    """Take a profile. The hot spots go into `workloads_folder` and the program into `stablehlo`, where given."""
    on_progress(Update(f"Profiling {subject.name} for {target.name}"))
    with sandbox.scratch_folder() as scratch:
        if isinstance(target, Accelerator):
            reply = _profile_on_accelerator(subject, target, scratch, writes_stablehlo=bool(stablehlo))
        else:
            request = ProfileRequest(subject, target.platform, target.has_device, target.basis, bool(stablehlo))
            reply = run_confined(entries.profile, request, target, scratch)
        try:
            if stablehlo:
                stablehlo.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(scratch / STABLEHLO_FILE, stablehlo)
            if workloads_folder:
                for spot in reply.hot_spots:
                    spot.workload = str(_write_workload(spot, workloads_folder))
        except OSError as error:
            raise InputError(f"Cannot write {error.filename} ({error.strerror}). Choose another place.") from None

    assert target.evidence is not None  # `require_xla` has refused a target without times.
    return Profile(
        subject=subject.name,
        train=isinstance(subject, ModelSubject) and subject.train,
        target=target.name,
        evidence=target.evidence,
        basis=target.basis,
        time_ms=reply.time_ms,
        peak_memory_bytes=reply.peak_memory_bytes,
        device_memory_bytes=_memory_bytes(target),
        hot_spots=reply.hot_spots,
        fusions=reply.fusions,
        notes=reply.notes,
    )


def _profile_on_accelerator(
    subject: Subject, device: Accelerator, scratch: Path, *, writes_stablehlo: bool
) -> ProfileReply:
    """Trace the subject, time the trace on the device, and charge the times to the subject's lines."""
    platform = device.platform
    with sandbox.scratch_folder() as traced_folder:
        traced = run_confined(entries.trace_subject, SubjectRequest(subject, platform), device, traced_folder)
        request = DeviceProfileRequest(platform, traced_folder, traced.dtype, writes_stablehlo)
        times = run_on_device(entries.time_on_device, request, subject, device, scratch)
        attribution = AttributionRequest(subject, platform, times)
        return run_confined(entries.attribute_times, attribution, device, traced_folder)


def _memory_bytes(target: Target) -> int | None:
    """The memory of the target's chip, if that is known, or of this machine for a target without a chip."""
    if (chip := target.platform.chip) is None:
        return psutil.virtual_memory().total
    return int(chip.memory_gib * 2**30) if chip.memory_gib else None


def _write_workload(spot: HotSpot, folder: Path) -> Path:
    """Write a hot spot's workload. A file of that name that holds something else may have been edited, and stays."""
    file, number = folder / f"{spot.name}.py", 1
    while file.is_symlink() or (file.exists() and file.read_bytes() != spot.source.encode()):
        number += 1
        file = folder / f"{spot.name}_{number}.py"
    folder.mkdir(parents=True, exist_ok=True)
    file.write_text(spot.source, encoding="utf-8")
    return file
