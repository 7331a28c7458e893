"""The conditions that rows of several tables share, for use as `Rule(..., when=condition)`."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import CallFacts, Condition


def equals(parameter: str, *spellings: str) -> Condition:
    """Return the condition that the argument is written as one of these. Spell strings with single quotes."""
    return lambda call: call.code.get(parameter, "").replace('"', "'") in spellings


def is_tensor(parameter: str) -> Condition:
    """Return the condition that the argument is a tensor."""
    return lambda call: call.has_tag(parameter, tag.TENSOR)


def has_axes(call: CallFacts) -> bool:
    """Return whether `input` surely has the axes that the call names.

    PyTorch lets axis 0 or -1 of a 0-d tensor be named, where `jnp` raises.
    """
    named = [call.literal(parameter) for parameter in ("dim", "dim0", "dim1")]
    axes = [axis for value in named for axis in (value if isinstance(value, list | tuple) else [value])]
    return any(isinstance(axis, int) and axis not in (0, -1) for axis in axes) or call.has_axes("input")


def promotes_otherwise(*parameters: str) -> Condition:
    """Return the condition that JAX may choose another dtype for these operands than PyTorch does."""

    def condition(call: CallFacts) -> bool:
        numbers = list(filter(call.is_number, parameters))
        tensors = [name for name in parameters if name not in numbers]
        if not tensors or any(call.has_tag(name, tag.NUMPY_SCALAR) for name in numbers):
            return True
        if len(tensors) > 1:  # A 0-d tensor leaves the dtype to the others in PyTorch, and not in JAX.
            return not all(call.was_observed(name) and call.has_axes(name) for name in tensors)
        (tensor,) = tensors
        if any(call.has_tag(name, tag.FLOAT) for name in numbers):
            return not call.holds_floats(tensor)
        return call.has_tag(tensor, tag.BOOLEAN)

    return condition


def has_dtype(call: CallFacts) -> bool:
    """Return whether `dtype` is given, and is not a None that stands for the default."""
    return call.has_tag("dtype", tag.DTYPE) and not call.has_tag("dtype", tag.NONE)
