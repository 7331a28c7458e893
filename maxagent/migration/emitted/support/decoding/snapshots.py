"""Everything that a call can reach from its arguments, split into a structure and the arrays and integers in it.

Unlike a pytree, a snapshot follows closures, dictionary keys and shared objects. So it sees what a hook writes.
"""

import argparse
import collections
import contextvars
import enum
import functools
import sys
import types
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from flax import nnx
from flax.nnx.tracers import TraceState

_ARRAY_LIBRARIES = frozenset({"jax", "jaxlib", "flax", "numpy", "ml_dtypes", "einops", "opt_einsum"})
_MOST_ITEMS = 4096  # A larger container, such as a vocabulary, would take too long to compare at every step.
_CONTAINERS = (collections.OrderedDict, dict, list, set)
_UNCHANGING = (
    *(type, types.ModuleType, types.FunctionType, types.CodeType, types.EllipsisType, types.UnionType, enum.Enum),
    *(types.GetSetDescriptorType, property, functools.cached_property, staticmethod, classmethod, np.dtype),
)
_Form = tuple[Any, ...]  # An object's type, and whatever else it takes to make one from its children.


class _Uncompilable(Exception):
    """The call cannot be shown to give the same results when compiled. The message completes "because"."""


class _Unseen:
    """Stands in a copy for an object that cannot be copied, such as a file. The copy can hold it, but not use it."""

    def __init__(self, original: Any) -> None:
        self.reason = f"it uses a {type(original).__name__}, whose state cannot be followed"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Uncompilable(object.__getattribute__(self, "reason"))

    __getattribute__ = __call__ = __bool__ = __eq__ = __hash__ = __repr__ = _refuse
    __getitem__ = __iter__ = __next__ = __len__ = _refuse


def _package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _is_own_code(module_name: str | None) -> bool:
    """Whether this module is neither Python's nor an array library's, and so may do anything."""
    package = _package_of(module_name)
    return package not in sys.stdlib_module_names and package not in _ARRAY_LIBRARIES


def _leads_to_own_code(value: Any, seen: set[int]) -> bool:
    """Whether it is the project's code, or a library's wrapper around some, as `jax.vmap(f)` is."""
    if isinstance(value, types.MethodType | functools.partial):
        return _leads_to_own_code(value.__self__ if isinstance(value, types.MethodType) else value.func, seen)
    if not isinstance(value, types.FunctionType):
        return callable(value) and _is_own_code(type(value).__module__)
    if _is_own_code(value.__globals__.get("__name__")):
        return True
    seen.add(id(value))
    held = (cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType())
    return any(id(part) not in seen and _leads_to_own_code(part, seen) for part in held)


