"""The kind of value that a name holds: from its bindings, its function's callers, type tests and later uses."""

import functools
from collections.abc import Callable, Mapping

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis import kinds
from maxagent.migration.rewrite.analysis.annotations import annotated, instance_of
from maxagent.migration.rewrite.analysis.answers import Answers
from maxagent.migration.rewrite.analysis.call_sites import CallSites
from maxagent.migration.rewrite.analysis.import_guards import is_placeholder
from maxagent.migration.rewrite.analysis.kinds import PLAIN, UNKNOWN, VARIABLE, Kind
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.rewrite.analysis.uses import Uses

_MOST_CALL_SITES = 12
_NUMBERS = frozenset({tag.INT, tag.FLOAT, tag.NONE, tag.NUMPY_SCALAR, tag.PAST_32_BITS})


class Variables:
    """`kind` gives that of any expression."""

    def __init__(
        self,
        project: Project,
        kind: Callable[[SourceFile, cst.CSTNode], Kind],
        answers: Answers,
        calls: CallSites,
        uses: Mapping[SourceFile, Uses],
    ) -> None:
        self._project, self._kind, self._answers, self._calls, self._uses = project, kind, answers, calls, uses
        self._reads_of = functools.cache(self._reads_by_binding)
        self._type_tests = functools.cache(self._find_type_tests)

    def of(self, file: SourceFile, node: cst.Name) -> Kind:
        home = file.scope_of[node].find(node.value)
        if home is None:
            return UNKNOWN
        if node.value == home.self_name and home.owner:
            return instance_of(self._project, home.owner)
        bindings = self._project.flow(home).reaching(node.value, node)
        found = self._answers.either(
            functools.partial(self._variable, home, node.value, binding) for binding in bindings
        )
        if tests := self._type_tests(home, node.value):
            found = self._narrowed(home, node, found, tests)
        return kinds.portable(found) - kinds.NONE

    def _find_type_tests(self, home: Scope, name: str) -> list[cst.Call]:
        return [test for read in home.reads[name] if (test := self._uses[home.file].type_test(read))]

    def _narrowed(self, home: Scope, node: cst.Name, found: Kind, tests: list[cst.Call]) -> Kind:
        """Where code asks for a value's type, what was seen of it on one path need not hold on another."""
        file, flow = home.file, self._project.flow(home)
        around, bindings = {node, *file.ancestors(node)}, set(flow.reaching(node.value, node))
        for test in reversed(tests):
            if not bindings <= set(flow.reaching(node.value, test.args[0].value)):
                continue
            tested = annotated(self._project, home, test.args[1].value) if len(test.args) == 2 else PLAIN
            if not around.isdisjoint(self._uses[file].vouched_for(test)):
                is_same = tag.TENSOR in tested & found and tag.VARIABLE not in tested - found
                return found - {tag.NUMPY, tag.SEQUENCE, tag.OTHER, tag.TEXT, tag.INT} if is_same else tested
            if not around.isdisjoint(self._uses[file].vouched_for(test, passed=False)) and tested & found:
                is_left = not (found - tested).isdisjoint({tag.TENSOR, tag.NUMPY, tag.MODULE})
                found = found - tested if is_left or tag.MODULE in tested else UNKNOWN
                found |= tested & kinds.MODULE  # One class of module is ruled out, not all.
        return found

    def _reads_by_binding(self, home: Scope, name: str) -> dict[Binding, list[cst.Name]]:
        reads: dict[Binding, list[cst.Name]] = {binding: [] for binding in home.bindings[name]}
        for read in home.reads[name]:
            if home.file.scope_of[read].find(name) is home:
                for binding in self._project.flow(home).reaching(name, read):
                    reads[binding].append(read)
        return reads

    def _variable(self, home: Scope, name: str, binding: Binding) -> Kind:
        """What a name holds for as long as this binding does."""
        return self._answers.get((home, name, binding), lambda: self._held(home, name, binding))

    def _held(self, home: Scope, name: str, binding: Binding) -> Kind:
        file, flow, reads = home.file, self._project.flow(home), self._reads_of(home, name)[binding]
        own_reads = (read for read in reads if len(flow.reaching(name, read)) == 1)
        observed = UNKNOWN.union(*map(file.tags_at, own_reads)) - kinds.NONE
        if tag.TENSOR in observed:
            return observed
        found = self.bound(home, binding)
        if observed:
            return observed | kinds.structure_of(found)
        if found and found <= _NUMBERS and found != kinds.NONE:
            for update in (file.parents[read] for read in reads):
                if isinstance(update, cst.AugAssign) and update.target in reads:
                    found |= kinds.arithmetic(found, self._kind(file, update.value))
        is_open = not found - kinds.NONE and not is_placeholder(binding)
        is_guess = binding.how == "parameter" and found <= _NUMBERS
        if is_open or is_guess:
            return self._implied_by(home, name, reads) or found
        return self._with_appended(file, found, reads) if tag.LIST in found else found

    def _implied_by(self, home: Scope, name: str, reads: list[cst.Name]) -> Kind:
        if self._type_tests(home, name):  # Each use may then be for another type.
            return UNKNOWN
        return frozenset().union(*(self._uses[home.file].implied(read) for read in reads))

    def _with_appended(self, file: SourceFile, found: Kind, reads: list[cst.Name]) -> Kind:
        for read in reads:
            match file.parents[file.parents[read]]:
                case cst.Call(func=cst.Attribute(value=holder, attr=cst.Name(value="append")), args=[appended]):
                    if holder is read:
                        found |= kinds.sequence_of(self._kind(file, appended.value))
        return found

    def bound(self, home: Scope, binding: Binding) -> Kind:
        file, node = home.file, binding.node
        if isinstance(node, cst.Param):
            return self._parameter(home, node)
        if binding.how in ("definition", "import"):
            return kinds.OTHER if binding.how == "definition" else UNKNOWN
        declaration = file.parents[binding.target] if binding.target else None
        declared: Kind = UNKNOWN
        if isinstance(declaration, cst.AnnAssign):
            declared = annotated(self._project, file.scope_of[declaration], declaration.annotation.annotation)
        if binding.how == "unknown":
            item = file.parents[node]
            is_entered = isinstance(item, cst.WithItem) and self._kind(file, item.item) >= kinds.FOREIGN
            return kinds.FOREIGN if is_entered else declared
        match node:
            case cst.Call(func=cst.Attribute(attr=cst.Name(value="register_buffer" | "register_parameter"))):
                return VARIABLE
        found = functools.reduce(kinds.element_of, binding.path, self._kind(file, node))
        return found if tag.TENSOR in found else found | declared

    def _parameter(self, function: Scope, parameter: cst.Param) -> Kind:
        file = function.file
        declared = (
            annotated(self._project, function, parameter.annotation.annotation) if parameter.annotation else UNKNOWN
        )
        if parameter.star == "*":
            return kinds.sequence_of(declared)
        if parameter.star == "**":
            return kinds.dictionary_of(declared)
        if declared - kinds.NONE and declared != PLAIN:
            return declared
        given = self._given(function, parameter)
        if declared == PLAIN:  # The annotation does not tell a parameter of the model from any other tensor.
            return given if given - kinds.NONE == VARIABLE else declared
        if given - kinds.NONE:
            return given
        if parameter.default:
            return self._kind(file, parameter.default)
        is_input = function.name == "forward" and function.node.params.params[1:2] == (parameter,)  # type: ignore[union-attr]
        return PLAIN if is_input else UNKNOWN

    def _given(self, function: Scope, parameter: cst.Param) -> Kind:
        """What the project's own calls pass."""
        if function.parent is None or not isinstance(function.node, cst.FunctionDef):
            return UNKNOWN
        options: list[Callable[[], Kind]] = []
        for site in self._calls.of(function)[:_MOST_CALL_SITES]:
            argument = site.argument(function, parameter)
            if argument is not None and not argument.star:
                options.append(functools.partial(self._kind, site.file, argument.value))
            elif argument is None and parameter.default:
                options.append(functools.partial(self._kind, function.file, parameter.default))
            else:
                options.append(frozenset)
        for read in function.parent.reads.get(function.name, ()):
            match function.file.parents[read], function.file.parents[function.file.parents[read]]:
                case cst.Call(), _:
                    pass
                case cst.Arg(), cst.Call(func=cst.Attribute(value=holder, attr=cst.Name(value="apply"))):
                    options.append(lambda holder=holder: self._kind(function.file, holder) & kinds.MODULE)  # type: ignore[misc]
                case _:  # It is handed on, to be called with anything.
                    options.append(frozenset)
        if len(self._calls.of(function)) > _MOST_CALL_SITES:
            options.append(frozenset)
        given = kinds.portable(self._answers.either(options))
        if tag.VARIABLE in given and tag.NONE in given:  # Reading it with `[...]` would fail on None.
            return given - VARIABLE | PLAIN
        return VARIABLE if tag.VARIABLE in given and tag.PLAIN not in given else given
