"""Elementwise operations, reductions and linear algebra."""

from collections.abc import Callable

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import (
    Facts,
    Row,
    Rule,
    Same,
    equals,
    has_axes,
    is_tensor,
    promotes_otherwise,
)

_UNARY_ALIKE = (
    "exp exp2 expm1 log log2 log10 log1p sqrt square sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh "
    "arcsin arccos arctan arctanh floor ceil trunc reciprocal isnan isinf isfinite isneginf isposinf logical_not "
    "bitwise_not conj deg2rad rad2deg sinc signbit"
)
_BINARY_ALIKE = "maximum minimum fmod inner"
_UNPROMOTED_ALIKE = "logical_and logical_or logical_xor vdot"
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
_SPECIAL_ALIKE = "erf erfc erfinv logit i1"
_REDUCTION = "input, dim=..., keepdim=..."
_ALONG = "axis=dim, keepdims=keepdim"
_BOUNDS = "input, min=..., max=..."
_FFT = "fft ifft rfft irfft"

_promotes_otherwise = promotes_otherwise("input", "other")


def _binary(names: str, template: str, function: str, when: Callable[[Facts], bool] = _promotes_otherwise) -> list[Row]:
    return [
        Rule(names, "input, other", f"jnp.{function}(*support.promoted(input, other))", when),
        Rule(names, "input, other", template),
    ]


def _compares_otherwise(call: Facts) -> bool:
    """A Python number is compared alike in both."""
    return _promotes_otherwise(call) and call.is_("other", tag.TENSOR, tag.NUMPY_SCALAR)


def _has_plain_exponent(call: Facts) -> bool:
    is_number = call.is_("exponent", tag.INT, tag.FLOAT) and not call.is_("exponent", tag.TENSOR)
    return is_number and not promotes_otherwise("input", "exponent")(call)


def _has_plain_axes(call: Facts) -> bool:
    """Whether `jnp` reads `dim` as PyTorch does, to which an empty list means every axis."""
    if "dim" not in call.code:
        return True
    is_single = call.is_("dim", tag.INT, tag.NONE) and not call.is_("dim", tag.SEQUENCE)
    axes = call.literal("dim")
    return has_axes(call) and (is_single or (isinstance(axes, list | tuple) and len(axes) > 0))


def _sums_alike(call: Facts) -> bool:
    """JAX sums uint8 as uint32, which wraps around below zero."""
    return _has_plain_axes(call) and (call.is_always_floating("input") or call.is_comparison("input"))


def _has_unusual_axes(call: Facts) -> bool:
    """PyTorch's transforms of any rank take any number of axes."""
    axes = call.literal("dim")
    return "dim" in call.code and not (isinstance(axes, list | tuple) and len(axes) == 2)


def _has_one_operand(call: Facts) -> bool:
    equation = call.literal("equation")
    return isinstance(equation, str) and "," not in equation


def _is_plain_variance(call: Facts) -> bool:
    return _has_plain_axes(call) and call.code.get("correction", "1") in ("0", "1")


def _spreads(name: str, template: str, returns: str = tag.TENSOR) -> list[Row]:
    """The three signatures of `var` and its kin. `template` has a place for the options."""
    return [
        Rule(name, "input, unbiased", template.format("ddof=unbiased"), equals("unbiased", "True", "False"), returns),
        Rule(
            name,
            "input, dim=..., *, keepdim=..., correction=...",
            template.format(f"{_ALONG}, ddof=correction"),
            returns=returns,
        ),
        Rule(
            name,
            "input, dim=..., unbiased=..., keepdim=...",
            template.format(f"{_ALONG}, ddof=unbiased"),
            returns=returns,
        ),
    ]


