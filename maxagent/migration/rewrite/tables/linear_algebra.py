"""Products, decompositions and Fourier transforms."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import CallFacts, Row, Rule

_FFT = "fft ifft rfft irfft"


def _framed(name: str, own_options: str) -> Row:
    """Return the row for `stft` or `istft`, whose options the support library takes under the same names."""
    options = f"hop_length win_length window {own_options}".split()
    signature, keywords = (", ".join(form.format(option) for option in options) for form in ("{}=...", "{0}={0}"))
    return Rule(name, f"input, n_fft, {signature}", f"support.{name}(input, n_fft, {keywords})")


def _has_unusual_axes(call: CallFacts) -> bool:
    """Return whether `dim` may name other than two axes. PyTorch's transforms of any rank take any number."""
    axes = call.literal("dim")
    return "dim" in call.code and not (isinstance(axes, list | tuple) and len(axes) == 2)


def _has_one_operand(call: CallFacts) -> bool:
    equation = call.literal("equation")
    return isinstance(equation, str) and "," not in equation


LINEAR_ALGEBRA: list[Row] = [
    Rule("matmul dot mv torch.linalg.matmul", "input, other", "input @ other"),
    Rule("mm bmm torch.spmm torch.sparse.mm", "input, mat2", "input @ mat2"),
    Rule("outer ger", "input, vec2", "jnp.outer(input, vec2)"),
    # GPT-2's layers multiply by their weights with `addmm`, and qwix's LoRA adapts `jnp.dot` but not `@`.
    Rule("addmm", "input, mat1, mat2", "input + jnp.dot(mat1, mat2)"),
    Rule("addmv baddbmm", "input, mat1, mat2", "input + mat1 @ mat2"),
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
        when=lambda call: _has_one_operand(call) and not call.is_always_floating("operand"),
    ),
    Rule(
        "torch.einsum",
        "equation, operands",
        "jnp.einsum(equation, *operands)",
        when=lambda call: call.has_tag("operands", tag.SEQUENCE),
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
            when=_has_unusual_axes,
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
    _framed("stft", "center pad_mode normalized onesided return_complex"),
    _framed("istft", "center normalized onesided length return_complex"),
    *(Rule(f"torch.fft.{name}", "n, d=...", f"jnp.fft.{name}(n, d=d)") for name in ("fftfreq", "rfftfreq")),
]
