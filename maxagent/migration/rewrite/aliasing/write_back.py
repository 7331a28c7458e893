"""What must follow one write, so that every name which is still to be read sees it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from maxagent.migration.rewrite.aliasing.state import AliasState, Link, Origin, Overlap, Place

View = tuple[Place, Link]


@dataclass
class WriteBack:
    """The assignments that carry a write to the tensor at `link` over to its aliases. They run in this order:

    1. Each view in `stores` is put back into its parent.
    2. Each view in `refreshes` is taken from its parent again.
    3. Each holder in `rebinds` swaps the old value of the given place for the new one, if it holds that very array.
    4. Each view in `later_refreshes` is taken from such a holder again.

    `is_seen` says that something reads the result. `undecided` names a holder that may or may not have changed, in
    which case the write cannot be translated.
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
        """The places that surely get a new value."""
        written = {self.link.parent} if self.link else set()
        taken_again = {place for place, _ in (*self.refreshes, *self.later_refreshes)}
        return written | {link.parent for _, link in self.stores} | taken_again


def plan_write_back(origin: Origin, state: AliasState, needed: Collection[str], only_layout: bool) -> WriteBack:
    """Return what must follow a write to a tensor of this origin, for the `needed` holders to see it.

    A change of `only_layout`, such as `unsqueeze_`, reaches other names for the tensor but not its views.
    """
    reached = state.reached_from(origin)
    if only_layout:
        reached = {holder: overlap for holder, overlap in reached.items() if overlap is Overlap.SAME}
        state = AliasState({place: link for place, link in state.links.items() if not link.steps}, state.overlaps)
    live = sorted(holder for holder in reached if holder in needed)
    if not live:
        return WriteBack(origin.link)
    if origin.link is None:
        return WriteBack(None, is_seen=True, undecided=live[0])

    plan = WriteBack(origin.link, is_seen=True)
    # `chain` leads from the written tensor up to its root, and `family` adds every other certain view of that root.
    chain = state.ancestors(origin.link.parent)
    family = [*chain, *(place for place in state.links if state.ancestors(place)[-1] == chain[-1])]
    wanted = [place for place in family if place.holder in needed and not _is_beside(place, chain, state)]
    holders = {place.holder for place in family}
    for holder in live:  # One outside the family can be followed only if it may be the very same tensor as one inside.
        if holder in holders:
            continue
        path = state.ancestors(Place(holder, holder))
        if path[-1].parameter and path[-1].holder not in needed:
            path.pop()
        top = path[-1]
        if top.holder == chain[-1].holder:  # Another element of one container, which may be this one.
            if top.mentions or chain[-1].mentions:
                wanted.append(chain[-1])
                plan.later_refreshes += _downward(path, state)
            continue
        overlaps = state.overlaps.get(top.holder, {})
        same = next((place for place in family if overlaps.get(place.holder) is Overlap.SAME), None)
        if same is None:
            return WriteBack(None, is_seen=True, undecided=holder)
        wanted.append(same)
        plan.rebinds[top.holder] = same
        plan.later_refreshes += _downward(path, state)

    # The write goes up to the nearest tensor that all the wanted places are views of, and from there down to each.
    paths = [state.ancestors(place) for place in wanted]
    height = next(index for index, place in enumerate(chain) if all(place in path for path in paths))
    plan.stores = [(place, state.links[place]) for place in chain[:height]]
    refreshes = (view for path in paths for view in _downward(path[: path.index(chain[height]) + 1], state))
    plan.refreshes = [view for view in dict.fromkeys(refreshes) if view[0] not in chain]
    plan.later_refreshes = list(dict.fromkeys(plan.later_refreshes))
    return plan


def _downward(path: list[Place], state: AliasState) -> list[View]:
    """Return the views along `path`, which leads from a view up to a tensor, in the order in which they are taken."""
    known = {place: place for place in state.links}  # These carry their expressions.
    return [(known[place], state.links[place]) for place in reversed(path[:-1])]


def _is_beside(place: Place, chain: list[Place], state: AliasState) -> bool:
    """Return whether the place lies in another piece of the same split as the tensor that is written."""
    for ours in filter(None, map(state.links.get, chain)):
        for theirs in filter(None, map(state.links.get, state.ancestors(place))):
            if ours.steps and theirs.steps and (ours.parent, ours.steps[:-1]) == (theirs.parent, theirs.steps[:-1]):
                positions = {ours.steps[-1].position, theirs.steps[-1].position}
                if len(positions) == 2 and all(map(str.isdigit, positions)):
                    return True
    return False
