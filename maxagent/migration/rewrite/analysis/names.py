"""The kind of value that a name holds: from its bindings, its function's callers, type tests and later uses."""

import functools
from collections.abc import Callable, Mapping

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis import kinds
from maxagent.migration.rewrite.analysis.annotations import annotated, instance_of
from maxagent.migration.rewrite.analysis.call_sites import CallSites
from maxagent.migration.rewrite.analysis.import_guards import is_placeholder
from maxagent.migration.rewrite.analysis.kinds import PLAIN, UNKNOWN, VARIABLE, Kind
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.recursive_cache import RecursiveCache
from maxagent.migration.rewrite.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.rewrite.analysis.uses import Uses

_MAX_CALL_SITES = 12
_NUMBERS = frozenset({tag.INT, tag.FLOAT, tag.NONE, tag.NUMPY_SCALAR, tag.PAST_32_BITS})


class NameKinds:
    """The part of inference that deals with names. `kind` gives the kind of any expression."""

    def __init__(
        self,
        project: Project,
        kind: Callable[[SourceFile, cst.CSTNode], Kind],
        cache: RecursiveCache,
        calls: CallSites,
        uses: Mapping[SourceFile, Uses],
    ) -> None:
        self._project, self._kind, self._cache, self._calls, self._uses = project, kind, cache, calls, uses
        self._reads_of = functools.cache(self._reads_by_binding)
        self._type_tests = functools.cache(self._find_type_tests)

    def of(self, file: SourceFile, node: cst.Name) -> Kind:
        """Return the kind of the value that this read of a name sees."""
        home = file.scope_of[node].find(node.value)
        if home is None:
            return UNKNOWN
        if node.value == home.self_name and home.owner:
            return instance_of(self._project, home.owner)
        bindings = self._project.reaching_definitions(home).reaching(node.value, node)
        found = self._cache.either(functools.partial(self._held, home, node.value, binding) for binding in bindings)
        if tests := self._type_tests(home, node.value):
            found = self._narrowed(home, node, found, tests)
        return kinds.without_site_tags(found) - kinds.NONE

    def _find_type_tests(self, home: Scope, name: str) -> list[cst.Call]:
        return [test for read in home.reads[name] if (test := self._uses[home.file].type_test(read))]

    def _narrowed(self, home: Scope, node: cst.Name, found: Kind, tests: list[cst.Call]) -> Kind:
        """Return `found` as the type tests that guard this read narrow it."""
        file, definitions = home.file, self._project.reaching_definitions(home)
        around, bindings = {node, *file.ancestors(node)}, set(definitions.reaching(node.value, node))
        for test in reversed(tests):
            if not bindings <= set(definitions.reaching(node.value, test.args[0].value)):
                continue  # The name may have been assigned since the test.
            tested = annotated(self._project, home, test.args[1].value) if len(test.args) == 2 else PLAIN
            if not around.isdisjoint(self._uses[file].guarded_by(test)):
                return _after_passing(found, tested)
            if not around.isdisjoint(self._uses[file].guarded_by(test, passed=False)) and tested & found:
                found = _after_failing(found, tested)
        return found

    def _reads_by_binding(self, home: Scope, name: str) -> dict[Binding, list[cst.Name]]:
        """Return, for each binding of the name, the reads that it may reach."""
        reads: dict[Binding, list[cst.Name]] = {binding: [] for binding in home.bindings[name]}
        for read in home.reads[name]:
            if home.file.scope_of[read].find(name) is home:
                for binding in self._project.reaching_definitions(home).reaching(name, read):
                    reads[binding].append(read)
        return reads

    def _held(self, home: Scope, name: str, binding: Binding) -> Kind:
        """Return the kind of what a name holds for as long as this binding does."""
        return self._cache.get((home, name, binding), lambda: self._infer_held(home, name, binding))

    def _infer_held(self, home: Scope, name: str, binding: Binding) -> Kind:
        """Work out `_held`: from what its reads were seen to hold, or else its value, or else its uses."""
        file, definitions, reads = (
            home.file,
            self._project.reaching_definitions(home),
            self._reads_of(home, name)[binding],
        )
        own_reads = (read for read in reads if len(definitions.reaching(name, read)) == 1)
        observed = UNKNOWN.union(*map(file.tags_at, own_reads)) - kinds.NONE
        if tag.TENSOR in observed:
            return observed
        found = self.bound(home, binding)
        if observed:
            return observed | kinds.structure_of(found)
        if found and found <= _NUMBERS and found != kinds.NONE:
            for update in (file.parents[read] for read in reads):  # `total = 0` becomes whatever is added to it.
                if isinstance(update, cst.AugAssign) and update.target in reads:
                    found |= kinds.arithmetic(found, self._kind(file, update.value))
        is_unknown = not found - kinds.NONE and not is_placeholder(binding)
        is_guess = binding.how == "parameter" and found <= _NUMBERS  # Other callers may pass a tensor.
        if is_unknown or is_guess:
            return self._implied_by(home, name, reads) or found
        return self._with_appended(file, found, reads) if tag.LIST in found else found

    def _implied_by(self, home: Scope, name: str, reads: list[cst.Name]) -> Kind:
        """Return what these reads of a name imply about its value."""
        if self._type_tests(home, name):  # Each use may then be for another type.
            return UNKNOWN
        return frozenset().union(*(self._uses[home.file].implied(read) for read in reads))

    def _with_appended(self, file: SourceFile, found: Kind, reads: list[cst.Name]) -> Kind:
        """Return the kind of a list, with that of whatever these reads append to it."""
        for read in reads:
            match file.parents[file.parents[read]]:
                case cst.Call(func=cst.Attribute(value=holder, attr=cst.Name(value="append")), args=[appended]):
                    if holder is read:
                        found |= kinds.sequence_of(self._kind(file, appended.value))
        return found

    def bound(self, home: Scope, binding: Binding) -> Kind:
        """Return the kind of the value that a binding assigns, without regard to its later uses."""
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
        """Return a parameter's kind, from its annotation, or else its callers, or else its default."""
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
        given = self._passed_for(function, parameter)
        if declared == PLAIN:  # The annotation does not tell a parameter of the model from any other tensor.
            return given if given - kinds.NONE == VARIABLE else declared
        if given - kinds.NONE:
            return given
        if parameter.default:
            return self._kind(file, parameter.default)
        is_input = function.name == "forward" and function.node.params.params[1:2] == (parameter,)  # type: ignore[union-attr]
        return PLAIN if is_input else UNKNOWN

    def _passed_for(self, function: Scope, parameter: cst.Param) -> Kind:
        """Return the kind of what the project's own code passes for this parameter."""
        if function.parent is None or not isinstance(function.node, cst.FunctionDef):
            return UNKNOWN
        file, sites = function.file, self._calls.of(function)
        options: list[Callable[[], Kind]] = []
        for site in sites[:_MAX_CALL_SITES]:
            argument = site.argument(function, parameter)
            if argument is not None and not argument.star:
                options.append(functools.partial(self._kind, site.file, argument.value))
            elif argument is None and parameter.default:
                options.append(functools.partial(self._kind, file, parameter.default))
            else:
                options.append(_anything)
        for read in function.parent.reads.get(function.name, ()):
            parent = file.parents[read]
            match parent, file.parents[parent]:
                case cst.Call(), _:
                    pass
                case cst.Arg(), cst.Call(func=cst.Attribute(value=model, attr=cst.Name(value="apply"))):
                    options.append(functools.partial(self._module_if_module, file, model))
                case _:  # It is handed on, to be called with anything.
                    options.append(_anything)
        if len(sites) > _MAX_CALL_SITES:
            options.append(_anything)
        passed = kinds.plain_if_optional(kinds.without_site_tags(self._cache.either(options)))
        return VARIABLE if tag.VARIABLE in passed and tag.PLAIN not in passed else passed

    def _module_if_module(self, file: SourceFile, model: cst.BaseExpression) -> Kind:
        """Return what `model.apply(function)` passes to the function: a module, if `model` is one."""
        return self._kind(file, model) & kinds.MODULE


def _anything() -> Kind:
    return UNKNOWN


def _after_passing(found: Kind, tested: Kind) -> Kind:
    """Return the kind of a value that has passed an `isinstance` test for `tested`."""
    was_known_tensor = tag.TENSOR in tested & found and tag.VARIABLE not in tested - found
    return found - {tag.NUMPY, tag.SEQUENCE, tag.OTHER, tag.TEXT, tag.INT} if was_known_tensor else tested


def _after_failing(found: Kind, tested: Kind) -> Kind:
    """Return the kind of a value that has failed an `isinstance` test for `tested`."""
    remaining = found - tested
    if tag.MODULE in tested:
        return remaining | kinds.MODULE  # One class of module is ruled out, not all.
    return remaining if remaining & {tag.TENSOR, tag.NUMPY, tag.MODULE} else UNKNOWN
