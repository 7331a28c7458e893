"""The commands `maxagent kernel write`, `port`, `resume` and `explain`."""

import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import maxagent
from maxagent.cli import options
from maxagent.cli.llm_options import LlmOptions, chosen_llm, with_llm_options

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Write, port and explain kernels with a model.")

Attempts = Annotated[
    int, typer.Option("--attempts", metavar="N", help="How many answers may go into a correct kernel.")
]
Evaluations = Annotated[int, typer.Option("--evaluations", metavar="N", help="How many go into tuning it.")]
Interactive = Annotated[bool, typer.Option("--interactive", help="Stop for your approval, or edits, of the plan.")]


@app.command()
@with_llm_options
def write(
    llm_options: LlmOptions,
    workload: Annotated[
        str, typer.Argument(metavar="WORKLOAD", help="A built-in, a JAX workload or a PyTorch module.")
    ],
    target: options.Target = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    grad: options.Grad = False,
    attempts: Attempts = 6,
    evaluations: Evaluations = 12,
    interactive: Interactive = False,
    timeout: options.Timeout = None,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Have a model plan, write and fix a kernel, and then tune it."""
    _start(**locals())


@app.command()
@with_llm_options
def port(
    llm_options: LlmOptions,
    original: Annotated[Path, typer.Argument(metavar="SOURCE", help="A CUDA or Triton file.")],
    workload: Annotated[
        str | None,
        typer.Option("--reference", metavar="WORKLOAD", help="What to check against. Else a model writes it."),
    ] = None,
    target: options.Target = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    grad: options.Grad = False,
    attempts: Attempts = 6,
    evaluations: Evaluations = 12,
    interactive: Interactive = False,
    timeout: options.Timeout = None,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Port a CUDA or Triton kernel to Pallas."""
    _start(**locals())


@app.command()
@with_llm_options
def resume(
    llm_options: LlmOptions,
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="The latest by default.")] = None,
    approve: Annotated[bool, typer.Option("--approve", help="Accept the plan or reference that it waits on.")] = False,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Go on with a job that was stopped, or that waits for approval."""
    from maxagent.cli import output

    with output.progress() as listener:
        result = maxagent.resume_kernel(
            run,
            approve=approve,
            llm_changes=llm_options,
            allow_unconfined=allow_unconfined,
            runs=runs,
            on_progress=listener,
        )
    _finish(result, as_json, allow_unconfined, runs)


@app.command()
@with_llm_options
def explain(
    llm_options: LlmOptions,
    subject: Annotated[str, typer.Argument(metavar="WORKLOAD|CANDIDATE", help="A workload, or a candidate's id.")],
    kernel: Annotated[Path | None, typer.Argument(metavar="KERNEL.py", help="With a workload, the kernel.")] = None,
    target: options.Target = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    grad: options.Grad = False,
    no_llm: options.NoLlm = False,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Say why a kernel is wrong or slow, and what to try next. It needs no key."""
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import render_result

    llm = chosen_llm(llm_options, no_llm)
    with output.progress() as listener:
        result = maxagent.explain_kernel(
            subject,
            kernel,
            target=target,
            shape=shape,
            dtype=dtype,
            grad=grad,
            llm=llm,
            allow_unconfined=allow_unconfined,
            runs=runs,
            on_progress=listener,
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(render_result(result.candidate.result))
        output.say("\nNext steps", "bold")
        for step in result.next_steps:
            output.say(f"{step}\n")
        if result.commentary:
            output.say("The model's reading, which nothing has checked", "bold")
            output.say(result.commentary)
    raise typer.Exit(0 if result.candidate.is_correct else 1)


def _start(llm_options: LlmOptions, as_json: bool, timeout: float | None, **arguments: Any) -> None:
    """Run `write` or `port`. Their other parameters have the names of those of `write_kernel`."""
    from maxagent.cli import output

    if timeout is not None:
        arguments["timeout"] = timeout
    with output.progress() as listener:
        result = maxagent.write_kernel(llm=maxagent.Llm(**llm_options), on_progress=listener, **arguments)
    _finish(result, as_json, arguments["allow_unconfined"], arguments["runs"])


def _finish(result: "maxagent.KernelResult", as_json: bool, allow_unconfined: bool, runs: Path) -> NoReturn:
    """Ask for each approval that the job waits on, if a person is there to give it. Then print the result, and exit."""
    from maxagent.cli import output

    while result.review and not as_json and sys.stdin.isatty():
        output.say(result.review.read_text(encoding="utf-8", errors="replace"))
        if not typer.confirm(f"This is {result.review}, which you may edit first. Approve it?"):
            break
        with output.progress() as listener:
            result = maxagent.resume_kernel(
                result.run, approve=True, allow_unconfined=allow_unconfined, runs=runs, on_progress=listener
            )
    if as_json:
        output.print_json(result.to_json())
    else:
        _show(result)
    raise typer.Exit(0 if result.status == "done" else 1)


def _show(result: "maxagent.KernelResult") -> None:
    from maxagent.cli import output
    from maxagent.leaderboard.terminal import render_result

    if best := result.best:
        output.show(render_result(best.result))
        output.say(f"{best.path} ({best.operator})", "bold")
    elif result.review:
        command = f"maxagent kernel resume {result.run} --approve"
        output.say(f"Read {result.review}, edit it if need be, and run `{command}`.", "bold")
    else:
        output.say("No kernel was correct. `maxagent leaderboard` gives each one's reason.", "red")
    for note in result.notes:
        output.say(note, "yellow")
    output.say(result.usage)
