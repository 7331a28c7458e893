"""Arithmetic, comparisons and other functions of each element."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import is_tensor, promotes_otherwise
from maxagent.migration.rewrite.tables.rule import CallFacts, Condition, Row, Rule

# `jnp` has these under the same names.
_UNARY_ALIKE = (
    "exp exp2 expm1 log log2 log10 log1p sqrt square sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh "
    "arcsin arccos arctan arctanh floor ceil trunc reciprocal isnan isinf isfinite isneginf isposinf logical_not "
    "bitwise_not conj deg2rad rad2deg sinc signbit"
)
_BINARY_ALIKE = "maximum minimum fmod inner"
_UNPROMOTED_ALIKE = "logical_and logical_or logical_xor vdot"
# PyTorch's names, and the support library's.
_UNARY_IN_SUPPORT = {
    "abs absolute": "absolute",
    "sign sgn": "sign",
    "angle": "angle",
    "frac": "fraction",
    "i0 torch.special.i0": "bessel_i0",
    "digamma torch.special.digamma": "digamma",
    "lgamma torch.special.gammaln": "log_gamma",
}
_BINARY_IN_SUPPORT = {
    "atan2 arctan2": "atan2",
    "xlogy torch.special.xlogy": "xlogy",
    **{name: name for name in ("fmax", "fmin", "copysign", "heaviside", "hypot", "kron", "logaddexp")},
}
# PyTorch's names, Python's symbol, and the function for where JAX would promote otherwise.
_OPERATORS = {
    "add": ("+", "add"),
    "sub subtract": ("-", "subtract"),
    "mul multiply": ("*", "multiply"),
    "remainder": ("%", "remainder"),
    "bitwise_and": ("&", "bitwise_and"),
    "bitwise_or": ("|", "bitwise_or"),
    "bitwise_xor": ("^", "bitwise_xor"),
}
_COMPARISONS = {
    "eq": ("==", "equal"),
    "ne not_equal": ("!=", "not_equal"),
    "lt less": ("<", "less"),
    "le less_equal": ("<=", "less_equal"),
    "gt greater": (">", "greater"),
    "ge greater_equal": (">=", "greater_equal"),
}
_SPECIAL_ALIKE = "erf erfc erfinv logit i1"  # `jax.scipy.special` has these.

_promotes_otherwise = promotes_otherwise("input", "other")


def _binary(names: str, template: str, function: str, when: Condition = _promotes_otherwise) -> list[Row]:
    """Return the rows for a binary operator: `template`, or `jnp.FUNCTION` on promoted operands `when` they differ."""
    return [
        Rule(names, "input, other", f"jnp.{function}(*support.promoted(input, other))", when=when),
        Rule(names, "input, other", template),
    ]


def _python_operator(names: str, symbol: str, function: str) -> list[Row]:
    """Return the rows for an operator that is `symbol` in Python, or `support.FUNCTION` where promotion differs."""
    return [
        Rule(names, "input, other", f"support.{function}(input, other)", when=_promotes_otherwise),
        Rule(names, "input, other", f"input {symbol} other"),
    ]


def _compares_otherwise(call: CallFacts) -> bool:
    """Return whether a comparison needs promoting. With a Python number, it is alike in both."""
    return _promotes_otherwise(call) and call.has_tag("other", tag.TENSOR, tag.NUMPY_SCALAR)


def _has_plain_exponent(call: CallFacts) -> bool:
    return call.is_number("exponent") and not promotes_otherwise("input", "exponent")(call)


def _in_place(names: str) -> str:
    """Return the names of these operators' in-place methods."""
    return " ".join(f"Tensor.{name}_" for name in names.split())


_CLOSE_PARAMETERS = "input, other, rtol=..., atol=..., equal_nan=..."
_CLOSE_ARGUMENTS = "input, other, rtol=rtol, atol=atol, equal_nan=equal_nan"

