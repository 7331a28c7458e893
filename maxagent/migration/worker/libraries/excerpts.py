"""A file with what was not selected cut out, and its imports pointed at what was.

Every line keeps its number, so that what was observed in the installed file holds for the excerpt.
"""

import ast
from collections import defaultdict
from collections.abc import Mapping

from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.cuts import CUT
from maxagent.migration.protocol.torch_names import short_torch_name
from maxagent.migration.worker.libraries.index import CodeUnit, Import, IndexedFile, Referent
from maxagent.migration.worker.libraries.selection import Selection
from maxagent.source_files import bound_name


def import_statements(selection: Selection, links: Mapping[str, Referent], in_excerpt: bool = False) -> list[str]:
    """An excerpt must not load the library itself, as the project may for a tokenizer."""
    names: dict[str, list[str]] = defaultdict(list)
    others, stand_ins = [], []
    for local, target in links.items():
        module = target.module if target.kind == "outside" else plumbing.migrated_name(target.module)
        if not selection.has(target) or (in_excerpt and _loads_the_library(target)):
            stand_ins.append(f'{local} = LeftOut("{target.module}.{target.name}")')
        elif target.name:
            names[module].append(target.name if local == target.name else f"{target.name} as {local}")
        else:
            others.append(f"import {module}" + f" as {local}" * (local != module))
    if stand_ins:
        names[plumbing.NAMESPACE].append("LeftOut")
    # The plumbing's import goes first, since that of the support library will take its place.
    modules = sorted(names, key=lambda module: module != plumbing.NAMESPACE)
    return [*(f"from {module} import {', '.join(names[module])}" for module in modules), *others, *stand_ins]


def _loads_the_library(target: Referent) -> bool:
    """The rules take out the imports of some libraries, and leave those of others."""
    return bool(target.name) and plumbing.stays(target.module) and short_torch_name(target.module) is None


