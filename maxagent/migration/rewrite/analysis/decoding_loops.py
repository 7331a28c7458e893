"""Loops that feed a model's output back to it in a sequence or a cache that grows.

JAX compiles for each new shape, so these get `support.DecodingLoop`. That checks at run time what it may compile, so a
loop that is taken for one by mistake computes what it did before.
"""

from collections.abc import Iterable, Mapping

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.call_sites import CallSite
from maxagent.migration.rewrite.analysis.loop_flow import Assignment, Flow, variables_in
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, has_array_index, index_values
from maxagent.migration.rewrite.analysis.values import Values

_JOINS = frozenset({"torch.cat", "torch.concat", "torch.concatenate", "torch.hstack", "torch.vstack", "F.pad"})
_CHOICES = frozenset({"argmax", "max", "multinomial", "topk", "sample"})
_DEEPEST_HELPER = 3


class DecodingLoops:
    """The project's decoding loops, and the expressions whose shape changes from one of their steps to the next."""

    def __init__(self, project: Project, values: Mapping[SourceFile, Values]) -> None:
        self._project, self._values = project, values
        self.model_calls: dict[cst.CSTNode, list[cst.Call]] = {}  # By loop.
        self.loop_of: dict[cst.Call, cst.CSTNode] = {}
        self.growing: set[cst.CSTNode] = set()  # Joins and subscripts.
        for file in filter(project.uses_torch, project.files):
            loops = [node for node in file.parents if isinstance(node, cst.For | cst.While)]
            for loop in sorted(loops, key=file.position, reverse=True):  # A call belongs to its innermost one.
                if not file.scope_of[loop].is_class and file.scope_of[loop].name != "__init__":
                    self._examine(file, loop)

    def _examine(self, file: SourceFile, loop: cst.For | cst.While) -> None:
        flow = Flow(loop.body)
        calls = [node for node in flow.nodes if isinstance(node, cst.Call)]
        names = set(map(called_name, calls))
        counters = _counters(loop, flow)
        arrays = {name for assignment in flow.assignments for name in self._grown(file, flow, assignment)}
        arrays |= _filled_in_turn(flow, counters)
        lists = {name for assignment in flow.assignments if _lengthens_list(assignment) for name in assignment.targets}
        converted = (call for call in calls if self._project.torch_name(file, call.func))
        in_tensors = {name for call in converted for name in variables_in(call)}
        lists = {name for name in lists if _carried(flow, {name}) & in_tensors}
        chooses = bool(names & _CHOICES) and file.scope_of[loop].name != "forward"
        if not (arrays or lists or chooses) or any(self._trains(file, call) for call in calls):
            return
        found = []
        for call in calls:
            results = flow.downstream(receivers := flow.receivers(call))
            given = {name for argument in call.args for name in variables_in(argument)}
            is_per_step = variables_in(call.func) & (flow.downstream(counters) - results)  # As `layers[i](x)` is.
            if call in self.loop_of or is_per_step or not given & results:
                continue
            takes_sequence = given & flow.downstream((arrays | lists) & results)
            takes_cache = chooses and (arrays & results or given & _carried(flow, receivers))
            if (takes_sequence or takes_cache) and self._may_run_model(file, call):
                found.append(call)
        if found:
            self.model_calls[loop] = found
            self.loop_of |= dict.fromkeys(found, loop)
            self._mark(file, flow, arrays | lists, counters, _DEEPEST_HELPER)

    def _trains(self, file: SourceFile, call: cst.Call, depth: int = _DEEPEST_HELPER) -> bool:
        """Return whether the call is one of `backward`, or of a function of the project that leads to one."""
        callees = self._callees(file, call) if depth else []
        if called_name(call) == "backward":
            return True
        # Methods are known only by their name, so one that trains must not count against the others.
        return bool(callees) and all(
            any(self._trains(callee.file, inner, depth - 1) for inner in callee.calls) for callee in callees
        )

    def _grown(self, file: SourceFile, flow: Flow, assignment: Assignment) -> set[str]:
        """Return the assignment's targets if it joins something to them, itself or in a function of the project."""
        call = assignment.value
        while isinstance(call, cst.Subscript | cst.Call) and not self._joins(file, call):  # As in `cat(...)[:, -n:]`.
            inner = call.value if isinstance(call, cst.Subscript) else call.func
            call = inner.value if isinstance(inner, cst.Attribute) else inner
        if not isinstance(call, cst.Call) or isinstance(assignment.node, cst.Call):
            return set()
        given = {name for argument in call.args for name in variables_in(argument)}
        return {name for name in assignment.targets if given & _carried(flow, {name})}

    def _joins(self, file: SourceFile, node: cst.CSTNode) -> bool:
        if not isinstance(node, cst.Call):
            return False
        inner = ((callee.file, call) for callee in self._callees(file, node) for call in callee.calls)
        return any(self._project.torch_name(home, call.func) in _JOINS for home, call in [(file, node), *inner])

    def _callees(self, file: SourceFile, call: cst.Call) -> list[Scope]:
        """Return the project's functions that the call may run, going by names."""
        referent = self._project.referent(file, call.func)
        if isinstance(referent, Scope):
            return [referent] if isinstance(referent.node, cst.FunctionDef) else []
        is_method = isinstance(call.func, cst.Attribute) and not self._values[file].is_tensor_method(call)
        methods = self._project.methods.get(called_name(call), []) if is_method and not referent else []
        return [method for method in methods if isinstance(method.node, cst.FunctionDef)]

    def _may_run_model(self, file: SourceFile, call: cst.Call, depth: int = _DEEPEST_HELPER) -> bool:
        values, name = self._values[file], called_name(call)
        if values.torch_callee(call):
            return False
        if tag.MODULE in values.of(call.func) or name == "forward":
            return True
        if callees := self._callees(file, call):
            inner = ((callee.file, inner) for callee in callees for inner in callee.calls)
            return depth > 0 and any(self._may_run_model(home, inner, depth - 1) for home, inner in inner)
        if values.of(call.func) or self._project.referent(file, call.func):
            return False
        if isinstance(call.func, cst.Attribute):  # An attribute that some class assigns, such as `model.decoder`.
            return name in self._project.member_names
        return isinstance(call.func, cst.Name) and file.scope_of[call].find(name) is not None

    def _mark(self, file: SourceFile, flow: Flow, sequences: Iterable[str], counters: set[str], depth: int) -> None:
        """Note the joins and subscripts of what derives from `sequences`, here and in the helpers that get it."""
        derived = flow.downstream(sequences)
        for node in flow.nodes:
            if isinstance(node, cst.Subscript) and self._is_plain_slice(file, node):
                if variables_in(node.value) & derived or _ends_at(node, counters):
                    self.growing.add(node)
            elif isinstance(node, cst.Call) and variables_in(node) & derived and node not in self.loop_of:
                if self._project.torch_name(file, node.func) in _JOINS:
                    self.growing.add(node)
                for callee in self._callees(file, node) if depth else ():
                    site = CallSite(file, node, is_bound=callee.self_name is not None)
                    given = {parameter.name.value: site.argument(callee, parameter) for parameter in callee.parameters}
                    passed = [name for name, value in given.items() if value and variables_in(value) & set(sequences)]
                    self._mark(callee.file, Flow(callee.node.body), passed, set(), depth - 1)  # type: ignore[arg-type]

    def _is_plain_slice(self, file: SourceFile, node: cst.Subscript) -> bool:
        values = self._values[file]
        indices = [values.of(index) for index in index_values(node)]
        takes_positions = any(index & {tag.TENSOR, tag.LIST, tag.SEQUENCE} for index in indices)
        return not takes_positions and (has_array_index(node) or values.is_tensor(node.value))


