"""Instrumenting PyTorch source, so that running it records what each expression was."""

import ast
import builtins
import contextlib
import copy
import functools
import itertools
import numbers
import types
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.torch_names import short_torch_name

_HANDLE = "_maxagent_observer"
_STANDS_FOR_VARIABLE = "_maxagent_stands_for_variable"
_SAMPLED_ELEMENTS = 16
_INT32 = range(-(2**31), 2**31)
_OBSERVED = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp)
_COUNTED_ON_ENTRY = (ast.Import, ast.ImportFrom, ast.If, ast.For, ast.While, ast.With, ast.Try, ast.Match)
_LEFT_ALONE = {"annotation", "returns", "decorator_list", "pattern", "type_params"}


class _Memory(NamedTuple):
    """Identities, and not references, which would keep every activation alive."""

    tensor: int
    storage: int


def _memory_of(value: Any) -> _Memory | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    return _Memory(id(value), value.untyped_storage()._cdata)


class Observer:
    """The `included` libraries count as part of the project."""

    def __init__(self, included: Collection[str] = ()) -> None:
        self._included = included
        self._sites: list[tuple[str, tag.Position]] = []
        self._tags: dict[int, set[str]] = defaultdict(set)
        self._statements: dict[str, set[int]] = defaultdict(set)
        self._ran: set[tuple[str, int]] = set()
        self._operands: dict[int, dict[str, int]] = {}  # The sites of each call's and subscript's operands.
        self._latest: dict[int, _Memory | None] = {}
        setattr(builtins, _HANDLE, self)

    def instrument(self, path: str, source: str, tree: ast.Module) -> ast.Module:
        self._statements.setdefault(path, set())
        return ast.fix_missing_locations(_Instrumenter(self, path, source).visit(tree))

    def new_site(self, path: str, position: tag.Position) -> int:
        self._sites.append((path, position))
        return len(self._sites) - 1

    def note_operands(self, site: int, operands: dict[str, int]) -> None:
        self._operands[site] = operands

    def new_statement(self, path: str, line: int) -> None:
        self._statements[path].add(line)

    def report(self) -> dict[str, Any]:
        tags: dict[str, dict[tag.Position, set[str]]] = defaultdict(lambda: defaultdict(set))
        for site, seen in self._tags.items():
            path, position = self._sites[site]
            tags[path][position] |= seen
        return {
            path: {
                "tags": [[position, sorted(seen)] for position, seen in tags[path].items()],
                "unrun_lines": sorted(line for line in self._statements[path] if (path, line) not in self._ran),
            }
            for path in {*tags, *self._statements}
        }

    # What follows is called by the instrumented code.

    def ran(self, path: str, line: int) -> None:
        self._ran.add((path, line))

    def value(self, site: int, value: Any) -> Any:
        try:
            self._tags[site].update(_tags_of(value, self._included))
        except Exception:  # Objects that answer for any attribute can raise anything. Looking must not change the run.
            self._tags[site].add(tag.OTHER)
        with contextlib.suppress(Exception):
            self._latest[site] = _memory_of(value)
            if site in self._operands:
                self._tags[site].update(self._sharing(site, value))
        return value

    def _sharing(self, site: int, result: Any) -> set[str]:
        """Which of its operands the result shares memory with."""
        parts = result[:_SAMPLED_ELEMENTS] if isinstance(result, list | tuple) else [result]
        memories = list(filter(None, map(_memory_of, parts)))
        found = set()
        for name, operand_site in self._operands[site].items():
            operand = self._latest.get(operand_site)
            for memory in memories:
                if operand and memory.storage == operand.storage:
                    found.add((tag.IS_OPERAND if memory == operand else tag.VIEWS_OPERAND) + name)
        return {tag.OWN_MEMORY} if memories and not found else found

    def attribute(self, site: int, holder: Any, name: str, *default: Any) -> Any:
        value = getattr(holder, name, *default)
        if isinstance(value, torch.Tensor):
            if name == "data" and _is_variable(holder):
                setattr(value, _STANDS_FOR_VARIABLE, True)
            elif _gives_buffer(holder, name, value):
                self._tags[site].update({*_tags_of(value), tag.VARIABLE} - {tag.PLAIN})
                self._latest[site] = _memory_of(value)
                return value
        return self.value(site, value)

    def version(self, value: Any) -> tuple[Any, int | None]:
        return value, value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None

    def effect(self, site: int, before: tuple[Any, int | None], result: Any) -> Any:
        if before[1] is not None and before[0]._version != before[1]:
            self._tags[site].update([tag.CHANGES_INPUT, *[tag.RETURNS_INPUT] * (result is before[0])])
        return self.value(site, result)


