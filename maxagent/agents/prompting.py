"""Filling in the prompts, which are templates in `prompts/`. Users' text enters them as values, never as code."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from maxagent.agents.reference_cards import card_of, sections_for
from maxagent.judge import Judge, tool_versions
from maxagent.kernels.hardware import AmdChip, TpuChip
from maxagent.kernels.imports.record import first_files, without_record
from maxagent.runs import StoredResult
from maxagent.runs.results import describe_result_time

# These lines enclose library code in a workload that maxagent wrote. A prompt leaves that out.
HIDDEN_START, HIDDEN_END = "# The layers begin here.\n", "# The layers end here.\n"

_FIELDS_SHOWN = ("time_ms", "baseline_ms", "roofline_ms", "evidence", "basis", "kernel_share", "notes")
_SHORT_REASON_LENGTH = 240
_MOST_IMPORTED_CHARACTERS = 30_000


def render(name: str, **values: Any) -> str:
    """Fill in `prompts/NAME.md`. A value that the template needs and does not get is an error."""
    return _templates().get_template(f"{name}.md").render(**values)


def kernel_prompt(name: str, judge: Judge, result: StoredResult | None = None, **values: Any) -> str:
    """Fill in a prompt about a kernel, with the task, the target, and the parts of its card that bear on `result`."""
    workload, task, chip = judge.workload, judge.task, judge.target.platform.chip
    arguments = [f"{spec.dtype}{list(spec.shape)}" for spec in task.full.inputs]
    for place, value in sorted(task.full.static_inputs.items()):
        arguments.insert(place, f"the Python value {value!r}")
    return render(
        name,
        reference=workload.source.partition(HIDDEN_START)[0] + workload.source.partition(HIDDEN_END)[2],
        imported=first_files(workload.source, _MOST_IMPORTED_CHARACTERS),
        has_pytrees=task.input_tree is not None and judge.target.language == "JAX",
        has_gradients=workload.grad,
        arguments=arguments,
        outputs=[f"{spec.dtype}{list(spec.shape)}" for spec in task.full.outputs],
        task=task,
        target=judge.target,
        tpu=chip if isinstance(chip, TpuChip) else None,
        amd=chip if isinstance(chip, AmdChip) else None,
        card=sections_for(card_of(judge.target.backend), result),
        result=result,
        **values,
    )


def fenced(text: str, language: str = "python") -> str:
    """Put text in a Markdown code block, whose fence is longer than any run of backticks in it."""
    text = without_record(text)
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def short_verdict(result: StoredResult, separator: str = ": ") -> str:
    """A verdict with the start of its reason, for a list of earlier failures."""
    return f"{result['verdict']}{separator}{result['reason'][:_SHORT_REASON_LENGTH]}"


def _full_verdict(result: Mapping[str, Any]) -> str:
    """A verdict, followed by a list of its figures and its diagnosis."""
    facts = {name: result[name] for name in _FIELDS_SHOWN if result.get(name) not in (None, [])}
    facts |= result.get("diagnosis", {})
    lines = [f"Verdict: {result['verdict']} ({result['reason']})"]
    for name, fact in facts.items():
        if fact is not None:
            rounded = float(f"{fact:.4g}") if isinstance(fact, float) else fact
            lines.append(f"- {name}: {json.dumps(rounded, ensure_ascii=False)}")
    return "\n".join(lines)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("prompts")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(fenced=fenced, verdict=_full_verdict, time=describe_result_time)
    templates.globals["versions"] = tool_versions(("jax", "flax", "flydsl"))
    return templates
