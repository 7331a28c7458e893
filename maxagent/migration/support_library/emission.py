"""Writing the definitions that a project needs as source: a package for `OUT`, or one self-contained module."""

import ast
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from maxagent.migration.support_library.definitions import Definition, Import, read_library
from maxagent.migration.support_library.layout import SUPPORT_MODULE
from maxagent.migration.support_library.selection import needed_definitions

_AxesTable = Mapping[str, Mapping[str, Sequence[str | None]]]

_LINE_LENGTH = 120
# Every package can hand its weights back. Code that is only inlined has no use for that.
_EXPORT = ("state_dict", "save_state_dict")
_SUMMARY = "Flax NNX layers and functions with PyTorch's layouts, parameter names and defaults."
_PACKAGE_HEADER = f'''"""{_SUMMARY}

maxagent wrote this package with the parts that the code beside it uses. It is yours to keep and to edit.
"""

# ruff: noqa: F401
'''


def support_files(used: Iterable[str], logical_axes: _AxesTable | None = None) -> dict[str, str]:
    """The package that provides the names in `used`, as the source of each file by its path in `OUT`."""
    names = set(used)
    definitions = needed_definitions([*names, *_EXPORT])
    modules: dict[str, list[Definition]] = defaultdict(list)
    for definition in definitions:
        if definition.name == "LOGICAL_AXES" and logical_axes:
            definition = replace(definition, source=definition.source.removesuffix("{}") + _table_code(logical_axes))
        modules[definition.module].append(definition)
    # A project may name a private class, as one that derives from PyTorch's `_Loss` does.
    exported = [member for member in definitions if member.name in names or not member.name.startswith("_")]
    public = [_relative_import(member) for member in exported]
    sources = {"__init__": f"{_PACKAGE_HEADER}\n{_import_block(public)}"}
    for module, members in modules.items():
        sources[module] = _module_source(read_library().docstrings[module], members)
    return {f"{SUPPORT_MODULE}/{module}.py": source for module, source in sources.items()}


def support_source(used: Iterable[str]) -> str:
    """The same definitions as one module, for code that is inlined or run without being written to a folder."""
    return _module_source(_SUMMARY, needed_definitions(used))


def _table_code(logical_axes: _AxesTable) -> str:
    """The table as a literal with one parameter on each line."""
    lines = []
    for cls, parameters in logical_axes.items():
        lines.append(f"    {json.dumps(cls)}: {{")
        for path, names in parameters.items():
            listed = ", ".join(json.dumps(name) if name else "None" for name in names)
            lines.append(f"        {json.dumps(path)}: ({listed}{',' if len(names) == 1 else ''}),")
        lines.append("    },")
    return "\n".join(["{", *lines, "}"])


def _module_source(docstring: str, members: Sequence[Definition]) -> str:
    library = read_library()
    mentioned = {name for member in members for name in member.mentions} - {member.name for member in members}
    imports = [library.imports[name] for name in mentioned if name in library.imports]
    imports += [_relative_import(library.definitions[name]) for name in mentioned if name in library.definitions]
    source = f'"""{docstring}"""\n\n{_import_block(imports)}'.rstrip() + "\n"
    follows_block = False
    for member in members:
        is_block = isinstance(member.node, ast.FunctionDef | ast.ClassDef)
        source += "\n\n" if is_block or follows_block else "\n"
        source += re.sub(r"  # type: ignore\[.*", "", member.source) + "\n"
        follows_block = is_block
    return source


def _relative_import(definition: Definition) -> Import:
    return Import(f".{definition.module}", definition.name)


def _import_block(imports: Iterable[Import]) -> str:
    """The statements as isort arranges them: the standard library, then other packages, then this package."""
    standard: list[Import] = []
    third_party: list[Import] = []
    local: list[Import] = []
    for imported in imports:
        package = re.split(r"[. ]", imported.origin or imported.clause)[0]
        if not package:
            local.append(imported)
        elif package in sys.stdlib_module_names:
            standard.append(imported)
        else:
            third_party.append(imported)
    return "\n".join(_import_section(section) for section in (standard, third_party, local) if section)


def _import_section(imports: Sequence[Import]) -> str:
    statements = sorted(f"import {imported.clause}" for imported in imports if imported.origin is None)
    for origin in sorted({imported.origin for imported in imports if imported.origin}):
        names = sorted((imported.clause for imported in imports if imported.origin == origin), key=_isort_order)
        statement = f"from {origin} import {', '.join(names)}"
        if len(statement) > _LINE_LENGTH:
            statement = f"from {origin} import (\n" + "".join(f"    {name},\n" for name in names) + ")"
        statements.append(statement)
    return "".join(f"{statement}\n" for statement in statements)


def _isort_order(name: str) -> tuple[bool, bool, str]:
    """Constants come first, then classes, then the rest."""
    is_constant = name.isupper()
    is_class = name[0].isupper() and not is_constant
    return not is_constant, not is_class, name.lower()
