"""Reductions and scans: sums, extremes, variances and norms."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.conditions import equals, has_axes, is_tensor, promotes_otherwise
from maxagent.migration.rewrite.tables.rule import CallFacts, Rename, Row, Rule

_REDUCTION = "input, dim=..., keepdim=..."
_ALONG = "axis=dim, keepdims=keepdim"


def _has_plain_axes(call: CallFacts) -> bool:
    """Return whether `jnp` reads `dim` as PyTorch does, to which an empty list means every axis."""
    if "dim" not in call.code:
        return True
    is_single = call.has_tag("dim", tag.INT, tag.NONE) and not call.has_tag("dim", tag.SEQUENCE)
    axes = call.literal("dim")
    return has_axes(call) and (is_single or (isinstance(axes, list | tuple) and len(axes) > 0))


def _sums_alike(call: CallFacts) -> bool:
    """Return whether `jnp.sum` is right as it is. It sums uint8 as uint32, which wraps around below zero."""
    return _has_plain_axes(call) and (call.is_always_floating("input") or call.is_comparison("input"))


def _is_plain_variance(call: CallFacts) -> bool:
    return _has_plain_axes(call) and call.code.get("correction", "1") in ("0", "1")


def _axis_reduction(names: str, function: str) -> list[Row]:
    """Return the rows for a reduction that is `function` in JAX, once its axes are read as PyTorch reads them."""
    return [
        Rule(names, _REDUCTION, f"{function}(input, {_ALONG})", when=_has_plain_axes),
        Rule(names, _REDUCTION, f"support.reduce_with({function}, input, {_ALONG})"),
    ]


def _mean(name: str) -> list[Row]:
    signature = f"{_REDUCTION}, dtype=..."
    return [
        Rule(name, signature, f"jnp.{name}(input, {_ALONG}, dtype=dtype)", when=_has_plain_axes),
        Rule(name, signature, f"support.reduce_with(jnp.{name}, input, {_ALONG}, dtype=dtype)"),
    ]


def _any_or_all(name: str) -> list[Row]:
    def reduces_bools(call: CallFacts) -> bool:
        return _has_plain_axes(call) and call.is_comparison("input")

    return [
        Rule(name, _REDUCTION, f"jnp.{name}(input, {_ALONG})", when=reduces_bools),
        Rule(name, _REDUCTION, f"support.reduce_truth(jnp.{name}, input, {_ALONG})"),
    ]


def _max_or_min(name: str) -> list[Row]:
    """Return the rows for the three meanings of `max` or `min`, and for its running form."""

    def needs_promotion(call: CallFacts) -> bool:
        return call.has_tag("other", tag.TENSOR) and promotes_otherwise("input", "other")(call)

    running = f"support.running_extreme(input, dim, largest={name == 'max'})"
    return [
        Rule(name, "input", f"jnp.{name}(input)"),
        Rule(name, "input, other", f"jnp.{name}imum(*support.promoted(input, other))", when=needs_promotion),
        Rule(name, "input, other", f"jnp.{name}imum(input, other)", when=is_tensor("other")),
        Rule(name, "input, dim, keepdim=...", f"support.{name}_along(input, {_ALONG})", returns=tag.TENSORS),
        Rule(f"cum{name}", "input, dim", running, returns=tag.TENSORS),
    ]


def _variance_like(name: str, template: str, returns: str = tag.TENSOR) -> list[Row]:
    """Return the rows for the three signatures of `var` and its kin. `template` has a `{}` for the options."""
    return [
        Rule(
            name,
            "input, unbiased",
            template.format("ddof=unbiased"),
            when=equals("unbiased", "True", "False"),
            returns=returns,
        ),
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


REDUCTIONS: list[Row] = [
    Rule("sum", _REDUCTION, f"jnp.sum(input, {_ALONG})", when=_sums_alike),
    *(
        Rule(name, f"{_REDUCTION}, dtype=...", f"support.reduce_{name}(input, {_ALONG}, dtype=dtype)")
        for name in ("sum", "nansum", "prod")
    ),
    *_mean("mean"),
    *_mean("nanmean"),
    *_axis_reduction("argmax", "jnp.argmax"),
    *_axis_reduction("argmin", "jnp.argmin"),
    *_axis_reduction("amax", "jnp.max"),
    *_axis_reduction("amin", "jnp.min"),
    *_any_or_all("any"),
    *_any_or_all("all"),
    *_max_or_min("max"),
    *_max_or_min("min"),
    Rule("var", "input, unbiased", "jnp.var(input, ddof=int(unbiased))", when=equals("unbiased", "True", "False")),
    Rule(
        "var",
        "input, dim=..., *, keepdim=..., correction=1",
        f"jnp.var(input, {_ALONG}, ddof=correction)",
        when=_is_plain_variance,
    ),
    Rule(
        "var",
        "input, dim=..., unbiased=True, keepdim=...",
        f"jnp.var(input, {_ALONG})",
        when=lambda call: _has_plain_axes(call) and equals("unbiased", "False")(call),
    ),
    *_variance_like("var", "support.variance(input, {})"),
    *_variance_like("std", "support.standard_deviation(input, {})"),
    *_variance_like("torch.var_mean", "support.with_mean(support.variance, input, {})", tag.TENSORS),
    *_variance_like("torch.std_mean", "support.with_mean(support.standard_deviation, input, {})", tag.TENSORS),
    *_axis_reduction("logsumexp torch.special.logsumexp", "jax.nn.logsumexp"),
    Rule("logcumsumexp", "input, dim", "support.cumlogsumexp(input, axis=dim)"),
    Rule("cumsum", "input, dim, dtype=...", "support.cumsum(input, axis=dim, dtype=dtype)"),
    Rule("cumprod", "input, dim, dtype=...", "support.cumprod(input, axis=dim, dtype=dtype)"),
    Rule("trace", "input", "support.reduce_sum(jnp.diagonal(input))"),
    Rule("count_nonzero", "input, dim=...", "jnp.count_nonzero(input, axis=dim)", when=_has_plain_axes),
    Rule("count_nonzero", "input, dim=...", "support.reduce_with(jnp.count_nonzero, input, axis=dim)"),
    Rule("median", "input", "support.median(input)"),
    Rule("median", _REDUCTION, f"support.median(input, {_ALONG})", returns=tag.TENSORS),
    Rule("quantile", "input, q, dim=..., keepdim=...", f"jnp.quantile(input, q, {_ALONG})", when=_has_plain_axes),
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
    Rename("torch.cdist", "cdist"),
]