def _counters(loop: cst.For | cst.While, flow: Flow) -> set[str]:
    """Return the variables that count the loop's steps."""
    counted = (assignment for assignment in flow.assignments if isinstance(assignment.node, cst.AugAssign))
    names = {name for step in counted if isinstance(step.value, cst.Integer) for name in step.targets}
    return names | variables_in(loop.target) if isinstance(loop, cst.For) else names


def _ends_at(node: cst.Subscript, counters: set[str]) -> bool:
    """Return whether a slice ends at a counter, as in `x[:, :step]`."""
    ends = (element.slice.upper for element in node.slice if isinstance(element.slice, cst.Slice))
    return any(end and variables_in(end) & counters for end in ends)


def _filled_in_turn(flow: Flow, counters: set[str]) -> set[str]:
    """Return the arrays of a fixed size that the loop writes into, and reads a longer part of each time."""
    written = {name for assignment in flow.assignments for name in assignment.targets}
    reads = (node.value for node in flow.nodes if isinstance(node, cst.Subscript) and _ends_at(node, counters))
    return written & {name for read in reads for name in variables_in(read)}


def _lengthens_list(assignment: Assignment) -> bool:
    match assignment.node:
        case cst.Call() | cst.AugAssign(value=cst.List()):
            return True
        case cst.Assign(value=cst.BinaryOperation(left=left, operator=cst.Add(), right=cst.List())):
            return bool(variables_in(left) & assignment.targets)
    return False


def _carried(flow: Flow, wholes: set[str]) -> set[str]:
    """Return these variables, and those that hold a part of one, as after `past = output.past`."""
    parts = (step for step in flow.assignments if isinstance(step.value, cst.Name | cst.Attribute | cst.Subscript))
    return wholes | {name for step in parts if variables_in(step.value) & wholes for name in step.targets}
