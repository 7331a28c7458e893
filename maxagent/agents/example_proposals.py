"""Max Code's example agent: a model says how to build and call the modules that inference could not."""

import ast
import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from maxagent.agents.answers import usable_text
from maxagent.agents.models import LlmClient, ModelUnavailable, Purpose
from maxagent.agents.prompting import render
from maxagent.migration import MissingExamples, ProposedExamples
from maxagent.progress import Listener, Update
from maxagent.replies import BadAnswer, code_in
from maxagent.runs import KEPT
from maxagent.source_files import describe_syntax_error, parse_source

_TRIES = 3  # For each file.
_MOST_EXAMPLES_PER_CLASS = 2
_MOST_NEIGHBOURS = 3
_LONGEST_FILE = 60_000  # Characters.


@dataclass(frozen=True)
class _AnswerReview:
    """What came of one answer: its `useful` examples, the classes that are `still_missing`, and why."""

    useful: list[str]
    still_missing: list[str]
    complaint: str


def propose_examples(missing: MissingExamples, client: LlmClient, on_progress: Listener) -> list[ProposedExamples]:
    """Ask for examples file by file, and keep those that run under PyTorch and reach a missing module."""
    proposals = []
    with contextlib.suppress(ModelUnavailable):  # What came before it is kept.
        for path in missing.classes_by_file:
            for proposal in _proposals_for_file(path, missing, client, on_progress):
                proposals.append(proposal)
    return proposals


def _proposals_for_file(
    path: str, missing: MissingExamples, client: LlmClient, on_progress: Listener
) -> Iterator[ProposedExamples]:
    names, complaint = missing.classes_by_file[path], None
    digest = hashlib.sha256(missing.source_of(path).encode()).hexdigest()[:16]
    for turn in range(_TRIES):
        model = client.model_for_turn(turn)
        on_progress(Update(f"Asking {model} for examples of {', '.join(names)}"))
        purpose = Purpose("examples", f"{path} {digest} {','.join(names)} {turn + 1} {model}")
        call = client.ask(purpose, _prompt(missing, path, names, complaint), model)
        try:
            review = _try_out(_examples_in(usable_text(call)), missing, path, names)
        except BadAnswer as error:
            review = _AnswerReview([], names, str(error))
        client.record_outcome(call, KEPT if review.useful else review.complaint)
        if review.useful:
            yield ProposedExamples(model, review.useful)
        if not review.still_missing:
            return
        names, complaint = review.still_missing, review.complaint


def _prompt(missing: MissingExamples, path: str, names: list[str], complaint: str | None) -> str:
    neighbours = missing.files_imported_by(path)[:_MOST_NEIGHBOURS]
    return render(
        "examples",
        path=path,
        module=missing.module_name_of(path),
        source=missing.source_of(path)[:_LONGEST_FILE],
        neighbours={other: missing.source_of(other)[: _LONGEST_FILE // _MOST_NEIGHBOURS] for other in neighbours},
        names=names,
        complaint=complaint,
    )


def _examples_in(reply: str) -> list[str]:
    """Each tuple that the reply's code yields, without its brackets."""
    try:
        tree = parse_source(code_in(reply, r"\byield\b"))
    except SyntaxError as error:
        raise BadAnswer(describe_syntax_error(error)) from None
    yielded = (node.value for node in ast.walk(tree) if isinstance(node, ast.Yield))
    examples = (ast.unparse(value)[1:-1] for value in yielded if isinstance(value, ast.Tuple))
    return list(dict.fromkeys(examples))


def _try_out(examples: list[str], missing: MissingExamples, path: str, names: list[str]) -> _AnswerReview:
    """Run each example alone, since one that cannot be built would end the rest."""
    useful, problems = [], []
    uncovered = {(path, name) for name in names}
    for example in examples[: _MOST_EXAMPLES_PER_CLASS * len(names)]:
        if not uncovered:
            break
        outcome = missing.try_example(example)
        if uncovered & outcome.classes:
            useful.append(example)
            uncovered -= outcome.classes
        if outcome.error:
            problems.append(f"`{example}` raised {outcome.error}")
    still_missing = [name for name in names if (path, name) in uncovered]
    return _AnswerReview(useful, still_missing, "; ".join(problems) or f"no example holds {', '.join(still_missing)}")