def _in_place(names: str) -> str:
    return " ".join(f"Tensor.{name}_" for name in names.split())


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
    Rule("remainder", "input, other", "support.remainder(input, other)", is_tensor("other")),
    Rule("fmod", "input, other", "support.remainder(input, other, 'trunc')", is_tensor("other")),
    *(Rule(name, "input", f"jnp.{name}(input)") for name in _UNARY_ALIKE.split()),
    *(row for name in _BINARY_ALIKE.split() for row in _binary(name, f"jnp.{name}(input, other)", name)),
    *(Rule(name, "input, other", f"jnp.{name}(input, other)") for name in _UNPROMOTED_ALIKE.split()),
    *(
        row
        for names, (symbol, function) in _OPERATORS.items()
        for row in (
            Rule(names, "input, other", f"support.{function}(input, other)", _promotes_otherwise),
            Rule(names, "input, other", f"input {symbol} other"),
        )
    ),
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
        lambda call: _promotes_otherwise(call) or call.is_("input", tag.BOOLEAN),
    ),
    Rule("div divide true_divide", "input, other", "input / other"),
    Rule("floor_divide", "input, other", "support.floor_divide(input, other)"),
    Rule("div divide", "input, other, *, rounding_mode", "support.divide(input, other, rounding_mode)"),
    Rule("pow", "input, exponent", "input ** exponent", _has_plain_exponent),
    Rule("pow", "input, exponent", "support.power(input, exponent)"),
    Rule("float_power", "input, exponent", "support.float_power(input, exponent)"),
    Rule("neg negative", "input", "-input"),
    Rule("torch.real", "input", "input.real"),
    Rule("torch.imag", "input", "input.imag"),
    Rule("round", "input, *, decimals=...", "jnp.round(input, decimals)"),
    Rule("rsqrt", "input", "jax.lax.rsqrt(input)", lambda call: call.is_always_floating("input")),
    Rule("rsqrt", "input", "support.rsqrt(input)"),
    Rule("clamp clip", _BOUNDS, "support.clamp(input, min=min, max=max)"),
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
        lambda call: not call.is_("nan", tag.NONE),
    ),
    Rule(
        "nan_to_num",
        "input, nan=0.0, posinf=..., neginf=...",
        "jnp.nan_to_num(input, nan=nan or 0.0, posinf=posinf, neginf=neginf)",
    ),
    *(
        Rule(
            name,
            "input, other, rtol=..., atol=..., equal_nan=...",
            f"jnp.{name}(input, other, rtol=rtol, atol=atol, equal_nan=equal_nan)",
        )
        for name in ("isclose", "allclose")
    ),
    Rule("equal", "input, other", "jnp.array_equal(input, other)"),
    Rule("torch.isin", "elements, test_elements", "jnp.isin(elements, test_elements)"),
    Rule("torch.complex", "real, imag", "jax.lax.complex(*jnp.broadcast_arrays(real, imag))"),
    Rule("torch.polar", "abs, angle", "support.polar(abs, angle)"),
    Rule("torch.view_as_complex", "input", "jax.lax.complex(*jnp.unstack(input, axis=-1))"),
    Rule("torch.view_as_real", "input", "jnp.stack([input.real, input.imag], axis=-1)"),
]

