"""The shapes and the tolerances with which an exported kernel is compared with its reference."""

import dataclasses
from dataclasses import dataclass

from maxagent.errors import InputError
from maxagent.judge import Target, open_judge
from maxagent.kernels.workload import Workload
from maxagent.runs import Candidate

_SLACK = 2  # The judge compares with a more precise result. An export has only the reference, which errs too.


@dataclass(frozen=True)
class ParityCase:
    """A kernel's full signature, and the smallest shape that the judge checked, with the error allowed there."""

    arguments: list[object]  # The dtype and shape of each array, and the value of each Python scalar.
    small_sizes: dict[str, tuple[int, int]]  # The full and the small value of each constant that shrinks.
    small_shapes: list[object]
    tolerances: list[tuple[float, float]]  # For each output, the bounds on the typical and on the worst error.


def parity_case(workload: Workload, target: Target, candidate: Candidate) -> ParityCase:
    """Run the reference, to find what the exported test is to check."""
    checked_sizes = candidate.result.get("checked_sizes")
    sizes = checked_sizes[0] if checked_sizes else {}
    with open_judge(dataclasses.replace(workload, grad=False), target) as judge:
        task = judge.task
        # A workload may be large, and so have axes that shrink apart, only with its backward pass.
        sizes = {name: size for name, size in sizes.items() if name in task.dimensions}
        try:
            small = task.at(sizes)
        except (KeyError, ValueError):  # Another version of the judge chose these sizes.
            small, sizes = task.full, {}
        expectation = judge.oracle.at(sizes, only_one_variant=True).expectation
    if not expectation.variants:
        raise InputError(f"No test can be written for {workload.name}: {expectation.flaw}.")

    arguments: list[object] = [(spec.dtype, spec.shape) for spec in task.full.inputs]
    for position, scalar in sorted(task.full.static_inputs.items()):
        arguments.insert(position, scalar)
    # The other dimensions are axes of the arrays, which the test cuts to `small_shapes`.
    constants = [name for name in sizes if not name.startswith("axes")]
    outputs = next(iter(expectation.variants.values()))
    return ParityCase(
        arguments=arguments,
        small_sizes={name: (task.dimensions[name].full, sizes[name]) for name in constants},
        small_shapes=[spec.shape for spec in small.inputs],
        tolerances=[(_loosened(output.tolerance.typical), _loosened(output.tolerance.worst)) for output in outputs],
    )


def _loosened(bound: float) -> float:
    return float(f"{_SLACK * bound:.2g}")
