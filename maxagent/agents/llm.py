"""`Llm`, which lets a job use a language model, and the record of what models were asked."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from maxagent.agents.models import LlmClient, ModelSettings
from maxagent.errors import InputError
from maxagent.progress import Listener
from maxagent.runs import DEFAULT_FOLDER, Call, Run, SearchRun, Store

# The sessions are imported when they are needed, so that a search does not load the migration, nor that the judge.
if TYPE_CHECKING:
    from maxagent.agents.migration_session import LlmMigrationSession
    from maxagent.agents.search_session import LlmSearchSession


class Llm(ModelSettings):
    """Pass one as `llm=`. `Llm()` is the default Gemini model; `ModelSettings` describes the fields."""

    @classmethod
    def of_run(cls, run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> Self | None:
        """What a search last used, if it used any. The default is the latest search."""
        with Store(runs, create=False) as store:
            settings = store.search_run(run).settings.get("llm")
        return cls(**settings) if settings else None

    @classmethod
    def of_kernel_job(cls, run: SearchRun) -> Self:
        """What a job of `maxagent kernel` last used."""
        settings = run.settings["llm"]
        return cls(**settings) if settings else cls()

    def join(self, store: Store, run: Run, on_progress: Listener) -> "LlmSearchSession":
        """Go to work on a search, as `maxagent.evolve.Assistant` describes."""
        from maxagent.agents.search_session import LlmSearchSession

        return LlmSearchSession(LlmClient(self, store.folder, run, on_progress), store)

    def join_migration(
        self, source: Path, store_folder: Path, allow_unconfined: bool, on_progress: Listener
    ) -> "LlmMigrationSession":
        """Go to work on a migration, as `maxagent.migration.MigrationAssistant` describes."""
        from maxagent.agents.migration_session import LlmMigrationSession

        return LlmMigrationSession(self, source, store_folder, allow_unconfined, on_progress)


def calls(run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> list[Call]:
    """Every call to a model in a run, by default the latest run that made any."""
    with Store(runs, create=False) as store:
        if run is not None:
            return store.calls.of(store.run(run))
        for stored_run in store.runs():
            if found := store.calls.of(stored_run):
                return found
    raise InputError(f"No run in {runs} has called a model. Name another folder with --runs.")
