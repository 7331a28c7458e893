"""Runs a function's source under PyTorch, migrates it, runs the result under JAX, and classes the outcome.

`Program(source)` holds source that defines `f`, which takes tensors. `check(program, tensors)` does all the steps.
`difference` compares two sets of arrays, for callers that run the two sides themselves.
"""

import ast
import contextlib
import enum
import functools
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Nearly all the time goes into compiling small programs.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
sys.path.append(str(Path(__file__).parents[3] / "tests"))

import jax
import jax.numpy as jnp
import numpy as np
import parity
import torch

from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.worker.torch.observer import Observer

logging.getLogger("jax._src.debugging").disabled = True  # It prints each error that a range check raises under jit.

Arrays = list[np.ndarray]
Observations = frozenset[tuple[Any, frozenset[str]]]
NO_OBSERVATIONS: Observations = frozenset()

_NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
_WIDENED = {torch.complex64: torch.complex128}
_TOLERANCES = {"bfloat16": 4 * 2.0**-7, "float16": 4 * 2.0**-10}  # Four epsilons, as in the verifier.
_TOLERANCE = 1e-4
_NEIGHBOURS = 16
_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Kind(enum.StrEnum):
    AGREES = "agrees"
    AGREES_WHERE_SPECIFIED = "agrees in all that PyTorch specifies"
    NEEDS_INT64 = "no example had integers there; agrees if they are passed as int64, and wraps in int32"
    MARKED = "marked"
    RAISES = "raises"
    DIFFERS = "differs silently"
    BAD_INDEX_CAUGHT = "bad index: raises or gives NaN"
    REFUSED_BY_BOTH = "refused by both"
    REFUSED_BY_PYTORCH = "refused by PyTorch alone"
    NOT_RUN = "not run: it holds a tensor that no array stands for, or an object with no literal"


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    detail: str = ""


@dataclass
class Result:
    """`gradients` has an entry for each floating input, or is None if there are none to compare."""

    values: Arrays
    gradients: Arrays | None = None
    cotangents: Arrays = field(default_factory=list)
    is_weak: bool = False


@dataclass(frozen=True)
class Specified:
    """What PyTorch specifies of a result that it leaves partly open.

    `part(values, inputs)` gives the arrays that must still agree, or None if these inputs leave nothing open.
    Gradients are taken through the outputs in `differentiable`, and compared as `gradient_part` gives them.
    It applies to calls whose source matches `calls`.
    """

    part: Callable[[Arrays, Arrays], Arrays | None]
    differentiable: tuple[int, ...] = ()
    gradient_part: Callable[[np.ndarray], np.ndarray] = np.asarray
    calls: str = ""


def to_numpy(value: Any) -> np.ndarray:
    """Unlike `Tensor.numpy`, it keeps bfloat16."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().to_dense().resolve_conj().resolve_neg()
    return tensor.float().numpy().astype(jnp.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy().copy()


def _is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _dtype_names(arrays: Arrays) -> list[str]:
    return [_NARROWED.get(array.dtype.name, array.dtype.name) for array in arrays]


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for element in value for leaf in _leaves(element)]
    return [] if value is None else [value]


def _exactly(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _mismatches(actual: np.ndarray, expected: np.ndarray, tolerance: float, slack: Any = 0) -> np.ndarray:
    """An element may be off by `tolerance` of its own magnitude plus the array's median one, which is at least 0.1."""
    actual, expected = _exactly(actual), _exactly(expected)
    magnitudes = np.abs(expected[np.isfinite(expected)])
    typical = max(np.median(magnitudes), 0.1) if magnitudes.size else 0.1
    is_close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance * typical + slack, equal_nan=True)
    if expected.dtype.kind == "c":  # Complex numbers have one infinity, whatever its parts.
        is_close |= ~np.isfinite(actual) & ~np.isfinite(expected)
    return ~is_close


