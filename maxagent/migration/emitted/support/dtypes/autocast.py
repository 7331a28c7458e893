"""Mixed precision: products in a 16-bit compute dtype, and what rounding would spoil in float32."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

_AUTOCAST = jax.make_user_context()


class _Region(NamedTuple):
    """What `_AUTOCAST` holds inside `autocast`. It is part of jit's key, so each setting is compiled apart."""

    device: str
    dtype: Any
    enabled: bool


def _recast(value: Any, dtype: Any) -> Any:
    """`value`, or the elements of a list or tuple, with all floats but float64 cast to `dtype`."""
    if type(value) in (list, tuple):
        return type(value)(_recast(element, dtype) for element in value)
    is_float = isinstance(value, jax.Array | nnx.Variable) and jnp.issubdtype(value.dtype, jnp.floating)
    return value.astype(dtype) if is_float and value.dtype not in (dtype, jnp.float64) else value


def _is_casting(on: str | None) -> bool:
    """Whether `autocast` is on for the device `on`: "cpu", "cuda" for every accelerator, or None for either."""
    region = _AUTOCAST.value
    return region is not None and region.enabled and on in (None, region.device)


def autocast_low(value: Any, on: str | None = None) -> Any:
    """`value` in the compute dtype inside `autocast`, and unchanged outside it."""
    return _recast(value, _AUTOCAST.value.dtype) if _is_casting(on) else value


def autocast_float32(value: Any, on: str | None = None) -> Any:
    """`value` in float32 inside `autocast`, and unchanged outside it."""
    return _recast(value, jnp.float32) if _is_casting(on) else value


def _autocasts(cast: Callable[[Any, str | None], Any], on: str | None = None) -> Callable[[Any], Any]:
    """Decorates a function whose arguments `autocast` casts."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*cast(args, on), **{name: cast(value, on) for name, value in kwargs.items()})

        return call

    return decorate


def matmul(left: Any, right: Any) -> Any:
    """`left @ right`, which inside `autocast` is in the compute dtype."""
    return autocast_low(left) @ autocast_low(right)


def _region_of(device_type: str) -> _Region | None:
    """The open `autocast` region for this device type. The default device's name matches any region."""
    region, device = _AUTOCAST.value, "cpu" if device_type == "cpu" else "cuda"
    return region if region and (region.device == device or device_type == jax.default_backend() != "cpu") else None


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether the caller is inside an enabled `autocast` for this device type."""
    region = _region_of(device_type)
    return region is not None and region.enabled


def get_autocast_dtype(device_type: str = "cuda") -> Any:
    """The compute dtype of the open `autocast`, or else the default one for this device type."""
    if region := _region_of(device_type):
        return region.dtype
    return jnp.float16 if device_type in ("cuda", "gpu", "mps", "xpu") else jnp.bfloat16


class autocast(contextlib.ContextDecorator):
    """A context manager or decorator that turns on mixed precision.

    As in PyTorch, one for an accelerator does nothing on a machine without one.
    """

    def __init__(
        self, device_type: str = "cuda", dtype: Any = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        device = "cpu" if device_type == "cpu" else "cuda"
        dtype = get_autocast_dtype(device_type) if dtype is None else dtype
        is_supported = device != "cpu" or dtype in (jnp.bfloat16, jnp.float16)
        self._region = _Region(device, dtype, bool(enabled) and is_supported)
        self._entered: list[Any] = []

    def __enter__(self) -> "autocast":
        # A region is about the arrays on its device, and there are none on the CPU inside an accelerator's.
        applies = not _is_casting("cuda") if self._region.device == "cpu" else jax.default_backend() != "cpu"
        self._entered.append(_AUTOCAST(self._region if applies else _AUTOCAST.value))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def custom_fwd(fwd: Any = None, *, device_type: str = "cuda", cast_inputs: Any = None) -> Any:
    """Inside `autocast`, a `Function`'s forward pass gets its arrays as `cast_inputs` and casts no further."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        casts = cast_inputs is not None and is_autocast_enabled(device_type)
        ctx.autocast_region = None if casts else _AUTOCAST.value
        with _AUTOCAST(ctx.autocast_region):
            return fwd(ctx, *(_recast(args, cast_inputs) if casts else args))

    return forward


def custom_bwd(bwd: Any = None, *, device_type: str = "cuda") -> Any:
    """A `Function`'s backward pass casts as its forward pass did."""
    if bwd is None:
        return custom_bwd

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        with _AUTOCAST(ctx.autocast_region):
            return bwd(ctx, *grads)

    return backward
