"""What the judge knows about a workload once its reference has been traced, and the platform that it is traced for."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from maxagent.judge.protocol.arrays import ArraySpec, read_array
from maxagent.judge.protocol.files import program_file
from maxagent.judge.protocol.result import Rejected
from maxagent.judge.protocol.tolerance import Tolerance
from maxagent.kernels.hardware import Chip
from maxagent.kernels.workload import Workload

# A reduced shape: the size of each dimension that was shrunk, by its name. It is empty for the full shape.
Sizes = Mapping[str, int]

LARGE_SECONDS = 2.0  # If the reference takes longer than this here, checking a kernel may take minutes.
_LARGE_BYTES = 2**29


class SeededWorkload(BaseModel):
    """All that decides a workload's inputs. No child that imports a candidate is given one, as it holds the seed."""

    workload: Workload
    default_dtype: str  # The dtype of the inputs, unless the user has asked for another.
    secret: int  # The seed from which the inputs are drawn.
    has_flat_inputs: bool = False  # They are known to hold no pytree, so they need not be traced to find out.


class Signature(BaseModel):
    """The arguments and results of a workload at one shape.

    `inputs` are the array arguments. `static_inputs` are the Python scalars, by their position among all arguments.
    """

    model_config = ConfigDict(ser_json_inf_nan="constants")

    inputs: list[ArraySpec]
    static_inputs: dict[int, Any]
    outputs: list[ArraySpec]

    @property
    def nbytes(self) -> int:
        return sum(spec.nbytes for spec in (*self.inputs, *self.outputs))

    def count_cotangents(self) -> int:
        """Under `--grad`, the last arrays are the cotangents, and the last scalar says how many those are."""
        return int(self.static_inputs[max(self.static_inputs)])

    def require_outputs(self, actual: list[ArraySpec]) -> None:
        """Raise `Rejected` unless a kernel's outputs have the reference's shapes and dtypes."""
        if actual != self.outputs:
            returned, wanted = _describe(actual), _describe(self.outputs)
            raise Rejected("wrong", f"it returns {returned}, and the reference returns {wanted}")

    def extents(self) -> list[int]:
        """Every number that may follow a size: the lengths of all axes, then the whole-number scalars."""
        lengths = [length for spec in (*self.inputs, *self.outputs) for length in spec.shape]
        return lengths + [value for value in self.static_inputs.values() if type(value) is int]

    def with_extents(self, extents: list[int]) -> Self:
        """A copy with other extents, which are in the order of `extents()`."""
        remaining: Iterator[int] = iter(extents)

        def resized(spec: ArraySpec) -> ArraySpec:
            return ArraySpec(shape=tuple(next(remaining) for _ in spec.shape), dtype=spec.dtype)

        inputs = [resized(spec) for spec in self.inputs]
        outputs = [resized(spec) for spec in self.outputs]
        scalars = {
            position: next(remaining) if type(value) is int else value for position, value in self.static_inputs.items()
        }
        return type(self)(inputs=inputs, static_inputs=scalars, outputs=outputs)


def _describe(specs: list[ArraySpec]) -> str:
    return ", ".join(map(str, specs)) or "nothing"


class ShrinkableDimension(BaseModel):
    """One way to make the workload smaller: a size that its file names, or else all the axes of one length."""

    full: int
    extents: dict[int, list[int]]  # The signature's extents at each smaller size that works, largest first.
    costs: dict[int, float]  # The share of its full time that the reference takes at each size.
    is_batch: bool  # The reference neither sums nor counts along it.
    steers: bool = False  # Integer inputs change with it, and with them the paths that a kernel takes.
    exceeds: list[str] = []  # Dimensions that it must stay a proper multiple of, as query heads do of key heads.
    part_of: str | None = None  # It is only some of the axes of that dimension, and never shrinks together with it.


class InputTree(BaseModel):
    """How the inputs are put together from the leaves that a `Signature` lists. Only confined children unpickle it."""

    pickled: str
    arguments: list[str]  # JAX's text for the structure of each argument, up to the last that is no leaf.
    source: str  # The workload's, which defines or imports the classes.


class Task(BaseModel):
    """A traced workload: its signature, the ways to shrink it, and the work that its roofline counts."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    full: Signature
    dimensions: dict[str, ShrinkableDimension]
    flops: float  # The useful work, which comes from `flops_source`.
    flops_source: Literal["get_flops", "jaxpr"]
    traced_flops: float  # The work of the reference's program, useful or not.
    cpu_seconds: float  # Roughly how long the reference takes here.
    least_bytes: int  # The memory traffic that no kernel can avoid.
    dtype: str  # That of the operands of the largest product, which decides the peak.
    constant_bytes: int  # The size of the arrays that are written into the reference.
    used_inputs: list[int]  # The positions of the inputs that the reference reads.
    folder: Path  # It holds the reference's program, and the inputs at the positions `drawn_inputs`.
    drawn_inputs: list[int]
    input_tree: InputTree | None = None

    @property
    def reference_program(self) -> Path:
        return program_file(self.folder)

    @property
    def is_large(self) -> bool:
        return self.cpu_seconds > LARGE_SECONDS or self.full.nbytes > _LARGE_BYTES

    @property
    def full_sizes(self) -> dict[str, int]:
        return {name: dimension.full for name, dimension in self.dimensions.items()}

    def at(self, sizes: Sizes) -> Signature:
        """The signature at a shape. Raises `KeyError` or `ValueError` for sizes that do not exist or go together."""
        extents = []
        for position, full in enumerate(self.full.extents()):
            shrunk = (self.dimensions[name].extents[size][position] for name, size in sizes.items())
            extents.append(full * math.prod(Fraction(extent, full) for extent in shrunk if full))
        self._require_multiples({**self.full_sizes, **sizes})
        if any(extent != int(extent) for extent in extents):
            raise ValueError("the sizes do not divide")
        return self.full.with_extents([int(extent) for extent in extents])

    def _require_multiples(self, sizes: Sizes) -> None:
        for name, dimension in self.dimensions.items():
            for other in dimension.exceeds:
                multiple, rest = divmod(sizes[name], sizes[other])
                if rest or multiple < 2:
                    raise ValueError(f"{name} must stay a multiple of {other}")

    def separates_axes(self, sizes: Sizes) -> bool:
        """Whether axes that have one length at the full shape may have several at this one."""
        return any(self.dimensions[name].part_of for name in sizes)

    def reference_seconds(self, sizes: Sizes) -> float:
        """Roughly how long the reference takes here at a shape."""
        return self.cpu_seconds * math.prod(self.dimensions[name].costs[size] for name, size in sizes.items())

    def known_inputs(self) -> list[np.ndarray | None]:
        """The inputs that may steer a kernel, as drawn at the full shape, with None in the place of each other."""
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


class ExpectedOutput(BaseModel):
    """How one of the reference's outputs is stored, and how far a kernel's may lie from it."""

    spec: ArraySpec
    tolerance: Tolerance


class Expectation(BaseModel):
    """The right outputs at one shape, for each variant of the inputs that can tell right from wrong."""

    variants: dict[str, list[ExpectedOutput]]
    flaw: str | None  # What is amiss with the inputs as drawn. If there are no variants, nothing can be checked.
    traced_flops: float
    inputs_of_ones: list[int] = []  # They are varied, since they may be scales. They may also be masks.
