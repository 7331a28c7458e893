"""Code that takes a view of an array, that puts a changed view back, and that carries a write over to its aliases."""

from collections.abc import Sequence

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.aliasing.scope_plan import PlannedWrite
from maxagent.migration.rewrite.aliasing.state import Link, Place, ViewStep
from maxagent.migration.rewrite.aliasing.write_back import View
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import code_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import Precedence, bracketed
from maxagent.migration.rewrite.handlers import subscripts
from maxagent.migration.rewrite.handlers.operators import operator_name, translate


def argument_name(context: Context, function: Scope, parameter: str) -> str:
    """Return the name under which the function keeps the caller's tensor, whatever becomes of the parameter."""
    if parameter in context.writes.taken_as_variables(function):
        return function.unused_name(f"{parameter}_variable")
    plans = context.writes.plans.get(function, ())
    is_rebound = function.bindings[parameter][1:] or any(
        planned.may_be_number and code_of(planned.write.node) == parameter for planned in plans
    )
    return function.unused_name(f"{parameter}_argument") if is_rebound else parameter


def _moving_elements(steps: Sequence[ViewStep]) -> list[ViewStep]:
    """Return the steps that change which elements lie where."""
    return [step for step in steps if step.kind not in ("detach", "conversion", "contiguous")]


class ViewReader:
    """Emits the code that reads places and takes views in one scope.

    A step can be repeated as it is written: had its `mentions` changed since, the view would have no link.
    """

    def __init__(self, context: Context, scope: Scope) -> None:
        self._context, self._scope = context, scope

    def name(self, place: Place) -> str:
        """Return the code that names the place, which for a variable is the variable itself."""
        if place.parameter:
            return argument_name(self._context, self._scope, place.parameter)
        return self._context.code(place.node) if place.node else place.code

    def _is_variable(self, place: Place) -> bool:
        return place.is_variable or place.parameter in self._context.writes.taken_as_variables(self._scope)

    def read(self, place: Place) -> str:
        """Return the code for the array at the place."""
        if self._is_variable(place):
            return f"{self.name(place)}[...]"
        return self._context.array(place.node) if place.node else self.name(place)

    def take(self, link: Link) -> str:
        """Return the code that takes the link's view from its parent."""
        return self.taken(link.steps, self.read(link.parent))

    def taken(self, steps: Sequence[ViewStep], array: str) -> str:
        """Return the code that applies the steps to `array`."""
        context = self._context
        for step in steps:
            match step.node:
                case cst.Subscript():
                    array = f"{bracketed(array)}[{''.join(map(code_of, subscripts.tensor_index(context, step.node)))}]"
                case cst.Attribute(attr=cst.Name(value="data")):
                    array = f"jax.lax.stop_gradient({array})"
                case cst.Attribute(attr=cst.Name(value=attribute)):
                    array = f"{bracketed(array)}.{attribute}"
                case cst.Call() if name := operator_name(context, step.node):
                    array = translate(context, step.node, name, array).code
                case cst.Call():
                    call = context.descend(step.node)
                    array = code_of(call.with_deep_changes(call.args[0], value=cst.parse_expression(array)))
                case _:
                    array = f"{bracketed(array)}[{step.position}]"
        return array

    def test_for_view(self, link: Link) -> str:
        """Return the code that tests whether the link gives a view, or "" if it always does.

        An index, a dtype or a size may decide that.
        """
        context, whole = self._context, self.read(link.parent)
        steps = (step for step in link.steps if step.kind == "unknown index")
        parts = (element.slice for step in steps for element in step.node.slice if isinstance(element.slice, cst.Index))
        indices = [context.code(part.value) for part in parts if not isinstance(part.value, cst.Ellipsis)]
        tests = [f"{context.support}.gives_view({', '.join(indices)})"] if indices else []
        for end, step in enumerate(link.steps, 1):
            if step.kind == "conversion":
                tests.append(f"{bracketed(self.taken([step], whole))}.dtype == {bracketed(whole)}.dtype")
            elif step.may_copy:
                function = "is_contiguous" if step.kind == "contiguous" else "is_strided"
                tests.append(f"{context.support}.{function}({whole}, {self._as_function(link.steps[:end])})")
        return " and ".join(tests)

    def _as_function(self, steps: Sequence[ViewStep]) -> str:
        name = self._scope.unused_name("whole")
        return f"lambda {name}: {self.taken(_moving_elements(steps), name)}"


