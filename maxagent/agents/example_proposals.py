"""Max Code's example agent: a model says how to build and call the modules that inference could not."""

import ast
import contextlib
import hashlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from maxagent.agents import answers
from maxagent.agents.models import LlmClient, ModelUnavailable
from maxagent.agents.prompting import render
from maxagent.migration.examples.finder import with_examples
from maxagent.migration.examples.recording import Examples, Recording, record
from maxagent.migration.project.tree import SourceTree, neighbours
from maxagent.migration.rewrite import ModuleClass
from maxagent.progress import Listener, Update
from maxagent.runs import KEPT
from maxagent.source_files import describe_syntax_error, parse_source

_TRIES, _MOST_NEIGHBOURS = 3, 3
_LONGEST_FILE = 60_000  # Characters.


def without_examples(classes: Sequence[ModuleClass], tree: SourceTree, recording: Recording) -> dict[str, list[str]]:
    """By file, the callable modules that no working example holds."""
    missing: dict[str, list[str]] = {}
    for cls in classes:
        if cls.file in tree.sources and "forward" in cls.first_lines and (cls.file, cls.name) not in _held(recording):
            missing.setdefault(cls.file, []).append(cls.name)
    return missing


def _held(recording: Recording) -> set[tuple[str, str]]:
    return {key for case in recording.cases if not case.error for lineage in case.classes.values() for key in lineage}


def proposed(
    examples: Examples | None,
    missing: dict[str, list[str]],
    tree: SourceTree,
    client: LlmClient,
    scratch: Path,
    on_progress: Listener,
) -> Examples | None:
    """`examples`, with each proposal that runs under PyTorch and reaches a missing module."""
    with contextlib.suppress(ModelUnavailable):
        for path, names in missing.items():
            complaint, digest = None, hashlib.sha256(tree.sources[path].encode()).hexdigest()[:16]
            for number in range(_TRIES):
                model = client.models[number % len(client.models)]
                on_progress(Update(f"Asking {model} for examples of {', '.join(names)}"))
                purpose = f"examples {path} {digest} {','.join(names)} {number + 1} {model}"
                call = client.ask(purpose, _prompt(tree, path, names, complaint), model)
                try:
                    good, names, complaint = _tried(_examples_in(answers.text_of(call)), tree, path, names, scratch)
                except answers.BadAnswer as error:
                    good, complaint = [], str(error)
                client.record_outcome(call, KEPT if good else complaint)
                examples = with_examples(examples, good, f"Proposed by {model}.") if good else examples
                if not names:
                    break
    return examples


def with_earlier(examples: Examples | None, earlier: str, tree: SourceTree, scratch: Path) -> Examples | None:
    """`examples`, with those that a model proposed in the examples file `earlier` and that still run."""
    for remark, lines in re.findall(r"(?m)^    # (Proposed by .+)\n((?:    yield .+\n)+)", earlier):
        proposals = [line.removeprefix("    yield ") for line in lines.splitlines()]
        if good := [proposal for proposal in proposals if _held(_recorded(proposal, tree, scratch))]:
            examples = with_examples(examples, good, remark)
    return examples


def _recorded(proposal: str, tree: SourceTree, scratch: Path) -> Recording:
    return record(tree, with_examples(None, [proposal]), Path(tempfile.mkdtemp(dir=scratch)) / "proposal")


def _prompt(tree: SourceTree, path: str, names: list[str], complaint: str | None) -> str:
    parsed, folders = parse_source(tree.sources[path]), dict.fromkeys([Path(path).parent, Path()])
    imported = ((folder / one).as_posix() for folder in folders for one in neighbours(tree.root / folder, parsed))
    others = [one for one in dict.fromkeys(imported) if one in tree.sources and one != path][:_MOST_NEIGHBOURS]
    parts = [*filter(None, [tree.package]), *Path(path).with_suffix("").parts]
    return render(
        "examples",
        path=path,
        module=".".join(parts).removesuffix(".__init__"),
        source=tree.sources[path][:_LONGEST_FILE],
        neighbours={one: tree.sources[one][: _LONGEST_FILE // _MOST_NEIGHBOURS] for one in others},
        names=names,
        complaint=complaint,
    )


def _examples_in(reply: str) -> list[str]:
    try:
        tree = parse_source(answers.code_in(reply, r"\byield\b"))
    except SyntaxError as error:
        raise answers.BadAnswer(describe_syntax_error(error)) from None
    found = (node.value for node in ast.walk(tree) if isinstance(node, ast.Yield) and node.value)
    return list(dict.fromkeys(ast.unparse(one).removeprefix("(")[:-1] for one in found if isinstance(one, ast.Tuple)))


def _tried(
    proposals: list[str], tree: SourceTree, path: str, names: list[str], scratch: Path
) -> tuple[list[str], list[str], str]:
    """The useful ones, the names that still lack one, and why."""
    good, problems, missing = [], [], {(path, name) for name in names}
    for proposal in proposals[: 2 * len(names)]:  # Each alone, since one that cannot be built ends the rest.
        if missing:
            recording = _recorded(proposal, tree, scratch)
            good += [proposal] * bool(missing & _held(recording))
            missing -= _held(recording)
            error = recording.problem or next((case.error for case in recording.cases), None)
            problems += [f"`{proposal}` raised {error}"] * bool(error)
    left = [name for name in names if (path, name) in missing]
    return good, left, "; ".join(problems) or f"no example holds {', '.join(left)}"
