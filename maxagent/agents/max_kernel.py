"""`maxagent kernel write`, `port` and `resume` as functions."""

import contextlib
import dataclasses
import functools
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import langsmith
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from maxagent import sandbox
from maxagent.agents import torch_workload
from maxagent.agents.kernel_graph import REFERENCE_FILE, ApprovalRequest, KernelJobState, build_graph, initial_state
from maxagent.agents.kernel_job import KernelJobContext
from maxagent.agents.llm import Llm
from maxagent.agents.models.settings import HOW_TO_GET_A_MODEL, has_gemini
from maxagent.errors import InputError
from maxagent.evolve import Plan, settings_of, stopping_at_a_full_disk
from maxagent.judge import DEFAULT_TIMEOUT, find_target
from maxagent.kernels.dtypes import usual_dtype
from maxagent.kernels.workload import Workload, load_workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Candidate, SearchRun, Store, Usage
from maxagent.runs.settings import KernelJobSettings, ReferenceOrigin
from maxagent.source_files import encode_source, read_source, read_text

_CHECKPOINTS = "graph.db"
_MOST_ATTEMPTS = 100
_LONGEST_ORIGINAL = 200_000  # Characters.

KernelJobStatus = Literal["done", "no-kernel", "needs-approval"]


@dataclass(frozen=True)
class KernelResult:
    """Where a `maxagent kernel` job stands.

    With the status `needs-approval`, `review` is the file to read, perhaps edit, and approve.
    """

    run: str
    status: KernelJobStatus
    reference: ReferenceOrigin
    best: Candidate | None
    review: Path | None
    attempts: int
    usage: Usage
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        best = self.best.to_json() if self.best else None
        review = str(self.review) if self.review else None
        return {**vars(self), "best": best, "review": review, "usage": vars(self.usage)}


