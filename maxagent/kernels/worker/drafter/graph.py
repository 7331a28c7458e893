"""A function as one flat graph of arrays, whose sizes and constants are `Size`s."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from maxagent.kernels.worker.drafter.sizes import ONE, Size


class CannotDraft(Exception):
    """The drafter can write no kernel for a reference. The message says why."""


@dataclass(eq=False)
class Node:
    """An array, with the operation that makes it.

    `op` is the name of a JAX primitive or of a library function, or else `input`, `literal`, `constant`, `kernel`,
    `vmap` or `result`. An operation with several results has no `dtype`, and a `result` node stands for each.
    """

    op: str
    inputs: list["Node"]
    shape: tuple[Size, ...] = ()
    dtype: Any = None
    params: dict[str, Any] = field(default_factory=dict)

    @property
    def elements(self) -> int:
        return int(Size.product(self.shape).full)

    @property
    def long_axes(self) -> list[int]:
        """The axes whose length is not always 1."""
        return [axis for axis, size in enumerate(self.shape) if size != ONE]

    @property
    def long_sizes(self) -> list[Size]:
        return [self.shape[axis] for axis in self.long_axes]

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and bool(jnp.issubdtype(self.dtype, jnp.floating))

    def transposed(self, permutation: Sequence[int]) -> "Node":
        if list(permutation) == sorted(permutation):
            return self
        shape = tuple(self.shape[axis] for axis in permutation)
        return Node("transpose", [self], shape, self.dtype, {"permutation": tuple(permutation)})

    def reshaped(self, shape: Sequence[Size]) -> "Node":
        return self if tuple(shape) == self.shape else Node("reshape", [self], tuple(shape), self.dtype)

    def converted(self, dtype: Any) -> "Node":
        return self if dtype == self.dtype else Node("convert_element_type", [self], self.shape, np.dtype(dtype))


@dataclass(eq=False)
class Graph:
    """A function. Its nodes are those that its outputs depend on."""

    inputs: list[Node]
    outputs: list[Node]
    # Choices that a rounding could change, such as a routing. No matmul or rowwise kernel starts before one.
    exact: list[Node] = field(default_factory=list)
    left_to_xla: list[Node] = field(default_factory=list)  # No kernel starts at one of these.
    cotangents: list[Node] = field(default_factory=list)  # Those of its inputs, if it is a backward pass.

    def nodes(self) -> list[Node]:
        """Return all nodes, each after its inputs."""
        return ancestors(self.outputs)

    def consumers(self) -> dict[Node, list[Node]]:
        """Return, for each node, those that take it as an input."""
        found = collections.defaultdict(list)
        for node in self.nodes():
            for source in node.inputs:
                found[source].append(node)
        return found

    def replace(self, replacements: dict[Node, Node]) -> None:
        """Make whatever uses one of the keys use its replacement."""
        for node in self.nodes():
            node.inputs = [replacements.get(source, source) for source in node.inputs]
        self.outputs = [replacements.get(output, output) for output in self.outputs]


def ancestors(roots: Sequence[Any], sources: Callable[[Any], Sequence[Any]] = lambda node: node.inputs) -> list[Any]:
    """Return the roots and all that they depend on, each after its `sources`. It serves nodes and tiles alike."""
    order = []
    seen = set()
    stack = [(root, False) for root in reversed(roots)]  # A graph may be too deep for recursion.
    while stack:
        node, are_sources_done = stack.pop()
        if are_sources_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(source, False) for source in reversed(sources(node))]
    return order


def free_axes(product: Node, side: int) -> list[int]:
    """Return the axes of a `dot_general`'s left (0) or right (1) operand that are neither contracted nor batches."""
    contracted, batches = product.params["dimension_numbers"]
    rank = len(product.inputs[side].shape)
    return [axis for axis in range(rank) if axis not in (*contracted[side], *batches[side])]


def depth_of(product: Node) -> Size:
    """Return the length of the one axis that a `dot_general` contracts."""
    (left_contracted, _), _ = product.params["dimension_numbers"]
    return product.inputs[0].shape[left_contracted[0]]
