"""`maxagent kernel explain` as a function: the judge's diagnosis, and what to try next."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.agents.llm import Llm
from maxagent.agents.models import LlmClient, ModelUnavailable, Purpose
from maxagent.agents.prompting import kernel_prompt
from maxagent.agents.reference_cards import card_of, sections_for
from maxagent.judge import DEFAULT_TIMEOUT, check, find_target, open_judge
from maxagent.kernels.workload import Workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Candidate, SearchRun, Store, StoredResult

_NEAR_THE_ROOFLINE = 0.8


@dataclass(frozen=True)
class Explanation:
    """A judged kernel and what to do about it.

    `next_steps` come from rules. `commentary` is a model's, and nothing has checked it.
    """

    candidate: Candidate
    next_steps: list[str]
    commentary: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {**self.candidate.to_json(), "next_steps": self.next_steps, "commentary": self.commentary}


def explain_kernel(
    subject: str | Path,
    kernel: str | Path | None = None,
    *,
    llm: Llm | None = None,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
    **options: Any,
) -> Explanation:
    """Explain a stored candidate, or judge the file `kernel` against the workload `subject` with `check`'s options."""
    candidate_id = str(subject) if kernel is None else _judge_file(subject, kernel, runs, on_progress, options)
    with Store(runs, create=False) as store:
        candidate = store.candidate(candidate_id)
        commentary = _commentary(candidate, store, llm, on_progress) if llm else None
    return Explanation(candidate, _next_steps(candidate.result), commentary)


def _judge_file(
    workload: str | Path, kernel: str | Path, runs: str | Path, on_progress: Listener, options: dict[str, Any]
) -> str:
    """Run `check`, and return the id of the candidate that it stored, which it gives only in an update."""
    stored_ids = []

    def listen(update: Update) -> None:
        if update.candidate:
            stored_ids.append(update.candidate.id)
        on_progress(dataclasses.replace(update, candidate=None))

    check(workload, kernel, runs=runs, on_progress=listen, **options)
    return stored_ids[-1]


def _next_steps(result: StoredResult) -> list[str]:
    """The judge's advice, and the prose of those sections of the reference card that the result calls for."""
    if (result["roofline_fraction"] or 0) >= _NEAR_THE_ROOFLINE:
        return [f"It is at {result['roofline_fraction']:.0%} of the roofline, so only doing less work can gain much."]
    steps = []
    if advice := result.get("diagnosis", {}).get("advice"):
        steps.append(advice)
    for section in sections_for(card_of(find_target(result["target"]).backend), result):
        opens_with_code = section.text.startswith("`")
        if section.occasions and not opens_with_code:
            prose = section.text.partition("```")[0].strip()
            steps.append(f"{section.title}. {prose}")
    if result["verdict"] == "correct":
        steps.append("Put its block sizes in KNOBS, and run `maxagent evolve WORKLOAD --from KERNEL.py`.")
    return steps


def _commentary(candidate: Candidate, store: Store, llm: Llm, on_progress: Listener) -> str | None:
    """A model's view of a candidate, or None if no model can be reached."""
    run = store.kernel_run(candidate.run)
    kernel_job = run.settings.get("kernel") if isinstance(run, SearchRun) else None
    if kernel_job and kernel_job["reference"] == "model-written":  # Opening a judge runs the reference.
        sandbox.require_confinement(allow_unconfined=False)
    with open_judge(Workload(**run.settings["workload"]), find_target(run.target), DEFAULT_TIMEOUT) as judge:
        prompt = kernel_prompt("explain", judge, candidate.result, source=candidate.source)

    # A good reply is reused. The purpose counts the flawed ones, so that the question is put again after each.
    flawed = [Purpose.of(call) for call in store.calls.of(run) if call.flaw]
    retries = sum(1 for earlier in flawed if earlier.topic == "explain" and earlier.candidate == candidate.id)
    model = llm.models[0]
    purpose = Purpose("explain", f"{model} {retries}", candidate.id)
    try:
        call = LlmClient(llm, store.folder, run, on_progress).ask(purpose, prompt, model)
    except ModelUnavailable:
        return None
    return f"The reply of {model} could not be used: {call.flaw}." if call.flaw else call.reply.strip()
