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
    Function,
    Import,
    IndexedFile,
    LibraryIndex,
    NameUse,
    Referent,
)
from maxagent.source_files import bound_name

MOST_UNREACHED_STATEMENTS = 250
_ALWAYS_AT_HAND = frozenset({*sys.stdlib_module_names, "numpy", "einops", "typing_extensions", plumbing.NAMESPACE})


@dataclass
class CallTrace:
    """By module and qualified name. `built` are the classes of the examples' modules and their configurations."""

    ran: set[tuple[str, str]] = field(default_factory=set)
    calls: dict[tuple[str, str], set[tuple[str, str]]] = field(default_factory=lambda: defaultdict(set))
    built: set[tuple[str, str]] = field(default_factory=set)


class Selection:
    """`links` are the names that a file's kept code imports, and `exports` those read as attributes of a module."""

    def __init__(self, libraries: LibraryIndex, trace: CallTrace, project: Collection[IndexedFile]) -> None:
        self.libraries, self._trace = libraries, trace
        self.kept: set[CodeUnit] = set()
        self.links: dict[IndexedFile, dict[str, Referent]] = defaultdict(dict)
        self.exports: dict[str, dict[str, Referent]] = defaultdict(dict)
        self.named: set[Referent] = set()
        self.registered = {module for module, _ in trace.built}  # These files may be reached by no import.
        self._words = set(support_library.attribute_names())
        self._waiting: list[CodeUnit] = []  # Methods that nothing has named so far.
        self._optional: deque[Referent] = deque()
        self._bought: set[CodeUnit] = set()  # Unreached, but kept along with all that it needs.
        for module, name in sorted(trace.built):
            self._require(libraries.target(module, name))
        for unit in (unit for file in project for top in file.units for unit in (top, *top.methods)):
            self._keep(unit)
        self._settle()

    def _settle(self) -> None:
        while True:
            if named := [method for method in self._waiting if self._is_wanted(method)]:
                self._waiting = [method for method in self._waiting if method not in named]
                for method in named:
                    self._keep(method)
            elif self._optional:
                if closure := self._affordable(target := self._optional.popleft()):
                    self._bought |= closure
                    self._require(target)
            elif entries := [one for file in self._files() for one in file.units if self._is_registration(one)]:
                for entry in entries:
                    self._keep(entry)
            else:
                return

    def _files(self) -> list[IndexedFile]:
        return sorted({unit.file for unit in self.kept if unit.file.module}, key=lambda file: file.module)

    def _is_registration(self, unit: CodeUnit) -> bool:
        """A top-level call that hands something which is kept to a registry which is kept."""
        if unit in self.kept or not isinstance(unit.node, ast.Expr | ast.Assign):
            return False
        if isinstance(unit.node, ast.Assign) and not isinstance(unit.node.targets[0], ast.Subscript):
            return False
        targets = {target for use in unit.uses for target in self._targets(unit, use, record=False)}
        return len(targets) > 1 and all(target.kind != "outside" and self.has(target) for target in targets)

    def has(self, target: Referent) -> bool:
        return target.kind != "definition" or any(unit in self.kept for unit in self._units(target))

    def _units(self, target: Referent) -> list[CodeUnit]:
        return self.libraries.file(target.module).binders.get(target.name, []) if target.kind == "definition" else []

    def _ran(self, unit: CodeUnit) -> bool:
        return any((unit.file.module, one.name) in self._trace.ran for one in (unit, *unit.methods))

    def _is_wanted(self, method: CodeUnit) -> bool:
        name = method.name.rpartition(".")[2]
        return name in self._words or name == "forward" or name.startswith("__") or self._ran(method)

    def _require(self, target: Referent) -> None:
        self.named.add(target)
        for unit in self._units(target):
            self._keep(unit)

    def _keep(self, unit: CodeUnit) -> None:
        if unit in self.kept:
            return
        self.kept.add(unit)
        self._words |= unit.words
        self._waiting += unit.methods
        if isinstance(unit.node, ast.ClassDef) and len(unit.methods) == len(unit.node.body):
            self._keep(unit.methods[0])  # A class needs a body.
        for use in unit.uses:
            for target in self._targets(unit, use, record=True):
                self.named.add(target)
                if use.is_vital and unit.file.module and (table := plumbing.COMPANIONS.get(target.name)):
                    self._require(Referent("definition", unit.file.module, table))
                if self._is_needed(target, unit, use):
                    self._require(target)
                elif target.kind == "definition" and self._is_close(target, unit):
                    self._optional.append(target)
        for callee in sorted(self._trace.calls.get((unit.file.module, unit.name), ())):
            found = self.libraries.file(callee[0]).definitions.get(callee[1])
            if found and "." not in found.name and isinstance(found.node, Function) and found.node.decorator_list:
                self._require(self.libraries.target(*callee))  # It was found in a registry.
                self.registered.add(callee[0])

    def _is_needed(self, target: Referent, user: CodeUnit, use: NameUse) -> bool:
        units = self._units(target)
        if any(map(self._ran, units)) or (use.is_vital and user.file.module):
            return True
        is_definition = any(unit.name for unit in units)
        if not user.file.module:
            return not is_definition or _is_model_class(target)
        if not is_definition:
            return self._ran(user) or not isinstance(user.node, Function)
        owner = Referent("definition", user.file.module, user.name.partition(".")[0])
        return target.module == user.file.module and _is_model_class(owner)

    def _is_close(self, target: Referent, user: CodeUnit) -> bool:
        """Factories and tables name every layer of their library, so only a model's file brings in other files."""
        home = user.file.module
        if not home or (user.name and any(module == home for module, _ in self._trace.built)):
            return True
        is_class = any(isinstance(unit.node, ast.ClassDef) for unit in self._units(target))
        is_helper = (target.module == home or is_class) and not _is_model_class(target)
        return (
            is_helper
            or (user in self._bought and bool(user.name))
            or not any(unit.name for unit in self._units(target))
        )

    def _affordable(self, start: Referent) -> set[CodeUnit]:
        """The definitions that keeping it would add, or none if they are too many."""
        seen: set[CodeUnit] = set()
        pending, statements = list(self._units(start)), 0
        while pending and statements <= MOST_UNREACHED_STATEMENTS:
            if (unit := pending.pop()) in seen or unit in self.kept:
                continue
            if unit.file.module != start.module and _is_model_class(
                Referent("definition", unit.file.module, unit.name)
            ):
                return set()
            seen.add(unit)
            statements += sum(isinstance(node, ast.stmt) for node in unit.nodes)
            pending += filter(self._is_wanted, unit.methods)
            for use in unit.uses:
                for target in self._targets(unit, use, record=False):
                    if target.kind == "outside" and not _is_at_hand(target.module):
                        return set()
                    if unit.name or use.is_vital:  # Each entry of a table is weighed on its own.
                        pending += self._units(target)
        return seen if statements <= MOST_UNREACHED_STATEMENTS else set()

    def _targets(self, unit: CodeUnit, use: NameUse, record: bool) -> Iterator[Referent]:
        file, (name, *attributes) = unit.file, use.chain
        if transformers_tables.is_generated(file.module):
            return
        if file.module and name in file.binders and not all(isinstance(one.node, Import) for one in file.binders[name]):
            own = self.libraries.target(file.module, name)
            if record and own.kind == "outside":
                self.links[file][name] = own
            yield own
        if (target := self._imported(unit, name)) is None:
            return
        if record:
            self.links[file][name] = target
        for attribute in attributes:
            if target.kind == "module":
                yield target
                holder, target = target.module, self.libraries.member(target.module, attribute)
                if record:
                    self.exports[holder][attribute] = target
        yield target

    def _imported(self, unit: CodeUnit, name: str) -> Referent | None:
        file = unit.file
        statements = [
            node for one in (unit, *file.binders.get(name, ())) for node in one.nodes if isinstance(node, Import)
        ]
        for node in statements:
            for alias in node.names:
                if bound_name(alias) == name:
                    return self.libraries.imported_by(file, node, alias)
        for star in file.binders.get("*", ()) if name not in file.binders else ():
            module = file.absolute(star.node) if isinstance(star.node, ast.ImportFrom) else ""
            if self.libraries.holds(module) and not name.startswith("_") and hasattr(sys.modules.get(module), name):
                return self.libraries.member(module, name)
        return None


def _is_at_hand(module: str) -> bool:
    is_translated = short_torch_name(module) is not None and not module.startswith(("safetensors", "torch.fx"))
    return module.partition(".")[0] in _ALWAYS_AT_HAND or is_translated


def _is_model_class(target: Referent) -> bool:
    """A module or a configuration."""
    found = getattr(importlib.import_module(target.module), target.name, None) if target.name else None
    return isinstance(found, type) and any(one.__name__ in ("Module", "PreTrainedConfig") for one in found.__mro__)
