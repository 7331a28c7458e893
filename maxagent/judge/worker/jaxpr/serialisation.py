"""A jaxpr as plain data, so that a process in which no candidate ran can compile, check and score it.

`jax.export` would fix the platform, and the judge needs one trace to serve the compiler and the interpreter alike.
A pickle would run the writer's code in the reader. This format can name only JAX's own data classes and constants,
and no function.

A program is a table of nodes. Each node is `[kind, *parts]`, and stands under a digest of its contents, so equal
programs give equal bytes. A part is a JSON scalar, or `[digest]` for another node. Line numbers go into a second file,
so that a new comment does not make a new program.

`_Writer` takes a value apart into a kind and parts, and `_BUILDERS` has the function that rebuilds each kind.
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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from maxagent.judge.worker.jaxpr import jax_internals, rewrites

KERNEL_FILE = "kernel.py"  # The name under which a candidate is imported, and so the one in its tracebacks.

# The only classes from outside JAX that a program may name. A container's kind is the name of its class.
_BUILTINS: dict[str, type] = {
    cls.__name__: cls for cls in (tuple, list, set, frozenset, dict, collections.OrderedDict, type(None))
}

# JAX interns these classes or writes them in C++, so they are rebuilt through their constructors.
_BUILT_BY_KEYWORD = ("ShapedArray", "ManualAxisType", "AbstractMesh")
_BUILT_BY_POSITION: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "TypedInt": lambda number: (int(number), number.dtype),
    "TypedFloat": lambda number: (float(number), number.dtype),
    "TypedComplex": lambda number: (complex(number), number.dtype),
    "TypedNdArray": lambda array: (np.array(array), array.aval),
    "NamedSharding": lambda sharding: (sharding.mesh, sharding.spec),
    "PartitionSpec": tuple,
    "P": tuple,
}


def write_program(traced: ClosedJaxpr, path: Path, *, keeps_scopes: bool = False) -> None:
    """Write a program to `path`, and its line numbers beside it.

    With `keeps_scopes`, each operation keeps its `jax.named_scope`, by which a profile knows it.
    """
    writer = _Writer(keeps_scopes)
    root = writer.part(traced)
    path.write_text(json.dumps([root, writer.nodes], sort_keys=True))
    path.with_suffix(".lines").write_text(json.dumps(writer.lines))


def read_program(path: Path, platform: str) -> ClosedJaxpr:
    """Read what `write_program` wrote.

    Wherever the program asks which platform it runs on, the answer is `platform`, even in the interpreter.
    """
    root, nodes = json.loads(path.read_text())
    lines = json.loads(path.with_suffix(".lines").read_text())
    traced = _Reader(nodes, lines, platform).value(root)
    if not isinstance(traced, ClosedJaxpr):
        raise ValueError("it holds no program")
    return traced


def _is_jax(module: str) -> bool:
    return module.split(".")[0] in ("jax", "jaxlib")


def _is_constant(value: Any) -> bool:
    return _is_jax(type(value).__module__) and not callable(value)


# Writing


class _Pieces(NamedTuple):
    """A value, taken apart. `builder` is a key of `_BUILDERS` or `_BUILTINS`, or is `equation`."""

    builder: str
    values: Sequence[Any] = ()


# It stands for a function, a spent tracer or a class of the candidate's. Compiling a finished trace uses none.
_LEFT_OUT = _Pieces("left out")


class _Writer:
    """Collects the nodes of one program, and the source line of each of its equations."""

    def __init__(self, keeps_scopes: bool) -> None:
        self.nodes: dict[str, list[Any]] = {}
        self.lines: list[int] = []
        self._keeps_scopes = keeps_scopes
        self._digests: dict[int, str] = {}  # By the id of the value.
        self._kept_alive: list[Any] = []  # Python reuses the id of a value that it has freed.
        self._serial = 0

    def part(self, value: Any) -> Any:
        """Return a JSON scalar as it is. For anything else, add its node to the table and return a link to that."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._digests:
            self._digests[id(value)] = self._add_node(self._take_apart(value))
            self._kept_alive.append(value)
        return [self._digests[id(value)]]

    def _add_node(self, pieces: _Pieces) -> str:
        parts = [self.part(value) for value in pieces.values]
        if pieces.builder in ("set", "frozenset"):
            parts.sort(key=str)
        node = [pieces.builder, *parts]
        digest = hashlib.blake2b(repr(node).encode(), digest_size=10).hexdigest()
        self.nodes[digest] = node
        return digest

    def _take_apart(self, value: Any) -> _Pieces:
        cls = type(value)
        if cls in _BUILTINS.values():
            return _Pieces(cls.__name__, list(value.items() if isinstance(value, dict) else value))
        if isinstance(value, JaxprEqn):
            return self._equation_pieces(value)
        if isinstance(value, Var):
            return _Pieces("variable", [self._next_serial(), cls, _fields(value)])
        if isinstance(value, jax.core.Tracer):
            return _LEFT_OUT
        if cls is object:
            return _Pieces("token", [self._next_serial()])
        if isinstance(value, type):
            return _Pieces("class", [value.__module__, value.__qualname__]) if _can_be_named(value) else _LEFT_OUT
        if isinstance(value, jax.tree_util.PyTreeDef):
            return _tree_pieces(value)
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return _Pieces("key", [jax.random.key_data(value), str(jax.random.key_impl(value))])
        if not _is_jax(cls.__module__) or isinstance(value, jax.Array | enum.Enum):
            return _plain_data_pieces(value)
        if cls.__name__ in _BUILT_BY_POSITION:
            return _Pieces("built", [cls, _BUILT_BY_POSITION[cls.__name__](value), {}])
        return _plain_data_pieces(value) if isinstance(value, np.ndarray) else _jax_object_pieces(value)

    def _next_serial(self) -> int:
        """Return a new number, which keeps apart values that are equal in all but their identity."""
        self._serial += 1
        return self._serial

    def _equation_pieces(self, equation: JaxprEqn) -> _Pieces:
        line_index = len(self.lines)
        self.lines.append(jax_internals.kernel_line(equation.source_info))
        scope = str(equation.source_info.name_stack) if self._keeps_scopes else ""
        with equation.ctx.manager:
            mesh = jax.sharding.get_abstract_mesh()
        plain = rewrites.without_derivative_rules(equation)
        fields = [plain.invars, plain.outvars, plain.primitive, plain.params, plain.effects]
        return _Pieces("equation", [line_index, scope, mesh if mesh.axis_names else None, *fields])


