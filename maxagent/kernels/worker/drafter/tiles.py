"""What a kernel computes on its blocks. Views are gone, and floats are all float32."""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from maxagent.kernels.worker.drafter.graph import Node, ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS, elementwise
from maxagent.kernels.worker.drafter.sizes import Size, formula
from maxagent.kernels.worker.drafter.views import Axis, Labels
from maxagent.kernels.worker.drafter.writing import Statements

_FILLS_BELOW = -1e8  # No real score is so low that it would share a softmax with this.


@dataclass(frozen=True)
class Operand:
    """An array that a kernel reads. One that feeds the right of the first product is cut into other blocks."""

    node: Node
    labels: Labels
    is_right: bool = False
    is_transposed: bool = False


@dataclass(frozen=True)
class Product:
    """How two tiles are multiplied."""

    dtype: Any
    is_exact: bool
    right_is_transposed: bool


@dataclass(eq=False)
class Tile:
    """`kind` is f, i or b. `detail` is a load's `Operand`, a number's `Size`, an index's `Axis` or a `Product`."""

    op: str
    inputs: tuple["Tile", ...]
    kind: str
    axes: frozenset[Axis]
    detail: Any = None

    def number(self) -> Any:
        return self.detail.full if self.op == "number" and self.detail.is_fixed else None

    @property
    def is_fill(self) -> bool:
        return self.number() is not None and self.number() <= _FILLS_BELOW

    @property
    def is_of_indices(self) -> bool:
        return all(one.op in ("number", "index") for one in ancestors([self]) if not one.inputs)


class Tiles:
    """Makes each tile once, so that equal tiles are identical, and undoes the detours by which masks are built."""

    def __init__(self) -> None:
        self._made: dict[Any, Tile] = {}

    def make(self, op: str, inputs: Sequence[Tile], kind: str, detail: Any = None, axes: Any = None) -> Tile:
        if simpler := self._simplified(op, inputs, kind):
            return simpler
        spanned = frozenset(axis for one in inputs for axis in one.axes) if axes is None else frozenset(axes)
        return self._made.setdefault((op, *inputs, kind, detail), Tile(op, tuple(inputs), kind, spanned, detail))

    def _simplified(self, op: str, inputs: Sequence[Tile], kind: str) -> Tile | None:
        numbers = [one.number() for one in inputs]
        if op == "sub" and numbers[1] == 0:
            return inputs[0]
        if op == "convert" and numbers[0] is not None:
            return self.make("number", (), kind, Size(({"f": float, "i": int, "b": bool}[kind](numbers[0]),)))
        if op == "select_n" and numbers[1:] == [0, 1]:
            return inputs[0] if kind == "b" else self.make("convert", inputs[:1], kind)
        is_truth_test = (op == "ne" and numbers[1] == 0) or (op == "convert" and kind == "b")
        if is_truth_test and inputs[0].op == "convert" and inputs[0].inputs[0].kind == "b":
            return inputs[0].inputs[0]
        for this, other in (inputs, inputs[::-1]) if op in ("add", "max") else ():
            if other.number() == (0 if op == "add" else float("-inf")):
                return this
            if op == "add" and other.op == "select_n":  # A mask that is added.
                condition, *cases = other.inputs
                if any(one.is_fill for one in cases) and any(one.number() == 0 for one in cases):
                    return self.make("select_n", [condition, *(one if one.is_fill else this for one in cases)], kind)
        return None


def write_tiles(
    roots: Sequence[Tile],
    body: Statements,
    given: Mapping[Tile, str],
    leaf: Callable[[Tile, bool], str],
    sizes: Mapping[Size, str],
) -> list[str]:
    """An expression for each root. `leaf` writes a load or an index; its flag asks for the array's own dtype."""

    def sources(tile: Tile) -> Sequence[Tile]:
        is_product = tile.op == "second product"
        return () if tile in given else [one for one in tile.inputs if not (is_product and one.op == "load")]

    order, texts = ancestors(roots, sources), dict(given)
    uses = collections.Counter([*roots, *(source for tile in order for source in sources(tile))])
    for tile in order:
        if tile in given:
            continue
        if tile.op == "number":
            texts[tile] = formula(tile.detail, sizes)
        elif tile.op in ("load", "index"):
            texts[tile] = body.keep(leaf(tile, False), "block" if tile.op == "load" else "index", uses[tile])
        elif tile.op == "second product":
            factors = [
                factor(one, tile.detail, leaf(one, True) if one.op == "load" else texts[one]) for one in tile.inputs
            ]
            texts[tile] = body.keep(product_call(tile.detail, *factors), "dot_general", 2)
        else:
            texts[tile] = body.keep(_expression(tile, [texts[one] for one in tile.inputs]), tile.op, uses[tile])
    return [texts[root] for root in roots]


def _expression(tile: Tile, operands: list[str]) -> str:
    if tile.op in REDUCTIONS:
        return f"({operands[0]}).{REDUCTIONS[tile.op]}(axis=1, keepdims=True)"
    if tile.op == "convert":
        return (
            f"({operands[0]}) != 0"
            if tile.kind == "b"
            else f"jnp.{'float' if tile.kind == 'f' else 'int'}32({operands[0]})"
        )
    return elementwise(tile.op, operands, is_float=tile.kind == "f", y=tile.detail)


def factor(tile: Tile, product: Product, text: str) -> str:
    """In the product's dtype. `text` is a load in its own dtype, or anything else in float32."""
    own = tile.detail.node.dtype if tile.op == "load" else "float32"
    return text if own == product.dtype else f"({text}).astype(jnp.{product.dtype.name})"


def product_call(product: Product, left: str, right: str) -> str:
    precision = ", precision=lax.Precision.HIGHEST" * product.is_exact
    return f"dot({left}, {right}{', transposed=True' * product.right_is_transposed}{precision})"