def _gives_buffer(holder: Any, name: str, value: torch.Tensor) -> bool:
    buffers = vars(holder).get("_buffers", {}) if isinstance(holder, torch.nn.Module) else {}
    is_property = isinstance(getattr(type(holder), name, None), property)
    return name in buffers or (is_property and any(value is buffer for buffer in buffers.values()))


def _is_variable(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or _STANDS_FOR_VARIABLE in (
        vars(value) if isinstance(value, torch.Tensor) else ()
    )


def _tags_of(value: Any, included: Collection[str] = ()) -> Iterator[str]:
    if isinstance(value, torch.Tensor):
        yield from (tag.TENSOR, tag.VARIABLE if _is_variable(value) else tag.PLAIN, f"{tag.RANK}{value.ndim}")
        is_inexact = value.is_floating_point() or value.is_complex()
        yield {torch.bool: tag.BOOLEAN}.get(value.dtype, tag.FLOATING if is_inexact else tag.INTEGRAL)
        yield tag.ELEMENT_TYPE + str(value.dtype).removeprefix("torch.")
        if value.dtype == torch.int64:
            yield from _magnitude_tags(value)
        if value.dtype == torch.uint8:
            yield tag.BYTES
        if value.ndim == 1 and not value.numel():
            yield tag.EMPTY
        if value.layout == torch.strided and not value.is_contiguous():
            yield tag.OUT_OF_ORDER
    elif isinstance(value, torch.nn.Module):
        yield from (tag.MODULE, tag.RUNS + getattr(type(value).forward, "__qualname__", ""))
        if type(value).__module__.startswith("torch.") and vars(value).get("inplace"):
            yield tag.IN_PLACE_LAYER
        first = next(iter(vars(value).get("_modules", {}).values()), None)  # It may still be under construction.
        if isinstance(value, torch.nn.Sequential) and getattr(first, "inplace", False):
            yield tag.FIRST_LAYER_IN_PLACE
    elif isinstance(value, list | tuple | range):
        yield from _sequence_tags(value)
    elif callable(value):
        yield _callable_tag(value, included)
        if isinstance(value, types.FunctionType | types.MethodType):
            yield tag.RUNS + getattr(value, "__qualname__", "")
    else:
        yield next((name for kinds, name in _SIMPLE_TAGS if isinstance(value, kinds)), tag.OTHER)
        if isinstance(value, np.floating | np.integer):
            yield tag.NUMPY_SCALAR
        if _is_large_integer(value):
            yield tag.PAST_32_BITS


def _is_large_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) not in _INT32


def _magnitude_tags(integers: torch.Tensor) -> Iterator[str]:
    try:
        values = integers.numpy()
    except (RuntimeError, TypeError):  # It is sparse, or has no data.
        return
    # An infinity or a NaN is cast to the least int64, so what lies near that is no number that the code relies on.
    least, most = values.min(initial=0, where=values > -(2**63) + 2**32), values.max(initial=0)
    if least < -1 or most > 1:
        yield tag.COUNTS
    if _is_large_integer(least) or _is_large_integer(most):
        yield tag.PAST_32_BITS


_SIMPLE_TAGS: tuple[tuple[Any, str], ...] = (
    (type(None), tag.NONE),
    (numbers.Integral, tag.INT),
    (numbers.Real, tag.FLOAT),
    (str, tag.TEXT),
    (np.ndarray, tag.NUMPY),
    (torch.dtype, tag.DTYPE),
    (torch.device, tag.DEVICE),
)


def _sequence_tags(sequence: Any) -> Iterator[str]:
    yield tag.SEQUENCE
    if isinstance(sequence, list | range):
        yield tag.LIST
    if isinstance(sequence, torch.Size):
        yield tag.SIZES
    elements = list(itertools.islice(sequence, _SAMPLED_ELEMENTS))
    if all(isinstance(one, numbers.Real) or getattr(one, "ndim", None) == 0 for one in elements):
        yield tag.NUMBERS
    for element in elements:
        if _is_large_integer(element):
            yield tag.PAST_32_BITS
        if isinstance(element, torch.Tensor):
            yield tag.VARIABLES if _is_variable(element) else tag.TENSORS
            if element.shape == (0,):
                yield tag.EMPTY
        elif isinstance(element, torch.nn.Module):
            yield tag.MODULES


