"""Elementwise operations, reductions and linear algebra."""

from maxagent.migration import observation as tag
from maxagent.migration.rules.rule import Row, Rule, Same, equals, is_tensor

_UNARY_ALIKE = (
    "abs exp exp2 expm1 log log2 log10 log1p sqrt square sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh "
    "arcsin arccos arctan arctanh floor ceil trunc sign reciprocal isnan isinf isfinite isneginf isposinf logical_not "
    "bitwise_not conj angle deg2rad rad2deg sinc signbit trace"
)
_BINARY_ALIKE = (
    "maximum minimum fmax fmin fmod atan2 arctan2 hypot logaddexp copysign heaviside logical_and logical_or "
    "logical_xor kron inner vdot"
)
_OPERATORS = {
    "add": "+",
    "sub subtract": "-",
    "mul multiply": "*",
    "div divide true_divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "eq": "==",
    "ne not_equal": "!=",
    "lt less": "<",
    "le less_equal": "<=",
    "gt greater": ">",
    "ge greater_equal": ">=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_SPECIAL_ALIKE = "erf erfc erfinv digamma logit i0 i1 gammaln"
_REDUCTION = "input, dim=..., keepdim=..."
_BOUNDS = "input, min=..., max=..."
_FFT = "fft ifft rfft irfft"

ELEMENTWISE: list[Row] = [
    *(Rule(name, "input", f"jnp.{name}(input)") for name in _UNARY_ALIKE.split()),
    *(Rule(name, "input, other", f"jnp.{name}(input, other)") for name in _BINARY_ALIKE.split()),
    *(Rule(names, "input, other", f"input {symbol} other") for names, symbol in _OPERATORS.items()),
    *(
        Rule(f"{name} torch.special.{name}", "input", f"jax.scipy.special.{name}(input)")
        for name in _SPECIAL_ALIKE.split()
    ),
    Rule("add", "input, other, *, alpha", "input + alpha * other"),
    Rule("add", "input, alpha, other", "input + alpha * other"),
    Rule("sub subtract", "input, other, *, alpha", "input - alpha * other"),
    Rule("div divide", "input, other, *, rounding_mode", "input // other", equals("rounding_mode", "'floor'")),
    Rule(
        "div divide",
        "input, other, *, rounding_mode",
        "jnp.trunc(input / other).astype(jnp.result_type(input, other))",
        equals("rounding_mode", "'trunc'"),
    ),
    Rule("pow float_power", "input, exponent", "input ** exponent"),
    Rule("neg negative", "input", "-input"),
    Rule("absolute", "input", "jnp.abs(input)"),
    Rule("sgn", "input", "jnp.sign(input)"),
    Rule("torch.real", "input", "input.real"),
    Rule("torch.imag", "input", "input.imag"),
    Rule("round", "input, *, decimals=...", "jnp.round(input, decimals)"),
    Rule("frac", "input", "jnp.modf(input)[0]"),
    Rule("rsqrt", "input", "jax.lax.rsqrt(input)", lambda call: not call.is_("input", tag.INTEGRAL)),
    Rule("rsqrt", "input", "1 / jnp.sqrt(input)"),
    Rule("lgamma", "input", "jax.scipy.special.gammaln(input)"),
    Rule("xlogy torch.special.xlogy", "input, other", "jax.scipy.special.xlogy(input, other)"),
    Rule("clamp clip", _BOUNDS, "support.clamp(input, min=min, max=max)"),
    Rule("clamp_min", "input, min", "support.clamp(input, min=min)"),
    Rule("clamp_max", "input, max", "support.clamp(input, max=max)"),
    Rule("lerp", "input, end, weight", "input + weight * (end - input)"),
    Rule("addcmul", "input, tensor1, tensor2", "input + tensor1 * tensor2"),
    Rule("addcmul", "input, tensor1, tensor2, *, value", "input + value * tensor1 * tensor2"),
    Rule("addcmul", "input, value, tensor1, tensor2", "input + value * tensor1 * tensor2"),
    Rule("addcdiv", "input, tensor1, tensor2, *, value=1", "input + value * tensor1 / tensor2"),
    Rule(
        "nan_to_num",
        "input, nan=..., posinf=..., neginf=...",
        "jnp.nan_to_num(input, nan=nan, posinf=posinf, neginf=neginf)",
    ),
    Rule("isclose", "input, other, rtol=..., atol=...", "jnp.isclose(input, other, rtol=rtol, atol=atol)"),
    Rule("allclose", "input, other, rtol=..., atol=...", "jnp.allclose(input, other, rtol=rtol, atol=atol)"),
    Rule("equal", "input, other", "jnp.array_equal(input, other)"),
    Rule("torch.isin", "elements, test_elements", "jnp.isin(elements, test_elements)"),
    Rule("torch.complex", "real, imag", "jax.lax.complex(real, imag)"),
    Rule("torch.polar", "abs, angle", "abs * jnp.exp(1j * angle)"),
    Rule("torch.view_as_complex", "input", "jax.lax.complex(*jnp.unstack(input, axis=-1))"),
    Rule("torch.view_as_real", "input", "jnp.stack([input.real, input.imag], axis=-1)"),
]

REDUCTIONS: list[Row] = [
    *(
        Rule(name, f"{_REDUCTION}, dtype=...", f"jnp.{name}(input, axis=dim, keepdims=keepdim, dtype=dtype)")
        for name in ("sum", "mean", "prod", "nansum", "nanmean")
    ),
    *(
        Rule(name, _REDUCTION, f"jnp.{name}(input, axis=dim, keepdims=keepdim)")
        for name in ("any", "all", "argmax", "argmin")
    ),
    *(
        row
        for name in ("max", "min")
        for row in (
            Rule(name, "input", f"jnp.{name}(input)"),
            Rule(name, "input, other", f"jnp.{name}imum(input, other)", is_tensor("other")),
            Rule(
                name,
                "input, dim, keepdim=...",
                f"support.{name}_along(input, axis=dim, keepdims=keepdim)",
                returns=tag.TENSORS,
            ),
            Rule(f"a{name}", _REDUCTION, f"jnp.{name}(input, axis=dim, keepdims=keepdim)"),
            Rule(
                f"cum{name}",
                "input, dim",
                f"support.running_extreme(input, dim, largest={name == 'max'})",
                returns=tag.TENSORS,
            ),
        )
    ),
    *(
        row
        for name in ("var", "std")
        for row in (
            Rule(
                name, "input, unbiased", f"jnp.{name}(input, ddof=int(unbiased))", equals("unbiased", "True", "False")
            ),
            Rule(
                name,
                "input, dim=..., *, keepdim=..., correction=1",
                f"jnp.{name}(input, axis=dim, keepdims=keepdim, ddof=correction)",
            ),
            Rule(
                name,
                "input, dim=..., unbiased=True, keepdim=...",
                f"jnp.{name}(input, axis=dim, keepdims=keepdim)",
                equals("unbiased", "False"),
            ),
            Rule(
                name,
                "input, dim=..., unbiased=True, keepdim=...",
                f"jnp.{name}(input, axis=dim, keepdims=keepdim, ddof=int(unbiased))",
            ),
            Rule(
                f"torch.{name}_mean",
                "input, dim=..., unbiased=True, keepdim=...",
                f"(input.{name}(axis=dim, keepdims=keepdim, ddof=int(unbiased)), "
                "input.mean(axis=dim, keepdims=keepdim))",
                returns=tag.TENSORS,
            ),
        )
    ),
    Rule("logsumexp torch.special.logsumexp", _REDUCTION, "jax.nn.logsumexp(input, axis=dim, keepdims=keepdim)"),
    Rule("logcumsumexp", "input, dim", "jax.lax.cumlogsumexp(input, axis=dim % input.ndim)"),
    Rule("cumsum", "input, dim, dtype=...", "jnp.cumsum(input, axis=dim, dtype=dtype)"),
    Rule("cumprod", "input, dim, dtype=...", "jnp.cumprod(input, axis=dim, dtype=dtype)"),
    Rule("count_nonzero", "input, dim=...", "jnp.count_nonzero(input, axis=dim)"),
    Rule("median", "input", "support.median(input)"),
    Rule("median", _REDUCTION, "support.median(input, axis=dim, keepdims=keepdim)", returns=tag.TENSORS),
    Rule("quantile", "input, q, dim=..., keepdim=...", "jnp.quantile(input, q, axis=dim, keepdims=keepdim)"),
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
    Rule("torch.linalg.norm", "A, *, dim=..., keepdim=...", "support.norm(A, dim=dim, keepdim=keepdim)"),
    Rule("torch.linalg.norm", "A, ord, dim=..., keepdim=...", "jnp.linalg.norm(A, ord, axis=dim, keepdims=keepdim)"),
    Rule("dist", "input, other, p=...", "support.norm(input - other, p=p)"),
    Rule("renorm", "input, p, dim, maxnorm", "support.renorm(input, p, dim, maxnorm)"),
    Same("torch.cdist", "cdist"),
]

LINEAR_ALGEBRA: list[Row] = [
    Rule("matmul dot mv torch.linalg.matmul", "input, other", "input @ other"),
    Rule("mm bmm torch.spmm torch.sparse.mm", "input, mat2", "input @ mat2"),
    Rule("outer ger", "input, vec2", "jnp.outer(input, vec2)"),
    Rule("addmm addmv baddbmm", "input, mat1, mat2", "input + mat1 @ mat2"),
    Rule("addmm addmv baddbmm", "input, mat1, mat2, *, beta=1, alpha=1", "beta * input + alpha * (mat1 @ mat2)"),
    Rule("baddbmm", "input, batch1, batch2, *, beta=1, alpha=1", "beta * input + alpha * (batch1 @ batch2)"),
    Rule("addmm", "input, beta, alpha, mat1, mat2", "beta * input + alpha * (mat1 @ mat2)"),
    Rule(
        "torch.einsum",
        "equation, operands",
        "jnp.einsum(equation, *operands)",
        lambda call: call.is_("operands", tag.SEQUENCE),
    ),
    Rule("torch.einsum", "equation, *operands", "jnp.einsum(equation, *operands)"),
    Rule("torch.tensordot", "a, b, dims=...", "jnp.tensordot(a, b, axes=dims)"),
    Rule("cross", "input, other, dim", "jnp.cross(input, other, axis=dim)"),
    Rule("cross", "input, other", "jnp.cross(input, other, axis=input.shape.index(3))"),
    Rule("torch.linalg.cross", "input, other, *, dim=...", "jnp.cross(input, other, axis=dim)"),
    Rule("inverse torch.linalg.inv", "input", "jnp.linalg.inv(input)"),
    Rule("pinverse torch.linalg.pinv", "input", "jnp.linalg.pinv(input)"),
    Rule("logdet", "input", "jnp.log(jnp.linalg.det(input))"),
    *(Rule(f"{name} torch.linalg.{name}", "input", f"jnp.linalg.{name}(input)") for name in ("det", "cholesky")),
    *(
        Rule(f"{name} torch.linalg.{name}", "input", f"jnp.linalg.{name}(input)", returns=tag.TENSORS)
        for name in ("slogdet", "qr")
    ),
    Rule("torch.linalg.eigh", "input", "jnp.linalg.eigh(input, symmetrize_input=False)", returns=tag.TENSORS),
    Rule(
        "torch.linalg.svd",
        "A, full_matrices=...",
        "jnp.linalg.svd(A, full_matrices=full_matrices)",
        returns=tag.TENSORS,
    ),
    Rule("torch.linalg.solve", "A, B", "jnp.linalg.solve(A, B)"),
    Rule("matrix_power torch.linalg.matrix_power", "input, n", "jnp.linalg.matrix_power(input, n)"),
    Rule("matrix_exp torch.linalg.matrix_exp", "input", "jax.scipy.linalg.expm(input)"),
    *(
        Rule(f"torch.fft.{name}", "input, n=..., dim=..., norm=...", f"jnp.fft.{name}(input, n=n, axis=dim, norm=norm)")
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
