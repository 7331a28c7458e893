"""Shapes, joining and splitting, and indexing."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import Facts, Row, Rule, equals, has_axes, promotes_otherwise


def _fills_alike(call: Facts) -> bool:
    """`jnp.where` keeps the input's dtype only if that is floating and the value is a Python number."""
    is_number = call.is_("value", tag.INT, tag.FLOAT) and not call.is_("value", tag.TENSOR, tag.NUMPY_SCALAR)
    return is_number and call.is_always_floating("input")


def _may_hold_empty_vector(call: Facts) -> bool:
    """`torch.cat` passes over a tensor of shape (0,), where `jnp.concatenate` raises."""
    return call.is_("tensors", tag.EMPTY) or not call.result


SHAPES: list[Row] = [
    Rule("Tensor.size", "input", "input.shape", returns=tag.SEQUENCE),
    Rule("Tensor.size", "input, dim", "input.shape[dim]", returns=tag.INT),
    Rule("Tensor.dim Tensor.ndimension", "input", "input.ndim", returns=tag.INT),
    Rule("numel Tensor.nelement", "input", "input.size", returns=tag.INT),
    Rule("Tensor.element_size", "input", "input.itemsize", returns=tag.INT),
    Rule("Tensor.is_contiguous", "input", "True", returns=tag.INT),
    Rule("torch.Size", "sizes", "tuple(sizes)", returns=tag.SEQUENCE),
    Rule("Tensor.view", "input, dtype", "input.view(dtype)", lambda call: call.is_("dtype", tag.DTYPE)),
    Rule("Tensor.view", "input, *size", "input.reshape(*size)"),
    Rule("reshape Tensor.resize", "input, *shape", "input.reshape(*shape)"),
    Rule("Tensor.resize_", "input, *sizes", "support.resize(input, sizes)"),
    Rule("Tensor.resize_as_", "input, other", "support.resize(input, other.shape)"),
    Rule("Tensor.view_as Tensor.reshape_as Tensor.resize_as", "input, other", "input.reshape(other.shape)"),
    Rule("flatten ravel", "input", "input.ravel()"),
    Rule("flatten", "input, start_dim=0, end_dim=...", "support.flatten(input, start_dim, end_dim)"),
    Rule("unflatten", "input, dim, sizes", "support.unflatten(input, dim, sizes)"),
    Rule("squeeze", "input", "input.squeeze()"),
    Rule("squeeze", "input, dim", "support.squeeze(input, dim)"),
    Rule("unsqueeze", "input, dim", "input[None]", equals("dim", "0")),
    Rule("unsqueeze", "input, dim", "input[:, None]", equals("dim", "1")),
    Rule("unsqueeze", "input, dim", "input[..., None]", equals("dim", "-1")),
    Rule("unsqueeze", "input, dim", "jnp.expand_dims(input, dim)"),
    Rule("transpose swapaxes swapdims", "input, dim0, dim1", "input.swapaxes(dim0, dim1)", has_axes),
    Rule("transpose swapaxes swapdims", "input, dim0, dim1", "support.swapaxes(input, dim0, dim1)"),
    Rule("permute", "input, *dims", "input.transpose(*dims)"),
    Rule("t", "input", "input.T"),
    Rule("movedim moveaxis", "input, source, destination", "jnp.moveaxis(input, source, destination)"),
    Rule("Tensor.expand broadcast_to", "input, *size", "support.expand(input, size)"),
    Rule("Tensor.expand_as", "input, other", "jnp.broadcast_to(input, other.shape)"),
    Rule("torch.broadcast_tensors", "*tensors", "jnp.broadcast_arrays(*tensors)", returns=tag.TENSORS),
    Rule("torch.broadcast_shapes", "*shapes", "jnp.broadcast_shapes(*shapes)", returns=tag.SEQUENCE),
    Rule("Tensor.repeat tile", "input, *dims", "jnp.tile(input, dims)"),
    Rule("repeat_interleave", "input, repeats, dim=...", "jnp.repeat(input, repeats, axis=dim)"),
    Rule("flip", "input, *dims", "jnp.flip(input, dims)"),
    Rule("fliplr", "input", "jnp.fliplr(input)"),
    Rule("flipud", "input", "jnp.flipud(input)"),
    Rule("roll", "input, shifts, dims=...", "jnp.roll(input, shifts, axis=dims)"),
    Rule("rot90", "input, k=..., dims=...", "jnp.rot90(input, k=k, axes=dims)"),
    Rule("tril", "input, diagonal=...", "jnp.tril(input, k=diagonal)"),
    Rule("triu", "input, diagonal=...", "jnp.triu(input, k=diagonal)"),
    Rule("diag", "input, diagonal=...", "jnp.diag(input, k=diagonal)"),
    Rule("diagflat", "input, offset=...", "jnp.diagflat(input, k=offset)"),
    Rule("diag_embed", "input, offset=...", "support.diag_embed(input, offset)"),
    Rule(
        "diagonal",
        "input, offset=..., dim1=..., dim2=...",
        "jnp.diagonal(input, offset=offset, axis1=dim1, axis2=dim2)",
    ),
    Rule("Tensor.unfold", "input, dimension, size, step", "support.sliding_windows(input, dimension, size, step)"),
    *(
        Rule(
            f"torch.atleast_{rank}d",
            "input",
            f"tuple(map(jnp.atleast_{rank}d, input))",
            lambda call: call.is_("input", tag.SEQUENCE),
        )
        for rank in (1, 2, 3)
    ),
    *(Rule(f"torch.atleast_{rank}d", "input", f"jnp.atleast_{rank}d(input)") for rank in (1, 2, 3)),
]