def _callable_tag(value: Any, included: Collection[str]) -> str:
    while isinstance(value, functools.partial):
        value = value.func
    name, module = getattr(value, "__name__", ""), getattr(value, "__module__", None)
    if not isinstance(name, str) or not isinstance(module, str) or name == "<lambda>":
        return tag.OTHER
    if module.partition(".")[0] not in included and (short := short_torch_name(f"{module}.{name}")):
        return tag.TORCH_NAME + short
    if isinstance(value, type):
        return tag.PROJECT_MODULE_CLASS if issubclass(value, torch.nn.Module) else tag.OTHER
    return tag.PROJECT_FUNCTION + name


def _operands_of(node: ast.AST) -> dict[str, ast.AST]:
    if isinstance(node, ast.Subscript):
        return {tag.RECEIVER: node.value}
    if not isinstance(node, ast.Call):
        return {}
    operands: dict[str, ast.AST] = {str(position): argument for position, argument in enumerate(node.args)}
    operands |= {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
    if isinstance(node.func, ast.Attribute):
        operands[tag.RECEIVER] = node.func.value
    return operands


class _Instrumenter(ast.NodeTransformer):
    def __init__(self, observer: Observer, path: str, source: str) -> None:
        self._observer, self._path, self._lines = observer, path, source.split("\n")
        self._function_depth = 0
        self._sites: dict[ast.AST, int] = {}

    def _site(self, node: Any) -> ast.Constant:
        def column(line: int, byte_offset: int) -> int:
            return len(self._lines[line - 1].encode()[:byte_offset].decode(errors="ignore"))

        start, end = column(node.lineno, node.col_offset), column(node.end_lineno, node.end_col_offset)
        self._sites[node] = self._observer.new_site(self._path, (node.lineno, start, node.end_lineno, end))
        return ast.Constant(self._sites[node])

    def _call(self, method: str, origin: ast.AST, *arguments: ast.expr) -> ast.Call:
        function = ast.Attribute(ast.Name(_HANDLE, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(function, list(arguments), []), origin)

    def generic_visit(self, node: ast.AST) -> Any:
        spared = {field: getattr(node, field) for field in node._fields if field in _LEFT_ALONE}
        for field in spared:
            delattr(node, field)
        is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        self._function_depth += is_function
        super().generic_visit(node)
        self._function_depth -= is_function
        vars(node).update(spared)
        return node

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.stmt):
            return self._statement(node)
        if not isinstance(node, _OBSERVED) or not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return self.generic_visit(node)
        first = node.args[0] if isinstance(node, ast.Call) and node.args else None
        is_getattr = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "getattr"
        operands = _operands_of(node)
        site, node = self._site(node), self.generic_visit(node)
        if operands:
            sites = {name: self._sites[operand] for name, operand in operands.items() if operand in self._sites}
            self._observer.note_operands(self._sites[node], sites)
        if is_getattr and isinstance(node, ast.Call):
            return self._call("attribute", node, site, *node.args)
        if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):  # Private names are mangled in place.
            return self._call("attribute", node, site, node.value, ast.Constant(node.attr))
        if isinstance(first, ast.Name):
            return self._call("effect", node, site, self._call("version", node, ast.Name(first.id, ast.Load())), node)
        return self._call("value", node, site, node)

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        statements = [*self._reading_of_target(node), self.generic_visit(node)]
        if not self._is_counted(node):
            return statements
        self._observer.new_statement(self._path, node.lineno)
        probe = ast.Expr(self._call("ran", node, ast.Constant(self._path), ast.Constant(node.lineno)))
        if self._function_depth or isinstance(node, _COUNTED_ON_ENTRY):
            return [ast.copy_location(probe, node), *statements]
        # A top-level statement that fails is passed over, so it counts only once it has ended.
        return [ast.copy_location(ast.If(ast.Constant(True), [*statements, probe], []), node)]

    def _is_counted(self, node: ast.stmt) -> bool:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring or getattr(node, "module", None) == "__future__" or self._path == EXAMPLES_FILE:
            return False
        return bool(self._function_depth) or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)

    def _reading_of_target(self, node: ast.stmt) -> list[ast.stmt]:
        """The target of `+=` is read too, but Python gives that read no expression to wrap."""
        if not isinstance(node, ast.AugAssign) or any(isinstance(part, ast.Call) for part in ast.walk(node.target)):
            return []
        reading: Any = copy.deepcopy(node.target)
        reading.ctx = ast.Load()
        return [ast.copy_location(ast.Expr(self.visit(reading)), node)]
