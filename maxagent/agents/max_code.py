"""Max Code: scan, find examples, include libraries, observe, rewrite, propose, verify, repair, report, write."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypedDict

import langsmith
from langgraph.graph import END, START, StateGraph
from langgraph.runtime import Runtime

from maxagent import sandbox
from maxagent.agents import example_proposals, repair
from maxagent.agents.llm import Llm
from maxagent.agents.migration_ledger import Ledger
from maxagent.atomic_files import STATE_FOLDER, write_files
from maxagent.errors import InputError
from maxagent.migration import pipeline, support_library
from maxagent.migration.examples.finder import infer_examples, observe_command
from maxagent.migration.examples.recording import Examples, Recording, record, with_observations
from maxagent.migration.libraries.inclusion import with_excerpts, with_libraries
from maxagent.migration.output import parity_export, report_text
from maxagent.migration.output.report import MigrationResult, with_repairs
from maxagent.migration.project import checked_code
from maxagent.migration.project.destination import Destination, default_out, read_manifest
from maxagent.migration.project.tree import SourceTree, scan
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.repair import earlier_repairs
from maxagent.migration.repair.revision import Revision
from maxagent.migration.verify import training
from maxagent.migration.verify.verification import CaseResult, Verifier
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, MigrationRun, Store
from maxagent.runs.settings import MigrationSettings
from maxagent.tested_versions import REQUIREMENTS_FILE


@dataclass(frozen=True)
class Request:
    """`writes` is false when `out` is only to be checked. What is `known` is from the migration that wrote it."""

    source: Path
    out: Path
    scratch: Path
    on_progress: Listener
    examples: Path | None = None
    known_examples: Examples | None = None
    observe: str | None = None
    known_command: str | None = None
    verify: bool = True
    writes: bool = True
    force: bool = False
    ledger: Ledger | None = None  # Without one, no model is asked.
    include: Sequence[str] = ()
    runs: Path | None = None
    manifest: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of an `out` that is only checked.

    @property
    def trains_with(self) -> str | None:
        return self.observe or self.known_command


class State(TypedDict, total=False):
    tree: SourceTree
    destination: Destination | None
    examples: Examples | None
    recording: Recording
    by_rules: pipeline.Draft
    draft: pipeline.Draft
    checked: Path  # The folder with the draft's files. Until the last step, OUT is only read.
    edited: dict[str, str]  # What OUT holds, where that is checked in place of the draft.
    carried: list[earlier_repairs.SavedRepair]
    case_results: list[CaseResult]
    training_run: training.TrainingRun
    has_proposed: bool
    result: MigrationResult


def _scan(state: State, runtime: Runtime[Request]) -> State:
    request = runtime.context
    request.on_progress(Update(f"Reading {request.source}"))
    tree = with_libraries(scan(request.source), request.include)
    destination, carried = None, []
    if request.writes:
        destination = Destination(request.out, request.source, tree, request.force, request.examples)
        additions = _expected_additions(request, tree, destination)
        pipeline.require_free_names(tree, [path for path in additions if "/" not in path])
        destination.check(additions)
        carried = earlier_repairs.recorded(destination.manifest, request.out, tree, request.runs)
    nothing_yet: State = {"recording": Recording(request.scratch), "case_results": []}
    return {"tree": tree, "destination": destination, "carried": carried, **nothing_yet}


def _expected_additions(request: Request, tree: SourceTree, destination: Destination) -> list[str]:
    """What will be written beside the source's files, so that a refusal comes before the work."""
    paths = [*support_library.support_files(()), REQUIREMENTS_FILE, _report_path(tree)]
    if not request.examples:
        paths.append(EXAMPLES_FILE)
    if request.verify:
        tests = f"{parity_export.FOLDER}/"
        paths += [
            f"{tests}conftest.py",
            *(path for path in destination.manifest.get("files", ()) if path.startswith(tests)),
        ]
    return list(dict.fromkeys(paths))


def _report_path(tree: SourceTree) -> str:
    is_taken = report_text.REPORT_FILE in tree.other_files
    return f"{STATE_FOLDER}/{report_text.REPORT_FILE}" if is_taken else report_text.REPORT_FILE


