"""Max Code: scan, find examples, observe, rewrite, verify, report."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import langsmith
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime

from maxagent import sandbox
from maxagent.migration import job, report_text
from maxagent.migration.destination import Destination, default_out
from maxagent.migration.recording import Examples, Recording, record
from maxagent.migration.report import MigrationResult
from maxagent.migration.tree import SourceTree, scan
from maxagent.migration.verification import Judged, Verifier
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Store


@dataclass(frozen=True)
class Request:
    source: Path
    out: Path
    examples: Path | None
    verify: bool
    force: bool
    scratch: Path
    on_progress: Listener


class State(TypedDict, total=False):
    tree: SourceTree
    destination: Destination
    examples: Examples | None
    recording: Recording
    draft: job.Draft
    judged: list[Judged]
    result: MigrationResult


def _scan(state: State, runtime: Runtime[Request]) -> State:
    request = runtime.context
    request.on_progress(Update(f"Reading {request.source}"))
    tree = scan(request.source)
    destination = Destination(request.out, tree, request.force)
    return {"tree": tree, "destination": destination, "recording": Recording(request.scratch), "judged": []}


def _find_examples(state: State, runtime: Runtime[Request]) -> State:
    return {"examples": job.read_examples(runtime.context.examples) if runtime.context.examples else None}


def _observe(state: State, runtime: Runtime[Request]) -> State:
    runtime.context.on_progress(Update("Running the examples under PyTorch"))
    assert state["examples"] is not None
    return {"recording": record(state["tree"], state["examples"], runtime.context.scratch / "recording")}


def _rewrite(state: State, runtime: Runtime[Request]) -> State:
    runtime.context.on_progress(Update(f"Rewriting into {state['destination'].out}"))
    draft = job.draft(state["tree"], state["examples"], state["recording"])
    state["destination"].write(draft.files)
    return {"draft": draft}


def _verify(state: State, runtime: Runtime[Request]) -> State:
    runtime.context.on_progress(Update("Running the migrated code under JAX, and comparing"))
    examples, jax_examples = state["examples"], state["draft"].jax_examples
    assert examples is not None and jax_examples is not None
    verifier = Verifier(state["tree"], state["destination"].out, examples, jax_examples, runtime.context.scratch)
    return {"judged": verifier.verify(state["recording"])}


def _report(state: State, runtime: Runtime[Request]) -> State:
    if not runtime.context.verify:
        why_unverified = "verification was switched off"
    else:
        why_unverified = (
            "no example builds it" if state["examples"] else "there are no examples; pass --examples FILE.py"
        )
    draft, destination = state["draft"], state["destination"]
    result = job.conclude(state["tree"], destination, draft, state["recording"], state["judged"], why_unverified)
    destination.write({report_text.REPORT_FILE: report_text.markdown(result).encode(), **draft.files})
    return {"result": result}


def _after_finding(state: State) -> str:
    return "observe" if state["examples"] else "rewrite"


def _after_rewriting(state: State, runtime: Runtime[Request]) -> str:
    return "verify" if runtime.context.verify and state["draft"].jax_examples else "report"


def build_graph() -> Any:
    graph = StateGraph(State, context_schema=Request)
    for step in (_scan, _find_examples, _observe, _rewrite, _verify, _report):
        graph.add_node(step.__name__.lstrip("_"), step)
    graph.add_edge(START, "scan")
    graph.add_edge("scan", "find_examples")
    graph.add_conditional_edges("find_examples", _after_finding, ["observe", "rewrite"])
    graph.add_edge("observe", "rewrite")
    graph.add_conditional_edges("rewrite", _after_rewriting, ["verify", "report"])
    graph.add_edge("verify", "report")
    graph.add_edge("report", END)
    return graph.compile()


def migrate(
    source: str | Path,
    out: str | Path | None = None,
    *,
    examples: str | Path | None = None,
    verify: bool = True,
    force: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> MigrationResult:
    """Rewrite the folder or file `source` as Flax NNX in `out`, and verify each module against PyTorch.

    `examples` is a file whose `examples()` yields `(module, args, kwargs)`. Bad input raises `InputError`.
    """
    source = Path(source)
    # A store inside the source would change it.
    is_recorded = not Path(runs).resolve().is_relative_to(source.resolve())
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Store(runs)) if is_recorded and source.exists() else None
        scratch = stack.enter_context(sandbox.scratch_folder())
        # With tracing variables set for some other project, LangGraph would upload the user's source.
        stack.enter_context(langsmith.tracing_context(enabled=False))
        request = Request(
            source,
            Path(out or default_out(source)),
            Path(examples) if examples else None,
            verify,
            force,
            scratch,
            on_progress,
        )
        result: MigrationResult = build_graph().invoke({}, context=request)["result"]
        if store:
            store.add_run(
                "migrate", str(source.resolve()), None, {"examples": examples and str(examples)}, result.to_json()
            )
    return result
