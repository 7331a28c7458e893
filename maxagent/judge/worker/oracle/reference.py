"""Running a workload's reference at one shape: as the chip would, and at a higher precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from maxagent.judge.protocol.arrays import ArraySpec
from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.protocol.task import Platform, Signature
from maxagent.judge.worker.analysis.summary import summarise
from maxagent.judge.worker.inputs import mask_fills, rounding
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs, rewrites

Arrays = list[np.ndarray]

# By default XLA runs independent operations side by side, and an unrolled loop then holds all its temporaries at once.
_IN_ORDER = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
_NO_EXCESS_PRECISION = {"xla_allow_excess_precision": False}
_OPTIONS = _IN_ORDER | QUICK_COMPILE
_jit = functools.partial(jax.jit, compiler_options=_OPTIONS)


class Reference:
    """The reference at the shape to which `file` is set. Raises `ValueError` unless that gives `signature`."""

    def __init__(self, file: WorkloadFile, signature: Signature, platform: Platform) -> None:
        self.signature = signature
        self.traced = traced = file.trace(signature)
        _require_signature(file, traced, signature)
        self.flops = summarise(traced).flops
        self.longest_sum = rounding.longest_sum(traced)
        self.quantises = any(map(_is_quantising, jaxprs.all_equations(traced.jaxpr)))
        self.has_narrow_products = any(map(_is_narrow_product, jaxprs.all_equations(traced.jaxpr)))
        self._file = file
        self._needs_64_bits = _needs_64_bits(traced, signature, platform)

        on_chip = rewrites.as_on_chip(traced, platform.matmul_mantissa_bits)
        on_cpu = _on_cpu(on_chip)
        self._as_on_chip = self._with_infinite_fills = _jit(on_cpu)
        self._with_every_rounding = _jit(on_cpu, compiler_options=_OPTIONS | _NO_EXCESS_PRECISION)
        if mask_fills.fills_in(traced):
            self._with_infinite_fills = _jit(_on_cpu(mask_fills.with_infinite_fills(on_chip)))
        # This one is traced afresh for the dtypes that it is given.
        function = jaxprs.over_arrays(file.reference, signature.static_inputs)
        self._at_any_precision = _jit(lambda *inputs: _on_cpu(jax.make_jaxpr(function)(*inputs))(*inputs))

    def draw(self, number: int) -> Arrays:
        """Draw the inputs, and cut them to this shape. Each `number` gives another draw."""
        specs = self.signature.inputs
        drawn = zip(self._file.draw(range(len(specs)), number), specs, strict=True)
        arrays = [np.asarray(array[tuple(map(slice, spec.shape))], order="C") for array, spec in drawn]
        if [ArraySpec.of(array) for array in arrays] != specs:
            raise ValueError("create_inputs() does not follow the reduced sizes")
        return arrays

    def run_as_on_chip(self, inputs: Arrays) -> Arrays:
        """The outputs in the workload's own dtypes, with products rounded as the chip rounds them."""
        return [np.asarray(output) for output in self._as_on_chip(*inputs)]

    def run_with_every_rounding(self, inputs: Arrays) -> Arrays:
        """The outputs if every value is rounded to its dtype. XLA otherwise keeps float32 between operations."""
        return [np.asarray(output) for output in self._with_every_rounding(*inputs)]

    def run_with_infinite_fills(self, inputs: Arrays) -> Arrays:
        """The outputs if every mask's fill were infinite, so that a row that is masked throughout shows as NaN."""
        outputs = self._with_infinite_fills(*map(mask_fills.with_infinite_values, inputs))
        return [np.asarray(output) for output in outputs]

    def run_precisely(self, inputs: Arrays, nudge: Callable[[int, np.ndarray], np.ndarray] | None = None) -> Arrays:
        """The outputs at a higher precision. `nudge` gets each input's position and widened array, and may move it."""
        try:
            with jax.enable_x64(self._needs_64_bits):
                widened = map(self._widen, inputs)
                arguments = [nudge(index, array) if nudge else array for index, array in enumerate(widened)]
                return [self._widen(output) for output in self._at_any_precision(*arguments)]
        except (TypeError, ValueError):  # The reference names its dtypes, so its own result is the best there is.
            return [self._widen(output) for output in self._at_any_precision(*inputs)]

    def _widen(self, array: Any) -> np.ndarray:
        if not ArraySpec.of(array).is_float:
            return np.asarray(array)
        if np.iscomplexobj(array):
            return np.asarray(array, np.complex128 if self._needs_64_bits else np.complex64)
        return np.asarray(array, np.float64 if self._needs_64_bits else np.float32)


def epsilon_of(specs: list[ArraySpec]) -> float:
    """The machine epsilon of the narrowest float, or 0. Those of 8 bits are left out, as they are widened for use."""
    floats = [spec.numpy_dtype for spec in specs if spec.is_float]
    return max((float(jnp.finfo(dtype).eps) for dtype in floats if dtype.itemsize > 1), default=0.0)


def _require_signature(file: WorkloadFile, traced: ClosedJaxpr, signature: Signature) -> None:
    if jaxprs.output_specs(traced) != signature.outputs:
        raise ValueError("the reference's outputs do not follow the reduced sizes")
    whole_numbers = {position: value for position, value in signature.static_inputs.items() if type(value) is int}
    created = file.arguments().static_inputs if whole_numbers else {}
    for position, value in whole_numbers.items():
        if created.get(position) != value:
            raise ValueError(f"input {position} of create_inputs() does not follow the reduced sizes")


def _needs_64_bits(traced: ClosedJaxpr, signature: Signature, platform: Platform) -> bool:
    """Whether a higher precision than the workload's own means float64, and not float32."""
    equations = list(jaxprs.all_equations(traced.jaxpr))
    if any(equation.primitive.name == "random_bits" for equation in equations):
        return False  # The reference would draw other numbers.
    if platform.matmul_mantissa_bits and any(map(rewrites.is_rounding_product, equations)):
        return False  # The chip's products lose far more than float32 does.
    return epsilon_of([*signature.inputs, *signature.outputs]) <= float(jnp.finfo(jnp.float32).eps)


def _on_cpu(traced: ClosedJaxpr) -> Callable[..., Any]:
    """A function that runs the program here, even if the reference is itself a Pallas kernel."""
    traced = rewrites.with_sparse_groups(traced)
    return rewrites.with_kernels(traced, lambda kernel: rewrites.with_params(kernel, interpret=True))


def _is_narrow_product(equation: jaxprs.JaxprEqn) -> bool:
    if not rewrites.is_rounding_product(equation):
        return False
    result = ArraySpec.of(equation.outvars[0].aval)
    return result.is_float and result.numpy_dtype.itemsize < 4


def _is_quantising(equation: jaxprs.JaxprEqn) -> bool:
    """Whether it converts floats to integers."""
    if equation.primitive.name != "convert_element_type":
        return False
    return jaxprs.is_integral(equation.outvars[0]) and not jaxprs.is_integral(equation.invars[0])
