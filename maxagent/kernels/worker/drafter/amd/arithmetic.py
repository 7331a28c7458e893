"""Writing tiles as FlyDSL. Numbers stay Python's where an operator takes them, and all other values are vectors."""

import collections
from collections.abc import Callable, Mapping, Sequence

from maxagent.kernels.worker.drafter.graph import CannotDraft, ancestors
from maxagent.kernels.worker.drafter.operations import ELEMENTWISE
from maxagent.kernels.worker.drafter.tiles import Tile, ValueKind
from maxagent.kernels.worker.drafter.writing import Statements, tidy

_OPERATORS = {
    **{op: ELEMENTWISE[op] for op in "add add_any sub mul div neg eq lt le gt ge and or xor".split()},
    "ne": "~({0} == {1})",  # FlyDSL's own `!=` is false for NaN.
    "not": "~{0}",
    "rem": "{0} % {1}",
    "max": "fx.max({0}, {1})",
    "min": "fx.min({0}, {1})",
}
# These take only vectors. The names without a module are in `parts/functions.py`.
_FUNCTIONS = {
    "clamp": "fx.min(fx.max({1}, {0}), {2})",
    "integer_pow": "integer_power({0}, {y})",
    "square": "integer_power({0}, 2)",
    "pow": "power({0}, {1})",
    "is_finite": "abs({0}) < math.inf",
    "logistic": "sigmoid({0})",
    "relu": "fx.max({0}, 0.0)",
    "ceil": "-floor(-{0})",
    "sin": "sine({0})",
    "cos": "sine({0}, quarter_turns=1)",
    **{op: f"fx.math.{op}({{0}})" for op in "sqrt rsqrt log".split()},
    **{op: f"{op}({{0}})" for op in "abs sign floor exp exp2 log1p tanh erf erfc silu softplus".split()},
}
_CONVERSIONS = {ValueKind.FLOAT: "{0}.to(fx.Float32)", ValueKind.INT: "{0}.to(fx.Int32)", ValueKind.BOOL: "~({0} == 0)"}


def write_tiles(
    roots: Sequence[Tile], body: Statements, given: Mapping[Tile, str], write_leaf: Callable[[Tile], str]
) -> list[str]:
    """Add statements to `body`, and return an expression for each root's vector. The `given` tiles have names."""

    def sources(tile: Tile) -> Sequence[Tile]:
        return () if tile in given else tile.inputs

    order = ancestors(roots, sources)
    uses = collections.Counter([*roots, *(source for tile in order for source in sources(tile))])
    texts = dict(given)
    for tile in order:
        if tile in given:
            continue
        if tile.op == "number":
            texts[tile] = write_leaf(tile)
        elif tile.inputs:
            texts[tile] = body.keep(_expression(tile, texts), tile.op, uses[tile])
        else:
            texts[tile] = body.keep(write_leaf(tile), "loaded" if tile.op == "load" else "index", uses[tile])
    return [tidy(_as_vector(root, texts)) for root in roots]


def _as_vector(tile: Tile, texts: Mapping[Tile, str]) -> str:
    return f"constant({texts[tile]})" if tile.op == "number" else f"({texts[tile]})"


def _expression(tile: Tile, texts: Mapping[Tile, str]) -> str:
    vectors = [_as_vector(source, texts) for source in tile.inputs]
    bare = [f"({texts[source]})" for source in tile.inputs]
    if tile.op == "convert":
        if tile.inputs[0].kind is ValueKind.BOOL:
            return f"where({vectors[0]}, {tile.kind.value(1)}, {tile.kind.value(0)})"
        return _CONVERSIONS[tile.kind].format(*vectors)
    if tile.op == "select_n":
        return f"where({vectors[0]}, {bare[2]}, {bare[1]})"
    if tile.op == "div" and tile.kind is ValueKind.INT:
        return f"quotient({', '.join(vectors)})"
    if tile.op == "div" and tile.inputs[1].number and 1e-30 < abs(tile.inputs[1].number) < 1e30:
        return f"{vectors[0]} * (1 / {bare[1]})"  # A division takes ten instructions.
    if tile.op == "rem" and tile.kind is ValueKind.FLOAT:
        raise CannotDraft("it uses `rem` on floats, which needs ROCm's device libraries")
    if tile.op in _OPERATORS:
        has_vector = any(source.op != "number" for source in tile.inputs)
        return _OPERATORS[tile.op].format(*(bare if has_vector else vectors))
    if tile.op in _FUNCTIONS:
        return _FUNCTIONS[tile.op].format(*vectors, y=tile.detail)
    raise CannotDraft(f"it uses `{tile.op}`, which no FlyDSL draft can hold")
