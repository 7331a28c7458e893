"""Reading the VLIW schedules that libtpu dumps. A core issues one bundle of operations per cycle."""

import bisect
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

# `0x11 LB: > { op ;; op }`: an address, perhaps a label, and one `>` per enclosing loop.
_BUNDLE = re.compile(r"\n *(?:0x[0-9a-f]+|\d+) +(?:[A-Z]{2})?: *>* *\{")
_REGION = re.compile(r"Start(?:/End empty)? region (\d+)")
_BRANCH = re.compile(r"sbr\.rel\b([^$]*?)target = \$region(\d+)")
_PLACE = re.compile(r'"@([^@"]*)@')
_VECTOR_WORK = re.compile(r"= v(?!ld|st\b|nop)")
_DUMP_NAME = re.compile(r"\d+-(.+)-\d+-final_bundles\.txt")


@dataclass(frozen=True)
class Span:
    """Bundles that a branch repeats or skips. `place` is that of the loop or `cond`, if the kernel's source has it."""

    start: int
    end: int
    is_loop: bool
    place: str | None
    parent: int  # An index into the schedule's spans. The first of those is the whole schedule.


@dataclass(frozen=True)
class Schedule:
    spans: list[Span]
    owners: np.ndarray  # For each bundle, the innermost span that holds it.
    text: str
    offsets: list[int]
    usage: dict[str, np.ndarray] = field(default_factory=dict)  # For each unit, the share of its slots per bundle.

    def own_bundles(self) -> np.ndarray:
        return np.bincount(self.owners, minlength=len(self.spans))

    def only_copies(self, span: Span) -> bool:
        """Whether its only vector operations are loads and stores."""
        return not _VECTOR_WORK.search(self.text, self.offsets[span.start], self.offsets[span.end])

    def mentions(self, span: Span, place: str) -> int:
        """How many operations in the span come from the jaxpr at `place`, or from one inside it."""
        start, end = self.offsets[span.start], self.offsets[span.end]
        return self.text.count(f'"@{place}@', start, end) + self.text.count(f'"@{place}/', start, end)


def kernel_name(index: int) -> str:
    return f"judged_kernel_{index}_"


def parse_schedule(text: str, usage: str = "") -> Schedule:
    text = f"\n{text}"
    offsets = [match.start() for match in _BUNDLE.finditer(text)]

    def bundle_of(match: re.Match[str]) -> int:
        return max(bisect.bisect(offsets, match.start()) - 1, 0)

    regions = {match[1]: bundle_of(match) for match in _REGION.finditer(text)}
    found = []
    for match in _BRANCH.finditer(text):
        source, target, place = bundle_of(match), regions.get(match[2]), _PLACE.search(match[1])
        if target is not None:
            start, end = (target, source + 1) if target <= source else (source + 1, target)
            found.append((start, end, target <= source, place[1] if place else None))
    spans, owners = [Span(0, len(offsets), False, None, 0)], np.zeros(len(offsets), int)
    for start, end, is_loop, where in sorted(found, key=lambda span: (span[0], -span[1], span[2])):
        if start < end:
            spans.append(Span(start, end, is_loop, where, int(owners[start])))
            owners[start:end] = len(spans) - 1
    return Schedule(spans, owners, text, [*offsets, len(text)], _parse_usage(usage, len(offsets)))


def _parse_usage(text: str, bundles: int) -> dict[str, np.ndarray]:
    """After a heading come the units, their slots, another heading, and a row of used slots per bundle."""
    lines = text.splitlines()
    if len(lines) != bundles + 4:
        return {}
    slots, rows = np.array(lines[2].split(), int), np.array(" ".join(lines[4:]).split(), int)
    return dict(zip(lines[1].split(", "), (rows.reshape(bundles, len(slots)) / np.maximum(slots, 1)).T, strict=False))


class Dumps:
    """The schedules in a folder, by the name of their HLO instruction."""

    def __init__(self, folder: Path) -> None:
        matches = (_DUMP_NAME.fullmatch(file.name) for file in sorted(folder.glob("*[0-9]-final_bundles.txt")))
        self._files = {match[1]: folder / match[0] for match in matches if match}

    def of_instruction(self, name: str) -> Schedule | None:
        file = self._files.get(name)
        return parse_schedule(file.read_text(errors="replace")) if file else None

    def of_kernel(self, name: str) -> Schedule | None:
        files = [file for instruction, file in self._files.items() if instruction.startswith(name)]
        if not files:
            return None
        file = max(files, key=lambda one: one.stat().st_size)
        usage = next(file.parent.glob(f"{file.name.rsplit('-', 2)[0]}-*-utilization.txt"), None)
        return parse_schedule(file.read_text(errors="replace"), usage.read_text() if usage else "")
