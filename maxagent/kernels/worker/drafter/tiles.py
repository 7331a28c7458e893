"""What a kernel computes on its blocks. Unlike in the graph, views are gone, and floats are all float32."""

import collections
import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from maxagent.kernels.worker.drafter.graph import Node, ancestors
from maxagent.kernels.worker.drafter.operations import REDUCTIONS, elementwise
from maxagent.kernels.worker.drafter.sizes import Size, formula
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH, Axis, Labels, batch_axes
from maxagent.kernels.worker.drafter.writing import Statements

COLUMN_SUM = "column sum"
_FILLS_BELOW = -1e8  # No real score is so low that it would share a softmax with this.


class ValueKind(enum.Enum):
    """What a tile holds. The value is the Python type of such a number."""

    FLOAT = float
    INT = int
    BOOL = bool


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
    is_exact: bool  # It asks for the highest precision.
    right_is_transposed: bool


@dataclass(eq=False)
class Tile:
    """A value inside a kernel, which spans a block along each of its `axes`. What `detail` is depends on `op`:

    - `load`: the `Operand` that is read.
    - `number`: its `Size`.
    - `index`: the `Axis` along which it counts.
    - `product` and `second product`: a `Product`.
    - `state`, which a running reduction carries, and `within columns`, which fills a block's overhang: None.
    - `column sum`, which adds up the rows of one tile: None.
    - `convert`, a reduction or an elementwise operation: None, or the exponent of an `integer_pow`.
    """

    op: str
    inputs: tuple["Tile", ...]
    kind: ValueKind
    axes: frozenset[Axis]
    detail: Any = None

    @property
    def number(self) -> Any:
        """Its value, if it is a number that is the same at all shapes, and else None."""
        return self.detail.full if self.op == "number" and self.detail.is_fixed else None

    @property
    def is_fill(self) -> bool:
        """Whether it is a number with which a mask hides scores."""
        return self.number is not None and self.number <= _FILLS_BELOW

    @property
    def is_of_indices(self) -> bool:
        """Whether it follows from positions and numbers alone, and so needs no memory."""
        return all(tile.op in ("number", "index") for tile in ancestors([self]) if not tile.inputs)


def last_two_axes(load: Tile) -> tuple[Axis | None, Axis | None]:
    """Return the last two axes of an operand as the kernel gets it. None is an axis of length 1."""

    def first_present(*options: Axis) -> Axis | None:
        return next((axis for axis in options if axis in load.axes), None)

    if COLUMNS in load.axes and WIDTH in load.axes:
        return COLUMNS, WIDTH
    if load.detail.is_transposed:
        return COLUMNS, DEPTH
    if load.detail.is_right:
        return first_present(DEPTH), first_present(COLUMNS)
    return first_present(ROWS), first_present(COLUMNS, DEPTH, WIDTH)


def operand_axes(load: Tile) -> Labels:
    """Return all axes of an operand as the kernel gets it."""
    return (*batch_axes(load.detail.labels), *last_two_axes(load))


class TileFactory:
    """Makes each tile once, so that equal tiles are identical, and undoes the detours by which masks are built."""

    def __init__(self, selects_for_added_masks: bool = True) -> None:
        self._made: dict[Any, Tile] = {}
        self._selects_for_added_masks = selects_for_added_masks

    def make(
        self, op: str, inputs: Sequence[Tile], kind: ValueKind, detail: Any = None, axes: Iterable[Axis] | None = None
    ) -> Tile:
        """Return the tile for an operation. By default, it spans all the axes of its inputs."""
        if simpler := self._simplified(op, inputs, kind):
            return simpler
        if axes is None:
            axes = [axis for source in inputs for axis in source.axes]
        tile = Tile(op, tuple(inputs), kind, frozenset(axes), detail)
        return self._made.setdefault((op, *inputs, kind, detail), tile)

    def _simplified(self, op: str, inputs: Sequence[Tile], kind: ValueKind) -> Tile | None:
        numbers = [source.number for source in inputs]
        match op:
            case "sub" if numbers[1] == 0:
                return inputs[0]
            case "convert" if numbers[0] is not None:
                return self.make("number", (), kind, Size((kind.value(numbers[0]),)))
            case "convert" if kind is ValueKind.BOOL:
                return _converted_boolean(inputs[0])
            case "ne" if numbers[1] == 0:
                return _converted_boolean(inputs[0])
            case "select_n" if numbers[1:] == [0, 1]:
                return inputs[0] if kind is ValueKind.BOOL else self.make("convert", inputs[:1], kind)
            case "max" if numbers[1] == float("-inf"):
                return inputs[0]
            case "max" if numbers[0] == float("-inf"):
                return inputs[1]
            case "add":
                left, right = inputs
                return self._simplified_sum(left, right, kind) or self._simplified_sum(right, left, kind)
        return None

    def _simplified_sum(self, value: Tile, addend: Tile, kind: ValueKind) -> Tile | None:
        """Drop an added zero, and turn `value + where(mask, 0, fill)` into `where(mask, value, fill)`."""
        if addend.number == 0:
            return value
        if addend.op == "select_n" and self._selects_for_added_masks:
            mask, *cases = addend.inputs
            if any(case.is_fill for case in cases) and any(case.number == 0 for case in cases):
                return self.make("select_n", [mask, *(case if case.is_fill else value for case in cases)], kind)
        return None


