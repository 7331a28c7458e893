"""The work of each of XLA's operations, apart from reading and writing memory."""

import math

from maxagent.judge.cost_model.tpu.fitted import FittedConstants
from maxagent.judge.worker.tpu import arithmetic
from maxagent.judge.worker.tpu.arithmetic import Product
from maxagent.judge.worker.tpu.units import LANES, SUBLANES, Work
from maxagent.judge.worker.tpu.xla_time.graph import MOVES, REFERENCE_ACCESSES, Kind, Node, shapes_of
from maxagent.kernels.hardware import TpuChip

_COMPARE_AND_SWAP = 4  # Vector instructions for each array, in one stage of a sorting network.
_RAGGED_ROWS = 512  # XLA's grouped product works through tiles of this many rows.


def work_of(node: Node, chip: TpuChip, fitted: FittedConstants) -> Work | None:
    """None if it is not known."""
    name = node.name
    if name == "dot_general":
        return _dot(Product.of_dot(node.equation), chip)
    if name == "conv_general_dilated":
        product = _as_product(node)
        has_batch_in_lanes = node.lanes == node.shape[node.equation.params["dimension_numbers"].out_spec[0]]
        return (product.swapped() if has_batch_in_lanes else product).work(chip)
    if name == "ragged_dot_general":
        return _ragged_product(node).work(chip)
    if node.kind is Kind.REDUCTION or name.startswith("select_and_"):
        return _reduction(node)
    if name in MOVES:
        return _move(node)
    if node.kind is Kind.ELEMENTWISE:
        return arithmetic.elementwise(node.equation, node.registers, chip)
    if name.startswith(("gather", "scatter")):
        return _indexing(node, fitted)
    if name == "dynamic_update_slice" or name in REFERENCE_ACCESSES:
        return Work()
    return _along_an_axis(node)


def reread_bytes(node: Node) -> float:
    """Beyond one pass over its operands: a grouped product fetches a group's matrix again for each tile of rows."""
    if node.name != "ragged_dot_general":
        return 0.0
    product, groups = _ragged_product(node), shapes_of(node.equation.invars)[2][-1]
    return max(product.batch - groups, 0) * product.depth * product.columns * node.operands[1].bits / 8


def _dot(product: Product, chip: TpuChip) -> Work:
    """XLA chooses which operand stays in the matrix units. It leaves a product with a vector to the vector units."""
    if min(product.rows, product.depth, product.columns) == 1:
        return Work(vector=2 * product.batch * product.rows * product.depth * product.columns / (SUBLANES * LANES))
    return min(product.work(chip), product.swapped().work(chip), key=lambda work: work.matrix)


def _as_product(convolution: Node) -> Product:
    """Each place of the output is a row, and its window is part of the depth."""
    params = convolution.equation.params
    filters = shapes_of(convolution.equation.invars)[1]
    features = filters[params["dimension_numbers"].rhs_spec[0]]
    groups = params["feature_group_count"] * params["batch_group_count"]
    depth = math.ceil(math.prod(filters) / max(features, 1) / math.prod(params["lhs_dilation"]))
    # Narrow groups share a matrix unit, along its diagonal.
    together = max(1, min(groups, LANES * groups // max(features, 1)))
    rows = convolution.size // max(features, 1)
    return Product.of(
        convolution.equation, math.ceil(groups / together), rows, depth * together, features // groups * together
    )


def _ragged_product(node: Node) -> Product:
    """The groups' sizes are data, so every boundary between two is taken to fall inside a tile."""
    left, _, sizes = shapes_of(node.equation.invars[:3])
    numbers = node.equation.params["ragged_dot_dimension_numbers"]
    ragged = left[numbers.lhs_ragged_dimensions[0]]
    tile = max(1, min(ragged, _RAGGED_ROWS))
    visits, other = math.ceil(ragged / tile) + sizes[-1] - 1, math.prod(left) // max(ragged, 1)
    if numbers.lhs_ragged_dimensions[0] in numbers.dot_dimension_numbers[0][0]:
        return Product.of(node.equation, visits, other, tile, node.shape[-1])
    return Product.of(node.equation, visits, tile, other, node.shape[-1])


def _reduction(node: Node) -> Work:
    params, source = node.equation.params, node.operands[0]
    if window := params.get("window_dimensions"):
        return Work(vector=node.registers * math.prod(window), loads=node.registers * math.prod(window))
    passes = 3 if node.name.startswith("arg") else 1
    shape = shapes_of(node.equation.invars)[0]
    # Lanes that are full stay where they are. Each row's result crosses them, and most often comes back.
    crosses_lanes = len(shape) - 1 in params.get("axes", params.get("dimensions", ())) and shape[-1] % LANES == 0
    rows = math.ceil(node.size / SUBLANES) if crosses_lanes and not source.lanes else 0
    return Work(vector=passes * source.registers, cross_lane=2 * passes * rows)


def _move(node: Node) -> Work:
    before = shapes_of(node.equation.invars)[0]
    changes_lanes = node.name == "reshape" and node.kind is Kind.UNFUSED
    if node.name == "transpose":
        changes_lanes = node.equation.params["permutation"][-1] != len(before) - 1
    return Work(cross_lane=node.registers * node.bits / 32 if changes_lanes else 0)


def _indexing(node: Node, fitted: FittedConstants) -> Work:
    """One slice after another. A single row of a tile takes as long as a whole register."""
    indices = shapes_of(node.equation.invars)[1]
    count = math.prod(indices[:-1])
    moved = node.size if node.name == "gather" else node.operands[2].size
    width = math.prod(shapes_of(node.equation.invars)[0][-1:])
    per_slice = moved / max(count, 1)
    rows = count * math.ceil(per_slice / (LANES if per_slice < SUBLANES * width else SUBLANES * LANES))
    passes = 1 if node.name == "gather" else 2  # A scatter reads what it changes.
    return Work(loads=passes * rows, stores=rows, waiting=passes * count * fitted.copy_start_cycles)


def _along_an_axis(node: Node) -> Work | None:
    params, shape = node.equation.params, shapes_of(node.equation.invars)[0] if node.operands else ()
    if not shape or not node.name.startswith(("cum", "sort", "top_k", "approx_top_k")):
        return None
    length = shape[params.get("axis", params.get("dimension", -1))]
    steps = math.ceil(math.log2(max(length, 2)))
    count = node.operands[0].registers
    if node.name.startswith("cum"):
        # Each element is the reduction of a window. Long axes are cut into pieces of 128 first.
        return Work(vector=min(length, LANES) * count, loads=min(length, LANES) * count)
    stages = steps * (steps + 1) / 2
    if "k" in params:  # A few passes that each pick the largest are quicker than a sort.
        return Work(vector=2 * _COMPARE_AND_SWAP * min(stages, params["k"]) * count)
    return Work(vector=len(node.operands) * _COMPARE_AND_SWAP * stages * count)
