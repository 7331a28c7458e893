"""Gathering, scattering, masking and sorting."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import equals, has_axes, promotes_otherwise
from maxagent.migration.rewrite.tables.rule import CallFacts, Row, Rule


def _fills_alike(call: CallFacts) -> bool:
    """Return whether `jnp.where` keeps the input's dtype: that is floating, and the value is a Python number."""
    is_number = call.has_tag("value", tag.INT, tag.FLOAT) and not call.has_tag("value", tag.TENSOR, tag.NUMPY_SCALAR)
    return is_number and call.is_always_floating("input")


def _where(name: str, signature: str) -> list[Row]:
    promoted = "jnp.where(condition, *support.promoted(input, other))"
    return [
        Rule(name, signature, promoted, when=promotes_otherwise("input", "other")),
        Rule(name, signature, "jnp.where(condition, input, other)"),
    ]


INDEXING: list[Row] = [
    *_where("torch.where", "condition, input, other"),
    *_where("Tensor.where", "input, condition, other"),
    Rule("torch.where", "condition", "support.nonzero(condition)", returns=tag.TENSORS),
    Rule("masked_fill", "input, mask, value", "jnp.where(mask, value, input)", when=_fills_alike),
    Rule("masked_fill", "input, mask, value", "support.masked_fill(input, mask, value)"),
    Rule("masked_select", "input, mask", "support.masked_select(input, mask)"),
    Rule("masked_scatter", "input, mask, source", "support.masked_scatter(input, mask, source)"),
    Rule(
        "nonzero", "input, *, as_tuple", "support.nonzero(input)", when=equals("as_tuple", "True"), returns=tag.TENSORS
    ),
    Rule(
        "nonzero argwhere",
        "input, *, as_tuple=False",
        "jnp.argwhere(input)",
        when=lambda call: call.code.get("as_tuple", "False") == "False",
    ),
    Rule("narrow", "input, dim, start, length", "support.narrow(input, dim, start, length)"),
    Rule("select", "input, dim, index", "support.select(input, dim, index)"),
    Rule("index_select", "input, dim, index", "support.index_select(input, dim, index)"),
    Rule("take", "input, index", "support.take(input, index)"),
    Rule("take_along_dim", "input, indices, dim=...", "support.take_along_axis(input, indices, axis=dim)"),
    Rule("gather", "input, dim, index", "support.gather(input, dim, index)"),
    Rule("scatter", "input, dim, index, src, *, reduce=...", "support.scatter(input, dim, index, src, reduce=reduce)"),
    Rule("scatter", "input, dim, index, value", "support.scatter(input, dim, index, value)"),
    Rule("scatter_add", "input, dim, index, src", "support.scatter(input, dim, index, src, reduce='add')"),
    Rule(
        "scatter_reduce",
        "input, dim, index, src, reduce, *, include_self=...",
        "support.scatter(input, dim, index, src, reduce, include_self=include_self)",
    ),
    Rule("index_add", "input, dim, index, source, *, alpha=...", "support.index_add(input, dim, index, source, alpha)"),
    Rule("index_copy", "input, dim, index, source", "support.index_copy(input, dim, index, source)"),
    Rule("index_fill", "input, dim, index, value", "support.index_fill(input, dim, index, value)"),
    Rule(
        "index_put",
        "input, indices, values, accumulate=False",
        "support.at(input)[tuple(indices)].set(values)",
        when=lambda call: call.code.get("accumulate", "False") == "False",
    ),
    Rule("Tensor.fill_diagonal_", "input, fill_value", "jnp.fill_diagonal(input, fill_value, inplace=False)"),
    Rule(
        "sort",
        "input, dim=..., descending=..., stable=True",
        "support.sort(input, axis=dim, descending=descending)",
        returns=tag.TENSORS,
    ),
    Rule(
        "argsort",
        "input, dim=..., descending=..., stable=True",
        "jnp.argsort(input, axis=dim, descending=descending)",
        when=has_axes,
    ),
    Rule(
        "argsort",
        "input, dim=..., descending=..., stable=True",
        "support.sort(input, axis=dim, descending=descending).indices",
    ),
    Rule(
        "topk",
        "input, k, dim=..., largest=..., sorted=True",
        "support.top_k(input, k, axis=dim, largest=largest)",
        returns=tag.TENSORS,
    ),
    Rule(
        "kthvalue",
        "input, k, dim=..., keepdim=...",
        "support.kth_value(input, k, axis=dim, keepdims=keepdim)",
        returns=tag.TENSORS,
    ),
    Rule(
        "unique",
        "input, sorted=True, return_inverse=..., return_counts=..., dim=...",
        "jnp.unique(input, return_inverse=return_inverse, return_counts=return_counts, axis=dim)",
    ),
    Rule(
        "bincount", "input, weights=..., minlength=...", "support.bincount(input, weights=weights, minlength=minlength)"
    ),
    Rule("histc", "input, bins=..., min=..., max=...", "support.histogram(input, bins=bins, lowest=min, highest=max)"),
    Rule(
        "torch.bucketize",
        "input, boundaries, *, right=..., out_int32=False",
        "support.searchsorted(boundaries, input, right=right)",
    ),
    Rule(
        "torch.searchsorted",
        "sorted_sequence, input, *, right=..., out_int32=False",
        "support.searchsorted(sorted_sequence, input, right=right)",
    ),
    *(
        Rule(f"torch.{name}_indices", "row, col, offset=0", f"jnp.array(np.{name}_indices(row, offset, col))")
        for name in ("tril", "triu")
    ),
]
