"""What a migration's report says, for `MIGRATION.md` and the leaderboard's page alike.

A `result` is a `MigrationResult` as JSON. Those that older versions stored lack some keys.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LOADING_ADVICE = "With this folder on `sys.path`, build a model as before and load PyTorch's weights:"
SLOW_EFFECTS = {"recompiles": "recompiles", "eager": "runs only eagerly"}


@dataclass(frozen=True)
class Lines:
    """Numbers of lines in a file's original, in ascending order. They print as in "3, 7-9"."""

    numbers: Sequence[int]

    @property
    def ranges(self) -> list[tuple[int, str]]:
        """For each stretch of consecutive lines, its first line and its label."""
        stretches: list[list[int]] = []
        for number in self.numbers:
            if stretches and number == stretches[-1][-1] + 1:
                stretches[-1].append(number)
            else:
                stretches.append([number])
        return [(first, f"{first}-{rest[-1]}" if rest else str(first)) for first, *rest in stretches]

    def __str__(self) -> str:
        return ", ".join(label for _, label in self.ranges)


@dataclass(frozen=True)
class Table:
    """One table of the report, with a `remark` to print above it. Each row begins with a path."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Lines]]
    remark: str = ""


def headline(result: Mapping[str, Any]) -> str:
    """A line on how much of the code was compared with PyTorch, or nothing if no code was migrated."""
    files = result.get("coverage", ())
    statements, compared, matched = (sum(file[key] for file in files) for key in ("statements", "compared", "matched"))
    if not statements:
        return ""
    where = "the migrated file" if len(files) == 1 else f"the {len(files)} migrated files"
    text = f"Compared with PyTorch: {_share(compared, statements)} of the statements in {where}"
    text += f" ({compared:,} of {statements:,})."
    return text if matched == compared else f"{text} Of those, {compared - matched:,} ran only where results differ."


def _share(part: int, whole: int) -> str:
    return f"{100 * part // whole}%"  # It is rounded down, so that 100% means all.


def tally(result: Mapping[str, Any]) -> str:
    """A line that counts the modules and functions of each status, and gives those of training and sharding."""
    modules = _counts("Modules", result["modules"]) or "No class derives from nn.Module."
    functions = _counts("Functions", result.get("functions", ()))
    checks = {"Training": result.get("training"), "Sharding": result.get("sharding")}
    sentences = [
        f"{name} is {check['status']}: {check['reason'].rstrip('.')}." for name, check in checks.items() if check
    ]
    return " ".join(filter(None, [modules, functions, *sentences]))


def _counts(title: str, entries: Sequence[Mapping[str, Any]]) -> str:
    statuses = [entry["status"] for entry in entries]
    counts = [f"{statuses.count(status)} {status}" for status in sorted(set(statuses), reverse=True)]
    return f"{title}: {', '.join(counts)}." if counts else ""


def loading_code(support: str) -> str:
    """The code that follows `LOADING_ADVICE`."""
    return f'from {support} import load_state_dict\n\nload_state_dict(model, "model.safetensors")'


def testing_advice(folder: str) -> str:
    """How to run the parity tests."""
    return f"`pytest {folder}` checks this code against PyTorch's stored outputs."


def details(result: Mapping[str, Any]) -> list[Table]:
    """The tables that follow the modules' statuses, without the empty ones."""
    tables = [
        Table(
            "Functions",
            ("File", "Function", "Status", "Detail"),
            [(entry["file"], entry["name"], entry["status"], entry["reason"]) for entry in result.get("functions", ())],
        ),
        Table(
            "Slow under JAX",
            ("File", "Line in the migrated file", "Effect", "Cause"),
            [
                (slow["file"], str(slow["line"]), SLOW_EFFECTS[slow["kind"]], slow["cause"])
                for slow in result.get("slow_lines", ())
            ],
            "These were seen while the examples ran. Of the lines that keep a function from jit, only the first shows.",
        ),
        Table(
            "Statements compared",
            ("File", "Statements", "Compared", "In a run that matched"),
            [_coverage_row(file) for file in result.get("coverage", ())],
            "A statement is compared if it ran under PyTorch in an example or a training run that JAX repeated. "
            "Imports, definitions and constants do not count. To compare more, yield more functions from the examples.",
        ),
        Table(
            "Precision",
            ("File", "Module", "In bfloat16", "JAX's error", "PyTorch's error", "Estimated TPU drift"),
            [_precision_row(module) for module in result["modules"] if module.get("precision")],
            "Each figure is a relative RMS error against PyTorch's float32 output, in eval mode on the examples. "
            "The drift is what float32 code loses at a TPU's default matmul precision. It is an estimate, from a "
            'simulation on a CPU. Setting JAX\'s default matmul precision to "highest" avoids it.',
        ),
        Table(
            "Model-written functions",
            ("File", "Function", "Model"),
            [(repair["file"], repair["function"], repair["model"]) for repair in result.get("repairs", ())],
            "Each is held to the same checks as the rest. Read them all the same: the examples may miss a branch.",
        ),
        Table(
            "Untranslated code",
            ("File", "Line in the original", "Reason"),
            [(gap["file"], Lines([gap["line"]]), gap["reason"]) for gap in result.get("untranslated", ())],
            "Each is marked `TODO(migration)`. Those without a rule raise if they are reached.",
        ),
        Table(
            "Lines that no example ran",
            ("File", "Lines in the original"),
            [(path, Lines(lines)) for path, lines in result.get("unrun_lines", {}).items()],
            "They were rewritten from what their syntax shows, and are not verified.",
        ),
        Table("Files that were copied unmigrated", ("File", "Reason"), list(result.get("problems", {}).items())),
        Table("Not copied", ("Path", "Reason"), list(result.get("left_alone", {}).items())),
    ]
    return [table for table in tables if table.rows]


def _coverage_row(file: Mapping[str, Any]) -> list[str]:
    compared = f"{file['compared']} ({_share(file['compared'], file['statements'])})"
    return [file["file"], str(file["statements"]), compared, str(file["matched"])]


def _precision_row(module: Mapping[str, Any]) -> list[str]:
    precision = module["precision"]
    outcome = ": ".join(filter(None, (precision["bfloat16"], precision["reason"])))
    figures = (precision[name] for name in ("jax_error", "torch_error", "estimated_tpu_drift"))
    cells = ["n/a" if figure is None else f"{figure:.1e}" for figure in figures]
    return [module["file"], module["name"], outcome, *cells]
