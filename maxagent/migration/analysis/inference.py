"""Inferring the kind of an expression that never ran, from its parts, its bindings, its callers and its uses."""

import functools
from collections.abc import Callable, Hashable, Iterable

import libcst as cst
import numpy as np

from maxagent.migration import observation as tag
from maxagent.migration.analysis import kinds, members
from maxagent.migration.analysis.annotations import annotated, instance_of
from maxagent.migration.analysis.call_sites import CallSites, is_decorated
from maxagent.migration.analysis.import_guards import is_placeholder
from maxagent.migration.analysis.kinds import PLAIN, UNKNOWN, VARIABLE, Instance, Kind
from maxagent.migration.analysis.project import MODULE_BASES, Project
from maxagent.migration.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.analysis.uses import Uses, has_array_index, has_tensor_keyword

_DEEPEST = 120  # Questions that wait on one another. Past that, the answer is "unknown".
_MOST_CALL_SITES = 12
_BUILT_IN_RESULTS: dict[str, Kind] = {
    **{"int": kinds.INT, "bool": kinds.INT, "len": kinds.INT, "float": kinds.FLOAT, "open": kinds.FOREIGN},
    **{"str": kinds.TEXT, "repr": kinds.TEXT, "input": kinds.TEXT, "range": kinds.sequence_of(kinds.INT) | {tag.LIST}},
    **dict.fromkeys(("dict", "set", "frozenset", "slice"), kinds.OTHER),
    **{"list": frozenset({tag.SEQUENCE, tag.LIST}), "tuple": frozenset({tag.SEQUENCE})},
}
_MEMBER_LISTS: dict[str, Kind] = {
    **dict.fromkeys(("parameters", "buffers"), kinds.sequence_of(VARIABLE)),
    **dict.fromkeys(("modules", "children"), kinds.sequence_of(kinds.MODULE)),
    **{
        name: kinds.tags_of(kinds.sequence_of(member)) | kinds.sequence_of(kinds.tuple_of([kinds.TEXT, member]))
        for names, member in (
            ("named_parameters named_buffers", VARIABLE),
            ("named_modules named_children", kinds.MODULE),
        )
        for name in names.split()
    },
    "state_dict": frozenset({tag.SEQUENCE, tag.VARIABLES, kinds.Entries(VARIABLE)}),
}
_BUILT_IN_TYPES = ((tag.TEXT, str), (tag.TEXT, bytes), (tag.SEQUENCE, list), (tag.NUMPY, np.ndarray))
_COPIES = ("copy.copy", "copy.deepcopy")
_TEXT_SPLITS = frozenset({"split", "rsplit", "splitlines", "partition", "rpartition"})
_NUMBERS = frozenset({tag.INT, tag.FLOAT, tag.NONE, tag.NUMPY_SCALAR, tag.PAST_32_BITS})
_RESULTS: dict[str, Kind] = {
    **{tag.TENSOR: PLAIN, tag.VARIABLE: VARIABLE},
    tag.TENSORS: frozenset({tag.SEQUENCE, tag.TENSORS}),
}


class _Answers:
    """A cache for questions that depend on one another in circles, as the kind of `x` does in `x = x + 1`."""

    def __init__(self) -> None:
        self._final: dict[Hashable, Kind] = {}
        self._open: dict[Hashable, int] = {}  # By depth.
        # Answers that took an open question's as unknown, with its depth. They are dropped once it has an answer.
        self._provisional: dict[Hashable, tuple[Kind, int]] = {}
        self._shallowest = _DEEPEST
        self.circles = 0

    def get(self, question: Hashable, work_out: Callable[[], Kind]) -> Kind:
        if (answer := self._final.get(question)) is not None:
            return answer
        if question in self._open or question in self._provisional:
            answer, depth = self._provisional.get(question) or (UNKNOWN, self._open[question])
            self._shallowest = min(self._shallowest, depth)
            self.circles += 1
            return answer
        depth, outer = len(self._open), self._shallowest
        if depth >= _DEEPEST:
            return UNKNOWN
        self._open[question], self._shallowest, earlier = depth, _DEEPEST, len(self._provisional)
        try:
            answer = work_out()
        finally:
            del self._open[question]
        if self._shallowest < depth:
            self._provisional[question] = answer, self._shallowest
            self._shallowest = min(outer, self._shallowest)
            return answer
        while len(self._provisional) > earlier:
            self._provisional.popitem()
        self._final[question], self._shallowest = answer, outer
        return answer


