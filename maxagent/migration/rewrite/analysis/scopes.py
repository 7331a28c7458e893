"""One file's syntax tree, with each node's parent, position and scope."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider

from maxagent.migration.protocol.observation import FileObservations, Position, Tags

# From a value to a part of it: each element in a loop, one place in an unpacking, or what a starred target takes.
Access = Literal["each", "rest"] | int


@dataclass(frozen=True)
class Binding:
    """One place where a name gets a value. `how` says what `node` is to the name:

    - "value": the assigned expression, as in `name = node`.
    - "element": what is looped over or unpacked. `path` leads from it to the name's value.
    - "parameter": the `Param`.
    - "definition": the `def` or `class`.
    - "import": the import statement. `imported` is the dotted name that it imports.
    - "unknown": the `as` of a `with` or an `except`, or a declaration without a value.

    `target` is the assigned name's own node, if the binding is an assignment of some kind.
    """

    how: Literal["value", "element", "parameter", "definition", "import", "unknown"]
    node: cst.CSTNode
    imported: str = ""
    path: tuple[Access, ...] = ()
    target: cst.CSTNode | None = None


@dataclass(eq=False, repr=False)
class Scope:
    """A module, class, function or lambda, with the names that it binds and reads and the calls that it makes."""

    node: cst.Module | cst.ClassDef | cst.FunctionDef | cst.Lambda
    file: "SourceFile"
    parent: "Scope | None"
    bindings: dict[str, list[Binding]] = field(default_factory=lambda: defaultdict(list))
    reads: dict[str, list[cst.Name]] = field(default_factory=lambda: defaultdict(list))
    calls: list[cst.Call] = field(default_factory=list)
    # For a class: the expressions that its methods assign to `self.NAME`, and the calls that register it as a buffer.
    attributes: dict[str, list[cst.BaseExpression]] = field(default_factory=lambda: defaultdict(list))
    # For a class: the same as bindings, with those that unpack a value too.
    attribute_bindings: dict[str, list[Binding]] = field(default_factory=lambda: defaultdict(list))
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
        """The last names of its decorators, such as `no_grad` for `@torch.no_grad()`."""
        names = (get_full_name_for_node(decorator.decorator) for decorator in getattr(self.node, "decorators", ()))
        return {(name or "").rpartition(".")[2] for name in names}

    @property
    def outermost_function(self) -> "Scope":
        """The top-level function or method that this closure or lambda lies in, or else this scope."""
        scope = self
        while scope.is_function and scope.parent is not None and scope.parent.is_function:
            scope = scope.parent
        return scope

    @property
    def owner(self) -> "Scope | None":
        """The class whose method this scope is, or lies in."""
        parent = self.outermost_function.parent
        return parent if self.is_function and parent is not None and parent.is_class else None

    @property
    def self_name(self) -> str | None:
        """The name that the enclosing method gives to `self`, or None outside an instance method."""
        method = self.outermost_function.node
        if self.owner is None or not isinstance(method, cst.FunctionDef) or not method.params.params:
            return None
        is_unbound = self.outermost_function.decorators & {"staticmethod", "classmethod"}
        return None if is_unbound else method.params.params[0].name.value

    @property
    def parameters(self) -> list[cst.Param]:
        """The named parameters of this `def`, without `self` or `cls`."""
        signature = cst.ensure_type(self.node, cst.FunctionDef).params
        parameters = [*signature.posonly_params, *signature.params, *signature.kwonly_params]
        is_method = self.parent is not None and self.parent.is_class
        return parameters[1:] if is_method and "staticmethod" not in self.decorators else parameters

    @property
    def parameter_names(self) -> list[str]:
        return [parameter.name.value for parameter in self.parameters]

    def is_self(self, node: cst.CSTNode) -> bool:
        """Return whether the node is the `self` of the method that this scope is, or lies in."""
        return isinstance(node, cst.Name) and node.value == self.self_name

    def assigned_values(self, node: cst.CSTNode) -> list[cst.CSTNode] | None:
        """Return the expressions that are assigned to a name or to an attribute of `self`, as it is read here.

        The result is None if something else, such as a caller, can give it a value.
        """
        match node:
            case cst.Name(value=name) if home := self.find(name):
                bindings = home.bindings[name]
                if all(binding.how in ("value", "element") for binding in bindings):
                    return [binding.node for binding in bindings]
            case cst.Attribute(value=base, attr=attr) if self.owner and self.is_self(base):
                in_class_body = [binding.node for binding in self.owner.bindings.get(attr.value, ())]
                return [*in_class_body, *self.owner.attributes.get(attr.value, ())] or None
        return None

    def method(self, name: str) -> "Scope | None":
        """Return the last function or class that this scope's own body defines under `name`."""
        definitions = [binding.node for binding in self.bindings.get(name, ()) if binding.how == "definition"]
        return self.file.scopes[definitions[-1]] if definitions else None

    def find(self, name: str) -> "Scope | None":
        """Return the scope that binds `name`, as Python would look it up from here."""
        scope: Scope | None = self
        while scope is not None:
            if name in scope.bindings and (scope is self or not scope.is_class):
                return scope
            scope = scope.parent
        return None

    def unused_name(self, wanted: str) -> str:
        """Return `wanted`, lengthened until new code can bind it here without hiding anything."""
        while self.find(wanted) or self.reads.get(wanted):
            wanted += "_"
        return wanted


