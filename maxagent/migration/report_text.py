"""The report that is left in `OUT`, and the requirements of the code beside it."""

import itertools
import re
from collections.abc import Iterable, Sequence

from maxagent.migration import parity_export
from maxagent.migration.precision import Precision
from maxagent.migration.report import MigrationResult
from maxagent.tested_versions import requirements_text

REPORT_FILE = "MIGRATION.md"
_OPTIONAL_REQUIREMENTS = {
    "einops": r"^\s*(import|from) einops\b",
    "huggingface_hub": r"^class PreTrainedModel|^def load_timm_weights",
    "optax": "^import optax",
    "transformers": r"^\s*(import|from) transformers\b",
    "torch": "^class _Deferred",
    "torchvision": "^torchvision = ",
}


def requirements(sources: Iterable[str]) -> str:
    text = "\n".join(sources)
    optional = [name for name, sign in _OPTIONAL_REQUIREMENTS.items() if re.search(sign, text, re.MULTILINE)]
    return requirements_text([*optional, "flax", "jax", "jaxlib", "numpy", "safetensors"])


def tally(result: MigrationResult) -> str:
    statuses = [module.status for module in result.modules]
    counts = [f"{statuses.count(status)} {status}" for status in dict.fromkeys(sorted(statuses, reverse=True))]
    training = f" Training is {result.training.status}: {result.training.reason}." if result.training else ""
    return (f"Modules: {', '.join(counts)}." if counts else "No class derives from nn.Module.") + training


def precision_summary(result: MigrationResult) -> str:
    """One line, or nothing if no module was tried below float32."""
    found = [module.precision for module in result.modules if module.precision]
    verdicts = [one.bfloat16 for one in found]
    counts = [f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))]
    counts = [count if count.startswith("1 ") else count.removesuffix("s") for count in counts]
    drifts = [one.estimated_tpu_drift for one in found if one.estimated_tpu_drift is not None]
    drift = f" Estimated drift at a TPU's default matmul precision: up to {max(drifts):.0e}." if drifts else ""
    return f"Models in bfloat16, against PyTorch's own error: {', '.join(counts)}.{drift}" if found else ""


def markdown(result: MigrationResult, has_tests: bool) -> str:
    return "\n".join(
        [
            "# Migration report\n",
            f"{_text(tally(result))}\n",
            *(f"{_text(note)}\n" for note in result.notes),
            "With this folder on `sys.path`, build a model as before and load PyTorch's weights:\n",
            f"```python\nfrom {result.support} import load_state_dict\n",
            'load_state_dict(model, "model.safetensors")\n```\n',
            *[f"`pytest {parity_export.FOLDER}` checks this code against PyTorch's stored outputs.\n"] * has_tests,
            *_table(
                "Modules",
                ("File", "Module", "Status", "Detail"),
                [(one.file, one.name, one.status, one.reason) for one in result.modules],
            ),
            *_table(
                "Precision",
                ("File", "Module", "In bfloat16", "JAX's error", "PyTorch's error", "Estimated TPU drift"),
                [(one.file, one.name, *_precision_cells(one.precision)) for one in result.modules if one.precision],
                "Each figure is a relative RMS error against PyTorch's float32 output, in eval mode on the examples. "
                "The drift is what float32 code loses at a TPU's default matmul precision. It is an estimate, from a "
                'simulation on a CPU. Setting JAX\'s default matmul precision to "highest" avoids it.',
            ),
            *_table(
                "Model-written functions",
                ("File", "Function", "Model"),
                [(one.file, one.function, one.model) for one in result.repairs],
                "Each passed the same checks as the rest. Read them all the same: the examples may miss a branch.",
            ),
            *_table(
                "Untranslated code",
                ("File", "Line in the original", "Reason"),
                [(gap.file, gap.line, gap.reason) for gap in result.untranslated],
                "Each is marked `TODO(migration)`. Those without a rule raise if they are reached.",
            ),
            *_table(
                "Lines that no example ran",
                ("File", "Lines in the original"),
                [(path, _ranges(lines)) for path, lines in result.unrun_lines.items()],
                "They were rewritten from what their syntax shows, and are not verified.",
            ),
            *_table("Files that were copied unmigrated", ("File", "Reason"), list(result.problems.items())),
            *_table("Not copied", ("Path", "Reason"), list(result.left_alone.items())),
        ]
    )


def _precision_cells(precision: Precision) -> list[str]:
    figures = precision.jax_error, precision.torch_error, precision.estimated_tpu_drift
    verdict = ": ".join(filter(None, (precision.bfloat16, precision.reason)))
    return [verdict, *("n/a" if figure is None else f"{figure:.1e}" for figure in figures)]


def _ranges(lines: Sequence[int]) -> str:
    runs = [[line for _, line in run] for _, run in itertools.groupby(enumerate(lines), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]], remark: str = "") -> list[str]:
    if not rows:
        return []
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (headings, ["---"] * len(headings), *rows)]
    return [f"## {title}\n", *[f"{remark}\n"] * bool(remark), "\n".join(lines) + "\n"]


def _text(value: object) -> str:
    return re.sub(r"([\\|<>`*\[\]]|(?<![^\W_])_)", r"\\\1", " ".join(str(value).split()))
