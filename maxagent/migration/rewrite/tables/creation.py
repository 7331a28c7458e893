"""New tensors, parameters and buffers."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import equals, has_dtype
from maxagent.migration.rewrite.tables.constants import TENSOR_TYPES
from maxagent.migration.rewrite.tables.rule import CallFacts, Condition, Row, Rule

_RANGE = ("start", "end", "step")


def _holds_data(call: CallFacts) -> bool:
    """Return whether an old constructor such as `torch.Tensor` is given values. It also takes sizes."""
    is_shape = call.has_tag("data", tag.SIZES)
    return call.has_tag("data", tag.SEQUENCE, tag.TENSOR, tag.NUMPY) and not is_shape


def _is_float_literal(parameter: str) -> Condition:
    infinities = equals(parameter, "float('inf')", "float('-inf')", "-float('inf')", "math.inf", "-math.inf")
    return lambda call: isinstance(call.literal(parameter), float) or infinities(call)


def _holds_no_tensor(call: CallFacts) -> bool:
    return not call.has_tag("data", tag.TENSOR, tag.TENSORS, tag.VARIABLES)


def _has_number_bounds(call: CallFacts) -> bool:
    return call.is_number("start") and call.is_number("end")


def _counts_alike(call: CallFacts) -> bool:
    """Return whether the dtype of an `arange` surely holds its first values exactly."""
    if "dtype" not in call.code or equals("dtype", "torch.float", "torch.float32")(call):
        return True
    has_floats = any(call.has_tag(bound, tag.FLOAT, tag.FLOATING) for bound in _RANGE)
    return equals("dtype", "torch.long", "torch.int64", "torch.int", "torch.int32")(call) and not has_floats


def _counts_integers_by_fractions(call: CallFacts) -> bool:
    """Return whether an `arange` of integers has fractions for bounds, which PyTorch rounds one way for int64 and
    another for narrower integers.
    """
    has_fractions = any(isinstance(bound, float) and bound % 1 for bound in map(call.literal, _RANGE))
    return has_fractions and call.code["dtype"].startswith(("torch.int", "torch.uint", "torch.long", "torch.short"))


def _from_data(names: str, function: str) -> list[Row]:
    """Return the rows for a function that makes a tensor of data. A lone number must not be weakly typed."""
    return [
        Rule(names, "data, dtype", f"{function}(data, dtype=dtype)", when=has_dtype),
        Rule(names, "data", f"{function}(data, jnp.float32)", when=_is_float_literal("data")),
        Rule(
            names,
            "data",
            f"{function}(data)",
            when=lambda call: call.has_tag("data", tag.SEQUENCE, tag.NUMPY, tag.TENSOR),
        ),
        Rule(names, "data, dtype=...", f"support.strong({function}(data, dtype=dtype))"),
    ]


def _filled_with(name: str, function: str) -> list[Row]:
    """Return the rows for `torch.NAME`, `torch.NAME_like` and `Tensor.new_NAME`, which are `jnp.FUNCTION`."""
    return [
        Rule(f"torch.{name}", "*size, dtype=...", f"jnp.{function}(size, dtype=dtype)"),
        Rule(f"torch.{name}_like", "input, *, dtype=...", f"jnp.{function}_like(input, dtype=dtype)"),
        Rule(f"Tensor.new_{name}", "input, *size, dtype", f"jnp.{function}(size, dtype)", when=has_dtype),
        Rule(f"Tensor.new_{name}", "input, *size, dtype", f"jnp.{function}(size, dtype or input.dtype)"),
        Rule(f"Tensor.new_{name}", "input, *size", f"jnp.{function}(size, input.dtype)"),
    ]


def _old_constructor(names: str, dtype: str, receiver: str = "") -> list[Row]:
    """Return the rows for a constructor such as `torch.FloatTensor`, which takes values, sizes or nothing."""
    return [
        Rule(names, f"{receiver}data", f"jnp.array(data, {dtype})", when=_holds_data),
        Rule(names, receiver, f"jnp.zeros(0, {dtype})"),
        Rule(names, f"{receiver}*size", f"jnp.zeros(size, {dtype})"),
    ]


CREATION: list[Row] = [
    *_filled_with("zeros", "zeros"),
    *_filled_with("ones", "ones"),
    *_filled_with("empty", "zeros"),
    Rule("torch.full", "size, fill_value, *, dtype", "jnp.full(size, fill_value, dtype=dtype)", when=has_dtype),
    Rule(
        "torch.full",
        "size, fill_value",
        "jnp.full(size, fill_value, jnp.float32)",
        when=_is_float_literal("fill_value"),
    ),
    Rule("torch.full", "size, fill_value, *, dtype=...", "support.strong(jnp.full(size, fill_value, dtype=dtype))"),
    Rule("torch.full_like", "input, fill_value, *, dtype=...", "jnp.full_like(input, fill_value, dtype=dtype)"),
    Rule("Tensor.new_full", "input, size, fill_value, *, dtype", "jnp.full(size, fill_value, dtype)", when=has_dtype),
    Rule("Tensor.new_full", "input, size, fill_value, *, dtype", "jnp.full(size, fill_value, dtype or input.dtype)"),
    Rule("Tensor.new_full", "input, size, fill_value", "jnp.full(size, fill_value, input.dtype)"),
    Rule("Tensor.new_tensor", "input, data", "jnp.array(data, input.dtype)", when=_holds_no_tensor),
    Rule("Tensor.new_tensor", "input, data", "jax.lax.stop_gradient(jnp.array(data, input.dtype))"),
    Rule("Tensor.new_tensor", "input, data, *, dtype", "jax.lax.stop_gradient(jnp.array(data, dtype or input.dtype))"),
    # Unlike `as_tensor`, `torch.tensor` cuts its data off from the gradient.
    Rule(
        "torch.tensor",
        "data, dtype=...",
        "jax.lax.stop_gradient(jnp.array(data, dtype=dtype))",
        when=lambda call: not _holds_no_tensor(call),
    ),
    *_from_data("torch.tensor", "jnp.array"),
    *_from_data("torch.as_tensor torch.asarray", "jnp.asarray"),
    Rule("torch.from_numpy", "data", "jnp.asarray(data)"),
    Rule("torch.scalar_tensor", "data, dtype=None", "jnp.array(data, dtype or jnp.float32)"),
    *_old_constructor("torch.Tensor", "jnp.float32"),
    *(
        row
        for kinds, dtype in TENSOR_TYPES.items()
        for row in _old_constructor(" ".join(f"torch.{kind}Tensor" for kind in kinds.split()), dtype)
    ),
    *_old_constructor("Tensor.new", "input.dtype", "input, "),
    Rule("torch.arange", "end, *, dtype=...", "jnp.arange(end, dtype=dtype)"),
    Rule(
        "torch.arange",
        "start=0, end=None, step=..., *, dtype=...",
        "jnp.arange(start, end, step, dtype=dtype)",
        when=_counts_alike,
    ),
    Rule(
        "torch.arange",
        "start=0, end=None, step=..., *, dtype",
        "support.arange(start, end, step, dtype=dtype)",
        when=lambda call: not _counts_integers_by_fractions(call),
    ),
    Rule(
        "torch.range",
        "start, end, step=1, *, dtype=jnp.float32",
        "jnp.arange(start, end + step / 2, step).astype(dtype)",
    ),
    Rule("torch.linspace", "start, end, steps", "jnp.linspace(start, end, steps)", when=_has_number_bounds),
    Rule("torch.linspace", "start, end, steps, *, dtype=...", "support.linspace(start, end, steps, dtype=dtype)"),
    Rule(
        "torch.logspace",
        "start, end, steps, base=..., *, dtype=...",
        "support.logspace(start, end, steps, base=base, dtype=dtype)",
    ),
    Rule("torch.eye", "n, m=..., *, dtype=...", "jnp.eye(n, m, dtype=dtype)"),
    Rule("torch.hann_window", "window_length", "support.periodic_window(jnp.hanning, window_length)"),
    Rule(
        "torch.hann_window", "window_length, periodic", "jnp.hanning(window_length)", when=equals("periodic", "False")
    ),
    Rule(
        "torch.hann_window",
        "window_length, periodic",
        "support.periodic_window(jnp.hanning, window_length)",
        when=equals("periodic", "True"),
    ),
    Rule("torch.hamming_window", "window_length", "support.periodic_window(jnp.hamming, window_length)"),
    Rule("Tensor.zero_", "input", "jnp.zeros_like(input)"),
    Rule("Tensor.fill_", "input, value", "jnp.full_like(input, value)", keeps_dtype=True),
    Rule(
        "Tensor.copy_",
        "input, src, non_blocking=False",
        "support.assign(input, src)",
        keeps_dtype=True,
        writes_variable=True,
    ),
    Rule(
        "nn.Parameter",
        "data, requires_grad=True",
        "nnx.Param(data)",
        when=lambda call: call.code.get("requires_grad", "True") == "True",
        returns=tag.VARIABLE,
    ),
    Rule(
        "nn.Parameter",
        "data, requires_grad",
        "support.FrozenParam(data)",
        when=equals("requires_grad", "False"),
        returns=tag.VARIABLE,
    ),
    Rule(
        "nn.Parameter",
        "data, requires_grad",
        "support.set_trainable(nnx.Param(data), requires_grad)",
        returns=tag.VARIABLE,
    ),
    Rule("nn.Parameter", "", "nnx.Param(jnp.zeros(0))", returns=tag.VARIABLE),
    Rule(
        "nn.Buffer", "data, *, persistent=...", "support.new_buffer(data, persistent=persistent)", returns=tag.VARIABLE
    ),
]
