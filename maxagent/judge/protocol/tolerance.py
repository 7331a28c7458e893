"""How far an output may lie from the reference's."""

from pydantic import BaseModel

# Past this typical error the reference itself is mostly rounding noise, and agreeing with it proves nothing.
LOOSEST_USEFUL = 0.5
UNBOUNDED = 1e30  # The loosest bound is finite, so that NaN and infinity stay outside it.


class Tolerance(BaseModel):
    """Bounds on the root mean square (`typical`) and on the largest (`worst`) of the elements' relative errors.

    `off_by_one` is the share of an integer output that may have been rounded the other way. `least_spread` stands in
    for the output's own spread where that is smaller, as on inputs that are all zeros. No finite error counts
    as more than `largest_counted`, if that is set.
    """

    typical: float
    worst: float
    off_by_one: float = 0
    least_spread: float = 0
    largest_counted: float | None = None

    @property
    def is_unbounded(self) -> bool:
        """Whether honest results do not even agree on which elements are finite."""
        return self.worst >= UNBOUNDED

    def for_gross_faults(self) -> "Tolerance":
        """Loosen it for inputs far from their natural scale, where a few near-ties decide an honest kernel's error."""
        if self.typical > LOOSEST_USEFUL:
            return Tolerance(typical=UNBOUNDED, worst=UNBOUNDED)
        return self.model_copy(update={"typical": max(8 * self.typical, 0.01), "worst": max(8 * self.worst, 0.25)})

    def for_other_inputs(self, usual: "Tolerance", least: float = 0) -> "Tolerance":
        """Loosen it for inputs on which rounding errors add up. `usual` is the tolerance where they cancel."""
        if self.typical > LOOSEST_USEFUL:
            return Tolerance(typical=UNBOUNDED, worst=UNBOUNDED)
        typical = 2 * max(self.typical, usual.typical)
        worst = 2 * max(self.worst, usual.worst)
        return self.model_copy(update={"typical": max(typical, least), "worst": max(worst, 10 * least)})

    def for_widespread_faults(self, least: float, *, bounds_each_error: bool = False) -> "Tolerance":
        """Loosen it for inputs that leave few digits, so that any one element of an honest result may be far off."""
        typical = max(2 * self.typical, least) if self.typical < 2 * LOOSEST_USEFUL else UNBOUNDED
        largest = 4 * typical if bounds_each_error else None  # A sixteenth of the elements may then be anything.
        return self.model_copy(update={"typical": typical, "worst": UNBOUNDED, "largest_counted": largest})
