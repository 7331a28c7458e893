"""A migration's result as text: `MIGRATION.md`, and a line for the terminal."""

import dataclasses
import re
from collections import Counter
from pathlib import Path

from maxagent.local_paths import PathHider
from maxagent.migration.output import report_contents
from maxagent.migration.output.report_contents import Table
from maxagent.migration.output.result import MigrationResult
from maxagent.migration.project.layout import PARITY_TESTS_FOLDER


def precision_summary(result: MigrationResult) -> str:
    """One line on how the models fared in bfloat16, or nothing if none was tried in it."""
    precisions = [module.precision for module in result.modules if module.precision]
    if not precisions:
        return ""
    counts = Counter(precision.bfloat16 for precision in precisions)
    # The outcomes are verbs in the singular, or adjectives.
    phrases = [f"{count} {word if count == 1 else word.removesuffix('s')}" for word, count in sorted(counts.items())]
    summary = f"Models in bfloat16, against PyTorch's own error: {', '.join(phrases)}."
    drifts = [precision.estimated_tpu_drift for precision in precisions if precision.estimated_tpu_drift is not None]
    if drifts:
        summary += f" Estimated drift at a TPU's default matmul precision: up to {max(drifts):.0e}."
    return summary


def markdown(result: MigrationResult, has_tests: bool, source: Path) -> str:
    """The text of `MIGRATION.md`. It is committed and shared, so it holds no local path."""
    hide = PathHider([source, result.out])
    functions = [dataclasses.replace(function, reason=hide(function.reason)) for function in result.functions]
    facts = dataclasses.replace(result, functions=functions).to_json()
    statuses = [(module.file, module.name, module.status, hide(module.reason)) for module in result.modules]
    tables = [Table("Modules", ("File", "Module", "Status", "Detail"), statuses), *report_contents.details(facts)]
    paragraphs = [
        "# Migration report",
        *(
            _escaped(hide(text))
            for text in (report_contents.headline(facts), report_contents.tally(facts), *result.notes)
        ),
        report_contents.LOADING_ADVICE,
        f"```python\n{report_contents.loading_code(result.support)}\n```",
        report_contents.testing_advice(PARITY_TESTS_FOLDER) if has_tests else "",
        *(paragraph for table in tables if table.rows for paragraph in _table(table)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _table(table: Table) -> list[str]:
    """A table's heading, its remark and its rows, as three paragraphs."""
    rows = table.headings, ["---"] * len(table.headings), *table.rows
    return [f"## {table.title}", table.remark, "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in rows)]


def _escaped(value: object) -> str:
    """Text on one line, which Markdown shows as it is. An underscore within a word needs no escape."""
    return re.sub(r"([\\|<>`*\[\]]|(?<![^\W_])_)", r"\\\1", " ".join(str(value).split()))
