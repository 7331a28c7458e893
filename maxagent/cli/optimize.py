"""The command `maxagent optimize`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options
from maxagent.cli.llm_options import LlmOptions, chosen_llm, with_llm_options
from maxagent.evidence import describe_evidence


@with_llm_options
def optimize(
    llm_options: LlmOptions,
    model: Annotated[Path, typer.Argument(metavar="OUT", help="A folder with a model in JAX, migrated or not.")],
    target: options.Target = None,
    examples: options.Examples = None,
    example: options.Example = 1,
    train: Annotated[bool, typer.Option("--train", help="Speed up the training step, with backward kernels.")] = False,
    top: Annotated[int, typer.Option("--top", metavar="N", help="How many hot spots to work on.")] = 2,
    evaluations: Annotated[int, typer.Option("--evaluations", metavar="N", help="For each hot spot.")] = 12,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="OUT.patch, here, by default.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Also apply the patch to OUT.")] = False,
    no_llm: options.NoLlm = False,
    allow_unconfined: options.AllowUnconfined = False,
    runs: options.Runs = options.DEFAULT_RUNS,
    as_json: options.Json = False,
) -> None:
    """Evolve kernels for a model's hot spots, and write a patch that calls those which speed it up."""
    from maxagent.cli import output

    with output.progress() as listener:
        result = maxagent.optimize(
            model,
            target=target,
            examples=examples,
            example=example,
            train=train,
            top=top,
            evaluations=evaluations,
            out=out,
            apply=apply,
            llm=chosen_llm(llm_options, no_llm),
            allow_unconfined=allow_unconfined,
            runs=runs,
            on_progress=listener,
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        _show(result, model)
    raise typer.Exit(0 if result.patch else 1)


def _show(result: "maxagent.OptimizeResult", model: Path) -> None:
    from maxagent.cli import output

    for attempt in result.attempts:
        fate = f"kept, for {attempt.sizes}" if attempt.is_kept else "left out"
        output.say(f"{attempt.hot_spot}: {fate}; {attempt.reason}")
    if not result.patch:
        output.say("No kernel speeds this model up, so there is no patch.")
        return
    evidence = describe_evidence(result.evidence, result.basis)
    timed = "training step" if result.profile.train else "forward pass"
    output.say(f"The {timed} is {result.speedup:.2f}× as fast ({evidence}); {'; '.join(result.checks)}.")
    if result.is_applied:
        output.say(f"Wrote {result.patch}, and applied it.")
    else:
        command = shlex.join(["patch", "-p1", "--binary", "-d", str(model), "-i", str(result.patch.resolve())])
        output.say(f"Wrote {result.patch}. Apply it with: {command}")