def _converted_boolean(tile: Tile) -> Tile | None:
    """Return the boolean tile from which this one was converted, if it was."""
    is_from_boolean = tile.op == "convert" and tile.inputs[0].kind is ValueKind.BOOL
    return tile.inputs[0] if is_from_boolean else None


class LeafWriter(Protocol):
    """Writes a `load` or an `index`. A float is widened to float32, unless `keep_dtype` is set."""

    def __call__(self, tile: Tile, *, keep_dtype: bool) -> str: ...


def write_tiles(
    roots: Sequence[Tile],
    body: Statements,
    given: Mapping[Tile, str],
    write_leaf: LeafWriter,
    sizes: Mapping[Size, str],
    forms: Mapping[str, str] | None = None,
) -> list[str]:
    """Add statements to `body`, and return an expression for each root. The `given` tiles already have names.

    `forms` has the text of those operations that are not to be written as in `ELEMENTWISE`.
    """

    def sources(tile: Tile) -> Sequence[Tile]:
        if tile in given:
            return ()
        if tile.op == "second product":  # It reads a load itself, in the load's own dtype.
            return [source for source in tile.inputs if source.op != "load"]
        return tile.inputs

    order = ancestors(roots, sources)
    uses = collections.Counter([*roots, *(source for tile in order for source in sources(tile))])
    texts = dict(given)
    for tile in order:
        if tile in given:
            continue
        if tile.op == "number":
            texts[tile] = formula(tile.detail, sizes)
        elif tile.op in ("load", "index"):
            hint = "block" if tile.op == "load" else "index"
            texts[tile] = body.keep(write_leaf(tile, keep_dtype=False), hint, uses[tile])
        elif tile.op == "second product":
            factors = []
            for source in tile.inputs:
                text = write_leaf(source, keep_dtype=True) if source.op == "load" else texts[source]
                factors.append(as_factor(source, tile.detail, text))
            texts[tile] = body.keep(
                product_call(tile.detail, *factors), "dot_general", uses=2
            )  # It always gets a name.
        else:
            operands = [texts[source] for source in tile.inputs]
            expression = forms[tile.op].format(*operands) if forms and tile.op in forms else _expression(tile, operands)
            texts[tile] = body.keep(expression, tile.op, uses[tile])
    return [texts[root] for root in roots]


def _expression(tile: Tile, operands: list[str]) -> str:
    if tile.op in REDUCTIONS:
        return f"({operands[0]}).{REDUCTIONS[tile.op]}(axis=1, keepdims=True)"
    if tile.op == COLUMN_SUM:
        return f"first_along({operands[0]}, 0, rows_left).sum(axis=0, keepdims=True)"
    if tile.op == "within columns":
        return f"first_columns({operands[0]}, columns_left, {operands[1]})"
    if tile.op == "convert":
        forms = {ValueKind.FLOAT: "jnp.float32({})", ValueKind.INT: "jnp.int32({})", ValueKind.BOOL: "({}) != 0"}
        return forms[tile.kind].format(operands[0])
    return elementwise(tile.op, operands, is_float=tile.kind is ValueKind.FLOAT, y=tile.detail)


def as_factor(tile: Tile, product: Product, text: str) -> str:
    """Cast a tile's `text` to the product's dtype. A load's text has its own dtype, and any other is float32."""
    own_dtype = tile.detail.node.dtype if tile.op == "load" else "float32"
    return text if own_dtype == product.dtype else f"({text}).astype(jnp.{product.dtype.name})"


def product_call(product: Product, left: str, right: str) -> str:
    """Write a call of `helpers.dot`."""
    arguments = [left, right]
    if product.right_is_transposed:
        arguments.append("transposed=True")
    if product.is_exact:
        arguments.append("precision=lax.Precision.HIGHEST")
    return f"dot({', '.join(arguments)})"
