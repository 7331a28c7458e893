"""Choosing the parts of a library that a project reaches.

What ran is kept, with all that its file needs in order to load. What a model's own file names in a branch that no
example took is kept if it is small and needs no other library, so that a changed option has a fair chance of working.
"""

import ast
import importlib
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from maxagent.migration import support_library
from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.torch_names import short_torch_name
from maxagent.migration.worker.libraries import transformers_tables
from maxagent.migration.worker.libraries.index import (
    CodeUnit,
    FunctionNode,
    ImportNode,
    IndexedFile,
    LibraryIndex,
    NameUse,
    Referent,
)
from maxagent.source_files import bound_name

_MOST_UNREACHED_STATEMENTS = 250
_ALWAYS_IMPORTABLE = frozenset({*sys.stdlib_module_names, "numpy", "einops", "typing_extensions", plumbing.NAMESPACE})


@dataclass
class CallTrace:
    """What the examples ran in the libraries, each thing by its module and qualified name.

    `calls` has each function's callees. `built` are the classes of the examples' modules and their configurations.
    """

    ran: set[tuple[str, str]] = field(default_factory=set)
    calls: dict[tuple[str, str], set[tuple[str, str]]] = field(default_factory=lambda: defaultdict(set))
    built: set[tuple[str, str]] = field(default_factory=set)


