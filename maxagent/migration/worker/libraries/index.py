"""An index of library code: each file's statements, the names that each uses, and where those are defined."""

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

ImportNode = ast.Import | ast.ImportFrom
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


class Referent(NamedTuple):
    """What a name refers to: a definition or a module of an included library, or something outside them.

    Without a `name` it is the module itself. What is "outside" is imported as it is, and not followed.
    """

    kind: Literal["definition", "module", "outside"]
    module: str
    name: str = ""


class NameUse(NamedTuple):
    """A use of a name, with the attributes that are read from it, as in `("nn", "init", "zeros_")`.

    One that `runs_on_import` is called, subclassed or applied as a decorator while its file loads.
    """

    chain: tuple[str, ...]
    runs_on_import: bool


@dataclass(eq=False)
class CodeUnit:
    """What is kept or cut as a whole: a top-level statement, a class without its methods, or one method."""

    file: "IndexedFile"
    node: ast.stmt
    name: str = ""  # Only a class or a function has one. A method's includes its class's.
    methods: list["CodeUnit"] = field(default_factory=list)

    @functools.cached_property
    def nodes(self) -> list[ast.AST]:
        """Its syntax nodes, without those of its methods."""
        inside_methods = {id(node) for method in self.methods for node in method.nodes}
        return [node for node in ast.walk(self.node) if id(node) not in inside_methods]

    @functools.cached_property
    def imports(self) -> list[ImportNode]:
        return [node for node in self.nodes if isinstance(node, ImportNode)]

    @functools.cached_property
    def uses(self) -> list[NameUse]:
        """Its uses of names, other than a function's own variables."""
        run_on_import = {id(node) for node in _run_on_import(self.node)}
        inside_a_chain = {id(node.value) for node in self.nodes if isinstance(node, ast.Attribute)}
        local_names = self._local_names() if isinstance(self.node, FunctionNode) else set()
        uses = []
        for node in self.nodes:
            chain = () if id(node) in inside_a_chain else _attribute_chain(node)
            if chain and chain[0] not in local_names:
                uses.append(NameUse(chain, id(node) in run_on_import))
        return uses

    def _local_names(self) -> set[str]:
        parameters = {node.arg for node in self.nodes if isinstance(node, ast.arg)}
        assigned = {node.id for node in self.nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        declared_global = {name for node in self.nodes if isinstance(node, ast.Global) for name in node.names}
        # A default is read outside its function, as in `def block(norm=norm)`.
        defaults = [default for node in self.nodes if isinstance(node, ast.arguments) for default in _defaults(node)]
        in_defaults = {node.id for default in defaults for node in ast.walk(default) if isinstance(node, ast.Name)}
        # An optional import is assigned None where it is not made.
        imported = {bound_name(alias) for node in self.imports for alias in node.names}
        return (parameters | assigned) - declared_global - in_defaults - imported

    @functools.cached_property
    def possible_method_names(self) -> set[str]:
        """Whatever in it may name a method: attributes, strings, and in a class's body plain names too."""
        words = (getattr(node, "attr", None) or getattr(node, "value", None) for node in self.nodes)
        names = {word for word in words if isinstance(word, str) and word.isidentifier()}
        if isinstance(self.node, ast.ClassDef):
            names |= {use.chain[0] for use in self.uses}
        return names


def _defaults(parameters: ast.arguments) -> list[ast.expr]:
    return [default for default in (*parameters.defaults, *parameters.kw_defaults) if default is not None]


def _attribute_chain(node: ast.AST) -> tuple[str, ...]:
    """The parts of a dotted name, or nothing if the node is none."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (base := _attribute_chain(node.value)):
        return (*base, node.attr)
    return ()


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    """The decorators, base classes and callees that running the statement needs. Bodies of functions run later."""
    yield from getattr(node, "decorator_list", ())
    yield from getattr(node, "bases", ())
    if isinstance(node, ast.Call):
        yield node.func
    if isinstance(node, FunctionNode):
        for part in (*node.decorator_list, *_defaults(node.args)):
            yield from _run_on_import(part)
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _run_on_import(child)


class IndexedFile:
    """A file as its top-level `units`. `module` is empty for the project's own files.

    `binders` has the units that bind or change each top-level name, and `definitions` each class, function and method.
    """

    def __init__(self, source: str, module: str = "", is_package: bool = False, origin: str = "") -> None:
        self.source = source
        self.module = module
        self.is_package = is_package
        self.origin = origin
        self.tree = parse_source(source)
        self.units = [self._unit_of(node) for node in self.tree.body]
        self.binders: dict[str, list[CodeUnit]] = defaultdict(list)
        self.definitions: dict[str, CodeUnit] = {}
        for unit in self.units:
            if unit.name:
                self.definitions |= {part.name: part for part in (unit, *unit.methods)}
            for name in self._names_written_by(unit):
                self.binders[name].append(unit)

    def _unit_of(self, node: ast.stmt) -> CodeUnit:
        unit = CodeUnit(self, node, getattr(node, "name", ""))
        if isinstance(node, ast.ClassDef):
            methods = (member for member in node.body if isinstance(member, FunctionNode))
            unit.methods = [CodeUnit(self, method, f"{node.name}.{method.name}") for method in methods]
        return unit

    def _names_written_by(self, unit: CodeUnit) -> set[str]:
        if unit.name:
            return {unit.name}
        names = {bound_name(alias) for node in unit.imports for alias in node.names}
        if isinstance(unit.node, ast.For):
            names |= self._tables_looped_over(unit.node)
        written = set(effects_of(unit.node).writes)
        if isinstance(unit.node, ast.Expr):  # A call such as `registry.add(...)` does not define what was imported.
            written -= self.imported
        return names | written

    def _tables_looped_over(self, loop: ast.For) -> set[str]:
        """A loop may fill the tables that it runs over, also when a tuple lists them."""
        looped_over = effects_of(loop.iter).reads
        statements = (binder.node for name in looped_over for binder in self.binders.get(name, ()))
        tuples = (node for node in statements if isinstance(getattr(node, "value", None), ast.Tuple))
        return {*looped_over, *effects_of(*tuples).reads} - self.imported

    @functools.cached_property
    def imported(self) -> set[str]:
        """The names that it imports outside its classes and functions."""
        statements = (node for unit in self.units if not unit.name for node in unit.imports)
        return {bound_name(alias) for node in statements for alias in node.names}

    def defines(self, name: str) -> bool:
        """Whether the name is the file's own, and not only imported."""
        return name in self.binders and (name not in self.imported or name in self.definitions)

    def absolute_module(self, node: ast.ImportFrom) -> str:
        """The module that a `from` import names. It is empty for a relative import in the project's own files."""
        if not node.level:
            return node.module or ""
        package = self.module if self.is_package else self.module.rpartition(".")[0]
        if not package:
            return ""
        return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


class LibraryIndex:
    """The included packages. `file(module)` reads one of their modules, and `member(module, name)` resolves a name.

    Names are resolved in the running libraries, since lazy modules hide theirs from any reading of the source.
    """

    def __init__(self, packages: Collection[str]) -> None:
        self.packages = packages
        self.file = functools.cache(self._read_file)
        self.member = functools.cache(self._resolve_member)

    def holds(self, module: str) -> bool:
        """Whether the module lies in an included package."""
        return module.partition(".")[0] in self.packages

    def imported_by(self, file: IndexedFile, node: ImportNode, alias: ast.alias) -> Referent:
        """What one name of an import statement refers to."""
        if isinstance(node, ast.ImportFrom):
            return self.member(file.absolute_module(node), alias.name)
        return self.referent(alias.name if alias.asname else bound_name(alias), "")

    def referent(self, module: str, name: str) -> Referent:
        """What is defined at that place, or the plumbing that takes its place."""
        if replaced := plumbing.replacement(module, name):
            return Referent("outside", *replaced)
        if not self.holds(module):
            return Referent("outside", module, name)
        return Referent("definition" if name else "module", module, name)

    def _read_file(self, module: str) -> IndexedFile:
        spec: Any = getattr(sys.modules.get(module), "__spec__", None) or importlib.util.find_spec(module)
        is_package = spec.submodule_search_locations is not None
        if not (spec.origin or "").endswith(".py"):
            return IndexedFile("", module, is_package)
        return IndexedFile(read_source(Path(spec.origin)), module, is_package, spec.origin)

    def _resolve_member(self, module: str, name: str) -> Referent:
        if not self.holds(module) or (_can_import(module) and self.file(module).defines(name)):
            return self.referent(module, name)
        try:
            value = getattr(importlib.import_module(module), name)
        except Exception:
            if _can_import(f"{module}.{name}"):
                return self.referent(f"{module}.{name}", "")
            return Referent("outside", module, name)
        if isinstance(value, types.ModuleType):
            return self.referent(value.__name__, "")
        if (place := self._place_of_definition(value, name)) is None:
            return self._handed_on(module, name, value)
        referent = self.referent(*place)
        if plumbing.stays_in_the_library(referent.module) and module in self.packages:
            return Referent("outside", module, name)  # It keeps its public name, as in `transformers.AutoTokenizer`.
        return referent

    def _place_of_definition(self, value: Any, name: str) -> tuple[str, str] | None:
        """The module of an included library that defines the value, and its name there."""
        module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
        if isinstance(module, str) and isinstance(own_name, str) and self.holds(module):
            is_where_it_says = vars(sys.modules[module]).get(own_name) is value
            if is_where_it_says:
                return module, own_name
        # A table or a number does not know where it is from.
        for holder, loaded in list(sys.modules.items()):
            has_it = self.holds(holder) and name in vars(loaded) and vars(loaded)[name] is value
            if has_it and self.file(holder).defines(name):
                return holder, name
        return None

    def _handed_on(self, module: str, name: str, value: Any) -> Referent:
        """Follow a name that a library's module offers, but has itself imported from elsewhere."""
        file = self.file(module)
        for node in (node for unit in file.binders.get(name, ()) for node in unit.imports):
            imports_itself = isinstance(node, ast.ImportFrom) and file.absolute_module(node) == module
            for alias in node.names:
                if bound_name(alias) == name and not imports_itself:
                    referent = self.imported_by(file, node, alias)
                    replaced = plumbing.replacement(module, name)
                    return Referent("outside", *replaced) if replaced else referent
        return Referent("outside", getattr(value, "__module__", None) or module, getattr(value, "__name__", name))


def _can_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception:
        return False
    return True
