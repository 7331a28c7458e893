"""Changes of dtype and device, and conversions to Python's and NumPy's types."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import equals, has_dtype
from maxagent.migration.rewrite.tables.constants import TENSOR_TYPES
from maxagent.migration.rewrite.tables.rule import CallFacts, Condition, Row, Rule


def _may_hold_floats(call: CallFacts) -> bool:
    return not call.is_comparison("input")


def _narrows_to(dtype: str) -> Condition:
    return lambda call: equals("dtype", f"torch.{dtype}")(call) and _may_hold_floats(call)


def _is_device(call: CallFacts) -> bool:
    """Return whether the argument of `Tensor.to` is a device. A dtype or a tensor may stand in the same place."""
    if call.has_tag("device", tag.DTYPE, tag.TENSOR):
        return False
    return call.has_tag("device", tag.DEVICE, tag.TEXT, tag.INT) or "device" in call.code.get("device", "device")


def _narrow_integer(method: str, dtype: str) -> list[Row]:
    """Return the rows for a conversion to a narrow integer, which go by way of int32.

    A float that the integer cannot hold wraps around in PyTorch, where JAX would give the nearest that it can hold.
    """
    return [
        Rule(f"Tensor.{method}", "input", f"input.astype(jnp.int32).astype(jnp.{dtype})", when=_may_hold_floats),
        Rule("Tensor.to Tensor.type", "input, dtype", "input.astype(jnp.int32).astype(dtype)", when=_narrows_to(dtype)),
    ]


CONVERSIONS: list[Row] = [
    *_narrow_integer("byte", "uint8"),
    *_narrow_integer("char", "int8"),
    *_narrow_integer("short", "int16"),
    *(
        Rule(" ".join(f"Tensor.{kind.lower()}" for kind in kinds.split()), "input", f"input.astype({dtype})")
        for kinds, dtype in TENSOR_TYPES.items()
    ),
    Rule("Tensor.type_as", "input, other", "input.astype(other.dtype)"),
    Rule("Tensor.type", "input", "input.dtype", returns=tag.DTYPE),
    Rule(
        "Tensor.type",
        "input, dtype",
        "input.astype(dtype)",
        when=lambda call: not isinstance(call.literal("dtype"), str),
    ),
    Rule("Tensor.to", "input, other", "input.astype(other.dtype)", when=lambda call: call.has_tag("other", tag.TENSOR)),
    Rule("Tensor.to", "input, dtype", "input.astype(dtype)", when=has_dtype),
    Rule("Tensor.to", "input, device=None", "input", when=_is_device),
    Rule("Tensor.to", "input, device, dtype", "input.astype(dtype)", when=has_dtype),
    Rule("Tensor.to", "input, dtype", "support.to(input, dtype)"),
    Rule("Tensor.to", "input, device, dtype=..., non_blocking=False, copy=False", "support.to(input, device, dtype)"),
    Rule("Tensor.cuda", "input, device=None", "input"),
    Rule("clone Tensor.contiguous Tensor.cpu Tensor.pin_memory Tensor.to_dense", "input", "input"),
    # A sparse tensor is held as a dense array.
    Rule("Tensor.to_sparse Tensor.to_sparse_coo Tensor.coalesce", "input", "input"),
    Rule(
        "torch.sparse_coo_tensor",
        "indices, values, size=..., *, dtype=..., is_coalesced=None, check_invariants=None",
        "support.sparse_coo_array(indices, values, size=size, dtype=dtype)",
    ),
    Rule("torch.sparse.FloatTensor", "indices, values, size=...", "support.sparse_coo_array(indices, values, size)"),
    Rule("Tensor.indices", "input", "jnp.argwhere(input).T", when=lambda call: call.stores_no_zeros),
    Rule("Tensor.values", "input", "input[input != 0]", when=lambda call: call.stores_no_zeros),
    Rule("torch.autograd.Variable", "data, requires_grad=False, volatile=False", "data"),
    Rule("detach", "input", "jax.lax.stop_gradient(input)"),
    Rule("Tensor.item", "input", "input.item()", returns=tag.FLOAT),
    Rule("Tensor.tolist", "input", "input.tolist()", returns=tag.SEQUENCE),
    Rule("Tensor.numpy", "input", "np.array(input)", returns=tag.NUMPY),
    Rule("torch.is_tensor", "obj", "isinstance(obj, jax.Array | nnx.Variable)", returns=tag.INT),
    Rule("is_floating_point", "input", "jnp.issubdtype(input.dtype, jnp.floating)", returns=tag.INT),
    Rule("is_complex", "input", "jnp.iscomplexobj(input)", returns=tag.INT),
    Rule("torch.finfo", "type=jnp.float32", "jnp.finfo(type)", returns=tag.OTHER),
    Rule("torch.iinfo", "type", "jnp.iinfo(type)", returns=tag.OTHER),
    Rule("torch.promote_types", "type1, type2", "jnp.promote_types(type1, type2)", returns=tag.DTYPE),
    Rule("torch.get_default_dtype", "", "jnp.float32", returns=tag.DTYPE),
]
