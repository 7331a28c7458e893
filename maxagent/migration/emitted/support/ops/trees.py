"""Nested containers as PyTorch's `pytree` sees them: None is a leaf, and a dictionary keeps its order."""

from collections.abc import Callable, Iterable
from typing import Any


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of the same structure, with `function` applied to each leaf and to those of `others` in its place."""
    if isinstance(tree, dict):
        mapped = {key: tree_map(function, value, *(other[key] for other in others)) for key, value in tree.items()}
        return mapped if type(tree) is dict else type(tree)(**mapped)
    if not isinstance(tree, list | tuple):
        return function(tree, *others)
    items = [tree_map(function, *group) for group in zip(tree, *others, strict=True)]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    """The leaves, and the structure from which `tree_unflatten` rebuilds the tree."""
    leaves: list[Any] = []
    return leaves, tree_map(leaves.append, tree)


def tree_unflatten(leaves: Iterable[Any], structure: Any) -> Any:
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), structure)
