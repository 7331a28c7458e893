"""Teaches JAX's interpreter for Mosaic GPU what JAX's own kernels use, and it lacks. It needs JAX's private modules."""

import functools
from typing import Any

import jax
import numpy as np
from jax._src.pallas.mosaic.interpret.utils import to_range
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.pallas.mosaic_gpu.interpret.jaxpr_interpret import JaxprInterpreter
from jax._src.state.primitives import get_p

_TF32_BITS = np.uint32(0xFFFFE000)  # The sign, the exponent and 10 bits of the mantissa.


@functools.cache
def extend() -> None:
    """Add layouts, `plgpu.load`, and a `wgmma` with a transposed factor or with its left one in registers.

    It holds for the rest of the process, since under `jax.jit` a kernel is interpreted long after it was called.
    """
    interpreter: Any = JaxprInterpreter
    callbacks: Any = gpu_callbacks
    if jax.__version_info__ >= (0, 12):  # It has all of those, but multiplies float32 too exactly.
        callbacks.wgmma = _wgmma_by_accesses
        return
    interpret = interpreter.interpret

    def interpret_without_layouts(self: Any, jaxpr: Any, *arguments: Any) -> Any:
        return interpret(self, jaxpr.replace(eqns=list(map(_without_layout, jaxpr.eqns))), *arguments)

    interpreter.interpret = interpret_without_layouts
    callbacks.wgmma = _wgmma


def _without_layout(equation: Any) -> Any:
    """A layout only places values in registers, so it changes none."""
    if equation.primitive.name == "layout_cast":
        return equation.replace(primitive=jax.lax.copy_p, params={})
    if equation.primitive.name == "load":
        return equation.replace(primitive=get_p, params={"tree": equation.params["tree"]})
    return equation


def _wgmma(*, token: Any, device_id: Any, thread_id: Any, acc_dtype: Any, **operands: Any) -> Any:
    """Add `a @ b` to `acc`. For each of the three, `operands` has the key of its buffer and its transforms."""
    memory: Any = gpu_callbacks._get_shared_memory()
    thread = memory.get_global_thread_id(int(device_id), int(thread_id))

    def locate(name: str) -> tuple[Any, Any, bool]:
        transforms = gpu_callbacks._remove_noop_transforms(operands[f"{name}_transforms"])
        is_transposed = bool(transforms) and getattr(transforms[-1], "permutation", None) == (1, 0)
        indexers = jax.tree.map(int, transforms[:-1] if is_transposed else transforms)
        key = gpu_callbacks.HostAllocationKey.from_array(operands[f"{name}_allocation_key_as_array"])
        return key, to_range(indexers), is_transposed

    def read(name: str) -> np.ndarray:
        given = operands[f"{name}_allocation_key_as_array"]
        if given.ndim == 2:  # It is no key, but a factor in registers.
            return np.asarray(given)
        key, index, is_transposed = locate(name)
        content: Any = memory.get_buffer_content(key, index, thread)[0]
        return np.asarray(content.T if is_transposed else content)

    left, right = (_as_tensor_cores_read(read(name)).astype(acc_dtype) for name in "ab")
    key, index, _ = locate("acc")
    memory.store_buffer_content(key, index, read("acc") + left @ right, thread)
    return token


def _wgmma_by_accesses(*, token: Any, thread: Any, a_is_value: bool = False, **operands: Any) -> Any:
    """`_wgmma` for JAX 0.12, whose memory applies an operand's transforms itself."""
    memory: Any = gpu_callbacks._get_shared_memory()

    def locate(name: str) -> tuple[Any, Any]:
        key = gpu_callbacks.HostAllocationKey.from_array(operands[f"{name}_allocation_key_as_array"])
        return key, memory.access(key, jax.tree.map(int, operands[f"{name}_transforms"]))

    def read(name: str) -> np.ndarray:
        if name == "a" and a_is_value:
            return np.asarray(operands["a_allocation_key_as_array"])
        return np.asarray(memory.get_buffer_content(*locate(name), thread)[0])

    total = read("acc")
    left, right = (_as_tensor_cores_read(read(name)).astype(total.dtype) for name in "ab")
    memory.store_buffer_content(*locate("acc"), total + left @ right, thread)
    return token


def _as_tensor_cores_read(factor: np.ndarray) -> np.ndarray:
    """They take float32 as TF32, and ignore its other bits."""
    return (factor.view(np.uint32) & _TF32_BITS).view(np.float32) if factor.dtype == np.float32 else factor
