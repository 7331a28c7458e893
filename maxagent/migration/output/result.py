"""What `migrate` and `verify` return."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from maxagent.migration.protocol.slow_lines import SlowLine
from maxagent.migration.rewrite import Gap
from maxagent.migration.verify.comparison import ParityStatus
from maxagent.migration.verify.coverage import FileCoverage
from maxagent.migration.verify.precision import Precision
from maxagent.migration.verify.sharded import ShardingStatus
from maxagent.migration.verify.training import TrainingStatus
from maxagent.runs import Usage
from maxagent.runs.results import StoredMigration


@dataclass(frozen=True)
class ModuleStatus:
    """How one class that derives from `nn.Module` fared, or one function or method that an example yields.

    `error` is its largest difference from PyTorch, as a share of the output's scale, in the examples that it was in.
    `precision` is given for a class that matches in float32, and was the top module of an example or tried alone.
    """

    file: str
    name: str
    status: ParityStatus
    reason: str
    error: float | None = None
    jittable: bool | None = None
    precision: Precision | None = None


@dataclass(frozen=True)
class Repair:
    """A function that a language model wrote, such as `Block.__call__`."""

    file: str
    function: str
    model: str


@dataclass(frozen=True)
class MigrationResult:
    """The outcome of a migration, or of checking one again. `support` is the name of the support library's module.

    `problems` are the files that could not be migrated, and `left_alone` those that were not copied, with reasons.
    `unrun_lines` are the statements that no example reached. Only `verify` checks `sharding`. `conflicts` are the files
    in which the user's edits could not be merged with the new migration. `functions` are those that examples yield.
    `coverage` has each file that the rules changed. Unlike other lines here, `slow_lines` are those of migrated files.
    """

    out: Path
    support: str
    modules: list[ModuleStatus]
    untranslated: list[Gap] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    left_alone: dict[str, str] = field(default_factory=dict)
    unrun_lines: dict[str, list[int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    training: TrainingStatus | None = None
    sharding: ShardingStatus | None = None
    conflicts: list[str] = field(default_factory=list)
    functions: list[ModuleStatus] = field(default_factory=list)
    coverage: list[FileCoverage] = field(default_factory=list)
    slow_lines: list[SlowLine] = field(default_factory=list)

    @property
    def succeeded(self) -> bool:
        """Whether every file was migrated and nothing failed. What is unverified has not failed."""
        statuses = [module.status for module in (*self.modules, *self.functions)]
        statuses += [check.status for check in (self.training, self.sharding) if check]
        has_failed = any(status not in ("verified", "unverified") for status in statuses)
        return not (has_failed or self.problems or self.conflicts)

    def to_json(self) -> StoredMigration:
        untranslated = [{"file": gap.file, "line": gap.line, "reason": gap.reason} for gap in self.untranslated]
        return cast(StoredMigration, {**dataclasses.asdict(self), "out": str(self.out), "untranslated": untranslated})
