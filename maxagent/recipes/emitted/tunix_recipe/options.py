"""The command line that the scripts share."""

import argparse
import math
from pathlib import Path

import jax
import nnx_support as support

from . import policy
from .errors import refuse

MESH_AXES = ("data", "fsdp", "tensor", "expert")
BATCH_AXES = ("data", "fsdp")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def not_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not 0 or more")
    return float(text)


def mesh_sizes(text: str) -> dict[str, int]:
    """The sizes in a text such as `fsdp=2,tensor=4`."""
    pairs = [part.strip().partition("=") for part in text.split(",")]
    if not all(axis in MESH_AXES and size.isdecimal() for axis, _, size in pairs):
        raise argparse.ArgumentTypeError(f"write it like fsdp=2,tensor=4, with the axes {', '.join(MESH_AXES)}")
    sizes = {axis: positive(size) for axis, _, size in pairs}
    if len(sizes) < len(pairs):
        raise argparse.ArgumentTypeError("give each axis only once")
    return sizes


def parser(method: str, description: str | None, learning_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.set_defaults(method=method)
    add = parser.add_argument
    add("--weights", required=True, help="a Hugging Face name or a folder; for your own model, a safetensors file")
    add("--data", required=True, type=Path, help="a file with one JSON object on each line")
    add("--tokenizer", help="a Hugging Face name or a folder (default: that of --weights)")
    add("--output", type=Path, default=Path(f"{method}_run"), help="for checkpoints and the result (%(default)s)")
    add("--steps", type=positive, default=100, help="the total, with those before a resumption (%(default)s)")
    add("--batch-size", type=positive, default=8, help="rows of the data in each step (%(default)s)")
    add("--max-length", type=positive, default=1024, help="longer rows are left out (%(default)s tokens)")
    add("--learning-rate", type=not_negative, default=learning_rate, help="of AdamW (%(default)s)")
    add("--lora-rank", type=positive, help="train LoRA adapters of this rank (default: all parameters)")
    add("--lora-alpha", type=not_negative, help="their scale, times the rank (default: twice the rank)")
    add("--lora-modules", default=policy.LORA_MODULES, help="a pattern for paths such as model/layers/0/mlp/up_proj")
    add("--mesh", type=mesh_sizes, help="such as fsdp=2,tensor=4 (default: FSDP)")
    add("--checkpoint-every", type=positive, default=50, help="steps (%(default)s)")
    add("--seed", type=int, default=0, help="of the rows' order, the adapters and sampling (%(default)s)")
    return parser


def make_mesh(sizes: dict[str, int] | None, devices: list[jax.Device], batch_size: int) -> jax.sharding.Mesh:
    """A mesh over the first of `devices`. Without sizes, it is FSDP over them all."""
    if jax.process_count() > 1:
        refuse("these scripts drive all devices from one process. On several hosts, run them under Pathways.")
    sizes = sizes or {"fsdp": len(devices)}
    needed, batch_parts = math.prod(sizes.values()), math.prod(sizes.get(axis, 1) for axis in BATCH_AXES)
    if needed > len(devices):
        refuse(f"the mesh {sizes} needs {needed} devices, and {len(devices)} are free. Give a smaller one.")
    if batch_size % batch_parts:
        refuse(f"the mesh {sizes} cannot split {batch_size} rows {batch_parts} ways. Change --batch-size.")
    return support.make_mesh(**sizes, devices=devices[:needed])
