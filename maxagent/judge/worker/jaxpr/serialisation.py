"""A jaxpr as plain data, so that a process in which no candidate ran can compile, check and score it.

`jax.export` would fix the platform, and the judge needs one trace to serve the compiler and the interpreter alike.
A pickle would run the writer's code in the reader. This format can name only JAX's own data classes and constants,
and no function.

A program is a table of nodes, each `[kind, *parts]` under a digest of its contents, so equal programs give equal
bytes. A part is a JSON scalar, or `[digest]`. Line numbers go into a second file.
"""

import base64
import collections
import enum
import functools
import hashlib
import importlib
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from maxagent.judge.worker.jaxpr import jax_internals, rewrites

KERNEL_FILE = "kernel.py"

_BUILTINS: dict[str, type] = {
    cls.__name__: cls for cls in (tuple, list, set, frozenset, dict, collections.OrderedDict, type(None))
}
# JAX interns these or writes them in C++, so they are rebuilt through their constructors.
_BY_KEYWORD = ("ShapedArray", "ManualAxisType", "AbstractMesh")
_BY_POSITION: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "TypedInt": lambda number: (int(number), number.dtype),
    "TypedFloat": lambda number: (float(number), number.dtype),
    "TypedComplex": lambda number: (complex(number), number.dtype),
    "TypedNdArray": lambda array: (np.array(array), array.aval),
    "NamedSharding": lambda sharding: (sharding.mesh, sharding.spec),
    "PartitionSpec": tuple,
    "P": tuple,
}


def write_program(traced: ClosedJaxpr, path: Path, *, keeps_scopes: bool = False) -> None:
    """With `keeps_scopes`, each operation keeps its `jax.named_scope`, by which a profile knows it."""
    writer = _Writer(keeps_scopes)
    root = writer.part(traced)
    path.write_text(json.dumps([root, writer.nodes], sort_keys=True))
    path.with_suffix(".lines").write_text(json.dumps(writer.lines))


def read_program(path: Path, platform: str) -> ClosedJaxpr:
    """Wherever the program asks which platform it runs on, the answer is `platform`, in the interpreter too."""
    root, nodes = json.loads(path.read_text())
    traced = _Reader(nodes, json.loads(path.with_suffix(".lines").read_text()), platform).value(root)
    if not isinstance(traced, ClosedJaxpr):
        raise ValueError("it holds no program")
    return traced


def _is_jax(module: str) -> bool:
    return module.split(".")[0] in ("jax", "jaxlib")


@functools.cache
def _constants() -> dict[int, tuple[str, str]]:
    """Where JAX keeps each primitive and sentinel. Those are compared by identity."""
    found: dict[int, tuple[str, str]] = {}
    for module in sorted(filter(_is_jax, sys.modules), key=lambda name: ("._src." not in name, name)):
        for name, value in list(vars(sys.modules[module]).items()):
            if _is_constant(value):
                found.setdefault(id(value), (module, name))
    return found


def _is_constant(value: Any) -> bool:
    return _is_jax(type(value).__module__) and not callable(value)


def _fields(value: Any) -> dict[str, Any]:
    slots = [slot for cls in type(value).__mro__ for slot in vars(cls).get("__slots__", ()) if slot[:2] != "__"]
    fields = {name: getattr(value, name) for name in (*getattr(value, "__dict__", ()), *slots) if hasattr(value, name)}
    return {name: field for name, field in fields.items() if name != "_hash"}


