"""One file's syntax tree, with each node's parent, position and scope."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, Literal

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider

from maxagent.migration.protocol.observation import FileObservations, Position, Tags

# From a value to a part of it: each element in a loop, one place in an unpacking, or what a starred target takes.
Access = Literal["each", "rest"] | int


@dataclass(frozen=True)
class Binding:
    """How a name got a value: as `node` itself, as an element of it, or from an import of `imported`."""

    how: Literal["value", "element", "parameter", "definition", "import", "unknown"]
    node: cst.CSTNode
    imported: str = ""
    path: tuple[Access, ...] = ()  # From `node` to the element.
    target: cst.CSTNode | None = None  # The name that is assigned, if the binding is an assignment of some kind.


@dataclass(eq=False, repr=False)
class Scope:
    node: cst.Module | cst.ClassDef | cst.FunctionDef | cst.Lambda
    file: "SourceFile"
    parent: "Scope | None"
    bindings: dict[str, list[Binding]] = field(default_factory=lambda: defaultdict(list))
    reads: dict[str, list[cst.Name]] = field(default_factory=lambda: defaultdict(list))
    calls: list[cst.Call] = field(default_factory=list)
    attributes: dict[str, list[cst.BaseExpression]] = field(default_factory=lambda: defaultdict(list))  # Of a class.
    attribute_bindings: dict[str, list[Binding]] = field(default_factory=lambda: defaultdict(list))  # Unpacked too.
    returns: list[cst.Return | cst.Yield] = field(default_factory=list)
    global_names: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.node.name.value if isinstance(self.node, cst.ClassDef | cst.FunctionDef) else ""

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, cst.ClassDef)

    @property
    def is_function(self) -> bool:
        return isinstance(self.node, cst.FunctionDef | cst.Lambda)

    @property
    def decorators(self) -> set[str]:
        """Their last names, such as `no_grad` for `@torch.no_grad()`."""
        names = (get_full_name_for_node(decorator.decorator) for decorator in getattr(self.node, "decorators", ()))
        return {(name or "").rpartition(".")[2] for name in names}

    @property
    def outermost_function(self) -> "Scope":
        """Closures and lambdas belong to the function around them."""
        scope = self
        while scope.is_function and scope.parent is not None and scope.parent.is_function:
            scope = scope.parent
        return scope

    @property
    def owner(self) -> "Scope | None":
        """The class whose method this is, or is inside."""
        parent = self.outermost_function.parent
        return parent if self.is_function and parent is not None and parent.is_class else None

    @property
    def self_name(self) -> str | None:
        method = self.outermost_function.node
        if self.owner is None or not isinstance(method, cst.FunctionDef) or not method.params.params:
            return None
        is_unbound = self.outermost_function.decorators & {"staticmethod", "classmethod"}
        return None if is_unbound else method.params.params[0].name.value

    def method(self, name: str) -> "Scope | None":
        definitions = [binding.node for binding in self.bindings.get(name, ()) if binding.how == "definition"]
        return self.file.scopes[definitions[-1]] if definitions else None

    def find(self, name: str) -> "Scope | None":
        """The scope that binds `name`, seen from here."""
        scope: Scope | None = self
        while scope is not None:
            if name in scope.bindings and (scope is self or not scope.is_class):
                return scope
            scope = scope.parent
        return None

    def unused_name(self, wanted: str) -> str:
        """`wanted`, lengthened until new code can bind it here without hiding anything."""
        while self.find(wanted) or self.reads.get(wanted):
            wanted += "_"
        return wanted


class SourceFile:
    def __init__(self, path: str, source: str, observed: FileObservations) -> None:
        self.path, self.observed = path, observed
        self.tree = cst.parse_module(source)
        parts = PurePosixPath(path).with_suffix("").parts
        self.package = ".".join(parts[:-1])
        self.module_name = self.package if parts[-1] == "__init__" else ".".join(parts)
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.scope_of: dict[cst.CSTNode, Scope] = {}
        self.scopes: dict[cst.CSTNode, Scope] = {}
        self.stores: set[cst.CSTNode] = set()
        self.star_imports: list[str] = []
        self._ranges = MetadataWrapper(self.tree, unsafe_skip_copy=True).resolve(PositionProvider)
        self.tree.visit(_Indexer(self))
        self.top = self.scopes[self.tree]

    @property
    def imports(self) -> list[str]:
        bindings = (binding for scope in self.scopes.values() for found in scope.bindings.values() for binding in found)
        return [*self.star_imports, *(binding.imported for binding in bindings if binding.how == "import")]

    def position(self, node: cst.CSTNode) -> Position:
        span = self._ranges[node]
        return span.start.line, span.start.column, span.end.line, span.end.column

    def tags_at(self, node: cst.CSTNode) -> Tags:
        """What was observed there."""
        return self.observed.tags.get(self.position(node), frozenset()) if self.observed.tags else frozenset()

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def statement_of(self, node: cst.CSTNode) -> cst.CSTNode:
        return next(one for one in self.ancestors(node) if isinstance(one, cst.BaseSmallStatement | cst.BaseStatement))

    def imported_module(self, node: cst.ImportFrom) -> str:
        """Its absolute name, counted from the project's root."""
        name = (get_full_name_for_node(node.module) if node.module else None) or ""
        if not node.relative:
            return name
        package = self.package.split(".") if self.package else []
        return ".".join(filter(None, [*package[: max(len(package) - len(node.relative) + 1, 0)], name]))

    def is_read_later(self, name: cst.Name, after: cst.CSTNode) -> bool:
        """Whether the value that `name` holds once `after` has run may still be read."""
        scope, end = self.scope_of[name], self.position(after)[2:]
        around = list(self.ancestors(after))
        rebound = [
            self.position(statement)[2:]
            for binding in scope.bindings.get(name.value, ())
            if binding.how == "value"
            and isinstance(statement := self.statement_of(binding.node), cst.Assign)
            and self.position(statement)[2:] >= end
            and self.parents[self.parents[statement]] in around
        ]
        horizon = min(rebound, default=(float("inf"), 0))
        reads = [self.position(read)[:2] for read in scope.reads[name.value]]
        is_loop_variable = any(binding.how == "element" for binding in scope.bindings.get(name.value, ()))
        in_loop = not is_loop_variable and any(isinstance(one, cst.For | cst.While) for one in around)
        return any(end <= read < horizon for read in reads) or (in_loop and not rebound and len(reads) > 1)