class SourceFile:
    """One parsed file of the project, with the parent, position and scope of each node.

    `path` is relative to the project's root, and `observed` is what running the original showed of this file.
    """

    def __init__(self, path: str, source: str, observed: FileObservations) -> None:
        self.path, self.observed = path, observed
        self.tree = cst.parse_module(source)
        parts = PurePosixPath(path).with_suffix("").parts
        self.package = ".".join(parts[:-1])
        self.module_name = self.package if parts[-1] == "__init__" else ".".join(parts)
        self.module_name += (
            "" if path.endswith(".py") else " notebook"
        )  # No import reaches it, and a module may share its name.
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.scope_of: dict[cst.CSTNode, Scope] = {}
        self.scopes: dict[cst.CSTNode, Scope] = {}
        self.stores: set[cst.CSTNode] = set()  # Targets of assignments, and other names that read nothing.
        self.star_imports: list[str] = []
        self._ranges = MetadataWrapper(self.tree, unsafe_skip_copy=True).resolve(PositionProvider)
        self.tree.visit(_Indexer(self))
        self.top = self.scopes[self.tree]

    @property
    def imports(self) -> list[str]:
        """The dotted names of everything that the file imports, in any scope."""
        bindings = (binding for scope in self.scopes.values() for found in scope.bindings.values() for binding in found)
        return [*self.star_imports, *(binding.imported for binding in bindings if binding.how == "import")]

    def position(self, node: cst.CSTNode) -> Position:
        span = self._ranges[node]
        return span.start.line, span.start.column, span.end.line, span.end.column

    def tags_at(self, node: cst.CSTNode) -> Tags:
        """Return the tags that were observed for this expression, which are none if it never ran."""
        return self.observed.tags.get(self.position(node), frozenset()) if self.observed.tags else frozenset()

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield the nodes around this one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def statement_of(self, node: cst.CSTNode) -> cst.CSTNode:
        """Return the innermost statement around the node."""
        statement_types = cst.BaseSmallStatement | cst.BaseStatement
        return next(ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, statement_types))

    def is_in_loop(self, node: cst.CSTNode) -> bool:
        return any(isinstance(ancestor, cst.For | cst.While) for ancestor in self.ancestors(node))

    def imported_module(self, node: cst.ImportFrom) -> str:
        """Return the absolute name of the module in `from MODULE import ...`, from the project's root."""
        name = (get_full_name_for_node(node.module) if node.module else None) or ""
        if not node.relative:
            return name
        package = self.package.split(".") if self.package else []
        return ".".join(filter(None, [*package[: max(len(package) - len(node.relative) + 1, 0)], name]))

    def is_read_later(self, name: cst.Name, after: cst.CSTNode) -> bool:
        """Return whether the value that `name` holds once the statement `after` has run may still be read."""
        scope, end = self.scope_of[name], self.position(after)[2:]
        bindings, around = scope.bindings.get(name.value, ()), list(self.ancestors(after))
        assignments = (self.statement_of(binding.node) for binding in bindings if binding.how == "value")
        # A later assignment surely replaces the value if it stands in this block or in one around it.
        replaced_at = [
            self.position(statement)[2:]
            for statement in assignments
            if isinstance(statement, cst.Assign)
            and self.position(statement)[2:] >= end
            and self.parents[self.parents[statement]] in around
        ]
        horizon = min(replaced_at, default=(float("inf"), 0))
        reads = [self.position(read)[:2] for read in scope.reads[name.value]]
        if any(end <= read < horizon for read in reads):
            return True
        is_loop_variable = any(binding.how == "element" for binding in bindings)
        survives_the_turn = self.is_in_loop(after) and not is_loop_variable and not replaced_at
        return survives_the_turn and len(reads) > 1


