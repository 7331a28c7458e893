"""The children that run a workload's reference. No candidate is ever imported here."""

import contextlib
import inspect
import math
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from maxagent.judge.arrays import INPUT_VARIANTS, ArraySpec, variant_inputs, write_arrays
from maxagent.judge.compare import find_difference, tolerance_from
from maxagent.judge.task import Expectation, ExpectedOutput, Task
from maxagent.judge.tracing import jaxprs
from maxagent.judge.tracing.summary import summarise
from maxagent.kernels.workload import Workload
from maxagent.sandbox.child import load_module

# Past this typical error the reference itself is mostly rounding noise, and agreeing with it proves nothing.
_LOOSEST_TOLERANCE = 0.5
_FEW_ELEMENTS = 64


def load_reference(workload: Workload) -> ModuleType:
    module = load_module("workload", workload.source)
    for name in ("create_inputs", "workload"):
        if not callable(getattr(module, name, None)):
            raise TypeError(f"it must define create_inputs() and workload(*inputs), and has no {name}")
    if workload.shape:
        module.CONFIG.update(workload.shape)
    return module


def reference_function(workload: dict[str, Any], task: Task) -> Callable[..., list[Any]]:
    return jaxprs.over_arrays(load_reference(Workload(**workload)).workload, task.static_inputs)


def describe(workload: dict[str, Any], default_dtype: str) -> dict[str, Any]:
    """Draw the inputs into the scratch folder, and return the `Task`."""
    module = load_reference(Workload(**workload))
    arguments = _draw_inputs(module, workload["dtype"], default_dtype)
    static = {index: value for index, value in enumerate(arguments) if not hasattr(value, "shape")}
    arrays = [jnp.asarray(value) for index, value in enumerate(arguments) if index not in static]
    if not arrays or not all(isinstance(value, int | float | str | None) for value in static.values()):
        raise TypeError("create_inputs() must return a flat tuple of arrays and Python scalars")
    write_arrays(Path(), "input", arrays)

    function, inputs = jaxprs.over_arrays(module.workload, static), [ArraySpec.of(array) for array in arrays]
    traced = jaxprs.trace(function, inputs)
    outputs = jaxprs.output_specs(traced)
    if not outputs:
        raise TypeError("workload() must return at least one array")
    counts_itself = hasattr(module, "get_flops")
    return Task(
        inputs=inputs,
        static_inputs=static,
        outputs=outputs,
        flops=float(module.get_flops()) if counts_itself else summarise(traced).flops,
        flops_source="get_flops" if counts_itself else "jaxpr",
        smaller_sizes=_smaller_sizes(function, inputs, traced),
        mixed_sizes=sorted(_mixed_sizes(traced)),
        inputs_folder=Path.cwd(),
    ).model_dump(mode="json")


def _draw_inputs(module: ModuleType, asked_dtype: str | None, default_dtype: str) -> list[Any]:
    takes_dtype = "dtype" in inspect.signature(module.create_inputs).parameters
    if asked_dtype and not takes_dtype:
        raise TypeError("--dtype needs a create_inputs() that takes `dtype`")
    with _secret_seed():
        drawn = module.create_inputs(**({"dtype": getattr(jnp, asked_dtype or default_dtype)} if takes_dtype else {}))
    return list(drawn) if isinstance(drawn, tuple | list) else [drawn]


@contextlib.contextmanager
def _secret_seed() -> Iterator[None]:
    """Make `jax.random` give values that no kernel can have prepared for."""
    secret = secrets.randbits(31)

    def reseeded(make_key: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda *arguments, **options: jax.random.fold_in(make_key(*arguments, **options), secret)

    with mock.patch.multiple(jax.random, key=reseeded(jax.random.key), PRNGKey=reseeded(jax.random.PRNGKey)):
        yield


def _smaller_sizes(function: Callable[..., Any], inputs: list[ArraySpec], full: ClosedJaxpr) -> dict[int, list[int]]:
    if any(not spec.is_float and spec.dtype != "bool" for spec in inputs):
        return {}  # Integers may be indices or lengths, which a cut would leave pointing outside their arrays.
    mixed = _mixed_sizes(full)

    def accepts(size: int, smaller: int) -> bool:
        try:
            traced = jaxprs.trace(function, [spec.resized({size: smaller}) for spec in inputs])
        except Exception:
            return False
        # A window or a segment length has no effect on an axis that is not well longer than it.
        fixed = _integer_constants(traced) & _integer_constants(full) if size in mixed else set()
        if any(smaller < 2 * constant and constant < size for constant in fixed):
            return False
        return jaxprs.output_specs(traced) == [spec.resized({size: smaller}) for spec in jaxprs.output_specs(full)]

    sizes = {size for spec in inputs for size in spec.shape}
    return {size: [part for part in _proper_divisors(size) if accepts(size, part)] for size in sizes}


def _integer_constants(traced: ClosedJaxpr) -> set[int]:
    operands = (operand for equation in jaxprs.all_equations(traced.jaxpr) for operand in equation.invars)
    values = (np.asarray(operand.val) for operand in operands if isinstance(operand, Literal))
    return {abs(int(value)) for value in values if value.ndim == 0 and value.dtype.kind in "iu"}


def _mixed_sizes(traced: ClosedJaxpr) -> set[int]:
    """Those of axes along which the reference sums, counts or scans. The other axes are batches."""
    sizes: set[int] = set()
    for equation in jaxprs.all_equations(traced.jaxpr):
        params = equation.params
        shape = params["shape"] if equation.primitive.name == "iota" else ()
        shape = shape or next((getattr(operand.aval, "shape", ()) for operand in equation.invars), ())
        axes = [*params.get("axes", ()), *(params[name] for name in ("axis", "dimension") if name in params)]
        if equation.primitive.name == "dot_general":
            axes += params["dimension_numbers"][0][0]
        sizes.update(shape[axis] for axis in axes if isinstance(axis, int) and axis < len(shape))
    return sizes


def _proper_divisors(number: int) -> list[int]:
    """Largest first."""
    small = [factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)}, reverse=True)


