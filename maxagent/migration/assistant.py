"""What a language model may do for a migration. `maxagent.agents` implements it, and `maxagent.Llm` is the way in.

An assistant only suggests. Its examples count once they run under PyTorch, and its repairs once they verify.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from maxagent.migration.examples.proposals import MissingExamples
from maxagent.migration.examples.recording import ProposedExamples
from maxagent.migration.output.result import MigrationResult
from maxagent.migration.repair.revision import Revision
from maxagent.progress import Listener
from maxagent.runs import MigrationRun, Usage


@dataclass(frozen=True)
class SessionAccount:
    """What an assistant's calls used. `trouble` says why it had to stop early, if it had to."""

    usage: Usage
    trouble: str | None


class MigrationSession(Protocol):
    """An assistant at work on one migration."""

    def propose_examples(self, missing: MissingExamples) -> list[ProposedExamples]:
        """Examples that run the missing modules, as `missing.try_example` has shown."""

    def repair(self, revision: Revision) -> Revision:
        """A revision in which as many of the failing modules verify as it could manage, and no other is broken."""

    def account(self) -> SessionAccount | None:
        """What it has used so far, or None if it has not been asked anything."""

    def close(self, result: MigrationResult) -> MigrationRun | None:
        """Mark the migration as ended. Returns the run that holds the assistant's calls, if it has one."""


class MigrationAssistant(Protocol):
    """What `migrate` takes as its `llm`."""

    def join_migration(
        self, source: Path, store_folder: Path, allow_unconfined: bool, on_progress: Listener
    ) -> MigrationSession:
        """Begin a session, which stores its calls in `store_folder`. It sends nothing until it is asked for help."""
