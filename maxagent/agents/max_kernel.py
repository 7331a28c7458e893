"""`maxagent kernel write`, `port` and `resume` as functions."""

import contextlib
import dataclasses
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import langsmith
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from maxagent import sandbox
from maxagent.agents import torch_workload
from maxagent.agents.kernel_graph import REFERENCE_FILE, Workshop, build_graph
from maxagent.agents.llm import Llm
from maxagent.agents.models.settings import HOW_TO_GET_A_MODEL, has_gemini
from maxagent.errors import InputError
from maxagent.evolve.job import settings_of
from maxagent.evolve.plan import Plan
from maxagent.evolve.runner import stopping_at_a_full_disk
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


@dataclass(frozen=True)
class KernelResult:
    """With the status `needs-approval`, `review` is the file to read, perhaps edit, and approve."""

    run: str
    status: Literal["done", "no-kernel", "needs-approval"]
    reference: ReferenceOrigin
    best: Candidate | None
    review: Path | None
    attempts: int
    usage: Usage
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        review = self.review and str(self.review)
        return {**vars(self), "best": self.best and self.best.to_json(), "review": review, "usage": vars(self.usage)}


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
    llm, chosen, dtype = llm or Llm(), find_target(target), usual_dtype(dtype)
    if not llm.endpoint and not has_gemini():
        raise InputError(f"This needs a model. {HOW_TO_GET_A_MODEL}. Without one, `maxagent evolve` drafts by rule.")
    if not 0 < attempts <= _MOST_ATTEMPTS or evaluations < 0:
        raise InputError(f"Give --attempts from 1 to {_MOST_ATTEMPTS}, and --evaluations of 0 or more.")
    if workload is None and original is None:
        raise InputError("No workload was given. Name one, as in `maxagent kernel write matmul`.")
    sandbox.require_confinement(allow_unconfined)
    text = None if original is None else read_text(Path(original), "kernel", _LONGEST_ORIGINAL)
    plan = Plan.model_validate(
        {"name": workload or original, "shape": shape, "dtype": dtype, "grad": grad, "timeout": timeout}
    )
    reference: ReferenceOrigin
    loaded, reference = Workload(str(original), "", {}, dtype, None, grad), "model-written"
    if workload is not None:
        loaded, reference = _loaded(plan, chosen.backend, on_progress)
    order = KernelJobSettings(
        original=text, reference=reference, interactive=interactive, attempts=attempts, evaluations=evaluations
    )
    with stopping_at_a_full_disk(), Store(runs) as store:
        run = store.add_search_run(loaded.name, chosen.name, settings_of(plan, loaded, llm) | {"kernel": order})
        return _advance(Workshop(store, run, allow_unconfined, on_progress), approve=False)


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
        candidates = [store.search_run(run)] if run is not None else store.search_runs()
        if (found := next((one for one in candidates if "kernel" in one.settings), None)) is None:
            raise InputError("That is no job of `maxagent kernel`. For a search, use `maxagent evolve --resume`.")
        llm = dataclasses.replace(Llm.of_kernel_job(found), **(llm_changes or {}))
        found = store.update_settings(found, found.settings | {"llm": llm.to_json()})
        return _advance(Workshop(store, found, allow_unconfined, on_progress), approve)


def _loaded(plan: Plan, backend: str, on_progress: Listener) -> tuple[Workload, ReferenceOrigin]:
    path = Path(plan.workload)
    if path.suffix == ".py" and torch_workload.is_torch_module(source := read_source(path, "workload")):
        if plan.shape:
            raise InputError("--shape is for built-in workloads. Change the sizes in the file.")
        source = torch_workload.workload_source(path, source, on_progress)
        return Workload(str(path), source, {}, plan.dtype, None, plan.grad), "migrated"
    return load_workload(plan.workload, backend, plan.shape, plan.dtype, grad=plan.grad), "given"


def _advance(shop: Workshop, approve: bool) -> KernelResult:
    """To the end, or to the next thing that needs approval."""
    run, folder = shop.run, shop.store.folder / shop.run.id
    shop.on_progress(Update(f"Run {run.id}: {run.subject} for {run.target}", notable=True))
    with contextlib.ExitStack() as stack:
        stack.enter_context(shop.store.claimed(run, "graph"))
        stack.enter_context(langsmith.tracing_context(enabled=False))
        stack.enter_context(shop.cleanup)
        graph = build_graph(stack.enter_context(_checkpoints(folder / _CHECKPOINTS)))
        config = {"configurable": {"thread_id": run.id}, "recursion_limit": 3 * _MOST_ATTEMPTS}
        before = graph.get_state(config)
        step: Any = None if before.values else {"attempts": 0, "checked": [], "complaint": None}
        if before.interrupts and approve:
            step = Command(resume=_approved(_for_review(folder, before.interrupts[0].value), shop))
        if step or not before.interrupts:
            # With any other durability, a node that had ended may run again after a kill.
            graph.invoke(step, config, context=shop, durability="sync")
        after = graph.get_state(config)
    review = _for_review(folder, after.interrupts[0].value) if after.interrupts else None
    return _result(shop.store, run, after.values, review)


@contextlib.contextmanager
def _checkpoints(file: Path) -> Iterator[SqliteSaver]:
    """With a rollback journal. LangGraph's write-ahead log needs shared memory, which network file systems lack."""
    with contextlib.ExitStack() as stack:
        try:
            saver = stack.enter_context(SqliteSaver.from_conn_string(str(file)))
            saver.conn.execute("PRAGMA locking_mode=EXCLUSIVE")  # Under it, even `setup` does without shared memory.
            saver.setup()
            saver.conn.executescript("PRAGMA journal_mode=DELETE; PRAGMA locking_mode=NORMAL")
            next(saver.list(None, limit=1), None)
        except sqlite3.Error as error:  # The store would take it for a failure of its own database.
            raise InputError(
                f"Cannot use the job's checkpoints in {file} ({error}). Restore that file, or delete it to go through "
                "the job again with the answers that it has."
            ) from None
        yield saver


def _for_review(folder: Path, request: dict[str, str]) -> Path:
    if not (file := folder / request["file"]).exists():
        text = request["text"].rstrip() + "\n"
        file.write_bytes(encode_source(text) if file.suffix == ".py" else text.encode())
    return file


def _approved(file: Path, shop: Workshop) -> str:
    text = read_text(file, "file to approve", _LONGEST_ORIGINAL)
    if file.name == REFERENCE_FILE:  # An edit that broke it must be found while it can still be undone.
        shop.judge_for(text := read_source(file, "file to approve"))
    return text


def _result(store: Store, run: SearchRun, state: dict[str, Any], review: Path | None) -> KernelResult:
    best = store.best_candidate(run) if "best" in state else None  # A review may have changed it since.
    reference, notes = run.settings["kernel"]["reference"], list(state.get("notes", []))
    if reference == "model-written":
        notes.append(
            f"A model wrote the reference, {store.folder / run.id / REFERENCE_FILE}. Verdicts hold against that, "
            "and nothing has compared it with the original kernel."
        )
    result = KernelResult(run.id, "done", reference, best, review, state["attempts"], store.calls.usage([run]), notes)
    return dataclasses.replace(result, status="needs-approval" if review else "done" if best else "no-kernel")
