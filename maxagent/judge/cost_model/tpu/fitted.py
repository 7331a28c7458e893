"""The constants of the estimate from a jaxpr that were fitted to timings. `evals/kernels/tpu_fit.py` fits them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FittedConstants:
    """All chips share them."""

    # A core's units work at once, but wait for each other's results. This share of the work of all but the busiest
    # unit is not hidden behind it.
    unhidden_share: float = 0.05
    # Cycles for which one register occupies a cross-lane unit.
    cross_lane_cycles: float = 4
    # Cycles in which the scalar unit describes one copy, and checks its bounds.
    copy_start_cycles: float = 14
    # What one of XLA's fusions takes besides its work: its launch, its first fetch and its last write.
    fusion_start_seconds: float = 1e-6
    # The share of a fusion's computation during which none of its copies is under way.
    fusion_overlap_loss: float = 0.3
    # XLA keeps a value in VMEM between fusions if it takes no more of it than this.
    vmem_share: float = 0.25


FITTED = FittedConstants()