class Selection:
    """The code that is `kept` of the libraries. Building one makes the whole choice.

    `links` are the names that a file's kept code imports, and `exports` those that are read as attributes of a module.
    `named` is all that kept code refers to, whether it is kept or not. The modules in `registered` add themselves to a
    registry as they load, so no import may lead to them.
    """

    def __init__(self, libraries: LibraryIndex, trace: CallTrace, project: Collection[IndexedFile]) -> None:
        self.libraries = libraries
        self.kept: set[CodeUnit] = set()
        self.links: dict[IndexedFile, dict[str, Referent]] = defaultdict(dict)
        self.exports: dict[str, dict[str, Referent]] = defaultdict(dict)
        self.named: set[Referent] = set()
        self.registered = {module for module, _ in trace.built}
        self._trace = trace
        self._method_names = set(support_library.attribute_names())  # Those that kept code may call.
        self._undecided_methods: list[CodeUnit] = []  # Of kept classes. Nothing has named them so far.
        self._optional: deque[Referent] = deque()  # Unreached, and to be kept if they are small.
        self._kept_unreached: set[CodeUnit] = set()

        # Later examples and a user's new code may load a model through an `AutoModel` that nothing names today.
        for module, name in sorted({*trace.built, *transformers_tables.auto_models_for(trace.built)}):
            self._require(libraries.referent(module, name))
        for file in project:
            for unit in file.units:
                for part in (unit, *unit.methods):
                    self._keep(part)
        while self._keep_wanted_methods() or self._weigh_next_optional() or self._keep_registrations():
            pass

    def has(self, referent: Referent) -> bool:
        """Whether migrated code can use it. Only a definition can be missing."""
        return referent.kind != "definition" or any(unit in self.kept for unit in self._units_of(referent))

    # Each of these three steps may give the others more to do, and says whether it did anything.

    def _keep_wanted_methods(self) -> bool:
        wanted = [method for method in self._undecided_methods if self._is_wanted(method)]
        self._undecided_methods = [method for method in self._undecided_methods if method not in wanted]
        for method in wanted:
            self._keep(method)
        return bool(wanted)

    def _weigh_next_optional(self) -> bool:
        if not self._optional:
            return False
        referent = self._optional.popleft()
        if additions := self._affordable_additions(referent):
            self._kept_unreached |= additions
            self._require(referent)
        return True

    def _keep_registrations(self) -> bool:
        files = sorted({unit.file for unit in self.kept if unit.file.module}, key=lambda file: file.module)
        registrations = [unit for file in files for unit in file.units if self._is_registration(unit)]
        for registration in registrations:
            self._keep(registration)
        return bool(registrations)

    def _is_registration(self, unit: CodeUnit) -> bool:
        """Whether it is a top-level statement that hands something which is kept to a registry which is kept."""
        if unit in self.kept or not isinstance(unit.node, ast.Expr | ast.Assign):
            return False
        if isinstance(unit.node, ast.Assign) and not isinstance(unit.node.targets[0], ast.Subscript):
            return False
        referents = {referent for use in unit.uses for referent in self._referents(unit, use, record_links=False)}
        return len(referents) > 1 and all(referent.kind != "outside" and self.has(referent) for referent in referents)

    def _units_of(self, referent: Referent) -> list[CodeUnit]:
        if referent.kind != "definition":
            return []
        return self.libraries.file(referent.module).binders.get(referent.name, [])

    def _ran(self, unit: CodeUnit) -> bool:
        return any((unit.file.module, part.name) in self._trace.ran for part in (unit, *unit.methods))

    def _is_wanted(self, method: CodeUnit) -> bool:
        name = method.name.rpartition(".")[2]
        is_called_implicitly = name == "forward" or name.startswith("__")
        return name in self._method_names or is_called_implicitly or self._ran(method)

    def _require(self, referent: Referent) -> None:
        self.named.add(referent)
        for unit in self._units_of(referent):
            self._keep(unit)

    def _keep(self, unit: CodeUnit) -> None:
        """Keep a unit and all that it needs, and queue what it merely names."""
        if unit in self.kept:
            return
        self.kept.add(unit)
        self._method_names |= unit.possible_method_names
        self._undecided_methods += unit.methods
        if isinstance(unit.node, ast.ClassDef) and len(unit.methods) == len(unit.node.body):
            self._keep(unit.methods[0])  # A class needs a body.
        for use in unit.uses:
            for referent in self._referents(unit, use, record_links=True):
                self._follow(referent, unit, use)
        self._keep_registered_callees(unit)

    def _follow(self, referent: Referent, user: CodeUnit, use: NameUse) -> None:
        self.named.add(referent)
        if use.runs_on_import and user.file.module and (table := plumbing.COMPANION_TABLES.get(referent.name)):
            self._require(Referent("definition", user.file.module, table))
        if self._is_needed(referent, user, use):
            self._require(referent)
        elif referent.kind == "definition" and self._is_worth_weighing(referent, user):
            self._optional.append(referent)

    def _keep_registered_callees(self, caller: CodeUnit) -> None:
        """A decorated top-level function that ran may have been found in a registry, where no name leads to it."""
        for module, name in sorted(self._trace.calls.get((caller.file.module, caller.name), ())):
            callee = self.libraries.file(module).definitions.get(name)
            if callee is None or "." in callee.name:
                continue
            if isinstance(callee.node, FunctionNode) and callee.node.decorator_list:
                self._require(self.libraries.referent(module, name))
                self.registered.add(module)

    def _is_needed(self, referent: Referent, user: CodeUnit, use: NameUse) -> bool:
        """Whether what `user` names is kept whatever its size."""
        units = self._units_of(referent)
        is_used_by_the_project = not user.file.module
        if any(map(self._ran, units)) or (use.runs_on_import and not is_used_by_the_project):
            return True
        is_variable = not any(unit.name for unit in units)
        if is_used_by_the_project:
            return is_variable or _is_model_class(referent)
        if is_variable:
            return self._ran(user) or not isinstance(user.node, FunctionNode)
        users_class = Referent("definition", user.file.module, user.name.partition(".")[0])
        return referent.module == user.file.module and _is_model_class(users_class)

    def _is_worth_weighing(self, referent: Referent, user: CodeUnit) -> bool:
        """Factories and tables name every layer of their library, so only a model's file brings in other files."""
        users_module = user.file.module
        if not users_module:
            return True
        is_in_a_models_file = any(module == users_module for module, _ in self._trace.built)
        if user.name and is_in_a_models_file:
            return True
        units = self._units_of(referent)
        is_class = any(isinstance(unit.node, ast.ClassDef) for unit in units)
        is_helper = (referent.module == users_module or is_class) and not _is_model_class(referent)
        is_named_by_unreached_code = user in self._kept_unreached and bool(user.name)
        is_variable = not any(unit.name for unit in units)
        return is_helper or is_named_by_unreached_code or is_variable

    def _affordable_additions(self, start: Referent) -> set[CodeUnit]:
        """The units that keeping it would add. None, if they are too large or need another model or library."""
        additions: set[CodeUnit] = set()
        pending = list(self._units_of(start))
        statements = 0
        while pending and statements <= _MOST_UNREACHED_STATEMENTS:
            unit = pending.pop()
            if unit in additions or unit in self.kept:
                continue
            is_in_another_file = unit.file.module != start.module
            if is_in_another_file and _is_model_class(Referent("definition", unit.file.module, unit.name)):
                return set()
            additions.add(unit)
            statements += sum(isinstance(node, ast.stmt) for node in unit.nodes)
            pending += filter(self._is_wanted, unit.methods)
            for use in unit.uses:
                for referent in self._referents(unit, use, record_links=False):
                    if referent.kind == "outside" and not _is_importable_after_migration(referent.module):
                        return set()
                    if unit.name or use.runs_on_import:  # Each entry of a table is weighed on its own.
                        pending += self._units_of(referent)
        return additions if statements <= _MOST_UNREACHED_STATEMENTS else set()

    def _referents(self, unit: CodeUnit, use: NameUse, *, record_links: bool) -> Iterator[Referent]:
        """All that a use may refer to: the file's own definition, and each step along an imported dotted name."""
        file = unit.file
        name, *attributes = use.chain
        if transformers_tables.is_generated(file.module):
            return
        is_bound_here = any(not isinstance(binder.node, ImportNode) for binder in file.binders.get(name, ()))
        if file.module and is_bound_here:
            own = self.libraries.referent(file.module, name)
            if record_links and own.kind == "outside":
                self.links[file][name] = own
            yield own
        if (referent := self._imported_as(name, unit)) is None:
            return
        if record_links:
            self.links[file][name] = referent
        for attribute in attributes:
            if referent.kind == "module":
                yield referent
                module = referent.module
                referent = self.libraries.member(module, attribute)
                if record_links:
                    self.exports[module][attribute] = referent
        yield referent

    def _imported_as(self, name: str, unit: CodeUnit) -> Referent | None:
        """What the unit or its file imports under that name, if anything."""
        file = unit.file
        for importer in (unit, *file.binders.get(name, ())):
            for node in importer.imports:
                for alias in node.names:
                    if bound_name(alias) == name:
                        return self.libraries.imported_by(file, node, alias)
        if name in file.binders or name.startswith("_"):
            return None
        for star_import in file.binders.get("*", ()):
            module = file.absolute_module(star_import.node) if isinstance(star_import.node, ast.ImportFrom) else ""
            if self.libraries.holds(module) and hasattr(sys.modules.get(module), name):
                return self.libraries.member(module, name)
        return None


def _is_importable_after_migration(module: str) -> bool:
    is_translated = short_torch_name(module) is not None and not module.startswith(("safetensors", "torch.fx"))
    return module.partition(".")[0] in _ALWAYS_IMPORTABLE or is_translated


def _is_model_class(referent: Referent) -> bool:
    """Whether it is a subclass of `nn.Module` or of transformers' configuration."""
    if not referent.name:
        return False
    value = getattr(importlib.import_module(referent.module), referent.name, None)
    return isinstance(value, type) and any(base.__name__ in ("Module", "PreTrainedConfig") for base in value.__mro__)
