"""What is known, at one point of a function, about which of its names share memory."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

# It stands for whatever holds a tensor that came from code which the analysis cannot see into.
ELSEWHERE = "<elsewhere>"
_KEPT = "the tensor kept by "


def kept_by(function: str) -> str:
    """The holder that stands for a global, a closure or a cache from which a function returns tensors."""
    return _KEPT + function


def is_kept(holder: str) -> bool:
    return holder.startswith(_KEPT)


class Overlap(enum.IntEnum):
    SAME = 1  # The very same tensor, or a container of it, if anything. The migrated code can test for that.
    PART = 2  # Perhaps a view.


@dataclass(frozen=True)
class Place:
    """What can be assigned to: a name, an attribute, or an element of a container.

    `holder` is the place itself, or for an element its container. `mentions` are the places that `code` reads.
    """

    code: str
    holder: str
    mentions: frozenset[str] = frozenset()
    node: Any = field(default=None, compare=False)
    is_variable: bool = field(default=False, compare=False)

    @property
    def parameter(self) -> str | None:
        """If this is the caller's tensor, the name under which it came in."""
        return self.code[1:-1] if self.code.startswith("<") and self.code != ELSEWHERE else None


def argument_place(parameter: str) -> Place:
    return Place(f"<{parameter}>", f"<{parameter}>")


StepKind = Literal[
    "index",
    "unknown index",
    "reshape",
    "transpose",
    "detach",
    "split",
    "element",
    "other",
    "conversion",
    "contiguous",
    "reshape or copy",
]


@dataclass(frozen=True)
class Step:
    """One operation that gives a view. An `element` step has no expression, and takes the item at `position`."""

    kind: StepKind
    node: Any = None
    mentions: frozenset[str] = frozenset()
    position: str = ""

    @property
    def is_doubtful(self) -> bool:
        """Whether it gives a view for some dtypes or sizes, and a copy for others."""
        return self.kind in ("conversion", "contiguous", "reshape or copy")


@dataclass(frozen=True)
class Link:
    """A tensor is certainly what `steps` make of `parent`."""

    parent: Place
    steps: tuple[Step, ...] = ()

    @property
    def only_reshapes(self) -> bool:
        return all(step.kind == "reshape" for step in self.steps)

    @property
    def is_doubtful(self) -> bool:
        return any(step.is_doubtful for step in self.steps)

    @property
    def mentions(self) -> frozenset[str]:
        """The shapes of its two ends are enough to repeat a reshape."""
        steps = () if self.only_reshapes else self.steps
        return self.parent.mentions.union(*(step.mentions for step in steps))


@dataclass(frozen=True)
class Origin:
    """Where an expression's memory comes from. `shares` is by holder, and includes the parent of `link`."""

    link: Link | None = None
    shares: Mapping[str, Overlap] = field(default_factory=dict)

    def then(self, step: Step | None) -> "Origin":
        """A view of it. Without a `step`, one that cannot be repeated."""
        if self.link and self.link.is_doubtful and step and step.kind in ("split", "element"):
            step = None  # The pieces of a copy could not be taken from the parent again.
        link = Link(self.link.parent, (*self.link.steps, step)) if self.link and step else None
        return Origin(link, dict.fromkeys(self.shares, Overlap.PART))

    def perhaps(self) -> "Origin":
        return Origin(None, self.shares)


def any_of(origins: Iterable[Origin]) -> Origin:
    shares: dict[str, Overlap] = {}
    for origin in origins:
        for holder, overlap in origin.shares.items():
            shares[holder] = max(overlap, shares.get(holder, overlap))
    return Origin(None, shares)


def _is_under(code: str, name: str) -> bool:
    return code == name or code.startswith((f"{name}.", f"{name}["))


