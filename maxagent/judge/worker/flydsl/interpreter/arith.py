"""The `arith`, `math` and `ub` dialects, and LLVM's names for the same operations."""

import math
from collections.abc import Callable

import numpy as np

from maxagent.judge.worker.flydsl.interpreter.waves import Handler, Waves
from maxagent.judge.worker.flydsl.ir import Operation, Unsupported, constant

# The predicates of comparisons are listed in the order of their numbers.
_INTEGER_PREDICATES = "eq ne slt sle sgt sge ult ule ugt uge".split()
_FLOAT_PREDICATES = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split()
_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def unsigned(value: np.ndarray) -> np.ndarray:
    """The same bits as unsigned integers. Values are otherwise held signed."""
    return value if value.dtype == bool else value.view(f"u{value.itemsize}")


def _signed(value: np.ndarray) -> np.ndarray:
    """As a signed integer of one bit, true is -1."""
    return -value.astype(np.int8) if value.dtype == bool else value


def reinterpreted(value: np.ndarray, op: Operation) -> np.ndarray:
    """The same bits as the operation's result type."""
    if np.dtype(bool) in (value.dtype, op.type.dtype):
        raise Unsupported(f"{op.name} of i1")
    return np.ascontiguousarray(value).view(np.uint8).view(op.type.dtype)


def elementwise(function: Callable[..., np.ndarray], *, as_unsigned: bool = False) -> Handler:
    """A handler that applies a NumPy function, and converts its result to the operation's type."""

    def handle(waves: Waves, op: Operation, *values: np.ndarray) -> np.ndarray:
        if op.type.dtype == bool and function in (np.add, np.subtract):
            return values[0] ^ values[1]  # Sums of single bits wrap around.
        if as_unsigned:
            values = tuple(map(unsigned, values))
        return function(*values).astype(op.type.dtype, copy=False)

    return handle


def _in_float64(function: Callable[..., np.ndarray]) -> Handler:
    return elementwise(lambda *values: function(*(value.astype(np.float64) for value in values)))


def _truncating_division(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left - np.fmod(left, right)) // right


def _truncate(waves: Waves, op: Operation, value: np.ndarray) -> np.ndarray:
    if op.attributes.get("roundingmode", "0").split()[0] != "0":
        raise Unsupported(f"{op.name} with a rounding mode")
    if op.type.dtype == bool:
        value = value & 1
    return value.astype(op.type.dtype)