def difference(
    actual: Arrays,
    expected: Arrays,
    exact: Arrays | None = None,
    ignored: Arrays | None = None,
    tolerance: float = _TOLERANCE,
    noise: Arrays | None = None,
) -> str | None:
    """How `actual` differs from `expected` in shape, dtype or value, if it does. 64-bit dtypes count as 32-bit ones.

    `exact` is PyTorch's result in float64. An element that is about as near to it as PyTorch's own are differs only by
    rounding. `noise` is how near PyTorch's usually is, for each element. `ignored` masks those that are not compared.
    """
    if len(actual) != len(expected):
        return f"{len(actual)} arrays, not {len(expected)}"
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.shape != theirs.shape:
            return f"[{position}] has shape {ours.shape}, not {theirs.shape}"
        if _dtype_names([ours]) != _dtype_names([theirs]):
            return f"[{position}] has dtype {ours.dtype}, not {theirs.dtype}"
        if _is_inexact(theirs):
            allowed = max(tolerance, _TOLERANCES.get(theirs.dtype.name, 0))
            wrong = _mismatches(ours, theirs, allowed)
            if exact is not None and exact[position].shape == theirs.shape:
                errors = np.abs(_exactly(theirs) - exact[position])
                # A larger error than this is a step in the function, which must not excuse the other elements.
                rounding = errors[errors < 10 * allowed * (1 + np.abs(exact[position]))].max(initial=0)
                rounding = rounding if noise is None else np.maximum(rounding, noise[position])
                wrong &= _mismatches(ours, exact[position], allowed, 4 * rounding)
        else:
            wrong = ours != theirs
        if ignored is not None:
            wrong = wrong & ~ignored[position]
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0].tolist())
            return f"[{position}] at {place} is {ours[place]}, not {theirs[place]} ({wrong.sum()} of {wrong.size})"
    return None


class Program:
    """Source that defines `f`, and its migrations."""

    def __init__(self, source: str) -> None:
        self.source = f"import numpy as np\n{parity.HEADER}{source}"
        self.original = _defined(self.source)
        self._migrations: dict[Observations, str] = {}

    def observe(self, tensors: Sequence[torch.Tensor]) -> Observations:
        """What the observer sees of one call, up to its error if PyTorch refuses it."""
        observer = Observer()
        tree = observer.instrument("snippet.py", self.source, ast.parse(self.source))
        with contextlib.suppress(Exception):
            _defined(compile(tree, "", "exec"))(*(tensor.detach().clone() for tensor in tensors))
        return frozenset(observer.observations()["snippet.py"].tags.items())

    def migrate(self, observations: Observations) -> str:
        if observations not in self._migrations:
            self._migrations[observations] = parity.rewrite(self.source, FileObservations(dict(observations)))
        return self._migrations[observations]


def _defined(code: Any) -> Callable[..., Any]:
    namespace: dict[str, Any] = {"__name__": "snippet"}
    exec(code, namespace)
    return namespace["f"]


def run_pytorch(
    program: Program,
    tensors: Sequence[torch.Tensor],
    outputs: Sequence[int] | None = None,
    cotangents: Arrays | None = None,
) -> Result:
    """Gradients are taken through `outputs`, by default all, against seeded `cotangents`."""
    inputs = [tensor.detach().clone() for tensor in tensors]
    floating = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point() or tensor.is_complex()]
    try:
        leaves = _leaves(program.original(*inputs))
    except RuntimeError:  # Some calls are allowed only without autograd.
        leaves, floating = _leaves(program.original(*(tensor.detach().clone() for tensor in tensors))), []
    result = Result([to_numpy(leaf) for leaf in leaves])
    if not floating or not any(map(_is_inexact, result.values)):
        return result
    result.cotangents = cotangents or [
        _cotangent(value, position, outputs is None or position in outputs)
        for position, value in enumerate(result.values)
    ]
    tracked = [
        (leaf, torch.tensor(_exactly(cotangent)).to(leaf.dtype))
        for leaf, cotangent in zip(leaves, result.cotangents, strict=True)
        if getattr(leaf, "requires_grad", False) and cotangent.any()
    ]
    if not tracked and not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return result
    gradients: Sequence[torch.Tensor] = [torch.zeros_like(tensor) for tensor in floating]
    if tracked:
        ends, weights = zip(*tracked, strict=True)
        try:
            gradients = torch.autograd.grad(ends, floating, weights, materialize_grads=True)
        except (RuntimeError, IndexError):  # PyTorch has no derivative for it.
            return result
    result.gradients = [to_numpy(gradient) for gradient in gradients]
    return result