class Excerpt:
    def __init__(self, selection: Selection, file: IndexedFile) -> None:
        self._selection, self._file = selection, file
        self._lines = file.source.split("\n")
        self._links = selection.links[file]

    def of_project(self) -> str:
        """Only its imports of the libraries change."""
        libraries, file = self._selection.libraries, self._file
        for node in sorted(_imports(file.tree), key=lambda node: (-node.lineno, -node.col_offset)):
            modules = [file.absolute(node)] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
            if any(map(libraries.holds, modules)):
                self._replace(node, "; ".join(self._relinked_in_project(node)) or "pass")
        return "\n".join(self._lines)

    def _relinked_in_project(self, node: Import) -> list[str]:
        libraries, links = self._selection.libraries, {}
        module = self._file.absolute(node) if isinstance(node, ast.ImportFrom) else ""
        for local, target in self._bound_by(node, unread_too=True).items():
            name = next((alias.name for alias in node.names if bound_name(alias) == local), local)
            if not self._selection.has(target):
                target = Referent("outside", module, name)
            elif target.kind == "definition" and module in libraries.packages:
                self._selection.exports[module][name] = target
                target = Referent("outside", plumbing.migrated_name(module), name)
            links[local] = target
        return import_statements(self._selection, links)

    def of_library(self) -> str:
        has_docstring = ast.get_docstring(self._file.tree) is not None
        previous_end = 0
        for index, unit in enumerate(self._file.units):
            if index == 0:  # The first comment, which holds the copyright, stays.
                previous_end = next(number for number, line in enumerate(self._lines) if not line.startswith("#"))
            if not (index == 0 and has_docstring):
                self._write(unit, previous_end)
            previous_end = unit.node.end_lineno or 0
        return "\n".join(self._lines)

    def _write(self, unit: CodeUnit, previous_end: int) -> None:
        node, selection = unit.node, self._selection
        own = Referent("definition", self._file.module, unit.name)
        if isinstance(node, Import):
            is_future = getattr(node, "module", "") == "__future__"
            if not is_future:
                self._replace(
                    node, "; ".join(import_statements(selection, self._bound_by(node), in_excerpt=True)) or CUT
                )
            if self._lines[node.lineno - 1] == CUT:
                self._cut(previous_end + 1, node)
        elif unit in selection.kept:
            self._trim(unit)
        else:
            self._cut(previous_end + 1, node)
            names = [name for name, units in self._file.binders.items() if units[0] is unit]
            targets = {
                name: self._links.get(name) or own._replace(name=name) for name in names if self._file.defines(name)
            }
            absent = {
                name: one
                for name, one in targets.items()
                if one in selection.named and (one.kind == "outside" or not selection.has(one))
            }
            if absent:
                self._lines[node.lineno - 1] = "; ".join(import_statements(selection, absent))

    def _trim(self, unit: CodeUnit) -> None:
        kept = self._selection.kept
        for part in (unit, *filter(kept.__contains__, unit.methods)):
            for node in part.nodes:
                if isinstance(node, Import):
                    # An import that nothing reads may still be there to see whether it fails.
                    links = self._bound_by(node, unread_too=not unit.name)
                    links = {name: one for name, one in links.items() if name in self._links or one.kind == "outside"}
                    self._replace(node, "; ".join(import_statements(self._selection, links, in_excerpt=True)) or "pass")
        body: list[ast.stmt] = getattr(unit.node, "body", [])
        for method in unit.methods:
            if method not in kept:
                before = body[: body.index(method.node)]
                self._cut((before[-1].end_lineno or 0) + 1 if before else _first_line(method.node), method.node)
        if any(unit in self._file.binders.get(table, ()) for table in plumbing.COMPANIONS.values()):
            self._cut_entries_of_cut_functions(unit)

    def _cut_entries_of_cut_functions(self, unit: CodeUnit) -> None:
        table = next((node for node in unit.nodes if isinstance(node, ast.Dict)), None)
        previous_end = table.lineno if table else 0
        for key, value in zip(table.keys, table.values, strict=True) if table else ():
            function = self._file.definitions.get(str(getattr(key, "value", "")).partition(".")[0])
            following = self._lines[(value.end_lineno or 1) - 1].encode()[value.end_col_offset :].partition(b"#")[0]
            stands_alone = key is not None and key.lineno > previous_end and following.strip() in (b"", b",")
            if function and function not in self._selection.kept and stands_alone:
                self._cut(previous_end + 1, value)
            previous_end = value.end_lineno or 0

    def _bound_by(self, node: Import, unread_too: bool = False) -> dict[str, Referent]:
        libraries, file = self._selection.libraries, self._file
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            if not libraries.holds(module := file.absolute(node)):
                return {"*": Referent("outside", module, "*")}
            named = {bound_name(alias) for one in _imports(file.tree) for alias in one.names}
            starred = {name: target for name, target in self._links.items() if name not in named}
            return {name: target for name, target in starred.items() if libraries.member(module, name) == target}
        links: dict[str, Referent] = {}
        for alias in node.names:
            if unread_too or bound_name(alias) in self._links:
                target = libraries.imported_by(file, node, alias)
                is_dotted = isinstance(node, ast.Import) and not alias.asname and target.kind == "outside"
                links |= {alias.name: Referent("outside", alias.name)} if is_dotted else {bound_name(alias): target}
        return links

    def _cut(self, first: int, last: ast.stmt | ast.expr) -> None:
        """Blank lines stay, and the longest run of them parts what is left."""
        for index in range(first - 1, last.end_lineno or 0):
            self._lines[index] = CUT if self._lines[index].strip() or index >= last.lineno else ""

    def _replace(self, node: ast.stmt, text: str) -> None:
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        before = self._lines[first].encode()[: node.col_offset].decode()
        after = self._lines[last].encode()[node.end_col_offset :].decode()
        if text == CUT and (before or after.lstrip().startswith(";")):
            text = "pass"
        self._lines[first : last + 1] = [CUT if text == CUT else before + text + after, *[CUT] * (last - first)]


def _imports(tree: ast.AST) -> list[Import]:
    return [node for node in ast.walk(tree) if isinstance(node, Import)]


def _first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