def expect(workload: dict[str, Any], task: dict[str, Any], sizes: list[tuple[int, int]]) -> dict[str, Any]:
    """Write the right outputs at one shape into the scratch folder, and return the `Expectation`."""
    known = Task(**task)
    function = jax.jit(reference_function(workload, known))
    floats = [spec.numpy_dtype for spec in (*known.inputs, *known.outputs) if spec.is_float]
    epsilon = max((float(jnp.finfo(dtype).eps) for dtype in floats), default=0.0)
    # A few elements say little about the size of the rounding error, so a tiny output is sampled more often.
    nudges = 8 if any(math.prod(spec.resized(dict(sizes)).shape) < _FEW_ELEMENTS for spec in known.outputs) else 1
    variants: dict[str, list[ExpectedOutput]] = {}
    flaw = None
    for variant in INPUT_VARIANTS:
        inputs = variant_inputs(known.inputs_folder, known.inputs, dict(sizes), variant)
        outputs = [np.asarray(output) for output in function(*inputs)]
        truths = _at_higher_precision(function, inputs, epsilon)
        if not all(np.isfinite(array).all() for array in (*outputs, *truths)):
            flaw = flaw or ("the reference's output is not finite" if variant == "drawn" else None)
            continue
        # An honest kernel may round its inputs once more, as when it scales the queries and not the scores.
        nudged = [_at_higher_precision(function, inputs, epsilon, nudge) for nudge in range(1, nudges + 1)]
        variants[variant] = []
        for truth, *honest in zip(truths, outputs, *nudged, strict=True):
            tolerance = tolerance_from(honest, truth, epsilon)
            tolerance = tolerance.for_gross_faults() if variant == "scaled" else tolerance
            variants[variant].append(ExpectedOutput(spec=ArraySpec.of(truth), tolerance=tolerance))
        flaw = _flaw(truths, variants[variant]) if variant == "drawn" else flaw
        write_arrays(Path(), variant, truths)
    return Expectation(variants=variants, flaw=flaw).model_dump(mode="json")


def _at_higher_precision(
    function: Callable[..., Any], inputs: list[np.ndarray], epsilon: float, nudge: int = 0
) -> list[np.ndarray]:
    """With a `nudge`, which seeds it, each input is first moved by up to half a rounding."""
    needs_64_bits, generator = epsilon <= float(jnp.finfo(jnp.float32).eps), np.random.default_rng(nudge)

    def widened(array: Any) -> np.ndarray:
        if not ArraySpec.of(array).is_float:
            return np.asarray(array)
        if np.iscomplexobj(array):
            return np.asarray(array, np.complex128 if needs_64_bits else np.complex64)
        return np.asarray(array, np.float64 if needs_64_bits else np.float32)

    def moved(array: np.ndarray) -> np.ndarray:
        if not nudge or not ArraySpec.of(array).is_float or np.array_equal(array, array.round()):
            return array  # Whole numbers are masks or counts.
        return array + array * (generator.random(array.shape, np.float32) - 0.5) * (epsilon / 2)

    try:
        with jax.enable_x64(needs_64_bits):
            return [widened(truth) for truth in function(*(moved(widened(array)) for array in inputs))]
    except TypeError:  # The reference names its dtypes, so its own result is the best there is.
        return [widened(output) for output in function(*inputs)]


def _flaw(truths: list[np.ndarray], expected: list[ExpectedOutput]) -> str | None:
    """Test the task before it tests anyone."""
    if any(output.tolerance.typical > _LOOSEST_TOLERANCE for output in expected):
        return "the reference's output is mostly rounding error"
    pairs = [(truth, output.tolerance) for truth, output in zip(truths, expected, strict=True) if truth.size]
    guesses = [(truth.mean() if truth.size > 1 else 0, truth, tolerance) for truth, tolerance in pairs]
    if not any(find_difference(np.full_like(truth, guess), truth, tolerance) for guess, truth, tolerance in guesses):
        return "the reference's output is constant, so a kernel that computes nothing would pass"
    return None
