"""What the code around an expression implies about it."""

from collections.abc import Callable, Iterator

import libcst as cst

from maxagent.migration.rewrite.analysis import kinds, members
from maxagent.migration.rewrite.analysis.kinds import UNKNOWN, Kind
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import SourceFile

_MODULE_METHODS = frozenset({"parameters", "named_parameters", "named_modules", "named_children", "train", "eval"})
_TEXT_METHODS = frozenset("startswith endswith strip lstrip rstrip lower upper rsplit splitlines partition".split())
_CONTAINER_METHODS = frozenset({"append", "extend", "insert", "items", "keys", "get", "setdefault", "pop", "update"})
_TAKE_ONLY_TENSORS = frozenset({"torch.matmul", "torch.bmm", "torch.mm", "torch.einsum", "torch.outer"})
_JOINS = frozenset({"torch.cat", "torch.stack", "torch.concat"})
_MAY_TAKE_NUMBER_FIRST = frozenset("add sub mul div pow remainder true_divide floor_divide isin".split())


def has_tensor_keyword(call: cst.Call) -> bool:
    return any(argument.keyword and argument.keyword.value in ("dim", "keepdim", "unbiased") for argument in call.args)


def has_array_index(node: cst.Subscript) -> bool:
    """No list or dictionary takes `[:, 0]` or `[...]`."""
    parts = [element.slice for element in node.slice]
    has_ellipsis = any(isinstance(part, cst.Index) and isinstance(part.value, cst.Ellipsis) for part in parts)
    return has_ellipsis or (len(parts) > 1 and any(isinstance(part, cst.Slice) for part in parts))


def may_call_own(project: Project, call: cst.Call) -> bool:
    """Whether a class of the project has a method of this name that takes these arguments, or a layer under it."""
    name = cst.ensure_type(call.func, cst.Attribute).attr.value
    if any(_accepts(method.node, call) for method in project.methods.get(name, ())):
        return True
    passes_data = any(not isinstance(argument.value, cst.Integer | cst.UnaryOperation) for argument in call.args[:1])
    return name in project.member_names and name not in project.methods and passes_data and not has_tensor_keyword(call)


def _accepts(method: cst.CSTNode, call: cst.Call) -> bool:
    parameters = cst.ensure_type(method, cst.FunctionDef).params
    if isinstance(parameters.star_arg, cst.Param) or parameters.star_kwarg:
        return True
    names = [parameter.name.value for parameter in (*parameters.params, *parameters.kwonly_params)]
    keywords = [argument.keyword.value for argument in call.args if argument.keyword]
    room = (
        len(names) + len(parameters.posonly_params) - (0 if cst.ensure_type(method, cst.FunctionDef).decorators else 1)
    )
    return len(call.args) <= room and set(keywords) <= set(names)


def _names_numpy_dtype(call: cst.Call) -> bool:
    """As in `array.view(np.uint8)`."""
    holders = (argument.value.value for argument in call.args if isinstance(argument.value, cst.Attribute))
    return any(isinstance(holder, cst.Name) and holder.value in ("np", "numpy") for holder in holders)


