"""A file's statements, the names that each uses, and where an imported name is defined."""

import ast
import functools
import importlib
import importlib.util
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from maxagent.migration.effects import effects_of
from maxagent.migration.protocol import plumbing
from maxagent.source_files import bound_name, parse_source, read_source

Import = ast.Import | ast.ImportFrom
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Referent(NamedTuple):
    """Without a `name`, the module itself. What is "outside" is imported as it is, and not followed."""

    kind: Literal["definition", "module", "outside"]
    module: str
    name: str = ""


class NameUse(NamedTuple):
    """A name with the attributes read from it. One that `is_vital` is called or subclassed as its file loads."""

    chain: tuple[str, ...]
    is_vital: bool


@dataclass(eq=False)
class CodeUnit:
    """What is kept or cut as a whole: a top-level statement, a class without its methods, or one method."""

    file: "IndexedFile"
    node: ast.stmt
    name: str = ""  # Of a definition; a method's includes its class's.
    methods: list["CodeUnit"] = field(default_factory=list)

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        inside_methods = {id(node) for method in self.methods for node in method.nodes}
        return [node for node in ast.walk(self.node) if id(node) not in inside_methods]

    @functools.cached_property
    def uses(self) -> list[NameUse]:
        vital = {id(node) for node in _vital(self.node)}
        inner = {id(node.value) for node in self.nodes if isinstance(node, ast.Attribute)}
        local = {node.arg for node in self.nodes if isinstance(node, ast.arg)}
        local |= {node.id for node in self.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        local -= {name for node in self.nodes if isinstance(node, ast.Global) for name in node.names}
        # A default is read outside its function, as in `def block(norm=norm)`.
        defaults = (one for node in self.nodes if isinstance(node, ast.arguments) for one in _defaults(node))
        local -= {node.id for default in defaults for node in ast.walk(default) if isinstance(node, ast.Name)}
        chains = ((node, _chain(node)) for node in self.nodes if id(node) not in inner)
        is_function = isinstance(self.node, Function)
        return [
            NameUse(chain, id(node) in vital)
            for node, chain in chains
            if chain and not (is_function and chain[0] in local)
        ]

    @functools.cached_property
    def words(self) -> set[str]:
        """Whatever may name a method."""
        found = (getattr(node, "attr", None) or getattr(node, "value", None) for node in self.nodes)
        names = {use.chain[0] for use in self.uses} if isinstance(self.node, ast.ClassDef) else set()
        return {word for word in found if isinstance(word, str) and word.isidentifier()} | names


def _defaults(parameters: ast.arguments) -> list[ast.expr]:
    return [one for one in (*parameters.defaults, *parameters.kw_defaults) if one is not None]


def _chain(node: ast.AST) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*base, node.attr) if (base := _chain(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _vital(node: ast.AST) -> Iterator[ast.AST]:
    yield from getattr(node, "decorator_list", ())
    yield from getattr(node, "bases", ())
    if isinstance(node, ast.Call):
        yield node.func
    if isinstance(node, Function):
        parts: list[Any] = [*node.decorator_list, *_defaults(node.args)]
    else:
        parts = [] if isinstance(node, ast.Lambda) else list(ast.iter_child_nodes(node))
    for part in parts:
        yield from _vital(part)


class IndexedFile:
    """`module` is empty for the project's own files."""

    def __init__(self, source: str, module: str = "", is_package: bool = False, origin: str = "") -> None:
        self.source, self.module, self.is_package, self.origin = source, module, is_package, origin
        self.tree = parse_source(source)
        self.units = [self._unit(node) for node in self.tree.body]
        self.binders: dict[str, list[CodeUnit]] = defaultdict(list)
        self.definitions: dict[str, CodeUnit] = {}
        for unit in self.units:
            if unit.name:
                self.definitions |= {one.name: one for one in (unit, *unit.methods)}
            for name in self._written_by(unit):
                self.binders[name].append(unit)

    def _unit(self, node: ast.stmt) -> CodeUnit:
        unit = CodeUnit(self, node, getattr(node, "name", ""))
        if isinstance(node, ast.ClassDef):
            unit.methods = [
                CodeUnit(self, one, f"{node.name}.{one.name}") for one in node.body if isinstance(one, Function)
            ]
        return unit

    def _written_by(self, unit: CodeUnit) -> set[str]:
        if unit.name:
            return {unit.name}
        imports = (node for node in unit.nodes if isinstance(node, Import))
        names = {bound_name(alias) for node in imports for alias in node.names}
        if isinstance(unit.node, ast.For):  # It may fill the tables that it loops over.
            looped = effects_of(unit.node.iter).reads
            holders = (one.node for name in looped for one in self.binders.get(name, ()))
            tuples = (one for one in holders if isinstance(getattr(one, "value", None), ast.Tuple))
            names |= {*looped, *effects_of(*tuples).reads} - self.imported
        return names | set(effects_of(unit.node).writes) - (self.imported if isinstance(unit.node, ast.Expr) else set())

    @functools.cached_property
    def imported(self) -> set[str]:
        statements = (node for unit in self.units if not unit.name for node in unit.nodes if isinstance(node, Import))
        return {bound_name(alias) for node in statements for alias in node.names}

    def defines(self, name: str) -> bool:
        return name in self.binders and (name not in self.imported or name in self.definitions)

    def absolute(self, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        package = self.module if self.is_package else self.module.rpartition(".")[0]
        return importlib.util.resolve_name("." * node.level + (node.module or ""), package) if package else ""


class LibraryIndex:
    """Names are resolved in the running libraries, since lazy modules hide theirs from any reading of the source."""

    def __init__(self, packages: Collection[str]) -> None:
        self.packages = packages
        self.file = functools.cache(self._file)
        self.member = functools.cache(self._member)

    def holds(self, module: str) -> bool:
        return module.partition(".")[0] in self.packages

    def _file(self, module: str) -> IndexedFile:
        spec: Any = getattr(sys.modules.get(module), "__spec__", None) or importlib.util.find_spec(module)
        is_source = (spec.origin or "").endswith(".py")
        source = read_source(Path(spec.origin)) if is_source else ""
        return IndexedFile(
            source, module, spec.submodule_search_locations is not None, spec.origin if is_source else ""
        )

    def imported_by(self, file: IndexedFile, node: Import, alias: ast.alias) -> Referent:
        if isinstance(node, ast.ImportFrom):
            return self.member(file.absolute(node), alias.name)
        return self.target(alias.name if alias.asname else bound_name(alias), "")

    def target(self, module: str, name: str) -> Referent:
        if replaced := plumbing.replacement(module, name):
            return Referent("outside", *replaced)
        if not self.holds(module):
            return Referent("outside", module, name)
        return Referent("definition" if name else "module", module, name)

    def _member(self, module: str, name: str) -> Referent:
        if not self.holds(module) or (self._can_import(module) and self.file(module).defines(name)):
            return self.target(module, name)
        try:
            value = getattr(importlib.import_module(module), name)
        except Exception:
            is_submodule = self._can_import(f"{module}.{name}")
            return self.target(f"{module}.{name}", "") if is_submodule else Referent("outside", module, name)
        if isinstance(value, types.ModuleType):
            return self.target(value.__name__, "")
        if (home := self._home(value, name)) is None:
            return self._from_elsewhere(module, name, value)
        found = self.target(*home)
        return Referent("outside", module, name) if plumbing.stays(found.module) and module in self.packages else found

    def _from_elsewhere(self, module: str, name: str, value: Any) -> Referent:
        """A library may hand on what it imported itself."""
        file = self.file(module)
        for node in (node for unit in file.binders.get(name, ()) for node in unit.nodes if isinstance(node, Import)):
            for alias in node.names:
                if bound_name(alias) == name and not (
                    isinstance(node, ast.ImportFrom) and file.absolute(node) == module
                ):
                    found = self.imported_by(file, node, alias)
                    replaced = plumbing.replacement(module, name)
                    return Referent("outside", *replaced) if replaced else found
        return Referent("outside", getattr(value, "__module__", None) or module, getattr(value, "__name__", name))

    def _home(self, value: Any, name: str) -> tuple[str, str] | None:
        module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        is_named = isinstance(module, str) and isinstance(own_name, str) and self.holds(module)
        if is_named and vars(sys.modules[str(module)]).get(str(own_name)) is value:
            return str(module), str(own_name)
        holders = [one for one, loaded in sys.modules.items() if self.holds(one) and vars(loaded).get(name) is value]
        return next(
            ((one, name) for one in holders if name in vars(sys.modules[one]) and self.file(one).defines(name)), None
        )

    def _can_import(self, module: str) -> bool:
        try:
            importlib.import_module(module)
        except Exception:
            return False
        return True
