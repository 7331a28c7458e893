"""`maxagent weights` as a function: any PyTorch checkpoint to one safetensors file."""

import dataclasses
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.atomic_files import replacing
from maxagent.errors import InputError
from maxagent.migration.emitted.support.weights.stored import WEIGHT_FILE_NAMES

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_RESULT_FILE = "weights.safetensors"


@dataclass(frozen=True)
class WeightsResult:
    """`unwrapped` is the path of keys under which the tensors lay, and `prefixes` what was cut from their names."""

    out: Path
    tensors: int
    parameters: int
    dtypes: list[str]
    unwrapped: list[str]
    prefixes: list[str]
    tied: list[list[str]]

    def to_json(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "out": str(self.out)}


def weights(checkpoint: str | Path, out: str | Path, *, force: bool = False) -> WeightsResult:
    """Convert a checkpoint file, an index of shards or a folder of them. Nothing but tensors is ever unpickled."""
    shards, expected = _shards(Path(checkpoint))
    target = Path(out).parent.resolve() / Path(out).name  # A link of that name is replaced, not written through.
    is_checkpoint = target.resolve() in (*shards, Path(checkpoint).resolve())
    if is_checkpoint or target.is_dir() or (os.path.lexists(target) and not force):
        raise InputError(f"{out} exists. Choose another file with -o, or pass --force unless it is the checkpoint.")
    size = sum(shard.stat().st_size for shard in shards)
    limits = sandbox.Limits(seconds=3600, scratch_bytes=4 * size + 2**30)
    limits = dataclasses.replace(limits, memory_bytes=limits.memory_bytes + 3 * size)
    with sandbox.scratch_folder() as scratch:
        arguments = {"shards": list(map(str, shards)), "expected": expected, "out": _RESULT_FILE}
        outcome = sandbox.run_named(
            sandbox.NamedJob(
                "maxagent.migration.worker.torch.checkpoints:convert", arguments, scratch, tuple(shards), {}, limits
            )
        )
        if outcome.status != "ok":
            raise InputError(f"Cannot convert {checkpoint}: {outcome.problem.removeprefix('ValueError: ')}.")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as partial:
                shutil.copyfile(scratch / _RESULT_FILE, partial)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Choose another file with -o.") from None
    return WeightsResult(target, **outcome.result)


def _shards(checkpoint: Path) -> tuple[list[Path], dict[str, str]]:
    """The files to read, and the file that an index gives for each key."""
    if checkpoint.is_dir():
        found = [checkpoint / name for name in WEIGHT_FILE_NAMES if (checkpoint / name).is_file()][:1]
        found = found or sorted(checkpoint.glob("*.safetensors.index.json"))[:1]
        found = found or sorted(checkpoint.glob("*.index.json"))[:1]
        for suffix in _SUFFIXES:
            found = found or sorted(path for path in checkpoint.glob(f"*{suffix}") if path.name != "training_args.bin")
        if len(found) != 1 and not (found and all("-of-" in path.name for path in found)):
            raise InputError(f"{checkpoint} holds {len(found)} checkpoints and no index. Name the file to convert.")
        return _shards(found[0]) if len(found) == 1 else ([path.resolve() for path in found], {})
    if not checkpoint.is_file():
        raise InputError(f"{checkpoint} does not exist. Give a checkpoint file, an index of shards or their folder.")
    if checkpoint.suffix != ".json":
        return [checkpoint.resolve()], {}
    try:
        places = dict(json.loads(checkpoint.read_text(encoding="utf-8-sig"))["weight_map"])
        files = {name: (checkpoint.parent / name).resolve() for name in sorted(set(places.values()))}
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{checkpoint} is no index of shards. Give one with a weight_map, or a checkpoint.") from None
    if absent := [name for name, shard in files.items() if not shard.is_file()]:
        raise InputError(f"{checkpoint} names shards that are not beside it: {', '.join(absent)}. Download them.")
    return list(dict.fromkeys(files.values())), {key: str(files[name]) for key, name in places.items()}