REDUCTIONS: list[Row] = [
    Rule("sum", _REDUCTION, f"jnp.sum(input, {_ALONG})", _sums_alike),
    *(
        Rule(name, f"{_REDUCTION}, dtype=...", f"support.reduce_{name}(input, {_ALONG}, dtype=dtype)")
        for name in ("sum", "nansum", "prod")
    ),
    *(
        row
        for name in ("mean", "nanmean")
        for row in (
            Rule(name, f"{_REDUCTION}, dtype=...", f"jnp.{name}(input, {_ALONG}, dtype=dtype)", _has_plain_axes),
            Rule(name, f"{_REDUCTION}, dtype=...", f"support.reduce_with(jnp.{name}, input, {_ALONG}, dtype=dtype)"),
        )
    ),
    *(
        row
        for name, function in (("argmax", "argmax"), ("argmin", "argmin"), ("amax", "max"), ("amin", "min"))
        for row in (
            Rule(name, _REDUCTION, f"jnp.{function}(input, {_ALONG})", _has_plain_axes),
            Rule(name, _REDUCTION, f"support.reduce_with(jnp.{function}, input, {_ALONG})"),
        )
    ),
    *(
        row
        for name in ("any", "all")
        for row in (
            Rule(
                name,
                _REDUCTION,
                f"jnp.{name}(input, {_ALONG})",
                lambda call: _has_plain_axes(call) and call.is_comparison("input"),
            ),
            Rule(name, _REDUCTION, f"support.reduce_truth(jnp.{name}, input, {_ALONG})"),
        )
    ),
    *(
        row
        for name in ("max", "min")
        for row in (
            Rule(name, "input", f"jnp.{name}(input)"),
            Rule(
                name,
                "input, other",
                f"jnp.{name}imum(*support.promoted(input, other))",
                lambda call: is_tensor("other")(call) and _promotes_otherwise(call),
            ),
            Rule(name, "input, other", f"jnp.{name}imum(input, other)", is_tensor("other")),
            Rule(name, "input, dim, keepdim=...", f"support.{name}_along(input, {_ALONG})", returns=tag.TENSORS),
            Rule(
                f"cum{name}",
                "input, dim",
                f"support.running_extreme(input, dim, largest={name == 'max'})",
                returns=tag.TENSORS,
            ),
        )
    ),
    Rule("var", "input, unbiased", "jnp.var(input, ddof=int(unbiased))", equals("unbiased", "True", "False")),
    Rule(
        "var",
        "input, dim=..., *, keepdim=..., correction=1",
        f"jnp.var(input, {_ALONG}, ddof=correction)",
        _is_plain_variance,
    ),
    Rule(
        "var",
        "input, dim=..., unbiased=True, keepdim=...",
        f"jnp.var(input, {_ALONG})",
        lambda call: _has_plain_axes(call) and equals("unbiased", "False")(call),
    ),
    *_spreads("var", "support.variance(input, {})"),
    *_spreads("std", "support.standard_deviation(input, {})"),
    *_spreads("torch.var_mean", "support.with_mean(support.variance, input, {})", tag.TENSORS),
    *_spreads("torch.std_mean", "support.with_mean(support.standard_deviation, input, {})", tag.TENSORS),
    Rule("logsumexp torch.special.logsumexp", _REDUCTION, f"jax.nn.logsumexp(input, {_ALONG})", _has_plain_axes),
    Rule("logsumexp torch.special.logsumexp", _REDUCTION, f"support.reduce_with(jax.nn.logsumexp, input, {_ALONG})"),
    Rule("logcumsumexp", "input, dim", "support.cumlogsumexp(input, axis=dim)"),
    Rule("cumsum", "input, dim, dtype=...", "support.cumsum(input, axis=dim, dtype=dtype)"),
    Rule("cumprod", "input, dim, dtype=...", "support.cumprod(input, axis=dim, dtype=dtype)"),
    Rule("trace", "input", "support.reduce_sum(jnp.diagonal(input))"),
    Rule("count_nonzero", "input, dim=...", "jnp.count_nonzero(input, axis=dim)", _has_plain_axes),
    Rule("count_nonzero", "input, dim=...", "support.reduce_with(jnp.count_nonzero, input, axis=dim)"),
    Rule("median", "input", "support.median(input)"),
    Rule("median", _REDUCTION, f"support.median(input, {_ALONG})", returns=tag.TENSORS),
    Rule("quantile", "input, q, dim=..., keepdim=...", f"jnp.quantile(input, q, {_ALONG})", _has_plain_axes),
    Rule("quantile", "input, q, dim=..., keepdim=...", f"support.reduce_with(jnp.quantile, input, q=q, {_ALONG})"),
    Rule(
        "diff",
        "input, n=..., dim=..., prepend=..., append=...",
        "jnp.diff(input, n=n, axis=dim, prepend=prepend, append=append)",
    ),
    Rule("norm", "input, p=..., dim=..., keepdim=...", "support.norm(input, p=p, dim=dim, keepdim=keepdim)"),
    Rule(
        "torch.linalg.vector_norm",
        "x, ord=..., dim=..., keepdim=...",
        "support.norm(x, p=ord, dim=dim, keepdim=keepdim)",
    ),
    Rule(
        "torch.linalg.norm",
        "A, ord=..., dim=..., keepdim=...",
        "support.linalg_norm(A, ord=ord, dim=dim, keepdim=keepdim)",
    ),
    Rule("dist", "input, other, p=...", "support.norm(jnp.subtract(*support.promoted(input, other)), p=p)"),
    Rule("renorm", "input, p, dim, maxnorm", "support.renorm(input, p, dim, maxnorm)"),
    Same("torch.cdist", "cdist"),
]

