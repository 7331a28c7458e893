"""Reaching definitions: which of a name's bindings may have given it the value that a read sees."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import libcst as cst

from maxagent.migration.rewrite.analysis.scopes import Binding, Scope

# The bindings that may hold at one point, by name. A name that has only one binding is left out.
_State = dict[str, frozenset[Binding]]


def _merged(states: Iterable[_State | None]) -> _State | None:
    """Return the state where several paths meet. None stands for a path that has ended."""
    merged: _State | None = None
    for state in states:
        if state is not None:
            merged = state if merged is None else _added(merged, state)
    return merged


def _added(state: _State, more: _State) -> _State:
    return state | {name: bindings | state.get(name, frozenset()) for name, bindings in more.items()}


class ReachingDefinitions:
    """The reaching definitions of one scope. Loops and `try` blocks are taken to stop anywhere."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._file = scope, scope.file
        self._certain: dict[cst.CSTNode, _State] = defaultdict(dict)  # What a statement binds once it has run.
        self._inside: dict[cst.CSTNode, _State] = defaultdict(dict)  # What it, or any statement in it, may bind.
        self._midway: dict[cst.CSTNode, _State] = defaultdict(dict)  # What its own `:=` may bind.
        self._before: dict[cst.CSTNode, _State] = {}
        self._comprehensions: dict[tuple[str, cst.CSTNode], Binding] = {}
        self._from_elsewhere: _State = {}  # What other scopes bind through `global`, which may happen at any time.
        parameters: _State = {}
        for name, bindings in scope.bindings.items():
            for binding in bindings if len(bindings) > 1 else ():
                if binding.how == "parameter":
                    parameters[name] = frozenset({binding})
                else:
                    self._record(name, binding)
        self._at_end: _State = {}
        if self._inside and not isinstance(scope.node, cst.Lambda):
            self._at_end = self._after(scope.node.body, parameters) or {}

    def reaching(self, name: str, read: cst.CSTNode | None = None) -> Sequence[Binding]:
        """Return the bindings of `name` that `read` may see.

        Without a read in this very scope, return those that may hold once all of it has run.
        """
        bindings = self._scope.bindings[name]
        if len(bindings) == 1:
            return bindings
        state = self._at_end if self._scope.parent is None else {}
        if read is not None and self._file.scope_of[read] is self._scope:
            if variable := self._comprehension_variable(name, read):
                return [variable]
            statement = self._file.statement_of(read)
            state = self._before.get(statement, {})
            if statement in self._midway:
                state = _added(state, self._midway[statement])
        if name not in state:
            return bindings
        return [binding for binding in bindings if binding in state[name] | self._from_elsewhere.get(name, set())]

    def _comprehension_variable(self, name: str, read: cst.CSTNode) -> Binding | None:
        """Return the binding of `name` by a comprehension around `read`, if there is one."""
        around = [read, *self._file.ancestors(read)] if self._comprehensions else []
        variables = (self._comprehensions.get((name, node)) for node in around)
        return next((variable for variable in variables if variable and variable.node not in around), None)

    def _record(self, name: str, binding: Binding) -> None:
        """Note which statement makes this binding, and which statements lie around it."""
        place, made = binding.target or binding.node, {name: frozenset({binding})}
        if self._file.scope_of[place] is not self._scope:
            self._from_elsewhere = _added(self._from_elsewhere, made)
            return
        around = [place, *self._file.ancestors(place)]
        if isinstance(self._file.parents[binding.node], cst.CompFor):
            self._comprehensions[name, next(node for node in around if isinstance(node, cst.BaseComp))] = binding
            return
        statements = [node for node in around if isinstance(node, cst.BaseSmallStatement | cst.BaseStatement)]
        if isinstance(binding.node, cst.AnnAssign):  # A declaration binds nothing.
            return
        holder = self._midway if isinstance(self._file.parents[place], cst.NamedExpr) else self._certain
        holder[statements[0]] = _added(holder[statements[0]], made)
        for statement in statements:
            self._inside[statement] = _added(self._inside[statement], made)

    def _after(self, node: object, state: _State | None) -> _State | None:
        """Return the state once a statement, a block or a clause has run, and record the states inside it."""
        if state is None or node is None:
            return state
        if not isinstance(node, cst.CSTNode):
            for statement in node:  # type: ignore[attr-defined]
                state = self._after(statement, state)
            return state
        self._before[node] = state
        if node in self._midway:
            state = _added(state, self._midway[node])
        bound = state | self._certain[node] if node in self._certain else state
        match node:
            case cst.Return() | cst.Raise() | cst.Break() | cst.Continue():
                return None
            case cst.BaseSmallStatement() | cst.FunctionDef() | cst.ClassDef():
                return bound
            case cst.If(body=body, orelse=otherwise):
                return _merged([self._after(body, state), self._after(otherwise, state)])
            case cst.For() | cst.While():
                anywhere = _added(state, self._inside.get(node, {}))
                if isinstance(node, cst.While):
                    self._before[node] = anywhere
                self._after(node.body, anywhere | self._certain.get(node, {}))
                self._after(node.orelse, anywhere)
                return anywhere
            case cst.Try() | cst.TryStar():
                anywhere = _added(state, self._inside.get(node, {}))
                self._after(node.finalbody, anywhere)
                ends = [self._after(node.orelse, self._after(node.body, state))]
                ends += [self._after(handler.body, anywhere) for handler in node.handlers]
                return anywhere if node.finalbody else _merged(ends)
            case cst.Match(cases=cases):
                return _merged([bound, *(self._after(case.body, bound) for case in cases)])
        return self._after(node.body, bound)  # type: ignore[attr-defined]
