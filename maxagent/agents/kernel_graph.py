"""Max Kernel's graph: reference, plan, write, check, fix and tune. Its state is plain data, checkpointed to SQLite."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from maxagent import sandbox
from maxagent.agents import answers
from maxagent.agents.llm import Llm
from maxagent.agents.models import LlmClient, ModelUnavailable
from maxagent.agents.prompting import kernel_prompt, render
from maxagent.errors import InputError
from maxagent.evolve.runner import Runner
from maxagent.judge import Judge, find_target, open_judge, tool_versions
from maxagent.kernels.workload import Workload
from maxagent.progress import Listener, Update
from maxagent.replies import BadAnswer, code_in, summary_of
from maxagent.runs import Candidate, SearchRun, Store, StoredResult
from maxagent.runs.results import describe_verdict

PLAN_FILE, REFERENCE_FILE = "plan.md", "reference.py"
_LEAST_KERNEL_SHARE = 0.5
_TRIES = 3  # For a reference or a plan.


class State(TypedDict, total=False):
    reference: str
    plan: str
    attempts: int
    answer: dict[str, str] | None  # A kernel that is yet to be checked.
    complaint: str | None
    checked: list[str]  # Candidates' ids.
    trouble: str | None  # Why the model is not asked any more.
    best: str | None
    notes: list[str]


@dataclasses.dataclass
class Workshop:
    """What the nodes share, and a checkpoint cannot hold."""

    store: Store
    run: SearchRun
    allow_unconfined: bool
    on_progress: Listener

    def __post_init__(self) -> None:
        self.order = self.run.settings["kernel"]
        self.client = LlmClient(Llm.of_kernel_job(self.run), self.store.folder, self.run, self.on_progress)
        self.cleanup = contextlib.ExitStack()

    def model(self, number: int) -> str:
        return self.client.models[number % len(self.client.models)]

    def judge_for(self, reference: str) -> Judge:
        """Raises `InputError` if the reference does not run."""
        settings = self.run.settings
        workload = dataclasses.replace(Workload(**settings["workload"]), source=reference)
        opened = open_judge(workload, find_target(self.run.target), settings["timeout"], self.store.folder)
        return self.cleanup.enter_context(opened)

    @functools.cached_property
    def judge(self) -> Judge:
        self.on_progress(Update(f"Tracing the reference of {self.run.subject}"))
        return self.judge_for(self.run.settings["workload"]["source"])

    @functools.cached_property
    def first_draft(self) -> str | None:
        return self.judge.workload.seed_source or next((draft.source for draft in self.judge.drafts().kernels), None)

    def prompt(self, name: str, result: StoredResult | None = None, **values: Any) -> str:
        draft = self.first_draft if result is None else None
        return kernel_prompt(name, self.judge, result, original=self.order["original"], draft=draft, **values)

    def insist(self, what: str, prompt: Callable[..., str], read: Callable[[str], str]) -> str:
        """Ask until `read` takes a reply."""
        refused = [one for one in self.store.calls.of(self.run) if one.purpose.startswith(f"{what} ") and one.outcome]
        complaint, first = None, len(refused) // _TRIES * _TRIES  # A job that gave up asks afresh when resumed.
        for number in range(first, first + _TRIES):
            self.on_progress(Update(f"Asking {self.model(number)} for a {what}"))
            call = self.client.ask(f"{what} {number + 1}", prompt(complaint=complaint), self.model(number))
            try:
                return read(answers.usable_text(call))
            except BadAnswer as error:
                self.client.record_outcome(call, complaint := str(error))
        raise BadAnswer(f"No usable {what} came in {_TRIES} tries; of the last, {complaint}")


def _reference(state: State, runtime: Runtime[Workshop]) -> State:
    shop = runtime.context

    def read(reply: str) -> str:
        source = code_in(reply, r"def workload\(")
        try:
            result = shop.judge_for(source).evaluate(source, with_baseline=False)
        except sandbox.Outage:
            raise
        except InputError as error:
            raise BadAnswer(str(error)) from None
        if result.verdict != "correct":
            raise BadAnswer(f"judged against itself it is {result.verdict}: {result.reason}")
        return source

    try:
        prompt = functools.partial(render, "reference", original=shop.order["original"])
        return {"reference": shop.insist("reference", prompt, read)}
    except ModelUnavailable as error:  # Rules have nothing to go on with.
        raise sandbox.Outage(f"{error}. Go on later with `maxagent kernel resume`, or give --reference.") from None
    except BadAnswer as error:
        raise InputError(f"{error}. Write the reference yourself, and give it with --reference.") from None


def _approve_reference(state: State, runtime: Runtime[Workshop]) -> State:
    shop, approved = runtime.context, interrupt({"file": REFERENCE_FILE, "text": state["reference"]})
    workload = shop.run.settings["workload"] | {"source": approved}
    shop.run = shop.store.update_settings(shop.run, shop.run.settings | {"workload": workload})
    return {"reference": approved}


def _plan(state: State, runtime: Runtime[Workshop]) -> State:
    shop = runtime.context
    shop.judge.test_itself()
    try:
        return {"plan": shop.insist("plan", functools.partial(shop.prompt, "plan"), str.strip)}
    except (ModelUnavailable, BadAnswer) as error:
        return {"trouble": str(error)}


def _approve_plan(state: State) -> State:
    return {"plan": interrupt({"file": PLAN_FILE, "text": state["plan"]})}


def _write(state: State, runtime: Runtime[Workshop]) -> State:
    shop = runtime.context
    return _asked("write", shop.prompt("write", plan=state["plan"], complaint=state["complaint"]), None, state, shop)


def _fix(state: State, runtime: Runtime[Workshop]) -> State:
    shop = runtime.context
    *earlier, last = map(shop.store.candidate, state["checked"])
    failures = [f"{one.result['verdict']}: {one.result['reason'][:240]}" for one in earlier if not one.is_correct]
    values = {"plan": state["plan"], "source": last.source, "failures": failures, "complaint": state["complaint"]}
    return _asked("fix", shop.prompt("fix", last.result, **values), last, state, shop)


def _asked(kind: str, prompt: str, parent: Candidate | None, state: State, shop: Workshop) -> State:
    number, model = state["attempts"] + 1, shop.model(state["attempts"])
    shop.on_progress(Update(f"Asking {model} to {kind} the kernel", number, shop.order["attempts"]))
    try:
        call = shop.client.ask(f"{kind} {number}", prompt, model)
    except ModelUnavailable as error:
        return {"trouble": str(error)}
    try:
        reply = answers.usable_text(call)
        source = answers.kernel_in(reply, parent.source if parent else None)
    except BadAnswer as error:
        shop.client.record_outcome(call, str(error))
        shop.on_progress(Update(f"The answer cannot be used: {error}", notable=True))
        return {"attempts": number, "complaint": str(error)}
    answer = {"source": source, "operator": f"{kind} by {model}", "note": summary_of(reply)}
    return {"attempts": number, "complaint": None, "answer": answer}


def _check(state: State, runtime: Runtime[Workshop]) -> State:
    shop, answer = runtime.context, dict(state["answer"] or {})
    source, parent = answer.pop("source"), next(reversed(state["checked"]), None)
    # After a kill, the verdict may be stored although the checkpoint is not.
    candidate = next((one for one in shop.store.each_candidate(shop.run) if one.source == source), None)
    if candidate is None:
        result = shop.judge.evaluate(source, full_shape="if quick").to_json()
        candidate = shop.store.add_candidate(shop.run, source, result, tool_versions(), parent=parent, **answer)
    shop.on_progress(Update(f"{candidate.id} {describe_verdict(candidate.result)}", notable=True, candidate=candidate))
    return {"answer": None, "checked": [*state["checked"], candidate.id]}


def _tune(state: State, runtime: Runtime[Workshop]) -> State:
    """max_evol turns the knobs. If the model gave no correct kernel, it starts from the rules' own."""
    shop, written = runtime.context, len(set(state["checked"]))
    best, settings = shop.store.best_candidate(shop.run), shop.run.settings
    notes = [f"{trouble}." for trouble in [state.get("trouble")] if trouble]
    is_models = any(_is_a_correct_kernel(shop.store.candidate(name)) for name in state["checked"])
    if not find_target(shop.run.target).gives_times:
        notes.append(f"{shop.run.target} is absent, so nothing was timed or tuned.")
        return {"best": best.id if best else None, "notes": notes}
    notes += ["The model wrote no correct kernel, so rules took over."] * (not is_models)
    shop.cleanup.close()
    seed_source = best.source if best and is_models else settings["seed_source"]
    evaluations = written + max(shop.order["evaluations"], int(not is_models))
    run = shop.store.reopen(shop.run, settings | {"seed_source": seed_source, "evaluations": evaluations})
    with contextlib.closing(Runner(shop.store, None, shop.allow_unconfined, shop.on_progress, ())) as runner:
        try:
            best = runner.finish(run).best
        except sandbox.Outage:
            raise
        except InputError as error:
            notes.append(str(error))
    if best and not _is_a_correct_kernel(best):
        notes.append("The best candidate does most of its work outside any kernel.")
    return {"best": best.id if best else None, "notes": notes}


