"""`maxagent plan` as a function."""

import dataclasses
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.migration import entries
from maxagent.migration.emitted.support.weights.stored import _located
from maxagent.migration.migrated_model import MigratedModel, read_migrated_model
from maxagent.migration.planning.memory import DeviceMemory, Mode, batch_devices, device_memory
from maxagent.migration.planning.slices import Slice, find_slice
from maxagent.migration.protocol.axes import MeshSizes, mesh_text, parse_mesh
from maxagent.migration.protocol.memory import Footprint, Survey, SurveyRefused, SurveyRequest
from maxagent.migration.support_library import can_shard

_MODES: tuple[Mode, ...] = get_args(Mode)  # From the least memory to the most.
_DTYPES = ("float32", "bfloat16", "float16")
_DEFAULT_SEQUENCE = 1024
_TENSOR_SIZES = (1, 2, 4, 8)  # Those that are suggested. Beyond a host's devices, the traffic dominates.
_MOST_DEVICES = 1024  # Of a slice that is suggested.
_SECONDS = 600


@dataclass(frozen=True)
class MemoryPlan:
    """What a model takes of each device of a slice, for each mode. `fits` is the answer for `mode`.

    If it does not fit, each of the `alternatives` is a change of options with which it would.
    """

    model: str
    parameter_count: int
    dtype: str
    slice: str
    device_bytes: int
    mesh: MeshSizes
    batch: int
    sequence: int | None  # None where an example gives the inputs.
    mode: Mode
    fits: bool
    memory: dict[Mode, DeviceMemory]
    alternatives: list[str]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class _Layout:
    """A mesh on a slice, and what the model takes of a device there."""

    slice: Slice
    mesh: MeshSizes
    footprint: Footprint

    def memory(self, mode: Mode, batch: int) -> DeviceMemory:
        return device_memory(self.footprint, self.mesh, mode, batch, self.slice.device_bytes)


def plan(
    out: str | Path,
    slice: str,
    mesh: str | Mapping[str, int] | None = None,
    *,
    mode: str = "full",
    model: str | Path | None = None,
    examples: str | Path | None = None,
    example: int = 1,
    batch: int | None = None,
    sequence: int | None = None,
    dtype: str | None = None,
    lora_rank: int = 16,
) -> MemoryPlan:
    """Work out each device's memory for a model of the migration `out` on a `slice` such as "tpu-v6e-8".

    The model is `model`, a Hugging Face name, folder or `config.json`; or else an example, of the file `examples` or
    of the migration. `mesh` is by default all `fsdp`. `mode` is "inference", "lora" or "full", the last two with Adam.
    No array is made. Bad input raises `InputError`.
    """
    chosen_mode = next((known for known in _MODES if known == mode), None)
    if chosen_mode is None:
        raise InputError(f"There is no mode {mode!r}. Give one of {', '.join(_MODES)}.")
    _check_options(model, examples, dtype, example=example, batch=batch, sequence=sequence, lora_rank=lora_rank)
    found = find_slice(slice)
    sizes = {"fsdp": found.devices} if mesh is None else parse_mesh(mesh)
    if (needed := math.prod(sizes.values())) != found.devices:
        raise InputError(
            f"The mesh {mesh_text(sizes)} has {needed} devices, and {found.name} has {found.devices}. "
            f"Give sizes whose product is {found.devices}."
        )
    migrated = _open_migration(out, examples)
    tokens = sequence or _DEFAULT_SEQUENCE

    places = [(found, sizes), *_other_places(found)]
    with sandbox.scratch_folder() as scratch:
        config_file = _copy_config(model, scratch) if model else None
        source = migrated.root, migrated.package, migrated.examples, migrated.support
        request = SurveyRequest(*source, example, config_file, tokens, dtype, lora_rank, [mesh for _, mesh in places])
        survey = _survey(request, scratch)
    asked, *others = (_Layout(*place, footprint) for place, footprint in zip(places, survey.footprints, strict=True))

    batch = batch or (batch_devices(sizes) if model else survey.batch)
    memory = {each: asked.memory(each, batch) for each in _MODES}
    notes = list(survey.notes)
    if not model and not examples:
        notes.append("This is the migration's own example. For the real size, give --model or --examples.")
    if batch % batch_devices(sizes):
        notes.append(f"A batch of {batch} does not split {batch_devices(sizes)} ways, so devices repeat each other.")
    return MemoryPlan(
        model=survey.model,
        parameter_count=survey.parameter_count,
        dtype=survey.dtype,
        slice=found.name,
        device_bytes=found.device_bytes,
        mesh=sizes,
        batch=batch,
        sequence=tokens if model else None,
        mode=chosen_mode,
        fits=memory[chosen_mode].fits,
        memory=memory,
        alternatives=[] if memory[chosen_mode].fits else _alternatives(asked, others, chosen_mode, batch),
        notes=notes,
    )


