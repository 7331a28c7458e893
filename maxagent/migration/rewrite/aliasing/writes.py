"""The places in a statement where a tensor is changed in place."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.control_flow import Point
from maxagent.migration.rewrite.aliasing.in_place_calls import LAYOUT_CHANGES, InPlaceCalls
from maxagent.migration.rewrite.aliasing.places import Places
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, keyword_of, unpacked
from maxagent.migration.rewrite.analysis.values import Values

_WRITING_NUMPY_METHODS = frozenset({"fill", "sort", "partition", "put"})
_WRITING_NUMPY_FUNCTIONS = frozenset(
    {"copyto", "shuffle", "put", "putmask", "place", "put_along_axis", "fill_diagonal"}
)


class Writer(enum.Enum):
    """What makes a write."""

    STATEMENT = enum.auto()  # `x[i] = y`, `x += y` or `x.data = y`.
    OPERATOR = enum.auto()  # `x.add_(y)`, or a stock layer with `inplace=True`.
    SOME_LAYER = enum.auto()  # A layer that may be such a one, which the new code asks.
    FIRST_LAYER = enum.auto()  # A `Sequential` that begins with such a layer.
    CALLEE = enum.auto()  # One of the project's functions, which gets it as the argument at `position`.
    HOLDER = enum.auto()  # One of them that writes to tensors in a container that it gets, or in its object.
    OTHER_CODE = enum.auto()  # NumPy, or a call that was seen to change it and cannot be followed.


@dataclass(frozen=True)
class Write:
    """One in-place change of `tensor`. `node` is the call, or the target of the assignment, that makes it."""

    node: Any
    tensor: cst.BaseExpression
    writer: Writer
    position: int | None = None

    @property
    def only_layout(self) -> bool:
        """Whether the tensor gets another shape or other memory, and its views keep their values."""
        if self.writer is Writer.STATEMENT:
            return isinstance(self.node, cst.Attribute) and self.node is not self.tensor
        return self.writer is Writer.OPERATOR and called_name(self.node) in LAYOUT_CHANGES

    @property
    def sets_elements(self) -> bool:
        return isinstance(self.node, cst.Subscript) or isinstance(self.tensor, cst.Subscript)


def write_by_call(call: cst.Call, file: SourceFile, values: Values, in_place: InPlaceCalls) -> Write | None:
    """Return the write that an operator, a layer or NumPy makes in this call.

    A chain such as `x.mul_(2).add_(1)` is one write, which belongs to its last call.
    """
    if subject := in_place.subject(call):
        outer = file.parents[file.parents[call]]
        if isinstance(outer, cst.Call) and in_place.is_operator(outer) and in_place.subject(outer) is call:
            return None
        while in_place.is_operator(call) and (inner := in_place.subject(subject)):
            subject = inner
        return Write(call, subject, Writer.OPERATOR)
    if array := _changed_by_numpy(call, values):
        return Write(call, array, Writer.OTHER_CODE)
    if not call.args or call.args[0].star or in_place.is_operator(call):
        return None
    if in_place.begins_in_place(call):
        return Write(call, call.args[0].value, Writer.FIRST_LAYER)
    if len(call.args) == 1 and in_place.may_be_in_place_layer(call):
        return Write(call, call.args[0].value, Writer.SOME_LAYER)
    return Write(call, call.args[0].value, Writer.OTHER_CODE) if tag.CHANGES_INPUT in values.observed(call) else None


def _changed_by_numpy(call: cst.Call, values: Values) -> cst.BaseExpression | None:
    arrays = [argument.value for argument in call.args if keyword_of(argument) == "out"]
    if called_name(call) in _WRITING_NUMPY_METHODS and isinstance(call.func, cst.Attribute):
        arrays.append(call.func.value)
    if called_name(call) in _WRITING_NUMPY_FUNCTIONS:
        arrays += [argument.value for argument in call.args[:1]]
    return next((array for array in arrays if values.of(array) & {tag.NUMPY, tag.TENSOR} == {tag.NUMPY}), None)


def _may_be_tensor(statement: cst.AugAssign, values: Values, places: Places) -> bool:
    if values.is_tensor(statement.target):
        return True
    is_text_or_list = values.of(statement.value) & {tag.TEXT, tag.SEQUENCE}
    is_stored = places.of(statement.target) is not None
    return is_stored and values.may_be_unseen_tensor(statement.target) and not is_text_or_list


def writes_by_statement(point: Point, values: Values, places: Places) -> Iterator[Write]:
    """Yield the writes that the point's own assignment makes."""
    is_augmented = isinstance(point.statement, cst.AugAssign)
    targets = (
        [point.statement.target] if is_augmented else [part for whole in point.targets for part in unpacked(whole)]
    )
    for target in targets:
        base = values.of(target.value) if isinstance(target, cst.Subscript | cst.Attribute) else frozenset()
        if isinstance(target, cst.Subscript) and tag.TENSOR in base:
            yield Write(target, target.value, Writer.STATEMENT)
        elif isinstance(target, cst.Subscript) and tag.NUMPY in base:
            yield Write(target, target.value, Writer.OTHER_CODE)
        elif is_augmented and values.is_numpy(target):
            yield Write(target, target, Writer.OTHER_CODE)
        elif is_augmented and _may_be_tensor(point.statement, values, places):
            yield Write(target, target, Writer.STATEMENT)
        elif isinstance(target, cst.Attribute) and target.attr.value == "data" and tag.TENSOR in base:
            yield Write(target, target.value, Writer.STATEMENT)