def _is_a_correct_kernel(candidate: Candidate) -> bool:
    return candidate.is_correct and (candidate.result["kernel_share"] or 0) >= _LEAST_KERNEL_SHARE


def _first(state: State, runtime: Runtime[Workshop]) -> str:
    return "reference" if runtime.context.order["reference"] == "model-written" else "plan"


def _after_planning(state: State, runtime: Runtime[Workshop]) -> str:
    return "tune" if state.get("trouble") else "approve_plan" if runtime.context.order["interactive"] else "write"


def _next_step(state: State, runtime: Runtime[Workshop]) -> str:
    if state.get("answer"):
        return "check"
    last = runtime.context.store.candidate(state["checked"][-1]) if state["checked"] else None
    is_done = last and _is_a_correct_kernel(last)
    if is_done or state.get("trouble") or state["attempts"] >= runtime.context.order["attempts"]:
        return "tune"
    return "fix" if last else "write"


def build_graph(checkpointer: Any) -> Any:
    graph = StateGraph(State, context_schema=Workshop)
    steps: list[Any] = [_reference, _approve_reference, _plan, _approve_plan, _write, _check, _fix, _tune]
    for step in steps:
        graph.add_node(step.__name__.lstrip("_"), step)
    graph.add_conditional_edges(START, _first, ["reference", "plan"])
    graph.add_edge("reference", "approve_reference")
    graph.add_edge("approve_reference", "plan")
    graph.add_conditional_edges("plan", _after_planning, ["approve_plan", "write", "tune"])
    graph.add_edge("approve_plan", "write")
    for name in ("write", "check", "fix"):
        graph.add_conditional_edges(name, _next_step, ["write", "check", "fix", "tune"])
    graph.add_edge("tune", END)
    return graph.compile(checkpointer)
