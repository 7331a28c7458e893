"""Making sure that the output folder is new, or holds the run that is to resume."""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from .errors import first_line, refuse

# These may change when a run resumes.
_FREE_OPTIONS = ("output", "steps", "learning_rate", "mesh", "sampler_mesh", "checkpoint_every")


def claim_output(options: argparse.Namespace, model: Any) -> None:
    """`model` is as it was loaded. It and the data are held to their content, and not to their paths."""
    settings = {name: value for name, value in vars(options).items() if name not in _FREE_OPTIONS}
    settings["data"] = hashlib.sha256(options.data.read_bytes()).hexdigest()
    checksums = _checksums([parameter[...] for parameter in model.parameters()])
    settings["weights"] = hashlib.sha256(jax.device_get(checksums).tobytes()).hexdigest()
    folder, file = options.output, options.output / "settings.json"
    earlier = _settings_in(file)
    if not earlier and any(folder.glob("*")):
        refuse(f"{folder} is not empty, and holds no run. Give another --output.")
    if any((folder / "checkpoints").rglob("_CHECKPOINT_METADATA")):
        if changed := [name for name, value in settings.items() if earlier.get(name) != value]:
            names = ", ".join(name.replace("_", "-") for name in changed)
            refuse(f"{folder} holds a run that differs in its {names}. Restore that, or give another --output.")
    elif (folder / "model").exists():
        refuse(f"{folder} holds a trained model, and no checkpoint to resume from. Give another --output.")
    else:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings, indent=2))
        except OSError as error:
            refuse(f"cannot write to {folder} ({first_line(error)}). Give another --output.")


def _settings_in(file: Path) -> dict[str, Any]:
    """Empty unless a run wrote the file. Other programs use its name too."""
    try:
        settings = json.loads(file.read_text())
    except (OSError, ValueError):
        return {}
    return settings if isinstance(settings, dict) and {"method", "lora_modules"} <= settings.keys() else {}


@jax.jit
def _checksums(arrays: list[jax.Array]) -> jax.Array:
    """Sums of the bits, which are exact and so the same on any mesh."""
    return jnp.array([array.astype(jnp.float32).view(jnp.uint32).sum() for array in arrays])
