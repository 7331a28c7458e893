"""What the judge knows about a workload once its reference has been traced. It travels to children as JSON."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from maxagent.judge.correctness.compare import Tolerance
from maxagent.judge.protocol.arrays import ArraySpec, read_array
from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.hardware import Chip

# The setting of each dial that is turned down. Empty at the full shape.
Sizes = Mapping[str, int]


class Signature(BaseModel):
    """`inputs` are the array arguments; `static_inputs` are the Python scalars, by position among all arguments."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    inputs: list[ArraySpec]
    static_inputs: dict[int, Any]
    outputs: list[ArraySpec]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in (*self.inputs, *self.outputs))

    def require_outputs(self, actual: list[ArraySpec]) -> None:
        if actual != self.outputs:
            returned, wanted = (", ".join(map(str, specs)) or "nothing" for specs in (actual, self.outputs))
            raise Rejected("wrong", f"it returns {returned}, and the reference returns {wanted}")

    def extents(self) -> list[int]:
        """Every number that may follow a size: the lengths of all axes, then the whole-number scalars."""
        lengths = [length for spec in (*self.inputs, *self.outputs) for length in spec.shape]
        return lengths + [value for value in self.static_inputs.values() if type(value) is int]

    def with_extents(self, extents: list[int]) -> Self:
        remaining: Iterator[int] = iter(extents)
        inputs, outputs = (
            [ArraySpec(shape=tuple(next(remaining) for _ in spec.shape), dtype=spec.dtype) for spec in specs]
            for specs in (self.inputs, self.outputs)
        )
        statics = {place: next(remaining) if type(one) is int else one for place, one in self.static_inputs.items()}
        return type(self)(inputs=inputs, static_inputs=statics, outputs=outputs)


class Dial(BaseModel):
    """One way to make the workload smaller: a size that its file names, or else all the axes of one length.

    `extents` gives the signature's extents at each smaller setting that the reference accepts, largest first.
    """

    full: int
    extents: dict[int, list[int]]
    costs: dict[int, float]  # The share of its full time that the reference takes at each setting.
    is_batch: bool  # The reference neither sums nor counts along it.
    steers: bool = False  # Integer inputs change with it, and with them the paths that a kernel takes.
    exceeds: list[str] = []  # Dials that it must stay a proper multiple of, as query heads do of key heads.


class Task(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    full: Signature
    dials: dict[str, Dial]
    flops: float
    flops_source: Literal["get_flops", "jaxpr"]
    traced_flops: float
    cpu_seconds: float  # Roughly how long the reference takes here.
    least_bytes: int
    dtype: str  # That of the operands of the largest product, which decides the peak.
    constant_bytes: int
    used_inputs: list[int]
    folder: Path  # It holds the reference's program, and those inputs that were drawn at the full shape.
    drawn_inputs: list[int]

    def at(self, sizes: Sizes) -> Signature:
        """Raises `KeyError` or `ValueError` for settings that do not exist, or do not go together."""
        extents = []
        for place, full in enumerate(self.full.extents()):
            turned = (self.dials[name].extents[size][place] for name, size in sizes.items())
            extents.append(full * math.prod(Fraction(part, full) for part in turned if full))
        for name, dial in self.dials.items():
            for other in dial.exceeds:
                multiple, rest = divmod(sizes.get(name, dial.full), sizes.get(other, self.dials[other].full))
                if rest or multiple < 2:
                    raise ValueError(f"{name} must stay a multiple of {other}")
        if any(extent != int(extent) for extent in extents):
            raise ValueError("the sizes do not divide")
        return self.full.with_extents([int(extent) for extent in extents])

    def reference_seconds(self, sizes: Sizes) -> float:
        return self.cpu_seconds * math.prod(self.dials[name].costs[size] for name, size in sizes.items())

    def known_inputs(self) -> list[np.ndarray | None]:
        return [
            read_array(self.folder, "input", index, spec) if index in self.drawn_inputs else None
            for index, spec in enumerate(self.full.inputs)
        ]


class Platform(BaseModel):
    """What a program is traced for. `name` is JAX's name for the platform."""

    name: str
    chip: Chip | None = None

    @property
    def devices(self) -> int:
        return self.chip.devices if self.chip else 1

    @property
    def matmul_mantissa_bits(self) -> int | None:
        """How many bits of a float32 operand a product keeps at default precision: bfloat16's, TF32's, or all."""
        return {"tpu": 7, "cuda": 10}.get(self.name)


def as_arguments(task: Task, platform: Platform) -> dict[str, Any]:
    """As a child takes them."""
    return {"task": task.model_dump(mode="json"), "platform": platform.model_dump(mode="json")}


class ExpectedOutput(BaseModel):
    spec: ArraySpec
    tolerance: Tolerance


class Expectation(BaseModel):
    """The right outputs at one shape, for each variant of the inputs that can tell right from wrong."""

    variants: dict[str, list[ExpectedOutput]]
    flaw: str | None  # What is amiss with the inputs as drawn. If there are no variants, nothing can be checked.
    traced_flops: float
    inputs_of_ones: list[int] = []  # They are varied, since they may be scales. They may also be masks.