def _find_examples(state: State, runtime: Runtime[Request]) -> State:
    request = runtime.context
    if request.examples:
        return {"examples": pipeline.read_examples(request.examples)}
    if request.observe is not None:
        request.on_progress(Update(f"Watching {request.observe}"))
        return _with_proposals(observe_command(state["tree"], request.observe, request.scratch), state, request)
    if request.known_examples:
        return {"examples": request.known_examples}
    request.on_progress(Update("Looking for ways to build and call each module"))
    return _with_proposals(infer_examples(state["tree"], request.scratch), state, request)


def _with_proposals(found: Examples | None, state: State, request: Request) -> State:
    """Those of the last migration, without which the repairs that they led to could not be verified again."""
    earlier = state["destination"].manifest.get("examples") if state["destination"] else None
    if earlier and not earlier["is_users"]:
        found = example_proposals.with_earlier(found, earlier["source"], state["tree"], request.scratch)
    return {"examples": found}


def _include(state: State, runtime: Runtime[Request]) -> State:
    request = runtime.context
    if not request.include:
        return {}
    request.on_progress(Update(f"Following the examples into {', '.join(request.include)}"))
    return {"tree": with_excerpts(state["tree"], state["examples"], request.scratch)}


def _observe(state: State, runtime: Runtime[Request]) -> State:
    runtime.context.on_progress(Update("Running the examples under PyTorch"))
    assert state["examples"] is not None
    folder = runtime.context.scratch / ("with_proposals" if state.get("has_proposed") else "recording")
    recording, command = record(state["tree"], state["examples"], folder), runtime.context.trains_with
    if command is None or not training.trains(state["tree"]):
        return {"recording": recording}
    runtime.context.on_progress(Update("Training under PyTorch"))
    training_run = state.get("training_run") or training.run_original(state["tree"], command, runtime.context.scratch)
    return {"recording": with_observations(recording, training_run.observations), "training_run": training_run}


def _rewrite(state: State, runtime: Runtime[Request]) -> State:
    request = runtime.context
    by_rules = pipeline.draft(state["tree"], state["examples"], state["recording"])
    if state["destination"] is None:
        edited = checked_code.read_edited(request.out, state["tree"], request.manifest.get("files", {}))
        return {"draft": by_rules, "checked": request.out, "edited": edited}
    draft, carried = earlier_repairs.applied(by_rules, state["tree"], state["carried"])
    state["destination"].check(draft.files)
    return {"by_rules": by_rules, "draft": draft, "carried": carried, "checked": _staged(draft, request)}


def _staged(draft: pipeline.Draft, request: Request) -> Path:
    folder = Path(tempfile.mkdtemp(dir=request.scratch), request.out.name)
    write_files(folder, draft.files)
    return folder


def _lacking_examples(state: State) -> dict[str, list[str]]:
    return example_proposals.without_examples(state["draft"].rewritten.classes, state["tree"], state["recording"])


def _propose(state: State, runtime: Runtime[Request]) -> State:
    request, missing = runtime.context, _lacking_examples(state)
    assert request.ledger is not None
    examples = example_proposals.proposed(
        state["examples"], missing, state["tree"], request.ledger.client(), request.scratch, request.on_progress
    )
    return {"examples": examples, "has_proposed": True}


def _verifier(state: State, request: Request) -> Verifier:
    examples, jax_examples = state["examples"], state["draft"].jax_examples
    assert examples is not None and jax_examples is not None
    return Verifier(state["tree"], state["checked"], examples, jax_examples, request.scratch, request.on_progress)


def _verify(state: State, runtime: Runtime[Request]) -> State:
    request = runtime.context
    case_results = _verifier(state, request).verify(state["recording"])
    if not state["carried"]:
        return {"case_results": case_results}
    revision = _revision({**state, "case_results": case_results}, request)
    revision, carried = earlier_repairs.reverified(revision, state["by_rules"], state["carried"])
    return {**_adopted(revision, request), "carried": carried}


def _adopted(revision: Revision, request: Request) -> State:
    return {"draft": revision.draft, "case_results": revision.case_results, "checked": _staged(revision.draft, request)}


