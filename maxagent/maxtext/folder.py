"""The folder that MaxText trains from."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.maxtext.emitted.check_logits import CHECKPOINT, CONFIG, EXPECTED_LOGITS, SCRIPT
from maxagent.maxtext.protocol import Decoder

REQUIREMENTS = "requirements-maxtext.txt"

_EMITTED = Path(__file__).with_name("emitted")
_NAMES = (CHECKPOINT, EXPECTED_LOGITS, SCRIPT, REQUIREMENTS, CONFIG)
_DEFAULT_PREFILL_LENGTH = 64


def require_free(folder: Path, force: bool) -> None:
    """Raise `InputError` unless the result may be written to `folder`."""
    holder = _nearest_existing(folder)
    if not holder.is_dir() or not os.access(holder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {holder}. Choose another folder with -o.")
    if holder == folder and any(folder.iterdir()) and not force:
        raise InputError(f"{folder} is not empty. Choose another folder with -o, or pass --force to write into it.")


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """A folder in a scratch folder of its own, on the file system of `folder`, so that `publish` only renames."""
    with sandbox.scratch_folder(str(_nearest_existing(folder))) as scratch:
        (staging := scratch / "result").mkdir()
        yield staging


def write_text_files(staging: Path, folder: Path, model: str, decoder: Decoder, tokenizer: str | None) -> None:
    """Write the config and the files that go with it, as they are to be in `folder`."""
    (staging / CONFIG).write_text(config_text(folder, model, decoder, tokenizer), encoding="utf-8")
    for name in (SCRIPT, REQUIREMENTS):
        shutil.copyfile(_EMITTED / name, staging / name)


def publish(staging: Path, folder: Path, force: bool) -> None:
    """Move the result into place. Other files stay, and there is no config while the rest is being replaced."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        staging.rename(folder)
        return
    for name in reversed(_NAMES):
        if os.path.lexists(folder / name):
            if not force:
                raise InputError(f"{folder / name} has appeared meanwhile. Choose another folder with -o.")
            (folder / name).rename(staging.parent / f"replaced-{name}")
    for name in _NAMES:
        (staging / name).rename(folder / name)


def config_text(folder: Path, model: str, decoder: Decoder, tokenizer: str | None) -> str:
    architecture = dataclasses.asdict(decoder)
    length = architecture.pop("max_target_length")
    if decoder.num_experts > 1:
        architecture["base_moe_mlp_dim"] = decoder.base_mlp_dim
    sections: dict[str, dict[str, Any]] = {
        f"{model} for MaxText. All other settings are those of MaxText's own base.yml.": {"base_config": "base.yml"},
        "The model. The checkpoint fits only these.": {**architecture, "scan_layers": True, "enable_dropout": False},
        "Change this if you move the folder, or copy it to a bucket.": {
            "load_parameters_path": _literal(str(folder / CHECKPOINT))
        },
        "A trial on synthetic data. For a real run, set the data, the steps and the learning rate.": {
            "dataset_type": "synthetic",
            **({"tokenizer_type": "huggingface", "tokenizer_path": _literal(tokenizer)} if tokenizer else {}),
            "steps": 10,
            "per_device_batch_size": 1,
            "max_target_length": length,
            "max_prefill_predict_length": min(length, _DEFAULT_PREFILL_LENGTH),
        },
        "One host, and nothing reported to Google Cloud. On several hosts, make the first of these false.": {
            "skip_jax_distributed_system": True,
            "enable_goodput_recording": False,
            "monitor_goodput": False,
        },
    }
    return "\n".join(
        f"# {comment}\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=2**16)}"
        for comment, settings in sections.items()
    )


def _literal(text: str) -> str:
    """MaxText reads its config with OmegaConf, which would interpolate."""
    return text.replace("${", r"\${")


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))
