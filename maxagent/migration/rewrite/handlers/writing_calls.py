"""Calls that change a tensor in place. One whose change is seen moves to a line of its own, above its statement."""

import itertools
from dataclasses import dataclass, field

import libcst as cst

from maxagent.migration.rewrite.aliasing import evaluation_order
from maxagent.migration.rewrite.aliasing.hand_back import Convention, HandBack
from maxagent.migration.rewrite.aliasing.scope_plan import PlannedWrite
from maxagent.migration.rewrite.aliasing.writes import Writer
from maxagent.migration.rewrite.analysis.syntax import code_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import Precedence, bracketed
from maxagent.migration.rewrite.handlers import in_place
from maxagent.migration.rewrite.handlers.operators import operator_name
from maxagent.migration.rewrite.handlers.views import ViewWriter


@dataclass
class Lifted:
    """The lines that move out of a statement, to stand above it.

    If the statement was no more than one such call, they replace it.
    """

    lines: list[str] = field(default_factory=list)
    replaces_statement: bool = False


def lift_writing_calls(context: Context, statement: cst.CSTNode) -> Lifted:
    """Return the lines for the statement's writing calls. Rewriting it afterwards gives what is left of it."""
    lifted = Lifted()
    calls = (
        planned
        for planned in context.writes.writes_in(context.file, statement)
        if planned.write.writer is not Writer.STATEMENT
    )
    for node, plans in itertools.groupby(calls, lambda planned: planned.write.node):
        if isinstance(node, cst.Call):
            _WritingCall(context, node, list(plans), lifted).rewrite()
        else:
            lifted.lines += filter(None, (in_place.refusal(context, planned) for planned in plans))
    return lifted


