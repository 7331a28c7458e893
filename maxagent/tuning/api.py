"""`maxagent tune` as a function."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from maxagent import sandbox
from maxagent.errors import InputError
from maxagent.evolve import EvolveResult, Plan, Runner, settings_of, stopping_at_a_full_disk
from maxagent.judge import (
    DEFAULT_TIMEOUT,
    FULL_SHAPE_SECONDS,
    Target,
    find_target,
    open_judge,
    require_jax_reference,
)
from maxagent.kernels.functions.calls import FunctionCall, names_function, parse_call
from maxagent.kernels.functions.sources import Invocation, kernel_source
from maxagent.kernels.imports.homes import project_of
from maxagent.kernels.imports.record import without_record
from maxagent.kernels.workload import Workload, function_workload, load_workload
from maxagent.progress import Listener, Update, ignore
from maxagent.runs import DEFAULT_FOLDER, Store
from maxagent.runs.settings import StoredTuning
from maxagent.tuning.changes import Change, change_for
from maxagent.tuning.choices import NamedKnobs, parse_knobs
from maxagent.tuning.discovery import Discovery
from maxagent.tuning.literals import LiteralFinder
from maxagent.tuning.thin_kernel import ThinKernel


@dataclasses.dataclass(frozen=True)
class TuneResult:
    """The `search`, whose seed is the kernel at its defaults, and the `change` that gives its winner, if it has one."""

    search: EvolveResult
    knobs: dict[str, list[Any]]
    change: Change | None

    def to_json(self) -> dict[str, Any]:
        return self.search.to_json() | {"knobs": self.knobs, "change": self.change and vars(self.change)}


def tune(
    kernel: str,
    *,
    reference: str | Path | None = None,
    knobs: Sequence[str] = (),
    target: str | None = None,
    shape: str | Mapping[str, int] | None = None,
    dtype: str | None = None,
    grad: bool = False,
    evaluations: int | None = None,
    seconds: float | None = None,
    stagnation: int | None = None,
    confirm_seconds: float = FULL_SHAPE_SECONDS,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    ray_address: str | None = None,
    allow_unconfined: bool = False,
    runs: str | Path = DEFAULT_FOLDER,
    on_progress: Listener = ignore,
) -> TuneResult:
    """Search for better block sizes of a function, as in `"package.module:function(bf16[8, 4096, 128])"`.

    `reference` is another function, or a workload, which then gives the inputs too. Without one, the kernel at its
    defaults is the reference. Each of `knobs` is as in `"block_q=128,256"`. The other options are those of `evolve`.
    """
    chosen = find_target(target)
    if chosen.language != "JAX" or not (chosen.gives_times or ray_address):
        raise InputError(f"Pallas kernels cannot be timed for {chosen.name} here. Give --target cpu or a TPU.")
    call, named = parse_call(kernel), parse_knobs(knobs)
    workload, invocation = _workload_for(call, reference, named, chosen, shape, dtype, grad)
    limits = {"evaluations": evaluations, "seconds": seconds, "stagnation": stagnation, "timeout": timeout}
    plan = Plan.model_validate({"workload": call.name, "confirm_seconds": confirm_seconds, "seed": seed, **limits})
    settings = settings_of(plan, workload, None)
    sandbox.require_confinement(allow_unconfined)

    with stopping_at_a_full_disk(), Store(runs) as store:
        on_progress(Update(f"Looking for the knobs of {call.name}"))
        with open_judge(workload, chosen, timeout) as judge:
            thin = Discovery(call, invocation, named, judge).thin_kernel()
        tuning = _record(call, invocation, thin, has_reference=reference is not None)
        for name, knob in thin.knobs.items():
            place = knob.literal.place
            where = f"the argument {place.file}" if knob.is_argument else f"{place.file}, line {place.line}"
            on_progress(Update(f"{name} = {knob.literal.value!r} in {where}: {knob.choices}", notable=True))

        settings |= {"seed_source": thin.source, "ray_address": ray_address, "tuning": tuning}
        run = store.add_search_run(call.name, chosen.name, settings)
        with contextlib.closing(Runner(store, ray_address, allow_unconfined, on_progress, ())) as runner:
            search = runner.finish(run)
    choices = {name: knob.choices for name, knob in thin.knobs.items()}
    return TuneResult(search, choices, change_for(run, search.best) if search.best else None)


def _workload_for(
    call: FunctionCall,
    reference: str | Path | None,
    named: NamedKnobs,
    target: Target,
    shape: str | Mapping[str, int] | None,
    dtype: str | None,
    grad: bool,
) -> tuple[Workload, Invocation]:
    """The workload, and how its inputs are passed to the kernel."""
    if reference is not None and not names_function(reference):
        workload = load_workload(reference, target.backend, shape, dtype, grad=grad)
        require_jax_reference(workload)
        return workload, Invocation.of_file(workload.source).adapted_to(call)
    invocation = Invocation.of_example(call)
    if reference is None:
        return function_workload(call, call, invocation, shape, dtype, grad=grad), invocation
    other = parse_call(reference)
    for_the_reference = invocation.without(_keywords_of_knobs(invocation, named)).adapted_to(other)
    return function_workload(call, other, for_the_reference, shape, dtype, grad=grad), invocation


def _keywords_of_knobs(invocation: Invocation, named: NamedKnobs) -> set[str | None]:
    """The keywords that pass block sizes, which a reference does not take. It may well need one that is held."""
    keywords: set[str | None] = set()
    for argument in invocation.arguments:
        literals = LiteralFinder("", named).in_argument(argument.keyword, argument.code) if argument.keyword else []
        if any(named.get(literal.label) != [literal.value] for literal in literals):
            keywords.add(argument.keyword)
    return keywords


def _record(call: FunctionCall, invocation: Invocation, thin: ThinKernel, *, has_reference: bool) -> StoredTuning:
    return StoredTuning(
        plain_call=without_record(kernel_source(call, invocation)),
        has_reference=has_reference,
        paths={file: str(path) for file, path in thin.paths.items()},
        roots={file: str(_root_of(path)) for file, path in thin.paths.items()},
    )


def _root_of(file: Path) -> Path:
    """The folder in which a patch of this file is applied."""
    return project_of(file) or (Path.cwd() if file.is_relative_to(Path.cwd()) else file.parent)
