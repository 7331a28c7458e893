"""What is known, at one point of a function, about which of its names share memory.

The analysis keeps two relations. A `Link` is a must-alias: a place is certainly a given view of another, so the new
code can take that view again. An `Overlap` is a may-alias between two holders. A holder is the code of a name or an
attribute, such as `x` or `self.cache`, and stands for its elements too if it is a container.
"""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

# The holder that stands for whatever keeps a tensor which came from code that the analysis cannot see into.
ELSEWHERE = "<elsewhere>"
_KEPT = "the tensor kept by "


def kept_by(function: str) -> str:
    """Return the holder that stands for a global, a closure or a cache from which a function returns tensors."""
    return _KEPT + function


def is_kept(holder: str) -> bool:
    return holder.startswith(_KEPT)


class Overlap(enum.IntEnum):
    """How two holders may share memory."""

    SAME = 1  # The very same tensor, or a container of it, if anything. The migrated code can test for that.
    PART = 2  # Perhaps a view.


@dataclass(frozen=True)
class Place:
    """Something that can be assigned to: a name, an attribute, or an element of a container.

    `holder` is the place's own code, or for an element that of its container. `mentions` are the places that evaluating
    it reads, such as `i` for `rows[i]`.
    """

    code: str
    holder: str
    mentions: frozenset[str] = frozenset()
    node: Any = field(default=None, compare=False)  # Its expression, if the source has one.
    is_variable: bool = field(default=False, compare=False)

    @property
    def parameter(self) -> str | None:
        """If this is an `argument_place`, the name of its parameter."""
        return self.code[1:-1] if self.code.startswith("<") and self.code != ELSEWHERE else None


def argument_place(parameter: str) -> Place:
    """Return the place that stands for the caller's tensor, whatever the parameter is later assigned."""
    return Place(f"<{parameter}>", f"<{parameter}>")


ViewKind = Literal[
    "index",  # `x[0]` or `x[1:]`.
    "unknown index",  # `x[i]`, where `i` may turn out to be a list or a tensor, which make a copy.
    "reshape",
    "transpose",
    "detach",
    "split",  # It gives a tuple of views.
    "element",  # One piece of a split, or one row in a loop or an unpacking.
    "other",  # Any other view, such as `narrow` or `diagonal`.
    "conversion",  # `x.float()`, which gives `x` itself if the dtype already fits.
    "contiguous",  # `x.contiguous()`, which gives `x` itself if its elements already lie in order.
    "reshape or copy",  # A reshape of a tensor whose elements may not lie in order.
]


@dataclass(frozen=True)
class ViewStep:
    """One operation that gives a view.

    `node` is its expression, and `mentions` are the places that its arguments read. An `element` step in a loop or an
    unpacking has no expression of its own, and takes the item at `position`.
    """

    kind: ViewKind
    node: Any = None
    mentions: frozenset[str] = frozenset()
    position: str = ""

    @property
    def may_copy(self) -> bool:
        """Whether it gives a view for some dtypes or sizes, and a copy for others."""
        return self.kind in ("conversion", "contiguous", "reshape or copy")


@dataclass(frozen=True)
class Link:
    """The fact that a tensor is certainly what `steps` make of `parent`. With no steps, it is `parent` itself."""

    parent: Place
    steps: tuple[ViewStep, ...] = ()

    @property
    def only_reshapes(self) -> bool:
        return all(step.kind == "reshape" for step in self.steps)

    @property
    def is_split(self) -> bool:
        """Whether it leads to a tuple of views."""
        return bool(self.steps) and self.steps[-1].kind == "split"

    @property
    def may_copy(self) -> bool:
        return any(step.may_copy for step in self.steps)

    @property
    def mentions(self) -> frozenset[str]:
        """The places that must keep their values for the view to be taken again.

        A reshape needs none, since the shapes of its two ends are enough to repeat it.
        """
        steps = () if self.only_reshapes else self.steps
        return self.parent.mentions.union(*(step.mentions for step in steps))


@dataclass(frozen=True)
class Origin:
    """Where an expression's memory comes from: certainly from `link`, and perhaps from the holders in `shares`.

    `shares` includes the parent of `link`. An empty origin is a new tensor.
    """

    link: Link | None = None
    shares: Mapping[str, Overlap] = field(default_factory=dict)

    def then(self, step: ViewStep | None) -> "Origin":
        """Return the origin of a view of this value. Without a `step`, the view is one that cannot be taken again."""
        if self.link and self.link.may_copy and step and step.kind in ("split", "element"):
            step = None  # The pieces of a copy could not be taken from the parent again.
        link = Link(self.link.parent, (*self.link.steps, step)) if self.link and step else None
        return Origin(link, dict.fromkeys(self.shares, Overlap.PART))

    @property
    def is_split(self) -> bool:
        """Whether it is certainly a tuple of views."""
        return self.link is not None and self.link.is_split

    def uncertain(self) -> "Origin":
        """Return the origin of something that may be this value, but need not be."""
        return Origin(None, self.shares)


def any_of(origins: Iterable[Origin]) -> Origin:
    """Return the origin of a value that may be any of these, or may hold them."""
    shares: dict[str, Overlap] = {}
    for origin in origins:
        for holder, overlap in origin.shares.items():
            shares[holder] = max(overlap, shares.get(holder, overlap))
    return Origin(None, shares)


