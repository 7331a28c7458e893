"""The fitted constants that only the estimate from a jaxpr needs. `docs/speed.md` describes the fit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FittedConstants:
    """Constants that were fitted to published timings. All chips share them."""

    # A core's units work at once, but wait for each other's results. This share of the work of all but the busiest
    # unit is not hidden behind it.
    unhidden_share: float = 0.05
    # The cycles for which one register occupies a cross-lane unit.
    cross_lane_cycles: float = 4
    # The cycles in which the scalar unit describes one copy and checks its bounds.
    copy_start_cycles: float = 14
    # The time that one of XLA's fusions takes besides its work: its launch, its first fetch and its last write.
    fusion_start_seconds: float = 1e-6
    # The share of a fusion's computation during which none of its copies is under way.
    fusion_overlap_loss: float = 0.3
    # XLA keeps a value in VMEM between fusions if the value takes at most this share of VMEM.
    vmem_share: float = 0.25


FITTED = FittedConstants()
