"""Calls that change a tensor in place. One whose change is seen moves to a line of its own, above its statement."""

import itertools
from dataclasses import dataclass, field

import libcst as cst

from maxagent.migration.rewrite.aliasing import evaluation_order
from maxagent.migration.rewrite.aliasing.callees import parameter_names
from maxagent.migration.rewrite.aliasing.hand_back import HandBack, Way
from maxagent.migration.rewrite.aliasing.scope_plan import Planned
from maxagent.migration.rewrite.aliasing.writes import By
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.engine.templates import bracketed
from maxagent.migration.rewrite.handlers import in_place
from maxagent.migration.rewrite.handlers.operators import operator_name
from maxagent.migration.rewrite.handlers.views import Views


@dataclass
class Lifted:
    """`replaces_statement` is true if the statement was no more than one of these calls."""

    lines: list[str] = field(default_factory=list)
    replaces_statement: bool = False


def lift_writing_calls(context: Context, statement: cst.CSTNode) -> Lifted:
    """Rewriting the statement afterwards gives what is left of it."""
    lifted = Lifted()
    calls = (
        planned
        for planned in context.aliasing.writes_in(context.file, statement)
        if planned.write.by is not By.STATEMENT
    )
    for node, plans in itertools.groupby(calls, lambda planned: planned.write.node):
        if isinstance(node, cst.Call):
            _WritingCall(context, node, list(plans), lifted).rewrite()
        else:
            lifted.lines += filter(None, (in_place.refusal(context, planned) for planned in plans))
    return lifted


