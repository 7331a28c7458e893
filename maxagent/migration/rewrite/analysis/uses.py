"""What the code around an expression implies about it."""

from collections.abc import Callable, Iterator

import libcst as cst

from maxagent.migration.rewrite.analysis import kinds, members
from maxagent.migration.rewrite.analysis.kinds import UNKNOWN, Kind
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name, has_array_index, has_keyword

_MODULE_METHODS = frozenset({"parameters", "named_parameters", "named_modules", "named_children", "train", "eval"})
_TEXT_METHODS = frozenset("startswith endswith strip lstrip rstrip lower upper rsplit splitlines partition".split())
_CONTAINER_METHODS = frozenset({"append", "extend", "insert", "items", "keys", "get", "setdefault", "pop", "update"})
_TAKE_ONLY_TENSORS = frozenset({"torch.matmul", "torch.bmm", "torch.mm", "torch.einsum", "torch.outer"})
_JOINS = frozenset({"torch.cat", "torch.stack", "torch.concat"})
_MAY_TAKE_NUMBER_FIRST = frozenset("add sub mul div pow remainder true_divide floor_divide isin".split())


def has_tensor_keyword(call: cst.Call) -> bool:
    """Return whether the call passes a keyword that tensors take and NumPy's arrays do not."""
    return has_keyword(call, "dim", "keepdim", "unbiased")


def may_call_own(project: Project, call: cst.Call) -> bool:
    """Return whether `x.name(...)` may call a method, or a layer, that a class of the project has under that name."""
    name = called_name(call)
    if any(_accepts(cst.ensure_type(method.node, cst.FunctionDef), call) for method in project.methods.get(name, ())):
        return True
    is_attribute = name in project.member_names and name not in project.methods
    # A layer is given data, where a tensor's method is more often given an axis.
    passes_data = bool(call.args) and not isinstance(call.args[0].value, cst.Integer | cst.UnaryOperation)
    return is_attribute and passes_data and not has_tensor_keyword(call)


def _accepts(method: cst.FunctionDef, call: cst.Call) -> bool:
    """Return whether the method has room for the call's arguments."""
    parameters = method.params
    if isinstance(parameters.star_arg, cst.Param) or parameters.star_kwarg:
        return True
    names = [parameter.name.value for parameter in (*parameters.params, *parameters.kwonly_params)]
    keywords = [argument.keyword.value for argument in call.args if argument.keyword]
    room = len(names) + len(parameters.posonly_params)
    if not method.decorators:  # A decorated one may be static, and have no `self`.
        room -= 1
    return len(call.args) <= room and set(keywords) <= set(names)


def _names_numpy_dtype(call: cst.Call) -> bool:
    """Return whether an argument is an attribute of NumPy, as in `array.view(np.uint8)`."""
    holders = (argument.value.value for argument in call.args if isinstance(argument.value, cst.Attribute))
    return any(isinstance(holder, cst.Name) and holder.value in ("np", "numpy") for holder in holders)


class Uses:
    """The part of inference that looks outward from an expression, at what one file does with it.

    `has_rule` says whether a name such as `Tensor.sum` is translated.
    """

    def __init__(self, project: Project, file: SourceFile, has_rule: Callable[[str], bool]) -> None:
        self._project, self._file, self._has_rule = project, file, has_rule

    def implied(self, node: cst.CSTNode) -> Kind:
        """Return the kind that the expression's parent implies. In `x.unsqueeze(0)`, `x` must be a tensor."""
        parent = self._file.parents.get(node)
        match parent:
            case cst.Attribute(attr=cst.Name(value=name)):
                call = self._file.parents[parent]
                if isinstance(call, cst.Call):
                    return self._by_method(name, call)
                is_tensor_only = name in members.TENSOR_ONLY_ATTRIBUTES and name not in self._project.member_names
                is_data = name == "data" and self._is_changed_in_place(parent)
                return kinds.PLAIN if is_tensor_only or is_data else UNKNOWN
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
        """Return whether the node is the receiver of a tensor's in-place method."""
        method = self._file.parents[node]
        return isinstance(method, cst.Attribute) and method.attr.value.endswith("_") and bool(self.implied(node))

    def _by_method(self, name: str, call: cst.Call) -> Kind:
        """Return the kind of the receiver that a call of this method implies."""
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
        if members.is_tensor_only(name) or (members.is_tensor_method_name(name) and has_tensor_keyword(call)):
            return kinds.PLAIN
        # What makes a tensor of `x.transpose(0, 1)` is one too. A tokeniser's output has `to`, so that is left out.
        keeps_type = self._has_rule(f"Tensor.{name}") and name not in ("to", "cuda", "cpu", "item", "tolist")
        possible = kinds.PLAIN | kinds.NUMPY if name in members.NUMPY_METHODS else kinds.PLAIN
        return self.implied(call) & possible if keeps_type else UNKNOWN

    def _callee(self, argument: cst.Arg) -> str:
        """Return the short name of the PyTorch function that gets this argument, or "" if it goes elsewhere."""
        call = self._file.parents[argument]
        return (self._project.torch_name(self._file, call.func) if isinstance(call, cst.Call) else None) or ""

    def _by_callee(self, argument: cst.Arg) -> Kind:
        """Return the kind of an argument that the function which gets it implies."""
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
        """Return the call of `isinstance` or `torch.is_tensor` that tests this read, if there is one."""
        argument = self._file.parents[read]
        call = self._file.parents.get(argument)
        if not isinstance(call, cst.Call) or not call.args or call.args[0] is not argument:
            return None
        is_instance = isinstance(call.func, cst.Name) and call.func.value == "isinstance" and len(call.args) == 2
        return call if is_instance or self._project.torch_name(self._file, call.func) == "torch.is_tensor" else None

    def guarded_by(self, test: cst.CSTNode, passed: bool = True) -> Iterator[cst.CSTNode]:
        """Yield the code that runs only if `test` had this outcome."""
        match parent := self._file.parents[test]:
            case cst.UnaryOperation(operator=cst.Not()):
                yield from self.guarded_by(parent, not passed)
            case cst.BooleanOperation(operator=operator) if isinstance(operator, cst.And) == passed:
                if test is parent.left:
                    yield parent.right
                yield from self.guarded_by(parent, passed)
            case cst.If() | cst.IfExp() if parent.test is test:
                if branch := (parent.body if passed else parent.orelse):
                    yield branch
                if isinstance(parent, cst.If) and not passed and _always_exits(parent.body):
                    yield from self._following(parent)
            case cst.Assert() if passed:
                yield from self._following(self._file.parents[parent])
            case cst.CompIf() if passed:
                comprehension = self._file.parents[self._file.parents[parent]]
                yield from (getattr(comprehension, role) for role in ("elt", "value") if hasattr(comprehension, role))

    def _following(self, statement: cst.CSTNode) -> list[cst.CSTNode]:
        """Return the statements after this one in its block."""
        block = self._file.parents[statement]
        is_listed = isinstance(block, cst.IndentedBlock | cst.Module)
        statements: list[cst.CSTNode] = list(block.body) if is_listed else [statement]  # type: ignore[attr-defined]
        return statements[statements.index(statement) + 1 :]


def _always_exits(block: cst.BaseSuite) -> bool:
    last = block.body[-1]
    last = last.body[-1] if isinstance(last, cst.SimpleStatementLine) else last
    return isinstance(last, cst.Return | cst.Raise | cst.Continue | cst.Break)