def _revision(state: State, request: Request) -> Revision:
    return Revision(_verifier(state, request), state["recording"], state["draft"], state["case_results"])


def _repair(state: State, runtime: Runtime[Request]) -> State:
    request = runtime.context
    assert request.ledger is not None
    return _adopted(repair.repaired(_revision(state, request), request.ledger.client(), request.on_progress), request)


def _report(state: State, runtime: Runtime[Request]) -> State:
    request, tree, recording = runtime.context, state["tree"], state["recording"]
    if request.writes:
        saved = earlier_repairs.to_keep(state["draft"], tree, state["carried"])
    else:
        saved = earlier_repairs.found_in_edited(state["edited"], tree, request.manifest)
    repairs = [repair.credit for repair in saved if not repair.set_aside]
    draft = pipeline.without_gaps_in(state["draft"], repairs)
    why_unverified = (
        "no example runs it; add one with --examples" if request.verify else "verification was switched off"
    )
    result = pipeline.conclude(
        tree, request.out, state["checked"], draft, recording, state["case_results"], why_unverified
    )
    if request.verify and "training_run" in state:
        request.on_progress(Update("Training under JAX"))
        status = training.compare(tree, state["training_run"], state["checked"], request.scratch)
        result = dataclasses.replace(result, training=status)
    elif training.trains(tree):
        status = training.TrainingStatus(
            "unverified", "give its command to --observe" if request.verify else why_unverified
        )
        result = dataclasses.replace(result, training=status)
    notes = [
        *earlier_repairs.notes(saved),
        *earlier_repairs.doubts(state["carried"]),
        *(state["destination"].notes() if state["destination"] else ()),
    ]
    result = with_repairs(dataclasses.replace(result, notes=[*result.notes, *notes]), repairs)
    return {"result": request.ledger.added_to(result) if request.ledger else result, "carried": saved}


def _write(state: State, runtime: Runtime[Request]) -> State:
    request, tree, draft, destination = runtime.context, state["tree"], state["draft"], state["destination"]
    if destination is None:
        return {}
    request.on_progress(Update(f"Writing {request.out}"))
    tests = parity_export.parity_files(
        state["case_results"], state["recording"].folder, draft.jax_examples or "", tree.package
    )
    report = report_text.markdown(state["result"], has_tests=bool(tests))
    additions = {_report_path(tree): report.encode(), **tests, **earlier_repairs.set_aside_files(state["carried"])}
    draft = pipeline.with_support(draft, destination.support_in_use([*additions, *draft.files]))
    destination.write(
        additions | draft.files,
        # What `verify` needs to check this migration again, and the next one to build on it.
        examples=state["examples"] and vars(state["examples"]),
        command=request.trains_with,
        include=list(request.include),
        repairs=[vars(repair) for repair in state["carried"]],
    )
    return {}


def _after_finding(state: State) -> str:
    return "observe" if state["examples"] else "rewrite"


def _after_rewriting(state: State, runtime: Runtime[Request]) -> str:
    request = runtime.context
    may_propose = request.ledger and request.verify and not request.examples and not state.get("has_proposed")
    if may_propose and _lacking_examples(state):
        return "propose"
    return "verify" if request.verify and state["draft"].jax_examples else "report"


def _after_verifying(state: State, runtime: Runtime[Request]) -> str:
    return "repair" if runtime.context.ledger and _revision(state, runtime.context).next_failure(()) else "report"


def build_graph() -> Any:
    graph = StateGraph(State, context_schema=Request)
    for step in (_scan, _find_examples, _include, _observe, _rewrite, _propose, _verify, _repair, _report, _write):
        graph.add_node(step.__name__.lstrip("_"), step)
    graph.add_edge(START, "scan")
    graph.add_edge("scan", "find_examples")
    graph.add_edge("find_examples", "include")
    graph.add_conditional_edges("include", _after_finding, ["observe", "rewrite"])
    graph.add_edge("observe", "rewrite")
    graph.add_conditional_edges("rewrite", _after_rewriting, ["propose", "verify", "report"])
    graph.add_edge("propose", "include")
    graph.add_conditional_edges("verify", _after_verifying, ["repair", "report"])
    graph.add_edge("repair", "report")
    graph.add_edge("report", "write")
    graph.add_edge("write", END)
    return graph.compile()


