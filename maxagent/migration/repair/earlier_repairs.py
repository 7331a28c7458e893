"""A model's repairs, carried from one migration into the next, which may have no model to ask."""

import ast
import contextlib
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.atomic_files import STATE_FOLDER
from maxagent.errors import InputError
from maxagent.migration import pipeline
from maxagent.migration.output.report import Repair
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.repair import splicing
from maxagent.migration.repair.revision import Revision
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.runs import Store
from maxagent.source_files import parse_source, read_source

SET_ASIDE_FILE = f"{STATE_FOLDER}/repairs_set_aside.txt"


@dataclass(frozen=True)
class SavedRepair:
    """`code` is the function with its imports and helpers. `original` is the digest of the function that it
    translates, or None where that is not known. `set_aside` says why it is not in use, if it is not."""

    file: str
    function: str
    model: str
    code: str
    original: str | None
    set_aside: str | None = None

    @property
    def credit(self) -> Repair:
        return Repair(self.file, self.function, self.model)


def _original_digest(source: str, function: str) -> str | None:
    """Comments and layout do not count."""
    functions = splicing.functions_in(parse_source(source))
    node = functions.get(function.replace(".__call__", ".forward")) or functions.get(function)
    return hashlib.sha256(ast.unparse(node).encode()).hexdigest() if node else None


def _first_line(function: ast.FunctionDef) -> int:
    return function.decorator_list[0].lineno if function.decorator_list else function.lineno


def _is_allowed_import(node: ast.stmt) -> bool:
    if not isinstance(node, ast.Import | ast.ImportFrom) or getattr(node, "level", None):
        return False
    packages = {(getattr(node, "module", None) or alias.name).partition(".")[0] for alias in node.names}
    return packages <= {*splicing.PACKAGES, SUPPORT_MODULE} and node.names[0].name != "*"


def repairs_in(file: str, migrated: str, original: str) -> list[SavedRepair]:
    """The functions of a migrated file whose comment credits a model."""
    if not splicing.CREDIT.search(migrated):
        return []
    tree, lines = parse_source(migrated), migrated.split("\n")
    functions = splicing.functions_in(tree)
    models = {
        name: credit[1]
        for name, function in functions.items()
        if (credit := splicing.CREDIT.fullmatch(lines[_first_line(function) - 2].strip()))
    }
    reads = {name: {node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name)} for name in models}
    helpers = {name for used in reads.values() for name in used & models.keys() if not _original_digest(original, name)}
    imports = [ast.unparse(node) for node in tree.body if _is_allowed_import(node)]

    def text_of(name: str) -> str:
        text = "\n".join(lines[_first_line(functions[name]) - 1 : functions[name].end_lineno])
        return f"class {name.partition('.')[0]}:\n{text}" if "." in name else text

    repairs = []
    for name in [name for name in models if name not in helpers]:
        needed = [name]
        for user in needed:
            needed += sorted((reads[user] & helpers) - set(needed))
        code = "\n".join([*imports, *map(text_of, reversed(needed))]) + "\n"
        repairs.append(SavedRepair(file, name, models[name], code, _original_digest(original, name)))
    return repairs


def recorded(manifest: Mapping[str, Any], out: Path, tree: SourceTree, runs: Path | None) -> list[SavedRepair]:
    """Manifests did not always list repairs. Then the files in `out` show them, and the run store their originals."""
    if "repairs" in manifest:
        return [SavedRepair(**fields) for fields in manifest["repairs"]]
    repairs = []
    for file in [path for path in manifest.get("files", ()) if path.endswith(".py")]:
        with contextlib.suppress(InputError, SyntaxError):  # The user may have removed or spoiled the file.
            if not splicing.CREDIT.search(migrated := read_source(out / file)):
                continue
            original = _stored_original(runs, out, file)
            found = repairs_in(file, migrated, original or tree.sources.get(file, ""))
            repairs += found if original else [dataclasses.replace(repair, original=None) for repair in found]
    return repairs