class _Writer:
    def __init__(self, keeps_scopes: bool) -> None:
        self._keeps_scopes = keeps_scopes
        self.nodes: dict[str, list[Any]] = {}
        self.lines: list[int] = []
        self._written: dict[int, tuple[Any, list[str]]] = {}  # Holding each value keeps its id from being reused.
        self._serial = 0

    def part(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._written:
            kind, *values = self._taken_apart(value)
            parts = [self.part(one) for one in values]
            node = [kind, *(sorted(parts, key=str) if kind in ("set", "frozenset") else parts)]
            digest = hashlib.blake2b(repr(node).encode(), digest_size=10).hexdigest()
            self.nodes[digest] = node
            self._written[id(value)] = value, [digest]
        return self._written[id(value)][1]

    def _taken_apart(self, value: Any) -> tuple[Any, ...]:
        cls = type(value)
        if cls in _BUILTINS.values():
            return cls.__name__, *(value.items() if isinstance(value, dict) else value)
        if isinstance(value, JaxprEqn):
            self.lines.append(jax_internals.line_in(KERNEL_FILE, value.source_info))
            plain = rewrites.without_derivative_rules(value)
            mesh = value.ctx.cur_abstract_mesh
            fields = plain.invars, plain.outvars, plain.primitive, plain.params, plain.effects
            scope = str(value.source_info.name_stack) if self._keeps_scopes else ""
            return "equation", len(self.lines) - 1, scope, mesh if mesh.axis_names else None, *fields
        if isinstance(value, Var) or cls is object:
            self._serial += 1
            return ("variable", self._serial, cls, _fields(value)) if cls is not object else ("token", self._serial)
        if isinstance(value, type):
            is_known = _is_jax(value.__module__) or value in _BUILTINS.values()
            return ("class", value.__module__, value.__qualname__) if is_known else ("left out",)
        if isinstance(value, jax.tree_util.PyTreeDef):
            node = value.node_data()
            is_foreign = node and not _is_jax(node[0].__module__) and node[0] not in _BUILTINS.values()
            return "tree", (tuple, None) if is_foreign else node, value.children(), jax_internals.is_for_tracing(value)
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "key", jax.random.key_data(value), str(jax.random.key_impl(value))
        if _is_jax(cls.__module__) and not isinstance(value, jax.Array | enum.Enum):
            if cls.__name__ in _BY_POSITION:
                return "built", cls, _BY_POSITION[cls.__name__](value), {}
            if not isinstance(value, np.ndarray):
                return self._jax_object(value)
        return _plain_data(value)

    def _jax_object(self, value: Any) -> tuple[Any, ...]:
        cls = type(value)
        if cls.__name__ in _BY_KEYWORD:
            names = list(inspect.signature(cls.__new__).parameters)[1:]
            return "built", cls, (), {name: getattr(value, name) for name in names}
        if isinstance(value, jax.sharding.Mesh) and not value.empty:
            return self._jax_object(value.abstract_mesh)
        if isinstance(value, jax.sharding.Mesh):
            return ("no mesh",)
        if id(value) in _constants():
            return "constant", *_constants()[id(value)]
        if isinstance(value, jax_internals.DebugInfo):
            value = value._replace(func_src_info="kernel")  # It holds a path and a line, which are not the program.
        if isinstance(value, tuple):
            return "record", cls, tuple(value)
        return ("left out",) if callable(value) else ("object", cls, _fields(value))


def _plain_data(value: Any) -> tuple[Any, ...]:
    if isinstance(value, enum.Enum) and _is_jax(type(value).__module__):
        return "member", type(value), value.name
    if isinstance(value, np.dtype):
        return "dtype", value.name
    if isinstance(value, np.ndarray) and value.dtype == object:
        return "objects", value.shape, list(value.flat)
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        data = base64.b64encode(np.asarray(value).tobytes()).decode()
        return "number" if isinstance(value, np.generic) else "array", value.dtype, value.shape, data
    if isinstance(value, complex):
        return "complex", value.real, value.imag
    if isinstance(value, slice):
        return "slice", value.start, value.stop, value.step
    if isinstance(value, tuple):
        return "tuple", *value
    return ("left out",)  # A function, or a class of the candidate's. Compiling a finished trace calls neither.


class _Reader:
    def __init__(self, nodes: dict[str, list[Any]], lines: list[int], platform: str) -> None:
        self._nodes, self._lines, self._platform = nodes, lines, platform
        self._values: dict[str, Any] = {}

    def value(self, part: Any) -> Any:
        if not isinstance(part, list):
            return part
        if part[0] not in self._values:
            kind, *parts = self._nodes[part[0]]
            values = [self.value(one) for one in parts]
            if kind == "equation":
                self._values[part[0]] = self._equation(*values)
            else:
                self._values[part[0]] = _BUILTINS[kind](values) if kind in _BUILTINS else _BUILDERS[kind](*values)
        return self._values[part[0]]

    def _equation(self, number: int, scope: str, mesh: Any, *fields: Any) -> JaxprEqn:
        origin = jax_internals.origin(KERNEL_FILE, max(0, int(self._lines[number])))
        if scope:
            origin = origin.replace(name_stack=origin.name_stack.extend(str(scope)))
        with jax.sharding.use_abstract_mesh(mesh or jax.sharding.get_abstract_mesh()):
            invars, outvars, primitive, params, effects = fields
            equation = jax_internals.new_jaxpr_eqn(invars, outvars, primitive, params, effects, origin)
        return rewrites.on_platform(equation, self._platform)


def _member_of_jax(module: str, name: str) -> Any:
    if not _is_jax(module):
        raise ValueError(f"{module} is not part of JAX")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _class(module: str, name: str) -> type:
    if module in ("builtins", "collections"):
        return _BUILTINS[name]
    found = _member_of_jax(module, name)
    if not isinstance(found, type) or not _is_jax(found.__module__):
        raise ValueError(f"{name} is not one of JAX's classes")
    return found


def _constant(module: str, name: str) -> Any:
    if not _is_constant(found := _member_of_jax(module, name)):
        raise ValueError(f"{name} is not one of JAX's constants")
    return found


def _object(cls: type, fields: dict[str, Any]) -> Any:
    """No constructor runs."""
    made: Any = object.__new__(cls)
    if callable(made) or hasattr(made, "__del__"):
        raise ValueError(f"{cls.__name__} is not plain data")
    for name, field in fields.items():
        object.__setattr__(made, name, field)
    return made


def _built(cls: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if cls.__name__ not in (*_BY_KEYWORD, *_BY_POSITION):
        raise ValueError(f"{cls.__name__} is not plain data")
    return cls(*arguments, **keywords)


def _array(dtype: np.dtype, shape: tuple[int, ...], data: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "left out": lambda: None,
    "token": lambda _: object(),
    "class": _class,
    "constant": _constant,
    "object": _object,
    "variable": lambda _, cls, fields: _object(cls, fields),
    "built": _built,
    "record": lambda cls, fields: tuple.__new__(cls, fields),
    "member": lambda cls, name: cls.__members__[name],
    "tree": jax_internals.tree_node,
    "no mesh": lambda: jax.sharding.Mesh(np.empty((), object), ()),
    "dtype": lambda name: np.dtype(getattr(ml_dtypes, name, name)),
    "array": _array,
    "number": lambda *parts: _array(*parts)[()],
    "objects": lambda shape, items: np.fromiter(items, object).reshape(shape),
    "key": lambda data, impl: jax.random.wrap_key_data(data, impl=impl),
    "complex": complex,
    "slice": slice,
}
