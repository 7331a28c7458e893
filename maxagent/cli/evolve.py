import functools
from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options
from maxagent.errors import InputError


def evolve(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="WORKLOAD...", help="Built-ins' names or Python files; with --resume, a run's id."),
    ] = None,
    target: options.Target = None,
    start_from: Annotated[Path | None, typer.Option("--from", metavar="KERNEL.py", help="The seed kernel.")] = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="8h", help="Start no evaluation after this long, per workload.")
    ] = None,
    evaluations: Annotated[
        int | None, typer.Option("--evaluations", metavar="N", help="The run's total; 40 unless --time is given.")
    ] = None,
    seed: Annotated[int | None, typer.Option("--seed", metavar="N", help="Seeds the search; 0 by default.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with a run, the latest by default.")] = False,
    timeout: options.Timeout = None,
    no_llm: options.NoLlm = False,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Breed variants of a kernel, and keep the fastest correct one."""
    from maxagent.cli import output
    from maxagent.evolve.budget import parse_duration
    from maxagent.judge import DEFAULT_TIMEOUT
    from maxagent.judge.targets import find_target
    from maxagent.kernels.workload import load_workload

    names = names or []
    if resume:
        if len(names) > 1 or any(value is not None for value in (target, start_from, shape, dtype, seed, timeout)):
            raise InputError("A resumed run keeps its settings. Give only its id, --evaluations and --time.")
        jobs = [functools.partial(maxagent.resume, names[0] if names else None)]
    elif names:
        for name in names:  # A typing mistake in the last one should not surface hours from now.
            load_workload(name, find_target(target).backend, shape, dtype)
        search = functools.partial(
            maxagent.evolve,
            target=target,
            start_from=start_from,
            shape=shape,
            dtype=dtype,
            seed=seed or 0,
            timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
        )
        jobs = [functools.partial(search, name) for name in names]
    else:
        raise InputError("No workload was given. Name one, as in `maxagent evolve matmul`, or pass --resume.")

    seconds = None if time is None else parse_duration(time)
    results = []
    for job in jobs:
        with output.progress() as listener:
            result = job(
                evaluations=evaluations,
                seconds=seconds,
                allow_unconfined=allow_unconfined,
                runs=runs,
                on_progress=listener,
            )
        results.append(result)
        if not as_json:
            _show(result, runs)
    if as_json:
        output.print_json(results[0].to_json() if len(results) == 1 else {"runs": [one.to_json() for one in results]})
    raise typer.Exit(0 if all(result.best for result in results) else 1)


def _show(result: "maxagent.EvolveResult", runs: Path) -> None:
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import figures, plain, render_leaderboard

    output.show(
        render_leaderboard(maxagent.leaderboard(result.run, runs=runs), limit=5),
        plain(f"Stopped after {result.evaluations} evaluations: {result.stopped_because}."),
        plain(f"Seed: {figures(result.seed.result)}"),
    )
    if result.best is None:
        output.show(plain("No candidate was correct. `maxagent leaderboard` gives each one's reason.", "red"))
        return
    output.show(plain(f"Best: {figures(result.best.result)}", "bold"), plain(f"      {result.best.path}"))
    output.show(*(plain(note, "yellow") for note in result.best.result["notes"]))
    if result.best.result["speedup"] <= 1:
        output.show(plain("No kernel beat plain JAX under jit.", "yellow"))
