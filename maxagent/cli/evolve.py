"""The command `maxagent evolve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import maxagent
from maxagent.cli import options
from maxagent.cli.llm_options import LlmOptions, chosen_llm, resumed_llm, with_llm_options
from maxagent.errors import InputError


@with_llm_options
def evolve(
    llm_options: LlmOptions,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WORKLOAD...",
            help="Built-ins, Python files, functions, JAXBench folders or TOML job files; with --resume, a run's id.",
        ),
    ] = None,
    target: options.Target = None,
    start_from: Annotated[Path | None, typer.Option("--from", metavar="KERNEL.py", help="The seed kernel.")] = None,
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    grad: options.Grad = False,
    time: options.Time = None,
    evaluations: options.Evaluations = None,
    stagnation: options.Stagnation = None,
    confirm_time: options.ConfirmTime = None,
    seed: options.Seed = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a run, or with the latest job.")] = False,
    ray_address: options.RayAddress = None,
    timeout: options.Timeout = None,
    no_llm: options.NoLlm = False,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Breed variants of a kernel, and keep the fastest correct one."""
    from maxagent.cli import output
    from maxagent.cli.views.search import show_dispatch, show_job_summary, show_search
    from maxagent.evolve import parse_duration

    names = names or []
    seconds, confirm_seconds = (None if text is None else parse_duration(text) for text in (time, confirm_time))
    limits = _given(evaluations=evaluations, seconds=seconds, stagnation=stagnation)
    settings = _given(
        target=target, start_from=start_from, shape=shape or None, dtype=dtype, grad=grad or None, seed=seed
    )
    settings |= _given(timeout=timeout, confirm_seconds=confirm_seconds)
    if resume and (len(names) > 1 or settings):
        raise InputError("A resumed run keeps its settings. Give only its id, --evaluations, --time and --stagnation.")
    if not resume and not names:
        raise InputError("No workload was given. Name one, as in `maxagent evolve matmul`, or pass --resume.")

    with output.progress() as listener:
        common = _given(ray_address=ray_address, allow_unconfined=allow_unconfined, runs=runs, on_progress=listener)
        if resume:
            run = names[0] if names else None
            llm = resumed_llm(maxagent.Llm.of_run(run, runs=runs), llm_options, no_llm)
            job = maxagent.resume_all(run, llm=llm, **limits, **common)
        else:
            job = maxagent.evolve_all(names, llm=chosen_llm(llm_options, no_llm), **settings, **limits, **common)
    is_single = len(job.runs) == 1 and not job.failures
    if as_json:
        output.print_json(job.runs[0].to_json() if is_single else job.to_json())
    else:
        for result in job.runs:
            show_search(result, maxagent.leaderboard(result.run, runs=runs))
            show_dispatch(result)
        if not is_single:
            show_job_summary(job)
    all_have_winners = not job.failures and all(result.best for result in job.runs)
    raise typer.Exit(0 if all_have_winners else 1)


def _given(**options: Any) -> dict[str, Any]:
    """The options that the user gave, so that the others keep the function's or the job file's values."""
    return {name: value for name, value in options.items() if value is not None}
