"""`maxagent weights` as a function: any PyTorch checkpoint to one safetensors file."""

import dataclasses
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError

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
    target = Path(out).resolve()
    if target in shards or target.is_dir() or (target.exists() and not force):
        raise InputError(f"{out} exists. Choose another file with -o, or pass --force unless it is the checkpoint.")
    size = sum(shard.stat().st_size for shard in shards)
    limits = sandbox.Limits(seconds=3600, scratch_bytes=4 * size + 2**30)
    limits = dataclasses.replace(limits, memory_bytes=limits.memory_bytes + 3 * size)
    with sandbox.scratch_folder() as scratch:
        arguments = {"shards": list(map(str, shards)), "expected": expected, "out": _RESULT_FILE}
        outcome = sandbox.run(
            sandbox.Job("maxagent.migration.inside.checkpoints:convert", arguments, scratch, tuple(shards), {}, limits)
        )
        if outcome.status != "ok":
            raise InputError(f"Cannot convert {checkpoint}: {outcome.problem.removeprefix('ValueError: ')}.")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(scratch / _RESULT_FILE, partial := target.with_name(f".{target.name}.partial"))
            partial.replace(target)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Choose another file with -o.") from None
    return WeightsResult(target, **outcome.result)


def _shards(checkpoint: Path) -> tuple[list[Path], list[str]]:
    """The files to read, and the keys that an index promises."""
    if checkpoint.is_dir():
        found = sorted(checkpoint.glob("*.index.json"), reverse=True)[:1]
        for suffix in _SUFFIXES:
            found = found or sorted(path for path in checkpoint.glob(f"*{suffix}") if path.name != "training_args.bin")
        if len(found) != 1 and not (found and all("-of-" in path.name for path in found)):
            raise InputError(f"{checkpoint} holds {len(found)} checkpoints and no index. Name the file to convert.")
        return _shards(found[0]) if len(found) == 1 else ([path.resolve() for path in found], [])
    if not checkpoint.is_file():
        raise InputError(f"{checkpoint} does not exist. Give a checkpoint file, an index of shards or their folder.")
    if checkpoint.suffix != ".json":
        return [checkpoint.resolve()], []
    try:
        places = dict(json.loads(checkpoint.read_text(encoding="utf-8-sig"))["weight_map"])
        shards = [(checkpoint.parent / name).resolve() for name in sorted(set(places.values()))]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{checkpoint} is no index of shards. Give one with a weight_map, or a checkpoint.") from None
    if absent := [shard.name for shard in shards if not shard.is_file()]:
        raise InputError(f"{checkpoint} names shards that are not beside it: {', '.join(absent)}. Download them.")
    return shards, list(places)