def _can_be_named(cls: type) -> bool:
    return _is_jax(cls.__module__) or cls in _BUILTINS.values()


def _tree_pieces(tree: Any) -> _Pieces:
    node_data = tree.node_data()
    if node_data and not _can_be_named(node_data[0]):  # A container of the candidate's own becomes a tuple.
        node_data = (tuple, None)
    return _Pieces("tree", [node_data, tree.children(), jax_internals.is_for_tracing(tree)])


def _jax_object_pieces(value: Any) -> _Pieces:
    cls = type(value)
    if cls.__name__ in _BUILT_BY_KEYWORD:
        keywords = list(inspect.signature(cls.__new__).parameters)[1:]
        return _Pieces("built", [cls, (), {keyword: getattr(value, keyword) for keyword in keywords}])
    if isinstance(value, jax.sharding.Mesh):
        return _Pieces("no mesh") if value.empty else _jax_object_pieces(value.abstract_mesh)
    if id(value) in _constant_addresses():
        return _Pieces("constant", _constant_addresses()[id(value)])
    if isinstance(value, jax_internals.DebugInfo):
        value = value._replace(func_src_info="kernel")  # It holds a path and a line, which are not the program.
    if isinstance(value, tuple):
        return _Pieces("record", [cls, tuple(value)])
    return _LEFT_OUT if callable(value) else _Pieces("object", [cls, _fields(value)])


def _plain_data_pieces(value: Any) -> _Pieces:
    if isinstance(value, enum.Enum) and _is_jax(type(value).__module__):
        return _Pieces("member", [type(value), value.name])
    if isinstance(value, np.dtype):
        return _Pieces("dtype", [value.name])
    if isinstance(value, np.ndarray) and value.dtype == object:
        return _Pieces("objects", [value.shape, list(value.flat)])
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        data = base64.b64encode(np.asarray(value).tobytes()).decode()
        return _Pieces("number" if isinstance(value, np.generic) else "array", [value.dtype, value.shape, data])
    if isinstance(value, complex):
        return _Pieces("complex", [value.real, value.imag])
    if isinstance(value, slice):
        return _Pieces("slice", [value.start, value.stop, value.step])
    if isinstance(value, tuple):
        return _Pieces("tuple", value)
    return _LEFT_OUT


def index_constants() -> None:
    """Search the modules that are now loaded, so that a forked child has only those to search that it adds."""
    for module in filter(_is_jax, list(sys.modules)):
        _constants_in(module)


