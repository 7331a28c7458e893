"""Max Kernel's graph. Its state is plain data, which LangGraph checkpoints to SQLite after each node.

    reference -> approve_reference    only for a port that was given no reference
    plan -> approve_plan              the approval only if the job is interactive
    write -> check -> fix -> check    until a kernel is correct, or the attempts are used up
    tune                              a search over the kernel's knobs

Checkpoints on users' disks hold the names of the nodes and the keys of the state, so those must stay as they are.
"""

import contextlib
from typing import Any, Literal, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from maxagent import sandbox
from maxagent.agents.answers import kernel_in, usable_text
from maxagent.agents.kernel_job import KernelJobContext
from maxagent.agents.models import ModelUnavailable, Purpose
from maxagent.agents.prompting import render, short_verdict
from maxagent.errors import InputError
from maxagent.evolve import Runner
from maxagent.judge import find_target, tool_versions
from maxagent.progress import Update
from maxagent.replies import BadAnswer, code_in, summary_of
from maxagent.runs import Candidate
from maxagent.runs.records import model_operator
from maxagent.runs.results import describe_verdict

PLAN_FILE, REFERENCE_FILE = "plan.md", "reference.py"

_LEAST_KERNEL_SHARE = 0.5


class UncheckedKernel(TypedDict):
    """A kernel that a model wrote, with what the store will say of its origin."""

    source: str
    operator: str
    note: str


class ApprovalRequest(TypedDict):
    """What a paused job waits for: that the user approves `text`, which is put in `file` in the run's folder."""

    file: str
    text: str


class KernelJobState(TypedDict, total=False):
    """How far a job has come. Each node returns the keys that it changes."""

    reference: str
    plan: str
    attempts: int  # The answers so far to requests for a kernel or a fix.
    answer: UncheckedKernel | None
    complaint: str | None  # Why the last answer could not be used.
    checked: list[str]  # The ids of the candidates that the model wrote.
    trouble: str | None  # Why the model is not asked any more.
    best: str | None  # Only a job that has ended has this key.
    notes: list[str]


def initial_state() -> KernelJobState:
    return {"attempts": 0, "checked": [], "complaint": None}


def build_graph(checkpointer: Any) -> Any:
    """Compile the graph. It is invoked with a `KernelJobContext` as its context."""
    graph = StateGraph(KernelJobState, context_schema=KernelJobContext)
    graph.add_node("reference", _write_reference)
    graph.add_node("approve_reference", _approve_reference)
    graph.add_node("plan", _plan)
    graph.add_node("approve_plan", _approve_plan)
    graph.add_node("write", _write)
    graph.add_node("check", _check)
    graph.add_node("fix", _fix)
    graph.add_node("tune", _tune)

    graph.add_conditional_edges(START, _first_node, ["reference", "plan"])
    graph.add_edge("reference", "approve_reference")
    graph.add_edge("approve_reference", "plan")
    graph.add_conditional_edges("plan", _node_after_planning, ["approve_plan", "write", "tune"])
    graph.add_edge("approve_plan", "write")
    for name in ("write", "check", "fix"):
        graph.add_conditional_edges(name, _next_node, ["write", "check", "fix", "tune"])
    graph.add_edge("tune", END)
    return graph.compile(checkpointer)