def migrate(
    source: str | Path,
    out: str | Path | None = None,
    *,
    examples: str | Path | None = None,
    observe: str | None = None,
    include: Sequence[str] = (),
    verify: bool = True,
    force: bool = False,
    llm: Llm | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> MigrationResult:
    """Rewrite the folder or file `source` as Flax NNX in `out`, and verify each module against PyTorch.

    `examples` is a file whose `examples()` yields `(module, args, kwargs)`. Without one they are recorded from the
    command `observe`, or else inferred. What the models reach in the installed packages `include` is migrated too.
    An `llm` proposes missing examples and repairs what fails. Bad input raises `InputError`.
    """
    source, packages = Path(source), [include] if isinstance(include, str) else list(include)
    out = Path(out).resolve() if out else default_out(source)
    with sandbox.scratch_folder() as scratch:
        given = Path(examples) if examples else None
        folder = Path(runs) if _may_record(source, runs) else out / STATE_FOLDER
        ledger = Ledger(llm, folder, source, allow_unconfined, on_progress) if llm else None
        request = Request(source, out, scratch, on_progress, given, observe=observe, verify=verify, force=force)
        return _run(dataclasses.replace(request, ledger=ledger, include=packages), runs)


def verify(
    out: str | Path,
    *,
    examples: str | Path | None = None,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> MigrationResult:
    """Check `out` as it is now against the source that it was migrated from. Nothing in it is changed."""
    out = Path(out).resolve()
    manifest = read_manifest(out)
    if manifest is None:
        raise InputError(f"{out} holds no migration. Give the folder that `maxagent migrate` wrote.")
    source, known = Path(manifest["source"]), manifest["examples"] and Examples(**manifest["examples"])
    if not source.exists():
        raise InputError(f"{out} was migrated from {source}, which is gone. Put the original back there.")
    if known and not known.is_users and (out / EXAMPLES_FILE).exists():
        known = dataclasses.replace(known, source=pipeline.read_examples(out / EXAMPLES_FILE).source)
    with sandbox.scratch_folder() as scratch:
        given = Path(examples) if examples else None
        request = Request(source, out, scratch, on_progress, given, known, writes=False, manifest=manifest)
        earlier = {"known_command": manifest.get("command"), "include": manifest.get("include", ())}
        return _run(dataclasses.replace(request, **earlier), runs)


def run_graph(request: Request) -> State:
    # With tracing variables set for some other project, LangGraph would upload the user's source.
    with langsmith.tracing_context(enabled=False):
        state: State = build_graph().invoke({}, context=request)
    return state


def _may_record(source: Path, runs: str | Path) -> bool:
    """A store inside the source would change it."""
    return source.exists() and not Path(runs).resolve().is_relative_to(source.resolve())


def _run(request: Request, runs: str | Path) -> MigrationResult:
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(Store(runs)) if _may_record(request.source, runs) else None
        state = run_graph(dataclasses.replace(request, runs=store.folder if store else None))
        begun = request.ledger.close(state["result"]) if request.ledger else None
        if store:
            _record(store, begun, state, request)
    return state["result"]


def _record(store: Store, begun: MigrationRun | None, state: State, request: Request) -> None:
    tree, result = state["tree"], state["result"]
    code = checked_code.read(state["checked"], checked_code.originals(tree)) if request.writes else state["edited"]
    wanted = {*result.unrun_lines, *(module.file for module in result.modules)}
    has_tests = (request.out / parity_export.FOLDER).is_dir()
    settings: MigrationSettings = {
        "only_verifies": not request.writes,
        "tests": parity_export.FOLDER if has_tests else None,
        "finished": datetime.now(UTC).isoformat(),  # A run that was taken up again may end after a later one.
    }
    run = begun or store.add_migration_run(str(request.source.resolve()), {})
    store.add_migrated_files(run, checked_code.beside_originals(tree, code, wanted))
    store.update_settings(run, run.settings | settings)
    store.set_result(run, result.to_json())
