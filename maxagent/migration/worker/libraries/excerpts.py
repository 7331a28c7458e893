"""A file with what was not selected cut out, and its imports pointed at what was.

Every line keeps its number, so that what was observed in the installed file holds for the excerpt.
"""

import ast
from collections import defaultdict
from collections.abc import Mapping

from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.cuts import CUT
from maxagent.migration.protocol.torch_names import short_torch_name
from maxagent.migration.worker.libraries.index import CodeUnit, ImportNode, IndexedFile, Referent
from maxagent.migration.worker.libraries.selection import Selection
from maxagent.source_files import bound_name


def import_statements(selection: Selection, links: Mapping[str, Referent], in_excerpt_of: str = "") -> list[str]:
    """The statements that bind each name of `links`. What was left out gets a stand-in that raises when it is used.

    Code in the excerpt of a library's module must not load the library itself, as the project may for a tokenizer.
    """
    names_by_module: dict[str, list[str]] = defaultdict(list)
    module_imports, stand_ins = [], []
    for local_name, referent in links.items():
        module = referent.module if referent.kind == "outside" else plumbing.migrated_name(referent.module)
        is_unwanted = _loads_the_library(referent) or plumbing.is_never_used(in_excerpt_of, referent.module)
        if not selection.has(referent) or (in_excerpt_of and is_unwanted):
            dotted = ".".join(filter(None, (referent.module, referent.name)))
            stand_ins.append(f'{local_name} = LeftOut("{dotted}")')
        elif referent.name:
            names_by_module[module].append(_aliased(referent.name, local_name))
        else:
            module_imports.append(f"import {_aliased(module, local_name)}")
    if stand_ins:
        names_by_module[plumbing.NAMESPACE].append("LeftOut")
    # The plumbing's import goes first, since that of the support library will take its place.
    modules = sorted(names_by_module, key=lambda module: module != plumbing.NAMESPACE)
    name_imports = [f"from {module} import {', '.join(names_by_module[module])}" for module in modules]
    return [*name_imports, *module_imports, *stand_ins]


def _aliased(name: str, local_name: str) -> str:
    return name if name == local_name else f"{name} as {local_name}"


def _loads_the_library(referent: Referent) -> bool:
    """Whether importing it would load the installed library. The rules take out the imports of PyTorch's own kin."""
    is_taken_out_by_rules = short_torch_name(referent.module) is not None
    return bool(referent.name) and plumbing.stays_in_the_library(referent.module) and not is_taken_out_by_rules


