"""Prompts are templates in `prompts/`. Users' text enters them as values, never as template code."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from maxagent.agents.reference_cards import sections_for
from maxagent.judge import Judge, tool_versions
from maxagent.kernels.hardware import AmdChip, TpuChip
from maxagent.runs.results import describe_result_time

_BACK_ENDS = {"tpu": "pallas_tpu", "gpu": "mosaic_gpu", "amd": "flydsl"}
_TOLD = ("time_ms", "baseline_ms", "roofline_ms", "evidence", "basis", "kernel_share", "notes")


def fenced(text: str, language: str = "python") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def verdict_text(result: Mapping[str, Any]) -> str:
    facts = {key: result[key] for key in _TOLD if result.get(key) not in (None, [])} | result.get("diagnosis", {})
    rounded = {key: float(f"{fact:.4g}") if isinstance(fact, float) else fact for key, fact in facts.items()}
    lines = (f"- {key}: {json.dumps(fact, ensure_ascii=False)}" for key, fact in rounded.items() if fact is not None)
    return "\n".join([f"Verdict: {result['verdict']} ({result['reason']})", *lines])


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("prompts")),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(fenced=fenced, verdict=verdict_text, time=describe_result_time)
    templates.globals["versions"] = tool_versions(("jax", "flax", "flydsl"))
    return templates


def render(name: str, **values: Any) -> str:
    return _templates().get_template(f"{name}.md").render(**values)


def card_of(backend: str) -> str:
    """A CPU runs the Pallas that a TPU does."""
    return _BACK_ENDS.get(backend, "pallas_tpu")


def kernel_prompt(name: str, judge: Judge, result: Mapping[str, Any] | None = None, **values: Any) -> str:
    """With the task, the target, and those sections of its card that bear on `result`."""
    workload, task, chip = judge.workload, judge.task, judge.target.platform.chip
    arguments = [f"{spec.dtype}{list(spec.shape)}" for spec in task.full.inputs]
    for place, value in sorted(task.full.static_inputs.items()):
        arguments.insert(place, f"the Python value {value!r}")
    return render(
        name,
        reference=workload.source.partition(HIDDEN_START)[0] + workload.source.partition(HIDDEN_END)[2],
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


# Library code in a workload that we wrote, which a model need not read.
HIDDEN_START, HIDDEN_END = "# The layers begin here.\n", "# The layers end here.\n"
