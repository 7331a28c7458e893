"""`maxagent weights` as a function: any PyTorch checkpoint to one safetensors file."""

import dataclasses
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.atomic_files import replacing
from maxagent.errors import InputError
from maxagent.migration import entries
from maxagent.migration.emitted.support.weights.stored import WEIGHT_FILE_NAMES
from maxagent.migration.protocol.calls import ConvertCheckpointRequest

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_INDEX_PATTERNS = ("*.safetensors.index.json", "*.index.json")
_SECONDS = 3600


@dataclass(frozen=True)
class WeightsResult:
    """What the safetensors file `out` holds."""

    out: Path
    tensors: int
    parameters: int  # Tied tensors count once.
    dtypes: list[str]
    unwrapped: list[str]  # The path of keys under which the tensors lay in the checkpoint.
    prefixes: list[str]  # What was cut from the start of their names.
    tied: list[list[str]]  # Each group of names that shared one tensor.

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "out": str(self.out)}


@dataclass(frozen=True)
class _Shards:
    """The files of a checkpoint, and if it has an index, the file that holds each key."""

    files: list[Path]
    index: dict[str, Path] = field(default_factory=dict)


def weights(checkpoint: str | Path, out: str | Path, *, force: bool = False) -> WeightsResult:
    """Convert a checkpoint file, an index of shards or a folder of them. Nothing but tensors is ever unpickled."""
    shards = _find_shards(Path(checkpoint))
    target = Path(out).parent.resolve() / Path(out).name  # A link of that name is replaced, not written through.
    is_checkpoint = target.resolve() in (*shards.files, Path(checkpoint).resolve())
    is_taken = os.path.lexists(target) and not force
    if is_checkpoint or is_taken or target.is_dir():
        raise InputError(f"{out} exists. Choose another file with -o, or pass --force unless it is the checkpoint.")
    with sandbox.scratch_folder() as scratch:
        request = ConvertCheckpointRequest(shards.files, shards.index, scratch / "weights.safetensors")
        job = sandbox.Job(scratch, tuple(shards.files), limits=_limits_for(shards))
        outcome = sandbox.run(entries.convert_checkpoint, request, job)
        if outcome.status != "ok":
            raise InputError(f"Cannot convert {checkpoint}: {outcome.problem}.")
        reply = outcome.reply
        if reply.refusal:
            raise InputError(f"Cannot convert {checkpoint}: {reply.refusal.message}.")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.copyfile(request.out, partial)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Choose another file with -o.") from None
    return WeightsResult(
        target, reply.tensors, reply.parameters, reply.dtypes, reply.unwrapped, reply.prefixes, reply.tied
    )


def _limits_for(shards: _Shards) -> sandbox.Limits:
    """Tied tensors are written once for each of their names, so the result can be larger than the checkpoint."""
    size = sum(file.stat().st_size for file in shards.files)
    memory_bytes = sandbox.Limits().memory_bytes + 3 * size
    return sandbox.Limits(seconds=_SECONDS, memory_bytes=memory_bytes, scratch_bytes=4 * size + 2**30)


def _find_shards(checkpoint: Path) -> _Shards:
    if checkpoint.is_dir():
        files = _checkpoint_files_in(checkpoint)
        if len(files) == 1:
            return _find_shards(files[0])
        if files and all("-of-" in file.name for file in files):  # As in model-00001-of-00002.safetensors.
            return _Shards([file.resolve() for file in files])
        raise InputError(f"{checkpoint} holds {len(files)} checkpoints and no index. Name the file to convert.")
    if not checkpoint.is_file():
        raise InputError(f"{checkpoint} does not exist. Give a checkpoint file, an index of shards or their folder.")
    return _read_index(checkpoint) if checkpoint.suffix == ".json" else _Shards([checkpoint.resolve()])


def _checkpoint_files_in(folder: Path) -> list[Path]:
    """A file with one of the usual names, or else an index, or else all files with the likeliest suffix."""
    for name in WEIGHT_FILE_NAMES:
        if (folder / name).is_file():
            return [folder / name]
    for pattern in _INDEX_PATTERNS:
        if indexes := sorted(folder.glob(pattern)):
            return indexes[:1]
    for suffix in _SUFFIXES:
        if files := sorted(file for file in folder.glob(f"*{suffix}") if file.name != "training_args.bin"):
            return files
    return []


def _read_index(index: Path) -> _Shards:
    try:
        weight_map = dict(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"])
        files = {name: (index.parent / name).resolve() for name in sorted(set(weight_map.values()))}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{index} is no index of shards. Give one with a weight_map, or a checkpoint.") from None
    if absent := [name for name, file in files.items() if not file.is_file()]:
        raise InputError(f"{index} names shards that are not beside it: {', '.join(absent)}. Download them.")
    return _Shards(list(dict.fromkeys(files.values())), {key: files[name] for key, name in weight_map.items()})
