"""What the judge takes from JAX's private modules, but for `emitted/gpu_interpreter.py`, which exports hold too."""

import contextlib
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback, compiler, source_info_util, state, tree_util
from jax._src.core import new_jaxpr_eqn
from jax._src.lib import xla_client
from jax._src.linear_util import DebugInfo

from maxagent.judge.protocol.files import is_kernel_file

__all__ = ["DebugInfo", "new_jaxpr_eqn"]


def is_for_tracing(tree: Any) -> bool:
    """Whether a `PyTreeDef` belongs to the registry that knows Pallas's transformed references.

    JAX has two registries, and refuses to mix their trees. That refusal is the only way to tell them apart.
    """
    try:
        tree_util.treedef_tuple([tree])
    except ValueError:
        return True
    return False


def tree_node(node_data: Any, children: list[Any], for_tracing: bool) -> Any:
    """Build a `PyTreeDef` in the registry that `is_for_tracing` reported."""
    registry = tree_util.tracing_registry if for_tracing else tree_util.default_registry
    return tree_util.PyTreeDef.from_node_data_and_children(registry, node_data, children)


def kernel_line(source_info: Any) -> int:
    """Return the innermost line of the candidate's file which led to an equation, or 0 if none did."""
    frames = source_info_util.user_frames(source_info.traceback)
    return next((frame.start_line for frame in frames if is_kernel_file(frame.file_name)), 0)


_CURRENT_TRACEBACK = xla_client.Traceback.get_traceback


@functools.cache
def origin(file_name: str, line: int) -> Any:
    """Return source information that points at a line of a file.

    JAX makes it only for running code, so this runs a function whose code object claims to be at that line.
    """
    code = (lambda: _CURRENT_TRACEBACK()).__code__.replace(co_filename=file_name, co_firstlineno=line, co_name="kernel")
    traceback = types.FunctionType(code, globals())()
    return source_info_util.new_source_info().replace(traceback=traceback)


def with_cpu_compiler_options(options_for: Callable[[str], dict[str, Any]]) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which each program for the CPU is compiled with the options that its StableHLO is given."""
    jax_compile = compiler.backend_compile_and_load

    def compile_program(backend: Any, module: Any, devices: Any, options: Any, *others: Any) -> Any:
        if backend.platform == "cpu":
            chosen = options_for(module.operation.get_asm(large_elements_limit=0))
            options.env_option_overrides = list((chosen | dict(options.env_option_overrides)).items())
        return jax_compile(backend, module, devices, options, *others)

    return mock.patch.object(compiler, "backend_compile_and_load", compile_program)


def gpu_interpreter(detect_races: bool) -> Any:
    """Return the value of a `pallas_call`'s `interpret` that selects the Mosaic GPU interpreter."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    from maxagent.judge.emitted.gpu_interpreter import extend

    extend()
    return InterpretGPUParams(detect_races=detect_races)


