"""Which calls to PyTorch change a tensor in place."""

from collections.abc import Callable

import libcst as cst

from maxagent.migration import observation as tag
from maxagent.migration.analysis.project import Project
from maxagent.migration.analysis.scopes import Scope, SourceFile
from maxagent.migration.analysis.values import Values

# These change how a tensor is laid out, and leave its memory as it was.
LAYOUT_CHANGES = frozenset("squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ detach_".split())
# Their first parameter after the input is `inplace`.
_FLAG_COMES_FIRST = frozenset("relu relu6 selu silu mish hardswish hardsigmoid".split())


def subject_of(call: cst.Call, is_method: bool) -> cst.BaseExpression | None:
    if is_method and isinstance(call.func, cst.Attribute):
        return call.func.value
    return call.args[0].value if call.args and not call.args[0].star else None


def _is_flagged(call: cst.Call, name: str, position: int) -> bool:
    flags = [arg.value for arg in call.args if arg.keyword and arg.keyword.value == "inplace"]
    if name.rpartition(".")[2].lower() in _FLAG_COMES_FIRST:
        flags += [arg.value for arg in call.args[position : position + 1]]
    return any(isinstance(flag, cst.Name) and flag.value == "True" for flag in flags)


class InPlaceCalls:
    """`result_of` gives the tag of what a PyTorch function or `Tensor.method` returns, or None if it has no rule."""

    def __init__(
        self, project: Project, file: SourceFile, values: Values, result_of: Callable[[str], str | None]
    ) -> None:
        self._project, self._file, self._values, self._result_of = project, file, values, result_of

    def _name(self, call: cst.Call) -> str | None:
        if name := self._project.torch_name(self._file, call.func):
            return name
        if isinstance(call.func, cst.Attribute) and self._values.is_tensor_method(call):
            return f"Tensor.{call.func.attr.value}"
        return None

    def is_operator(self, call: cst.Call) -> bool:
        return self._name(call) is not None

    def subject(self, node: cst.BaseExpression) -> cst.BaseExpression | None:
        """The tensor that this operator or stock layer changes and returns, if it does."""
        if not isinstance(node, cst.Call):
            return None
        name, observed = self._name(node), self._values.observed(node)
        was_in_place = {tag.CHANGES_INPUT, tag.RETURNS_INPUT} <= observed and tag.OWN_MEMORY not in observed
        if name is None:
            is_in_place = was_in_place or self._is_in_place_layer(node)
            return subject_of(node, is_method=False) if is_in_place and self._is_stock(node) else None
        if self._result_of(name) in (None, tag.MODULE, tag.OTHER) or name == "Tensor.requires_grad_":
            return None
        if name.endswith("_") or name.startswith("init.") or was_in_place or _is_flagged(node, name, position=1):
            is_tensor = self._result_of(name) in (tag.TENSOR, tag.VARIABLE)
            return subject_of(node, self._values.is_tensor_method(node)) if is_tensor else None
        return None

    def _is_stock(self, call: cst.Call) -> bool:
        """A layer or function of PyTorch's, as far as was seen."""
        runs = tag.tag_values(self._values.observed(call.func), tag.RUNS)
        own = {scope.name for scope in self._project.module_family}
        if tag.MODULE in self._values.of(call.func):
            return not any(name.split(".")[-2] in own for name in runs if "." in name)
        return bool(tag.tag_values(self._values.of(call.func), tag.TORCH_NAME))

    def _is_in_place_layer(self, call: cst.Call) -> bool:
        """Where it did not run, `self.relu` is if every assignment is of something like `nn.ReLU(inplace=True)`."""
        if observed := self._values.observed(call):
            return tag.IN_PLACE_LAYER in self._values.observed(call.func) and tag.OWN_MEMORY not in observed
        scope = self._file.scope_of[call]
        match call.func:
            case cst.Attribute(value=cst.Name(value=base), attr=attr) if scope.owner and base == scope.self_name:
                classes = [cls for cls in self._project.lineage(scope.owner) if isinstance(cls, Scope)]
                assigned = [(cls.file, value) for cls in classes for value in cls.attributes.get(attr.value, ())]
                return bool(assigned) and all(
                    isinstance(value, cst.Call)
                    and _is_flagged(value, self._project.torch_name(file, value.func) or "", position=0)
                    for file, value in assigned
                )
        return False
