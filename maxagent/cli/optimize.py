from pathlib import Path
from typing import Annotated

import typer

import maxagent
from maxagent.cli import options
from maxagent.cli.llm_options import LlmOptions, chosen_llm, with_llm_options


@with_llm_options
def optimize(
    llm_options: LlmOptions,
    model: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that `migrate` wrote.")],
    target: options.Target = None,
    examples: options.Examples = None,
    example: options.Example = 1,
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
    import shlex

    from maxagent.cli import output
    from maxagent.evidence import describe_evidence
    from maxagent.leaderboard.terminal import plain

    with output.progress() as listener:
        result = maxagent.optimize(
            model,
            target=target,
            examples=examples,
            example=example,
            top=top,
            evaluations=evaluations,
            out=out,
            apply=apply,
            llm=chosen_llm(llm_options, no_llm),
            allow_unconfined=allow_unconfined,
            runs=runs,
            on_progress=listener,
        )
    lines = [f"{one.hot_spot}: {'kept' if one.is_kept else 'left out'}; {one.reason}" for one in result.attempts]
    if result.patch:
        evidence = describe_evidence(result.evidence, result.basis)
        lines.append(f"The forward pass is {result.speedup:.2f}× as fast ({evidence}); {'; '.join(result.checks)}.")
        command = shlex.join(["patch", "-p1", "--binary", "-d", str(model), "-i", str(result.patch.resolve())])
        lines.append(
            f"Wrote {result.patch}" + (", and applied it." if result.is_applied else f". Apply it with: {command}")
        )
    if as_json:
        output.print_json(result.to_json())
    else:
        output.show(
            *map(plain, lines), *[plain("No kernel speeds this model up, so there is no patch.")] * (not result.patch)
        )
    raise typer.Exit(0 if result.patch else 1)
