"""A check of migrated code that shares nothing with maxagent: PyTorch in one process, and JAX alone in another."""

import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np


def independent_error(source: Path, out: Path, module: str, model: str, inputs: str) -> float:
    """The largest difference under `nnx.jit`, as a share of the output's scale. `model` and `inputs` are code."""
    return independent_errors(source, out, [{"module": module, "model": model, "inputs": inputs}])[0]


def independent_errors(source: Path, out: Path, cases: list[dict[str, Any]]) -> list[float]:
    """NaN for a case that PyTorch cannot repeat, and infinity for one that raises in JAX."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Each program runs once.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases.json").write_text(json.dumps(cases))
        for side, root in (("torch", source), ("jax", out)):
            command = [sys.executable, "-W", "ignore", __file__, side, str(root.resolve())]
            subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        return list(json.loads(Path(folder, "errors.json").read_text()))


def _arrays(value: Any) -> list[np.ndarray]:
    if isinstance(value, dict):
        return _arrays([value[key] for key in sorted(value)])
    if isinstance(value, list | tuple):
        return [array for item in value for array in _arrays(item)]
    is_numeric = hasattr(value, "shape") or isinstance(value, int | float)
    return [np.array(value.detach() if hasattr(value, "detach") else value)] if is_numeric else []


def _torch_side(index: int, case: dict[str, Any]) -> None:
    import torch

    names = {"torch": torch, **vars(importlib.import_module(case["module"]))}
    model, inputs = eval(case["model"], names).eval(), eval(f"[{case['inputs']}]", names)
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_mean", "running_var")):  # Slightly: a larger shift switches every ReLU off.
            tensor.add_(torch.randn_like(tensor) / 50)
    weights = {key: tensor.numpy().copy() for key, tensor in model.state_dict().items()}
    given = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.numpy().copy(), inputs)
    first, second = (_arrays(model(*torch.utils._pytree.tree_map_only(np.ndarray, torch.tensor, given))) for _ in "12")
    if all(np.array_equal(result, other) for result, other in zip(first, second, strict=True)):
        Path(f"{index}.pickle").write_bytes(pickle.dumps((weights, given, first)))


def _jax_side(index: int, case: dict[str, Any]) -> float:
    import jax
    from flax import nnx
    from nnx_support import load_state_dict

    weights, given, expected = pickle.loads(Path(f"{index}.pickle").read_bytes())
    model = eval(case["model"], vars(importlib.import_module(case["module"]))).eval()
    load_state_dict(model, weights)
    leaves, structure = jax.tree.flatten(given)
    arrays = {index: jax.numpy.asarray(leaf) for index, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}

    def call(model: Any, arrays: dict[int, Any]) -> Any:
        return model(*structure.unflatten(arrays.get(index, leaf) for index, leaf in enumerate(leaves)))

    actual = _arrays((nnx.jit(call) if case.get("jit", True) else call)(model, arrays))
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return float("inf")
    pairs = [
        (got.astype(complex), want.astype(complex)) for got, want in zip(actual, expected, strict=True) if want.size
    ]
    gaps = [
        np.where(got == want, 0, abs(got - want)).max() / (abs(want[np.isfinite(want)]).max(initial=0) or 1)
        for got, want in pairs
    ]
    return float(np.nan_to_num(max(gaps, default=0), nan=np.inf, posinf=np.inf))


class _Blocker:
    def find_spec(self, name: str, *_: Any) -> None:
        if name in ("torch", "maxagent"):
            raise ModuleNotFoundError(name)


def _main(side: str, root: str) -> None:
    sys.path.insert(0, root)
    if side == "jax":
        sys.meta_path.insert(0, _Blocker())
    errors = []
    for index, case in enumerate(json.loads(Path("cases.json").read_text())):
        try:
            if side == "torch":
                _torch_side(index, case)
            else:
                errors.append(_jax_side(index, case) if Path(f"{index}.pickle").exists() else float("nan"))
        except Exception as error:
            print(f"{side}: {case['model']}: {error!r:.200}", file=sys.stderr)
            errors.append(float("inf"))
    Path("errors.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    _main(*sys.argv[1:])
