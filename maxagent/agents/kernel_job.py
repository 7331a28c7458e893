"""The context of a `maxagent kernel` job: what the nodes of its graph share, and a checkpoint cannot hold."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

from maxagent.agents.answers import usable_text
from maxagent.agents.llm import Llm
from maxagent.agents.models import LlmClient, Purpose
from maxagent.agents.prompting import kernel_prompt
from maxagent.judge import Judge, find_target, open_judge
from maxagent.kernels.workload import Workload
from maxagent.progress import Listener, Update
from maxagent.replies import BadAnswer
from maxagent.runs import SearchRun, Store, StoredResult

_TRIES = 3  # For a reference or a plan.


@dataclasses.dataclass
class KernelJobContext:
    """One job's store, run, LLM client and judges. `settings` is what the user asked for. Close it after use."""

    store: Store
    run: SearchRun
    allow_unconfined: bool
    on_progress: Listener

    def __post_init__(self) -> None:
        self.settings = self.run.settings["kernel"]
        self.client = LlmClient(Llm.of_kernel_job(self.run), self.store.folder, self.run, self.on_progress)
        self._open_judges = contextlib.ExitStack()

    def close(self) -> None:
        """Close the judges that were opened. It may be called more than once."""
        self._open_judges.close()

    @functools.cached_property
    def judge(self) -> Judge:
        """The judge for the run's reference. It is opened on first use, when a model's reference has been approved."""
        self.on_progress(Update(f"Tracing the reference of {self.run.subject}"))
        return self.judge_for(self.run.settings["workload"]["source"])

    def judge_for(self, reference: str) -> Judge:
        """Open a judge for the source of a reference. Raises `InputError` if that does not run."""
        settings = self.run.settings
        workload = dataclasses.replace(Workload(**settings["workload"]), source=reference)
        opened = open_judge(workload, find_target(self.run.target), settings["timeout"], self.store.folder)
        return self._open_judges.enter_context(opened)

    def prompt(self, name: str, result: StoredResult | None = None, **values: Any) -> str:
        """Fill in a prompt about the job's kernel. Until there is a `result`, it shows what rules would write."""
        draft = self._first_draft if result is None else None
        return kernel_prompt(name, self.judge, result, original=self.settings["original"], draft=draft, **values)

    def ask_until_usable(
        self, topic: Literal["reference", "plan"], prompt_for: Callable[[str | None], str], read: Callable[[str], str]
    ) -> str:
        """Ask until `read` takes a reply, or raise `BadAnswer` after a few tries.

        `prompt_for` gets the complaint about the last reply, which `read` makes by raising `BadAnswer`.
        """
        calls = self.store.calls.of(self.run)
        refused = sum(1 for call in calls if Purpose.of(call).topic == topic and call.outcome)
        # A job that was killed goes over the same tries again. One that gave up gets new ones when it is resumed.
        first_turn = refused - refused % _TRIES
        complaint = None
        for turn in range(first_turn, first_turn + _TRIES):
            model = self.client.model_for_turn(turn)
            self.on_progress(Update(f"Asking {model} for a {topic}"))
            call = self.client.ask(Purpose(topic, str(turn + 1)), prompt_for(complaint), model)
            try:
                return read(usable_text(call))
            except BadAnswer as error:
                complaint = str(error)
                self.client.record_outcome(call, complaint)
        raise BadAnswer(f"No usable {topic} came in {_TRIES} tries; of the last, {complaint}")

    @functools.cached_property
    def _first_draft(self) -> str | None:
        """The workload's seed, or else the drafter's first kernel, if it can write one."""
        return self.judge.workload.seed_source or next((draft.source for draft in self.judge.drafts().kernels), None)
