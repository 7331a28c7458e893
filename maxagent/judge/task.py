"""What the judge knows about a workload once its reference has run. It travels to children as JSON."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from maxagent.judge.arrays import ArraySpec
from maxagent.judge.compare import Tolerance


class Task(BaseModel):
    """`inputs` are the array arguments; `static_inputs` are the Python scalars, by position among all arguments."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    inputs: list[ArraySpec]
    static_inputs: dict[int, Any]
    outputs: list[ArraySpec]
    flops: float
    flops_source: Literal["get_flops", "jaxpr"]
    smaller_sizes: dict[int, list[int]]  # For each axis size, the smaller ones that the reference accepts.
    mixed_sizes: list[int]  # Those that are not only batch axes.
    inputs_folder: Path

    @property
    def least_bytes(self) -> int:
        return sum(spec.nbytes for spec in (*self.inputs, *self.outputs))

    @property
    def dtype(self) -> str:
        """That of the largest input, which decides the peak."""
        return max(self.inputs, key=lambda spec: (spec.is_float, spec.nbytes)).dtype


class ExpectedOutput(BaseModel):
    spec: ArraySpec
    tolerance: Tolerance


class Expectation(BaseModel):
    """The right outputs at one shape, for each input variant on which the reference can be trusted."""

    variants: dict[str, list[ExpectedOutput]]
    flaw: str | None  # Why no kernel can be checked at this shape.