JOINING: list[Row] = [
    Rule(
        "torch.cat torch.concat torch.concatenate",
        "tensors, dim=...",
        "support.concatenate(tensors, axis=dim)",
        _may_hold_empty_vector,
    ),
    Rule("torch.cat torch.concat torch.concatenate", "tensors, dim=...", "jnp.concatenate(tensors, axis=dim)"),
    Rule("torch.stack", "tensors, dim=...", "jnp.stack(tensors, axis=dim)"),
    *(
        Rule(f"torch.{name}", "tensors", f"jnp.{name}(tensors)")
        for name in ("hstack", "vstack", "dstack", "column_stack")
    ),
    Rule("torch.block_diag", "*tensors", "jax.scipy.linalg.block_diag(*support.promoted(*tensors))"),
    Rule("torch.cartesian_prod", "*tensors", "support.cartesian_prod(*tensors)"),
    Rule(
        "Tensor.split", "input, split_size, dim=...", "support.split(input, split_size, axis=dim)", returns=tag.TENSORS
    ),
    Rule(
        "torch.split",
        "tensor, split_size_or_sections, dim=...",
        "support.split(tensor, split_size_or_sections, axis=dim)",
        returns=tag.TENSORS,
    ),
    Rule("chunk", "input, chunks, dim=...", "support.chunk(input, chunks, axis=dim)", returns=tag.TENSORS),
    Rule(
        "tensor_split",
        "input, indices_or_sections, dim=...",
        "support.tensor_split(input, indices_or_sections, axis=dim)",
        returns=tag.TENSORS,
    ),
    Rule("unbind", "input, dim=...", "jnp.unstack(input, axis=dim)", returns=tag.TENSORS),
    Rule(
        "torch.meshgrid", "*tensors, indexing=...", "support.meshgrid(*tensors, indexing=indexing)", returns=tag.TENSORS
    ),
]

INDEXING: list[Row] = [
    *(
        row
        for name, signature in (("torch.where", "condition, input, other"), ("Tensor.where", "input, condition, other"))
        for row in (
            Rule(
                name,
                signature,
                "jnp.where(condition, *support.promoted(input, other))",
                promotes_otherwise("input", "other"),
            ),
            Rule(name, signature, "jnp.where(condition, input, other)"),
        )
    ),
    Rule("torch.where", "condition", "support.nonzero(condition)", returns=tag.TENSORS),
    Rule("masked_fill", "input, mask, value", "jnp.where(mask, value, input)", _fills_alike),
    Rule("masked_fill", "input, mask, value", "support.masked_fill(input, mask, value)"),
    Rule("masked_select", "input, mask", "support.masked_select(input, mask)"),
    Rule("masked_scatter", "input, mask, source", "support.masked_scatter(input, mask, source)"),
    Rule("nonzero", "input, *, as_tuple", "support.nonzero(input)", equals("as_tuple", "True"), tag.TENSORS),
    Rule(
        "nonzero argwhere",
        "input, *, as_tuple=False",
        "jnp.argwhere(input)",
        lambda call: call.code.get("as_tuple", "False") == "False",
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
        lambda call: call.code.get("accumulate", "False") == "False",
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
        has_axes,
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
