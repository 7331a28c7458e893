"""What one wave's access to memory costs, from the addresses of its lanes."""

import numpy as np

SECTOR_BYTES = 64  # The least that a cache moves.

_WORD_BYTES = 4
_READ_BANKS = {"gfx942": 32, "gfx950": 64}
_WRITE_BANKS = 32
# A read of 16 bytes from LDS serves its lanes by fours in this order, and again for the upper half of the wave.
# The keys are numbers of banks.
_WIDE_READ_ORDER = {32: (0, 5, 1, 4, 2, 7, 3, 6), 64: (0, 3, 5, 6, 1, 2, 4, 7)}


def sector_bytes(addresses: np.ndarray) -> int:
    """The size of the cache sectors that an access to global memory touches."""
    return SECTOR_BYTES * len(np.unique(addresses // SECTOR_BYTES))


def lds_cycles(lanes: np.ndarray, addresses: np.ndarray, size: int, architecture: str, *, is_read: bool) -> int:
    """The cycles that LDS takes when each of these `lanes` of a wave accesses `size` bytes at its address.

    It serves a group of lanes at once, unless they want different words of one bank.
    """
    banks = _READ_BANKS[architecture] if is_read else _WRITE_BANKS
    words_per_lane = max(size // _WORD_BYTES, 1)
    serving_order = _wide_read_positions(lanes, banks) if is_read and words_per_lane == 4 else lanes
    groups = serving_order // max(banks // words_per_lane, 1)
    cycles = 0
    for group in np.unique(groups):
        words = np.unique(addresses[groups == group, None] // _WORD_BYTES + np.arange(words_per_lane))
        cycles += int(np.bincount(words % banks).max())
    return cycles


def _wide_read_positions(lanes: np.ndarray, banks: int) -> np.ndarray:
    """Each lane's position in the order in which a read of 16 bytes is served."""
    half, quad, lane_in_quad = lanes // 32, lanes % 32 // 4, lanes % 4
    quad_positions = np.argsort(_WIDE_READ_ORDER[banks])
    return 32 * half + 4 * quad_positions[quad] + lane_in_quad
