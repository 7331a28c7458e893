"""Laying the excerpts of a library out as a package, which offers its names where the library does."""

import sys

from maxagent.migration.protocol import plumbing
from maxagent.migration.worker.libraries import transformers_tables
from maxagent.migration.worker.libraries.excerpts import Excerpt, import_statements
from maxagent.migration.worker.libraries.index import IndexedFile, Referent
from maxagent.migration.worker.libraries.selection import Selection

# A user of transformers needs these, although no example may.
_ALWAYS_OFFERED = ("AutoConfig", "DynamicCache", "StaticCache", "EncoderDecoderCache", "GenerationConfig")


def sources_of(selection: Selection) -> dict[IndexedFile, str]:
    """The source of each file of the migrated packages, by the installed file that it stands for."""
    kept = sorted(referent for referent in selection.named if referent.kind == "definition" and selection.has(referent))
    modules = {referent.module for referent in kept}
    modules |= {referent.module for referent in selection.named if referent.kind == "module"}
    modules |= {package for module in modules for package in _packages_around(module)}
    _export_from_top_level(selection, kept)
    if "transformers" in modules:
        for name in _ALWAYS_OFFERED:
            selection.exports["transformers"][name] = Referent("outside", plumbing.NAMESPACE, name)
    files = {}
    for module in sorted(modules | selection.exports.keys()):
        file = selection.libraries.file(module)
        files[file] = _source_of(selection, module, file, kept)
    return files


def path_in_out(file: IndexedFile) -> str:
    """Where the excerpt of an installed file goes."""
    stem = plumbing.migrated_name(file.module).replace(".", "/")
    return f"{stem}/__init__.py" if file.is_package else f"{stem}.py"


def has_code(selection: Selection, file: IndexedFile) -> bool:
    """Whether any of the installed file's own code is kept. Otherwise its excerpt only passes names on."""
    return not selection.kept.isdisjoint(file.units) and not transformers_tables.is_generated(file.module)


def _packages_around(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _package_of(referent: Referent) -> str:
    return referent.module.partition(".")[0]


def _export_from_top_level(selection: Selection, kept: list[Referent]) -> None:
    """Offer each public definition that the library's top level does. That also loads whatever registers itself."""
    for referent in kept:
        package = _package_of(referent)
        if selection.libraries.member(package, referent.name) == referent and not referent.name.startswith("_"):
            selection.exports[package][referent.name] = referent


def _source_of(selection: Selection, module: str, file: IndexedFile, kept: list[Referent]) -> str:
    if transformers_tables.is_generated(module):
        own_names = [referent.name for referent in kept if referent.module == module]
        return transformers_tables.auto_models(own_names, [referent.name for referent in kept])
    ending = _export_lines(selection, module)
    if module in selection.libraries.packages:
        ending += _registration_lines(selection, module, kept)
    code = [Excerpt(selection, file).of_library().rstrip("\n")] if has_code(selection, file) else []
    return "".join(f"{part}\n" for part in (*code, *ending))


def _export_lines(selection: Selection, module: str) -> list[str]:
    """The statements by which a module passes on names that are defined elsewhere."""
    imported, assigned = {}, {}
    for name, referent in selection.exports[module].items():
        if referent.module == plumbing.NAMESPACE and referent.name:
            assigned[name] = referent.name  # The rules take imports of the plumbing out, but keep assignments.
        elif referent != Referent("definition", module, name):
            imported[name] = referent
    lines = import_statements(selection, imported)
    if assigned:
        lines.append(f"import {plumbing.NAMESPACE}")
        lines += [f"{name} = {plumbing.NAMESPACE}.{own_name}" for name, own_name in assigned.items()]
    return lines


def _registration_lines(selection: Selection, package: str, kept: list[Referent]) -> list[str]:
    """The statements by which a package loads its models that register themselves, and their checkpoints' rules."""
    own = [referent for referent in kept if _package_of(referent) == package]
    loaded = {package, *(referent.module for referent in selection.exports[package].values())}
    unloaded = (selection.registered & {referent.module for referent in own}) - loaded
    lines = [f"import {plumbing.migrated_name(module)}" for module in sorted(unloaded)]
    if package == "transformers":
        values = [getattr(sys.modules.get(referent.module), referent.name, None) for referent in own]
        classes = [value for value in values if isinstance(value, type)]
        lines += transformers_tables.checkpoint_conversions(classes) + transformers_tables.language_codes(classes)
    return lines
