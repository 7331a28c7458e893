"""Which of PyTorch's operators give a view of their input, and which only sometimes do."""

from collections.abc import Callable

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.in_place_calls import subject_of
from maxagent.migration.rewrite.aliasing.places import mentions_of
from maxagent.migration.rewrite.aliasing.state import AliasState, Link, Origin, Place, ViewKind, ViewStep, any_of
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, has_keyword, keyword_of
from maxagent.migration.rewrite.analysis.values import Values


def _of_kind(kind: ViewKind, names: str) -> dict[str, ViewKind]:
    return dict.fromkeys(names.split(), kind)


VIEWS = {
    **_of_kind("reshape", "view view_as squeeze unsqueeze unflatten"),
    **_of_kind("transpose", "t transpose swapaxes swapdims"),
    **_of_kind("detach", "detach Variable"),
    **_of_kind("split", "split chunk unbind tensor_split"),
    **_of_kind("other", "permute movedim moveaxis narrow select diagonal unfold expand expand_as broadcast_to"),
}
# These copy a tensor whose elements do not lie in order.
VIEWS_IF_CONTIGUOUS = {
    **_of_kind("reshape", "reshape reshape_as flatten ravel contiguous"),
    **_of_kind("other", "rearrange"),
}
ATTRIBUTE_VIEWS = {**_of_kind("transpose", "T mT"), **_of_kind("detach", "data")}
# A changed view of these kinds cannot be put back into its parent.
UNREPEATABLE_VIEWS = frozenset("real imag view_as_real view_as_complex as_strided".split())
# These return the tensor itself when they have nothing to do.
CONVERSIONS = frozenset("to type type_as float double half bfloat16 long int bool cpu cuda as_tensor dropout".split())
_SAME_IN_JAX = frozenset({"float32", "float16", "bfloat16"})


def view_step(kind: ViewKind, node: cst.CSTNode, *arguments: cst.CSTNode) -> ViewStep | None:
    """Return the step for a view that is taken with these arguments, or None if they cannot be evaluated again."""
    mentions = mentions_of(*arguments)
    return None if mentions is None else ViewStep(kind, node, mentions)