class Inference:
    """For a whole project. `result_of` gives the tag of what a PyTorch function returns, or None if it has no rule."""

    def __init__(self, project: Project, result_of: Callable[[str], str | None]) -> None:
        self._project, self._result_of = project, result_of
        self._calls, self._answers = CallSites(project), _Answers()
        self._uses = {file: Uses(project, file, lambda name: result_of(name) is not None) for file in project.files}
        self._reads_of = functools.cache(self._reads_by_binding)
        self._type_tests = functools.cache(self._find_type_tests)

    def kind(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        observed = file.tags_at(node)
        if observed and observed.isdisjoint({tag.MODULE, tag.OTHER, tag.SEQUENCE}):
            return observed
        inferred = self._answers.get(node, lambda: self._infer(file, node) or self._implied(file, node))
        return observed | kinds.structure_of(inferred) if observed else inferred

    def _implied(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        return UNKNOWN if self._project.referent(file, node) else self._uses[file].implied(node)

    def _either(self, options: Iterable[Callable[[], Kind]]) -> Kind:
        """An option that is unknown only because it leads back to the question itself adds nothing."""
        found = []
        for option in options:
            circles = self._answers.circles
            if (kind := option()) or circles == self._answers.circles:
                found.append(kind)
        return kinds.either(found)

    def _either_of(self, file: SourceFile, nodes: Iterable[cst.CSTNode]) -> Kind:
        return self._either(functools.partial(self.kind, file, node) for node in nodes)

    def receiver(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        """The kind of something whose method is called. `total = 0` does not say what `total` has become by then."""
        if observed := file.tags_at(node) - kinds.NONE:
            return observed
        kind, method = self.kind(file, node) - kinds.NONE, cst.ensure_type(file.parents[node], cst.Attribute).attr.value
        if not kind.isdisjoint({tag.TENSOR, tag.MODULE, tag.OTHER, tag.DTYPE, tag.DEVICE, tag.SIZES}):
            return kind
        has_it = any(name in kind and hasattr(built_in, method) for name, built_in in _BUILT_IN_TYPES)
        return kind if has_it else UNKNOWN

    def is_tensor_method(self, file: SourceFile, call: cst.Call) -> bool:
        if not isinstance(call.func, cst.Attribute) or self._project.referent(file, call.func):
            return False
        name, receiver = call.func.attr.value, self.receiver(file, call.func.value)
        has_rule = self._result_of(f"Tensor.{name}") is not None
        if tag.TENSOR in receiver:
            if self.is_shared(receiver, name) and not members.is_neutral(name, len(call.args)):
                return has_tensor_keyword(call)
            if file.tags_at(call.func.value) and receiver.isdisjoint({tag.SEQUENCE, tag.TEXT, tag.OTHER, tag.NUMPY}):
                return True
            return has_rule or (members.is_tensor_method_name(name) and name not in members.BUILT_IN_METHODS)
        if receiver or name in self._project.member_names or not members.is_tensor_method_name(name):
            return False
        if members.is_telltale(name) or has_tensor_keyword(call):
            return True
        scope, subject = file.scope_of[call], call.func.value
        in_module = scope.owner in self._project.module_family
        in_forward = in_module and scope.outermost_function.name == "forward"
        if not has_rule or name in members.BUILT_IN_METHODS:
            return False
        if name in members.NUMPY_METHODS:
            return in_forward
        if isinstance(subject, cst.Subscript) and has_array_index(subject):
            return True
        if name in members.CONVERSIONS:  # A module has these too.
            is_computed = isinstance(subject, cst.BinaryOperation | cst.Comparison)
            return is_computed or (in_forward and isinstance(subject, cst.Name))
        return in_module

    def may_write_array(self, file: SourceFile, target: cst.Subscript) -> bool:
        if isinstance(target.value, cst.Call) or self._project.referent(file, target.value):
            return False
        keys = [self.kind(file, part.slice.value) for part in target.slice if isinstance(part.slice, cst.Index)]
        if any(key & {tag.TEXT, tag.OTHER} for key in keys):
            return False
        return self._project.uses_torch(file) or (has_array_index(target) and self._project.may_handle_tensors(file))

    def is_written_as_array(self, file: SourceFile, node: cst.CSTNode) -> bool:
        """Whether to treat the unknown `x` of `x[i] = y` as a tensor. `support.at` is right for a list as well."""
        target = file.parents.get(node)
        if not isinstance(target, cst.Subscript) or target.value is not node:
            return False
        statement = file.statement_of(target)
        if target not in file.stores and not (isinstance(statement, cst.AugAssign) and statement.target is target):
            return False
        if not self.may_write_array(file, target):
            return False
        if isinstance(node, cst.Name):
            return node.value in file.scope_of[node].bindings and file.is_read_later(node, statement)
        return isinstance(node, cst.Attribute) and has_array_index(target)

    def may_have_own(self, file: SourceFile, node: cst.CSTNode, member: str) -> bool:
        kind = self.kind(file, node)
        definers = [cls for cls in self._project.classes() if member in cls.bindings or member in cls.attributes]
        if classes := [part.cls for part in kind if isinstance(part, Instance)]:
            lineage = self._project.lineage
            return any(cls in lineage(other) or other in lineage(cls) for cls in classes for other in definers)
        return any(tag.MODULE not in kind or cls in self._project.module_family for cls in definers)

    def is_shared(self, receiver: Kind, method: str) -> bool:
        """Whether a receiver that may be a tensor may also be something else that has this method."""
        if tag.NUMPY in receiver and method in members.NUMPY_METHODS and method != "size":
            return True
        if tag.MODULE in receiver and method in members.CONVERSIONS:
            return True
        is_own = method in self._project.member_names and not receiver.isdisjoint({tag.OTHER, tag.MODULE})
        return is_own or (tag.TEXT in receiver and hasattr(str, method))

    def _infer(self, file: SourceFile, node: cst.CSTNode) -> Kind:
        kind = functools.partial(self.kind, file)
        match node:
            case cst.Integer() | cst.Name(value="True" | "False"):
                return kinds.INT
            case cst.Name(value="None"):
                return kinds.NONE
            case cst.Name():
                return self._name(file, node)
            case cst.Attribute():
                return self._attribute(file, node)
            case cst.Call():
                return self._call(file, node)
            case cst.Subscript():
                return self._subscript(file, node)
            case cst.Float():
                return kinds.FLOAT
            case cst.BaseString():
                return kinds.TEXT
            case cst.Dict(elements=entries):
                return kinds.dictionary_of(self._either_of(file, (entry.value for entry in entries)))
            case cst.DictComp(value=value):
                return kinds.dictionary_of(kind(value))
            case cst.BaseSet() | cst.Lambda():
                return kinds.OTHER
            case cst.Tuple() | cst.List():
                return self._display(file, node)
            case cst.ListComp(elt=element):
                return kinds.sequence_of(kind(element)) | {tag.LIST}
            case cst.GeneratorExp(elt=element):
                return kinds.sequence_of(kind(element))
            case cst.NamedExpr(value=value):
                return kind(value)
            case cst.IfExp(body=left, orelse=right) | cst.BooleanOperation(left=left, right=right):
                return self._either_of(file, [left, right])
            case cst.BinaryOperation(left=left, right=right):
                return kinds.arithmetic(kind(left), kind(right), isinstance(node.operator, cst.Divide))
            case cst.UnaryOperation(expression=operand) if not isinstance(node.operator, cst.Not):
                return kinds.arithmetic(kind(operand), kind(operand))
            case cst.Comparison(left=left, comparisons=[other]):
                if not isinstance(other.operator, cst.Is | cst.IsNot | cst.In | cst.NotIn):
                    operands = kind(left) | kind(other.comparator)
                    return PLAIN | {tag.BOOLEAN} if tag.TENSOR in operands else operands & kinds.NUMPY
        return UNKNOWN

    def _display(self, file: SourceFile, node: cst.Tuple | cst.List) -> Kind:
        parts = [self.kind(file, part.value) for part in node.elements]
        is_starred = [isinstance(part, cst.StarredElement) for part in node.elements]
        parts = [kinds.element_of(part) if starred else part for part, starred in zip(parts, is_starred, strict=True)]
        if isinstance(node, cst.Tuple) and not any(is_starred):
            return kinds.tuple_of(parts)
        found = kinds.tags_of(kinds.tuple_of(parts)) | kinds.sequence_of(kinds.either(parts))
        return found | {tag.LIST} if isinstance(node, cst.List) else found

    def _subscript(self, file: SourceFile, node: cst.Subscript) -> Kind:
        base = self.kind(file, node.value)
        if entries := kinds.entries_of(base):
            return entries
        match node.slice:
            case [cst.SubscriptElement(slice=cst.Slice())] if tag.SEQUENCE in base:
                return kinds.tags_of(base) | {kinds.Elements(kinds.element_of(base))}
            case [cst.SubscriptElement(slice=cst.Index(value=cst.Integer(evaluated_value=place)))]:
                return kinds.element_of(base, place) or kinds.element_of(base)
            case [cst.SubscriptElement(slice=cst.Index(value=cst.BaseString()))] if tag.TENSOR in base:
                return UNKNOWN  # It came from a module that returns a dictionary.
        return kinds.element_of(base)

    # Names.

    def _name(self, file: SourceFile, node: cst.Name) -> Kind:
        home = file.scope_of[node].find(node.value)
        if home is None:
            return UNKNOWN
        if node.value == home.self_name and home.owner:
            return instance_of(self._project, home.owner)
        bindings = self._project.flow(home).reaching(node.value, node)
        found = self._either(functools.partial(self._variable, home, node.value, binding) for binding in bindings)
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
        found = self._bound(home, binding)
        if observed:
            return observed | kinds.structure_of(found)
        if found and found <= _NUMBERS and found != kinds.NONE:
            for update in (file.parents[read] for read in reads):
                if isinstance(update, cst.AugAssign) and update.target in reads:
                    found |= kinds.arithmetic(found, self.kind(file, update.value))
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
                        found |= kinds.sequence_of(self.kind(file, appended.value))
        return found

    def _bound(self, home: Scope, binding: Binding) -> Kind:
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
            is_entered = isinstance(item, cst.WithItem) and self.kind(file, item.item) >= kinds.FOREIGN
            return kinds.FOREIGN if is_entered else declared
        match node:
            case cst.Call(func=cst.Attribute(attr=cst.Name(value="register_buffer" | "register_parameter"))):
                return VARIABLE
        found = functools.reduce(kinds.element_of, binding.path, self.kind(file, node))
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
            return self.kind(file, parameter.default)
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
                options.append(functools.partial(self.kind, site.file, argument.value))
            elif argument is None and parameter.default:
                options.append(functools.partial(self.kind, function.file, parameter.default))
            else:
                options.append(frozenset)
        for read in function.parent.reads.get(function.name, ()):
            match function.file.parents[read], function.file.parents[function.file.parents[read]]:
                case cst.Call(), _:
                    pass
                case cst.Arg(), cst.Call(func=cst.Attribute(value=holder, attr=cst.Name(value="apply"))):
                    options.append(lambda holder=holder: self.kind(function.file, holder) & kinds.MODULE)  # type: ignore[misc]
                case _:  # It is handed on, to be called with anything.
                    options.append(frozenset)
        if len(self._calls.of(function)) > _MOST_CALL_SITES:
            options.append(frozenset)
        given = kinds.portable(self._either(options))
        if tag.VARIABLE in given and tag.NONE in given:  # Reading it with `[...]` would fail on None.
            return given - VARIABLE | PLAIN
        return VARIABLE if tag.VARIABLE in given and tag.PLAIN not in given else given

    # Attributes and calls.

    def _attribute(self, file: SourceFile, node: cst.Attribute) -> Kind:
        name = node.attr.value
        if torch_name := self._project.torch_name(file, node):
            return frozenset({self._result_of(torch_name) or tag.OTHER}) & {tag.DTYPE}
        if name == "shape":
            return kinds.SIZES
        if name in ("dtype", "device"):
            return frozenset({name})
        if name == "ndim":
            return kinds.INT
        if isinstance(library := self._project.referent(file, node), str):
            return kinds.from_library(library) & kinds.FOREIGN
        base = self.kind(file, node.value)
        if tag.TENSOR in base:
            return base if name == "data" else PLAIN if name in ("T", "mT", "real", "imag", "grad") else UNKNOWN
        if base >= kinds.FOREIGN:
            return kinds.FOREIGN
        if tag.NUMPY in base:
            return kinds.NUMPY if name in ("T", "real", "imag") else UNKNOWN
        if tag.TENSORS in base and name in ("values", "indices"):
            return PLAIN
        classes = [part.cls for part in base if isinstance(part, Instance)]
        if found := self._either(functools.partial(self._member, cls, name) for cls in classes):
            return found
        if name in ("weight", "bias", "running_mean", "running_var") and _is_module_or_unknown(base):
            holds_layer = base or name != "bias" or isinstance(file.parents[node], cst.Attribute | cst.Arg)
            is_assigned = any(self._attribute_bindings(cls, name) for cls in classes)
            return VARIABLE | kinds.NONE if holds_layer and not is_assigned else UNKNOWN
        return UNKNOWN

    def _attribute_bindings(self, cls: Scope, name: str) -> list[tuple[Scope, Binding]]:
        ancestors = [ancestor for ancestor in self._project.lineage(cls) if isinstance(ancestor, Scope)]
        return [
            (ancestor, binding)
            for ancestor in ancestors
            for binding in (*ancestor.attribute_bindings.get(name, ()), *ancestor.bindings.get(name, ()))
        ]

    def _member(self, cls: Scope, name: str) -> Kind:
        def work_out() -> Kind:
            if method := self._calls.member(cls, name):
                return self._returned(method) if is_decorated(method, "property", "cached_property") else UNKNOWN
            bindings = self._attribute_bindings(cls, name)
            for owner, binding in bindings:
                declared = self._bound(owner, binding) if isinstance(binding.node, cst.AnnAssign) else UNKNOWN
                if declared and tag.TENSOR not in declared:  # Only an assignment tells a buffer from a plain tensor.
                    return declared
            found = self._either(functools.partial(self._bound, owner, binding) for owner, binding in bindings)
            return kinds.portable(found - {tag.PLAIN} if tag.VARIABLE in found else found)

        return self._answers.get((cls, name), work_out)

    def _returned(self, function: Scope) -> Kind:
        def work_out() -> Kind:
            assert isinstance(function.node, cst.FunctionDef)
            if function.node.returns and (
                declared := annotated(self._project, function, function.node.returns.annotation)
            ):
                return declared
            if any(isinstance(exit_, cst.Yield) for exit_ in function.returns):
                yielded = [exit_.value for exit_ in function.returns if isinstance(exit_, cst.Yield) and exit_.value]
                return kinds.sequence_of(self._either_of(function.file, yielded))
            found = self._either_of(function.file, (exit_.value for exit_ in function.returns if exit_.value))
            return kinds.portable(found)

        return self._answers.get(function, work_out) if isinstance(function.node, cst.FunctionDef) else UNKNOWN

    def _call(self, file: SourceFile, node: cst.Call) -> Kind:
        function = node.func
        if name := self._project.torch_name(file, function):
            if name in ("nn.ModuleList", "nn.Sequential") and node.args:  # What a loop over it gives.
                return kinds.MODULE | self._layers(file, node)
            return kinds.MODULE if name in MODULE_BASES else self._returned_by(name, file, node)
        referent = self._project.referent(file, function)
        if isinstance(referent, Scope):
            return instance_of(self._project, referent) if referent.is_class else self._result(referent)
        first = self.kind(file, node.args[0].value) if node.args and referent in _COPIES else UNKNOWN
        if referent is not None:
            return kinds.portable(first) or kinds.from_library(referent)
        if isinstance(function, cst.Name) and file.scope_of[function].find(function.value) is None:
            return self._built_in(file, function.value, node)
        if isinstance(function, cst.Attribute) and (found := self._method_result(file, function, node)):
            return found
        callee = self.kind(file, function)
        if tag.MODULE not in callee:
            return UNKNOWN
        forwards = [self._calls.member(part.cls, "forward") for part in callee if isinstance(part, Instance)]
        found = self._either(functools.partial(self._returned, forward) for forward in forwards if forward)
        return found - VARIABLE | PLAIN if tag.TENSOR in found or not found - kinds.NONE else found

    def _result(self, function: Scope) -> Kind:
        found = self._returned(function)
        return found - VARIABLE | PLAIN if tag.VARIABLE in found and tag.NONE in found else found

    def _layers(self, file: SourceFile, call: cst.Call) -> Kind:
        layers = kinds.element_of(self.kind(file, call.args[0].value)) if len(call.args) == 1 else UNKNOWN
        is_listed = tag.MODULE in layers and tag.MODULE not in self.kind(file, call.args[0].value)
        return frozenset({kinds.Elements(layers)}) if is_listed else UNKNOWN

    def _built_in(self, file: SourceFile, name: str, call: cst.Call) -> Kind:
        def elements() -> list[Kind]:
            given = [argument for argument in call.args if not argument.keyword]
            return [UNKNOWN if each.star else kinds.element_of(self.kind(file, each.value)) for each in given]

        if not call.args or call.args[0].keyword:
            return _BUILT_IN_RESULTS.get(name, UNKNOWN)
        match name:
            case "list" | "sorted":
                return kinds.sequence_of(elements()[0]) | {tag.LIST}
            case "tuple" | "reversed" | "iter":
                return kinds.sequence_of(elements()[0])
            case "zip":
                return kinds.sequence_of(kinds.tuple_of(elements()))
            case "enumerate":
                return kinds.sequence_of(kinds.tuple_of([kinds.INT, elements()[0]]))
            case "next":
                return elements()[0]
            case "sum":
                return kinds.arithmetic(elements()[0], kinds.INT)
            case "abs":
                return kinds.arithmetic(self.kind(file, call.args[0].value), kinds.INT)
            case "min" | "max" if len(call.args) > 1:
                return self._either_of(file, (argument.value for argument in call.args)) & (
                    kinds.INT | kinds.FLOAT | PLAIN
                )
        return _BUILT_IN_RESULTS.get(name, UNKNOWN)

    def _method_result(self, file: SourceFile, function: cst.Attribute, call: cst.Call) -> Kind:
        method = function.attr.value
        if self.is_tensor_method(file, call):
            if method == "size":
                return kinds.INT if call.args else kinds.SIZES
            either_array = (
                self.receiver(file, function.value) & kinds.NUMPY if method in members.NUMPY_METHODS else UNKNOWN
            )
            return self._returned_by(f"Tensor.{method}", file, call) | either_array
        if method in _MEMBER_LISTS:
            return _MEMBER_LISTS[method]
        receiver = self.kind(file, function.value) - kinds.NONE
        methods = [self._calls.member(part.cls, method) for part in receiver if isinstance(part, Instance)]
        if any(methods) and tag.TENSOR not in receiver:
            return self._either(functools.partial(self._result, found) for found in methods if found)
        if method in ("items", "values", "get", "pop"):
            value = kinds.entries_of(receiver) or (kinds.element_of(receiver) if tag.MODULE in receiver else UNKNOWN)
            if method in ("get", "pop"):
                return value or kinds.element_of(receiver)
            return kinds.sequence_of(kinds.tuple_of([UNKNOWN, value]) if method == "items" else value)
        if receiver >= kinds.FOREIGN:
            return kinds.FOREIGN
        if tag.NUMPY in receiver:
            return frozenset({tag.SEQUENCE, tag.LIST}) if method == "tolist" else receiver & (PLAIN | kinds.NUMPY)
        if tag.TEXT in receiver or (method in _TEXT_SPLITS and self.has_text_argument(file, call)):
            if method in _TEXT_SPLITS:
                return kinds.sequence_of(kinds.TEXT)
            return kinds.INT if method.startswith(("find", "index", "count", "is")) else kinds.TEXT
        if tag.MODULE in receiver and (method in ("eval", "train") or self._result_of(f"Module.{method}")):
            return receiver if method in ("eval", "train", *members.CONVERSIONS) else UNKNOWN
        if methods and tag.MODULE in self.kind(file, function):
            return UNKNOWN
        return self._either(functools.partial(self._result, found) for found in self._calls.methods_named(method))

    def has_text_argument(self, file: SourceFile, call: cst.Call) -> bool:
        return not call.args or any(self.kind(file, argument.value) == kinds.TEXT for argument in call.args)

    def _returned_by(self, name: str, file: SourceFile, call: cst.Call) -> Kind:
        result = self._result_of(name)
        if result is None:
            return UNKNOWN
        if name.endswith((".max", ".min", ".median")) and name.startswith(("torch.", "Tensor.")):
            # With a dimension, these give values and indices.
            others = call.args[1:] if name.startswith("torch.") else call.args
            if has_tensor_keyword(call) or (others and self.kind(file, others[0].value) == kinds.INT):
                result = tag.TENSORS
        if name.endswith(".nonzero") and not any(argument.keyword for argument in call.args):
            result = tag.TENSOR
        return _RESULTS.get(result, frozenset({result}))


def _is_module_or_unknown(kind: Kind) -> bool:
    return not kind - kinds.NONE or (tag.MODULE in kind and tag.OTHER not in kind)