class _WritingCall:
    """Rewrites one call that writes. `plans` has one write for each argument that it changes."""

    def __init__(self, context: Context, call: cst.Call, plans: list[PlannedWrite], lifted: Lifted) -> None:
        self._context, self._call, self._plans, self._lifted = context, call, plans, lifted
        self._point, self._scope = plans[0].point, context.file.scope_of[call]
        self._is_statement = isinstance(context.parent(call), cst.Expr)
        self._site = context.aliases.callees.invocation(context.file, call)

    def rewrite(self) -> None:
        """Replace the call in the context, and add to `lifted` whatever must come before its statement."""
        context, call, first = self._context, self._call, self._plans[0]
        seen = [planned for planned in self._plans if planned.write_back.is_seen]
        hand_back = context.writes.hand_back_at(self._site) if first.write.writer is Writer.CALLEE else None
        self._refuse_stale_arrays()
        if first.write.writer is Writer.OPERATOR and self._writes_by_itself(first):
            return
        if first.write.writer is Writer.OTHER_CODE and self._callee_writes_to_variable(first):
            return
        if first.write.writer is Writer.SOME_LAYER and seen and not self._can_follow(first):
            self._refuse_if_in_place()
        elif refused := next(filter(None, (in_place.refusal(context, planned) for planned in self._plans)), None):
            context.replace(call, refused)
        elif not seen:
            if hand_back and hand_back.convention is Convention.MORE_RESULTS and not self._is_statement:
                context.replace(call, f"{context.code(call)}[0]")
        elif first.write.writer is Writer.OTHER_CODE:
            self._refuse(f"a call that changes {code_of(first.write.tensor)} in place")
        elif not evaluation_order.runs_once(context.file, call, self._point):
            self._rewrite_where_it_stands(first, hand_back)
        else:
            self._lift_earlier_computations(seen)
            if hand_back and hand_back.convention is not Convention.RESULT:
                self._lift_handing_back(hand_back)
            elif first.write.writer is Writer.SOME_LAYER:
                self._lift_asking_the_layer(first)
            else:
                self._lift(seen[0])

    def _writes_by_itself(self, planned: PlannedWrite) -> bool:
        """Return whether the operator can set a variable where it stands, and if so arrange that.

        Its subject must be a variable, or be taken for one, and no array that was read from it may still be needed.
        """
        context, write_back = self._context, planned.write_back
        root = in_place.without_data(context, planned.write.tensor)
        if not operator_name(context, self._call) or _leaves_stale_arrays(planned):
            return False
        is_taken_for_one = not isinstance(root, cst.Name) or not write_back.is_seen
        is_variable = context.values.is_variable(root)
        if is_variable and not self._is_statement:
            return True
        code = in_place.filling_call(context, self._call) if is_taken_for_one or is_variable else None
        if code:
            context.replace(self._call, code)
        return code is not None

    def _callee_writes_to_variable(self, planned: PlannedWrite) -> bool:
        """Return whether one of the project's functions is given a variable, and so sets it by itself."""
        is_variable = self._context.values.is_variable(planned.write.tensor)
        return is_variable and bool(self._site.callees) and not _leaves_stale_arrays(planned)

    def _refuse_stale_arrays(self) -> None:
        """Add a check for each name of unknown kind that would miss the write if it were an array."""
        context = self._context
        if not evaluation_order.runs_once(context.file, self._call, self._point):
            return
        for name in (name for planned in self._plans for name in planned.stale_if_arrays):
            context.note_gap(self._call, f"if {name} is an array, this raises, since the call may change it in place")
            what = f"an in-place change that may also reach {name}"
            self._lifted.lines.append(f"{context.support}.unless_array({name}, {what!r})")

    def _can_follow(self, planned: PlannedWrite) -> bool:
        runs_once = evaluation_order.runs_once(self._context.file, self._call, self._point)
        return runs_once and not planned.write_back.undecided and not planned.lost

    def _refuse_if_in_place(self) -> None:
        context, call = self._context, self._call
        context.note_gap(call, "this raises if the layer works in place, since that may reach other arrays")
        arguments = f"{context.code(call.func)}, {context.array(call.args[0].value)}"
        context.replace(call, f"{context.support}.call_unless_in_place({arguments})")

    def _refuse(self, what: str) -> None:
        self._context.replace(self._call, f"{self._context.untranslated(self._call, what)}()")

    def _new_value(self, planned: PlannedWrite) -> str:
        """Return the code for the value that the call leaves in its tensor."""
        context = self._context
        if planned.write.writer is Writer.FIRST_LAYER:
            return f"{bracketed(context.code(self._call.func))}[0]({context.array(planned.write.tensor)})"
        if operator_name(context, self._call):
            return in_place.value_after(context, self._call)
        return code_of(self._with_arrays())

    def _with_arrays(self) -> cst.Call:
        """Return the rewritten call, with the tensors that it writes to read from their variables."""
        written = [planned.write.tensor for planned in self._plans]
        rewritten = cst.ensure_type(self._context.rewrite(self._call), cst.Call)
        arguments = list(rewritten.args)
        for index, argument in enumerate(self._call.args):
            if argument.value in written:
                arguments[index] = arguments[index].with_changes(value=self._context.array_node(argument.value))
        return rewritten.with_changes(args=arguments)

    def _rewrite_where_it_stands(self, planned: PlannedWrite, hand_back: HandBack | None) -> None:
        """Rewrite a call that runs only sometimes, or several times, and so cannot move to a line above."""
        context, link = self._context, planned.write_back.link
        assert link is not None
        views = ViewWriter(context, planned)
        gives_value = planned.write.writer is Writer.OPERATOR or (
            hand_back is not None and hand_back.convention is Convention.RESULT
        )
        is_alone = gives_value and len(self._plans) == 1 and not views.around([])
        in_comprehension = bool(evaluation_order.comprehensions_around(context.file, self._call, self._point))
        is_local = link.parent.code in self._scope.bindings and not in_comprehension
        if is_alone and link.parent.is_variable:
            stored = f"{context.support}.assign({views.name(link.parent)}, {views.put(link, self._new_value(planned))})"
            context.replace(self._call, views.taken(link.steps, f"{stored}[...]"))
        elif is_alone and is_local and not link.steps:
            context.replace(self._call, f"({link.parent.code} := {self._new_value(planned)})")
        else:
            self._refuse("an in-place change in an expression that runs only sometimes, or several times")

    def _lift_earlier_computations(self, seen: list[PlannedWrite]) -> None:
        """Move out what the statement computes before the call, which must go on reading the old values."""
        context = self._context
        changed = {place.holder.partition(".")[0] for planned in seen for place in planned.write_back.changed}
        changed |= {holder.partition(".")[0] for planned in seen for holder in planned.write_back.rebinds}
        reads = sorted((read for read in self._point.reads if read.value in changed), key=context.file.position)
        earlier = (evaluation_order.computation_before(context.file, read, self._call, self._point) for read in reads)
        for node in dict.fromkeys(filter(None, earlier)):
            name = self._temporary("earlier")
            self._lifted.lines.append(f"{name} = {bracketed(context.code(node), Precedence.LAMBDA)}")
            context.replace(node, name)

    def _temporary(self, stem: str) -> str:
        """Return a name, made from `stem`, that neither the scope nor the lifted lines use yet."""
        count = sum(stem in line.partition(" = ")[0] for line in self._lifted.lines)
        return self._scope.unused_name(f"{stem}_{count + 1}" if count else stem)

    def _lift(self, planned: PlannedWrite) -> None:
        """Move out a call whose result is the tensor's new value."""
        context, tensor = self._context, planned.write.tensor
        value, result, link = self._new_value(planned), context.array(tensor), planned.write_back.link
        if link and (link.may_copy or any(step.kind == "unknown index" for step in link.steps)):
            result = self._temporary("result")  # If the tensor is a copy, reading it again would miss the write.
            self._lifted.lines.append(f"{result} = {value}")
            value = result
        self._lifted.lines += in_place.written(context, planned, value)
        if planned.write.writer is Writer.FIRST_LAYER:
            context.replace(self._call, f"{bracketed(context.code(self._call.func))}[1:]({result})")
        else:
            context.replace(self._call, result)
            self._lifted.replaces_statement |= self._is_statement

    def _lift_asking_the_layer(self, planned: PlannedWrite) -> None:
        """Move out the call of a layer that may work in place, which `support.call_in_place` finds out."""
        context, link = self._context, planned.write_back.link
        assert link is not None
        views = ViewWriter(context, planned)
        arguments = f"{context.code(self._call.func)}, {context.array(planned.write.tensor)}"
        if not link.steps and views.is_plain_target(link.parent) and not planned.write_back.rebinds:
            left, following = views.target(link.parent), views.around([])
        else:
            left = self._temporary("left")
            following = in_place.written(context, planned, left)
        result = self._result_target(is_last=not following)
        self._lifted.lines += [f"{result}, {left} = {context.support}.call_in_place({arguments})", *following]

    def _lift_handing_back(self, hand_back: HandBack) -> None:
        """Move out the call of a function that hands back its changed arguments, and assign those."""
        context, call = self._context, self._with_arrays()
        seen = {planned.write.position: planned for planned in self._plans if planned.write_back.is_seen}
        positions = [position for position in hand_back.positions if hand_back.changes_result or position in seen]
        if hand_back.convention is Convention.VARIABLES:
            keys = ", ".join(self._key(position) for position in positions)
            function = f"{context.support}.handing_back({code_of(call.func)}, {keys})"
            call = call.with_changes(func=cst.parse_expression(function))

        targets, following = [], []
        for position in positions:
            planned = seen.get(position)
            link = planned.write_back.link if planned else None
            if planned is None or link is None:
                targets.append("_")
                continue
            views = ViewWriter(context, planned)
            if not link.steps and views.is_plain_target(link.parent) and not planned.write_back.rebinds:
                targets.append(views.target(link.parent))
                following += views.around([])
            else:
                names = (name for callee in self._site.callees for name in callee.parameter_names[position:])
                targets.append(self._scope.unused_name(f"new_{next(names)}"))
                following += in_place.written(context, planned, targets[-1])

        if hand_back.convention is Convention.ONLY_RESULTS:
            context.replace(self._call, "None")
            self._lifted.replaces_statement |= self._is_statement
        else:
            targets.insert(0, self._result_target(is_last=not following))
        self._lifted.lines += [f"{', '.join(targets)} = {code_of(call)}", *following]

    def _key(self, position: int) -> str:
        """Return the code for the keyword, or else the index, under which the call passes this argument."""
        argument = self._site.argument(position)
        assert argument is not None
        return repr(argument.keyword.value) if argument.keyword else str(self._call.args.index(argument))

    def _result_target(self, is_last: bool) -> str:
        """Return the target for the lifted call's result.

        That is the statement's own target if the call `is_last`, so that nothing has to come between the two.
        """
        parent = self._context.parent(self._call)
        if self._is_statement or (is_last and isinstance(parent, cst.Assign) and self._assigns_only_names(parent)):
            self._lifted.replaces_statement = True
            return "_" if self._is_statement else bracketed(code_of(self._point.targets[0]), Precedence.LAMBDA)
        name = self._temporary("result")
        self._context.replace(self._call, name)
        return name

    def _assigns_only_names(self, statement: cst.Assign) -> bool:
        target = statement.targets[0].target
        parts = [element.value for element in target.elements] if isinstance(target, cst.Tuple) else [target]
        return len(statement.targets) == 1 and all(isinstance(part, cst.Name) for part in parts)


def _leaves_stale_arrays(planned: PlannedWrite) -> bool:
    """Return whether an array that was taken from the written tensor may still be read."""
    write_back = planned.write_back
    return bool(write_back.undecided or write_back.refreshes or write_back.rebinds)
