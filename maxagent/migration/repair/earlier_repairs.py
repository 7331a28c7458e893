"""A model's repairs, carried from one migration into the next, which may have no model to ask."""

import ast
import contextlib
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from maxagent.atomic_files import STATE_FOLDER
from maxagent.errors import InputError
from maxagent.migration.output.result import Repair
from maxagent.migration.project.manifest import Manifest, ManifestRepair
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.repair import splicing
from maxagent.migration.repair.revision import Revision
from maxagent.migration.syntax import functions_in, name_in_pytorch
from maxagent.migration.translation import TranslatedProject
from maxagent.runs import Store
from maxagent.source_files import parse_source, read_source, variables_in

SET_ASIDE_FILE = f"{STATE_FOLDER}/repairs_set_aside.txt"


@dataclass(frozen=True)
class SavedRepair:
    """A function that a model wrote, in a form that can be spliced into a new translation.

    `code` is the function with its imports and helpers. `original` is the digest of the PyTorch function that it
    translates, or None where that is not known. `set_aside` says why it is not in use, if it is not.
    """

    file: str
    function: str
    model: str
    code: str
    original: str | None
    set_aside: str | None = None

    @property
    def credit(self) -> Repair:
        """The repair as a result lists it."""
        return Repair(self.file, self.function, self.model)

    def to_json(self) -> ManifestRepair:
        return cast(ManifestRepair, dataclasses.asdict(self))


def recorded(manifest: Manifest, out: Path, tree: SourceTree, store: Store | None) -> list[SavedRepair]:
    """The repairs of the last migration into `out`."""
    if "repairs" in manifest:
        return [SavedRepair(**fields) for fields in manifest["repairs"]]
    # A manifest of an earlier release lists none. The files in `out` then show them, and the store their originals.
    repairs = []
    for file in manifest.get("files", ()):
        if file.endswith(".py"):
            with contextlib.suppress(InputError, SyntaxError):  # The user may have removed or spoiled the file.
                repairs += _unlisted_repairs(file, out, tree, store)
    return repairs


def _unlisted_repairs(file: str, out: Path, tree: SourceTree, store: Store | None) -> list[SavedRepair]:
    migrated = read_source(out / file)
    if not splicing.CREDIT_COMMENT.search(migrated):
        return []
    if store and (original := _stored_original(store, out, file)):
        return repairs_in(file, migrated, original)
    repairs = repairs_in(file, migrated, tree.sources.get(file, ""))
    return [dataclasses.replace(repair, original=None) for repair in repairs]


def _stored_original(store: Store, out: Path, file: str) -> str | None:
    """The PyTorch source from which the file in `out` was last written."""
    for run in store.migration_runs():
        wrote_out = run.result and run.result.get("out") == str(out) and not run.settings.get("only_verifies")
        if wrote_out and file in (files := store.migrated_files(run)):
            return files[file][0]
    return None


def applied(
    translation: TranslatedProject, tree: SourceTree, repairs: Sequence[SavedRepair]
) -> tuple[TranslatedProject, list[SavedRepair]]:
    """Splice in each repair whose original is as it was. All the repairs are returned, the others as set aside."""
    rules_sources = translation.rewritten.sources
    changed: dict[str, str] = {}
    outcomes = []
    for repair in repairs:
        present_original = _original_digest(tree.sources.get(repair.file, ""), repair.function)
        set_aside = None
        if present_original is None or repair.file not in rules_sources:
            set_aside = "its original is no longer migrated"
        elif repair.original not in (None, present_original):
            set_aside = "its original has changed"
        else:
            source = changed.get(repair.file, rules_sources[repair.file])
            try:
                changed[repair.file] = splicing.splice(source, repair.code, repair.function, repair.model).source
            except splicing.SpliceError as error:
                set_aside = f"it no longer fits the rules' translation ({error})"
        outcomes.append(dataclasses.replace(repair, set_aside=set_aside))
    return translation.with_sources(changed), outcomes


def reverified(
    revision: Revision, by_rules: TranslatedProject, repairs: Sequence[SavedRepair]
) -> tuple[Revision, list[SavedRepair]]:
    """Where an example that reaches a repair's file fails, keep the repair only if a verified module needs it."""
    outcomes = list(repairs)
    for index, repair in enumerate(repairs):
        if repair.set_aside or not revision.has_failure_near(repair.file):
            continue
        others = [other for other in outcomes if other is not repair and not other.set_aside]
        with_the_others, _ = applied(by_rules, revision.verifier.tree, others)
        without_it = revision.with_sources({repair.file: with_the_others.rewritten.sources[repair.file]})
        if revision.verified() <= without_it.verified():
            revision = without_it
            reason = "no module needs it to verify, or none verifies with it"
            outcomes[index] = dataclasses.replace(repair, set_aside=reason)
    return revision, outcomes