class _Indexer(cst.CSTVisitor):
    """Fills in a `SourceFile` in one pass over its tree."""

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
        """Return the scope in which a node is evaluated.

        For decorators, bases, defaults and annotations, that is the one outside the definition.
        """
        is_inside = isinstance(parent, cst.Module) or node is getattr(parent, "body", None)
        return self._file.scopes[parent] if parent in self._file.scopes and is_inside else self._file.scope_of[parent]

    def _record(self, node: cst.CSTNode, parent: cst.CSTNode, scope: Scope) -> None:
        """Add to `scope` whatever this node reads, binds, calls or returns."""
        match node:
            case cst.Name(value=name):
                # A name after a dot, a keyword, or the name of a definition reads no variable.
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
                function = next(up for up in reversed(self._path) if isinstance(up, cst.FunctionDef | cst.Lambda))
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
        """Record that `target`, which may be a name, an attribute of `self` or a tuple of targets, is assigned."""
        self._file.stores.add(target)
        match target:
            case cst.Name(value=name):
                scope.bindings[name].append(replace(binding, target=target))
            case cst.Attribute(value=base, attr=attr) if scope.owner and scope.is_self(base):
                scope.owner.attribute_bindings[attr.value].append(replace(binding, target=target))
                if binding.how == "value" and isinstance(binding.node, cst.BaseExpression):
                    scope.owner.attributes[attr.value].append(binding.node)
            case cst.Tuple(elements=parts) | cst.List(elements=parts):
                self._bind_unpacked(parts, binding, scope)

    def _bind_unpacked(self, parts: Sequence[cst.BaseElement], binding: Binding, scope: Scope) -> None:
        """Record that each of a tuple's `parts` is assigned its own part of the value."""
        values = binding.node.elements if isinstance(binding.node, cst.Tuple) and binding.how == "value" else ()
        has_star = any(isinstance(part, cst.StarredElement) for part in (*parts, *values))
        if len(values) == len(parts) and not has_star:  # As in `a, b = b, a`.
            for part, value in zip(parts, values, strict=True):
                self._bind(part.value, Binding("value", value.value), scope)
            return
        offset = 0
        for index, part in enumerate(parts):
            access: Access = index + offset
            if isinstance(part, cst.StarredElement):
                access, offset = "rest", -len(parts)  # Later places count from the end.
            how: Literal["unknown", "element"] = "unknown" if binding.how == "unknown" else "element"
            self._bind(part.value, Binding(how, binding.node, path=(*binding.path, access)), scope)

    def _record_registration(self, call: cst.Call, scope: Scope) -> None:
        """Record `self.register_buffer("name", ...)` as an assignment to `self.name`."""
        match call:
            case cst.Call(
                func=cst.Attribute(attr=cst.Name(value="register_buffer" | "register_parameter")),
                args=[cst.Arg(value=cst.SimpleString() as name), *_],
            ) if scope.owner:
                scope.owner.attributes[str(name.evaluated_value)].append(call)
                scope.owner.attribute_bindings[str(name.evaluated_value)].append(Binding("value", call))
