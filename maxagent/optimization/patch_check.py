"""Holding a model with kernels in it against the original, in a copy of its folder."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from maxagent import sandbox
from maxagent.atomic_files import write_files
from maxagent.errors import InputError
from maxagent.judge import Accelerator, Target
from maxagent.optimization import entries
from maxagent.optimization.children import run_confined, run_on_device
from maxagent.optimization.patching import PatchKernel, patched_files
from maxagent.optimization.protocol.replies import PatchPassed, PatchRejected
from maxagent.optimization.protocol.requests import (
    DevicePatchCheckRequest,
    ModelSubject,
    PatchCheckRequest,
    PatchRequest,
)


def check_patch(kernels: Sequence[PatchKernel], model: ModelSubject, target: Target) -> PatchPassed | PatchRejected:
    """Compare outputs and gradients with and without the kernels, and find the time with them.

    A patched model that does not run is rejected. Only a fault of the machine raises, as `Outage`.
    """
    with sandbox.scratch_folder() as scratch:
        patched_root = scratch / "patched"
        _write_patched_copy(model.root, patched_root, patched_files(model.root, kernels, target.platform))
        try:
            if isinstance(target, Accelerator):
                return _check_on_accelerator(PatchRequest(model, target.platform, patched_root), target, scratch)
            request = PatchCheckRequest(model, target.platform, patched_root, target.has_device, target.basis)
            return run_confined(entries.check_patch, request, target, scratch)
        except sandbox.Outage:
            raise
        except InputError as error:
            return PatchRejected(str(error))


def _write_patched_copy(root: Path, copy_root: Path, files: Mapping[str, bytes]) -> None:
    # A folder with a patched file is copied even if it is a link, or the user's own file would be written.
    _copy_model(root, copy_root, {root / folder for path in files for folder in Path(path).parents})
    write_files(copy_root, files)


def _copy_model(root: Path, copy_root: Path, patched_folders: Collection[Path]) -> None:
    """Copy the code, and link the other files. The model may read those, and they may be large checkpoints."""
    copy_root.mkdir()
    for entry in root.iterdir():
        copy = copy_root / entry.name
        if entry.suffix == ".py" and entry.is_file():
            shutil.copyfile(entry, copy)
        elif entry in patched_folders or _may_hold_the_models_code(entry):
            _copy_model(entry, copy, patched_folders)
        else:
            copy.symlink_to(entry)


def _may_hold_the_models_code(entry: Path) -> bool:
    is_environment = (entry / "pyvenv.cfg").exists()
    return entry.is_dir() and not entry.is_symlink() and not entry.name.startswith(".") and not is_environment


def _check_on_accelerator(request: PatchRequest, device: Accelerator, scratch: Path) -> PatchPassed | PatchRejected:
    """Trace each model in a child of its own, and give the device only the traces."""
    original_folder, patched_folder = scratch / "before", scratch / "after"
    run_confined(entries.trace_original, request, device, original_folder)
    if rejected := run_confined(entries.trace_patched, request, device, patched_folder, (request.patched_root,)):
        return rejected
    on_device = DevicePatchCheckRequest(device.platform, original_folder, patched_folder, request.subject.train)
    return run_on_device(entries.check_patch_on_device, on_device, request.subject, device, scratch / "device")
