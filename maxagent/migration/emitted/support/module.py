"""`Module`, the base of every layer and model, and the kinds of state that it holds."""

import functools
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.weights.abstract import _ModuleType
from maxagent.migration.emitted.support.weights.loading import UnmatchedKeys, load_state_dict


class Buffer(nnx.Variable):
    """State that is saved with the weights but not trained."""


class TransientBuffer(Buffer):
    """A buffer that checkpoints leave out."""


class FrozenParam(nnx.Variable):
    """A parameter that `nnx.grad` and optimisers pass over."""


def new_buffer(data: Any, persistent: bool = True) -> Buffer:
    """A buffer that holds `data`. Assigning it to an attribute of a module registers it."""
    return (Buffer if persistent else TransientBuffer)(data, is_new=True)


def make_rngs(rngs: nnx.Rngs | None = None) -> nnx.Rngs:
    """The caller's stream, or a freshly seeded one."""
    if rngs is not None:
        return rngs
    key = jax.random.key(secrets.randbits(31))
    if isinstance(key, jax.core.Tracer):
        warnings.warn("Under jit, a fresh seed is frozen and every call draws the same. Pass rngs=.", stacklevel=2)
    return nnx.Rngs(key)


def set_trainable(target: Any, trainable: bool = True) -> Any:
    """Freeze or thaw a parameter, or all those of a module. Plain arrays need no marking."""
    for parameter in target.parameters() if isinstance(target, Module) else [target]:
        if isinstance(parameter, nnx.Param | FrozenParam):
            parameter.__class__ = nnx.Param if trainable else FrozenParam
    return target


def _is_parameter(value: Any) -> bool:
    return isinstance(value, nnx.Param | FrozenParam)


def _is_buffer(value: Any) -> bool:
    return isinstance(value, nnx.Variable) and not _is_parameter(value)


def _holds_data(value: Any) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=nnx.is_data)
    return any(nnx.is_data(leaf) or isinstance(leaf, jax.Array) for leaf in leaves)  # NNX overlooks tracers.


def _is_empty_tree(container: Any) -> bool:
    return not jax.tree.leaves(container)  # To JAX, None is no leaf, and most subclasses of dict are one.


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _remember_first_call(adapted_type: Any) -> None:
    """Keep the shapes of the inputs that qwix adapts a model with. An export traces that call to merge the adapters."""
    method = getattr(adapted_type, adapted_type._qwix_call_method)

    def shape_of(leaf: Any) -> Any:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.Array) else leaf

    @functools.wraps(method)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if "_first_call" not in vars(adapted_type):
            adapted_type._first_call = jax.tree.map(shape_of, (args, kwargs))
        return method(model, *args, **kwargs)

    setattr(adapted_type, adapted_type._qwix_call_method, call)


