"""Importing a workload file, and drawing its inputs from a secret seed."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.named_sizes import named_sizes, resized
from maxagent.judge.protocol.task import SeededWorkload, Signature, Sizes
from maxagent.judge.worker.inputs import pytrees
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.jaxpr.untimed import compiling_quickly
from maxagent.judge.worker.user_modules import import_source
from maxagent.kernels.gradients import workload_with_gradients

# What tracing raises when `create_inputs` looks at the values that it draws. It is then run without tracing.
_NEEDS_VALUES = jax.errors.JAXTypeError, jax.errors.JAXIndexError, IndexError, TypeError
_SMALL_DRAW = 2**20  # Up to so many elements, optimising a draw takes longer than it saves.


class WorkloadFile:
    """An imported workload. Its inputs are traced before they are drawn, since most of a large one is never needed.

    If the inputs are pytrees, the module's `workload` also takes their leaves, and all methods here deal in those.
    """

    def __init__(self, seeded: SeededWorkload) -> None:
        spec = seeded.workload
        self.module = import_source("workload", workload_with_gradients(spec.source) if spec.grad else spec.source)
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
        self._full_sizes = named_sizes(self.module)
        self._structures: list[PyTreeDef | None] = [None] if seeded.has_flat_inputs else []
        if not self._structures:
            self.arguments()
        for name in ("workload", "_forward") if spec.grad else ("workload",):
            setattr(self.module, name, pytrees.over_leaves(getattr(self.module, name), self.structure))

    @property
    def structure(self) -> PyTreeDef | None:
        """The structure of the inputs at the full shape, or None if they are flat."""
        return self._structures[0]

    @property
    def reference(self) -> Callable[..., Any]:
        """The module's `workload` as a function of the leaves, even if it has been defined again."""
        return pytrees.over_leaves(self.module.workload, self.structure)

    def at(self, sizes: Sizes) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the file's named sizes have these values."""
        return resized(self.module, sizes, self._full_sizes)

    def arguments(self) -> Signature:
        """Return the signature of the inputs, without drawing them if that can be avoided. It has no outputs."""
        static_inputs: dict[int, Any] = {}

        def create_arrays() -> list[jax.Array]:
            arrays, scalars = self._create_inputs(0)
            static_inputs.update(scalars)  # `eval_shape` could not return them as they are.
            return arrays

        try:
            arrays = jax.eval_shape(create_arrays)
        except _NEEDS_VALUES:
            arrays = create_arrays()
        return Signature(inputs=[ArraySpec.of(array) for array in arrays], static_inputs=static_inputs, outputs=[])

    def draw(self, wanted: Sequence[int], number: int = 0) -> list[np.ndarray]:
        """Return the arrays at the positions `wanted`. Each `number` gives another draw."""
        if not wanted:
            return []
        # NumPy's generators often fix a routing, so that times can be compared. That is safe if floats vary anyway.
        reseeds_numpy = not any(spec.is_float for spec in self.arguments().inputs)

        def create_wanted() -> list[jax.Array]:
            with _seeded_numpy(self._secret + number) if reseeds_numpy else contextlib.nullcontext():
                arrays, _ = self._create_inputs(number)
            return [arrays[index] for index in wanted]

        with compiling_quickly(_SMALL_DRAW):
            try:
                arrays = jax.jit(create_wanted)()  # XLA drops what is not wanted.
            except _NEEDS_VALUES:
                arrays = create_wanted()
        return [np.asarray(array) for array in arrays]

    def trace(self, signature: Signature) -> ClosedJaxpr:
        """Trace the reference."""
        return jaxprs.trace(self.reference, signature)

    def _create_inputs(self, number: int) -> tuple[list[jax.Array], dict[int, Any]]:
        """Call the file's `create_inputs`. Return its arrays, and its Python scalars by their position."""
        with _seeded(self._secret + number):
            drawn = self.module.create_inputs(**self._options)
        arguments, structure = pytrees.flatten(drawn if isinstance(drawn, tuple | list) else [drawn])
        self._structures = self._structures or [structure]
        if structure != self.structure:  # As when a dataclass has a size among its static fields.
            raise ValueError("create_inputs() must return inputs of the same structure every time")
        arguments = [value.item() if isinstance(value, np.integer) else value for value in arguments]
        arrays = [value for value in arguments if hasattr(value, "shape")]
        scalars = {position: value for position, value in enumerate(arguments) if not hasattr(value, "shape")}
        for value in scalars.values():
            if not isinstance(value, int | float | str | None):
                raise TypeError(
                    f"create_inputs() returns a {type(value).__name__}, which is no array, Python scalar or pytree; "
                    "register a dataclass with jax.tree_util.register_dataclass"
                )
        if not arrays:
            raise TypeError("create_inputs() must return at least one array")
        if any(map(_is_random_key, arrays)):
            raise TypeError("create_inputs() returns a random key; return its jax.random.key_data, or what it draws")
        return [jnp.asarray(array) for array in arrays], scalars


def _is_random_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


@contextlib.contextmanager
def _seeded(secret: int) -> Iterator[None]:
    """Make `jax.random` give values that no kernel can have prepared for."""

    def reseeded(make_key: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda *arguments, **options: jax.random.fold_in(make_key(*arguments, **options), secret)

    np.random.seed(secret)
    with mock.patch.multiple(jax.random, key=reseeded(jax.random.key), PRNGKey=reseeded(jax.random.PRNGKey)):
        yield


def _seeded_numpy(secret: int) -> contextlib.AbstractContextManager[Any]:
    """Make NumPy ignore the seeds that a workload gives it."""
    generator, seed = np.random.default_rng(secret), np.random.seed
    return mock.patch.multiple(np.random, default_rng=lambda *_, **__: generator, seed=lambda *_, **__: seed(secret))