class Uses:
    """`has_rule` says whether a name such as `Tensor.sum` is translated."""

    def __init__(self, project: Project, file: SourceFile, has_rule: Callable[[str], bool]) -> None:
        self._project, self._file, self._has_rule = project, file, has_rule

    def implied(self, node: cst.CSTNode) -> Kind:
        parent = self._file.parents.get(node)
        match parent:
            case cst.Attribute(attr=cst.Name(value=name)):
                call = self._file.parents[parent]
                if isinstance(call, cst.Call):
                    return self._by_method(name, call)
                is_telltale = name in members.TELLTALE_ATTRIBUTES and name not in self._project.member_names
                is_data = name == "data" and self._is_changed_in_place(parent)
                return kinds.PLAIN if is_telltale or is_data else UNKNOWN
            case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=cst.BaseString()))]):
                return kinds.OTHER
            case cst.Subscript() if has_array_index(parent):
                return self.implied(parent) & kinds.PLAIN
            case cst.Arg(star=""):
                return self._by_callee(parent)
            case cst.Element():
                argument = self._file.parents[self._file.parents[parent]]
                return kinds.PLAIN if isinstance(argument, cst.Arg) and self._callee(argument) in _JOINS else UNKNOWN
        return UNKNOWN

    def _is_changed_in_place(self, node: cst.CSTNode) -> bool:
        method = self._file.parents[node]
        return isinstance(method, cst.Attribute) and method.attr.value.endswith("_") and bool(self.implied(node))

    def _by_method(self, name: str, call: cst.Call) -> Kind:
        if name in _MODULE_METHODS and not call.args:
            return kinds.MODULE
        if may_call_own(self._project, call):
            return UNKNOWN
        if name in _TEXT_METHODS:
            return kinds.TEXT
        if name in _CONTAINER_METHODS:
            return kinds.OTHER
        if name == "astype" or (name == "view" and _names_numpy_dtype(call)):
            return kinds.NUMPY
        if members.is_telltale(name) or (members.is_tensor_method_name(name) and has_tensor_keyword(call)):
            return kinds.PLAIN
        # What makes a tensor of `x.transpose(0, 1)` is one too. A tokeniser's output has `to`, so that is left out.
        keeps_type = self._has_rule(f"Tensor.{name}") and name not in ("to", "cuda", "cpu", "item", "tolist")
        possible = kinds.PLAIN | kinds.NUMPY if name in members.NUMPY_METHODS else kinds.PLAIN
        return self.implied(call) & possible if keeps_type else UNKNOWN

    def _callee(self, argument: cst.Arg) -> str:
        call = self._file.parents[argument]
        return (self._project.torch_name(self._file, call.func) if isinstance(call, cst.Call) else None) or ""

    def _by_callee(self, argument: cst.Arg) -> Kind:
        name, call = self._callee(argument), self._file.parents[argument]
        if not name or not isinstance(call, cst.Call) or argument.keyword:
            return UNKNOWN
        is_first, function = call.args[0] is argument, name.removeprefix("torch.")
        if name == "torch.einsum":
            return kinds.PLAIN if not is_first and len(call.args) > 2 else UNKNOWN
        if name == "torch.from_numpy":
            return kinds.NUMPY
        is_method_too = self._has_rule(f"Tensor.{function}") and function not in _MAY_TAKE_NUMBER_FIRST
        takes_tensor = name.startswith("F.") or name.endswith("_like") or is_method_too
        return kinds.PLAIN if name in _TAKE_ONLY_TENSORS or (is_first and takes_tensor) else UNKNOWN

    def type_test(self, read: cst.CSTNode) -> cst.Call | None:
        """The `isinstance` or `torch.is_tensor` that has this as its subject."""
        argument = self._file.parents[read]
        call = self._file.parents.get(argument)
        if not isinstance(call, cst.Call) or not call.args or call.args[0] is not argument:
            return None
        is_instance = isinstance(call.func, cst.Name) and call.func.value == "isinstance" and len(call.args) == 2
        return call if is_instance or self._project.torch_name(self._file, call.func) == "torch.is_tensor" else None

    def vouched_for(self, test: cst.CSTNode, passed: bool = True) -> Iterator[cst.CSTNode]:
        """The code that runs only if `test` had this outcome."""
        match parent := self._file.parents[test]:
            case cst.UnaryOperation(operator=cst.Not()):
                yield from self.vouched_for(parent, not passed)
            case cst.BooleanOperation(operator=operator) if isinstance(operator, cst.And) == passed:
                if test is parent.left:
                    yield parent.right
                yield from self.vouched_for(parent, passed)
            case cst.If() | cst.IfExp() if parent.test is test:
                if branch := (parent.body if passed else parent.orelse):
                    yield branch
                if isinstance(parent, cst.If) and not passed and _leaves(parent.body):
                    yield from self._following(parent)
            case cst.Assert() if passed:
                yield from self._following(self._file.parents[parent])
            case cst.CompIf() if passed:
                comprehension = self._file.parents[self._file.parents[parent]]
                yield from (getattr(comprehension, role) for role in ("elt", "value") if hasattr(comprehension, role))

    def _following(self, statement: cst.CSTNode) -> list[cst.CSTNode]:
        block = self._file.parents[statement]
        is_listed = isinstance(block, cst.IndentedBlock | cst.Module)
        statements: list[cst.CSTNode] = list(block.body) if is_listed else [statement]  # type: ignore[attr-defined]
        return statements[statements.index(statement) + 1 :]


def _leaves(block: cst.BaseSuite) -> bool:
    last = block.body[-1]
    last = last.body[-1] if isinstance(last, cst.SimpleStatementLine) else last
    return isinstance(last, cst.Return | cst.Raise | cst.Continue | cst.Break)