@functools.cache
def _constant_addresses() -> dict[int, tuple[str, str]]:
    """Return, by id, the module and name of each of JAX's primitives and sentinels. JAX compares those by identity."""
    addresses: dict[int, tuple[str, str]] = {}
    private_first = sorted(filter(_is_jax, sys.modules), key=lambda module: ("._src." not in module, module))
    for module in private_first:
        for name, value in _constants_in(module):
            addresses.setdefault(id(value), (module, name))
    return addresses


@functools.cache
def _constants_in(module: str) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in list(vars(sys.modules[module]).items()) if _is_constant(value)]


def _fields(value: Any) -> dict[str, Any]:
    """Return an object's attributes, whether they are in its `__dict__` or in slots, but for its cached hash."""
    names = list(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        names += [slot for slot in vars(cls).get("__slots__", ()) if not slot.startswith("__")]
    return {name: getattr(value, name) for name in names if name != "_hash" and hasattr(value, name)}


# Reading. The file may come from a hostile candidate, so each builder checks what it is asked to make.


class _Reader:
    """Rebuilds the values of one program, each of them once."""

    def __init__(self, nodes: dict[str, list[Any]], lines: list[int], platform: str) -> None:
        self._nodes = nodes
        self._lines = lines
        self._platform = platform
        self._values: dict[str, Any] = {}

    def value(self, part: Any) -> Any:
        """Return the value for which `_Writer.part` gave `part`."""
        if not isinstance(part, list):
            return part
        digest = part[0]
        if digest not in self._values:
            kind, *parts = self._nodes[digest]
            self._values[digest] = self._build(kind, [self.value(inner) for inner in parts])
        return self._values[digest]

    def _build(self, builder: str, values: list[Any]) -> Any:
        if builder == "equation":
            return self._build_equation(*values)
        if builder in _BUILTINS:
            return _BUILTINS[builder](values)
        return _BUILDERS[builder](*values)

    def _build_equation(self, line_index: int, scope: str, mesh: Any, *fields: Any) -> JaxprEqn:
        source_info = jax_internals.origin(KERNEL_FILE, max(0, int(self._lines[line_index])))
        if scope:
            source_info = source_info.replace(name_stack=source_info.name_stack.extend(str(scope)))
        invars, outvars, primitive, params, effects = fields
        with jax.sharding.use_abstract_mesh(mesh or jax.sharding.get_abstract_mesh()):
            equation = jax_internals.new_jaxpr_eqn(invars, outvars, primitive, params, effects, source_info)
        return rewrites.on_platform(equation, self._platform)


def _find_in_jax(module: str, name: str) -> Any:
    if not _is_jax(module):
        raise ValueError(f"{module} is not part of JAX")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _find_class(module: str, name: str) -> type:
    if module in ("builtins", "collections"):
        return _BUILTINS[name]
    found = _find_in_jax(module, name)
    if not isinstance(found, type) or not _is_jax(found.__module__):
        raise ValueError(f"{name} is not one of JAX's classes")
    return found


def _find_constant(module: str, name: str) -> Any:
    found = _find_in_jax(module, name)
    if not _is_constant(found):
        raise ValueError(f"{name} is not one of JAX's constants")
    return found


def _build_from_fields(cls: type, fields: dict[str, Any]) -> Any:
    """Make an object without running its constructor."""
    made: Any = object.__new__(cls)
    if callable(made) or hasattr(made, "__del__"):
        raise ValueError(f"{cls.__name__} is not plain data")
    for name, field in fields.items():
        object.__setattr__(made, name, field)
    return made


def _build_by_constructor(cls: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if cls.__name__ not in (*_BUILT_BY_KEYWORD, *_BUILT_BY_POSITION):
        raise ValueError(f"{cls.__name__} is not plain data")
    return cls(*arguments, **keywords)


def _build_array(dtype: np.dtype, shape: tuple[int, ...], data: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "left out": lambda: None,
    "token": lambda serial: object(),
    "class": _find_class,
    "constant": _find_constant,
    "object": _build_from_fields,
    "variable": lambda serial, cls, fields: _build_from_fields(cls, fields),
    "built": _build_by_constructor,
    "record": lambda cls, fields: tuple.__new__(cls, fields),
    "member": lambda cls, name: cls.__members__[name],
    "tree": jax_internals.tree_node,
    "no mesh": lambda: jax.sharding.Mesh(np.empty((), object), ()),
    "dtype": lambda name: np.dtype(getattr(ml_dtypes, name, name)),
    "array": _build_array,
    "number": lambda dtype, shape, data: _build_array(dtype, shape, data)[()],
    "objects": lambda shape, items: np.fromiter(items, object).reshape(shape),
    "key": lambda data, impl: jax.random.wrap_key_data(data, impl=impl),
    "complex": complex,
    "slice": slice,
}
