"""Everything that the judge takes from JAX's private modules, so that a new JAX release breaks one file."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np
from jax._src import callback, source_info_util, tree_util
from jax._src.core import new_jaxpr_eqn
from jax._src.lib import xla_client
from jax._src.linear_util import DebugInfo

__all__ = ["DebugInfo", "new_jaxpr_eqn"]


def is_for_tracing(tree: Any) -> bool:
    """Whether a `PyTreeDef` is of the registry that knows Pallas's transformed references. The two do not mix."""
    try:
        tree_util.treedef_tuple([tree])
    except ValueError:
        return True
    return False


def tree_node(node_data: Any, children: list[Any], for_tracing: bool) -> Any:
    registry = tree_util.tracing_registry if for_tracing else tree_util.default_registry
    return tree_util.PyTreeDef.from_node_data_and_children(registry, node_data, children)


def line_in(file_name: str, source_info: Any) -> int:
    """The innermost line of that file which led to an equation, or 0."""
    frames = source_info_util.user_frames(source_info.traceback)
    return next((frame.start_line for frame in frames if frame.file_name.endswith(file_name)), 0)


_TRACEBACK = xla_client.Traceback.get_traceback


@functools.cache
def origin(file_name: str, line: int) -> Any:
    """Source information that points at a line. JAX only makes it for running code, so some is given that address."""
    one_line = (lambda: _TRACEBACK()).__code__.replace(co_filename=file_name, co_firstlineno=line, co_name="kernel")
    return source_info_util.new_source_info().replace(traceback=types.FunctionType(one_line, globals())())


def gpu_interpreter(detect_races: bool) -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=detect_races)


@contextlib.contextmanager
def detecting_races(start_kernel: Callable[[], Any]) -> Iterator[None]:
    """Both interpreters tell each kernel's accesses to what `start_kernel` returns, in place of their own detector."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call, shared_memory
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    copies = itertools.count()

    def next_lane(memory: Any) -> int:
        # Two copies in one lane of the clock can hide a race. JAX draws lanes at random; in turn, neighbours differ.
        return int(memory.num_cores + next(copies) % (memory.vector_clock_size - memory.num_cores))

    with (
        mock.patch.object(interpret_pallas_call, "RaceDetectionState", lambda num_cores: start_kernel()),
        mock.patch.object(gpu_callbacks, "RaceDetectionState", lambda num_cores: start_kernel()),
        mock.patch.object(shared_memory.SharedMemory, "get_random_virtual_device_id", next_lane),
    ):
        yield


class TpuMemory:
    """What the TPU interpreter's unwritten memory holds. NaN alone would lose every comparison, and so go unseen.

    `garbage` may change between runs of one compiled program: 0 is NaN, 1 is huge, and 2 is hugely negative. Integers
    are huge, then the least there is, then zero.
    """

    garbage = 0

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        from jax._src.pallas.mosaic.interpret import utils

        def call(*operands: Any, callback: Any, **_: Any) -> Any:
            # It calls back for every load and store. Wrapping each index in a JAX array would double its time.
            arrays = list(map(np.array, operands))
            if self.garbage and _is_allocation(callback):
                arrays[-1] = self._refilled(arrays[-1])
            return tree_util.tree_map(np.asarray, callback(*arrays))

        def unwritten(dtype: Any, kind: str, usual: Any = utils.get_uninitialized_value) -> Any:
            return _odd_integer(dtype) if kind == "nan" and np.dtype(dtype).kind in "iu" else usual(dtype, kind)

        def to_range(transforms: Any, usual: Any = utils.to_range) -> Any:
            # NumPy would count from the end, and a chip does not.
            place = usual(transforms)
            if any((getattr(part, "start", part) or 0) < 0 for part in place):
                raise IndexError(f"Out-of-bounds access before the start of a buffer: {place}")
            return place

        with (
            mock.patch.object(utils, "to_range", to_range),
            mock.patch.object(callback, "io_callback_impl", call),
            mock.patch.object(utils, "get_uninitialized_value", unwritten),
            _masked_stores_in_bounds(),
        ):
            yield

    def _refilled(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind in "iu" and (array == _odd_integer(array.dtype)).all():
            return np.full_like(array, np.iinfo(array.dtype).min if self.garbage == 1 else 0)
        # An input that is padded to whole blocks ends in NaN too.
        if jnp.issubdtype(array.dtype, jnp.floating) and array.size and np.isnan(array.flat[-1]):
            huge = np.array(float(jnp.finfo(array.dtype).max) * (1 if self.garbage == 1 else -1), array.dtype)
            return np.where(np.isnan(array), huge, array)
        return array


class CpuMemory:
    """What unwritten memory, and the part of a block that overhangs its array, hold where Pallas runs through XLA.

    A program that is compiled `with_garbage` finds huge numbers there, with the `sign` that is set when it runs.
    """

    sign = 1

    def with_garbage(self) -> contextlib.AbstractContextManager[Any]:
        from jax._src.pallas import primitives

        def unwritten(shape: Any, dtype: Any, usual: Any = primitives.uninitialized_value) -> Any:
            is_float = jnp.issubdtype(dtype, jnp.floating)
            if not is_float and dtype not in (np.int8, np.uint8, np.int32, np.uint32):  # Semaphores are int16.
                return usual(shape, dtype)
            limits = (jnp.finfo if is_float else jnp.iinfo)(dtype)
            huge, least = np.array(limits.max, dtype), np.array(limits.min, dtype)
            return jnp.full(shape, callback.pure_callback(lambda: huge if self.sign > 0 else least, huge), dtype)

        return mock.patch.object(primitives, "uninitialized_value", unwritten)


def _masked_stores_in_bounds() -> contextlib.AbstractContextManager[Any]:
    """JAX 0.10 holds every axis's length against the first axis, and so calls a tall masked store out of bounds."""
    from jax._src.pallas.mosaic.interpret.shared_memory import SharedMemory

    usual: Any = SharedMemory.swap_buffer_content

    def swap(memory: Any, key: Any, place: Any, value: Any, mask: Any, core: int, **options: Any) -> Any:
        old = None if mask is None else memory.get_buffer_content(key, place, core, increment_clock=False)[0]
        if old is not None and old.shape == value.shape:
            value, mask = np.where(mask, value, old), None
        elif mask is None and any(
            _passes(part, length) for part, length in zip(place, memory.mem[key].shape, strict=False)
        ):
            raise IndexError(f"Out-of-bounds write: {place} of a buffer of shape {memory.mem[key].shape}")
        return usual(memory, key, place, value, mask, core, **options)

    return mock.patch.object(SharedMemory, "swap_buffer_content", swap)


def _passes(part: slice | int, length: int) -> bool:
    """Whether a slice starts inside an axis and ends outside it, on which JAX's interpreter fails an assertion."""
    return isinstance(part, slice) and max(range(part.start, part.stop, part.step or 1)[-1:], default=0) >= length


def _odd_integer(dtype: Any) -> int:
    """Unlike the largest, it is no value that a kernel would fill an array with itself."""
    return int(np.iinfo(dtype).max) - 12


def _is_allocation(function: Any) -> bool:
    inner = getattr(function, "callback_func", function)
    return getattr(getattr(inner, "func", inner), "__name__", "") == "_allocate_buffer"


def warm_up() -> None:
    """Import what Pallas otherwise imports on first use, for the sake of processes forked from this one."""
    import jax._src.pallas.mosaic.interpret.interpret_pallas_call
    import jax._src.pallas.mosaic.pallas_call_registration
    import jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call
    import jax._src.pallas.mosaic_gpu.pallas_call_registration  # noqa: F401
