"""Operators whose result PyTorch's documentation leaves partly open, and the part that it does specify."""

import numpy as np
from compare import Arrays, Specified

_RANDOM = (
    "randn randn_like rand_like randint randint_like normal bernoulli multinomial uniform exponential "
    "nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d nn.functional.alpha_dropout "
    "nn.functional.feature_alpha_dropout nn.functional.rrelu"
)
_UNINITIALISED = "empty empty_like new_empty"


def _shapes_alone(values: Arrays, inputs: Arrays) -> Arrays:
    return []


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


def _top_values(values: Arrays, inputs: Arrays) -> Arrays | None:
    """With `sorted=False` the order is open too."""
    part = _values_of_ties(values, [np.repeat(inputs[0], 2)] if not inputs[0].ndim else inputs)
    return part or [_in_order(values[0]), np.sort(values[1], axis=None)]


def _in_order(array: np.ndarray) -> np.ndarray:
    return np.sort(array.astype(np.float64), axis=None).astype(array.dtype).reshape(array.shape)


def _values_of_duplicate_writes(values: Arrays, inputs: Arrays) -> Arrays | None:
    """Which write wins is open, and PyTorch calls its own gradient wrong. On a CPU the last one wins in both."""
    return values if any(array.dtype.kind == "i" and _has_repeats(array) for array in inputs[1:]) else None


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
    "topk": Specified(_top_values, (0,), _in_order),
    **dict.fromkeys(
        ("kthvalue", "median"),
        Specified(lambda values, inputs: _values_of_ties(values, inputs) if values[1:] else None, (0,), _in_order),
    ),
    **dict.fromkeys(("scatter", "index_copy", "index_put"), Specified(_values_of_duplicate_writes)),
    "linalg.svd": Specified(_svd_product),
    "linalg.eigh": Specified(_eigh_product),
    **dict.fromkeys(("qr", "linalg.qr"), Specified(_qr_product)),
}
