"""Reshaping, joining and splitting."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import equals, has_axes
from maxagent.migration.rewrite.tables.rule import CallFacts, Row, Rule


def _may_hold_empty_vector(call: CallFacts) -> bool:
    """Return whether a tensor may have shape (0,), which `torch.cat` passes over and `jnp.concatenate` refuses."""
    return call.has_tag("tensors", tag.EMPTY) or not call.result


SHAPES: list[Row] = [
    Rule("Tensor.size", "input", "input.shape", returns=tag.SEQUENCE),
    Rule("Tensor.size", "input, dim", "input.shape[dim]", returns=tag.INT),
    Rule("Tensor.dim Tensor.ndimension", "input", "input.ndim", returns=tag.INT),
    Rule("numel Tensor.nelement", "input", "input.size", returns=tag.INT),
    Rule("Tensor.element_size", "input", "input.itemsize", returns=tag.INT),
    Rule("Tensor.is_contiguous", "input", "True", returns=tag.INT),
    Rule("torch.Size", "sizes", "tuple(sizes)", returns=tag.SEQUENCE),
    Rule("Tensor.view", "input, dtype", "input.view(dtype)", when=lambda call: call.has_tag("dtype", tag.DTYPE)),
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
    Rule("unsqueeze", "input, dim", "input[None]", when=equals("dim", "0")),
    Rule("unsqueeze", "input, dim", "input[:, None]", when=equals("dim", "1")),
    Rule("unsqueeze", "input, dim", "input[..., None]", when=equals("dim", "-1")),
    Rule("unsqueeze", "input, dim", "jnp.expand_dims(input, dim)"),
    Rule("transpose swapaxes swapdims", "input, dim0, dim1", "input.swapaxes(dim0, dim1)", when=has_axes),
    Rule("transpose swapaxes swapdims", "input, dim0, dim1", "support.swapaxes(input, dim0, dim1)"),
    Rule("permute", "input, *dims", "input.transpose(*dims)"),
    Rule("t", "input", "input.T"),
    Rule("movedim moveaxis", "input, source, destination", "jnp.moveaxis(input, source, destination)"),
    Rule("Tensor.expand broadcast_to", "input, *size", "support.expand(input, size)"),
    Rule("Tensor.expand_as", "input, other", "jnp.broadcast_to(input, other.shape)"),
    Rule("torch.broadcast_tensors", "*tensors", "jnp.broadcast_arrays(*tensors)", returns=tag.TENSORS),
    Rule("torch.broadcast_shapes", "*shapes", "jnp.broadcast_shapes(*shapes)", returns=tag.SEQUENCE),
    Rule("Tensor.repeat tile", "input, *dims", "jnp.tile(input, dims)"),
    Rule(
        "repeat_interleave",
        "input, repeats, dim=..., *, output_size=...",
        "jnp.repeat(input, repeats, axis=dim, total_repeat_length=output_size)",
    ),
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
            when=lambda call: call.has_tag("input", tag.SEQUENCE),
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
        when=_may_hold_empty_vector,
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