def _cotangent(value: np.ndarray, seed: int, is_used: bool) -> np.ndarray:
    """Multiples of an eighth, which every floating dtype holds."""
    if not (is_used and _is_inexact(value)):
        return np.zeros_like(value)
    real, imaginary = np.random.default_rng(seed).integers(4, 13, (2, *value.shape)) / 8
    return np.asarray(real + 1j * imaginary if value.dtype.kind == "c" else real).astype(value.dtype)


@functools.lru_cache(maxsize=256)
def _evaluator(code: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A function from inputs and cotangents to values and gradients, as it is and under jit."""
    function = _defined(code)

    def evaluate(inputs: list[jax.Array], cotangents: Arrays | None) -> Any:
        if cotangents is None:
            return _leaves(function(*inputs)), None

        def loss(floating: dict[int, jax.Array]) -> Any:
            values = _leaves(function(*(floating.get(position, array) for position, array in enumerate(inputs))))
            terms = [
                jnp.sum(jnp.real(value * jnp.conj(cotangent)), dtype=jnp.float32)
                for value, cotangent in zip(values, cotangents, strict=False)
                if cotangent is not None and jnp.shape(value) == cotangent.shape
            ]
            return sum(terms, 0.0), values

        floating = {position: array for position, array in enumerate(inputs) if _is_inexact(array)}
        gradients, values = jax.grad(loss, has_aux=True)(floating)
        # The two libraries' complex gradients are each other's conjugates.
        return values, [jnp.conj(gradient) for gradient in gradients.values()]

    return evaluate, jax.jit(evaluate)


def run_jax(code: str, inputs: Arrays, expected: Result | None = None, keep_int64: bool = False) -> Result:
    """Under jit, unless shapes or branches depend on the data. Arrays get JAX's default widths."""
    evaluate, jitted = _evaluator(code)
    inputs = [array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) for array in inputs]
    inputs = [parity.support.wide(array) for array in inputs] if keep_int64 else inputs
    cotangents = None
    if expected is not None and expected.gradients is not None:
        cotangents = [cotangent if cotangent.any() else None for cotangent in expected.cotangents]
    try:
        values, gradients = jitted(inputs, cotangents)
    except _NEEDS_VALUES:
        values, gradients = evaluate([jnp.asarray(array) for array in inputs], cotangents)
    # A weak type gives way to the next operand's, which only a 0-d tensor's does in PyTorch.
    is_weak = any(getattr(value, "weak_type", False) and value.ndim for value in values)
    return Result(list(map(np.asarray, values)), gradients and list(map(np.asarray, gradients)), is_weak=is_weak)


def _is_bad_index(error: Exception) -> bool:
    """PyTorch raises the same types for a bad index as for a bad axis, so only the words tell them apart."""
    words = str(error).lower()
    is_about_index = any(word in words for word in ("index", "indices", "target", "class values", "start"))
    is_about_range = any(word in words for word in ("out of", "class values", "exceeds"))
    if "should be between 0 and 1" in words:  # A probability, which is what a binary loss takes as a label.
        return True
    return is_about_index and is_about_range and "dimension out of range" not in words