def found_in_edited(code: Mapping[str, str], tree: SourceTree, manifest: Mapping[str, Any]) -> list[SavedRepair]:
    """Those that `code` still credits to a model, and those that its migration set aside."""
    repairs = [SavedRepair(**fields) for fields in manifest.get("repairs", ()) if fields.get("set_aside")]
    for file, original in tree.sources.items():
        with contextlib.suppress(SyntaxError):
            repairs += repairs_in(file, code[file], original)
    return repairs


def _stored_original(runs: Path | None, out: Path, file: str) -> str | None:
    if runs is None:
        return None
    with Store(runs) as store:
        for run in store.migration_runs():
            wrote_out = run.result and run.result.get("out") == str(out) and not run.settings.get("only_verifies")
            if wrote_out and file in (files := store.migrated_files(run)):
                return files[file][0]
    return None


def applied(
    draft: pipeline.Draft, tree: SourceTree, repairs: Sequence[SavedRepair]
) -> tuple[pipeline.Draft, list[SavedRepair]]:
    """The draft with each repair whose original is as it was. All are returned, the others with their reason."""
    sources: dict[str, str] = {}
    outcomes = []
    for repair in repairs:
        reason, present = None, _original_digest(tree.sources.get(repair.file, ""), repair.function)
        if present is None or repair.file not in draft.rewritten.sources:
            reason = "its original is no longer migrated"
        elif repair.original not in (None, present):
            reason = "its original has changed"
        else:
            try:
                sources[repair.file] = _spliced(sources.get(repair.file, draft.rewritten.sources[repair.file]), repair)
            except splicing.SpliceError as error:
                reason = f"it no longer fits the rules' translation ({error})"
        outcomes.append(dataclasses.replace(repair, set_aside=reason))
    return pipeline.with_sources(draft, sources), outcomes


def _spliced(source: str, repair: SavedRepair) -> str:
    return splicing.splice(source, repair.code, repair.function, splicing.REMARK.format(model=repair.model)).source


def reverified(
    revision: Revision, by_rules: pipeline.Draft, repairs: list[SavedRepair]
) -> tuple[Revision, list[SavedRepair]]:
    """Where an example that reaches a repair's file fails, the repair stays only if a verified module needs it."""
    repairs = list(repairs)
    for index, repair in enumerate(repairs):
        if repair.set_aside or not revision.has_failure_near(repair.file):
            continue
        others = [other for other in repairs if other is not repair and not other.set_aside]
        source = applied(by_rules, revision.verifier.tree, others)[0].rewritten.sources[repair.file]
        without = revision.with_sources({repair.file: source})
        if revision.verified() <= without.verified():
            revision = without
            repairs[index] = dataclasses.replace(
                repair, set_aside="no module needs it to verify, or none verifies with it"
            )
    return revision, repairs


def to_keep(draft: pipeline.Draft, tree: SourceTree, carried: Sequence[SavedRepair]) -> list[SavedRepair]:
    """Those in the draft, and those set aside that no new repair replaces. A later migration tries them again."""
    sources = draft.rewritten.sources
    in_use = [
        repair
        for file, original in tree.sources.items()
        for repair in repairs_in(file, sources.get(file, ""), original)
    ]
    places = {(repair.file, repair.function) for repair in in_use}
    return in_use + [repair for repair in carried if (repair.file, repair.function) not in places]


def notes(repairs: Sequence[SavedRepair]) -> list[str]:
    return [
        f"What {repair.model} wrote for {repair.function} in {repair.file} is set aside, because {repair.set_aside}. "
        f"It is kept in {SET_ASIDE_FILE}."
        for repair in repairs
        if repair.set_aside
    ]


def doubts(repairs: Sequence[SavedRepair]) -> list[str]:
    return [
        f"What {repair.model} wrote for {repair.function} in {repair.file} is kept, but nothing records the original "
        "that it was written from. If you have changed that since, compare the two."
        for repair in repairs
        if repair.original is None and not repair.set_aside
    ]


def set_aside_files(repairs: Sequence[SavedRepair]) -> dict[str, bytes]:
    texts = [f"# {repair.file}, by {repair.model}\n{repair.code}" for repair in repairs if repair.set_aside]
    return {SET_ASIDE_FILE: "\n\n".join(texts).encode()} if texts else {}