def _is_under(code: str, name: str) -> bool:
    """Return whether `code` is the place `name`, or an attribute or an element of it."""
    return code == name or code.startswith((f"{name}.", f"{name}["))


@dataclass
class AliasState:
    """The aliases at one point of a function.

    `links` has the places that are certainly views. `overlaps` has every pair of holders that may share memory, under
    both of its members.
    """

    links: dict[Place, Link] = field(default_factory=dict)
    overlaps: dict[str, dict[str, Overlap]] = field(default_factory=dict)

    def copy(self) -> "AliasState":
        return AliasState(dict(self.links), {holder: dict(others) for holder, others in self.overlaps.items()})

    def merged(self, other: "AliasState") -> "AliasState":
        """Return what holds after either this state's branch or the other's has run."""
        result = self.copy()
        result.links = {place: link for place, link in self.links.items() if other.links.get(place) == link}
        for holder, others in other.overlaps.items():
            result.add(holder, others)
        return result

    def add(self, holder: str, shares: Mapping[str, Overlap]) -> None:
        """Record that `holder` may share memory with each of `shares`."""
        for other, overlap in shares.items():
            if other != holder:
                overlap = max(overlap, self.overlaps.setdefault(holder, {}).get(other, overlap))
                self.overlaps[holder][other] = overlap
                self.overlaps.setdefault(other, {})[holder] = overlap

    def reached_from(self, origin: Origin) -> dict[str, Overlap]:
        """Return every holder that may share memory with a value of this origin."""
        indirect = (
            Origin(None, {other: max(overlap, further) for other, further in self.overlaps.get(holder, {}).items()})
            for holder, overlap in origin.shares.items()
            if holder != ELSEWHERE
        )
        return dict(any_of([origin, *indirect]).shares)

    def ancestors(self, place: Place) -> list[Place]:
        """Return `place`, its parent, and so on up to the tensor that all of them are views of."""
        chain = [place]
        while link := self.links.get(chain[-1]):
            chain.append(link.parent)
        return chain

    def steps_behind(self, link: Link | None) -> list[ViewStep]:
        """Return every step from the tensor at the top of the link's chain down to the view."""
        steps: list[ViewStep] = []
        while link:
            steps[:0] = link.steps
            link = self.links.get(link.parent)
        return steps

    def is_view(self, place: Place) -> bool:
        return any(self.links[view].steps for view in self.ancestors(place)[:-1])

    def may_be_copy(self, link: Link) -> bool:
        """Return whether a step that may copy lies between a view and the tensor at the top of its chain."""
        above = (self.links[view] for view in self.ancestors(link.parent)[:-1])
        return any(step.may_copy for step in (link, *above))

    def assign(self, assignments: list[tuple[Place, Origin]]) -> None:
        """Give each place its new origin, all at once, as `a, b = b, a` does."""
        # The new values wait under temporary places while the old values of the real ones are forgotten.
        temporaries = [replace(place, code=f"<new {index}>") for index, (place, _) in enumerate(assignments)]
        reached = [self.reached_from(origin) for _, origin in assignments]
        for temporary, shares, (_, origin) in zip(temporaries, reached, assignments, strict=True):
            # The items of one container are taken for distinct, but two views of one tensor are not.
            is_item = origin.link is None and Overlap.PART not in origin.shares.values()
            self.add(temporary.code, shares if is_item else self.reached_from(origin))
            if origin.link:
                self.links[temporary] = origin.link
        for place, _ in assignments:
            self.forget(place.code)
        for temporary, (place, _) in zip(temporaries, assignments, strict=True):
            shares = dict(self.overlaps.get(temporary.code, {}))
            link = self.links.pop(temporary, None)
            self._drop_overlaps(temporary.code)
            self.add(place.holder, shares)
            if link and place.code == place.holder:
                self.links[place] = link

    def forget(self, code: str) -> None:
        """Drop what is known of a place that is assigned anew. Its views stay views of whatever it was a view of."""
        for place in [place for place in self.links if _is_under(place.code, code)]:
            own = self.links.pop(place)
            children = {child: link for child, link in self.links.items() if link.parent == place}
            if len(children) == 1 or not own.may_copy:  # Views of a copy would lose each other.
                for child, link in children.items():
                    self.links[child] = Link(own.parent, (*own.steps, *link.steps))
        self._pass_on_to_another_name(code)
        self.unlink(code)
        for holder in [holder for holder in self.overlaps if _is_under(holder, code)]:
            self._drop_overlaps(holder)

    def _pass_on_to_another_name(self, code: str) -> None:
        """If another name holds the very same tensor, make it the parent of this place's views."""
        children = {child: link for child, link in self.links.items() if link.parent.code == code}
        successor = next((child for child, link in children.items() if not link.steps and child.code[0] != "<"), None)
        if successor:
            self.links.update({child: Link(successor, link.steps) for child, link in children.items()})
            del self.links[successor]

    def unlink(self, code: str) -> None:
        """Drop the links that a place's new value breaks: those of views taken of it, or with its help."""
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
