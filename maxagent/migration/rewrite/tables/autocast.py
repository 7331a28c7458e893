"""Mixed precision: the spellings of autocast and `GradScaler`, and the operators that autocast casts.

Functions of the support library, such as `linear` and the losses, cast for themselves and are not listed here.
"""

from typing import NamedTuple

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import Rename, Row, Rule

CPU = "cpu"
CUDA = "cuda"
_ANY_DEVICE = "torch.autocast torch.amp.autocast torch.amp.autocast_mode.autocast"
ONE_DEVICE = {
    "torch.cuda.amp.autocast": CUDA,
    "torch.cuda.amp.autocast_mode.autocast": CUDA,
    "torch.cpu.amp.autocast": CPU,
}
REGIONS = frozenset({*_ANY_DEVICE.split(), *ONE_DEVICE})
FUNCTION_DECORATORS = {
    f"{package}.{name}": name for package in ("torch.amp", "torch.cuda.amp") for name in ("custom_fwd", "custom_bwd")
}
_SCALER_OPTIONS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval", "enabled")
_SCALER_PARAMETERS = ", ".join(f"{name}=..." for name in _SCALER_OPTIONS)
_SCALER_ARGUMENTS = ", ".join(f"{name}={name}" for name in _SCALER_OPTIONS)

AUTOCAST: list[Row] = [
    Rename(_ANY_DEVICE, "autocast", returns=tag.OTHER),
    *(
        Rule(
            name,
            "enabled=..., dtype=..., cache_enabled=None",
            f"support.autocast({device!r}, dtype=dtype, enabled=enabled)",
            returns=tag.OTHER,
        )
        for name, device in ONE_DEVICE.items()
    ),
    *(Rename(name, function, returns=tag.OTHER) for name, function in FUNCTION_DECORATORS.items()),
    Rename("torch.is_autocast_enabled", "is_autocast_enabled", returns=tag.INT),
    Rename("torch.is_autocast_cpu_enabled", "is_autocast_enabled", "device_type='cpu'", returns=tag.INT),
    Rename("torch.get_autocast_dtype torch.get_autocast_gpu_dtype", "get_autocast_dtype", returns=tag.DTYPE),
    Rename("torch.get_autocast_cpu_dtype", "get_autocast_dtype", "device_type='cpu'", returns=tag.DTYPE),
    Rule(
        "torch.amp.is_autocast_available torch.amp.autocast_mode.is_autocast_available",
        "device_type",
        "True",
        returns=tag.INT,
    ),
    Rule("torch.clear_autocast_cache", "", "None", returns=tag.NONE),
    Rule(
        "torch.amp.GradScaler torch.GradScaler torch.amp.grad_scaler.GradScaler",
        f"device=..., {_SCALER_PARAMETERS}",
        f"support.GradScaler(device, {_SCALER_ARGUMENTS})",
        returns=tag.OTHER,
    ),
    *(
        Rule(names, _SCALER_PARAMETERS, f"support.GradScaler({device!r}, {_SCALER_ARGUMENTS})", returns=tag.OTHER)
        for names, device in (
            ("torch.cuda.amp.GradScaler torch.cuda.amp.grad_scaler.GradScaler", CUDA),
            ("torch.cpu.amp.GradScaler", CPU),
        )
    ),
]
# What these calls become, in place of their rows, in a project that never switches autocast on.
WHEN_NEVER_ON = {
    **dict.fromkeys(REGIONS, "contextlib.nullcontext()"),
    **dict.fromkeys(("torch.is_autocast_enabled", "torch.is_autocast_cpu_enabled"), "False"),
}


class Cast(NamedTuple):
    """The support function that casts an operator's arguments, and the one device where it applies, if not both."""

    function: str
    device: str | None = None


TO_LOW_PRECISION = "autocast_low"
TO_FLOAT32 = "autocast_float32"
_POLICIES = {
    Cast(TO_LOW_PRECISION): "matmul mm bmm addmm baddbmm addbmm einsum vecdot",
    Cast(TO_LOW_PRECISION, CUDA): "mv addmv addr multi_dot chain_matmul",
    Cast(TO_LOW_PRECISION, CPU): "tensordot inner",
    Cast(TO_FLOAT32): "prod cdist",
    Cast(TO_FLOAT32, CUDA): (
        "acos arccos asin arcsin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow square "
        "softplus softmax softmin log_softmax sum cumsum cumprod logsumexp norm vector_norm matrix_norm normalize dist "
        "pdist renorm cosine_similarity pairwise_distance"
    ),
    Cast(TO_FLOAT32, CPU): (
        "trace quantile nanquantile polar view_as_complex stft inverse inv pinverse cholesky qr svd svdvals eig eigh "
        "eigvals eigvalsh solve lstsq matrix_rank cond fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn "
        "irfftn hfft ihfft"
    ),
}
# By the operator's name, without its namespace.
CASTS = {name: cast for cast, names in _POLICIES.items() for name in names.split()}
# Of any other operator, only the first argument is cast.
WITH_SEVERAL_OPERANDS = frozenset(
    {name for name, cast in CASTS.items() if cast.function == TO_LOW_PRECISION}
    | {"cdist", "dist", "cosine_similarity", "pairwise_distance", "polar", "solve", "lstsq"}
)
OTHER_EINSUMS = ("einops.einsum", "opt_einsum.contract")