@dataclass
class Memory:
    """`links` are certain. `overlaps` holds, for both members of a pair, all that is possible."""

    links: dict[Place, Link] = field(default_factory=dict)
    overlaps: dict[str, dict[str, Overlap]] = field(default_factory=dict)

    def copy(self) -> "Memory":
        return Memory(dict(self.links), {holder: dict(others) for holder, others in self.overlaps.items()})

    def merged(self, other: "Memory") -> "Memory":
        """What holds after one of two branches."""
        result = self.copy()
        result.links = {place: link for place, link in self.links.items() if other.links.get(place) == link}
        for holder, others in other.overlaps.items():
            result.add(holder, others)
        return result

    def add(self, holder: str, shares: Mapping[str, Overlap]) -> None:
        for other, overlap in shares.items():
            if other != holder:
                overlap = max(overlap, self.overlaps.setdefault(holder, {}).get(other, overlap))
                self.overlaps[holder][other] = overlap
                self.overlaps.setdefault(other, {})[holder] = overlap

    def reached_from(self, origin: Origin) -> dict[str, Overlap]:
        """Every holder that may share memory with a value of this origin."""
        indirect = (
            Origin(None, {other: max(overlap, further) for other, further in self.overlaps.get(holder, {}).items()})
            for holder, overlap in origin.shares.items()
            if holder != ELSEWHERE
        )
        return dict(any_of([origin, *indirect]).shares)

    def ancestors(self, place: Place) -> list[Place]:
        """From `place` itself up to the tensor that all of them are views of."""
        chain = [place]
        while link := self.links.get(chain[-1]):
            chain.append(link.parent)
        return chain

    def is_view(self, place: Place) -> bool:
        return any(self.links[view].steps for view in self.ancestors(place)[:-1])

    def may_be_copy(self, link: Link) -> bool:
        """Whether a doubtful step lies between a view and the tensor that it may be a view of."""
        above = (self.links[view] for view in self.ancestors(link.parent)[:-1])
        return any(each.is_doubtful for each in (link, *above))

    def assign(self, assignments: list[tuple[Place, Origin]]) -> None:
        """All at once, as in `a, b = b, a`."""
        pending = [replace(place, code=f"<new {index}>") for index, (place, _) in enumerate(assignments)]
        reached = [self.reached_from(origin) for _, origin in assignments]
        for stand_in, shares, (_, origin) in zip(pending, reached, assignments, strict=True):
            # The items of one container are taken for distinct, but two views of one tensor are not.
            is_item = origin.link is None and Overlap.PART not in origin.shares.values()
            self.add(stand_in.code, shares if is_item else self.reached_from(origin))
            if origin.link:
                self.links[stand_in] = origin.link
        for place, _ in assignments:
            self.forget(place.code)
        for stand_in, (place, _) in zip(pending, assignments, strict=True):
            shares = dict(self.overlaps.get(stand_in.code, {}))
            link = self.links.pop(stand_in, None)
            self._drop_overlaps(stand_in.code)
            self.add(place.holder, shares)
            if link and place.code == place.holder:
                self.links[place] = link

    def forget(self, code: str) -> None:
        """The place is assigned anew. Its views stay views of whatever it was a view of."""
        for place in [place for place in self.links if _is_under(place.code, code)]:
            own = self.links.pop(place)
            children = {child: link for child, link in self.links.items() if link.parent == place}
            if len(children) == 1 or not own.is_doubtful:  # Views of a copy would lose each other.
                for child, link in children.items():
                    self.links[child] = Link(own.parent, (*own.steps, *link.steps))
        self._pass_on_to_another_name(code)
        self.unlink(code)
        for holder in [holder for holder in self.overlaps if _is_under(holder, code)]:
            self._drop_overlaps(holder)

    def _pass_on_to_another_name(self, code: str) -> None:
        children = {child: link for child, link in self.links.items() if link.parent.code == code}
        heir = next((child for child, link in children.items() if not link.steps and child.code[0] != "<"), None)
        if heir:
            self.links.update({child: Link(heir, link.steps) for child, link in children.items()})
            del self.links[heir]

    def unlink(self, code: str) -> None:
        """The place has another value, so views that were taken of it, or with its help, cannot be taken again."""
        self.links = {
            place: link
            for place, link in self.links.items()
            if not any(_is_under(other, code) for other in (link.parent.code, *link.mentions))
        }

    def _drop_overlaps(self, holder: str) -> None:
        for other in self.overlaps.pop(holder, {}):
            del self.overlaps[other][holder]
            if not self.overlaps[other]:
                del self.overlaps[other]
