"""`maxagent kernel explain` as a function: the judge's diagnosis, and what to try next."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.agents.llm import Llm
from maxagent.agents.models import LlmClient, ModelUnavailable
from maxagent.agents.prompting import card_of, kernel_prompt
from maxagent.agents.reference_cards import sections_for
from maxagent.judge import DEFAULT_TIMEOUT, check, find_target, open_judge
from maxagent.kernels.workload import Workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Candidate, KernelRun, SearchRun, Store, StoredResult

_NEAR_THE_ROOFLINE = 0.8


@dataclass(frozen=True)
class Explanation:
    """`next_steps` come from rules. `commentary` is a model's, and nothing has checked it."""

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

    def listen(update: Update) -> None:
        nonlocal subject
        subject = update.candidate.id if update.candidate else subject
        on_progress(dataclasses.replace(update, candidate=None))

    if kernel is not None:
        check(subject, kernel, runs=runs, on_progress=listen, **options)
    with Store(runs, create=False) as store:
        candidate = store.candidate(str(subject))
        run = store.kernel_run(candidate.run)
        flawed = sum(bool(one.flaw) for one in store.calls.of(run) if one.purpose.startswith(f"explain {candidate.id}"))
    commentary = _commentary(candidate, run, LlmClient(llm, store.folder, run, on_progress), flawed) if llm else None
    return Explanation(candidate, _next_steps(candidate.result), commentary)


def _next_steps(result: StoredResult) -> list[str]:
    advice = result.get("diagnosis", {}).get("advice")
    if (result["roofline_fraction"] or 0) >= _NEAR_THE_ROOFLINE:
        return [f"It is at {result['roofline_fraction']:.0%} of the roofline, so only doing less work can gain much."]
    sections = sections_for(card_of(find_target(result["target"]).backend), result)
    steps = [
        f"{one.title}. {one.text.partition('```')[0].strip()}"
        for one in sections
        if one.occasions and one.text[0] != "`"
    ]
    tuning = ["Put its block sizes in KNOBS, and run `maxagent evolve WORKLOAD --from KERNEL.py`."]
    return [*filter(None, [advice]), *steps, *tuning * (result["verdict"] == "correct")]


def _commentary(candidate: Candidate, run: KernelRun, client: LlmClient, flawed: int) -> str | None:
    """A good reply is reused. `flawed` counts the others, so that the question is put again after one."""
    model, workload = client.models[0], Workload(**run.settings["workload"])
    kernel_job = run.settings.get("kernel") if isinstance(run, SearchRun) else None
    if kernel_job and kernel_job["reference"] == "model-written":
        sandbox.require_confinement(allow_unconfined=False)
    with open_judge(workload, find_target(run.target), DEFAULT_TIMEOUT) as judge:
        prompt = kernel_prompt("explain", judge, candidate.result, source=candidate.source)
    with contextlib.suppress(ModelUnavailable):
        call = client.ask(f"explain {candidate.id} {model} {flawed}", prompt, model)
        return f"The reply of {model} could not be used: {call.flaw}." if call.flaw else call.reply.strip()
    return None
