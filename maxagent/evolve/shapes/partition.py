"""Cutting a range into pieces, in each of which one kernel is nearly the fastest throughout.

A blocked kernel's time is a staircase. Its padding is worst just after a multiple of its block, and nil at one.
So a range is cut at round numbers, and a piece is timed on both sides of those. The piece that loses most is cut next.
"""

import collections
import itertools
import math
from dataclasses import dataclass

from maxagent.evolve.shapes.judges import key_of
from maxagent.evolve.shapes.sizes import roundest
from maxagent.evolve.shapes.tuning import Tuner
from maxagent.kernels.shapes import Shape, ShapeRange, SizeRange, highest, varying

_NARROWEST_SHARE = 1 / 32  # Of its size. A narrower piece is not cut.
_SMALLEST_BLOCK = 32  # Of those whose padding is worth a timing of its own.


@dataclass(frozen=True)
class ServedRange:
    """Some sizes, the source of their kernel or None for the reference, and the shapes at which that was timed."""

    ranges: ShapeRange
    kernel: str | None
    samples: list[Shape]


def partition(ranges: ShapeRange, tuner: Tuner, most_shapes: int) -> list[ServedRange]:
    """Cut until no piece loses more than the tuner's tolerance, or until it has tuned for `most_shapes` more."""
    limit = tuner.shapes_tuned + most_shapes
    pieces = [ranges]
    while True:
        losses = [_weighted_loss(piece, ranges, tuner) for piece in pieces]
        if not any(losses) or tuner.shapes_tuned >= limit:
            return _merged(_with_few_kernels(pieces, tuner))
        worst = losses.index(max(losses))
        pieces[worst : worst + 1] = _cut(pieces[worst], tuner)


def samples_of(ranges: ShapeRange) -> list[Shape]:
    """The corners, the roundest size between, and the sizes at which padding is worst."""
    top = highest(ranges)
    corners = itertools.product(*((sizes.high, sizes.low) for sizes in ranges.values()))
    samples = [dict(zip(ranges, corner, strict=True)) for corner in corners]
    for name in varying(ranges):
        samples += [top | {name: size} for size in (_cut_point(ranges[name]), *_most_padded(ranges[name]))]
    return list({key_of(shape): shape for shape in samples}.values())


def _most_padded(sizes: SizeRange) -> list[int]:
    """The sizes just after the powers of two, and just after the roundest size unless the range starts at its like."""
    low, high, step = sizes
    powers = [step << shift for shift in range(high.bit_length())]
    padded = [power + step for power in powers if max(low, _SMALLEST_BLOCK) <= power < high]
    cut = _cut_point(sizes)
    starts_after_rounder_size = (low - step) % math.gcd(cut, powers[-1]) == 0
    return padded if starts_after_rounder_size else [*padded, cut + step]


def _cut_point(sizes: SizeRange) -> int:
    """The last size of the lower part."""
    return roundest(sizes.low // sizes.step, sizes.high // sizes.step - 1) * sizes.step


def _slowdowns(samples: list[Shape], tuner: Tuner) -> dict[str | None, float]:
    """The worst slowdown of the reference, of each kernel that wins somewhere, and of those tried everywhere."""
    winners = [tuner.fastest(shape) for shape in samples]
    tried = collections.Counter(source for shape in samples for source in tuner.tried_at(shape))
    kernels = [None, *winners, *(source for source, count in tried.items() if count == len(samples))]
    return {kernel: max(tuner.slowdown(kernel, shape) for shape in samples) for kernel in kernels}


def _loss(samples: list[Shape], tuner: Tuner) -> float:
    """The share of time that is lost at the worst of these shapes if one kernel serves them all."""
    return min(_slowdowns(samples, tuner).values()) - 1


def _cuttable(piece: ShapeRange) -> list[str]:
    return [name for name, sizes in piece.items() if sizes.high - sizes.low > _NARROWEST_SHARE * sizes.low]


def _octaves(sizes: SizeRange) -> float:
    return math.log2((sizes.high + sizes.step) / sizes.low)


def _weighted_loss(piece: ShapeRange, whole: ShapeRange, tuner: Tuner) -> float:
    """How much there is to gain by cutting a piece. Its width counts, or one sharp edge would take all the time."""
    loss = _loss(samples_of(piece), tuner)
    if loss <= tuner.tolerance or not _cuttable(piece):
        return 0.0
    return min(loss, 1.0) * math.prod(_octaves(piece[name]) for name in varying(whole))


def _cut(piece: ShapeRange, tuner: Tuner) -> list[ShapeRange]:
    """Cut across the size that is most to blame: with that one fixed, the least is lost."""
    samples = samples_of(piece)

    def loss_if_fixed(name: str) -> float:
        slices = ([shape for shape in samples if shape[name] == size] for size in {shape[name] for shape in samples})
        return max(_loss(shapes, tuner) for shapes in slices)

    name = min(_cuttable(piece), key=lambda name: (loss_if_fixed(name), -_octaves(piece[name])))
    sizes = piece[name]
    cut = _cut_point(sizes)
    return [piece | {name: sizes._replace(high=cut)}, piece | {name: sizes._replace(low=cut + sizes.step)}]


def _with_few_kernels(pieces: list[ShapeRange], tuner: Tuner) -> list[ServedRange]:
    """Each kernel costs several checks, so the one that is good enough for the most pieces takes them, and so on."""
    options = {}
    for number, piece in enumerate(pieces):
        slowdowns = _slowdowns(samples_of(piece), tuner)
        allowed = max(1 + tuner.tolerance, min(slowdowns.values()))
        options[number] = {kernel: slowdown for kernel, slowdown in slowdowns.items() if slowdown <= allowed}

    chosen: list[str | None] = []
    while unserved := [good for good in options.values() if good.keys().isdisjoint(chosen)]:
        counts = collections.Counter(kernel for good in unserved for kernel in good)
        chosen.append(max(counts, key=lambda kernel: (counts[kernel], -sum(good.get(kernel, 0) for good in unserved))))

    served = []
    for number, piece in enumerate(pieces):
        kernel = min((kernel for kernel in chosen if kernel in options[number]), key=options[number].__getitem__)
        served.append(ServedRange(piece, kernel, samples_of(piece)))
    return served


def _merged(pieces: list[ServedRange]) -> list[ServedRange]:
    """Join neighbours that have one kernel."""
    merged: list[ServedRange] = []
    for piece in pieces:
        while merged and (joined := _joined(merged[-1], piece)):
            merged.pop()
            piece = joined
        merged.append(piece)
    return merged


def _joined(first: ServedRange, second: ServedRange) -> ServedRange | None:
    differing = [name for name in first.ranges if first.ranges[name] != second.ranges[name]]
    if first.kernel != second.kernel or len(differing) != 1:
        return None
    lower, upper = first.ranges[differing[0]], second.ranges[differing[0]]
    if lower.high + lower.step != upper.low:
        return None
    ranges = first.ranges | {differing[0]: lower._replace(high=upper.high)}
    return ServedRange(ranges, first.kernel, first.samples + second.samples)
