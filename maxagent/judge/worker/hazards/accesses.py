"""Reading the indices out of the equations with which a kernel loads, stores and copies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn, Literal, Var


class _Layout(NamedTuple):
    """Where a primitive keeps its indices. They are leaves of a tree, which Pallas has flattened into operands."""

    tree_parameter: str
    first_leaf: int  # The operand at which the tree's leaves start.
    verb: str
    mask_position: int | None = None  # Where in the tree the mask is, if there is one.


_LAYOUTS = {
    "get": _Layout("tree", 1, "reads"),
    "swap": _Layout("tree", 2, "writes"),
    "addupdate": _Layout("tree", 2, "writes"),
    "masked_load": _Layout("args_tree", 0, "reads", mask_position=2),
    "masked_swap": _Layout("args_tree", 0, "writes", mask_position=3),
    "dma_start": _Layout("tree", 0, "copies"),
}


def is_access(equation: JaxprEqn) -> bool:
    return equation.primitive.name in _LAYOUTS


def can_be_masked(access: JaxprEqn) -> bool:
    return _LAYOUTS[access.primitive.name].mask_position is not None


def verb_for(access: JaxprEqn) -> str:
    """Return the word for the access in a message, such as `reads`."""
    return _LAYOUTS[access.primitive.name].verb


def indexers(access: JaxprEqn, operands: Sequence[Any] | None = None) -> list[Any]:
    """Return the access's `NDIndexer`s. They hold its variables, or else the given values for its operands."""
    return list(_indexers_in(_tree(access, access.invars if operands is None else operands)))


def mask_of(access: JaxprEqn, operands: Sequence[Any]) -> Any:
    """Return the mask among the given values for the access's operands, or None if it has none."""
    position = _LAYOUTS[access.primitive.name].mask_position
    return None if position is None else _tree(access, operands)[position]


def has_computed_index(equation: JaxprEqn) -> bool:
    """Whether the equation is an access with an index that is known only when it runs."""
    if not is_access(equation):
        return False
    for indexer in indexers(equation):
        for index in indexer.indices:
            parts = (index.start, index.size) if isinstance(index, pl.Slice) else (index,)
            if any(isinstance(part, Var) for part in parts):
                return True
    return False


def is_constant_scalar(index: Any) -> bool:
    return isinstance(index, Literal) and np.ndim(index.val) == 0


def _tree(access: JaxprEqn, operands: Sequence[Any]) -> Any:
    layout = _LAYOUTS[access.primitive.name]
    return access.params[layout.tree_parameter].unflatten(operands[layout.first_leaf :])


def _indexers_in(node: Any) -> Iterator[Any]:
    if hasattr(node, "indices"):
        yield node
    children = node if isinstance(node, tuple | list) else getattr(node, "transforms", ())
    for child in children:
        yield from _indexers_in(child)