class ViewWriter(ViewReader):
    """Emits the assignments for one planned write."""

    def __init__(self, context: Context, planned: PlannedWrite) -> None:
        super().__init__(context, context.file.scope_of[planned.write.node])
        self._node, self._write_back = planned.write.node, planned.write_back
        self._only_layout = planned.write.only_layout

    def around(self, write: Sequence[str]) -> list[str]:
        """Return the statements of the write itself, between those that prepare for it and those that carry it over."""
        write_back, support = self._write_back, self._context.support
        old_names = {same: self._name_for_old_value(same) for same in write_back.rebinds.values()}
        lines = [*(f"{old} = {self.read(same)}" for same, old in old_names.items()), *write]
        for view, link in filter(self._is_needed, write_back.stores):
            lines.append(self.assign(link.parent, self.put(link, self.read(view))))
        lines += map(self._refresh, filter(self._is_needed, write_back.refreshes))
        for holder, same in write_back.rebinds.items():
            name = self.name(Place(holder, holder))
            arguments = f"{name}, {old_names[same]}, {self.read(same)}"
            if self._is_callers_container(holder):
                lines.append(self._rebind_in(holder, arguments))
            else:
                lines.append(self.assign(Place(name, name), f"{support}.rebound({arguments})"))
        return [*lines, *map(self._refresh, write_back.later_refreshes)]

    def _if_view(self, link: Link, code: str, otherwise: str) -> str:
        test = self.test_for_view(link)
        return f"{bracketed(code, Precedence.OR)} if {test} else {otherwise}" if test else code

    def _name_for_old_value(self, place: Place) -> str:
        last_name = place.holder.split(".")[-1]
        return self._scope.unused_name(f"old_{''.join(filter(str.isalnum, last_name))}")

    def _is_callers_container(self, holder: str) -> bool:
        """Return whether the container must be changed and not replaced: it is the caller's, or of unknown kind."""
        is_parameter = [binding.how for binding in self._scope.bindings.get(holder, ())] == ["parameter"]
        is_unknown = not any(map(self._context.values.of, self._scope.reads.get(holder, ())))
        places = self._context.aliases.origins[self._scope.file].places
        return (is_parameter or is_unknown) and places.is_container(self._scope, holder)

    def _rebind_in(self, container: str, arguments: str) -> str:
        seen = frozenset().union(*map(self._context.values.of, self._scope.reads[container]))
        if not seen & {tag.LIST, tag.OTHER}:
            self._context.note_gap(self._node, f"this raises unless {container} is a list or a dictionary")
        return f"{self._context.support}.rebind_in({arguments})"

    def _is_needed(self, view: View) -> bool:
        """Return whether a view and its parent are two things in JAX, so that one must be updated from the other."""
        place, link = view
        if place.is_variable and link.parent.is_variable and all(step.kind == "detach" for step in link.steps):
            return False
        return bool(link.steps) or self.name(place) != self.name(link.parent)

    def _refresh(self, view: View) -> str:
        place, link = view
        if link.steps and link.only_reshapes:
            return self.assign(place, f"{self.read(link.parent)}.reshape({self.name(place)}.shape)")
        return self.assign(place, self._if_view(link, self.take(link), self.read(place)))

    def is_plain_target(self, place: Place) -> bool:
        """Return whether the place can simply stand on the left of an assignment."""
        values = self._context.values
        match place.node:
            case cst.Attribute(value=owner, attr=cst.Name(value="grad")) if values.is_tensor(owner):
                return False
            case cst.Call():
                return False
            case cst.Subscript(value=container):
                may_be_variable = not values.observed(place.node) and not self._only_layout
                if may_be_variable or self._needs_identity_search(container):
                    return False
        return not self._is_variable(place)

    def target(self, place: Place) -> str:
        """Return the name of a plain target that is about to be assigned, noting if it needs `nonlocal` or `global`."""
        context, name = self._context, self.name(place)
        is_declared = any(isinstance(context.parent(read), cst.NameItem) for read in self._scope.reads.get(name, ()))
        if name.isidentifier() and self._scope.find(name) not in (None, self._scope) and not is_declared:
            context.outer_names[self._scope].add(name)
        return name

    def assign(self, place: Place, value: str) -> str:
        """Return the statement that gives the place this value."""
        context, name = self._context, self.name(place)
        if self.is_plain_target(place):
            if self._is_sometimes_variable(place):
                value = f"{context.support}.assign({name}, {value})"
            return f"{self.target(place)} = {value}"
        if self._is_variable(place):
            return f"{name}[...] = {value}"
        match place.node:
            case cst.Attribute(value=owner):
                return f"{context.support}.set_grad({context.code(owner)}, {value})"
            case cst.Call(args=[holder, attribute]):
                return f"setattr({context.code(holder.value)}, {context.code(attribute.value)}, {value})"
            case cst.Subscript(value=container) if self._needs_identity_search(container):
                arguments = f"{context.code(container)}, {name}, {value}"
                if self._is_callers_container(code_of(container)):
                    return self._rebind_in(code_of(container), arguments)
                return f"{context.code(container)} = {context.support}.rebound({arguments})"
        return f"{name} = {context.support}.replaced({name}, {value})"

    def _is_sometimes_variable(self, place: Place) -> bool:
        """Return whether an operator writes to what is a parameter in some modules, and a computed weight in others."""
        is_operator = isinstance(self._node, cst.Call) and not self._only_layout
        is_member = isinstance(place.node, cst.Attribute)
        return is_operator and is_member and self._context.values.of(place.node) >= {tag.VARIABLE, tag.PLAIN}

    def _needs_identity_search(self, node: cst.BaseExpression) -> bool:
        """Return whether an element of this container must be replaced by searching for it.

        A tuple cannot be assigned to, and a list made as `[x] * n` holds one tensor several times.
        """
        tags, made = self._context.values.of(node), self._context.file.scope_of[node].assigned_values(node) or ()
        is_repeated = any(isinstance(getattr(value, "operator", None), cst.Multiply) for value in made)
        return tag.SEQUENCE in tags and (tag.LIST not in tags or is_repeated)

    def put(self, link: Link, value: str) -> str:
        """Return the code for all of the link's parent, once the view has this value."""
        whole, support = self.read(link.parent), self._context.support
        steps = _moving_elements(link.steps)
        if any(step.kind in ("split", "other") for step in steps):
            value, steps = f"{support}.set_view({whole}, {self._as_function(steps)}, {value})", []
        while steps:
            step = steps.pop()
            if step.kind in ("reshape", "reshape or copy"):
                value = f"{bracketed(value)}.reshape({bracketed(self.taken(steps, whole))}.shape)"
            elif step.kind == "transpose":
                value = self.taken([step], value)
            elif step.kind == "element":
                value = f"{bracketed(self.taken(steps, whole))}.at[{step.position}].set({value})"
            else:
                value = subscripts.updated(self._context, step.node, self.taken(steps, whole), value)
        if any(step.kind == "detach" for step in link.steps) and self.may_carry_gradient(link.parent):
            value = f"{support}.with_values({whole}, {value})"
        return self._if_view(link, value, whole)

    def may_carry_gradient(self, place: Place) -> bool:
        """Return whether a gradient may flow through the place, which a write must then leave as it is."""
        tags = self._context.values.of(place.node) if place.node else frozenset({tag.TENSOR})
        is_local = place.code.isidentifier() and self._scope.is_function and self._scope.name != "__init__"
        is_state = any(changed.is_variable for changed in self._write_back.changed)
        return is_local and not is_state and tags.isdisjoint({tag.INTEGRAL, tag.BOOLEAN})
