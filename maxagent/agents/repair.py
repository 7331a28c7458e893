"""Max Code's repair agent. A model rewrites one function at a time, and the verifier decides what stays."""

import ast
import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from maxagent.agents.answers import usable_text
from maxagent.agents.models import LlmClient, ModelUnavailable, Purpose
from maxagent.agents.prompting import render
from maxagent.agents.reference_cards import sections_for
from maxagent.migration import (
    ALLOWED_PACKAGES,
    ClassKey,
    ModuleFailure,
    Revision,
    SpliceError,
    public_signatures,
    splice,
    support_alias,
)
from maxagent.progress import Listener, Update
from maxagent.replies import BadAnswer, code_in
from maxagent.runs import KEPT, Call
from maxagent.source_files import parse_source

# Both are for one module. A setback is an answer that is of no use, or after which the same function is still at fault.
_MOST_SETBACKS = 3
_MOST_ANSWERS = 8
_MOST_ROUNDS = 2  # A module that verified may fail again, inside another example.
_EXAMPLES_SHOWN = 4000  # Characters.


@dataclass(frozen=True)
class _Patch:
    """A model's new `code` for the function that a failure blames."""

    failure: ModuleFailure
    code: str
    model: str


def repair_modules(revision: Revision, client: LlmClient, on_progress: Listener) -> Revision:
    """Take the failing modules one by one, the smallest first, and keep each repair that verifies."""
    given_up: set[ClassKey] = set()
    rounds: Counter[ClassKey] = Counter()
    while failure := revision.next_failure(given_up):
        rounds[failure.module] += 1
        try:
            repaired = _repair_module(revision, failure, client, on_progress)
        except ModelUnavailable:  # The answers for the next module may still be in the store.
            repaired = None
        if repaired:
            revision = repaired
            on_progress(Update(f"{failure.module_name} is repaired, and verifies", notable=True))
        if not repaired or rounds[failure.module] >= _MOST_ROUNDS:
            given_up.add(failure.module)
    return revision


def _repair_module(base: Revision, failure: ModuleFailure, client: LlmClient, on_progress: Listener) -> Revision | None:
    """Pile up patches until the module verifies. If it never does, none is kept."""
    module, current, setbacks = failure.module, base, 0
    patches: list[_Patch] = []
    calls: list[Call] = []
    history: list[str] = []  # What came of each answer, as the model is told.
    while setbacks < _MOST_SETBACKS and len(calls) < _MOST_ANSWERS:
        model = client.model_for_turn(len(calls))
        on_progress(Update(f"Asking {model} to repair {failure.function} in {failure.file}"))
        call = client.ask(_purpose(current, failure, len(calls)), _prompt(current, failure, history), model)
        calls.append(call)
        try:
            patch = _Patch(failure, code_in(usable_text(call), r"\bdef \w"), call.model)
            spliced = splice(current.sources[failure.file], patch.code, failure.function, patch.model)
            patched = base.with_sources(_patched_sources(base, [*patches, patch]), focus=module)
            if module in patched.verified():
                repaired = _verify_everywhere(base, _without_needless(base, [*patches, patch], module))
                for kept_call in calls:
                    client.record_outcome(kept_call, KEPT)
                return repaired
            if (next_failure := patched.failure_of(module)) is None:
                raise BadAnswer("with it, no match with PyTorch can be shown")
        except (BadAnswer, SpliceError) as error:
            history.append(f"Not used: {error}.")
            setbacks += 1
        else:
            history.append(f"After you rewrote {spliced.function}: {next_failure.reason}")
            patches.append(patch)
            if any(earlier.failure.function == next_failure.function for earlier in patches):
                setbacks += 1
            current, failure = patched, next_failure
        client.record_outcome(call, history[-1])
    return None


def _patched_sources(base: Revision, patches: Sequence[_Patch]) -> dict[str, str]:
    """The files that the patches change, with all of them applied in order."""
    sources: dict[str, str] = {}
    for patch in patches:
        file = patch.failure.file
        source = sources.get(file, base.sources[file])
        sources[file] = splice(source, patch.code, patch.failure.function, patch.model).source
    return sources


def _without_needless(base: Revision, patches: list[_Patch], module: ClassKey) -> list[_Patch]:
    """Drop each patch that the module verifies without. It may never have run, so nothing speaks for it."""
    for patch in patches[:-1]:
        others = [other for other in patches if other is not patch]
        with contextlib.suppress(SpliceError):
            if module in base.with_sources(_patched_sources(base, others), focus=module).verified():
                patches = others
    return patches


def _verify_everywhere(base: Revision, patches: list[_Patch]) -> Revision:
    """Check every example that the patches may reach, and raise `BadAnswer` if they break a module that verified."""
    revision = base.with_sources(_patched_sources(base, patches))
    if broken := base.verified() - revision.verified():
        _, name = module = min(broken)
        failure = revision.failure_of(module)
        raise BadAnswer(f"it breaks {name} ({failure.reason})" if failure else f"it breaks {name}")
    return revision


def _purpose(revision: Revision, failure: ModuleFailure, turn: int) -> Purpose:
    """What identifies the question. Unlike the prompt, it holds no figures that could differ between two runs."""
    texts = revision.original_sources[failure.file], revision.sources[failure.file]
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
    return Purpose("repair", f"{failure.module_name} {failure.function} {digest} {turn + 1}")


def _prompt(revision: Revision, failure: ModuleFailure, history: list[str]) -> str:
    source = revision.sources[failure.file]
    relevant_names = [failure.function.partition(".")[0], failure.module_name]
    return render(
        "repair",
        module=failure.module_name,
        path=failure.file,
        suspect=failure.function,
        failure=failure.reason,
        inputs=failure.inputs,
        original=_relevant_parts(revision.original_sources[failure.file], relevant_names),
        translation=_relevant_parts(source, relevant_names),
        examples=revision.examples_source[:_EXAMPLES_SHOWN],
        history=history,
        card=sections_for("nnx"),
        alias=support_alias(source),
        library=public_signatures(),
        packages=ALLOWED_PACKAGES,
    )


def _relevant_parts(source: str, names: Collection[str]) -> str:
    """The file without those top-level classes and functions that `names` do not lead to."""
    statements = parse_source(source).body
    unneeded = {node.name: node for node in statements if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    pending = list(names)
    while pending:
        if needed := unneeded.pop(pending.pop(), None):
            pending += [node.id for node in ast.walk(needed) if isinstance(node, ast.Name)]

    lines = source.split("\n")
    for definition in sorted(unneeded.values(), key=lambda node: node.lineno, reverse=True):
        first_line = min(node.lineno for node in (definition, *definition.decorator_list))
        del lines[first_line - 1 : definition.end_lineno]
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(lines))
