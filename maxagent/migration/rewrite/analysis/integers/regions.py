"""Where the new code holds int64, which follows from the operations that need it."""

import functools
from collections.abc import Collection

import libcst as cst

from maxagent.migration.rewrite.analysis.integers.overflow import Overflow
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.values import Values

_OPERATIONS = (cst.BinaryOperation, cst.UnaryOperation, cst.AugAssign, cst.Call)


class Int64Regions:
    """The parts of one file that compute in int64. A region is a class, or a function outside any class.

    `peers` has this analysis for each of the project's files.
    """

    def __init__(self, file: SourceFile, values: Values, peers: Collection["Int64Regions"]) -> None:
        self._file, self._values, self._peers = file, values, peers
        self.overflow = Overflow(file, values)

    @property
    def is_in_file(self) -> bool:
        """Whether any operation in this file needs 64 bits."""
        return bool(self._wide_regions)

    @functools.cached_property
    def is_in_project(self) -> bool:
        """Whether any operation in the project needs 64 bits."""
        return any(peer.is_in_file for peer in self._peers)

    def is_in_wide_region(self, node: cst.CSTNode) -> bool:
        """Return whether the node's region computes in int64. There `torch.long` must keep its meaning."""
        return self._region(node) in self._wide_regions

    def may_be_wide(self, node: cst.CSTNode) -> bool:
        """Return whether the value may be int64 in the new code, by arithmetic here or in the file it comes from."""
        if not self.overflow.may_hold_int64(node):
            return self._values.is_unknown(node) and self._is_computed_wide(node)
        return self.is_in_file or (self.overflow.inputs.comes_from_input(node) and self.is_in_project)

    def starts_counter(self, call: cst.Call) -> bool:
        """Return whether the call makes the first value of an attribute that `Overflow.counter_in` finds."""
        owner = self._file.scope_of[call].owner
        if owner is None or not self.overflow.may_hold_int64(call) or not self.is_in_wide_region(call):
            return False
        parent = self._file.parents[call]
        assigned = self._file.parents[parent] if isinstance(parent, cst.Arg) else call  # In `register_buffer`.
        counters = {self.overflow.counter_in(node) for node in self._wide_operations if self._region(node) is owner}
        return any(assigned in owner.attributes.get(name, ()) for name in counters if name)

    def _region(self, node: cst.CSTNode) -> Scope:
        scope = self._file.scope_of[node]
        return scope.owner or scope.outermost_function

    def _is_computed_wide(self, node: cst.CSTNode) -> bool:
        """Return whether the expression, or one that is assigned to it, contains an operation in 64 bits."""
        assigned = self._file.scope_of[node].assigned_values(node) or ()
        return not self._around_wide_operations.isdisjoint([node, *assigned])

    @functools.cached_property
    def _wide_operations(self) -> list[cst.CSTNode]:
        operations = (node for node in self._file.parents if isinstance(node, _OPERATIONS))
        return list(filter(self.overflow.needs_64_bits, operations))

    @functools.cached_property
    def _wide_regions(self) -> frozenset[Scope]:
        return frozenset(map(self._region, self._wide_operations))

    @functools.cached_property
    def _around_wide_operations(self) -> frozenset[cst.CSTNode]:
        return frozenset(node for wide in self._wide_operations for node in (wide, *self._file.ancestors(wide)))
