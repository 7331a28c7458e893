"""What a FlyDSL kernel file leaves behind: its buffers, and the IR and arguments of each call of a launcher."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

_Hex = Annotated[str, Field(pattern="^([0-9a-f]{2})+$", max_length=4096)]


class Address(BaseModel):
    """A place in memory: the number of a buffer, and an offset into it in bytes."""

    buffer: NonNegativeInt
    offset: NonNegativeInt = 0


class LauncherCall(BaseModel):
    """A call of a `@flyc.jit` function. An argument is an address, or its bytes in FlyDSL's calling convention."""

    kind: Literal["call"] = "call"
    ir: str
    arguments: list[Address | _Hex]
    fast_math: list[Literal["fast_fp_math", "unsafe_fp_math"]] = []
    llvm_options: dict[str, bool | int | str] = {}


class Fill(BaseModel):
    """A whole buffer set to one value, as by `torch.zeros`."""

    kind: Literal["fill"] = "fill"
    buffer: NonNegativeInt
    element: _Hex


class FlydslProgram(BaseModel):
    """All that a kernel file does in one call. `buffers` are sizes in bytes, and the first ones hold the inputs."""

    buffers: list[NonNegativeInt]
    steps: list[Annotated[LauncherCall | Fill, Field(discriminator="kind")]]
    outputs: list[Address]

    @property
    def calls(self) -> list[LauncherCall]:
        return [step for step in self.steps if isinstance(step, LauncherCall)]
