"""The family trees of a run's leaders."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from maxagent.runs.standings import Standing

_LONGEST_CHAIN = 5


@dataclass(frozen=True)
class Branch:
    """A candidate with its descendants. `skipped` counts the ancestors just above it that are left out."""

    standing: Standing
    children: list["Branch"]
    skipped: int = 0

    def members(self) -> Iterator[Standing]:
        yield self.standing
        for child in self.children:
            yield from child.members()


def family_trees(standings: Sequence[Standing], leaders: Sequence[Standing]) -> list[Branch]:
    """The trees that lead to `leaders`. Of a long line without a fork or a leader, only the end is kept."""
    children = _children_towards(leaders, standings)
    leader_ids = {leader.id for leader in leaders}

    def branch(standing: Standing, skipped: int = 0) -> Branch:
        return Branch(standing, [shortened_branch(child) for child in children[standing.id]], skipped)

    def shortened_branch(start: Standing) -> Branch:
        chain = [start]
        while chain[-1].id not in leader_ids and len(children[chain[-1].id]) == 1:
            chain.append(children[chain[-1].id][0])
        skipped = max(len(chain) - _LONGEST_CHAIN, 0)
        return branch(chain[skipped], skipped)

    return [branch(root) for root in children[None]]


def _children_towards(leaders: Sequence[Standing], standings: Sequence[Standing]) -> dict[str | None, list[Standing]]:
    """By each candidate's id, its children that are leaders or their ancestors. The roots are under None."""
    by_id = {standing.id: standing for standing in standings}
    children: dict[str | None, list[Standing]] = defaultdict(list)
    reached = set()
    for leader in leaders:
        standing: Standing | None = leader
        while standing and standing.id not in reached:
            reached.add(standing.id)
            parent = by_id.get(standing.parent or "")
            children[parent.id if parent else None].append(standing)
            standing = parent
    return children