def write_kernel(
    workload: str | Path | None,
    *,
    original: str | Path | None = None,
    llm: Llm | None = None,
    target: str | None = None,
    shape: str | None = None,
    dtype: str | None = None,
    grad: bool = False,
    attempts: int = 6,
    evaluations: int = 12,
    interactive: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> KernelResult:
    """Have a model write a kernel for a built-in, a JAX workload or a PyTorch module, and then tune it.

    It gets `attempts` answers to become correct, and the tuner `evaluations`. `llm` is by default `Llm()`.
    """
    llm = llm or Llm()
    chosen_target, dtype = find_target(target), usual_dtype(dtype)
    if not llm.endpoint and not has_gemini():
        raise InputError(f"This needs a model. {HOW_TO_GET_A_MODEL}. Without one, `maxagent evolve` drafts by rule.")
    if not 0 < attempts <= _MOST_ATTEMPTS or evaluations < 0:
        raise InputError(f"Give --attempts from 1 to {_MOST_ATTEMPTS}, and --evaluations of 0 or more.")
    if workload is None and original is None:
        raise InputError("No workload was given. Name one, as in `maxagent kernel write matmul`.")
    sandbox.require_confinement(allow_unconfined)

    original_text = None if original is None else read_text(Path(original), "kernel", _LONGEST_ORIGINAL)
    plan = Plan.model_validate(
        {"name": workload or original, "shape": shape, "dtype": dtype, "grad": grad, "timeout": timeout}
    )
    origin: ReferenceOrigin
    if workload is None:  # The graph fills in the source, once the model has written it and the user has approved it.
        loaded, origin = Workload(str(original), source="", dtype=dtype, grad=grad), "model-written"
    else:
        loaded, origin = _load_reference(plan, shape, chosen_target.backend, on_progress)
    job_settings = KernelJobSettings(
        original=original_text, reference=origin, interactive=interactive, attempts=attempts, evaluations=evaluations
    )
    with stopping_at_a_full_disk(), Store(runs) as store:
        settings = settings_of(plan, loaded, llm) | {"kernel": job_settings}
        run = store.add_search_run(loaded.name, chosen_target.name, settings)
        return _advance(KernelJobContext(store, run, allow_unconfined, on_progress), approve=False)


def port_kernel(source: str | Path, *, reference: str | Path | None = None, **options: Any) -> KernelResult:
    """Port a CUDA or Triton file. Without a `reference` the model writes one, and the job stops for its approval.

    `options` are those of `write_kernel`.
    """
    return write_kernel(reference, original=source, **options)


def resume_kernel(
    run: str | None = None,
    *,
    approve: bool = False,
    llm_changes: dict[str, Any] | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> KernelResult:
    """Go on with a job, the latest by default. `approve` accepts the file that it waits on, as that is now.

    `llm_changes` replace fields of the job's `Llm`.
    """
    sandbox.require_confinement(allow_unconfined)
    with stopping_at_a_full_disk(), Store(runs, create=False) as store:
        searches = [store.search_run(run)] if run is not None else store.search_runs()
        job_run = next((search for search in searches if "kernel" in search.settings), None)
        if job_run is None:
            raise InputError("That is no job of `maxagent kernel`. For a search, use `maxagent evolve --resume`.")
        llm = dataclasses.replace(Llm.of_kernel_job(job_run), **(llm_changes or {}))
        job_run = store.update_settings(job_run, job_run.settings | {"llm": llm.to_json()})
        return _advance(KernelJobContext(store, job_run, allow_unconfined, on_progress), approve)


def _load_reference(
    plan: Plan, shape: str | Mapping[str, int] | None, backend: str, on_progress: Listener
) -> tuple[Workload, ReferenceOrigin]:
    """Load the workload that the user named. A PyTorch module is migrated first."""
    path = Path(plan.workload)
    if path.suffix == ".py" and torch_workload.is_torch_module(source := read_source(path, "workload")):
        if shape:
            raise InputError("--shape is for built-in workloads. Change the sizes in the file.")
        migrated = torch_workload.workload_source(path, source, on_progress)
        return Workload(str(path), migrated, dtype=plan.dtype, grad=plan.grad), "migrated"
    return load_workload(plan.workload, backend, shape, plan.dtype, grad=plan.grad), "given"


def _advance(job: KernelJobContext, approve: bool) -> KernelResult:
    """Run the graph to its end, or to the next thing that needs approval."""
    run, folder = job.run, job.store.folder / job.run.id
    job.on_progress(Update(f"Run {run.id}: {run.subject} for {run.target}", notable=True))
    with (
        job.store.claimed(run, "graph"),
        # With tracing variables set for some other project, LangGraph would upload the user's source.
        langsmith.tracing_context(enabled=False),
        contextlib.closing(job),
        _checkpoints(folder / _CHECKPOINTS) as checkpointer,
    ):
        graph = build_graph(checkpointer)
        config = {"configurable": {"thread_id": run.id}, "recursion_limit": 3 * _MOST_ATTEMPTS}
        # With any other durability, a node that had ended may run again after a kill.
        invoke = functools.partial(graph.invoke, config=config, context=job, durability="sync")
        before = graph.get_state(config)
        if not before.values:
            invoke(initial_state())
        elif not before.interrupts:
            invoke(None)  # It goes on from its last checkpoint.
        elif approve:
            file = _file_for_review(folder, before.interrupts[0].value)
            invoke(Command(resume=_read_approved(file, job)))
        after = graph.get_state(config)
    review = _file_for_review(folder, after.interrupts[0].value) if after.interrupts else None
    return _result(job.store, run, after.values, review)


@contextlib.contextmanager
def _checkpoints(file: Path) -> Iterator[SqliteSaver]:
    """Open a job's checkpoints, with a rollback journal.

    LangGraph's own choice, a write-ahead log, needs shared memory, which network file systems lack.
    """
    with contextlib.ExitStack() as stack:
        try:
            saver = stack.enter_context(SqliteSaver.from_conn_string(str(file)))
            saver.conn.execute("PRAGMA locking_mode=EXCLUSIVE")  # Under it, even `setup` does without shared memory.
            saver.setup()
            saver.conn.executescript("PRAGMA journal_mode=DELETE; PRAGMA locking_mode=NORMAL")
            next(saver.list(None, limit=1), None)  # A damaged file may show only when it is read.
        except sqlite3.Error as error:  # The store would take it for a failure of its own database.
            raise InputError(
                f"Cannot use the job's checkpoints in {file} ({error}). Restore that file, or delete it to go through "
                "the job again with the answers that it has."
            ) from None
        yield saver


def _file_for_review(folder: Path, request: ApprovalRequest) -> Path:
    """The file that the user is to approve. It is written only once, since they may have edited it."""
    file = folder / request["file"]
    if not file.exists():
        text = request["text"].rstrip() + "\n"
        file.write_bytes(encode_source(text) if file.suffix == ".py" else text.encode())
    return file


def _read_approved(file: Path, job: KernelJobContext) -> str:
    text = read_text(file, "file to approve", _LONGEST_ORIGINAL)
    if file.name == REFERENCE_FILE:
        text = read_source(file, "file to approve")  # Python source may declare an encoding of its own.
        job.judge_for(text)  # An edit that broke it must be found while it can still be undone.
    return text


def _result(store: Store, run: SearchRun, state: KernelJobState, review: Path | None) -> KernelResult:
    has_ended = "best" in state
    best = store.best_candidate(run) if has_ended else None  # A review may have changed it since.
    origin, notes = run.settings["kernel"]["reference"], list(state.get("notes", []))
    if origin == "model-written":
        notes.append(
            f"A model wrote the reference, {store.folder / run.id / REFERENCE_FILE}. Verdicts hold against that, "
            "and nothing has compared it with the original kernel."
        )
    status: KernelJobStatus = "done" if best else "no-kernel"
    if review:
        status = "needs-approval"
    return KernelResult(run.id, status, origin, best, review, state["attempts"], store.calls.usage([run]), notes)
