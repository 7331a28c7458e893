"""The places in a statement where a tensor is changed in place."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.control_flow import Point, unpacked
from maxagent.migration.rewrite.aliasing.in_place_calls import LAYOUT_CHANGES, InPlaceCalls
from maxagent.migration.rewrite.aliasing.origins import Origins
from maxagent.migration.rewrite.analysis.scopes import SourceFile, called_name
from maxagent.migration.rewrite.analysis.values import Values

_WRITING_NUMPY_METHODS = frozenset({"fill", "sort", "partition", "put"})
_WRITING_NUMPY_FUNCTIONS = frozenset(
    {"copyto", "shuffle", "put", "putmask", "place", "put_along_axis", "fill_diagonal"}
)


class By(enum.Enum):
    STATEMENT = enum.auto()  # `x[i] = y`, `x += y` or `x.data = y`.
    OPERATOR = enum.auto()  # `x.add_(y)`, or a stock layer with `inplace=True`.
    SOME_LAYER = enum.auto()  # A layer that may be such a one, which the new code asks.
    FIRST_LAYER = enum.auto()  # A `Sequential` that begins with such a layer.
    CALLEE = enum.auto()  # One of the project's functions, which gets it as the argument at `position`.
    HOLDER = enum.auto()  # One of them that writes to tensors in a container that it gets, or in its object.
    OTHER_CODE = enum.auto()  # NumPy, or a call that was seen to change it and cannot be followed.


@dataclass(frozen=True)
class Write:
    """`node` is the call, or the target of the assignment, that changes `tensor`."""

    node: Any
    tensor: cst.BaseExpression
    by: By
    position: int | None = None

    @property
    def only_layout(self) -> bool:
        if self.by is By.STATEMENT:
            return isinstance(self.node, cst.Attribute) and self.node is not self.tensor
        return self.by is By.OPERATOR and called_name(self.node) in LAYOUT_CHANGES

    @property
    def sets_elements(self) -> bool:
        return isinstance(self.node, cst.Subscript) or isinstance(self.tensor, cst.Subscript)


def write_by_call(call: cst.Call, file: SourceFile, values: Values, in_place: InPlaceCalls) -> Write | None:
    """A chain such as `x.mul_(2).add_(1)` is one write."""
    if subject := in_place.subject(call):
        outer = file.parents[file.parents[call]]
        if isinstance(outer, cst.Call) and in_place.is_operator(outer) and in_place.subject(outer) is call:
            return None
        while in_place.is_operator(call) and (inner := in_place.subject(subject)):
            subject = inner
        return Write(call, subject, By.OPERATOR)
    if array := _changed_by_numpy(call, values):
        return Write(call, array, By.OTHER_CODE)
    if not call.args or call.args[0].star or in_place.is_operator(call):
        return None
    if in_place.begins_in_place(call):
        return Write(call, call.args[0].value, By.FIRST_LAYER)
    if len(call.args) == 1 and in_place.may_be_in_place_layer(call):
        return Write(call, call.args[0].value, By.SOME_LAYER)
    return Write(call, call.args[0].value, By.OTHER_CODE) if tag.CHANGES_INPUT in values.observed(call) else None


def _changed_by_numpy(call: cst.Call, values: Values) -> cst.BaseExpression | None:
    arrays = [argument.value for argument in call.args if argument.keyword and argument.keyword.value == "out"]
    if called_name(call) in _WRITING_NUMPY_METHODS and isinstance(call.func, cst.Attribute):
        arrays.append(call.func.value)
    if called_name(call) in _WRITING_NUMPY_FUNCTIONS:
        arrays += [argument.value for argument in call.args[:1]]
    return next((array for array in arrays if values.of(array) & {tag.NUMPY, tag.TENSOR} == {tag.NUMPY}), None)


def _may_be_tensor(statement: cst.AugAssign, values: Values, origins: Origins) -> bool:
    if origins.is_tensor(statement.target):
        return True
    is_text_or_list = values.of(statement.value) & {tag.TEXT, tag.SEQUENCE}
    is_stored = origins.place(statement.target) is not None
    return is_stored and origins.is_unknown(statement.target) and not is_text_or_list


def writes_by_statement(point: Point, values: Values, origins: Origins) -> Iterator[Write]:
    is_augmented = isinstance(point.statement, cst.AugAssign)
    targets = [point.statement.target] if is_augmented else [part for t in point.targets for part in unpacked(t)]
    for target in targets:
        base = values.of(target.value) if isinstance(target, cst.Subscript | cst.Attribute) else frozenset()
        if isinstance(target, cst.Subscript) and tag.TENSOR in base:
            yield Write(target, target.value, By.STATEMENT)
        elif isinstance(target, cst.Subscript) and tag.NUMPY in base:
            yield Write(target, target.value, By.OTHER_CODE)
        elif is_augmented and origins.is_numpy(target):
            yield Write(target, target, By.OTHER_CODE)
        elif is_augmented and _may_be_tensor(point.statement, values, origins):
            yield Write(target, target, By.STATEMENT)
        elif isinstance(target, cst.Attribute) and target.attr.value == "data" and tag.TENSOR in base:
            yield Write(target, target.value, By.STATEMENT)
