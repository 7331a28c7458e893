"""Named arrays in NumPy's files, which is how arrays cross the process boundary. Nothing is ever pickled."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np


def save_arrays(folder: Path, name: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Write the file `name` under `folder`. The arrays keep their order, and their names may be any text."""
    (folder / name).parent.mkdir(exist_ok=True)
    np.savez(folder / name, *arrays.values(), names=np.array(json.dumps(list(arrays))), allow_pickle=False)


def load_arrays(folder: Path, name: str) -> dict[str, np.ndarray]:
    """Read what `save_arrays` wrote."""
    with np.load(folder / name, allow_pickle=False) as file:
        return {key: file[f"arr_{index}"] for index, key in enumerate(json.loads(file["names"].item()))}
