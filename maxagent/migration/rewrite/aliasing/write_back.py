"""What must follow one write, so that every name which is still to be read sees it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from maxagent.migration.rewrite.aliasing.memory import Link, Memory, Origin, Overlap, Place

View = tuple[Place, Link]


@dataclass
class WriteBack:
    """After the tensor at `link` is written, in this order:

    `stores` are put into their parents, `refreshes` are taken from theirs again, each holder in `rebinds` swaps the
    old value of a place for its new one if it has it, and `later_refreshes` are taken from those holders again.
    `undecided` names a holder that may or may not have changed, and rules all of that out.
    """

    link: Link | None
    is_seen: bool = False
    undecided: str | None = None
    stores: list[View] = field(default_factory=list)
    refreshes: list[View] = field(default_factory=list)
    rebinds: dict[str, Place] = field(default_factory=dict)
    later_refreshes: list[View] = field(default_factory=list)

    @property
    def views(self) -> list[View]:
        return [*self.stores, *self.refreshes, *self.later_refreshes]

    @property
    def changed(self) -> set[Place]:
        written = {self.link.parent} if self.link else set()
        taken_again = {place for place, _ in (*self.refreshes, *self.later_refreshes)}
        return written | {link.parent for _, link in self.stores} | taken_again


def plan_write_back(origin: Origin, memory: Memory, needed: Collection[str], only_layout: bool) -> WriteBack:
    """`needed` are the holders that are still to be read.

    A change of layout, such as `unsqueeze_`, reaches other names for the tensor but not its views.
    """
    reached = memory.reached_from(origin)
    if only_layout:
        reached = {holder: overlap for holder, overlap in reached.items() if overlap is Overlap.SAME}
        memory = Memory({place: link for place, link in memory.links.items() if not link.steps}, memory.overlaps)
    live = sorted(holder for holder in reached if holder in needed)
    if not live:
        return WriteBack(origin.link)
    if origin.link is None:
        return WriteBack(None, is_seen=True, undecided=live[0])

    plan = WriteBack(origin.link, is_seen=True)
    chain = memory.ancestors(origin.link.parent)
    family = [*chain, *(place for place in memory.links if memory.ancestors(place)[-1] == chain[-1])]
    wanted = [place for place in family if place.holder in needed and not _is_beside(place, chain, memory)]
    holders = {place.holder for place in family}
    for holder in live:
        if holder in holders:
            continue
        path = memory.ancestors(Place(holder, holder))
        if path[-1].parameter and path[-1].holder not in needed:
            path.pop()
        top = path[-1]
        if top.holder == chain[-1].holder:  # Another element of one container, which may be this one.
            if top.mentions or chain[-1].mentions:
                wanted.append(chain[-1])
                plan.later_refreshes += _downward(path, memory)
            continue
        overlaps = memory.overlaps.get(top.holder, {})
        twin = next((place for place in family if overlaps.get(place.holder) is Overlap.SAME), None)
        if twin is None:
            return WriteBack(None, is_seen=True, undecided=holder)
        wanted.append(twin)
        plan.rebinds[top.holder] = twin
        plan.later_refreshes += _downward(path, memory)

    paths = [memory.ancestors(place) for place in wanted]
    height = next(index for index, place in enumerate(chain) if all(place in path for path in paths))
    plan.stores = [(place, memory.links[place]) for place in chain[:height]]
    refreshes = (view for path in paths for view in _downward(path[: path.index(chain[height]) + 1], memory))
    plan.refreshes = [view for view in dict.fromkeys(refreshes) if view[0] not in chain]
    plan.later_refreshes = list(dict.fromkeys(plan.later_refreshes))
    return plan


def _downward(path: list[Place], memory: Memory) -> list[View]:
    """`path` leads from a view up to what it is a view of."""
    known = {place: place for place in memory.links}  # These carry their expressions.
    return [(known[place], memory.links[place]) for place in reversed(path[:-1])]


def _is_beside(place: Place, chain: list[Place], memory: Memory) -> bool:
    """Whether it lies in another piece of the same split as the tensor that is written."""
    for ours in filter(None, map(memory.links.get, chain)):
        for theirs in filter(None, map(memory.links.get, memory.ancestors(place))):
            if ours.steps and theirs.steps and (ours.parent, ours.steps[:-1]) == (theirs.parent, theirs.steps[:-1]):
                positions = {ours.steps[-1].position, theirs.steps[-1].position}
                if len(positions) == 2 and all(map(str.isdigit, positions)):
                    return True
    return False