def _check_options(model: object, examples: object, dtype: str | None, **counts: int | None) -> None:
    if model and examples:
        raise InputError("--model and --examples both say what to plan. Give one of them.")
    if counts["sequence"] and not model:
        raise InputError("--sequence needs --model. An example's inputs have their own length.")
    if dtype not in (None, *_DTYPES):
        raise InputError(f"Cannot plan in {dtype!r}. Give one of {', '.join(_DTYPES)}.")
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"--{name.replace('_', '-')} must be at least 1.")


def _open_migration(out: str | Path, examples: str | Path | None) -> MigratedModel:
    migrated = read_migrated_model(out, examples)
    if migrated is None:
        raise InputError(f"{out} holds no migration. Give the folder that `maxagent migrate` wrote.")
    if not can_shard(migrated.root):
        raise InputError(f"An earlier release wrote {out}, whose models cannot be sharded. Migrate again.")
    return migrated


def _copy_config(model: str | Path, scratch: Path) -> Path:
    """Put the model's configuration where the child, which has no network, can read it."""
    try:
        place = _located(model, "config.json")
        return Path(shutil.copyfile(place / "config.json" if place.is_dir() else place, scratch / "config.json"))
    except (OSError, ValueError) as error:
        cause = str(error).partition(". Give")[0].rstrip(".")
        raise InputError(f"Cannot read --model: {cause}. Give a Hugging Face name, or a config.json.") from None


def _survey(request: SurveyRequest, scratch: Path) -> Survey:
    job = sandbox.Job(scratch, (request.root,), {"FAST_KERNELS": "0"}, sandbox.Limits(seconds=_SECONDS))
    outcome = sandbox.run(entries.survey_model, request, job)
    if outcome.status != "ok":
        raise InputError(
            f"Sizing up the model stopped: {outcome.problem.rstrip('.')}. Check it with `maxagent verify`."
        )
    if isinstance(reply := outcome.reply, SurveyRefused):
        raise InputError(reply.message)
    return reply


def _other_places(smallest: Slice) -> Iterator[tuple[Slice, MeshSizes]]:
    """The meshes that may be suggested, on this slice and on each that is twice as large as the last."""
    larger = smallest
    while larger is smallest or larger.devices <= _MOST_DEVICES:
        for tensor in _TENSOR_SIZES:
            if larger.devices % tensor == 0:
                yield larger, {"fsdp": larger.devices // tensor, "tensor": tensor}
        larger = larger.doubled()


def _alternatives(asked: _Layout, others: Sequence[_Layout], mode: Mode, batch: int) -> list[str]:
    """The least change of each kind with which the plan fits: of the batch, the mode, the mesh and the slice."""
    found = []
    step = batch_devices(asked.mesh)
    if smaller := next((size for size in _halves(batch, step) if asked.memory(mode, size).fits), None):
        found.append(f"--batch {smaller}")
    lighter_modes = reversed(_MODES[: _MODES.index(mode)])
    if lighter := next((other for other in lighter_modes if asked.memory(other, batch).fits), None):
        found.append(f"--mode {lighter}")
    for keeps_slice in (True, False):
        layouts = [layout for layout in others if (layout.slice == asked.slice) == keeps_slice]
        # The batch is kept if it can be. Otherwise each part of the mesh that can have a sample of its own gets one.
        choices = [(layout, size) for layout in layouts for size in (batch, batch_devices(layout.mesh))]
        fitting = [(layout, size) for layout, size in choices if layout.memory(mode, size).fits]
        if fitting:
            layout, size = min(fitting, key=lambda choice: (choice[0].slice.devices, choice[1] != batch))
            on_slice = "" if keeps_slice else f"--slice {layout.slice.name} "
            found.append(f"{on_slice}--mesh {mesh_text(layout.mesh)} --batch {size}")
    return found


def _halves(batch: int, step: int) -> Iterator[int]:
    """Ever smaller batches that are multiples of `step`."""
    multiple = (batch - 1) // step
    while multiple:
        yield multiple * step
        multiple //= 2