def refusal(error: Exception, run: Callable[[], Arrays]) -> Outcome:
    """The outcome of an input that PyTorch refused with `error`. `run` gives the migrated code's values."""
    is_bad_index = _is_bad_index(error)
    try:
        values = run()
    except Exception:
        return Outcome(Kind.BAD_INDEX_CAUGHT if is_bad_index else Kind.REFUSED_BY_BOTH)
    if not is_bad_index:
        return Outcome(Kind.REFUSED_BY_PYTORCH, _first_line(error))
    if any(_is_inexact(value) and np.isnan(value).any() for value in values) or not any(map(np.size, values)):
        return Outcome(Kind.BAD_INDEX_CAUGHT)
    return Outcome(Kind.DIFFERS, f"a plausible value, where PyTorch raises {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def _is_past_32_bits(array: np.ndarray) -> bool:
    """Or so near that the sum of two elements is."""
    return array.dtype == np.int64 and bool((np.abs(_exactly(array)) >= 2**30).any())


def _undefined_gradients(inputs: Arrays, actual: Result, expected: Result) -> Arrays:
    """PyTorch's notes on autograd call a gradient arbitrary where the function is undefined, and so is a NaN.

    Where PyTorch's is infinite, ours may be NaN, but not finite.
    """
    masks = []
    for array, ours, theirs in zip(
        filter(_is_inexact, inputs), actual.gradients or [], expected.gradients or [], strict=True
    ):
        mask = np.isnan(theirs) | np.isnan(array) | (np.isinf(theirs) & np.isnan(ours))
        for value in filter(_is_inexact, expected.values):
            mask = mask | (np.isnan(value) if value.shape == array.shape else np.isnan(value).any())
        masks.append(mask)
    return masks


def _in_float64(program: Program, tensors: Sequence[torch.Tensor], expected: Result) -> Result | None:
    wide = [
        tensor.double() if tensor.is_floating_point() else tensor.to(_WIDENED.get(tensor.dtype, tensor.dtype))
        for tensor in tensors
    ]
    try:
        exact = run_pytorch(program, wide, cotangents=expected.cotangents)
    except Exception:
        return None
    return exact if len(exact.values) == len(expected.values) else None


def _wraps_in_pytorch(actual: Arrays, expected: Arrays) -> bool:
    """In JAX int32 also stands for int64, so code that was seen on int64 widens both."""
    if [array.dtype for array in (*actual, *expected)] != [np.int64, np.int32]:
        return False
    return not np.array_equal(actual[0], expected[0]) and np.array_equal(actual[0].astype(np.int32), expected[0])


def _neighbour(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Each float moves by about its last bit. Zeros stay."""
    if not tensor.is_floating_point():
        return tensor
    signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
    return (tensor.double() * (1 + signs * torch.finfo(tensor.dtype).eps)).to(tensor.dtype)


def _gradient_noise(program: Program, tensors: Sequence[torch.Tensor], expected: Result) -> Arrays | None:
    """PyTorch's own rounding error in each element of the gradients: its upper quartile over neighbouring inputs.

    Where terms cancel, the error at the sample itself can be small by luck.
    """
    generator, errors = torch.Generator().manual_seed(0), []
    for _ in range(_NEIGHBOURS):
        near = [_neighbour(tensor, generator) for tensor in tensors]
        try:
            narrow = run_pytorch(program, near, cotangents=expected.cotangents)
        except Exception:  # The neighbour is outside the function's domain.
            return None
        exact = _in_float64(program, near, expected)
        if not (exact and exact.gradients and narrow.gradients):
            return None
        pairs = zip(narrow.gradients, exact.gradients, strict=True)
        errors.append([np.nan_to_num(np.abs(_exactly(rounded) - wide), posinf=0) for rounded, wide in pairs])
    return [np.quantile(samples, 0.75, axis=0) for samples in zip(*errors, strict=True)]


def _without_overflow(program: Program, tensors: Sequence[torch.Tensor], expected: Result) -> Arrays | None:
    """PyTorch's gradients with narrow integers given as int64, if that leaves its values as they are.

    Some of its derivatives negate or square such an operand in its own dtype, and are then not those of its values.
    """
    is_narrow = [tensor.dtype in (torch.uint8, torch.int8, torch.int16) for tensor in tensors]
    if not any(is_narrow):
        return None
    wide = [tensor.long() if narrow else tensor for tensor, narrow in zip(tensors, is_narrow, strict=True)]
    try:
        result = run_pytorch(program, wide, cotangents=expected.cotangents)
    except Exception:
        return None
    return None if difference(result.values, expected.values) else result.gradients


def _compare(program: Program, tensors: Sequence[torch.Tensor], actual: Result, expected: Result) -> Outcome:
    inputs = [to_numpy(tensor) for tensor in tensors]
    if _wraps_in_pytorch(actual.values, expected.values):
        return Outcome(Kind.AGREES_WHERE_SPECIFIED, "PyTorch's int32 overflows, and ours is the exact result")
    # A gradient is no more precise than the narrowest array that it passes through.
    tolerance = max(_TOLERANCES.get(array.dtype.name, _TOLERANCE) for array in [np.zeros(0), *inputs, *expected.values])
    exact = functools.cache(lambda: _in_float64(program, tensors, expected) or Result(expected.values))
    if difference(actual.values, expected.values) and (
        found := difference(actual.values, expected.values, exact().values, tolerance=tolerance)
    ):
        return Outcome(Kind.DIFFERS, f"value {found}")
    if actual.is_weak:
        return Outcome(Kind.DIFFERS, "the result is weakly typed")
    if actual.gradients is None or expected.gradients is None or not difference(actual.gradients, expected.gradients):
        return Outcome(Kind.AGREES)
    gradients = functools.partial(
        difference, actual.gradients, expected.gradients, exact().gradients, tolerance=tolerance
    )
    if not gradients():
        return Outcome(Kind.AGREES)
    found = gradients(ignored=_undefined_gradients(inputs, actual, expected))
    if not found:
        return Outcome(Kind.AGREES_WHERE_SPECIFIED, "a gradient where the function is undefined")
    if not gradients(noise=_gradient_noise(program, tensors, expected)):
        return Outcome(Kind.AGREES)
    sound = _without_overflow(program, tensors, expected)
    if sound and not difference(actual.gradients, sound, tolerance=tolerance):
        return Outcome(Kind.AGREES_WHERE_SPECIFIED, "PyTorch's gradient overflows a narrow integer")
    return Outcome(Kind.DIFFERS, f"gradient {found}")


def _compare_specified(program: Program, code: str, tensors: Sequence[torch.Tensor], specified: Specified) -> Outcome:
    inputs = [to_numpy(tensor) for tensor in tensors]
    expected = run_pytorch(program, tensors, specified.differentiable)
    if not specified.differentiable:
        expected.gradients = None
    actual = run_jax(code, inputs, expected)
    found = difference(*([np.zeros_like(value) for value in side.values] for side in (actual, expected)))
    found = found or difference(*(specified.part(side.values, inputs) or [] for side in (actual, expected)))
    if not found and actual.gradients and expected.gradients:
        sides = ([specified.gradient_part(array) for array in side] for side in (actual.gradients, expected.gradients))
        found = difference(*sides, ignored=_undefined_gradients(inputs, actual, expected))
    if found or actual.is_weak:
        return Outcome(Kind.DIFFERS, f"specified part {found or 'is weakly typed'}")
    return Outcome(Kind.AGREES_WHERE_SPECIFIED)


def check(
    program: Program, tensors: Sequence[torch.Tensor], code: str | None = None, specified: Specified | None = None
) -> Outcome:
    """`code` is the migration to run. By default it is made from what the observer sees of these tensors."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        code = code or program.migrate(program.observe(tensors))
        if "TODO(migration)" in code:
            return Outcome(Kind.MARKED)
        inputs = [to_numpy(tensor) for tensor in tensors]
        try:
            expected = run_pytorch(program, tensors)
        except Exception as error:
            return refusal(error, lambda: run_jax(code, inputs).values)
        if specified and not (
            re.search(specified.calls, program.source) and specified.part(expected.values, inputs) is not None
        ):
            specified = None

        def attempt(keep_int64: bool = False) -> Outcome:
            try:
                outcome = _compare(program, tensors, run_jax(code, inputs, expected, keep_int64), expected)
                if outcome.kind is Kind.DIFFERS and specified:
                    return _compare_specified(program, code, tensors, specified)
            except Exception as error:
                return Outcome(Kind.RAISES, _first_line(error))
            return outcome

        outcome = attempt()
        if outcome.kind in (Kind.DIFFERS, Kind.RAISES) and any(map(_is_past_32_bits, [*inputs, *expected.values])):
            is_narrow = "support.wide" not in code
            return Outcome(Kind.NEEDS_INT64) if is_narrow and attempt(True).kind is Kind.AGREES else outcome
        return outcome