def _compare_integers(waves: Waves, op: Operation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    predicate = _INTEGER_PREDICATES[op.integer("predicate")]
    read = unsigned if predicate.startswith("u") else _signed
    return _COMPARISONS[predicate[-2:]](read(left), read(right))


def _compare_floats(waves: Waves, op: Operation, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where an operand is NaN, a predicate that starts with `o` is false, and one that starts with `u` is true."""
    predicate = _FLOAT_PREDICATES[op.integer("predicate")]
    has_nan = np.isnan(left) | np.isnan(right)
    if predicate in ("false", "true"):
        return np.full(has_nan.shape, predicate == "true")
    if predicate in ("ord", "uno"):
        return has_nan if predicate == "uno" else ~has_nan
    return np.where(has_nan, predicate.startswith("u"), _COMPARISONS[predicate[-2:]](left, right))


def choose(condition: np.ndarray, yes: np.ndarray, no: np.ndarray) -> np.ndarray:
    """`yes` where the condition holds, and `no` elsewhere."""
    if not isinstance(yes, np.ndarray):
        raise Unsupported("a choice between structs")
    return np.where(condition, yes, no)


def poison(waves: Waves, op: Operation) -> np.ndarray:
    """A value with all bits set, which is NaN as a float."""
    byte = 1 if op.type.dtype == bool else 255
    return np.full((1, op.type.nbytes), byte, np.uint8).view(op.type.dtype)


def _constant(waves: Waves, op: Operation) -> np.ndarray:
    return constant(op.attributes["value"], op.result_types[0])


def _same(value: np.ndarray) -> np.ndarray:
    return value


def _leading_zeros(value: np.ndarray) -> np.ndarray:
    return 8 * value.itemsize - np.vectorize(int.bit_length, otypes=[int])(value.astype(object))


def _trailing_zeros(value: np.ndarray) -> np.ndarray:
    return np.bitwise_count(~value & (value - 1))


# In the next three tables, each key is an operation's name in `arith`, and then its name in `llvm` if it has one.
_SIGNED: dict[str, Callable[..., np.ndarray]] = {
    "addi add": np.add,
    "addf fadd": np.add,
    "subi sub": np.subtract,
    "subf fsub": np.subtract,
    "muli mul": np.multiply,
    "mulf fmul": np.multiply,
    "divf fdiv": np.divide,
    "remf frem": np.fmod,
    "negf fneg": np.negative,
    "divsi sdiv": _truncating_division,
    "remsi srem": np.fmod,
    "floordivsi": np.floor_divide,
    "ceildivsi": lambda left, right: -(-left // right),
    "andi and": np.bitwise_and,
    "ori or": np.bitwise_or,
    "xori xor": np.bitwise_xor,
    "shli shl": np.left_shift,
    "shrsi ashr": np.right_shift,
    "maxsi": np.maximum,
    "minsi": np.minimum,
    "maximumf": np.maximum,
    "minimumf": np.minimum,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "extf fpext": _same,
    "extsi sext": _signed,
    "index_cast": _signed,
    "sitofp sitofp": lambda value: _signed(value).astype(np.float64),
    "fptosi fptosi": lambda value: value.astype(np.float64).astype(np.int64),
    "fptoui fptoui": lambda value: value.astype(np.float64).astype(np.uint64),
}
_UNSIGNED: dict[str, Callable[..., np.ndarray]] = {
    "divui udiv": np.floor_divide,
    "remui urem": np.remainder,
    "ceildivui": lambda left, right: left // right + (left % right != 0),
    "shrui lshr": np.right_shift,
    "maxui": np.maximum,
    "minui": np.minimum,
    "extui zext": _same,
    "index_castui": _same,
    "uitofp uitofp": lambda value: value.astype(np.float64),
}
_OTHERS: dict[str, Handler] = {
    "constant mlir.constant": _constant,
    "trunci trunc": _truncate,
    "truncf fptrunc": _truncate,
    "cmpi icmp": _compare_integers,
    "cmpf fcmp": _compare_floats,
    "select select": lambda waves, op, *values: choose(*values),
    "bitcast bitcast": lambda waves, op, value: reinterpreted(value, op),
}
_MATH: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in "exp exp2 expm1 log log2 log10 log1p sqrt cbrt floor ceil trunc".split()},
    **{name: getattr(np, name) for name in "sin cos tan sinh cosh tanh copysign".split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in "asin acos atan atan2 asinh acosh atanh".split()},
    "absf": np.abs,
    "powf": np.power,
    "roundeven": np.rint,
    "round": lambda value: np.copysign(np.floor(np.abs(value) + 0.5), value),
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "fma": lambda left, right, addend: left * right + addend,
    "erf": np.vectorize(math.erf),
    "isnan": np.isnan,
    "isinf": np.isinf,
    "isfinite": np.isfinite,
}

_SHARED = {
    **{names: elementwise(function) for names, function in _SIGNED.items()},
    **{names: elementwise(function, as_unsigned=True) for names, function in _UNSIGNED.items()},
    **_OTHERS,
}
OPERATIONS: dict[str, Handler] = {
    **{
        f"{dialect}.{name}": handler
        for names, handler in _SHARED.items()
        for dialect, name in zip(("arith", "llvm"), names.split(), strict=False)
    },
    **{f"math.{name}": _in_float64(function) for name, function in _MATH.items()},
    "math.absi": elementwise(np.abs),
    "math.ctpop": elementwise(np.bitwise_count, as_unsigned=True),
    "math.ctlz": elementwise(_leading_zeros, as_unsigned=True),
    "math.cttz": elementwise(_trailing_zeros, as_unsigned=True),
    "ub.poison": poison,
}
