"""What a user does to get a tuned kernel: apply a patch, or call the function with other arguments."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.kernels.imports.record import (
    Place,
    imports_of,
    with_replacements,
    without_record,
)
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.runs import Candidate, KernelRun, SearchRun
from maxagent.runs.settings import StoredTuning
from maxagent.source_files import parse_source, read_source
from maxagent.tuning.call_sites import call_sites, python_files
from maxagent.tuning.patches import FileEdit, patch_for

_OWN_REFERENCE_NOTE = (
    "The reference was the kernel itself, at its defaults. That shows that the new blocks do not change its results, "
    "and not that those are right. To check that too, give --reference."
)


@dataclass(frozen=True)
class Change:
    """How a candidate differs from the kernel's defaults. Where a `patch` and a `call` are given, it takes both.

    `values` has the default and the new value of each knob that changed. `patch` is to be applied in `root`.
    """

    values: dict[str, tuple[Any, Any]]
    patch: str | None
    root: str
    call: str | None  # A file whose one function calls the kernel with the tuned arguments.
    notes: list[str]


def change_for(run: KernelRun, candidate: Candidate) -> Change | None:
    """None unless `maxagent tune` started the run, and the candidate differs from its seed only in its knobs."""
    if not isinstance(run, SearchRun) or "tuning" not in run.settings:
        return None
    tuning, seed = run.settings["tuning"], run.settings["seed_source"] or ""
    defaults, tuned = ({knob.name: knob.value for knob in read_knobs(source)} for source in (seed, candidate.source))
    if defaults.keys() != tuned.keys() or write_knobs(seed, tuned) != candidate.source:
        return None
    values = {name: (default, tuned[name]) for name, default in defaults.items() if tuned[name] != default}
    notes = [] if tuning["has_reference"] else [_OWN_REFERENCE_NOTE]
    if not values:
        return Change({}, None, tuning["root"], None, ["This is the kernel at its defaults.", *notes])

    edits = _edits(tuning, candidate.source, defaults, tuned)
    if edits:
        inputs = ", ".join(tuning["inputs"])
        notes.append(
            f"The patch changes the blocks of every call that reaches the changed lines, at any shape and on any chip. "
            f"They were checked and tuned only for {run.target}, on {inputs}. At other shapes they may be slower, be "
            "refused, or give wrong results if the kernel needs them to divide its axes."
        )
    if stale := [edit.path.name for edit in edits if not edit.is_current]:
        notes.append(f"{', '.join(stale)} changed after it was tuned. The patch and the verdict are for the old text.")
    patch = patch_for(edits, Path(tuning["root"])) or None
    call = _call(candidate.source, tuned) if tuning["arguments"] else None
    return Change(values, patch, tuning["root"], call, notes)


def _edits(tuning: StoredTuning, source: str, defaults: dict[str, Any], tuned: dict[str, Any]) -> list[FileEdit]:
    """The edits of the literals in the files that were judged, and of the calls that pass the defaults."""
    imports = imports_of(source)
    texts = {tuning["paths"][file]: text for file, text in imports.texts().items() if file in tuning["paths"]}
    replacements = {
        place._replace(file=tuning["paths"][place.file]): repr(tuned[name])
        for name, place in imports.places.items()
        if tuned[name] != defaults[name]
    }
    for place, value in _at_call_sites(tuning, defaults, tuned).items() if tuning["arguments"] else ():
        current = read_source(Path(place.file))
        if texts.setdefault(place.file, current) == current:
            replacements[place] = repr(value)
    return [
        FileEdit(Path(path), texts[path], new) for path, new in sorted(with_replacements(texts, replacements).items())
    ]


def _at_call_sites(tuning: StoredTuning, defaults: dict[str, Any], tuned: dict[str, Any]) -> dict[Place, Any]:
    """The new value for each place at which the repository passes the function a default that has changed."""
    names = {(keyword, label): name for name, (keyword, label) in tuning["arguments"].items()}
    start = {slot: defaults[name] for slot, name in names.items()}
    root = Path(tuning["root"])
    files = {*python_files(root, is_repository=tuning["is_repository"]), *map(Path, tuning["paths"].values())}
    return {
        place: tuned[names[slot]]
        for path in files
        if path.is_relative_to(root)
        for site in call_sites(path, tuning["module"], tuning["function"], start)
        for slot, place in site.items()
        if tuned[names[slot]] != start[slot]
    }


def _call(source: str, values: dict[str, Any]) -> str:
    """A thin kernel's imports and function, with its knobs' values written in."""
    text = without_record(source)
    *statements, function = parse_source(text).body
    knobs = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id in values]
    lines = with_replacements({"": text}, {Place.of("", node): repr(values[node.id]) for node in knobs})[""].split("\n")
    definition = "\n".join(lines[function.lineno - 1 :]).replace("def workload(", "def tuned(", 1)
    imports = [ast.unparse(node) for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    return "\n".join([*imports, "", "", definition])