def _first_node(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> str:
    return "reference" if runtime.context.settings["reference"] == "model-written" else "plan"


def _node_after_planning(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> str:
    if state.get("trouble"):
        return "tune"
    return "approve_plan" if runtime.context.settings["interactive"] else "write"


def _next_node(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> str:
    job = runtime.context
    if state.get("answer"):
        return "check"
    if state.get("trouble") or state["attempts"] >= job.settings["attempts"]:
        return "tune"
    if not state["checked"]:
        return "write"
    return "tune" if _is_a_correct_kernel(job.store.candidate(state["checked"][-1])) else "fix"


def _write_reference(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> KernelJobState:
    """Have the model write the plain JAX that a ported kernel will be judged against."""
    job = runtime.context

    def prompt_for(complaint: str | None) -> str:
        return render("reference", original=job.settings["original"], complaint=complaint)

    try:
        return {"reference": job.ask_until_usable("reference", prompt_for, lambda reply: _reference_in(reply, job))}
    except ModelUnavailable as error:  # Without a reference, rules have nothing to go on with.
        raise sandbox.Outage(f"{error}. Go on later with `maxagent kernel resume`, or give --reference.") from None
    except BadAnswer as error:
        raise InputError(f"{error}. Write the reference yourself, and give it with --reference.") from None


def _reference_in(reply: str, job: KernelJobContext) -> str:
    """The reply's reference. Raises `BadAnswer` unless it runs, and is correct when judged against itself."""
    source = code_in(reply, r"def workload\(")
    try:
        result = job.judge_for(source).evaluate(source, with_baseline=False)
    except sandbox.Outage:
        raise
    except InputError as error:
        raise BadAnswer(str(error)) from None
    if result.verdict != "correct":
        raise BadAnswer(f"judged against itself it is {result.verdict}: {result.reason}")
    return source


def _approve_reference(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> KernelJobState:
    """Pause until the user has approved the reference, and make what they approved the run's workload."""
    job = runtime.context
    approved = interrupt(ApprovalRequest(file=REFERENCE_FILE, text=state["reference"]))
    workload = job.run.settings["workload"] | {"source": approved}
    job.run = job.store.update_settings(job.run, job.run.settings | {"workload": workload})
    return {"reference": approved}


def _plan(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> KernelJobState:
    job = runtime.context
    job.judge.test_itself()
    try:
        plan = job.ask_until_usable("plan", lambda complaint: job.prompt("plan", complaint=complaint), str.strip)
    except (ModelUnavailable, BadAnswer) as error:
        return {"trouble": str(error)}
    return {"plan": plan}


def _approve_plan(state: KernelJobState) -> KernelJobState:
    return {"plan": interrupt(ApprovalRequest(file=PLAN_FILE, text=state["plan"]))}


def _write(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> KernelJobState:
    job = runtime.context
    prompt = job.prompt("write", plan=state["plan"], complaint=state["complaint"])
    return _ask_for_a_kernel("write", prompt, None, state, job)


def _fix(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> KernelJobState:
    job = runtime.context
    *earlier, last = map(job.store.candidate, state["checked"])
    failures = [short_verdict(candidate.result) for candidate in earlier if not candidate.is_correct]
    prompt = job.prompt(
        "fix", last.result, plan=state["plan"], source=last.source, failures=failures, complaint=state["complaint"]
    )
    return _ask_for_a_kernel("fix", prompt, last.source, state, job)


def _ask_for_a_kernel(
    action: Literal["write", "fix"], prompt: str, parent: str | None, state: KernelJobState, job: KernelJobContext
) -> KernelJobState:
    """Use one attempt. The answer may be edits to the source `parent`."""
    attempt, model = state["attempts"] + 1, job.client.model_for_turn(state["attempts"])
    job.on_progress(Update(f"Asking {model} to {action} the kernel", attempt, job.settings["attempts"]))
    try:
        call = job.client.ask(Purpose(action, str(attempt)), prompt, model)
    except ModelUnavailable as error:
        return {"trouble": str(error)}
    try:
        reply = usable_text(call)
        source = kernel_in(reply, parent)
    except BadAnswer as error:
        job.client.record_outcome(call, str(error))
        job.on_progress(Update(f"The answer cannot be used: {error}", notable=True))
        return {"attempts": attempt, "complaint": str(error)}
    answer = UncheckedKernel(source=source, operator=model_operator(action, model), note=summary_of(reply))
    return {"attempts": attempt, "complaint": None, "answer": answer}


def _check(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> KernelJobState:
    """Judge the model's latest kernel, and store it as a candidate."""
    job, answer = runtime.context, state["answer"]
    assert answer is not None
    source = answer["source"]
    # After a kill, the verdict may be stored although the checkpoint is not.
    candidate = next((stored for stored in job.store.each_candidate(job.run) if stored.source == source), None)
    if candidate is None:
        result = job.judge.evaluate(source, full_shape="if quick").to_json()
        parent = state["checked"][-1] if state["checked"] else None
        candidate = job.store.add_candidate(
            job.run, source, result, tool_versions(), parent=parent, operator=answer["operator"], note=answer["note"]
        )
    job.on_progress(Update(f"{candidate.id} {describe_verdict(candidate.result)}", notable=True, candidate=candidate))
    return {"answer": None, "checked": [*state["checked"], candidate.id]}


def _tune(state: KernelJobState, runtime: Runtime[KernelJobContext]) -> KernelJobState:
    """Let a search turn the knobs. If the model gave no correct kernel, the search starts from the rules' own."""
    job = runtime.context
    best = job.store.best_candidate(job.run)
    notes = [f"{state['trouble']}."] if state.get("trouble") else []
    if not find_target(job.run.target).gives_times:
        notes.append(f"{job.run.target} is absent, so nothing was timed or tuned.")
        return {"best": best.id if best else None, "notes": notes}

    seed_source, evaluations = job.run.settings["seed_source"], job.settings["evaluations"]
    model_succeeded = any(_is_a_correct_kernel(job.store.candidate(name)) for name in state["checked"])
    if not model_succeeded:
        notes.append("The model wrote no correct kernel, so rules took over.")
        evaluations = max(evaluations, 1)
    elif best:
        seed_source = best.source
    try:
        best = _search(job, seed_source, evaluations + len(set(state["checked"])))
    except sandbox.Outage:
        raise
    except InputError as error:
        notes.append(str(error))
    if best and not _is_a_correct_kernel(best):
        notes.append("The best candidate does most of its work outside any kernel.")
    return {"best": best.id if best else None, "notes": notes}


def _search(job: KernelJobContext, seed_source: str | None, total_evaluations: int) -> Candidate | None:
    """Go on with the job's run as a search, until it has that many candidates. Returns the winner."""
    job.close()  # The search opens a judge of its own.
    run = job.store.reopen(job.run, job.run.settings | {"seed_source": seed_source, "evaluations": total_evaluations})
    with contextlib.closing(Runner(job.store, None, job.allow_unconfined, job.on_progress, ())) as runner:
        return runner.finish(run).best


def _is_a_correct_kernel(candidate: Candidate) -> bool:
    """Plain JAX may be correct too, but it is not what was asked for."""
    return candidate.is_correct and (candidate.result["kernel_share"] or 0) >= _LEAST_KERNEL_SHARE
