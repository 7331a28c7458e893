"""Max Code's repair agent. A model rewrites one function at a time, and the verifier decides what stays."""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from maxagent.agents import answers
from maxagent.agents.models import LlmClient, ModelUnavailable
from maxagent.agents.prompting import render
from maxagent.agents.reference_cards import sections_for
from maxagent.migration import support_library
from maxagent.migration.repair import splicing
from maxagent.migration.repair.revision import ClassKey, Failure, Revision, excerpt
from maxagent.progress import Listener, Update
from maxagent.runs import KEPT, Call

_MOST_SETBACKS = 3  # For one module. An answer after which the fault lies in another function is none.
_MOST_ANSWERS = 8
_EXAMPLES_SHOWN = 4000  # Characters.


@dataclass(frozen=True)
class _Patch:
    call: Call
    failure: Failure
    code: str

    def applied_to(self, source: str) -> splicing.Spliced:
        remark = splicing.REMARK.format(model=self.call.model)
        return splicing.splice(source, self.code, self.failure.function, remark)


def repaired(revision: Revision, client: LlmClient, on_progress: Listener) -> Revision:
    hopeless: set[ClassKey] = set()
    tried: list[ClassKey] = []
    while failure := revision.next_failure(hopeless):
        tried.append(failure.module)
        outcome = None
        with contextlib.suppress(ModelUnavailable):  # The answers for the next module may be in the store.
            outcome = _repair_module(revision, failure, client, on_progress)
        if outcome:
            revision = outcome
            on_progress(Update(f"{failure.module[1]} is repaired, and verifies", notable=True))
        if not outcome or tried.count(failure.module) > 1:
            hopeless.add(failure.module)
    return revision


def _repair_module(base: Revision, failure: Failure, client: LlmClient, on_progress: Listener) -> Revision | None:
    """Patches pile up until the module verifies. If it never does, none is kept."""
    module, current, setbacks = failure.module, base, 0
    patches: list[_Patch] = []
    calls: list[Call] = []
    history: list[str] = []
    while setbacks < _MOST_SETBACKS and len(calls) < _MOST_ANSWERS:
        model = client.models[len(calls) % len(client.models)]
        on_progress(Update(f"Asking {model} to repair {failure.function} in {failure.file}"))
        call = client.ask(_purpose(current, failure, len(calls)), _prompt(current, failure, history), model)
        calls.append(call)
        try:
            patch = _Patch(call, failure, answers.code_in(answers.text_of(call), r"\bdef \w"))
            function = patch.applied_to(current.sources[failure.file]).function
            trial = base.with_sources(_patched(base, [*patches, patch]), module)
            if module in trial.verified():
                outcome = _checked_everywhere(base, _needed(base, [*patches, patch], module))
                for one in calls:
                    client.record_outcome(one, KEPT)
                return outcome
            if (remaining := trial.failure_of(module)) is None:
                raise answers.BadAnswer("with it, no match with PyTorch can be shown")
        except (answers.BadAnswer, splicing.SpliceError) as error:
            history.append(f"Not used: {error}.")
            setbacks += 1
        else:
            history.append(f"After you rewrote {function}: {remaining.reason}")
            setbacks += remaining.function in {one.failure.function for one in (*patches, patch)}
            current, failure, patches = trial, remaining, [*patches, patch]
        client.record_outcome(call, history[-1])
    return None


def _patched(base: Revision, patches: Sequence[_Patch]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for patch in patches:
        file = patch.failure.file
        sources[file] = patch.applied_to(sources.get(file, base.sources[file])).source
    return sources


def _needed(base: Revision, patches: list[_Patch], module: ClassKey) -> list[_Patch]:
    """A patch that the module verifies without may never have run, so nothing speaks for it."""
    for patch in patches[:-1]:
        others = [one for one in patches if one is not patch]
        with contextlib.suppress(splicing.SpliceError):
            if module in base.with_sources(_patched(base, others), module).verified():
                patches = others
    return patches


def _checked_everywhere(base: Revision, patches: list[_Patch]) -> Revision:
    revision = base.with_sources(_patched(base, patches))
    if broken := sorted(base.verified() - revision.verified()):
        failure = revision.failure_of(broken[0])
        raise answers.BadAnswer(f"it breaks {broken[0][1]}{f' ({failure.reason})' if failure else ''}")
    return revision


def _purpose(revision: Revision, failure: Failure, number: int) -> str:
    """Unlike the prompt, it holds no figures that could differ between two runs on the same code."""
    texts = revision.verifier.tree.sources[failure.file], revision.sources[failure.file]
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
    return f"repair {failure.module[1]} {failure.function} {digest} {number + 1}"


def _prompt(revision: Revision, failure: Failure, history: list[str]) -> str:
    source, names = revision.sources[failure.file], [failure.function.partition(".")[0], failure.module[1]]
    return render(
        "repair",
        module=failure.module[1],
        path=failure.file,
        suspect=failure.function,
        failure=failure.reason,
        inputs=failure.inputs,
        original=excerpt(revision.verifier.tree.sources[failure.file], names),
        draft=excerpt(source, names),
        examples=revision.verifier.examples.source[:_EXAMPLES_SHOWN],
        history=history,
        card=sections_for("nnx"),
        alias=splicing.support_alias(source),
        library=support_library.public_signatures(),
        packages=splicing.PACKAGES,
    )
