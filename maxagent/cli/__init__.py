"""The command line. Each command has a file, which parses its options, calls one public function and prints.

Commands import their work inside their bodies, so that `--help` stays quick. Their docstrings are their help.
"""

import gc
import signal
import sys
import traceback
from typing import Annotated

import typer

import maxagent
from maxagent.cli import (
    calls,
    catalogue,
    check,
    diff,
    doctor,
    evolve,
    export,
    kernel,
    leaderboard,
    maxtext,
    mcp,
    measure,
    migrate,
    optimize,
    plan,
    profile,
    recipe,
    review,
    tune,
    verify,
    weights,
)
from maxagent.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    migrate.migrate,
    verify.verify,
    weights.weights,
    recipe.recipe,
    maxtext.maxtext,
    plan.plan,
    check.check,
    evolve.evolve,
    tune.tune,
    profile.profile,
    optimize.optimize,
    leaderboard.leaderboard,
    diff.diff,
    review.review,
    measure.measure,
    export.export,
    calls.calls,
    mcp.mcp,
    catalogue.workloads,
    catalogue.targets,
    doctor.doctor,
):
    app.command()(command)
app.add_typer(kernel.app, name="kernel")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"maxagent {maxagent.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Move PyTorch models to Flax NNX, prove them equal, and evolve their kernels.

    Exit status: 0 success; 1 the job ran and the answer is no; 2 bad input; 3 an unexpected error.
    """


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    # SIGTERM acts like Ctrl-C, which unwinds: scratch folders are removed and Ray stops.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(50_000)  # Imports and syntax trees make many objects that live long, and few cycles.
    try:
        app(prog_name="maxagent")
    except InputError as error:
        from maxagent.cli.output import print_error

        print_error(str(error))
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(3)  # Python's own status would be 1, which a script reads as "the kernel is wrong".