LINEAR_ALGEBRA: list[Row] = [
    Rule("matmul dot mv torch.linalg.matmul", "input, other", "input @ other"),
    Rule("mm bmm torch.spmm torch.sparse.mm", "input, mat2", "input @ mat2"),
    Rule("outer ger", "input, vec2", "jnp.outer(input, vec2)"),
    Rule("addmm addmv baddbmm", "input, mat1, mat2", "input + mat1 @ mat2"),
    *(
        Rule(names, signature, "support.add_matmul(input, mat1, mat2, beta=beta, alpha=alpha)")
        for names, signature in (
            ("addmm addmv baddbmm", "input, mat1, mat2, *, beta=..., alpha=..."),
            ("addmm", "input, beta, alpha, mat1, mat2"),
        )
    ),
    Rule(
        "baddbmm",
        "input, batch1, batch2, *, beta=..., alpha=...",
        "support.add_matmul(input, batch1, batch2, beta=beta, alpha=alpha)",
    ),
    Rule(
        "torch.einsum",
        "equation, operand",
        "support.einsum_of_one(equation, operand)",
        lambda call: _has_one_operand(call) and not call.is_always_floating("operand"),
    ),
    Rule(
        "torch.einsum",
        "equation, operands",
        "jnp.einsum(equation, *operands)",
        lambda call: call.is_("operands", tag.SEQUENCE),
    ),
    Rule("torch.einsum", "equation, *operands", "jnp.einsum(equation, *operands)"),
    Rule("torch.tensordot", "a, b, dims=...", "support.tensordot(a, b, axes=dims)"),
    Rule("cross", "input, other, dim=...", "support.cross(input, other, axis=dim)"),
    Rule("torch.linalg.cross", "input, other, *, dim=...", "jnp.cross(input, other, axis=dim)"),
    Rule("inverse torch.linalg.inv", "input", "jnp.linalg.inv(input)"),
    Rule("pinverse", "input, rcond=1e-15", "jnp.linalg.pinv(input, rtol=rcond)"),
    Rule("torch.linalg.pinv", "input", "support.pinv(input)"),
    Rule("logdet", "input", "support.logdet(input)"),
    Rule("det torch.linalg.det", "input", "support.det(input)"),
    Rule("cholesky torch.linalg.cholesky", "input", "support.cholesky(input)"),
    *(
        Rule(f"{name} torch.linalg.{name}", "input", f"jnp.linalg.{name}(input)", returns=tag.TENSORS)
        for name in ("slogdet", "qr")
    ),
    Rule("torch.linalg.eigh", "input", "support.eigh(input)", returns=tag.TENSORS),
    Rule(
        "torch.linalg.svd",
        "A, full_matrices=...",
        "support.svd(A, full_matrices=full_matrices)",
        returns=tag.TENSORS,
    ),
    Rule("torch.linalg.solve", "A, B", "support.solve(A, B)"),
    Rule("matrix_power torch.linalg.matrix_power", "input, n", "jnp.linalg.matrix_power(input, n)"),
    Rule("matrix_exp torch.linalg.matrix_exp", "input", "support.matrix_exp(input)"),
    *(
        Rule(f"torch.fft.{name}", "input, n=..., dim=..., norm=...", f"jnp.fft.{name}(input, n=n, axis=dim, norm=norm)")
        for name in _FFT.split()
    ),
    *(
        Rule(
            f"torch.fft.{name}2 torch.fft.{name}n",
            "input, s=..., dim=..., norm=...",
            f"support.fft_over(jnp.fft.{name}n, input, dim, sizes=s, norm=norm)",
            _has_unusual_axes,
        )
        for name in _FFT.split()
    ),
    *(
        Rule(
            f"torch.fft.{name}{rank}",
            "input, s=..., dim=..., norm=...",
            f"jnp.fft.{name}{rank}(input, s=s, axes=dim, norm=norm)",
        )
        for name in _FFT.split()
        for rank in "2n"
    ),
    *(
        Rule(f"torch.fft.{name}", "input, dim=...", f"jnp.fft.{name}(input, axes=dim)")
        for name in ("fftshift", "ifftshift")
    ),
    *(Rule(f"torch.fft.{name}", "n, d=...", f"jnp.fft.{name}(n, d=d)") for name in ("fftfreq", "rfftfreq")),
]
