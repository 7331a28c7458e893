import collections
import statistics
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
            help="Built-ins' names, Python files, JAXBench folders or TOML job files; with --resume, a run's id.",
        ),
    ] = None,
    target: options.Target = None,
    start_from: Annotated[Path | None, typer.Option("--from", metavar="KERNEL.py", help="The seed kernel.")] = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    grad: options.Grad = False,
    time: Annotated[
        str | None, typer.Option("--time", metavar="8h", help="Start no evaluation after this long, per workload.")
    ] = None,
    evaluations: Annotated[
        int | None, typer.Option("--evaluations", metavar="N", help="The run's total; 40 if there is no other limit.")
    ] = None,
    stagnation: Annotated[
        int | None, typer.Option("--stagnation", metavar="N", help="Stop after N evaluations that gain less than 1%.")
    ] = None,
    confirm_time: Annotated[
        str | None,
        typer.Option("--confirm-time", metavar="10m", help="What the winner's check at the full shape may take."),
    ] = None,
    seed: Annotated[int | None, typer.Option("--seed", metavar="N", help="Seeds the search; 0 by default.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a run, or with the latest job.")] = False,
    ray_address: Annotated[
        str | None, typer.Option("--ray-address", metavar="HOST:PORT", help="Judge on this Ray cluster.")
    ] = None,
    timeout: options.Timeout = None,
    no_llm: options.NoLlm = False,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Breed variants of a kernel, and keep the fastest correct one."""
    from maxagent.cli import output
    from maxagent.evolve.budget import parse_duration

    names = names or []
    seconds, confirm_seconds = (None if text is None else parse_duration(text) for text in (time, confirm_time))
    limits = _given(evaluations=evaluations, seconds=seconds, stagnation=stagnation)
    settings = _given(target=target, start_from=start_from, shape=shape, dtype=dtype, grad=grad or None, seed=seed)
    settings |= _given(timeout=timeout, confirm_seconds=confirm_seconds)
    if resume and (len(names) > 1 or settings):
        raise InputError("A resumed run keeps its settings. Give only its id, --evaluations, --time and --stagnation.")
    if not resume and not names:
        raise InputError("No workload was given. Name one, as in `maxagent evolve matmul`, or pass --resume.")

    with output.progress() as listener:
        place = _given(ray_address=ray_address, allow_unconfined=allow_unconfined, runs=runs, on_progress=listener)
        if resume:
            run = names[0] if names else None
            llm = resumed_llm(maxagent.Llm.of_run(run, runs=runs), llm_options, no_llm)
            job = maxagent.resume_all(run, llm=llm, **limits, **place)
        else:
            job = maxagent.evolve_all(names, llm=chosen_llm(llm_options, no_llm), **settings, **limits, **place)
    is_single = len(job.runs) == 1 and not job.failures
    if as_json:
        output.print_json(job.runs[0].to_json() if is_single else job.to_json())
    else:
        for result in job.runs:
            _show(result, runs)
        if not is_single:
            _show_summary(job)
    raise typer.Exit(0 if all(result.best for result in job.runs) and not job.failures else 1)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _show(result: "maxagent.EvolveResult", runs: Path) -> None:
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import figures, plain, render_leaderboard
    from maxagent.runs.ranking import Tier

    board = maxagent.leaderboard(result.run, runs=runs)
    output.show(
        render_leaderboard(board, limit=5),
        plain(f"Stopped after {result.evaluations} evaluations: {result.stopped_because}."),
    )
    # A measured seed's time is from another minute than the winner's. The table gives their paired ratio instead.
    if result.seed.rank_key.tier != Tier.MEASURED:
        output.show(plain(f"Seed: {figures(result.seed.result)}"))
    output.show(*[plain(result.usage)] * bool(result.usage.calls))
    if result.best is None:
        output.show(
            plain("No candidate is both correct and unrejected. `maxagent leaderboard` gives each one's reason.", "red")
        )
        return
    output.show(plain(f"Best: {figures(result.best.result)}", "bold"), plain(f"      {result.best.path}"))
    other_basis = (rival for rival in board.candidates if rival.result["basis"] != result.best.result["basis"])
    if rival := next((rival for rival in other_basis if board.standings[rival.id].may_win), None):
        output.show(plain(f"Best of those ranked apart: {figures(rival.result)}"), plain(f"      {rival.path}"))
    output.show(*(plain(note, "yellow") for note in result.best.result["notes"]))
    if result.beats_baseline is False:
        margin = " by more than the noise" if (result.best.result["speedup"] or 0) > 1 else ""
        subject = "The winner does not" if rival else "No kernel"
        output.show(plain(f"{subject} beat plain JAX under jit{margin}.", "yellow"))


def _show_summary(job: "maxagent.JobResult") -> None:
    from maxagent.cli import output
    from maxagent.evidence import describe_evidence
    from maxagent.leaderboard.terminal import figures, plain

    winners = [result.best.result for result in job.runs if result.best]
    output.show(
        plain(f"\n{len(winners)} of {len(job.runs) + len(job.failures)} workloads have a correct kernel.", "bold")
    )
    for result in job.runs:
        output.show(plain(f"{result.workload}: {figures(result.best.result) if result.best else 'none was correct'}"))
    output.show(*(plain(reason, "red") for reason in job.failures.values()))
    by_evidence = collections.defaultdict(list)
    for winner in winners:
        if winner["speedup"]:
            by_evidence[describe_evidence(winner["evidence"], winner["basis"])].append(winner["speedup"])
    for evidence, speedups in by_evidence.items():
        mean = statistics.geometric_mean(speedups)
        output.show(plain(f"Geometric mean of {len(speedups)} speed-ups: {mean:.2f}× {evidence}", "bold"))