def to_keep(translation: TranslatedProject, tree: SourceTree, carried: Sequence[SavedRepair]) -> list[SavedRepair]:
    """The repairs in a translation, and those set aside that no new one replaces, for a later migration to try."""
    in_use = []
    for file, original in tree.sources.items():
        in_use += repairs_in(file, translation.rewritten.sources.get(file, ""), original)
    repaired = {(repair.file, repair.function) for repair in in_use}
    return in_use + [repair for repair in carried if (repair.file, repair.function) not in repaired]


def found_in_edited(code: Mapping[str, str], tree: SourceTree, manifest: Manifest) -> list[SavedRepair]:
    """The repairs that a migration set aside, and those that its `code`, perhaps edited, still credits to a model."""
    repairs = [SavedRepair(**fields) for fields in manifest.get("repairs", ()) if fields.get("set_aside")]
    for file, original in tree.sources.items():
        with contextlib.suppress(SyntaxError):
            repairs += repairs_in(file, code[file], original)
    return repairs


def repairs_in(file: str, migrated: str, original: str) -> list[SavedRepair]:
    """The functions of a migrated file whose comment credits a model, each with the helpers that it uses."""
    if not splicing.CREDIT_COMMENT.search(migrated):
        return []
    tree, lines = parse_source(migrated), migrated.split("\n")
    functions = functions_in(tree)
    model_of = {}
    for name, function in functions.items():
        line_above = lines[_first_line(function) - 2].strip()
        if credit := splicing.CREDIT_COMMENT.fullmatch(line_above):
            model_of[name] = credit[1]

    # A helper is a credited function that another one uses, and that translates nothing in the original.
    uses = {name: variables_in(functions[name]) for name in model_of}
    used_by_any = set().union(*uses.values())
    helpers = {name for name in model_of if name in used_by_any and not _original_digest(original, name)}
    import_nodes = (node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom))
    imports = [ast.unparse(node) for node in import_nodes if not splicing.forbidden_package(node)]

    repairs = []
    for name, model in model_of.items():
        if name in helpers:
            continue
        needed = [name]
        for user in needed:  # The list grows as it is walked.
            needed += sorted((uses[user] & helpers) - set(needed))
        texts = [_as_answer(part, functions[part], lines) for part in reversed(needed)]
        code = "\n".join([*imports, *texts]) + "\n"
        repairs.append(SavedRepair(file, name, model, code, _original_digest(original, name)))
    return repairs


def _as_answer(name: str, function: ast.FunctionDef, lines: list[str]) -> str:
    """A function's text as `splice` takes it: a method stands under its `class` line."""
    text = "\n".join(lines[_first_line(function) - 1 : function.end_lineno])
    return f"class {name.partition('.')[0]}:\n{text}" if "." in name else text


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _original_digest(original: str, function: str) -> str | None:
    """The digest of what a migrated function translates, if the original has it. Comments and layout do not count."""
    functions = functions_in(parse_source(original))
    node = functions.get(name_in_pytorch(function)) or functions.get(function)
    return hashlib.sha256(ast.unparse(node).encode()).hexdigest() if node else None


def notes_on_set_aside(repairs: Sequence[SavedRepair]) -> list[str]:
    """The report's note for each repair that is not in use."""
    return [
        f"What {repair.model} wrote for {repair.function} in {repair.file} is set aside, because {repair.set_aside}. "
        f"It is kept in {SET_ASIDE_FILE}."
        for repair in repairs
        if repair.set_aside
    ]


def notes_on_unknown_originals(repairs: Sequence[SavedRepair]) -> list[str]:
    """The report's note for each repair in use whose original may have changed unnoticed."""
    return [
        f"What {repair.model} wrote for {repair.function} in {repair.file} is kept, but nothing records the original "
        "that it was written from. If you have changed that since, compare the two."
        for repair in repairs
        if repair.original is None and not repair.set_aside
    ]


def set_aside_files(repairs: Sequence[SavedRepair]) -> dict[str, bytes]:
    """The file in which the user can read the repairs that are not in use, if there are any."""
    texts = [f"# {repair.file}, by {repair.model}\n{repair.code}" for repair in repairs if repair.set_aside]
    return {SET_ASIDE_FILE: "\n\n".join(texts).encode()} if texts else {}
