"""The records that the store returns: runs, their candidates, and what was later said of those."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, get_args

from maxagent.runs.ranking import Rank, rank_of
from maxagent.runs.results import SearchOutcome, StoredMigration, StoredResult, presumed_correct
from maxagent.runs.settings import CheckSettings, MigrationSettings, SearchSettings

Decision = Literal["approved", "rejected"]
RunKind = Literal["evolve", "check", "migrate"]

ModelAction = Literal["write", "fix", "edit", "rewrite", "crossover"]  # What a language model may do to make a kernel.
_BY = " by "


def model_operator(action: ModelAction, model: str) -> str:
    """The `operator` under which a model's kernel is stored, and from which `Candidate.model` reads its name."""
    return f"{action}{_BY}{model}"


@dataclass(frozen=True)
class Run:
    """What every kind of run has. Its `subject` is the name of a workload, or the path of a source tree."""

    kind: ClassVar[RunKind]

    id: str
    created: str
    subject: str


@dataclass(frozen=True)
class KernelRun(Run):
    """A run that judges candidates for one workload on one target."""

    target: str
    settings: CheckSettings


@dataclass(frozen=True)
class CheckRun(KernelRun):
    """A run of `maxagent check`. It has one candidate."""

    kind = "check"


@dataclass(frozen=True)
class SearchRun(KernelRun):
    """A run of `maxagent evolve` or `maxagent kernel`. It has no `result` until it has ended."""

    kind = "evolve"

    settings: SearchSettings
    result: SearchOutcome | None = None


@dataclass(frozen=True)
class MigrationRun(Run):
    """A run of `maxagent migrate` or `maxagent verify`. It has no `result` until it has ended."""

    kind = "migrate"

    settings: MigrationSettings
    result: StoredMigration | None = None


@dataclass(frozen=True)
class Candidate:
    """One judged kernel. `number` counts from 0 within its run, and `result` holds its current `check` fields.

    Once `maxagent measure` has given it a verdict, that is its `result`, and `run_result` is what its run had found.
    """

    id: str
    run: str
    number: int
    parent: str | None
    operator: str
    note: str
    source: str
    path: Path
    result: StoredResult
    tool_versions: dict[str, str]
    run_result: StoredResult | None = None
    decision: Decision | None = None

    @property
    def is_correct(self) -> bool:
        return self.result["verdict"] == "correct"

    @property
    def model(self) -> str | None:
        """The language model that wrote it, if one did."""
        action, _, model = self.operator.partition(_BY)
        return model if model and action in get_args(ModelAction) else None

    @property
    def rank_key(self) -> Rank:
        return rank_of(self.result, self.number)

    def as_in_its_run(self) -> Self:
        """The candidate as its run judged it, without any later measurement."""
        return dataclasses.replace(self, result=self.run_result or self.result, run_result=None)

    def as_presumed(self) -> Self:
        """The candidate as a search sees it, which takes an unchecked one to be correct."""
        return dataclasses.replace(self, result=presumed_correct(self.result))

    def to_json(self) -> dict[str, Any]:
        lineage = {"parent": self.parent, "operator": self.operator, "note": self.note}
        return {"id": self.id, "path": str(self.path), **lineage, **self.result, "decision": self.decision}


@dataclass(frozen=True)
class Review:
    """What a reviewer said of a candidate. Without a `decision` it is only a comment. The latest decision holds."""

    candidate: str
    created: str
    decision: Decision | None
    comment: str

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


@dataclass(frozen=True)
class Measurement:
    """A verdict that `maxagent measure` got from a device, after the candidate's run had judged it."""

    candidate: str
    created: str
    result: StoredResult
