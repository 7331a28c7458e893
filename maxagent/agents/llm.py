"""`Llm`, which lets a job use a language model, and the record of what it was asked."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from maxagent.agents.models import LlmClient, ModelSettings
from maxagent.errors import InputError
from maxagent.progress import Listener
from maxagent.runs import DEFAULT_FOLDER, Call, Run, Store

if TYPE_CHECKING:
    from maxagent.agents.operators import SearchHelper


class Llm(ModelSettings):
    """Pass one as `llm=`. `Llm()` is the default Gemini model; `ModelSettings` describes the fields."""

    @classmethod
    def of_run(cls, run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> Self | None:
        """What a search last used, if it used any. The default is the latest search."""
        with Store(runs, create=False) as store:
            settings = store.run(run, ("evolve",)).settings.get("llm")
        return cls(**settings) if settings else None

    def join(self, store: Store, run: Run, on_progress: Listener) -> "SearchHelper":
        from maxagent.agents.operators import SearchHelper

        return SearchHelper(LlmClient(self, store.folder, run, on_progress), store)


def calls(run: str | None = None, *, runs: str | Path = DEFAULT_FOLDER) -> list[Call]:
    """Every call to a model in a run, by default the latest run that made any."""
    with Store(runs, create=False) as store:
        if run is not None:
            return store.calls.of(store.run(run, ("evolve", "migrate", "check")))
        if found := next(filter(None, map(store.calls.of, store.newest_first())), None):
            return found
    raise InputError(f"No run in {runs} has called a model. Name another folder with --runs.")
