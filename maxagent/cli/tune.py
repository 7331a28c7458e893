"""The command `maxagent tune`."""

from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def tune(
    kernel: Annotated[
        str, typer.Argument(metavar="KERNEL", help="A function and its inputs: 'module:function(bf16[8,4096,128])'.")
    ],
    reference: Annotated[
        str | None,
        typer.Option("--reference", metavar="REF", help="What it must equal: module:function, or a workload."),
    ] = None,
    knobs: Annotated[
        list[str] | None,
        typer.Option("--knob", metavar="NAME=A,B", help="Name a knob, or give its choices. It may be repeated."),
    ] = None,
    target: options.Target = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    grad: options.Grad = False,
    time: options.Time = None,
    evaluations: options.Evaluations = None,
    stagnation: options.Stagnation = None,
    confirm_time: options.ConfirmTime = None,
    seed: options.Seed = None,
    ray_address: options.RayAddress = None,
    timeout: options.Timeout = None,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Tune the block sizes of an existing kernel, without editing it."""
    from maxagent.cli import output
    from maxagent.cli.views.search import show_search
    from maxagent.cli.views.tuning import show_change
    from maxagent.evolve import parse_duration
    from maxagent.judge import DEFAULT_TIMEOUT, FULL_SHAPE_SECONDS

    with output.progress() as listener:
        result = maxagent.tune(
            kernel,
            reference=reference,
            knobs=knobs or (),
            target=target,
            shape=shape,
            dtype=dtype,
            grad=grad,
            evaluations=evaluations,
            seconds=None if time is None else parse_duration(time),
            stagnation=stagnation,
            confirm_seconds=FULL_SHAPE_SECONDS if confirm_time is None else parse_duration(confirm_time),
            seed=seed or 0,
            timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
            ray_address=ray_address,
            allow_unconfined=allow_unconfined,
            runs=runs,
            on_progress=listener,
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        show_search(result.search, maxagent.leaderboard(result.search.run, runs=runs))
        show_change(result, runs)
    raise typer.Exit(0 if result.search.best else 1)
