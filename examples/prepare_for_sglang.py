"""Copy a folder that `save_pretrained` wrote, in the form that sglang-jax needs on a CPU. The logits stay the same.

    python examples/prepare_for_sglang.py FOLDER NEW_FOLDER

A Llama's narrow heads are widened to 128 features with zeros, and the tokenizer's settings are written for
transformers 4. docs/serving.md says why.
"""

import argparse
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It lets safetensors read bfloat16.
import numpy as np
from safetensors.numpy import load_file, save_file

WIDTH = 128


def widening_factor(config: dict[str, Any]) -> int:
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if size % WIDTH == 0:
        return 1
    # Other kinds of rotary scaling depend on a head's size, and not only on each frequency.
    rope_type = (config.get("rope_parameters") or config.get("rope_scaling") or {"rope_type": "default"}).get(
        "rope_type"
    )
    if WIDTH % size or config["model_type"] != "llama" or rope_type not in ("default", "linear", "llama3"):
        raise ValueError(
            f"The heads have {size} features, and sglang-jax on a CPU needs a multiple of {WIDTH}. Only a Llama "
            f"whose heads' size divides {WIDTH}, with default, linear or llama3 rotary positions, can be widened."
        )
    return int(WIDTH // size)


def widened(key: str, tensor: np.ndarray, factor: int) -> np.ndarray:
    """Feature i moves to i * factor, where it has the same rotary frequency and the same partner."""
    if key.endswith("o_proj.weight"):
        wide = np.zeros((len(tensor), tensor.shape[1] * factor), tensor.dtype)
        wide[:, ::factor] = tensor
        return wide
    if not re.search(r"\.[qkv]_proj\.(weight|bias)$", key):
        return tensor
    if ".q_proj." in key:  # The scores are divided by the root of a head's size.
        tensor = tensor.astype(np.float32) * factor**0.5
    wide = np.zeros((len(tensor) * factor, *tensor.shape[1:]), tensor.dtype)
    wide[::factor] = tensor
    return wide


def update(file: Path, **changes: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text(encoding="utf-8-sig")) | changes, indent=2))


def prepare(folder: Path, new_folder: Path) -> None:
    if new_folder.exists():
        raise ValueError(f"{new_folder} exists. Give a new name.")
    if not (folder / "config.json").is_file() or not any(folder.glob("*.safetensors")):
        raise ValueError(f"{folder} lacks config.json or safetensors. Give a folder that save_pretrained wrote.")
    factor = widening_factor(json.loads((folder / "config.json").read_text(encoding="utf-8-sig")))
    new_folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=new_folder.parent) as aside:
        (copy := Path(aside, "model")).mkdir()
        for file in filter(Path.is_file, folder.iterdir()):
            if file.suffix == ".safetensors" and factor > 1:
                tensors = {key: widened(key, tensor, factor) for key, tensor in load_file(file).items()}
                save_file(tensors, copy / file.name, {"format": "pt"})
            else:
                shutil.copyfile(file, copy / file.name)
        if factor > 1:
            update(copy / "config.json", head_dim=WIDTH)
        if (copy / "tokenizer.json").exists() and (copy / "tokenizer_config.json").exists():
            update(copy / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", extra_special_tokens={})
        copy.rename(new_folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("new_folder", type=Path)
    arguments = parser.parse_args()
    try:
        prepare(arguments.folder, arguments.new_folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