ELEMENTWISE: list[Row] = [
    # In place, these give the tensor's own dtype, whichever it is.
    *(
        Rule(_in_place(names), "input, other", f"support.in_own_dtype(jnp.{function}, input, other)")
        for names, (_, function) in _COMPARISONS.items()
    ),
    *(
        Rule(_in_place(name), "input, other", f"support.in_own_dtype(jnp.{name}, input, other)")
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    Rule("Tensor.logical_not_", "input", "support.in_own_dtype(jnp.logical_not, input)"),
    Rule(_in_place("atan2 arctan2"), "input, other", "support.in_own_dtype(support.atan2, input, other)"),
    *(
        Rule(_in_place(name), "input, dim", f"support.{name}(input, dim, input.dtype)")
        for name in ("cumsum", "cumprod")
    ),
    Rule("remainder", "input, other", "support.remainder(input, other)", when=is_tensor("other")),
    Rule("fmod", "input, other", "support.remainder(input, other, 'trunc')", when=is_tensor("other")),
    *(Rule(name, "input", f"jnp.{name}(input)") for name in _UNARY_ALIKE.split()),
    *(row for name in _BINARY_ALIKE.split() for row in _binary(name, f"jnp.{name}(input, other)", name)),
    *(Rule(name, "input, other", f"jnp.{name}(input, other)") for name in _UNPROMOTED_ALIKE.split()),
    *(row for names, (symbol, function) in _OPERATORS.items() for row in _python_operator(names, symbol, function)),
    *(
        row
        for names, (symbol, function) in _COMPARISONS.items()
        for row in _binary(names, f"input {symbol} other", function, _compares_otherwise)
    ),
    *(Rule(names, "input", f"support.{function}(input)") for names, function in _UNARY_IN_SUPPORT.items()),
    *(
        Rule(names, "input, other", f"support.{function}(input, other)")
        for names, function in _BINARY_IN_SUPPORT.items()
    ),
    *(
        Rule(f"{name} torch.special.{name}", "input", f"jax.scipy.special.{name}(input)")
        for name in _SPECIAL_ALIKE.split()
    ),
    Rule("add", "input, other, *, alpha", "support.add_scaled(input, other, alpha)"),
    Rule("add", "input, alpha, other", "support.add_scaled(input, other, alpha)"),
    Rule("sub subtract", "input, other, *, alpha", "support.add_scaled(input, other, -alpha)"),
    Rule(
        "div divide true_divide",
        "input, other",
        "support.divide(input, other)",
        when=lambda call: _promotes_otherwise(call) or call.has_tag("input", tag.BOOLEAN),
    ),
    Rule("div divide true_divide", "input, other", "input / other"),
    Rule("floor_divide", "input, other", "support.floor_divide(input, other)"),
    Rule("div divide", "input, other, *, rounding_mode", "support.divide(input, other, rounding_mode)"),
    Rule("pow", "input, exponent", "input ** exponent", when=_has_plain_exponent),
    Rule("pow", "input, exponent", "support.power(input, exponent)"),
    Rule("float_power", "input, exponent", "support.float_power(input, exponent)"),
    Rule("neg negative", "input", "-input"),
    Rule("torch.real", "input", "input.real"),
    Rule("torch.imag", "input", "input.imag"),
    Rule("round", "input, *, decimals=...", "jnp.round(input, decimals)"),
    Rule("rsqrt", "input", "jax.lax.rsqrt(input)", when=lambda call: call.is_always_floating("input")),
    Rule("rsqrt", "input", "support.rsqrt(input)"),
    Rule("clamp clip", "input, min=..., max=...", "support.clamp(input, min=min, max=max)"),
    Rule("clamp_min", "input, min", "support.clamp(input, min=min)"),
    Rule("clamp_max", "input, max", "support.clamp(input, max=max)"),
    Rule("lerp", "input, end, weight", "support.lerp(input, end, weight)"),
    Rule("addcmul", "input, tensor1, tensor2, *, value=...", "support.add_product(input, tensor1, tensor2, value)"),
    Rule("addcmul", "input, value, tensor1, tensor2", "support.add_product(input, tensor1, tensor2, value)"),
    Rule("addcdiv", "input, tensor1, tensor2, *, value=...", "support.add_quotient(input, tensor1, tensor2, value)"),
    Rule(
        "nan_to_num",
        "input, nan=..., posinf=..., neginf=...",
        "jnp.nan_to_num(input, nan=nan, posinf=posinf, neginf=neginf)",
        when=lambda call: not call.has_tag("nan", tag.NONE),
    ),
    Rule(
        "nan_to_num",
        "input, nan=0.0, posinf=..., neginf=...",
        "jnp.nan_to_num(input, nan=nan or 0.0, posinf=posinf, neginf=neginf)",
    ),
    Rule("isclose", _CLOSE_PARAMETERS, f"jnp.isclose({_CLOSE_ARGUMENTS})"),
    Rule("allclose", _CLOSE_PARAMETERS, f"support.truth(jnp.allclose({_CLOSE_ARGUMENTS}))", returns=tag.INT),
    Rule("equal", "input, other", "support.truth(jnp.array_equal(input, other))", returns=tag.INT),
    Rule("torch.isin", "elements, test_elements", "jnp.isin(elements, test_elements)"),
    Rule("torch.complex", "real, imag", "jax.lax.complex(*jnp.broadcast_arrays(real, imag))"),
    Rule("torch.polar", "abs, angle", "support.polar(abs, angle)"),
    Rule("torch.view_as_complex", "input", "jax.lax.complex(*jnp.unstack(input, axis=-1))"),
    Rule("torch.view_as_real", "input", "jnp.stack([input.real, input.imag], axis=-1)"),
]
