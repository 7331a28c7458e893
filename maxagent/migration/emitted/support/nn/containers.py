"""Containers, whose members are attributes named as in PyTorch's checkpoints."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.module import Module


class _Sequence(Module):
    """The base of the containers whose members are in order, and are named "0", "1" and so on."""

    def __init__(self, modules: Iterable[Any] | None = None, *, rngs: nnx.Rngs | None = None) -> None:
        self.extend(() if modules is None else modules)

    def _hold(self, name: str, member: Any) -> None:
        if name not in self._members:
            self._members = (*self._members, name)  # Even a None keeps its place.
        setattr(self, name, member)

    def _refill(self, members: list[Any]) -> None:
        for name in self._members:
            delattr(self, name)
        self._members = ()
        self.extend(members)

    def append(self, member: Any) -> Self:
        self._hold(str(len(self._members)), member)
        return self

    def extend(self, members: Iterable[Any]) -> Self:
        for member in list(members):
            self._hold(str(len(self._members)), member)
        return self

    __iadd__ = extend

    def insert(self, index: int, member: Any) -> None:
        members = list(self)
        members.insert(index, member)
        self._refill(members)

    def pop(self, index: int) -> Any:
        member = self[index]
        del self[index]
        return member

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._members)

    def __getitem__(self, index: Any) -> Any:
        return self._slice(self._members[index]) if isinstance(index, slice) else getattr(self, self._members[index])

    def _slice(self, names: tuple[str, ...]) -> Any:
        return ModuleList(getattr(self, name) for name in names)

    def __setitem__(self, index: int, member: Any) -> None:
        setattr(self, self._members[index], member)

    def __delitem__(self, index: int | slice) -> None:
        members = list(self)
        del members[index]
        self._refill(members)


class ModuleList(_Sequence):
    """A list of modules."""

    def __add__(self, other: Iterable[Any]) -> "ModuleList":
        return ModuleList([*self, *other])


class ParameterList(_Sequence):
    """A list of parameters. An array that is added becomes one, and a module or a None stays as it is."""

    def _hold(self, name: str, member: Any) -> None:
        super()._hold(name, member if isinstance(member, nnx.Variable | Module | None) else nnx.Param(member))


class Sequential(_Sequence):
    """Layers that are called in turn. It takes them in order, or as one mapping from names to layers."""

    def __init__(self, *layers: Any, rngs: nnx.Rngs | None = None) -> None:
        named = layers[0].items() if len(layers) == 1 and isinstance(layers[0], Mapping) else enumerate(layers)
        for name, layer in named:
            self._hold(str(name), layer)

    def _slice(self, names: tuple[str, ...]) -> "Sequential":
        return Sequential({name: getattr(self, name) for name in names})

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())  # A subclass may also hold parameters.

    def __add__(self, other: "Sequential") -> "Sequential":
        return Sequential(*self, *other)

    def __call__(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input


class ModuleDict(Module):
    """A dictionary of modules, which are also its attributes."""

    def __init__(self, modules: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        self.update(modules or {})

    def update(self, members: Any) -> None:
        for name, member in dict(members).items():
            self[name] = member

    def __setitem__(self, name: str, member: Any) -> None:
        if name not in self._members:
            self._members = (*self._members, name)
        setattr(self, name, member)

    def __getitem__(self, name: str) -> Any:
        if name not in self._members:
            raise KeyError(name)
        return getattr(self, name)

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def keys(self) -> tuple[str, ...]:
        return self._members

    def values(self) -> list[Any]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]


class ParameterDict(ModuleDict):
    """A dictionary of parameters. An array that is added becomes one."""

    def __setitem__(self, name: str, member: Any) -> None:
        super().__setitem__(name, member if isinstance(member, nnx.Variable) else nnx.Param(member))


class DataParallel(Module):
    """A wrapper that only keeps the `module.` in checkpoints' keys. To use several devices, shard the inputs."""

    def __init__(self, module: Module, device_ids: Any = None, *, rngs: nnx.Rngs | None = None) -> None:
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class Identity(Module):
    """A layer that returns its input, and ignores its constructor's arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, input: Any) -> Any:
        return input


class DistributedDataParallel(DataParallel):
    """Data parallelism in one process: each device has the weights, and a share of the batch axis."""

    def __init__(self, module: Module, *args: Any, **options: Any) -> None:
        self.module, self.mesh = module, jax.sharding.Mesh(np.array(jax.devices()), ("data",))
        nnx.update(module, jax.device_put(nnx.state(module), jax.NamedSharding(self.mesh, jax.P())))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def spread(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array) or not leaf.ndim or len(leaf) % self.mesh.size:
                return leaf
            return jax.lax.with_sharding_constraint(leaf, jax.NamedSharding(self.mesh, jax.P("data")))

        args, kwargs = jax.tree.map(spread, (args, kwargs))
        return self.module(*args, **kwargs)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