@functools.lru_cache(1024)
def _class_layout(cls: Any) -> tuple[Any, dict[str, Any]] | None:
    """The built-in base and the slots of a class whose instances are no more than their attributes and items."""
    if cls is types.SimpleNamespace:
        return cls, {}
    base: Any = next((container for container in _CONTAINERS if issubclass(cls, container)), object)
    is_ours = _is_own_code(cls.__module__) or _package_of(cls.__module__) == "flax" or issubclass(cls, nnx.Module)
    if not (is_ours or cls in (*_CONTAINERS, argparse.Namespace)) or hasattr(cls, "__del__"):
        return None
    try:
        base.__new__(cls)
    except TypeError:  # Part of it is written in C.
        return None
    members = (member for parent in cls.__mro__ for member in vars(parent).items())
    return base, {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def _form_and_children(value: Any) -> tuple[_Form, Sequence[Any]] | None:
    """The form and the children of an object that can be copied."""
    cls = type(value)
    if cls in (tuple, frozenset) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return ((cls,), tuple(value)) if len(value) <= _MOST_ITEMS else None
    if cls is types.FunctionType and _leads_to_own_code(value, set()):
        form = cls, value.__code__, _Identity(value.__globals__)
        return form, (value.__defaults__, value.__kwdefaults__, vars(value), *(value.__closure__ or ()))
    if cls is types.MethodType:
        return (cls,), (value.__func__, value.__self__)
    if cls is functools.partial:
        return (cls,), (value.func, value.args, value.keywords)
    if cls is contextvars.ContextVar:
        return (cls, _Identity(value)), (value.get(None),)
    if cls is slice:
        return (cls,), (value.start, value.stop, value.step)
    if cls is types.CellType:
        try:
            return (cls,), (value.cell_contents,)
        except ValueError:
            return (cls,), ()
    if cls is np.ndarray and value.size <= _MOST_ITEMS and not value.dtype.hasobject:
        return (cls, value.dtype, value.shape, value.tobytes()), ()
    return None if issubclass(cls, _UNCHANGING) else _attributes_and_items(value)


def _attributes_and_items(value: Any) -> tuple[_Form, Sequence[Any]] | None:
    cls: Any = type(value)
    layout = _class_layout(cls)
    if layout is None or (layout[0] in _CONTAINERS and layout[0].__len__(value) > _MOST_ITEMS):
        return None
    base, slots = layout
    attributes = dict(object.__getattribute__(value, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in slots.items():
        try:
            attributes[name] = slot.__get__(value)
        except AttributeError:
            continue
    children = list(attributes.values())
    if issubclass(base, dict):
        children += [part for item in base.items(value) for part in item]
    elif base in _CONTAINERS:
        children += base.__iter__(value)
    return (cls, tuple(attributes)), children


class _Identity:
    """A key that is equal only to one for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _is_constant(value: Any) -> bool:
    """Whether an object that cannot be copied needs no copy, since it does not change."""
    cls = type(value)
    if cls is object:  # A sentinel.
        return True
    if cls is types.BuiltinFunctionType:
        return isinstance(value.__self__, types.ModuleType | type | None)
    is_of_library = _package_of(cls.__module__) in _ARRAY_LIBRARIES
    is_setting = issubclass(cls, (jax.Device, jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.PartitionSpec))
    return issubclass(cls, _UNCHANGING) or is_setting or (is_of_library and callable(value))


def _blank(form: _Form) -> Any:
    """An empty object for `_refill`, or None if objects of this form cannot change."""
    cls = form[0]
    if cls is types.CellType:
        return cls()
    if cls is np.ndarray:
        return np.empty(form[2], form[1])
    layout = _class_layout(cls)
    return layout and layout[0].__new__(cls)


def _refill(target: Any, form: _Form, children: Sequence[Any]) -> None:
    """Give an object these children in place of its own. None of its methods runs."""
    if form[0] is types.CellType:
        for contents in children:
            target.cell_contents = contents
    elif form[0] is np.ndarray:
        target[...] = np.frombuffer(form[3], form[1]).reshape(form[2])
    elif layout := _class_layout(form[0]):
        (base, slots), items = layout, children[len(form[1]) :]
        attributes = object.__getattribute__(target, "__dict__") if form[0].__dictoffset__ else {}
        if tuple(attributes) != form[1][: len(attributes)]:  # Otherwise another thread may go on using the object.
            attributes.clear()
        for name, child in zip(form[1], children, strict=False):
            if name in slots:
                slots[name].__set__(target, child)
            else:
                attributes[name] = child
        if base in _CONTAINERS:
            base.clear(target)
        if issubclass(base, dict):
            for key, item in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(target, key, item)
        elif base in _CONTAINERS:
            base.__init__(target, items)


def _assembled(form: _Form, children: Sequence[Any]) -> Any:
    """An object that cannot change, from its children."""
    cls = form[0]
    if cls is types.FunctionType:
        defaults, keyword_defaults, attributes, *cells = children
        function = cls(form[1], form[2].value, None, defaults, tuple(cells))
        function.__kwdefaults__, function.__dict__ = keyword_defaults, attributes
        return function
    if cls is contextvars.ContextVar:
        return form[1].value
    if cls is functools.partial:
        return cls(children[0], *children[1], **children[2])
    return cls(children) if cls in (tuple, frozenset) else cls(*children)


class _Structure:
    """A snapshot without its leaves. It refers to no array and to none of the objects that it describes."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []  # The form of each object, and a reference to each child.

    def build(self, leaves: Sequence[Any]) -> Any:
        """A new object graph around `leaves`."""
        built: dict[int, Any] = {}
        cells: list[int] = []  # They are filled last, since one may lead back to its own function.

        def child(reference: Any) -> Any:
            match reference:
                case ("object", index):
                    return built[index] if index in built else node(index)
                case ("leaf", index, *_):
                    return leaves[index]
                case ("constant", key):
                    return key.value
                case ("number", _, _, value):
                    return value
                case ("trace",):
                    return TraceState()  # NNX lets an object change only in the trace that made it.
            return reference

        def node(index: int) -> Any:
            form, references = self.nodes[index]
            if (blank := _blank(form)) is None:
                built[index] = _assembled(form, [child(reference) for reference in references])
            else:
                built[index] = blank
                cells.append(index) if form[0] is types.CellType else fill(index)
            return built[index]

        def fill(index: int) -> None:
            form, references = self.nodes[index]
            _refill(built[index], form, [child(reference) for reference in references])

        roots = node(0)
        while cells:
            fill(cells.pop())
        return roots


class _Snapshot:
    """The present state of the tuple `roots`. Leaves are arrays, integers, and the objects that cannot be copied.

    An object whose `id` is in `known` is a leaf too.
    """

    def __init__(self, roots: tuple[Any, ...], known: Collection[int] = ()) -> None:
        self.structure = _Structure()
        self.objects: list[Any] = []
        self.leaves: list[Any] = []
        self.unseen: list[Any] = []
        self.constants: list[Any] = []
        self._parts: list[tuple[_Form, Sequence[Any]]] = []
        self._known = known
        self._references: dict[int, Hashable] = {}
        self._reference(roots)

    def _reference(self, value: Any) -> Hashable:
        cls = type(value)
        if value is None or cls is str or cls is bool:
            return value
        if cls is int:
            return self._leaf(value, "size")
        if id(value) in self._references:
            return self._references[id(value)]
        if id(value) in self._known or cls is _Unseen:
            return self._leaf(value, "unseen")
        if cls is TraceState:
            return ("trace",)
        if (parts := _form_and_children(value)) is None:
            return self._terminal(value)
        index = len(self.objects)
        self.objects.append(value)
        self._parts.append(parts)
        self.structure.nodes.append(None)
        if cls not in (tuple, types.MethodType):  # Whether two of these are one object is chance.
            self._references[id(value)] = ("object", index)
        self.structure.nodes[index] = parts[0], tuple(map(self._reference, parts[1]))
        return "object", index

    def _terminal(self, value: Any) -> Any:
        if isinstance(value, jax.Array):
            return self._leaf(value, value.dtype, value.ndim, jax.typeof(value).weak_type)
        if jax.export.is_symbolic_dim(value):
            return self._leaf(value, "size")
        if isinstance(value, float | complex | bytes | range | np.generic):
            return "number", type(value), repr(value), value  # Its text tells 0.0 from -0.0.
        if _is_constant(value):
            self.constants.append(value)
            return "constant", _Identity(value)
        self.unseen.append(value)
        return self._leaf(value, "unseen")

    def _leaf(self, value: Any, *kind: Hashable) -> Hashable:
        self.leaves.append(value)
        return "leaf", len(self.leaves) - 1, *kind

    def changed(self) -> dict[int, tuple[_Form, Sequence[Any]]]:
        """The present form and children of each object that has changed since, by its index."""
        changes = {}
        for index, (form, children) in enumerate(self._parts):
            now = _form_and_children(self.objects[index])
            if now is None:
                raise _Uncompilable(f"it fills a container with more than {_MOST_ITEMS} items")
            if now[0] != form or list(map(id, now[1])) != list(map(id, children)):
                changes[index] = now
        return changes

    def restore(self) -> None:
        """Undo every change since."""
        for index in self.changed():
            _refill(self.objects[index], *self._parts[index])

    def arrays(self) -> list[jax.Array]:
        return [leaf for leaf in self.leaves if _is_array_leaf(leaf)]

    def sizes(self) -> list[int]:
        """Each integer, and the size of each axis of each array."""
        shapes = (leaf.shape if _is_array_leaf(leaf) else (leaf,) if type(leaf) is int else () for leaf in self.leaves)
        return [size for shape in shapes for size in shape]


def _is_array_leaf(leaf: Any) -> bool:
    return type(leaf) not in (int, _Unseen) and isinstance(leaf, jax.Array)
