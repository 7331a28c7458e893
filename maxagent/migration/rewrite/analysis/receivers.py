"""Whether a method call, or an assignment to an element, is one on a tensor."""

from collections.abc import Callable

import libcst as cst
import numpy as np

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis import kinds, members
from maxagent.migration.rewrite.analysis.call_sites import CallSites
from maxagent.migration.rewrite.analysis.kinds import UNKNOWN, Instance, Kind
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, has_array_index, index_values
from maxagent.migration.rewrite.analysis.uses import has_tensor_keyword, may_call_own

_ARITHMETIC = cst.BinaryOperation | cst.Comparison | cst.AugAssign
_BUILT_IN_TYPES = ((tag.TEXT, str), (tag.TEXT, bytes), (tag.SEQUENCE, list), (tag.NUMPY, np.ndarray))


class Receivers:
    """The part of inference that decides what a method is called on.

    `kind` gives the kind of any expression, and `has_rule` says whether a name such as `Tensor.sum` is translated.
    """

    def __init__(
        self,
        project: Project,
        kind: Callable[[SourceFile, cst.CSTNode], Kind],
        has_rule: Callable[[str], bool],
        calls: CallSites,
    ) -> None:
        self._project, self._kind, self._has_rule = project, kind, has_rule
        self._calls = calls
        self._given_unknown: dict[Scope, bool] = {}

    def may_handle_tensors(self, file: SourceFile, node: cst.CSTNode) -> bool:
        """Return whether an array of unknown origin may be a tensor at this node."""
        return self._project.may_handle_tensors(file) or self.is_given_unknown(file.scope_of[node].outermost_function)

    def is_given_unknown(self, function: Scope) -> bool:
        """Return whether code that uses PyTorch may pass a tensor to this function."""
        if function not in self._given_unknown:
            self._given_unknown[function] = False  # Ends a recursion.
            self._given_unknown[function] = any(
                self._project.uses_torch(file) or self.is_given_unknown(file.scope_of[call].outermost_function)
                for file, call, _ in self._calls.of(function)
                for argument in call.args
                if not (kind := self._kind(file, argument.value)) or tag.TENSOR in kind
            )
        return self._given_unknown[function]

    def of(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        """Return the kind of something whose method is called.

        A built-in type that lacks the method is ruled out: `total = 0` does not say what `total` has become by then.
        """
        if observed := file.tags_at(node) - kinds.NONE:
            return observed
        kind = self._kind(file, node) - kinds.NONE
        method = cst.ensure_type(file.parents[node], cst.Attribute).attr.value
        if not kind.isdisjoint({tag.TENSOR, tag.MODULE, tag.OTHER, tag.DTYPE, tag.DEVICE, tag.SIZES}):
            return kind
        has_method = any(name in kind and hasattr(built_in, method) for name, built_in in _BUILT_IN_TYPES)
        return kind if has_method else UNKNOWN

    def is_tensor_method(self, file: SourceFile, call: cst.Call) -> bool:
        """Return whether the call is surely one of a tensor's method."""
        if not isinstance(call.func, cst.Attribute) or self._project.referent(file, call.func):
            return False
        name, receiver = call.func.attr.value, self.of(file, call.func.value)
        if not receiver:
            return self._shows_a_tensor(file, call, call.func.value)
        if tag.TENSOR not in receiver:
            return False
        if self._is_shared(receiver, name) and not members.is_neutral(name, len(call.args)):
            return has_tensor_keyword(call)
        if file.tags_at(call.func.value) and receiver.isdisjoint({tag.SEQUENCE, tag.TEXT, tag.OTHER, tag.NUMPY}):
            return True
        if self._has_rule(f"Tensor.{name}"):
            return True
        return members.is_tensor_method_name(name) and name not in members.BUILT_IN_METHODS

    def _shows_a_tensor(self, file: SourceFile, call: cst.Call, receiver: cst.BaseExpression) -> bool:
        """Return whether a method's name, arguments and place show that its unknown receiver is a tensor."""
        name = called_name(call)
        if not members.is_tensor_method_name(name) or may_call_own(self._project, call):
            return False
        if members.is_tensor_only(name) or has_tensor_keyword(call):
            return True
        if not self._has_rule(f"Tensor.{name}") or name in members.BUILT_IN_METHODS:
            return False
        scope = file.scope_of[call]
        in_forward = scope.owner is not None and scope.outermost_function.name in ("forward", "backward")
        if name in members.NUMPY_METHODS:
            return in_forward
        if isinstance(receiver, cst.Subscript) and has_array_index(receiver):
            return True
        if name in members.CONVERSIONS:  # A module has these too.
            is_computed = isinstance(receiver, _ARITHMETIC) or isinstance(file.parents[call], _ARITHMETIC)
            return is_computed or (in_forward and isinstance(receiver, cst.Name))
        return in_forward or scope.owner in self._project.module_family

    def may_write_array(self, file: SourceFile, target: cst.Subscript) -> bool:
        """Return whether an assignment to `target`, whose container is unknown, may be one to a tensor."""
        if isinstance(target.value, cst.Call) or self._project.referent(file, target.value):
            return False
        keys = [self._kind(file, index) for index in index_values(target)]
        if any(key & {tag.TEXT, tag.OTHER} for key in keys):
            return False
        return self._project.uses_torch(file) or (has_array_index(target) and self.may_handle_tensors(file, target))

    def is_written_as_array(self, file: SourceFile, node: cst.CSTNode) -> bool:
        """Return whether to treat the unknown `x` of `x[i] = y` as a tensor.

        The code that is then emitted, `support.at`, is right for a list as well.
        """
        target = file.parents.get(node)
        if not isinstance(target, cst.Subscript) or target.value is not node:
            return False
        statement = file.statement_of(target)
        if target not in file.stores and not (isinstance(statement, cst.AugAssign) and statement.target is target):
            return False
        if not self.may_write_array(file, target):
            return False
        if isinstance(file.parents[target], cst.Element):  # A swap of a tensor's rows differs from one of a list's.
            return has_array_index(target)
        if not isinstance(node, cst.Name):
            return isinstance(node, cst.Attribute) and has_array_index(target)
        scope = file.scope_of[node]
        if node.value not in scope.bindings or not file.is_read_later(node, statement):
            return False
        # A write to a tensor is handed back to its aliases, or raises. That must not befall a dictionary.
        results = [statement.value for statement in scope.returns]
        is_result = bool(results) and all(result is not None and result.deep_equals(node) for result in results)
        keys = [self._kind(file, index) for index in index_values(target)]
        return is_result or has_array_index(target) or any(tag.TENSOR in key for key in keys)

    def may_have_own(self, file: SourceFile, node: cst.CSTNode, member: str) -> bool:
        """Return whether the value may be of a class of the project that defines `member`."""
        kind = self._kind(file, node)
        definers = [cls for cls in self._project.classes() if member in cls.bindings or member in cls.attributes]
        if classes := [part.cls for part in kind if isinstance(part, Instance)]:
            lineage = self._project.lineage
            return any(cls in lineage(other) or other in lineage(cls) for cls in classes for other in definers)
        return any(tag.MODULE not in kind or cls in self._project.module_family for cls in definers)

    def _is_shared(self, receiver: Kind, method: str) -> bool:
        """Return whether a receiver that may be a tensor may also be something else that has this method."""
        if tag.NUMPY in receiver and method in members.NUMPY_METHODS and method != "size":
            return True
        if tag.MODULE in receiver and method in members.CONVERSIONS:
            return True
        is_own = method in self._project.member_names and not receiver.isdisjoint({tag.OTHER, tag.MODULE})
        return is_own or (tag.TEXT in receiver and hasattr(str, method))
