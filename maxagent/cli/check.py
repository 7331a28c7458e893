"""The command `maxagent check`."""

from typing import Annotated

import typer

import maxagent
from maxagent.cli import options


def check(
    workload: Annotated[
        str, typer.Argument(metavar="WORKLOAD", help="A built-in, a file, or 'module:function(bf16[8,128])'.")
    ],
    kernel: Annotated[
        str, typer.Argument(metavar="KERNEL", help="A file that defines workload(*inputs), or module:function.")
    ],
    target: options.Target = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    grad: options.Grad = False,
    skip_correctness: Annotated[
        bool, typer.Option("--skip-correctness", help="Give the speed figures alone, with the verdict `unverified`.")
    ] = False,
    full_shape: Annotated[
        bool, typer.Option("--full-shape", help="Interpret it at the full shape too, which may take minutes.")
    ] = False,
    no_cache: Annotated[
        bool, typer.Option("--no-cache", help="Judge it afresh, even if it was judged before.")
    ] = False,
    timeout: options.Timeout = None,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Judge one kernel: is it correct, and how fast is it?"""
    from maxagent.cli import output
    from maxagent.judge import DEFAULT_TIMEOUT
    from maxagent.leaderboard.terminal import render_result

    with output.progress() as listener:
        result = maxagent.check(
            workload,
            kernel,
            target=target,
            shape=shape,
            dtype=dtype,
            grad=grad,
            skip_correctness=skip_correctness,
            full_shape=full_shape,
            use_cache=not no_cache,
            timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
            allow_unconfined=allow_unconfined,
            runs=runs,
            on_progress=listener,
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(render_result(result.to_json()))
    # Only a correct kernel has figures, or one whose check the user chose to skip.
    raise typer.Exit(0 if result.roofline_ms is not None else 1)
