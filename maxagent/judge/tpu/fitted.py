"""The constants of the estimate from a jaxpr that were fitted to timings. `evals/tpu_fit.py` fits them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fitted:
    # A core's units work at once, but wait for each other's results. This share of the work of all but the busiest
    # unit is not hidden behind it.
    unhidden_share: float = 0.2
    # Cycles in which the scalar unit describes one copy, and checks its bounds.
    copy_start_cycles: float = 10.0
    # The share of a fusion's traffic or computation, whichever is shorter, that the other does not hide.
    fusion_unhidden_share: float = 0.2
    # What one of XLA's operations takes besides: its launch, its first fetch and its last write.
    fusion_start_seconds: float = 1e-6


FITTED = Fitted()
