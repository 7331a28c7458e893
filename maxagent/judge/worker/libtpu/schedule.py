"""Reading the VLIW schedules that libtpu dumps. A core issues one bundle of operations in each cycle."""

import bisect
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

# A bundle starts as in `0x11 LB: > { op ;; op }`: an address, perhaps a label, and one `>` for each enclosing loop.
_BUNDLE = re.compile(r"\n *(?:0x[0-9a-f]+|\d+) +(?:[A-Z]{2})?: *>* *\{")
_REGION = re.compile(r"Start(?:/End empty)? region (?P<region>\d+)")
_BRANCH = re.compile(r"sbr\.rel\b(?P<operands>[^$]*?)target = \$region(?P<region>\d+)")
_PLACE = re.compile(r'"@(?P<place>[^@"]*)@')
_VECTOR_WORK = re.compile(r"= v(?!ld|st\b|nop)")
_DUMP_NAME = re.compile(r"\d+-(?P<instruction>.+)-\d+-final_bundles\.txt")


@dataclass(frozen=True)
class Span:
    """The bundles from `start` up to `end`, which a branch repeats or skips."""

    start: int
    end: int
    is_loop: bool
    place: str | None  # The place of the loop or `cond` in the kernel's jaxpr, unless the compiler made it.
    parent: int = 0  # The index of the span around it.


@dataclass(frozen=True)
class Schedule:
    """The compiled code of one kernel or fusion."""

    spans: list[Span]  # The first is the whole schedule, and each comes after its parent.
    owners: np.ndarray  # For each bundle, the index of the innermost span that holds it.
    text: str
    offsets: list[int]  # Where each bundle starts in the text, and then where the text ends.
    usage: dict[str, np.ndarray] = field(default_factory=dict)  # For each unit, the share of its slots in each bundle.

    def own_bundles(self) -> np.ndarray:
        """For each span, how many bundles it has outside its inner spans."""
        return np.bincount(self.owners, minlength=len(self.spans))

    def only_copies(self, span: Span) -> bool:
        """Whether the span's only vector operations are loads and stores."""
        return not _VECTOR_WORK.search(self.text, self.offsets[span.start], self.offsets[span.end])

    def mentions(self, span: Span, place: str) -> int:
        """How many operations in the span come from the jaxpr at `place`, or from one inside it."""
        start, end = self.offsets[span.start], self.offsets[span.end]
        return self.text.count(f'"@{place}@', start, end) + self.text.count(f'"@{place}/', start, end)


def kernel_name(index: int) -> str:
    """The name that we give a program's kernel, by which we find its schedule and its HLO instruction."""
    return f"judged_kernel_{index}_"


def parse_schedule(text: str, usage_text: str = "") -> Schedule:
    """Read a `final_bundles` dump, with the `utilization` dump that goes with it if there is one."""
    text = f"\n{text}"
    offsets = [match.start() for match in _BUNDLE.finditer(text)]
    spans, owners = [Span(0, len(offsets), is_loop=False, place=None)], np.zeros(len(offsets), int)
    outermost_first = sorted(_branch_spans(text, offsets), key=lambda span: (span.start, -span.end, span.is_loop))
    for span in outermost_first:
        if span.start < span.end:
            spans.append(replace(span, parent=int(owners[span.start])))
            owners[span.start : span.end] = len(spans) - 1
    return Schedule(spans, owners, text, [*offsets, len(text)], _parse_usage(usage_text, len(offsets)))


def _branch_spans(text: str, offsets: list[int]) -> list[Span]:
    """A branch backwards repeats the bundles from its target on, and one forwards skips those up to its target."""

    def bundle_of(match: re.Match[str]) -> int:
        return max(bisect.bisect(offsets, match.start()) - 1, 0)

    region_starts = {match["region"]: bundle_of(match) for match in _REGION.finditer(text)}
    spans = []
    for branch in _BRANCH.finditer(text):
        source, target = bundle_of(branch), region_starts.get(branch["region"])
        if target is None:
            continue
        location = _PLACE.search(branch["operands"])
        place = location["place"] if location else None
        if target <= source:
            spans.append(Span(target, source + 1, is_loop=True, place=place))
        else:
            spans.append(Span(source + 1, target, is_loop=False, place=place))
    return spans


def _parse_usage(text: str, bundles: int) -> dict[str, np.ndarray]:
    """After a heading come the units, their slots, another heading, and a row of used slots for each bundle."""
    lines = text.splitlines()
    if len(lines) != bundles + 4:
        return {}
    _, units, slot_counts, _, *rows = lines
    slots = np.array(slot_counts.split(), int)
    used = np.array(" ".join(rows).split(), int).reshape(bundles, len(slots))
    return dict(zip(units.split(", "), (used / np.maximum(slots, 1)).T, strict=False))


class Dumps:
    """The schedules in a folder, by the name of their HLO instruction."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        for file in sorted(folder.glob("*[0-9]-final_bundles.txt")):
            if match := _DUMP_NAME.fullmatch(file.name):
                self._files[match["instruction"]] = file

    def of_instruction(self, name: str) -> Schedule | None:
        file = self._files.get(name)
        return parse_schedule(file.read_text(errors="replace")) if file else None

    def of_kernel(self, name: str) -> Schedule | None:
        """The largest schedule whose instruction starts with this name, with its units' usage."""
        files = [file for instruction, file in self._files.items() if instruction.startswith(name)]
        if not files:
            return None
        largest = max(files, key=lambda file: file.stat().st_size)
        prefix = largest.name.rsplit("-", 2)[0]
        usage_file = next(largest.parent.glob(f"{prefix}-*-utilization.txt"), None)
        return parse_schedule(largest.read_text(errors="replace"), usage_file.read_text() if usage_file else "")