class ViewOperators:
    """The origins of calls to PyTorch's operators in one file. `origin_of` gives that of any expression.

    Some operators copy or not by their input's dtype or sizes. Such a call is followed as a view, with a test in the
    new code, unless its scope is in `assuming_copies`.
    """

    def __init__(
        self, file: SourceFile, values: Values, origin_of: Callable[[cst.BaseExpression, AliasState], Origin]
    ) -> None:
        self._file, self._values, self._origin_of = file, values, origin_of
        self.calls_that_may_copy: set[cst.Call] = set()
        self.assuming_copies: set[Scope] = set()

    def of(self, call: cst.Call, state: AliasState) -> Origin:
        """Return the origin of an operator's result."""
        name, observed = called_name(call), self._values.observed(call)
        subject = subject_of(call, self._values.is_tensor_method(call))
        if subject is None or name == "Parameter":
            return Origin()
        if name in ("from_numpy", "as_tensor") and not self._values.of(subject) & {tag.NUMPY, tag.TENSOR}:
            return Origin()
        origin, arguments = self._origin_of(subject, state), _other_arguments(call, subject)
        changes_dtype = any(tag.DTYPE in self._values.of(argument) for argument in arguments)
        wraps_numpy = name == "as_tensor" and self._values.is_numpy(subject) and not arguments
        if wraps_numpy or name in ("from_numpy", "numpy"):
            return origin.then(None)  # The observer compares the memory of tensors only.

        is_followed = self._file.scope_of[call] not in self.assuming_copies
        if is_followed and (conditional_view := self._view_or_copy(call, subject, origin, state)):
            self.calls_that_may_copy.add(call)
            return conditional_view
        was_shared = bool(tag.tag_values(observed, tag.IS_OPERAND) | tag.tag_values(observed, tag.VIEWS_OPERAND))
        if tag.OWN_MEMORY in observed and not was_shared:
            return Origin()
        if name in CONVERSIONS:
            return origin.uncertain()
        if name in UNREPEATABLE_VIEWS or (name == "view" and changes_dtype):
            return origin.then(None)
        if name in VIEWS:
            return origin.then(view_step(VIEWS[name], call, *arguments))
        if name not in VIEWS_IF_CONTIGUOUS:
            return self.as_observed(call, state)

        if was_shared:
            is_view = tag.OWN_MEMORY not in observed
        else:
            is_view = name != "rearrange" and _lies_in_order(origin, state)
            if name == "contiguous" and not is_view:
                return Origin()
        return origin.then(view_step(VIEWS_IF_CONTIGUOUS[name], call, *arguments) if is_view else None)

    def as_observed(self, call: cst.Call, state: AliasState) -> Origin:
        """Return the origin of any call's result, from the operands that it was seen to share memory with."""
        operands = {keyword_of(argument) or str(index): argument.value for index, argument in enumerate(call.args)}
        if isinstance(call.func, cst.Attribute):
            operands[tag.RECEIVER] = call.func.value
        observed, origins = self._values.observed(call), []
        for name, operand in operands.items():
            if tag.VIEWS_OPERAND + name in observed:
                origins.append(self._origin_of(operand, state).then(None))
            elif tag.IS_OPERAND + name in observed:
                origins.append(self._origin_of(operand, state))
        return any_of(origins)

    def view_or_copy(self, call: cst.Call, state: AliasState) -> Origin | None:
        """Return the origin that the call has when it gives a view, if its input's dtype or sizes decide that."""
        subject = subject_of(call, self._values.is_tensor_method(call))
        return self._view_or_copy(call, subject, self._origin_of(subject, state), state) if subject else None

    def _view_or_copy(
        self, call: cst.Call, subject: cst.BaseExpression, origin: Origin, state: AliasState
    ) -> Origin | None:
        """Do the work of `view_or_copy`, given the call's subject and that subject's origin."""
        name, arguments = called_name(call), _other_arguments(call, subject)
        if origin.link is None or mentions_of(*arguments) is None:
            return None
        if name in CONVERSIONS:
            is_followed = self._is_decided_by_dtype(call, subject, origin.link)
            return origin.then(view_step("conversion", call, *arguments)) if is_followed else None
        if name not in VIEWS_IF_CONTIGUOUS or name == "rearrange" or _lies_in_order(origin, state):
            return None
        # The new code works out the layout by repeating every step from a tensor whose elements lie in order.
        root, steps = origin.link.parent, origin.link.steps
        while (link := state.links.get(root)) and state.steps_behind(link):
            root, steps = link.parent, (*link.steps, *steps)
        has_uncertain_step = any(step.may_copy or step.kind == "unknown index" for step in steps)
        if has_uncertain_step or self._was_out_of_order(root, call):
            return None
        kind: ViewKind = "contiguous" if name == "contiguous" else "reshape or copy"
        return Origin(Link(root, steps), origin.shares).then(view_step(kind, call, *arguments))

    def _is_decided_by_dtype(self, conversion: cst.Call, subject: cst.BaseExpression, link: Link) -> bool:
        """Return whether the new code must compare dtypes to tell if a conversion copies.

        Otherwise it is a copy for sure, or the new code can test for the same array.
        """
        before = tag.tag_values(self._values.observed(subject), tag.ELEMENT_TYPE)
        after = tag.tag_values(self._values.observed(conversion), tag.ELEMENT_TYPE)
        if has_keyword(conversion, "copy") or "float64" in before:
            return False
        if before != after:  # Dtypes that differ in PyTorch may be one in JAX, as int64 and int32 are.
            return bool(after) and after <= _SAME_IN_JAX
        is_named = not link.steps and not isinstance(self._file.parents[conversion], cst.Attribute | cst.Subscript)
        return called_name(conversion) in ("float", "half", "bfloat16") and not is_named

    def _was_out_of_order(self, place: Place, user: cst.CSTNode) -> bool:
        """Return whether the tensor was seen not to be contiguous, for a reason that this function does not show."""
        reads = self._file.scope_of[user].reads[place.parameter][:1] if place.parameter else [place.node]
        return any(read and tag.OUT_OF_ORDER in self._values.observed(read) for read in reads)


def _other_arguments(call: cst.Call, subject: cst.BaseExpression) -> list[cst.BaseExpression]:
    return [argument.value for argument in call.args if argument.value is not subject]


def _lies_in_order(origin: Origin, state: AliasState) -> bool:
    """Return whether the tensor is contiguous, as far as this function shows."""
    for step in reversed(state.steps_behind(origin.link)):
        if step.kind not in ("reshape", "detach", "conversion"):
            return step.kind in ("contiguous", "reshape or copy")
    return True