class Excerpt:
    """The editor of one file. Call `of_project` or `of_library`, once, to get its new source."""

    def __init__(self, selection: Selection, file: IndexedFile) -> None:
        self._selection = selection
        self._file = file
        self._lines = file.source.split("\n")
        self._links = selection.links[file]

    def of_project(self) -> str:
        """A file of the project, in which only the imports of the libraries change."""
        last_first = sorted(_imports_in(self._file.tree), key=lambda node: (-node.lineno, -node.col_offset))
        for node in last_first:
            if isinstance(node, ast.ImportFrom):
                modules = [self._file.absolute_module(node)]
            else:
                modules = [alias.name for alias in node.names]
            if any(map(self._selection.libraries.holds, modules)):
                self._replace(node, "; ".join(self._relinked_in_project(node)) or "pass")
        return "\n".join(self._lines)

    def _relinked_in_project(self, node: ImportNode) -> list[str]:
        module = self._file.absolute_module(node) if isinstance(node, ast.ImportFrom) else ""
        links = {}
        for local_name, referent in self._bound_by(node, unread_too=True).items():
            name = next((alias.name for alias in node.names if bound_name(alias) == local_name), local_name)
            if not self._selection.has(referent):
                links[local_name] = Referent("outside", module, name)  # It goes on coming from the library.
            elif referent.kind == "definition" and module in self._selection.libraries.packages:
                # The project took it from the top of the package, so the excerpt offers it there too.
                self._selection.exports[module][name] = referent
                links[local_name] = Referent("outside", plumbing.migrated_name(module), name)
            else:
                links[local_name] = referent
        return import_statements(self._selection, links)

    def of_library(self) -> str:
        """A file of a library, with only what is selected. Its docstring and its opening comment stay."""
        has_docstring = ast.get_docstring(self._file.tree) is not None
        # The opening comment holds the copyright.
        previous_end = next((index for index, line in enumerate(self._lines) if not line.startswith("#")), 0)
        for index, unit in enumerate(self._file.units):
            is_docstring = index == 0 and has_docstring
            if not is_docstring:
                self._edit(unit, previous_end + 1)
            previous_end = _last_line(unit.node)
        return "\n".join(self._lines)

    def _edit(self, unit: CodeUnit, first_line: int) -> None:
        """Relink, trim or cut a top-level statement. The comments from `first_line` on belong to it."""
        node = unit.node
        if isinstance(node, ImportNode):
            if getattr(node, "module", "") != "__future__":
                self._replace(node, self._imports_for_excerpt(self._bound_by(node)) or CUT)
            if self._lines[node.lineno - 1] == CUT:
                self._cut(first_line, node)
        elif unit in self._selection.kept:
            self._relink_inner_imports(unit)
            self._cut_unkept_methods(unit)
            if any(unit in self._file.binders.get(table, ()) for table in plumbing.COMPANION_TABLES.values()):
                self._cut_entries_of_cut_functions(unit)
        else:
            self._cut(first_line, node)
            if absent := self._still_named(unit):
                self._lines[node.lineno - 1] = "; ".join(import_statements(self._selection, absent))

    def _imports_for_excerpt(self, links: Mapping[str, Referent]) -> str:
        return "; ".join(import_statements(self._selection, links, in_excerpt_of=self._file.module))

    def _still_named(self, cut_unit: CodeUnit) -> dict[str, Referent]:
        """What a cut statement defined and kept code names. Plumbing or a stand-in must take its place."""
        absent = {}
        for name, binders in self._file.binders.items():
            if binders[0] is not cut_unit or not self._file.defines(name):
                continue
            referent = self._links.get(name) or Referent("definition", self._file.module, name)
            is_absent = referent.kind == "outside" or not self._selection.has(referent)
            if referent in self._selection.named and is_absent:
                absent[name] = referent
        return absent

    def _relink_inner_imports(self, unit: CodeUnit) -> None:
        kept_methods = [method for method in unit.methods if method in self._selection.kept]
        for part in (unit, *kept_methods):
            for node in part.imports:
                # Outside a definition, an import that nothing reads may still be there to see whether it fails.
                bound = self._bound_by(node, unread_too=not unit.name)
                links = {
                    name: referent
                    for name, referent in bound.items()
                    if name in self._links or referent.kind == "outside"
                }
                self._replace(node, self._imports_for_excerpt(links) or "pass")

    def _cut_unkept_methods(self, unit: CodeUnit) -> None:
        body: list[ast.stmt] = getattr(unit.node, "body", [])
        for method in unit.methods:
            if method not in self._selection.kept:
                position = body.index(method.node)
                first_line = _last_line(body[position - 1]) + 1 if position else _first_line(method.node)
                self._cut(first_line, method.node)

    def _cut_entries_of_cut_functions(self, unit: CodeUnit) -> None:
        """Trim a table whose keys begin with the names of the file's functions, as timm's `default_cfgs` do."""
        table = next((node for node in unit.nodes if isinstance(node, ast.Dict)), None)
        if table is None:
            return
        previous_end = table.lineno
        for key, value in zip(table.keys, table.values, strict=True):
            function_name = str(getattr(key, "value", "")).partition(".")[0]
            function = self._file.definitions.get(function_name)
            starts_a_line = key is not None and key.lineno > previous_end
            if function and function not in self._selection.kept and starts_a_line and self._ends_a_line(value):
                self._cut(previous_end + 1, value)
            previous_end = _last_line(value)

    def _ends_a_line(self, node: ast.expr) -> bool:
        following_code = self._text_after(node).partition("#")[0]
        return following_code.strip() in ("", ",")

    def _bound_by(self, node: ImportNode, unread_too: bool = False) -> dict[str, Referent]:
        """The names that an import binds and that kept code reads, or with `unread_too` all of them."""
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            return self._bound_by_star(self._file.absolute_module(node))
        links: dict[str, Referent] = {}
        for alias in node.names:
            if unread_too or bound_name(alias) in self._links:
                referent = self._selection.libraries.imported_by(self._file, node, alias)
                if isinstance(node, ast.Import) and not alias.asname and referent.kind == "outside":
                    links[alias.name] = Referent("outside", alias.name)  # `import os.path` stays whole.
                else:
                    links[bound_name(alias)] = referent
        return links

    def _bound_by_star(self, module: str) -> dict[str, Referent]:
        libraries = self._selection.libraries
        if not libraries.holds(module):
            return {"*": Referent("outside", module, "*")}
        imported_by_name = {bound_name(alias) for node in _imports_in(self._file.tree) for alias in node.names}
        return {
            name: referent
            for name, referent in self._links.items()
            if name not in imported_by_name and libraries.member(module, name) == referent
        }

    def _cut(self, first_line: int, node: ast.stmt | ast.expr) -> None:
        """Cut from `first_line` to the node's end. Blank lines before the node stay, to part what is left."""
        for index in range(first_line - 1, _last_line(node)):
            is_blank_before_it = not self._lines[index].strip() and index < node.lineno
            self._lines[index] = "" if is_blank_before_it else CUT

    def _replace(self, node: ast.stmt, text: str) -> None:
        """Put one line of code, or `CUT`, in place of a statement."""
        first, last = node.lineno - 1, _last_line(node) - 1
        before = self._lines[first].encode()[: node.col_offset].decode()
        after = self._text_after(node)
        if text == CUT and (before or after.lstrip().startswith(";")):
            text = "pass"  # The statement shares its line, or is indented.
        line = CUT if text == CUT else before + text + after
        self._lines[first : last + 1] = [line, *[CUT] * (last - first)]

    def _text_after(self, node: ast.stmt | ast.expr) -> str:
        """The rest of the node's last line. Python's parser counts columns in bytes."""
        return self._lines[_last_line(node) - 1].encode()[node.end_col_offset :].decode()


def _imports_in(tree: ast.AST) -> list[ImportNode]:
    return [node for node in ast.walk(tree) if isinstance(node, ImportNode)]


def _first_line(node: ast.stmt) -> int:
    """The line of its first decorator, or else its own."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _last_line(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno
