"""A workload's inputs: drawn from a secret seed."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.named_sizes import named_sizes, resized
from maxagent.judge.protocol.task import SeededWorkload, Signature, Sizes
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.slices import QUICK_COMPILE
from maxagent.kernels.gradients import workload_with_gradients
from maxagent.sandbox.child import load_module


class WorkloadFile:
    """An imported workload. Its inputs are traced before they are drawn, since most of a large one is never needed."""

    def __init__(self, seeded: SeededWorkload) -> None:
        spec = seeded.workload
        self.module = load_module("workload", workload_with_gradients(spec.source) if spec.grad else spec.source)
        for name in ("create_inputs", "workload"):
            if not callable(getattr(self.module, name, None)):
                raise TypeError(f"it must define create_inputs() and workload(*inputs), and has no {name}")
        if spec.shape:
            self.module.CONFIG.update(spec.shape)
        takes_dtype = "dtype" in inspect.signature(self.module.create_inputs).parameters
        if spec.dtype and not takes_dtype:
            raise TypeError("--dtype needs a create_inputs() that takes `dtype`")
        self._options = {"dtype": getattr(jnp, spec.dtype or seeded.default_dtype)} if takes_dtype else {}
        self._secret = seeded.secret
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

        return (
            [
                np.asarray(one)
                for one in _traced_or_eager(pick, lambda draw: jax.jit(draw, compiler_options=QUICK_COMPILE)())
            ]
            if wanted
            else []
        )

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
