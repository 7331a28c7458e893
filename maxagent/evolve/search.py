"""The loop: breed a generation, judge it on the pool, commit each verdict."""

from maxagent.evolve.breeding import Breeder
from maxagent.evolve.budget import Budget
from maxagent.evolve.operators import KNOB_OPERATORS
from maxagent.judge import CheckResult, Judge
from maxagent.judge.versions import tool_versions
from maxagent.progress import Listener, Update
from maxagent.runs import Candidate, Run, Store
from maxagent.sandbox import Pool


class Search:
    def __init__(self, store: Store, run: Run, budget: Budget, on_progress: Listener) -> None:
        self._store, self._run, self._budget, self._on_progress = store, run, budget, on_progress
        self._versions = tool_versions()
        self._breeder = Breeder(KNOB_OPERATORS, run.settings["seed"])
        self._done = 0
        self._best: Candidate | None = None
        for candidate in store.candidates(run):
            self._admit(candidate)

    def go(self, judge: Judge, pool: Pool) -> str:
        """Search until something stops it, and say what did."""
        # Two timings at once would slow each other down.
        exclusive = judge.target.evidence == "measured"
        if not self._done:
            source = self._run.settings["seed_source"]
            self._commit(source, next(pool.map(judge.evaluate, [source], exclusive=exclusive)), "seed", None, "")
        while count := self._budget.allowance(self._done, 1 if exclusive else pool.slots):
            children = self._breeder.breed(count)
            if not children:
                return "every setting of the knobs was tried" if self._done > 1 else "the seed has no KNOBS to turn"
            results = pool.map(judge.evaluate, [child.mutation.source for child in children], exclusive=exclusive)
            for child, result in zip(children, results, strict=True):
                self._commit(child.mutation.source, result, child.operator, child.parent.id, child.mutation.note)
        return "the time was used up" if self._budget.out_of_time else "the evaluations were used up"

    def _commit(self, source: str, result: CheckResult, operator: str, parent: str | None, note: str) -> None:
        candidate = self._store.add_candidate(
            self._run, source, result.to_json(), self._versions, operator=operator, parent=parent, note=note
        )
        self._admit(candidate)
        if candidate.is_correct:
            outcome = f"{result.time_ms:.4g} ms {result.evidence}{', the best so far' * (self._best is candidate)}"
        else:
            outcome = f"{result.verdict}: {result.reason}"
        message = f"{candidate.id} {note or operator}: {outcome}"
        self._on_progress(Update(message, self._done, self._budget.evaluations, notable=self._best is candidate))

    def _admit(self, candidate: Candidate) -> None:
        self._breeder.add(candidate)
        self._done += 1
        if candidate.is_correct and (self._best is None or candidate.rank_key < self._best.rank_key):
            self._best = candidate
