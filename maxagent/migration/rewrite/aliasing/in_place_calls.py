"""Which calls to PyTorch change a tensor in place."""

from typing import Any

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.layers import LayerFinder, in_place_flag
from maxagent.migration.rewrite.analysis.inference import ResultTagOf
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.values import Values

# These change how a tensor is laid out, and leave its memory as it was.
LAYOUT_CHANGES = frozenset("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ detach_".split())
_PASS_THROUGH = ("nn.Identity", "nn.Dropout")


def subject_of(call: cst.Call, is_method: bool) -> cst.BaseExpression | None:
    """Return the tensor that an operator works on: a method's receiver, or else the first argument."""
    if is_method and isinstance(call.func, cst.Attribute):
        return call.func.value
    return call.args[0].value if call.args and not call.args[0].star else None


class InPlaceCalls:
    """Recognises, in one file, the operators and stock layers that work in place."""

    def __init__(
        self, project: Project, file: SourceFile, values: Values, layers: LayerFinder, result_tag_of: ResultTagOf
    ) -> None:
        self._project, self._file, self._values, self._result_tag_of = project, file, values, result_tag_of
        self._layers = layers

    def is_operator(self, call: cst.Call) -> bool:
        return self._values.torch_callee(call) is not None

    def subject(self, node: cst.BaseExpression) -> cst.BaseExpression | None:
        """Return the tensor that this operator or stock layer changes and returns, if it does."""
        if not isinstance(node, cst.Call):
            return None
        name, observed = self._values.torch_callee(node), self._values.observed(node)
        was_in_place = {tag.CHANGES_INPUT, tag.RETURNS_INPUT} <= observed and tag.OWN_MEMORY not in observed
        if name is None:
            is_function = bool(tag.tag_values(self._values.of(node.func), tag.TORCH_NAME))
            is_in_place = (was_in_place and is_function) or self._layer_flags(node) == {True}
            return subject_of(node, is_method=False) if is_in_place else None
        if self._result_tag_of(name) in (None, tag.MODULE, tag.OTHER) or name == "Tensor.requires_grad_":
            return None
        if name.endswith("_") or name.startswith("init.") or was_in_place or in_place_flag(node, name):
            is_tensor = self._result_tag_of(name) in (tag.TENSOR, tag.VARIABLE)
            return subject_of(node, self._values.is_tensor_method(node)) if is_tensor else None
        return None

    def may_be_in_place_layer(self, call: cst.Call) -> bool:
        """Return whether the callee may be a layer that was built with `inplace=True`."""
        callee, owner = self._values.of(call.func), self._file.scope_of[call].owner
        was_in_place = callee & {tag.IN_PLACE_LAYER, tag.FIRST_LAYER_IN_PLACE}
        if was_in_place or self._layers.may_work_in_place(self._file, call.func):
            return True
        if self._values.observed(call) or tag.MODULE not in callee or isinstance(call.func, cst.Attribute):
            return False
        # It is a loop's variable or the like, so any layer that its class builds may be the one.
        constructor = owner.method("__init__") if owner else None
        return any(self._flag_of_layer(self._file, built) for built in (constructor.calls if constructor else ()))

    def begins_in_place(self, call: cst.Call) -> bool:
        """Return whether it calls a `Sequential` whose first layer always overwrites its input."""
        assigned = self._assigned(call.func)
        return bool(assigned) and all(self._is_sequence_that_overwrites(file, value) for file, value in assigned)

    def _is_sequence_that_overwrites(self, file: SourceFile, value: Any) -> bool:
        if not self._is_call_of(file, value, "nn.Sequential") or not value.args:
            return False
        return bool(self._flag_of_layer(file, value.args[0].value))

    def may_return_input(self, call: cst.Call) -> bool:
        """Return whether some configuration makes the callee a layer that does nothing."""
        for file, value in self._assigned(call.func):
            options: list[Any] = [value.body, value.orelse] if isinstance(value, cst.IfExp) else [value]
            for option in options:
                is_empty = self._is_call_of(file, option, "nn.Sequential") and not option.args
                if is_empty or self._is_call_of(file, option, *_PASS_THROUGH):
                    return True
        return False

    def _is_call_of(self, file: SourceFile, node: Any, *names: str) -> bool:
        return isinstance(node, cst.Call) and self._project.torch_name(file, node.func) in names

    def _layer_flags(self, call: cst.Call) -> set[bool | None]:
        """Return the `inplace` flags of all the layers that are assigned to the callee."""
        return {self._flag_of_layer(file, value) for file, value in self._assigned(call.func)}

    def _flag_of_layer(self, file: SourceFile, built: cst.CSTNode | None) -> bool | None:
        """Return the `inplace` flag with which a stock layer is built, or None if that is not written out."""
        name = self._project.torch_name(file, built.func) if isinstance(built, cst.Call) else None
        return in_place_flag(built, name) if name and isinstance(built, cst.Call) else False

    def _assigned(self, callee: cst.BaseExpression) -> list[tuple[SourceFile, Any]]:
        """Return every value that the class and its ancestors give the callee, if it is an attribute of `self`."""
        scope = self._file.scope_of[callee]
        match callee:
            case cst.Attribute(value=base, attr=attr) if scope.owner and scope.is_self(base):
                classes = self._project.own_lineage(scope.owner)
                return [(cls.file, value) for cls in classes for value in cls.attributes.get(attr.value, ())]
        return []
