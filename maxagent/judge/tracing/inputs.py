"""A workload's inputs: drawn from a secret seed, and varied so that work which they never exercise shows up."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.arrays import ArraySpec
from maxagent.judge.named_sizes import named_sizes, resized
from maxagent.judge.task import Signature, Sizes
from maxagent.judge.tracing import jaxprs
from maxagent.kernels.gradients import workload_with_gradients
from maxagent.kernels.workload import Workload
from maxagent.sandbox.child import load_module

VARIANTS = ("drawn", "mixed", "scaled", "negated")
_SCALE = 128  # Enough to overflow a softmax that skips its maximum, on values below 1 too.


class WorkloadFile:
    """An imported workload. Its inputs are traced before they are drawn, since most of a large one is never needed."""

    def __init__(self, workload: dict[str, Any], default_dtype: str, secret: int) -> None:
        spec = Workload(**workload)
        self.module = load_module("workload", workload_with_gradients(spec.source) if spec.grad else spec.source)
        for name in ("create_inputs", "workload"):
            if not callable(getattr(self.module, name, None)):
                raise TypeError(f"it must define create_inputs() and workload(*inputs), and has no {name}")
        if spec.shape:
            self.module.CONFIG.update(spec.shape)
        takes_dtype = "dtype" in inspect.signature(self.module.create_inputs).parameters
        if spec.dtype and not takes_dtype:
            raise TypeError("--dtype needs a create_inputs() that takes `dtype`")
        self._options = {"dtype": getattr(jnp, spec.dtype or default_dtype)} if takes_dtype else {}
        self._secret = secret
        self._full = named_sizes(self.module)

    def at(self, sizes: Sizes) -> contextlib.AbstractContextManager[None]:
        return resized(self.module, sizes, self._full)

    def arguments(self) -> Signature:
        """Without the outputs."""
        statics: dict[int, Any] = {}
        arrays = _traced_or_eager(lambda: self._create(0, statics), jax.eval_shape)
        return Signature(inputs=[ArraySpec.of(array) for array in arrays], static_inputs=statics, outputs=[])

    def draw(self, wanted: Sequence[int], number: int = 0) -> list[np.ndarray]:
        """The arrays at the positions `wanted`. Each `number` gives another draw."""

        # NumPy's generators often fix a routing, so that times can be compared. That is safe if floats vary anyway.
        reseeds_numpy = bool(wanted) and not any(spec.is_float for spec in self.arguments().inputs)

        def pick() -> list[jax.Array]:
            with _seeded_numpy(self._secret + number) if reseeds_numpy else contextlib.nullcontext():
                arrays = self._create(number, {})
            return [arrays[index] for index in wanted]

        return [np.asarray(one) for one in _traced_or_eager(pick, lambda draw: jax.jit(draw)())] if wanted else []

    def trace(self, signature: Signature) -> Any:
        return jaxprs.trace(self.module.workload, signature)

    def _create(self, number: int, statics: dict[int, Any]) -> list[jax.Array]:
        with _seeded(self._secret + number):
            drawn = self.module.create_inputs(**self._options)
        arguments = list(drawn) if isinstance(drawn, tuple | list) else [drawn]
        arguments = [one.item() if isinstance(one, np.integer) else one for one in arguments]
        statics.update((index, value) for index, value in enumerate(arguments) if not hasattr(value, "shape"))
        if len(statics) == len(arguments) or not all(isinstance(x, int | float | str | None) for x in statics.values()):
            raise TypeError("create_inputs() must return a flat tuple of arrays and Python scalars")
        if any(jax.dtypes.issubdtype(one.dtype, jax.dtypes.prng_key) for one in arguments if hasattr(one, "dtype")):
            raise TypeError("create_inputs() returns a random key; return its jax.random.key_data, or what it draws")
        return [jnp.asarray(value) for index, value in enumerate(arguments) if index not in statics]


def _traced_or_eager(create: Callable[[], Any], traced: Callable[[Callable[[], Any]], Any]) -> Any:
    try:
        return traced(create)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, IndexError, TypeError):  # It looks at what it draws.
        return create()


@contextlib.contextmanager
def _seeded(secret: int) -> Iterator[None]:
    """Make `jax.random` give values that no kernel can have prepared for."""

    def reseeded(make_key: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda *arguments, **options: jax.random.fold_in(make_key(*arguments, **options), secret)

    np.random.seed(secret)
    with mock.patch.multiple(jax.random, key=reseeded(jax.random.key), PRNGKey=reseeded(jax.random.PRNGKey)):
        yield


def _seeded_numpy(secret: int) -> contextlib.AbstractContextManager[Any]:
    generator, seed = np.random.default_rng(secret), np.random.seed
    return mock.patch.multiple(np.random, default_rng=lambda *_, **__: generator, seed=lambda *_, **__: seed(secret))


def variable_inputs(inputs: Sequence[np.ndarray]) -> list[int]:
    """Those that may be varied. Integers may be indices, and an array of two values is a mask."""
    floats = [index for index, array in enumerate(inputs) if ArraySpec.of(array).is_float and array.size]
    return [index for index in floats if not _is_mask(inputs[index])]


def useful_variants(variable: Sequence[np.ndarray]) -> tuple[str, ...]:
    """Negating inputs that are about as often negative as positive would only give another draw."""
    if not variable:
        return VARIANTS[:1]
    is_balanced = all(0.4 < np.mean(array.reshape(-1)[:4096].real > 0) < 0.6 for array in variable)
    return tuple(name for name in VARIANTS if name != "negated" or not is_balanced)


def _is_mask(array: np.ndarray) -> bool:
    return len(np.unique(array.reshape(-1)[:4096])) <= 2 and len(np.unique(array)) == 2 < array.size


def varied(array: np.ndarray, variant: str, secret: int) -> np.ndarray:
    """`mixed` gives each element a secret sign and factor, and makes a constant array, such as a zero bias, vary."""
    wide = array.astype(np.result_type(np.float32, array.dtype) if np.iscomplexobj(array) else np.float32)
    if variant != "mixed":
        return (wide * {"drawn": 1, "scaled": _SCALE, "negated": -1}[variant]).astype(array.dtype)
    noise = np.random.default_rng(secret).random(array.shape, np.float32) - np.float32(0.5)
    if array.size > 1 and (wide == wide.flat[0]).all() and np.isfinite(wide.flat[0]):
        # Zero weights get the size that keeps a product's scale.
        width = abs(wide.flat[0]) or (12 / (array.size / array.shape[-1] if array.ndim > 1 else 16)) ** 0.5
        return np.asarray(wide + noise * np.float32(width), array.dtype)
    return np.asarray(wide * (np.copysign(np.float32(0.75), noise) + noise), array.dtype)
