"""Operators whose result PyTorch's documentation leaves partly open, and the part that it does specify."""

import numpy as np
from compare import Arrays, Specified

_RANDOM = (
    "randn randn_like rand_like randint randint_like normal bernoulli multinomial uniform exponential "
    "nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d nn.functional.alpha_dropout "
    "nn.functional.feature_alpha_dropout nn.functional.rrelu"
)
_CONVOLUTIONS = [f"nn.functional.{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]
_MIXING = [
    *(f"nn.{name}{rank}d" for name in ("Conv", "ConvTranspose") for rank in (1, 2, 3)),
    *(f"nn.functional.{name}" for name in ("instance_norm", "batch_norm", "group_norm")),
    *("nn.functional.interpolate", "nn.functional.upsample_bilinear"),
    *("nn.functional.binary_cross_entropy_with_logits", "nn.BCEWithLogitsLoss"),
]
_SELECTING = [*(f"nn.{name}{rank}d" for name in ("functional.max_pool", "MaxPool") for rank in (1, 2, 3)), "nn.RNNCell"]
_UNINITIALISED = "empty empty_like new_empty"


def _shapes_alone(values: Arrays, inputs: Arrays) -> Arrays:
    return []


def _elements_kept(values: Arrays, inputs: Arrays) -> Arrays:
    """What a resize adds is uninitialised."""
    return [values[0].ravel()[: inputs[0].size]]


def _has_repeats(array: np.ndarray) -> bool:
    return len(np.unique(array.astype(np.float64))) < array.size


def _values_of_ties(values: Arrays, inputs: Arrays) -> Arrays | None:
    """Which of equal elements is chosen is open. The values are not, nor that the indices lead to them."""
    (chosen, indices), array = values, np.atleast_1d(inputs[0])
    if not _has_repeats(array):
        return None

    def leads_to_values(axis: int) -> bool:
        kept = indices if indices.ndim == array.ndim else np.expand_dims(indices, axis)
        try:
            found = np.take_along_axis(array, kept, axis).astype(np.float64)
        except IndexError:
            return False
        return np.array_equal(found.ravel(), chosen.astype(np.float64).ravel(), equal_nan=True)

    return [chosen, np.array(any(map(leads_to_values, range(array.ndim))))]


def _in_order(array: np.ndarray) -> np.ndarray:
    return np.sort(array.astype(np.float64), axis=None).astype(array.dtype).reshape(array.shape)


def _values_of_duplicate_writes(values: Arrays, inputs: Arrays) -> Arrays | None:
    """Which write wins is open, and PyTorch calls its own gradient wrong. On a CPU the last one wins in both."""
    return values if any(array.dtype.kind == "i" and _has_repeats(array) for array in inputs[1:]) else None


def _values_at_infinity(values: Arrays, inputs: Arrays) -> Arrays | None:
    """At an infinite input there is no derivative."""
    return values if any(np.isinf(array).any() for array in inputs) else None


def _spread_at_infinity(values: Arrays, inputs: Arrays) -> Arrays | None:
    """PyTorch's running mean is infinite or NaN by where in the row the infinity stands."""
    return _values_at_infinity(values[:1], inputs)


def _values_on_branch_cut(values: Arrays, inputs: Arrays) -> Arrays | None:
    """On a branch cut there is no derivative."""
    return values if inputs[0].dtype.kind == "c" and (inputs[0].imag == 0).any() else None


def _complex_powers_of_nonzero(values: Arrays, inputs: Arrays) -> Arrays | None:
    """A complex zero has no logarithm, so its zeroth power is open."""
    if values[0].dtype.kind != "c" or len(inputs) < 2:
        return None
    is_open = (inputs[0] == 0) & (inputs[1] == 0)
    return [np.where(is_open, 0, values[0])] if is_open.any() else None


def _casts_in_range(values: Arrays, inputs: Arrays) -> Arrays | None:
    """A float that int32 cannot hold converts to anything."""
    (result,), source = values, inputs[0]
    if result.dtype.kind not in "iu" or source.dtype.kind in "iub":
        return None
    limits, source = np.iinfo(np.int32), source.real.astype(np.float64)
    return [np.where((source > limits.min - 1) & (source < limits.max + 1), result, 0)]


def _powers_in_range(values: Arrays, inputs: Arrays) -> Arrays | None:
    (result,) = values
    if result.dtype.kind != "i":
        return None
    return [np.where(np.abs(result.astype(np.float64)) < np.iinfo(np.int32).max, result, 0)]


def _is_singular(matrix: np.ndarray) -> bool:
    """To float32, in which rounding then decides what the smallest singular value is."""
    if matrix.ndim < 2:
        return False
    if not matrix.size or not np.isfinite(matrix).all():
        return bool(matrix.size)
    singular = np.linalg.svd(matrix.astype(np.complex128), compute_uv=False)
    return bool((singular[..., -1] <= 1e-5 * singular[..., 0]).any())


def _nothing_if_singular(values: Arrays, inputs: Arrays) -> Arrays | None:
    return [] if _is_singular(inputs[0]) else None


def _finite_values(values: Arrays, inputs: Arrays) -> Arrays | None:
    """Whether an infinite input gives infinities or NaN depends on the order of operations."""
    return _values_at_infinity(
        [np.where(np.isfinite(value), value, np.nan).astype(value.dtype) for value in values], inputs
    )


def _finite_values_of_finite_kernel(values: Arrays, inputs: Arrays) -> Arrays | None:
    """An infinite weight turns padding's zeros to NaN, if the algorithm multiplies them."""
    return [] if np.isinf(inputs[1]).any() else _finite_values(values, inputs)


def _values_if_singular(values: Arrays, inputs: Arrays) -> Arrays | None:
    """The gradient is made of singular vectors, which are then not unique."""
    return values if _is_singular(inputs[0]) else None


def _values_if_singular_and_finite(values: Arrays, inputs: Arrays) -> Arrays | None:
    return [] if np.isinf(inputs[0]).any() else _values_if_singular(values, inputs)


def _nothing_on_overflow(values: Arrays, inputs: Arrays) -> Arrays | None:
    """How far an overflow spreads depends on the order of operations."""
    return None if all(np.isfinite(value).all() for value in values) else []


def _nothing_if_unsorted(position: int) -> Specified:
    def part(values: Arrays, inputs: Arrays) -> Arrays | None:
        boundaries = inputs[min(position, len(inputs) - 1)]
        return None if (boundaries[..., 1:] >= boundaries[..., :-1]).all() else []

    return Specified(part)


def _adjoint(matrix: np.ndarray) -> np.ndarray:
    return matrix.conj().swapaxes(-1, -2)


def _svd_product(values: Arrays, inputs: Arrays) -> Arrays:
    left, singular, right = values
    rank = singular.shape[-1]
    product = left[..., :rank] * singular[..., None, :] @ right[..., :rank, :]
    return [singular, product, _adjoint(left) @ left, right @ _adjoint(right)]


def _eigh_product(values: Arrays, inputs: Arrays) -> Arrays:
    eigenvalues, vectors = values
    return [eigenvalues, vectors * eigenvalues[..., None, :] @ _adjoint(vectors), _adjoint(vectors) @ vectors]


def _qr_product(values: Arrays, inputs: Arrays) -> Arrays:
    orthogonal, triangular = values
    return [orthogonal @ triangular, _adjoint(orthogonal) @ orthogonal, np.tril(triangular, -1)]


UNSPECIFIED = {
    **dict.fromkeys(f"{_RANDOM} {_UNINITIALISED}".split(), Specified(_shapes_alone)),
    **dict.fromkeys(_CONVOLUTIONS, Specified(_finite_values_of_finite_kernel)),
    **dict.fromkeys(_MIXING, Specified(_finite_values)),
    **dict.fromkeys(_SELECTING, Specified(_values_at_infinity)),
    **dict.fromkeys(("resize_", "resize_as_"), Specified(_elements_kept)),
    "topk": Specified(_values_of_ties, (0,), _in_order),
    **dict.fromkeys(
        ("kthvalue", "median"),
        Specified(lambda values, inputs: _values_of_ties(values, inputs) if values[1:] else None, (0,), _in_order),
    ),
    **dict.fromkeys(("scatter", "index_copy", "index_put"), Specified(_values_of_duplicate_writes)),
    **dict.fromkeys(("cumprod", "hypot"), Specified(_values_at_infinity)),
    **dict.fromkeys(("var_mean", "std_mean"), Specified(_spread_at_infinity)),
    "matrix_exp": Specified(_nothing_on_overflow),
    **dict.fromkeys(("pow", "float_power", "__rpow__"), Specified(_complex_powers_of_nonzero)),
    # These have no derivative, and in place PyTorch leaves the tensor with the history of its old value.
    **dict.fromkeys(
        ("logical_and", "logical_or", "logical_xor", "logical_not"),
        Specified(lambda values, inputs: values, calls=r"_\("),
    ),
    "acosh": Specified(_values_on_branch_cut),
    **dict.fromkeys(("byte", "char", "short", "int", "long"), Specified(_casts_in_range)),
    "logspace": Specified(_powers_in_range),
    "pinverse": Specified(_nothing_if_singular),
    "norm.nuc": Specified(_values_if_singular),
    "linalg.norm": Specified(_values_if_singular, calls=r"(x0, |ord=)(-?2|'nuc')(?!.*dim=-?\d)"),
    **dict.fromkeys(("linalg.slogdet", "logdet"), Specified(_values_if_singular_and_finite)),
    **dict.fromkeys(
        (f"fft.{kind}fft{axes}" for kind in ("", "i", "r", "ir") for axes in ("", "2", "n")),
        Specified(_finite_values),
    ),
    "bucketize": _nothing_if_unsorted(1),
    "searchsorted": _nothing_if_unsorted(0),
    "linalg.svd": Specified(_svd_product),
    "linalg.eigh": Specified(_eigh_product),
    **dict.fromkeys(("qr", "linalg.qr"), Specified(_qr_product)),
}
