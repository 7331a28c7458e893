"""Example arrays, such as `i32[8](sum=rows)`, and the code that draws them."""

import ast
import copy
from collections.abc import Collection

from maxagent.errors import InputError
from maxagent.kernels.functions.calls import FunctionCall
from maxagent.source_files import variables_in

_SHORT_DTYPES = {
    **{f"f{bits}": f"float{bits}" for bits in (16, 32)},
    **{f"i{bits}": f"int{bits}" for bits in (4, 8, 16, 32)},
    **{f"u{bits}": f"uint{bits}" for bits in (4, 8, 16, 32)},
    "bf16": "bfloat16",
    "bool": "bool",
}
DTYPES = _SHORT_DTYPES | {name: name for name in (*_SHORT_DTYPES.values(), "float8_e4m3fn", "float8_e5m2")}

# The function in `emitted/example_arrays.py` for each combination of options, by the kind of dtype.
_DRAWS = {
    "float": {"_normal": ("", "mean std"), "_uniform": ("min max", "")},
    "int": {
        "_groups": ("sum", ""),
        "_offsets": ("offsets", ""),
        "_integers": ("max", "min sorted distinct"),
        "_whole_range": ("", ""),
    },
    "bool": {"_mask": ("", "share")},
}
_OPTIONS = {
    "float": "mean and std, or min and max",
    "int": "sum=N for group sizes, offsets=N for their bounds, or max=N with min, sorted and distinct",
    "bool": "share",
}


def has_array(value: ast.expr) -> bool:
    return any(map(_is_array, ast.walk(value)))


def _is_array(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name) and node.value.id in DTYPES


def _dtype_of(array: ast.Subscript) -> str:
    return DTYPES[ast.unparse(array.value)]


def _axes_of(array: ast.Subscript) -> list[ast.expr]:
    return array.slice.elts if isinstance(array.slice, ast.Tuple) else [array.slice]


def require_dtypes(value: ast.expr) -> None:
    """Raise `InputError` for what looks like an array, and has a dtype that is not known."""
    for node in ast.walk(value):
        match node:
            case ast.Subscript(ast.Name(name)) if name not in DTYPES and name.islower() and name[-1].isdigit():
                raise InputError(f"There is no dtype {name}. Give one of {', '.join(_SHORT_DTYPES)}, or JAX's name.")


class ArrayWriter(ast.NodeTransformer):
    """Turns the arrays and the sizes in a call's arguments into code for `create_inputs`.

    The judge shrinks axes that integers count along only through a name. So beside such integers, each length that was
    written as a number gets one, and so does a bound that follows from it.
    """

    def __init__(self, call: FunctionCall) -> None:
        self._sizes = call.sizes
        self.draws: set[str] = set()
        self._count = 0
        nodes = [node for argument in call.arguments or () for node in ast.walk(argument.value)]
        arrays = [node for node in nodes if isinstance(node, ast.Subscript) and _is_array(node)]
        with_options = [node.func for node in nodes if isinstance(node, ast.Call)]
        has_counts = any("int" in _dtype_of(array) and array in with_options for array in arrays)
        numbers = {axis.value for array in arrays for axis in _axes_of(array) if isinstance(axis, ast.Constant)}
        lengths = sorted(number for number in numbers if isinstance(number, int) and number > 2)
        self.lengths = {length: f"LENGTH_{length}" for length in lengths} if has_counts else {}

    def code_for(self, value: ast.expr) -> ast.expr:
        written: ast.expr = self.visit(copy.deepcopy(value))
        return written

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _expression(f"CONFIG[{node.id!r}]") if node.id in self._sizes else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        return self._draw(node, {}) if _is_array(node) else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not (isinstance(node.func, ast.Subscript) and _is_array(node.func)):
            return self.generic_visit(node)
        options = {str(keyword.arg): keyword.value for keyword in node.keywords}
        return self._draw(node.func, options | ({"": node.args[0]} if node.args else {}))

    def _draw(self, array: ast.Subscript, options: dict[str, ast.expr]) -> ast.expr:
        text, dtype = ast.unparse(array), _dtype_of(array)
        for axis in _axes_of(array):
            if unknown := sorted(variables_in(axis) - self._sizes.keys()):
                raise InputError(f"The size {unknown[0]} in {text} has no value. Write {unknown[0]}=128 in one array.")
            is_number = isinstance(axis, ast.Constant) and type(axis.value) is int and axis.value > 0
            if not is_number and not isinstance(axis, ast.Name | ast.BinOp):
                raise InputError(f"Cannot read the shape of {text}. Give positive whole numbers, or `[()]` for none.")
        function = "_given" if options.keys() == {"values"} else _draw_for(text, dtype, options)
        self.draws.add(function)
        self._count += 1
        shape = ast.unparse(ast.Tuple([_expression(self._size(axis)) for axis in _axes_of(array)]))
        settings = "".join(f", {name}={self._option(name, value, dtype)}" for name, value in options.items())
        return _expression(f"{function}({self._count}, {shape}, jnp.{dtype}{settings})")

    def _size(self, size: ast.expr) -> str:
        name = self.lengths.get(size.value) if isinstance(size, ast.Constant) and type(size.value) is int else None
        return name or ast.unparse(self.code_for(size))

    def _option(self, name: str, value: ast.expr, dtype: str) -> str:
        if "int" not in dtype or name not in ("sum", "offsets", "max"):
            return ast.unparse(self.code_for(value))
        match value:
            case ast.Constant(int(last)) if name == "max" and last + 1 in self.lengths and last not in self.lengths:
                return f"{self.lengths[last + 1]} - 1"
        return self._size(value)


def _draw_for(text: str, dtype: str, options: Collection[str]) -> str:
    kind = next(kind for kind in _DRAWS if kind in dtype)
    if kind == "int" and not options and dtype.endswith(("16", "32")):
        raise InputError(f"Say which values {text} may hold, as in {text}(max=9). It takes {_OPTIONS[kind]}.")
    for function, (required, optional) in _DRAWS[kind].items():
        if {*required.split()} <= {*options} <= {*required.split(), *optional.split()}:
            return function
    raise InputError(f"Cannot read the options of {text}. By keyword, it takes values, or {_OPTIONS[kind]}.")


def _expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body