class _WritingCall:
    def __init__(self, context: Context, call: cst.Call, plans: list[Planned], lifted: Lifted) -> None:
        self._context, self._call, self._plans, self._lifted = context, call, plans, lifted
        self._point, self._scope = plans[0].point, context.file.scope_of[call]
        self._is_statement = isinstance(context.parent(call), cst.Expr)
        self._site = context.aliasing.sharing.callees.site(context.file, call)

    def rewrite(self) -> None:
        context, call, first = self._context, self._call, self._plans[0]
        seen = [planned for planned in self._plans if planned.back.is_seen]
        hand_back = context.aliasing.hand_back_at(self._site) if first.write.by is By.CALLEE else None
        self._refuse_stale_arrays()
        if first.write.by is By.OPERATOR and self._writes_by_itself(first):
            return
        if first.write.by is By.OTHER_CODE and self._callee_writes_to_variable(first):
            return
        if first.write.by is By.SOME_LAYER and seen and not self._can_follow(first):
            self._refuse_if_in_place()
        elif refused := next(filter(None, (in_place.refusal(context, planned) for planned in self._plans)), None):
            context.replace(call, refused)
        elif not seen:
            if hand_back and hand_back.way is Way.MORE_RESULTS and not self._is_statement:
                context.replace(call, f"{context.code(call)}[0]")
        elif first.write.by is By.OTHER_CODE:
            self._refuse(f"a call that changes {code_of(first.write.tensor)} in place")
        elif not evaluation_order.runs_once(context.file, call, self._point):
            self._rewrite_where_it_stands(first, hand_back)
        else:
            self._lift_earlier_computations(seen)
            if hand_back and hand_back.way is not Way.RESULT:
                self._lift_handing_back(hand_back)
            elif first.write.by is By.SOME_LAYER:
                self._lift_asking_the_layer(first)
            else:
                self._lift(seen[0])

    def _writes_by_itself(self, planned: Planned) -> bool:
        """Its subject is a variable, or taken for one, and no array that was read from it is still needed."""
        context, back = self._context, planned.back
        root = in_place.without_data(context, planned.write.tensor)
        if not operator_name(context, self._call) or back.undecided or back.refreshes or back.rebinds:
            return False
        is_taken_for_one = not isinstance(root, cst.Name) or not back.is_seen
        is_variable = context.values.is_variable(root)
        if is_variable and not self._is_statement:
            return True
        code = in_place.filling(context, self._call) if is_taken_for_one or is_variable else None
        if code:
            context.replace(self._call, code)
        return code is not None

    def _callee_writes_to_variable(self, planned: Planned) -> bool:
        """One of the project's functions is given a variable, and no array that was read from it is still needed."""
        back = planned.back
        is_variable = self._context.values.is_variable(planned.write.tensor)
        return is_variable and bool(self._site.callees) and not (back.undecided or back.refreshes or back.rebinds)

    def _refuse_stale_arrays(self) -> None:
        context = self._context
        if not evaluation_order.runs_once(context.file, self._call, self._point):
            return
        for name in (name for planned in self._plans for name in planned.stale_if_arrays):
            context.note_gap(self._call, f"if {name} is an array, this raises, since the call may change it in place")
            what = f"an in-place change that may also reach {name}"
            self._lifted.lines.append(f"{context.support}.unless_array({name}, {what!r})")

    def _can_follow(self, planned: Planned) -> bool:
        runs_once = evaluation_order.runs_once(self._context.file, self._call, self._point)
        return runs_once and not planned.back.undecided and not planned.lost

    def _refuse_if_in_place(self) -> None:
        context, call = self._context, self._call
        context.note_gap(call, "this raises if the layer works in place, since that may reach other arrays")
        arguments = f"{context.code(call.func)}, {context.array(call.args[0].value)}"
        context.replace(call, f"{context.support}.call_unless_in_place({arguments})")

    def _refuse(self, what: str) -> None:
        self._context.replace(self._call, f"{self._context.untranslated(self._call, what)}()")

    def _new_value(self, planned: Planned) -> str:
        context = self._context
        if planned.write.by is By.FIRST_LAYER:
            return f"{bracketed(context.code(self._call.func))}[0]({context.array(planned.write.tensor)})"
        if operator_name(context, self._call):
            return in_place.result_of(context, self._call)
        return code_of(self._with_arrays())

    def _with_arrays(self) -> cst.Call:
        """The call, with the tensors that it writes to read from their variables."""
        written = [planned.write.tensor for planned in self._plans]
        rewritten = cst.ensure_type(self._context.rewrite(self._call), cst.Call)
        arguments = list(rewritten.args)
        for index, argument in enumerate(self._call.args):
            if argument.value in written:
                arguments[index] = arguments[index].with_changes(value=self._context.array_node(argument.value))
        return rewritten.with_changes(args=arguments)

    def _rewrite_where_it_stands(self, planned: Planned, hand_back: HandBack | None) -> None:
        context, link = self._context, planned.back.link
        assert link is not None
        views = Views(context, planned)
        gives_value = planned.write.by is By.OPERATOR or (hand_back is not None and hand_back.way is Way.RESULT)
        is_alone = gives_value and len(self._plans) == 1 and not views.around([])
        is_local = link.parent.code in self._scope.bindings and not evaluation_order.comprehensions_around(
            context.file, self._call, self._point
        )
        if is_alone and link.parent.is_variable:
            stored = f"{context.support}.assign({views.name(link.parent)}, {views.put(link, self._new_value(planned))})"
            context.replace(self._call, views.taken(link.steps, f"{stored}[...]"))
        elif is_alone and is_local and not link.steps:
            context.replace(self._call, f"({link.parent.code} := {self._new_value(planned)})")
        else:
            self._refuse("an in-place change in an expression that runs only sometimes, or several times")

    def _lift_earlier_computations(self, seen: list[Planned]) -> None:
        """They must go on reading the old values."""
        context = self._context
        changed = {place.holder.partition(".")[0] for planned in seen for place in planned.back.changed}
        changed |= {holder.partition(".")[0] for planned in seen for holder in planned.back.rebinds}
        reads = sorted((read for read in self._point.reads if read.value in changed), key=context.file.position)
        earlier = (evaluation_order.computation_before(context.file, read, self._call, self._point) for read in reads)
        for node in dict.fromkeys(filter(None, earlier)):
            name = self._temporary("earlier")
            self._lifted.lines.append(f"{name} = {bracketed(context.code(node), 1)}")
            context.replace(node, name)

    def _temporary(self, stem: str) -> str:
        count = sum(f"{stem}" in line.partition(" = ")[0] for line in self._lifted.lines)
        return self._scope.unused_name(f"{stem}_{count + 1}" if count else stem)

    def _lift(self, planned: Planned) -> None:
        context, tensor = self._context, planned.write.tensor
        value, result, link = self._new_value(planned), context.array(tensor), planned.back.link
        if link and (link.is_doubtful or any(step.kind == "unknown index" for step in link.steps)):
            result = self._temporary("result")  # If the tensor is a copy, reading it again would miss the write.
            self._lifted.lines.append(f"{result} = {value}")
            value = result
        self._lifted.lines += in_place.written(context, planned, value)
        if planned.write.by is By.FIRST_LAYER:
            context.replace(self._call, f"{bracketed(context.code(self._call.func))}[1:]({result})")
        else:
            context.replace(self._call, result)
            self._lifted.replaces_statement |= self._is_statement

    def _lift_asking_the_layer(self, planned: Planned) -> None:
        context, link = self._context, planned.back.link
        assert link is not None
        views, arguments = (
            Views(context, planned),
            f"{context.code(self._call.func)}, {context.array(planned.write.tensor)}",
        )
        if not link.steps and views.is_plain_target(link.parent) and not planned.back.rebinds:
            left, following = views.target(link.parent), views.around([])
        else:
            left = self._temporary("left")
            following = in_place.written(context, planned, left)
        result = self._result_target(is_last=not following)
        self._lifted.lines += [f"{result}, {left} = {context.support}.call_in_place({arguments})", *following]

    def _lift_handing_back(self, hand_back: HandBack) -> None:
        context, call = self._context, self._with_arrays()
        seen = {planned.write.position: planned for planned in self._plans if planned.back.is_seen}
        positions = [position for position in hand_back.positions if hand_back.changes_result or position in seen]
        if hand_back.way is Way.VARIABLES:
            keys = ", ".join(self._key(position) for position in positions)
            function = f"{context.support}.handing_back({code_of(call.func)}, {keys})"
            call = call.with_changes(func=cst.parse_expression(function))

        targets, following = [], []
        for position in positions:
            planned = seen.get(position)
            link = planned.back.link if planned else None
            if planned is None or link is None:
                targets.append("_")
            elif not link.steps and Views(context, planned).is_plain_target(link.parent) and not planned.back.rebinds:
                targets.append(Views(context, planned).target(link.parent))
                following += Views(context, planned).around([])
            else:
                names = (name for callee in self._site.callees for name in parameter_names(callee)[position:])
                targets.append(self._scope.unused_name(f"new_{next(names)}"))
                following += in_place.written(context, planned, targets[-1])

        if hand_back.way is Way.ONLY_RESULTS:
            context.replace(self._call, "None")
            self._lifted.replaces_statement |= self._is_statement
        else:
            targets.insert(0, self._result_target(is_last=not following))
        self._lifted.lines += [f"{', '.join(targets)} = {code_of(call)}", *following]

    def _key(self, position: int) -> str:
        argument = self._site.argument(position)
        assert argument is not None
        return repr(argument.keyword.value) if argument.keyword else str(self._call.args.index(argument))

    def _result_target(self, is_last: bool) -> str:
        """The statement's own target, if nothing has to come between the call and the assignment."""
        parent = self._context.parent(self._call)
        if self._is_statement or (is_last and isinstance(parent, cst.Assign) and self._assigns_only_names(parent)):
            self._lifted.replaces_statement = True
            return "_" if self._is_statement else bracketed(code_of(self._point.targets[0]), 1)
        name = self._temporary("result")
        self._context.replace(self._call, name)
        return name

    def _assigns_only_names(self, statement: cst.Assign) -> bool:
        target = statement.targets[0].target
        parts = [element.value for element in target.elements] if isinstance(target, cst.Tuple) else [target]
        return len(statement.targets) == 1 and all(isinstance(part, cst.Name) for part in parts)