def called_name(call: cst.Call) -> str:
    name = call.func.attr if isinstance(call.func, cst.Attribute) else call.func
    return name.value if isinstance(name, cst.Name) else ""


class _Indexer(cst.CSTVisitor):
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._path: list[cst.CSTNode] = []
        self._scopes: list[Scope] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        file, parent = self._file, self._path[-1] if self._path else None
        self._path.append(node)
        if isinstance(node, cst.BaseParenthesizableWhitespace | cst.EmptyLine | cst.TrailingWhitespace | cst.Comma):
            return False
        if parent is not None:
            file.parents[node] = parent
            file.scope_of[node] = scope = self._scope_for(node, parent)
            self._record(node, parent, scope)
        if isinstance(node, cst.Module | cst.ClassDef | cst.FunctionDef | cst.Lambda):
            file.scopes[node] = Scope(node, file, file.scope_of.get(node))
        return not isinstance(node, cst.Import | cst.ImportFrom)

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self._path.pop()

    def _scope_for(self, node: cst.CSTNode, parent: cst.CSTNode) -> Scope:
        """Decorators, bases, defaults and annotations are evaluated outside the scope that they belong to."""
        is_inside = isinstance(parent, cst.Module) or node is getattr(parent, "body", None)
        return self._file.scopes[parent] if parent in self._file.scopes and is_inside else self._file.scope_of[parent]

    def _record(self, node: cst.CSTNode, parent: cst.CSTNode, scope: Scope) -> None:
        match node:
            case cst.Name(value=name):
                is_label = any(node is getattr(parent, role, None) for role in ("attr", "keyword", "name"))
                if is_label:
                    self._file.stores.add(node)
                elif node not in self._file.stores:
                    scope.reads[name].append(node)
                    if scope.is_function and scope.parent is not None and name not in scope.bindings:
                        scope.parent.reads[name].append(node)
            case cst.Call():
                scope.calls.append(node)
                self._record_registration(node, scope)
            case cst.ClassDef(name=name) | cst.FunctionDef(name=name):
                scope.bindings[name.value].append(Binding("definition", node))
            case cst.Param(name=name):
                function = next(one for one in reversed(self._path) if isinstance(one, cst.FunctionDef | cst.Lambda))
                self._file.scopes[function].bindings[name.value].append(Binding("parameter", node))
            case cst.Assign(targets=targets, value=value):
                for target in targets:
                    self._bind(target.target, Binding("value", value), scope)
            case cst.AnnAssign(target=target, value=value) | cst.NamedExpr(target=target, value=value):
                self._bind(target, Binding("value", value) if value else Binding("unknown", node), scope)
            case cst.For(target=target, iter=source) | cst.CompFor(target=target, iter=source):
                self._bind(target, Binding("element", source, path=("each",)), scope)
            case cst.Return() | cst.Yield():
                scope.returns.append(node)
            case cst.Global(names=items):
                scope.global_names.update(item.name.value for item in items)
            case cst.AsName(name=name):
                self._bind(name, Binding("unknown", node), scope)
            case cst.Import(names=aliases):
                for alias in aliases:
                    first = alias.evaluated_name.split(".")[0]
                    imported = alias.evaluated_name if alias.asname else first
                    self._bind_import(alias.evaluated_alias or first, Binding("import", node, imported), scope)
            case cst.ImportFrom(names=cst.ImportStar()):
                self._file.star_imports.append(self._file.imported_module(node))
            case cst.ImportFrom(names=[*aliases]):
                for alias in aliases:
                    imported = f"{self._file.imported_module(node)}.{alias.evaluated_name}".lstrip(".")
                    self._bind_import(
                        alias.evaluated_alias or alias.evaluated_name, Binding("import", node, imported), scope
                    )

    def _bind_import(self, name: str, binding: Binding, scope: Scope) -> None:
        home = self._file.scopes[self._file.tree] if name in scope.global_names else scope
        home.bindings[name].append(binding)

    def _bind(self, target: cst.CSTNode, binding: Binding, scope: Scope) -> None:
        self._file.stores.add(target)
        match target:
            case cst.Name(value=name):
                scope.bindings[name].append(replace(binding, target=target))
            case cst.Attribute(value=cst.Name(value=base), attr=attr) if base == scope.self_name and scope.owner:
                scope.owner.attribute_bindings[attr.value].append(replace(binding, target=target))
                if binding.how == "value" and isinstance(binding.node, cst.BaseExpression):
                    scope.owner.attributes[attr.value].append(binding.node)
            case cst.Tuple(elements=parts) | cst.List(elements=parts):
                values = binding.node.elements if isinstance(binding.node, cst.Tuple) and binding.how == "value" else ()
                has_star = any(isinstance(part, cst.StarredElement) for part in (*parts, *values))
                offset = 0
                for index, part in enumerate(parts):
                    if len(values) == len(parts) and not has_star:
                        self._bind(part.value, Binding("value", values[index].value), scope)
                        continue
                    access: Access = index + offset
                    if isinstance(part, cst.StarredElement):
                        access, offset = "rest", -len(parts)  # Later places count from the end.
                    how: Any = "unknown" if binding.how == "unknown" else "element"
                    self._bind(part.value, Binding(how, binding.node, path=(*binding.path, access)), scope)

    def _record_registration(self, call: cst.Call, scope: Scope) -> None:
        match call:
            case cst.Call(
                func=cst.Attribute(attr=cst.Name(value="register_buffer" | "register_parameter")),
                args=[cst.Arg(value=cst.SimpleString() as name), *_],
            ) if scope.owner:
                scope.owner.attributes[str(name.evaluated_value)].append(call)
                scope.owner.attribute_bindings[str(name.evaluated_value)].append(Binding("value", call))