class Module(nnx.Module, metaclass=_ModuleType):
    """An NNX module with a `training` flag, whose members have the names that PyTorch's checkpoints use."""

    training = True
    _members: tuple[str, ...] = ()  # In order of assignment, which NNX's transforms do not keep.
    _buffer_types: tuple[tuple[str, type[Buffer]], ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_qwix_call_method" in vars(cls):  # qwix gives each model that it adapts a class of its own.
            _remember_first_call(cls)

    def __init__(self, *, rngs: nnx.Rngs | None = None) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if closure := vars(self).get(f"_closure_{name}"):
            return closure.bound_to(self)
        if name == "forward" and callable(self):  # For code that finds the method by a name in a variable.
            return self.__call__
        return object.__getattribute__(self, name)  # Raises, with a failing property's own message if that was why.

    def __setattr__(self, name: str, value: Any) -> None:
        """Register modules and variables as members, and keep a buffer a buffer when it gets a new array."""
        if isinstance(value, FunctionType | MethodType) and (closure := _Closure(value, self)).paths:
            vars(self).pop(name, None)
            name, value = f"_closure_{name}", closure
        if isinstance(value, Buffer) and getattr(value, "is_new", False):
            super().__setattr__("_buffer_types", (*self._buffer_types, (name, type(value))))
        if _is_buffer(value) and type(value) is not nnx.BatchStat:
            value = value[...]  # A second name for a buffer is not a second buffer.
        if isinstance(value, jax.Array):
            held = vars(self).get(name)
            buffer_type: Any = type(held) if _is_buffer(held) else dict(self._buffer_types).get(name)
            value = buffer_type(value) if buffer_type else value
        if isinstance(value, Module | nnx.Variable) and name not in self._members:
            super().__setattr__("_members", (*self._members, name))
        if isinstance(getattr(type(self), name, None), property):  # Its setter must get the value without NNX's mark.
            return object.__setattr__(self, name, value)
        # NNX must be told which attributes hold arrays. A container of nothing, or of Nones, may be about to.
        holds_data = _holds_data(value) or (isinstance(value, list | dict) and _is_empty_tree(value))
        super().__setattr__(name, nnx.data(value) if holds_data else value)

    def __deepcopy__(self, memo: Any = None) -> Self:
        """A copy with the same weights, whose random streams are forked so that it draws its own numbers."""
        duplicate = nnx.clone(self)
        for (_, original), (_, copied) in zip(nnx.iter_graph(self), nnx.iter_graph(duplicate), strict=True):
            if isinstance(original, nnx.RngStream):
                copied.key[...] = original()
        return duplicate

    def train(self, mode: bool = True) -> Self:  # type: ignore[override]
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:  # type: ignore[override]
        self.train(False)  # An override may return nothing.
        return self

    def apply(self, function: Callable[..., Any], **options: Any) -> Self:
        """Call `function` on every module, children first."""
        for child in self.children():
            child.apply(function, **options)
        function(self, **options)
        return self

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        self._buffer_types = (*self._buffer_types, (name, Buffer if persistent else TransientBuffer))
        setattr(self, name, None if tensor is None else jnp.asarray(tensor))

    def _members_where(self, wanted: Callable[[Any], bool]) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._members if wanted(vars(self).get(name))}

    def _own_parameters(self) -> dict[str, Any]:
        return self._members_where(_is_parameter)

    @property
    def _modules(self) -> dict[str, Any]:
        return self._members_where(lambda member: isinstance(member, Module))

    def named_children(self) -> Iterator[tuple[str, Any]]:
        return _distinct(iter(self._modules.items()))

    def children(self) -> Iterator[Any]:
        return (child for _, child in self.named_children())

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, "Module"]]:
        """Every module with its dotted path, this one first. A shared module appears under each path."""
        yield prefix, self
        for name, child in self._modules.items():
            yield from child._walk(_joined(prefix, name))

    def named_modules(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        return _distinct(self._walk(prefix))

    def modules(self) -> Iterator[Any]:
        return (module for _, module in self.named_modules())

    def _variables(self, wanted: Callable[[Any], bool], prefix: str, recurse: bool) -> Iterator[tuple[str, Any]]:
        for path, module in self._walk(prefix) if recurse else [(prefix, self)]:
            yield from ((_joined(path, name), variable) for name, variable in module._members_where(wanted).items())

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Any]]:
        return _distinct(self._variables(_is_parameter, prefix, recurse))

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Any]]:
        return _distinct(self._variables(_is_buffer, prefix, recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Any]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def state_dict(self) -> dict[str, Any]:
        """The live variables under their checkpoint keys. A tied weight appears under each of its names."""
        variables = self._variables(lambda member: isinstance(member, nnx.Variable), "", True)
        return {key: variable for key, variable in variables if not isinstance(variable, TransientBuffer)}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> UnmatchedKeys:
        if assign:  # The variables take the dtypes of the checkpoint.
            for key, variable in self.state_dict().items():
                if key in state_dict and variable.shape == state_dict[key].shape:
                    variable.set_value(variable[...].astype(state_dict[key].dtype))
        return load_state_dict(self, state_dict, strict)


def _captured_by(function: Any) -> dict[int | None, Any]:
    """A bound method's object, under None, or else what a closure's cells hold, by their indices."""
    if isinstance(function, MethodType):
        return {None: function.__self__}
    cells = getattr(function, "__closure__", None) or ()
    return {index: cell.cell_contents for index, cell in enumerate(cells) if cell != CellType()}


class _Closure:
    """A lambda or bound method that refers to its own module, or to parts of it.

    NNX's transforms work on copies of a module, and a stored reference would go on pointing at the original.
    """

    def __init__(self, function: Any, owner: Module) -> None:
        self.function = getattr(function, "__func__", function)
        places = {id(module): path for path, module in owner.named_modules()}
        self.paths = {slot: places[id(value)] for slot, value in _captured_by(function).items() if id(value) in places}

    def bound_to(self, owner: Module) -> Callable[..., Any]:
        modules, function = dict(owner._walk()), self.function
        if None in self.paths:
            return MethodType(function, modules[self.paths[None]])
        cells = [
            CellType(modules[self.paths[slot]]) if slot in self.paths else cell
            for slot, cell in enumerate(function.__closure__)
        ]
        rebuilt = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))
        rebuilt.__kwdefaults__ = function.__kwdefaults__
        return rebuilt


def _distinct(pairs: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The pairs without those whose member has already appeared."""
    seen = set()
    for name, member in pairs:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


def cast_module(model: Module, dtype: Any) -> Module:
    """Cast the floating-point parameters and buffers of `model` in place, and return it."""
    for variable in (*model.parameters(), *model.buffers()):
        if jnp.issubdtype(variable.dtype, jnp.floating):
            variable.set_value(variable[...].astype(dtype))
    return model
