"""Max Code: a language model at work on one migration, as `maxagent.migration.MigrationSession` describes."""

import dataclasses
from pathlib import Path

from maxagent import sandbox
from maxagent.agents.example_proposals import propose_examples
from maxagent.agents.models import LlmClient, ModelSettings
from maxagent.agents.repair import repair_modules
from maxagent.migration import MigrationResult, MissingExamples, ProposedExamples, Revision, SessionAccount
from maxagent.progress import Listener
from maxagent.runs import MigrationRun, Store

_CAPS = ("max_tokens", "max_cost", "price")


class LlmMigrationSession:
    """A model's help in one migration. The run that holds its calls is opened only when the first is needed.

    If an earlier migration of the same source never ended, its run is taken up, with its answers, caps and usage. That
    is how a migration that was killed goes on: it takes the same steps again, and finds their answers in the store.
    """

    def __init__(
        self, settings: ModelSettings, source: Path, store_folder: Path, allow_unconfined: bool, on_progress: Listener
    ) -> None:
        self._settings = settings
        self._subject = str(source.resolve())
        self._store_folder = store_folder
        self._allow_unconfined = allow_unconfined
        self._on_progress = on_progress
        self._client: LlmClient | None = None
        self._run: MigrationRun | None = None

    def propose_examples(self, missing: MissingExamples) -> list[ProposedExamples]:
        return propose_examples(missing, self._connect(), self._on_progress)

    def repair(self, revision: Revision) -> Revision:
        return repair_modules(revision, self._connect(), self._on_progress)

    def account(self) -> SessionAccount | None:
        if self._client is None:
            return None
        with Store(self._store_folder) as store:
            return SessionAccount(store.calls.usage([self._client.run]), self._client.trouble)

    def close(self, result: MigrationResult) -> MigrationRun | None:
        if self._run is not None:
            with Store(self._store_folder) as store:
                store.set_result(self._run, result.to_json())
        return self._run

    def _connect(self) -> LlmClient:
        if self._client is None:
            sandbox.require_confinement(self._allow_unconfined)  # What the model writes will be run.
            with Store(self._store_folder) as store:
                if run := self._unfinished_run(store):
                    settings = self._with_the_caps_of(run)
                    run = store.update_settings(run, {"llm": settings.to_json()})
                else:
                    settings = self._settings
                    run = store.add_migration_run(self._subject, {"llm": settings.to_json()})
            self._run = run
            self._client = LlmClient(settings, store.folder, run, self._on_progress)
        return self._client

    def _unfinished_run(self, store: Store) -> MigrationRun | None:
        """The latest migration of this source that used a model, if it never ended."""
        for run in store.migration_runs():
            if run.subject == self._subject and run.settings.get("llm"):
                return run if run.result is None else None
        return None

    def _with_the_caps_of(self, run: MigrationRun) -> ModelSettings:
        """A cap holds across resumes, unless the user has now given another."""
        earlier = ModelSettings(**run.settings["llm"])
        not_given = [cap for cap in _CAPS if getattr(self._settings, cap) == getattr(ModelSettings, cap)]
        return dataclasses.replace(self._settings, **{cap: getattr(earlier, cap) for cap in not_given})
