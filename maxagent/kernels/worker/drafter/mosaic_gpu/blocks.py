"""The knobs of a kernel for Mosaic GPU. It starts with the largest blocks that fit a Hopper multiprocessor."""

import itertools

import numpy as np

from maxagent.kernels.worker.drafter.attention import Attention
from maxagent.kernels.worker.drafter.blocks import Choices
from maxagent.kernels.worker.drafter.fusion import DoesNotFit
from maxagent.kernels.worker.drafter.kernel import Kernel
from maxagent.kernels.worker.drafter.views import COLUMNS, DEPTH, ROWS, WIDTH

SWIZZLE_BYTES = 128  # A matmul's tiles are this deep.
HEAD_MULTIPLE = 16  # One `wgmma` contracts this many 16-bit elements, which are also the narrowest swizzle.
CHUNK_LENGTHS = 512, 1024, 2048, 4096  # The most that a warpgroup holds of a row at once.
_SMEM_BYTES = 225 * 1024  # A block may have 227 KiB. Barriers and alignment take some.
_ACCUMULATED_ELEMENTS = 128 * 128  # They take 128 of each thread's 255 registers.
_WIDEST_WGMMA = 256


def knobs_of(kernel: Kernel) -> dict[str, Choices]:
    """Return a kernel's knobs. Raises `DoesNotFit` if even its smallest blocks overflow."""
    if kernel.attention:
        return _for_attention(kernel, kernel.attention)
    if kernel.products:
        return _for_matmul(kernel)
    return {"BLOCK_N": Choices(2048, list(CHUNK_LENGTHS))}


def _for_matmul(kernel: Kernel) -> dict[str, Choices]:
    sizes, products = kernel.region.sizes, kernel.products
    lefts, rights = (len({product.inputs[side] for product in products}) for side in (0, 1))
    settings = itertools.product(_blocks_for(sizes[ROWS].full), _blocks_for(sizes[COLUMNS].full), (4, 3, 2))
    for block_m, block_n, stages in settings:
        rings = stages * (lefts * block_m + rights * block_n) * SWIZZLE_BYTES
        fits_smem = rings + block_m * block_n * _output_bytes(kernel) <= _SMEM_BYTES
        if fits_smem and len(products) * block_m * block_n <= _ACCUMULATED_ELEMENTS:
            return {
                "BLOCK_M": Choices(block_m, [64, 128]),
                "BLOCK_N": Choices(block_n, [64, 128, 256]),
                "STAGES": Choices(stages, [2, 3, 4, 6]),
            }
    raise DoesNotFit


def _for_attention(kernel: Kernel, attention: Attention) -> dict[str, Choices]:
    sizes, block_m = kernel.region.sizes, 64
    depth, width = (sizes[axis].full + -sizes[axis].full % HEAD_MULTIPLE for axis in (DEPTH, WIDTH))
    if width > _WIDEST_WGMMA:
        raise DoesNotFit
    key_bytes = depth * attention.product.detail.dtype.itemsize
    value_bytes = width * attention.weighted.detail.dtype.itemsize
    weight_bytes = 4 if attention.weighted.detail.dtype == np.float32 else 0  # Narrower ones stay in registers.
    for block_n, stages in itertools.product(_blocks_for(sizes[COLUMNS].full), (2, 1)):
        rings = stages * block_n * (key_bytes + value_bytes)
        others = block_m * (key_bytes + block_n * weight_bytes + width * _output_bytes(kernel))
        fits_registers = block_n == 64 or block_m * (block_n + width) <= _ACCUMULATED_ELEMENTS
        if rings + others <= _SMEM_BYTES and fits_registers:
            return {
                "BLOCK_M": Choices(block_m, [64, 128]),
                "BLOCK_N": Choices(block_n, [64, 128]),
                "STAGES": Choices(stages, [1, 2, 3]),
                "SKIP_MASKED": Choices(True, [False, True]),
            }
    raise DoesNotFit


def _blocks_for(length: int) -> tuple[int, ...]:
    """Return the block sizes to try. Padding costs a copy of the array, and then work on what was added."""
    pads_as_much = -length % 128 == -length % 64
    pads_little_more = length % 64 != 0 and length >= 1024
    return (128, 64) if pads_as_much or pads_little_more else (64,)


def _output_bytes(kernel: Kernel) -> int:
    """Return the bytes of one element of every output."""
    return sum(output.dtype.itemsize for output in kernel.region.outputs)
