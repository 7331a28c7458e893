"""The run under which a migration's calls to a model are recorded. It is opened when the first is needed."""

import dataclasses
from pathlib import Path

from maxagent import sandbox
from maxagent.agents.llm import Llm
from maxagent.agents.models import LlmClient
from maxagent.migration.output.report import MigrationResult
from maxagent.progress import Listener
from maxagent.runs import MigrationRun, Store

_CAPS = ("max_tokens", "max_cost", "price")


class Ledger:
    def __init__(self, llm: Llm, folder: Path, source: Path, allow_unconfined: bool, on_progress: Listener) -> None:
        self._llm, self._folder, self._subject = llm, folder, str(source.resolve())
        self._allow_unconfined, self._on_progress = allow_unconfined, on_progress
        self._client: LlmClient | None = None
        self._run: MigrationRun | None = None

    def client(self) -> LlmClient:
        """A migration of the same source that never ended is taken up, with its answers, its caps and its usage."""
        if self._client is None:
            sandbox.require_confinement(self._allow_unconfined)
            with Store(self._folder) as store:
                earlier = (one for one in store.migration_runs() if one.subject == self._subject)
                run = next((one for one in earlier if one.settings.get("llm")), None)
                if run is None or run.result is not None:
                    run = store.add_migration_run(self._subject, {"llm": self._llm.to_json()})
                else:
                    earlier_llm = Llm(**run.settings["llm"])
                    caps = {name: getattr(earlier_llm, name) for name in _CAPS if self._is_default(name)}
                    self._llm = dataclasses.replace(self._llm, **caps)
                    run = store.update_settings(run, {"llm": self._llm.to_json()})
            self._run = run
            self._client = LlmClient(self._llm, store.folder, run, self._on_progress)
        return self._client

    def _is_default(self, field: str) -> bool:
        return bool(getattr(self._llm, field) == getattr(Llm, field))

    def added_to(self, result: MigrationResult) -> MigrationResult:
        if self._client is None:
            return result
        with Store(self._folder) as store:
            usage = store.calls.usage([self._client.run])
        notes = [f"{trouble}, so rules alone did the rest." for trouble in [self._client.trouble] if trouble]
        return dataclasses.replace(result, usage=usage, notes=[*result.notes, *notes])

    def close(self, result: MigrationResult) -> MigrationRun | None:
        if self._run is None:
            return None
        with Store(self._folder) as store:
            store.set_result(self._run, result.to_json())
        return self._run
