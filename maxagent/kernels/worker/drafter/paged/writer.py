"""Writing a paged attention's text. XLA computes the vectors that its scores need, and the kernel combines them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from maxagent.kernels.worker.drafter.graph import ancestors
from maxagent.kernels.worker.drafter.kernel_writer import template, template_words
from maxagent.kernels.worker.drafter.paged.factors import length_of
from maxagent.kernels.worker.drafter.paged.pages import Pages
from maxagent.kernels.worker.drafter.paged.reading import PagedAttention
from maxagent.kernels.worker.drafter.plain import dtype_name
from maxagent.kernels.worker.drafter.sizes import formula
from maxagent.kernels.worker.drafter.tiles import Product, Tile, ValueKind, product_call, write_tiles
from maxagent.kernels.worker.drafter.views import COLUMNS, ROWS
from maxagent.kernels.worker.drafter.writing import Names, Statements


class _Vector(NamedTuple):
    """An operand that varies along the rows or the columns, or along neither, in which case it counts as per row."""

    name: str
    expression: str  # It computes the operand from the function's arguments.
    is_per_column: bool
    read: str  # It gives the operand's block for one head.


def write_paged_attention(attention: PagedAttention, name: str, knob_prefix: str) -> str:
    """Write the function that calls the kernel, with the kernel inside it."""
    return _Writer(attention).write(name, knob_prefix)


class _Writer:
    """Names the operands of one kernel, and fills in its template."""

    def __init__(self, attention: PagedAttention) -> None:
        paging = attention.paging
        self._attention = attention
        self._names = Names(template_words())
        self._arguments = {load: self._names.fresh("operand") for load in attention.loads}
        roles = {
            "m": attention.rows,
            "heads": paging.heads,
            "page_size": (paging.position,),
            "n": (paging.slot, paging.position),
            "width": attention.width,
            "k": attention.depth,
        }
        self._size_names = {length_of(factors): name for name, factors in roles.items()}

    def write(self, name: str, knob_prefix: str) -> str:
        attention = self._attention
        preparation, vectors = self._vectors()
        product = next(tile for tile in ancestors([attention.scores]) if tile.op == "product")
        reads = {tile: vector.read for tile, vector in vectors.items()}
        scoring, (scores,) = self._compute([attention.scores], reads | {product: "scores"})

        mask, mask_vectors = None, {}
        if attention.visible:
            mask_vectors = {tile: vectors[tile] for tile in _vectors_under([attention.visible])}
            parameters = {tile: vector.name for tile, vector in mask_vectors.items()}
            lines, (visible,) = self._compute([attention.visible], parameters)
            mask = [*lines, f"return {visible}"]

        shares_cache = attention.keys.cache == attention.values.cache
        caches = ["cache"] if shares_cache else ["key_cache", "value_cache"]
        keys = _head_of(attention.keys, caches[0], "k", attention.scoring)
        values = _head_of(attention.values, caches[-1], "width", attention.weighing)
        queries = _cast("queries_ref[head]", attention.queries.node.dtype, attention.scoring)
        return template("paged_attention").render(
            name=name,
            prefix=knob_prefix,
            caches=caches,
            order=attention.keys.cache.order.split(", "),
            arguments=list(self._arguments.values()),
            preparation=preparation,
            vectors=list(vectors.values()),
            mask=mask,
            mask_vectors=list(mask_vectors.values()),
            fill=formula(attention.fill.detail, {}) if attention.fill else None,
            product=product_call(attention.scoring, queries, keys),
            scoring=scoring if scores == "scores" else [*scoring, f"scores = {scores}"],
            weighted=product_call(attention.weighing, _cast("weights", "float32", attention.weighing), values),
            dtype=dtype_name(attention.result.dtype),
        )

    def _vectors(self) -> tuple[list[str], dict[Tile, _Vector]]:
        """Return the statements that XLA runs ahead of the kernel, and the kernel's operand for each vector."""
        tiles = _vectors_under(self._attention.roots)
        widened = {
            load: f"jnp.float32({name})" if load.kind is ValueKind.FLOAT else name
            for load, name in self._arguments.items()
        }
        lines, expressions = self._compute(tiles, widened)
        heads = set(self._attention.paging.heads)
        vectors = {}
        for tile, expression in zip(tiles, expressions, strict=True):
            is_per_column = COLUMNS in tile.axes
            name = self._names.fresh("per_column" if is_per_column else "per_row")
            is_per_head = any(load.op == "load" and heads & set(load.detail.labels) for load in ancestors([tile]))
            read = f"{name}_ref[{'head' if is_per_head else '0'}{', key_block' if is_per_column else ''}]"
            read += " != 0" if tile.kind is ValueKind.BOOL else ""
            vectors[tile] = _Vector(name, expression, is_per_column, read)
        return lines, vectors

    def _compute(self, roots: Sequence[Tile], given: Mapping[Tile, str]) -> tuple[list[str], list[str]]:
        """Return statements, and an expression for each root."""
        body = Statements(self._names)
        texts = write_tiles(roots, body, given, lambda tile, keep_dtype: given[tile], self._size_names)
        return body.lines, texts


def _vectors_under(roots: Sequence[Tile]) -> list[Tile]:
    """Return the last tiles on the way to the roots that need memory and do not span a whole block."""

    def spans_block(tile: Tile) -> bool:
        return tile.axes == {ROWS, COLUMNS}

    tiles = ancestors(roots, lambda tile: tile.inputs if spans_block(tile) else ())
    return [tile for tile in tiles if not spans_block(tile) and not tile.is_of_indices]


def _head_of(pages: Pages, cache: str, width: str, product: Product) -> str:
    """Write one head's keys or values, without the padding of their features."""
    index = "head" if pages.head_step == 1 else f"{pages.head_step} * head"
    index += f" + {pages.first_head}" if pages.first_head else ""
    return _cast(f"{cache}_heads[{index}][:, :{width}]", pages.cache.node.dtype, product)


def _cast(text: str, dtype: object, product: Product) -> str:
    return text if dtype == product.dtype else f"{text}.astype({dtype_name(product.dtype)})"
