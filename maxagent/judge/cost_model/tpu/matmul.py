"""The work of a matrix product on a TPU's matrix units (MXUs), in a kernel and in XLA's code alike."""

import math
from dataclasses import dataclass, replace

from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.kernels.hardware import TpuChip


@dataclass(frozen=True)
class Matmul:
    """`batch` products of a `rows` × `depth` matrix with a `depth` × `columns` matrix.

    `dtypes` names the two operands' types. `passes` is how many products of bfloat16 parts its precision takes.
    """

    batch: int
    rows: int
    depth: int
    columns: int
    dtypes: tuple[str, str]
    passes: int = 1

    def swapped(self) -> "Matmul":
        """The same product, with its operands in each other's roles."""
        return replace(self, rows=self.columns, columns=self.rows, dtypes=self.dtypes[::-1])

    def work(self, chip: TpuChip, *, transposes_right: bool = False) -> Work:
        """A matrix unit holds a square tile of the right operand, and the left operand's rows pass through it."""
        side = chip.units.matrix_side
        depth_tiles = math.ceil(self.depth / side)
        tiles = self.batch * depth_tiles * math.ceil(self.columns / side) * self.passes
        padded_rows = SUBLANES * math.ceil(self.rows / SUBLANES)

        # The next tile is loaded meanwhile, which sets the pace if few rows pass. Four of its rows are loaded in the
        # time in which one row passes, or two if it is being transposed.
        loading_rows = min(side, self.depth) / (2 if transposes_right else 4)
        flops = tiles * max(padded_rows, loading_rows) * 2 * side**2
        chip_peak = min(chip.ceilings(dtype).flops_per_second for dtype in self.dtypes)
        core_peak = chip_peak / chip.devices / chip.cores

        # The vector units add up the partial results.
        result_registers = self.batch * padded_rows / SUBLANES * math.ceil(self.columns / LANES)
        additions = max(depth_tiles * self.passes - 1, 0)
        return Work(matrix=flops / core_peak * chip.clock_ghz * 1e9, vector=result_registers * additions)
