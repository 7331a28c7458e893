"""Checking only the candidates that could win.

For a large workload, an estimate takes a second and a check of the outputs takes minutes. A search therefore breeds
from unchecked candidates as if they were correct, and now and then has the fastest checked. The store holds them as
`unverified`, so none can win or be exported until it has passed.
"""

import collections

from maxagent.evolve.evaluation import Evaluator, describe_outcome
from maxagent.evolve.population import Member, Population, best_first
from maxagent.judge import CheckResult
from maxagent.progress import Listener, Update
from maxagent.runs import Candidate, SearchRun, Store
from maxagent.runs.results import is_unchecked

CANDIDATES_PER_CHECK = 32

_FAILURES_BEFORE_DOUBT = 2  # After these, a structure of which nothing has passed must show that it can.
_MOST_FAILURES = 6  # In one round, if the run has a correct candidate to fall back on.


class Screening:
    """Has the unchecked candidates of a run checked, fastest first."""

    def __init__(self, store: Store, run: SearchRun, evaluator: Evaluator, on_progress: Listener) -> None:
        self._store = store
        self._run = run
        self._evaluator = evaluator
        self._on_progress = on_progress

    def check_fastest(self, population: Population) -> bool:
        """Check until the fastest candidate that has not failed is correct. Return whether any has failed."""
        timed = [member for family in population.families.values() for member in family if member.cost]
        failures: collections.Counter[bytes] = collections.Counter()
        for member in best_first(timed):
            candidate = self._store.candidate(member.id)
            if is_unchecked(candidate.result) and candidate.decision != "rejected":
                if failures.total() >= _MOST_FAILURES and self._store.best_candidate(self._run):
                    break
                candidate = self._check(candidate)
                if not candidate.is_correct:
                    failures[member.family] += 1
                    if failures[member.family] == _FAILURES_BEFORE_DOUBT:
                        self._test_structure(population.families[member.family])
            if candidate.is_correct and candidate.decision != "rejected":  # A review may come during a check.
                break
        return bool(failures)

    def _check(self, candidate: Candidate) -> Candidate:
        self._on_progress(Update(f"Checking {candidate.id}", notable=True))
        result = self._evaluator.start(candidate.source)()
        checked = self._store.update_candidate(candidate, result.to_json())
        self._on_progress(Update(f"{checked.id} checked: {describe_outcome(result)}", notable=True, candidate=checked))
        return checked

    def _test_structure(self, family: list[Member]) -> None:
        """If not even the first of a family is correct, spare the others their checks, and stop breeding from them."""
        first, *others = (self._store.candidate(member.id) for member in family if member.cost)
        if any(candidate.is_correct for candidate in others):
            return
        if is_unchecked(first.result):
            first = self._check(first)
        if first.is_correct:
            return
        for candidate in others:
            if is_unchecked(candidate.result):
                estimate = CheckResult.from_json(candidate.result)
                reason = f"not checked, since {first.id} has the same structure and did not pass"
                result = CheckResult("unverified", reason, estimate.target, estimate.evidence, basis=estimate.basis)
                self._store.update_candidate(candidate, result.to_json())
