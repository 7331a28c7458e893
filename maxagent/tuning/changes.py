"""What a user does to get a tuned kernel: apply a patch, or call the function with other arguments."""

import ast
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent.judge import Judge, open_judge, stored_target
from maxagent.kernels.imports.record import Place, imports_of, packed, with_record, with_replacements, without_record
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.workload import Workload
from maxagent.runs import Candidate, KernelRun, SearchRun
from maxagent.runs.settings import StoredTuning
from maxagent.source_files import parse_source
from maxagent.tuning import entries
from maxagent.tuning.children import ask, request_for
from maxagent.tuning.guards import Guard, condition, function_at, import_lines, with_guard
from maxagent.tuning.patches import FileEdit, patch_for
from maxagent.tuning.protocol import Call, Code

_OWN_REFERENCE_NOTE = (
    "The reference was the kernel itself, at its defaults. That shows that the new blocks do not change its results, "
    "and not that those are right. To check that too, give --reference."
)


@dataclass(frozen=True)
class Change:
    """How a candidate differs from the kernel's defaults. It has a `patch`, a `call`, or a note on why it has neither.

    `values` has the default and the new value of each knob that changed. `patch` is to be applied in `root`.
    """

    values: dict[str, tuple[Any, Any]]
    patch: str | None
    root: str | None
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
        return Change({}, None, None, None, ["This is the kernel at its defaults.", *notes])

    imports = imports_of(seed)
    written = {name: place for name, place in imports.places.items() if name in values}
    literals = {place: (name, repr(tuned[name])) for name, place in written.items()}
    plain = with_record(tuning["plain_call"], imports.model_copy(update={"places": {}}))
    with open_judge(Workload(**run.settings["workload"]), stored_target(run.target), run.settings["timeout"]) as judge:
        calls = _calls_of(judge, plain)
        edit = _guarded_edit(judge, tuning, plain, calls, candidate.source, literals)

    patch = call = None
    scope = f"only for the arguments that were checked, and the old ones for any others. They suit {run.target}."
    if edit:
        patch = patch_for(edit)
        notes.append(f"The patch takes the new blocks {scope}")
        if not edit.is_current:
            notes.append(f"{edit.path.name} changed after it was tuned. The patch is for the old text.")
    elif not written:
        call = _call(tuning["plain_call"], calls[0].tests, candidate.source, tuned)
        notes.append(f"The call passes the new blocks {scope}")
    else:
        places = ", ".join(f"{name} in {place.file}, line {place.line}" for name, place in written.items())
        notes.append(
            f"There is no patch, since no one function decides the new blocks from its arguments ({places}). Changed "
            "for every shape, they could give wrong results at those that they do not divide. Call the export's "
            "kernel.py, which runs them only at the checked shape. To get a patch, pass the blocks down from one "
            "function, and tune again."
        )
    return Change(values, patch, str(edit.root) if edit else None, call, notes)


def _calls_of(judge: Judge, source: str) -> list[Call]:
    """The calls of the user's functions, in order. The first is that of the source's own `workload`."""
    failure = "The tuned kernel can no longer be traced: {problem}. Restore the packages with which it was tuned."
    return ask(entries.record_calls, request_for(judge, source), failure).calls


def _guarded_edit(
    judge: Judge,
    tuning: StoredTuning,
    plain: str,
    calls: list[Call],
    tuned_source: str,
    literals: Mapping[Place, tuple[str, str]],
) -> FileEdit | None:
    """A guard in the first function in which one turns the `plain` call into the very program that was judged."""
    imports = imports_of(plain)
    if not imports.files or (wanted := judge.program_digest(tuned_source)) is None:
        return None
    texts = imports.texts()
    for call, guard in _guards(calls, _calls_of(judge, tuned_source), literals):
        function = function_at(texts[call.file], call.line)
        if function and (text := with_guard(call.file, texts[call.file], function, guard)):
            patched = imports.model_copy(update={"files": imports.files | {call.file: packed(text)}})
            if judge.program_digest(with_record(plain, patched)) == wanted:
                return FileEdit(
                    Path(tuning["roots"][call.file]), Path(tuning["paths"][call.file]), texts[call.file], text
                )
    return None


def _guards(
    calls: list[Call], tuned_calls: list[Call], literals: Mapping[Place, tuple[str, str]]
) -> Iterator[tuple[Call, Guard]]:
    """For each function in the user's files, the guard that gives it what it had in the tuned kernel."""
    tuned_by_place = {(call.file, call.line): call for call in tuned_calls}
    for call in calls:
        if call.file and (tuned := tuned_by_place.get((call.file, call.line))):
            parameters = _differing(call.parameters, tuned.parameters)
            yield call, Guard(call.tests, parameters, _differing(call.outer_values, tuned.outer_values), literals)


def _differing(old: Mapping[str, Code], new: Mapping[str, Code]) -> dict[str, Code]:
    return {name: value for name, value in new.items() if old.get(name) != value}


def _call(plain_call: str, tests: list[Code], source: str, values: dict[str, Any]) -> str:
    """A function that makes a thin kernel's call with its knobs' values if the tests hold, and else the plain one."""
    text = without_record(source)
    *statements, function = parse_source(text).body
    knobs = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.id in values]
    text = with_replacements({"": text}, {Place.of("", node): repr(values[node.id]) for node in knobs})[""]
    parameters, _, tuned_body = text.rpartition("def workload")[2].partition("\n")
    plain_body = plain_call.rpartition("def workload")[2].partition("\n")[2]
    statements += parse_source(plain_call).body
    imports = [ast.unparse(node) for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    guarded = textwrap.indent(f"if {condition(tests, '    ')}:\n{tuned_body}", "    ")
    return "\n".join(
        [*dict.fromkeys(import_lines(tests) + imports), "", "", f"def tuned{parameters}", guarded + plain_body]
    )
