"""The work of each of XLA's operations, apart from reading and writing memory."""

import math

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.cost_model.tpu.matmul import Matmul
from maxagent.judge.cost_model.tpu.tiling import LANES, SUBLANES, WORD_BITS
from maxagent.judge.cost_model.tpu.units import Work
from maxagent.judge.worker.tpu.operation_work import elementwise_work, matmul_like, matmul_of_dot
from maxagent.judge.worker.tpu.xla_time.graph import MOVES, REFERENCE_ACCESSES, Node, NodeKind
from maxagent.kernels.hardware import TpuChip

_COMPARE_AND_SWAP = 4  # The vector instructions for each array, in one stage of a sorting network.
_RAGGED_TILE_ROWS = 512  # XLA's grouped product works through tiles of this many rows.


def work_of(node: Node, chip: TpuChip, fitted: FittedConstants) -> Work | None:
    """The work of computing all of the node's elements, or None for an operation that we have no model of."""
    name = node.name
    if name == "dot_general":
        return _dot(matmul_of_dot(node.equation), chip)
    if name == "conv_general_dilated":
        return _convolution_as_matmul(node).work(chip)
    if name == "ragged_dot_general":
        return _ragged_dot_as_matmul(node).work(chip)
    if node.kind is NodeKind.REDUCTION or name.startswith("select_and_"):
        return _reduction(node)
    if name in MOVES:
        return _move(node)
    if node.kind is NodeKind.ELEMENTWISE:
        return elementwise_work(node.equation, node.registers, chip)
    if name.startswith(("gather", "scatter")):
        return _gather_or_scatter(node, fitted)
    if name == "dynamic_update_slice" or name in REFERENCE_ACCESSES:
        return Work()
    if name.startswith(("cum", "sort", "top_k", "approx_top_k")) and node.operand_shape(0):
        return _scan_or_sort(node)
    return None


def reread_bytes(node: Node) -> float:
    """What it reads beyond one pass over its operands.

    A grouped product fetches a group's matrix again for each tile of rows.
    """
    if node.name != "ragged_dot_general":
        return 0.0
    matmul, groups = _ragged_dot_as_matmul(node), node.operand_shape(2)[-1]
    return max(matmul.batch - groups, 0) * matmul.depth * matmul.columns * node.operands[1].bits / 8


def _dot(matmul: Matmul, chip: TpuChip) -> Work:
    """XLA chooses which operand stays in the matrix units. It leaves a product with a vector to the vector units."""
    if min(matmul.rows, matmul.depth, matmul.columns) == 1:
        return Work(vector=2 * matmul.batch * matmul.rows * matmul.depth * matmul.columns / (SUBLANES * LANES))
    return min(matmul.work(chip), matmul.swapped().work(chip), key=lambda work: work.matrix)


def _convolution_as_matmul(convolution: Node) -> Matmul:
    """Each position of the output is a row, and its window is part of the depth."""
    params = convolution.equation.params
    numbers, filter_shape = params["dimension_numbers"], convolution.operand_shape(1)
    features = filter_shape[numbers.rhs_spec[0]]
    groups = params["feature_group_count"] * params["batch_group_count"]
    depth = math.ceil(math.prod(filter_shape) / max(features, 1) / math.prod(params["lhs_dilation"]))
    # Narrow groups share a matrix unit, along its diagonal.
    groups_per_unit = max(1, min(groups, LANES * groups // max(features, 1)))
    matmul = matmul_like(
        convolution.equation,
        batch=math.ceil(groups / groups_per_unit),
        rows=convolution.size // max(features, 1),
        depth=depth * groups_per_unit,
        columns=features // groups * groups_per_unit,
    )
    has_batch_in_lanes = convolution.lane_axis_size == convolution.shape[numbers.out_spec[0]]
    return matmul.swapped() if has_batch_in_lanes else matmul


def _ragged_dot_as_matmul(node: Node) -> Matmul:
    """The groups' sizes are data, so every boundary between two groups is taken to fall inside a tile."""
    left_shape, groups = node.operand_shape(0), node.operand_shape(2)[-1]
    numbers = node.equation.params["ragged_dot_dimension_numbers"]
    ragged_axis = numbers.lhs_ragged_dimensions[0]
    ragged_size = left_shape[ragged_axis]
    other_size = math.prod(left_shape) // max(ragged_size, 1)
    tile_size = max(1, min(ragged_size, _RAGGED_TILE_ROWS))
    tile_visits = math.ceil(ragged_size / tile_size) + groups - 1

    (contracted_axes, _), _ = numbers.dot_dimension_numbers
    rows, depth = (other_size, tile_size) if ragged_axis in contracted_axes else (tile_size, other_size)
    return matmul_like(node.equation, batch=tile_visits, rows=rows, depth=depth, columns=node.shape[-1])


def _reduction(node: Node) -> Work:
    params, source = node.equation.params, node.operands[0]
    if window := params.get("window_dimensions"):
        return Work(vector=node.registers * math.prod(window), loads=node.registers * math.prod(window))
    passes = 3 if node.name.startswith("arg") else 1  # A comparison, and a choice of value and index.
    shape, axes = node.operand_shape(0), params.get("axes", params.get("dimensions", ()))
    work = Work(vector=passes * source.registers)
    # A last axis that fills the lanes stays in them. Each row's result then crosses them, and most often comes back.
    if len(shape) - 1 in axes and shape[-1] % LANES == 0 and not source.lane_axis_size:
        work.cross_lane = 2 * passes * math.ceil(node.size / SUBLANES)
    return work


def _move(node: Node) -> Work:
    if node.name == "transpose":
        changes_lanes = node.equation.params["permutation"][-1] != len(node.operand_shape(0)) - 1
    else:
        changes_lanes = node.name == "reshape" and node.kind is NodeKind.UNFUSED
    return Work(cross_lane=node.registers * node.bits / WORD_BITS) if changes_lanes else Work()


def _gather_or_scatter(node: Node, fitted: FittedConstants) -> Work:
    """It copies one slice after another. A single row of a tile takes as long as a whole register."""
    is_gather = node.name == "gather"
    slices = math.prod(node.operand_shape(1)[:-1])
    moved_elements = node.size if is_gather else node.operands[2].size
    slice_elements = moved_elements / max(slices, 1)
    row_elements = math.prod(node.operand_shape(0)[-1:])
    fills_tiles = slice_elements >= SUBLANES * row_elements
    accesses = slices * math.ceil(slice_elements / (SUBLANES * LANES if fills_tiles else LANES))
    passes = 1 if is_gather else 2  # A scatter also reads what it changes.
    return Work(loads=passes * accesses, stores=accesses, waiting=passes * slices * fitted.copy_start_cycles)


def _scan_or_sort(node: Node) -> Work:
    params, registers = node.equation.params, node.operands[0].registers
    length = node.operand_shape(0)[params.get("axis", params.get("dimension", -1))]
    if node.name.startswith("cum"):
        # Each element is the reduction of a window. Long axes are cut into pieces of 128 first.
        return Work(vector=min(length, LANES) * registers, loads=min(length, LANES) * registers)
    merges = math.ceil(math.log2(max(length, 2)))
    stages = merges * (merges + 1) / 2  # A bitonic sorting network has this many.
    if "k" in params:  # A few passes that each pick the largest are quicker than a sort.
        return Work(vector=2 * _COMPARE_AND_SWAP * min(stages, params["k"]) * registers)
    return Work(vector=len(node.operands) * _COMPARE_AND_SWAP * stages * registers)
