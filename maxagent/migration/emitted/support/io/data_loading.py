"""Where data comes in and images go out. PyTorch's loaders stay, and are imported only when they are used."""

import importlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.dtypes.wide import _as_wide_as_needed
from maxagent.migration.emitted.support.module import make_rngs


class _Deferred:
    """A module that is imported when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._name), name)


torch_data = _Deferred("torch.utils.data")
torchvision = _Deferred("torchvision")
_torch = _Deferred("torch")


def _to_tensors(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: _torch.from_numpy(np.array(leaf)) if isinstance(leaf, jax.Array) else leaf, tree)


def _to_arrays(tree: Any) -> Any:
    return jax.tree.map(
        lambda leaf: _as_wide_as_needed(leaf.numpy()) if isinstance(leaf, _torch.Tensor) else leaf, tree
    )


def _holds_jax(dataset: Any) -> bool:
    """Whether a dataset, or one that it wraps, is the project's own and so may compute with JAX."""
    inner = getattr(dataset, "datasets", [dataset.dataset] if hasattr(dataset, "indices") else [])
    is_own = not type(dataset).__module__.startswith("torch") and not isinstance(dataset, TensorDataset)
    return is_own or any(map(_holds_jax, inner))


class DataLoader:
    """PyTorch's loader, with batches of JAX arrays. Each pass seeds PyTorch's generator from this one's stream."""

    def __init__(self, dataset: Any, *args: Any, rngs: nnx.Rngs | None = None, **options: Any) -> None:
        if _holds_jax(dataset) or options.get("collate_fn"):  # JAX can hang in a forked worker.
            options |= {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None}
        collate = options.get("collate_fn")
        options["collate_fn"] = (lambda items: collate(_to_arrays(items))) if collate else _collate
        self._loader, self._rngs = torch_data.DataLoader(dataset, *args, **options), make_rngs(rngs).fork()

    def __iter__(self) -> Iterator[Any]:
        _torch.manual_seed(int(self._rngs.bits()))
        return map(_to_arrays, self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)


def _collate(items: list[Any]) -> Any:
    return torch_data.default_collate(_to_tensors(items))


class TensorDataset:
    """A dataset whose items are the rows of arrays of equal length."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tuple(map(np.array, tensors))

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple(array[index] for array in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


def random_split(dataset: Any, lengths: Any, *, rngs: nnx.Rngs | None = None) -> Any:
    _torch.manual_seed(int(make_rngs(rngs).bits()))
    return torch_data.random_split(dataset, lengths)


def save_image(tensor: Any, *args: Any, **options: Any) -> None:
    torchvision.utils.save_image(_to_tensors(tensor), *args, **options)


def make_grid(tensor: Any, *args: Any, **options: Any) -> Any:
    return _to_arrays(torchvision.utils.make_grid(_to_tensors(tensor), *args, **options))
