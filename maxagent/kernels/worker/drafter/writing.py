"""Writing straight-line Python, with a name for whatever is long or is used twice."""

import ast
import itertools
import keyword
import re
from collections.abc import Iterable

_LONGEST_INLINE = 44
_RESERVED = "jax jnp lax np pl plgpu pltpu functools primitives abs min max len range zip workload".split()
# What to call the result of an operation.
_NOUNS = {
    "add": "shifted",
    "sub": "shifted",
    "mul": "scaled",
    "div": "ratio",
    "exp": "exponential",
    "max": "clipped",
    "min": "clipped",
    "select_n": "chosen",
    "reduce_sum": "summed",
    "reduce_max": "highest",
    "reduce_min": "lowest",
    "dot_general": "product",
    "convert_element_type": "cast",
    "broadcast_in_dim": "spread",
    "conv_general_dilated": "convolved",
    "reshape": "reshaped",
    "transpose": "transposed",
    "slice": "part",
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite"), "condition"),
}


def tidy(expression: str) -> str:
    """Remove needless parentheses."""
    return ast.unparse(ast.parse(expression, mode="eval"))


def mentions(code: str, name: str) -> bool:
    return re.search(rf"\b{name}\b", code) is not None


def as_tuple(items: Iterable[str]) -> str:
    """Write expressions as a tuple."""
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


class Names:
    """The identifiers that are in use in some scope of the generated code."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = {*taken, *_RESERVED, *keyword.kwlist}

    def fresh(self, hint: str) -> str:
        """Take a new identifier that resembles `hint`."""
        stem = re.sub(r"\W+", "_", hint).strip("_").lower()
        stem = stem if stem.isidentifier() else "value"
        options = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(option for option in options if option not in self.taken)
        self.taken.add(name)
        return name


class Statements:
    """The lines of a function's body, as they are being written."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.lines: list[str] = []

    def keep(self, expression: str, op: str, uses: int) -> str:
        """Return what to write where a value is used: the expression itself, or a name that it is assigned to."""
        text = tidy(expression)
        if text.isidentifier() or (uses < 2 and len(text) <= _LONGEST_INLINE):
            return text
        name = self.names.fresh(_NOUNS.get(op, op))
        self.lines.append(f"{name} = {text}")
        return name
