"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_RUNS = Path("runs")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document; progress goes to standard error.")]
Runs = Annotated[Path, typer.Option("--runs", metavar="DIR", help="Where runs are stored.")]
Target = Annotated[
    str | None,
    typer.Option(
        "--target", metavar="T", help="One of `maxagent targets`; by default the accelerator that is present, else cpu."
    ),
]
Shape = Annotated[
    str | None,
    typer.Option("--shape", metavar="SIZES", help="A workload's sizes: 512x512x1024, n=1024,k=512, or a model's name."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        metavar="SIZES",
        help="A workload's sizes: 512x512x1024, n=1024,k=512, a model's name, or a range such as seq=512..8192. "
        "Repeat it for several.",
    ),
]
Dtype = Annotated[
    str | None,
    typer.Option("--dtype", metavar="DTYPE", help="Passed to create_inputs; float32 on cpu, else bfloat16 by default."),
]
Grad = Annotated[bool, typer.Option("--grad", help="Check and time the forward and the backward pass together.")]
Timeout = Annotated[
    float | None, typer.Option("--timeout", metavar="SECONDS", help="The limit for one kernel; 120 by default.")
]
Time = Annotated[
    str | None, typer.Option("--time", metavar="8h", help="Start no evaluation after this long, per workload.")
]
Evaluations = Annotated[
    int | None, typer.Option("--evaluations", metavar="N", help="The run's total; 40 if there is no other limit.")
]
Stagnation = Annotated[
    int | None, typer.Option("--stagnation", metavar="N", help="Stop after N evaluations that gain less than 1%.")
]
ConfirmTime = Annotated[
    str | None,
    typer.Option("--confirm-time", metavar="10m", help="What the winner's check at the full shape may take."),
]
Seed = Annotated[int | None, typer.Option("--seed", metavar="N", help="Seeds the search; 0 by default.")]
RayAddress = Annotated[
    str | None, typer.Option("--ray-address", metavar="HOST:PORT", help="Judge on this Ray cluster.")
]
AllowUnconfined = Annotated[
    bool,
    typer.Option("--allow-unconfined", help="Run a kernel, or a model's code, even if this system cannot confine it."),
]
Examples = Annotated[
    Path | None,
    typer.Option("--examples", metavar="FILE.py", help="Its examples() yields (module or function, args, kwargs)."),
]
Example = Annotated[int, typer.Option("--example", metavar="N", help="Which of the examples, counting from 1.")]
NoLlm = Annotated[bool, typer.Option("--no-llm", help="Send nothing to a language model, even with a key.")]
