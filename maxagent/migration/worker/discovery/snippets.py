"""How a repository itself builds and calls its models, in its documents, its tests and its scripts."""

import ast
import copy
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from maxagent.source_files import parse_source

_CODE_BLOCK = re.compile(r"^([ \t]*)```[ \t]*(?:py\w*)?[ \t]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL | re.IGNORECASE)
_OTHER_BLOCK = re.compile(r"^([ \t]*)```[ \t]*(?!py)\w.*?^\1```", re.MULTILINE | re.DOTALL | re.IGNORECASE)
_MOVES = {"cuda", "cpu", "to", "eval", "train"}  # Methods that leave a model or a tensor much as it is.
_BUILTINS = {"dict", "list", "tuple", "range", "int", "float", "len"}
_MOST_NODES = 600  # Writing variables out can double an expression with each line.


@dataclass(frozen=True)
class Usage:
    """A construction, and a call of its result if one follows. Both use no names but `torch` and `load`."""

    construction: ast.Call
    call: ast.Call | None = None

    @property
    def name(self) -> str:
        """That of the class or the factory."""
        return getattr(self.construction.func, "attr", "")


def in_document(text: str) -> list[Usage]:
    """The usages in a Markdown file. A code block may go on from the one before."""
    reader = _Reader("")
    for _, block in _CODE_BLOCK.findall(_OTHER_BLOCK.sub("", text)):
        try:
            reader.read(parse_source(textwrap.dedent(block)).body)
        except SyntaxError:
            continue
    return reader.usages


def in_module(tree: ast.Module, name: str) -> list[Usage]:
    """The usages in the Python file that is imported under `name`, outside its classes' constructors."""
    reader = _Reader(name)
    reader.read(tree.body)
    return reader.usages


class _Reader:
    """Follows statements in order, and keeps for each variable an expression that gives its value, if it knows one."""

    def __init__(self, module: str) -> None:
        self.usages: list[Usage] = []
        self._module = module
        self._values: dict[str, ast.expr] = {"torch": ast.Name("torch")}

    def read(self, statements: Sequence[ast.stmt]) -> None:
        functions = []
        for statement in _in_order(statements):
            match statement:
                case ast.Import(aliases):
                    for alias in aliases:
                        imported = alias.name if alias.asname else alias.name.partition(".")[0]
                        self._values[alias.asname or imported] = _module_code(imported)
                case ast.ImportFrom(module, aliases, level):
                    package = self._module.split(".")[:-level] if level else []
                    origin = _module_code(".".join([*package, *filter(None, [module])]))
                    self._values |= {alias.asname or alias.name: ast.Attribute(origin, alias.name) for alias in aliases}
                case ast.FunctionDef() | ast.ClassDef():
                    self._values[statement.name] = ast.Attribute(_module_code(self._module), statement.name)
                    members = statement.body if isinstance(statement, ast.ClassDef) else [statement]
                    functions += [node for node in members if isinstance(node, ast.FunctionDef)]
                case _:
                    self._read_simple(statement)
        for function in functions:
            if function.name not in ("__init__", "forward"):
                self._read_function(function)

    def _read_function(self, function: ast.FunctionDef) -> None:
        outer = dict(self._values)
        for parameter in ast.walk(function.args):
            if isinstance(parameter, ast.arg):
                self._values.pop(parameter.arg, None)
        self.read([*_parametrised(function), *function.body])
        self._values = outer

    def _read_simple(self, statement: ast.stmt) -> None:
        for node in ast.walk(statement):
            call = self._written_out(node) if isinstance(node, ast.Call) else None
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Call):
                self.usages.append(Usage(call.func, call))
            elif isinstance(call, ast.Call) and ast.unparse(call.func).startswith("load("):
                self.usages.append(Usage(call))
        value = self._written_out(statement.value) if isinstance(statement, ast.Assign) else None
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._values.pop(node.id, None)
        if isinstance(statement, ast.Assign) and value:
            self._values |= {target.id: value for target in statement.targets if isinstance(target, ast.Name)}

    def _written_out(self, expression: ast.expr) -> ast.expr | None:
        """The expression with each variable replaced by its value. None if one is unknown."""
        try:
            result = _Substitution(self._values).visit(copy.deepcopy(expression))
        except KeyError:
            return None
        return result if sum(1 for _ in ast.walk(result)) <= _MOST_NODES else None


class _Substitution(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return node if node.id in _BUILTINS and node.id not in self._values else copy.deepcopy(self._values[node.id])

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Attribute) and node.func.attr in _MOVES:
            return self.visit(node.func.value)
        node.keywords = [keyword for keyword in node.keywords if keyword.arg != "device"]
        return self.generic_visit(node)


def _in_order(statements: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements, with those inside branches, loops and `with` in the place of these.

    A loop over listed values is read for its last, since the first is often the one that switches a feature off.
    """
    for statement in statements:
        if isinstance(statement, ast.For) and isinstance(statement.iter, ast.Tuple | ast.List):
            yield from (ast.Assign([statement.target], last) for last in statement.iter.elts[-1:])
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
            yield from _in_order([*statement.body, *getattr(statement, "orelse", ())])
        else:
            yield statement


def _parametrised(function: ast.FunctionDef) -> Iterator[ast.stmt]:
    """Assignments of the last values that `pytest.mark.parametrize` gives to a test's parameters."""
    for decorator in function.decorator_list:
        match decorator:
            case ast.Call(args=[ast.Constant(str(text)), ast.List([*_, last]) | ast.Tuple([*_, last])]):
                names = text.replace(",", " ").split()
                for name, value in zip(names, getattr(last, "elts", ()) if len(names) > 1 else [last], strict=False):
                    yield ast.Assign([ast.Name(name, ast.Store())], value)


def _module_code(name: str) -> ast.expr:
    """PyTorch's modules are named outright, so that the rules translate what is taken from them."""
    is_torch = name.partition(".")[0] == "torch"
    return ast.parse(name if is_torch else f"load({name!r})", mode="eval").body