def wgmma_shapes(wgmma: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the parts of its accumulator and its two factors that a `plgpu.wgmma` works on."""
    avals = [operand.aval for operand in wgmma.invars]
    leaves, shapes = iter(avals[3:]), []
    for aval, name in zip(avals, ("acc", "a", "b"), strict=False):
        tree = wgmma.params[f"{name}_transforms_tree"]
        transforms = tree.unflatten(list(itertools.islice(leaves, tree.num_leaves))) if tree else ()
        part: Any = state.transform_type(transforms, aval)
        shapes.append(part.shape)
    return shapes


@contextlib.contextmanager
def detecting_races(detector: Any) -> Iterator[None]:
    """Make both interpreters report each access to a `RaceDetector`, where they would ask JAX's own."""
    from jax._src.pallas.mosaic.interpret import shared_memory
    from jax._src.pallas.mosaic.interpret.race_detection_state import RaceDetectionState

    copy_numbers = itertools.count()

    def reporting(method: str) -> contextlib.AbstractContextManager[Any]:
        names = list(inspect.signature(getattr(RaceDetectionState, method)).parameters)

        def report(*positional: Any, **keywords: Any) -> None:
            given = dict(zip(names, positional, strict=False), **keywords)
            clock = getattr(given["clock"], "clock", given["clock"])  # JAX 0.12 wraps the array.
            kernel = given["self"]  # JAX makes a detector for each kernel.
            getattr(detector, method)(kernel, clock, given["buffer_key"], given["rnge"], given.get("source_info"))

        return mock.patch.object(RaceDetectionState, method, report)

    def next_clock_entry(memory: Any) -> int:
        # Two copies that share an entry of the vector clock can hide a race. JAX draws entries at random. Taking them
        # in rotation ensures that neighbouring copies differ.
        entries_for_copies = memory.vector_clock_size - memory.num_cores
        return int(memory.num_cores + next(copy_numbers) % entries_for_copies)

    with (
        reporting("check_read"),
        reporting("check_write"),
        mock.patch.object(shared_memory.SharedMemory, "get_random_virtual_device_id", next_clock_entry),
    ):
        yield


class TpuMemory:
    """Controls what unwritten memory holds in the TPU interpreter. NaN alone would lose every comparison, unseen.

    `garbage` may change between runs of one compiled program. With 0, floats are NaN and integers are huge. With 1,
    floats are the largest there is and integers the least. With 2, floats are the least and integers are zero.
    """

    garbage = 0

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        """Patch the interpreter to use this memory, and to treat accesses out of bounds as a chip does."""
        from jax._src.pallas.mosaic.interpret import utils

        jax_uninitialized_value, jax_to_range = utils.get_uninitialized_value, utils.to_range

        def call_back(*operands: Any, callback: Any, **_: Any) -> Any:
            # The interpreter calls back for every load and store. JAX's own wrapping of each index doubles its time.
            arrays = list(map(np.array, operands))
            if self.garbage and _is_allocation(callback):
                arrays[-1] = self._refilled(arrays[-1])
            return tree_util.tree_map(np.asarray, callback(*arrays))

        def uninitialized_value(dtype: Any, mode: Any) -> Any:
            if mode == "nan" and np.dtype(dtype).kind in "iu":
                return _unwritten_integer(dtype)
            return jax_uninitialized_value(dtype, mode)

        def to_range(transforms: Any) -> Any:
            return _within_buffer(jax_to_range(transforms))

        with (
            mock.patch.object(utils, "to_range", to_range),
            mock.patch.object(callback, "io_callback_impl", call_back),
            mock.patch.object(utils, "get_uninitialized_value", uninitialized_value),
            _with_sound_store_checks(),
            _with_gpu_accesses(),
        ):
            yield

    def _refilled(self, array: np.ndarray) -> np.ndarray:
        """Replace the first kind of garbage in a new buffer by the kind that is now chosen."""
        if array.dtype.kind in "iu" and (array == _unwritten_integer(array.dtype)).all():
            return np.full_like(array, np.iinfo(array.dtype).min if self.garbage == 1 else 0)
        # An input that is padded to whole blocks ends in NaN too.
        if jnp.issubdtype(array.dtype, jnp.floating) and array.size and np.isnan(array.flat[-1]):
            largest = float(jnp.finfo(array.dtype).max)
            fill = np.array(largest if self.garbage == 1 else -largest, array.dtype)
            return np.where(np.isnan(array), fill, array)
        return array


class CpuMemory:
    """Controls what unwritten memory, and a block's part beyond its array, hold where Pallas runs through XLA.

    A program that is compiled `with_garbage` finds huge numbers there, with the `sign` that is set when it runs.
    """

    sign = 1

    def with_garbage(self) -> contextlib.AbstractContextManager[Any]:
        from jax._src.pallas import primitives

        jax_uninitialized_value = primitives.uninitialized_value

        def uninitialized_value(shape: Any, dtype: Any) -> Any:
            is_float = jnp.issubdtype(dtype, jnp.floating)
            if not is_float and dtype not in (np.int8, np.uint8, np.int32, np.uint32):  # Semaphores are int16.
                return jax_uninitialized_value(shape, dtype)
            limits: Any = jnp.finfo(dtype) if is_float else jnp.iinfo(dtype)
            largest, least = np.array(limits.max, dtype), np.array(limits.min, dtype)
            return jnp.full(shape, callback.pure_callback(lambda: largest if self.sign > 0 else least, largest), dtype)

        return mock.patch.object(primitives, "uninitialized_value", uninitialized_value)


def _within_buffer(index: Any) -> Any:
    """NumPy would count a negative index from the end, and a chip does not."""
    starts: list[Any] = [getattr(part, "start", part) or 0 for part in index]
    if any(start < 0 for start in starts):
        raise IndexError(f"Out-of-bounds access before the start of a buffer: {index}")
    return index


@contextlib.contextmanager
def _with_gpu_accesses() -> Iterator[None]:
    """JAX 0.12's GPU interpreter finds its ranges in another way, and takes no NumPy array for a thread's place."""
    from jax._src.pallas.mosaic.interpret import utils
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    jax_to_access = getattr(utils, "to_access", None)
    if jax_to_access is None:
        yield
        return

    def to_access(transforms: Any, shape: Any) -> Any:
        access = jax_to_access(transforms, shape)
        _within_buffer(access.range)
        return access

    def to_int(place: Any) -> Any:
        return place if isinstance(place, jax.core.Tracer) else int(place)

    with mock.patch.object(utils, "to_access", to_access), mock.patch.object(shared_memory, "_to_int", to_int):
        yield


def _with_sound_store_checks() -> contextlib.AbstractContextManager[Any]:
    """Work around two faults in how JAX's TPU interpreter checks the bounds of a store.

    It holds every axis's length against the first axis, and so calls a tall masked store out of bounds. And it fails
    an assertion on a plain store that starts inside a buffer and ends outside it.
    """
    from jax._src.pallas.mosaic.interpret.shared_memory import SharedMemory

    jax_swap: Any = SharedMemory.swap_buffer_content

    def swap(memory: Any, key: Any, index: Any, value: Any, mask: Any, core: Any, **options: Any) -> Any:
        if mask is None:
            shape = memory.mem[key].shape
            if any(_ends_outside(part, length) for part, length in zip(index, shape, strict=False)):
                raise IndexError(f"Out-of-bounds write: {index} of a buffer of shape {shape}")
        else:
            old = memory.get_buffer_content(key, index, core, increment_clock=False)[0]
            if old is not None and old.shape == value.shape:  # It is in bounds, so it can become a plain store.
                value, mask = np.where(mask, value, old), None
        return jax_swap(memory, key, index, value, mask, core, **options)

    return mock.patch.object(SharedMemory, "swap_buffer_content", swap)


def _ends_outside(part: slice | int, length: int) -> bool:
    if not isinstance(part, slice):
        return False
    positions = range(part.start, part.stop, part.step or 1)
    last = positions[-1] if positions else 0
    return last >= length


def _unwritten_integer(dtype: Any) -> int:
    """Return a huge integer that, unlike the largest, no kernel would fill an array with itself."""
    return int(np.iinfo(dtype).max) - 12


def _is_allocation(function: Any) -> bool:
    """Whether a callback of the interpreter's is the one that allocates a buffer."""
    maybe_partial = getattr(function, "callback_func", function)
    plain = getattr(maybe_partial, "func", maybe_partial)
    return getattr(plain, "__name__", "") == "_allocate_buffer"


def import_interpreters() -> None:
    """Import what `detecting_races` needs, for the sake of processes forked from this one."""
    import jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call  # noqa: F401
