"""Checking one kernel over a range of sizes: at its ends, and at uneven sizes between."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError
from maxagent.evolve.shapes.judges import Judges, ShapeKey, key_of
from maxagent.evolve.shapes.sizes import LANES, block_sizes, roundest, uneven_sizes
from maxagent.judge import DEFAULT_TIMEOUT, CheckResult, Target
from maxagent.kernels.shapes import Shape, ShapeRange, SizeRange, config_sizes, describe_shape, highest, lowest, varying
from maxagent.kernels.workload import Workload
from maxagent.progress import Listener, Update, ignore

# How often a size's range is narrowed before it is given up. Each try is another chance for a fault to slip through.
_MOST_NARROWINGS = 4
_MOST_NARROWINGS_IF_WRONG = 1


@dataclass(frozen=True)
class SizeCheck:
    """The judge's verdict on a kernel at one shape."""

    shape: Shape
    result: CheckResult

    @property
    def has_passed(self) -> bool:
        return self.result.verdict == "correct"


@dataclass(frozen=True)
class CheckedRange:
    """The `ranges` in which a kernel has passed, or None if it failed even at the given shape, and every check made."""

    ranges: ShapeRange | None
    checks: list[SizeCheck]


class RangeChecker:
    """Checks one kernel. With `timed`, the checks have speed-ups too."""

    def __init__(self, judges: Judges, source: str, on_progress: Listener, *, timed: bool = False) -> None:
        self._judges = judges
        self._source = source
        self._on_progress = on_progress
        self._timed = timed
        self._checks: dict[tuple[ShapeKey, bool], SizeCheck] = {}

    @property
    def checks(self) -> list[SizeCheck]:
        """The checks so far, one for each shape."""
        return list({key: check for (key, _), check in self._checks.items()}.values())

    def first_failure(self, ranges: ShapeRange) -> SizeCheck | None:
        return next((check for check in self._checks_over(ranges) if not check.has_passed), None)

    def at(self, shape: Shape) -> SizeCheck:
        """The judge's usual check, unless the shape has had the stricter one."""
        if stricter := self._checks.get((key_of(shape), True)):
            return stricter
        if (key_of(shape), False) not in self._checks:
            self._announce(shape)
            result = self._judges.check(self._source, shape, timed=self._timed)
            self._checks[key_of(shape), False] = SizeCheck(shape, result)
        return self._checks[key_of(shape), False]

    def at_uneven(self, shape: Shape, ranges: ShapeRange) -> SizeCheck:
        """A check whose reduced shape leaves the sizes that vary in `ranges` the same remainders."""
        if (key_of(shape), True) not in self._checks:
            self._announce(shape)
            self._checks[key_of(shape), True] = SizeCheck(shape, self._keeping_remainders(shape, ranges))
        return self._checks[key_of(shape), True]

    def _checks_over(self, ranges: ShapeRange) -> Iterator[SizeCheck]:
        """All sizes that vary move together, so that their number adds no checks."""
        low, high = lowest(ranges), highest(ranges)
        blocks = block_sizes(self._source)
        between = {name: uneven_sizes(ranges[name], blocks).sizes for name in varying(ranges)}
        uneven = [
            low | {name: size for name, size in zip(between, sizes, strict=True) if size}
            for sizes in itertools.zip_longest(*between.values())
        ]
        for shape in (low, high, *uneven):
            yield self.at_uneven(shape, ranges) if shape in uneven else self.at(shape)

    def _keeping_remainders(self, shape: Shape, ranges: ShapeRange) -> CheckResult:
        at_low, at_high = (self._judges.task(end).full.extents() for end in (lowest(ranges), highest(ranges)))
        held = [position for position, pair in enumerate(zip(at_low, at_high, strict=False)) if pair[0] != pair[1]]
        blocks = block_sizes(self._source)
        modulus = math.lcm(LANES, *(uneven_sizes(ranges[name], blocks).block for name in varying(ranges)))
        result = self._judges.check(self._source, shape, timed=self._timed, held=held, modulus=modulus)
        is_too_large = result.verdict in ("unverified", "timeout")
        if is_too_large and modulus > LANES:
            return self._judges.check(self._source, shape, timed=self._timed, held=held, modulus=LANES)
        return result

    def _announce(self, shape: Shape) -> None:
        self._on_progress(Update(f"Checking at {describe_shape(shape)}"))


def check_range(
    workload: Workload,
    source: str,
    target: Target,
    ranges: Mapping[str, SizeRange],
    *,
    around: Mapping[str, int] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    cache: Path | None = None,
    on_progress: Listener = ignore,
) -> CheckedRange:
    """Find the part of `ranges`, which are for keys of the `CONFIG`, in which the kernel `source` is correct.

    That takes four or five checks if it is correct throughout. After a failure, the range is narrowed towards `around`,
    by default the workload's own shape, and is checked afresh.
    """
    own_shape = config_sizes(workload.source) | workload.shape | dict(around or {})
    for name, sizes in ranges.items():
        if name not in own_shape or not sizes.holds(own_shape[name]):
            raise InputError(f"The range {name}={sizes} must hold the workload's own size, {own_shape.get(name)}.")
    centre = {name: own_shape[name] for name in ranges}
    left = dict(ranges)
    narrowings: collections.Counter[str] = collections.Counter()
    with Judges(workload, target, timeout, cache) as judges:
        checker = RangeChecker(judges, source, on_progress)
        while failure := checker.first_failure(left):
            if failure.shape == centre:
                return CheckedRange(None, checker.checks)
            limit = _MOST_NARROWINGS_IF_WRONG if failure.result.verdict == "wrong" else _MOST_NARROWINGS
            for name in _sizes_at_fault(checker, failure.shape, centre, left):
                narrowings[name] += 1
                is_given_up = narrowings[name] > limit
                alone = SizeRange(centre[name], centre[name], left[name].step)
                left[name] = alone if is_given_up else _narrowed(left[name], centre[name], failure.shape[name])
        return CheckedRange(left, checker.checks)


def _sizes_at_fault(checker: RangeChecker, failed: Shape, centre: Shape, ranges: ShapeRange) -> list[str]:
    """The names whose size in `failed` breaks the kernel even alone, or else all that differ from the centre's."""
    changed = [name for name in failed if failed[name] != centre[name]]
    if len(changed) == 1:
        return changed
    is_an_end = failed in (lowest(ranges), highest(ranges))

    def fails_alone(name: str) -> bool:
        shape = centre | {name: failed[name]}
        return not (checker.at(shape) if is_an_end else checker.at_uneven(shape, ranges)).has_passed

    return [name for name in changed if fails_alone(name)] or changed


def _narrowed(sizes: SizeRange, centre: int, failed: int) -> SizeRange:
    """Move an end to a round size that is at most half as far from the centre as the one that `failed`."""
    near, far = centre // sizes.step, failed // sizes.step
    if far > near:
        return sizes._replace(high=roundest(near, (near + far) // 2) * sizes.step)
    half_way = -(-(near + far) // 2)
    return sizes._replace(low=roundest(half_way, min(near, 2 * half_way - 1)) * sizes.step)
