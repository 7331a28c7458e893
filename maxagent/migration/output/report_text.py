"""The report that is left in `OUT`, and the requirements of the code beside it."""

import re
from collections.abc import Iterable

from maxagent.migration.output import parity_export, report_contents
from maxagent.migration.output.report import MigrationResult
from maxagent.migration.output.report_contents import Table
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
    facts = result.to_json()
    statuses = [(module.file, module.name, module.status, module.reason) for module in result.modules]
    tables = [Table("Modules", ("File", "Module", "Status", "Detail"), statuses), *report_contents.details(facts)]
    paragraphs = [
        "# Migration report",
        _text(report_contents.tally(facts)),
        *map(_text, result.notes),
        report_contents.LOADING_ADVICE,
        f"```python\n{report_contents.loading_code(result.support)}\n```",
        report_contents.testing_advice(parity_export.FOLDER) if has_tests else "",
        *(paragraph for table in tables if table.rows for paragraph in _table(table)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _table(table: Table) -> list[str]:
    rows = table.headings, ["---"] * len(table.headings), *table.rows
    return [f"## {table.title}", table.remark, "\n".join(f"| {' | '.join(map(_text, row))} |" for row in rows)]


def _text(value: object) -> str:
    return re.sub(r"([\\|<>`*\[\]]|(?<![^\W_])_)", r"\\\1", " ".join(str(value).split()))
