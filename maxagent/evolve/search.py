"""The loop of a search: breed a candidate whenever a worker is free, and store each verdict."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from maxagent.evidence import describe_evidence
from maxagent.evolve.assistance import SlowOperator
from maxagent.evolve.background import BackgroundMutations
from maxagent.evolve.breeding import Breeder, Offspring
from maxagent.evolve.budget import Budget
from maxagent.evolve.evaluation import Evaluator, JudgeOptions, PendingResult, describe_outcome
from maxagent.evolve.lessons import lessons_for
from maxagent.evolve.mutations import KNOB_OPERATORS, REWRITES, Operator, Tune
from maxagent.evolve.screening import CANDIDATES_PER_CHECK, Screening
from maxagent.judge import CheckResult, tool_versions
from maxagent.progress import Listener, Update
from maxagent.runs import Candidate, SearchRun, Store

_RULE_BASED = {"draft", "recall", Tune.name, *(operator.name for operator in (*KNOB_OPERATORS, *REWRITES))}


@dataclass(frozen=True)
class Proposal:
    """A kernel that is to be judged, and how it came about. A seed or a draft has no `parent`."""

    source: str
    operator: str
    note: str = ""
    parent: str | None = None
    is_built_in: bool = False  # It is a built-in workload's own seed.

    @classmethod
    def of(cls, child: Offspring) -> "Proposal":
        return cls(child.mutation.source, child.operator, child.mutation.note, child.parent.id)


class Search:
    """One sitting of a run, which goes on from the candidates that the run already has.

    `operators` and `slow_operators` are used beside the built-in ones. A search that `screens` checks only the fastest
    of the candidates that it wrote itself, as `screening.py` describes.
    """

    def __init__(
        self,
        store: Store,
        run: SearchRun,
        evaluator: Evaluator,
        on_progress: Listener,
        operators: Sequence[Operator] = (),
        slow_operators: Sequence[SlowOperator] = (),
        *,
        screens: bool = False,
    ) -> None:
        self._store = store
        self._run = run
        self._evaluator = evaluator
        self._on_progress = on_progress
        self._versions = tool_versions()
        self._barred = store.standings.barred(run.id)
        all_operators = [*KNOB_OPERATORS, *operators]
        lessons = lessons_for(store, run)
        self._breeder = Breeder(all_operators, run.settings["seed"], evaluator.time_source, self._load, lessons)
        self._learn_afresh()
        self._screens = screens
        self._screening = Screening(store, run, evaluator, on_progress)
        self._background = BackgroundMutations(slow_operators, self._breeder, run.settings["seed"])
        self._queued: list[Proposal] = []
        self._being_judged: collections.deque[tuple[Proposal, PendingResult]] = collections.deque()

    def go(self, seeds: Sequence[Proposal], budget: Budget) -> str:
        """Search until something stops it, and say what did.

        Verdicts are taken in the order in which they were asked for, so that a search can be repeated.
        """
        self._queued = self._first_proposals(seeds)
        reason = self._breed_until_stopped(budget)
        while self._screening.check_fastest(self._breeder.population):
            self._learn_afresh()
            # It may have seemed to stagnate only because nothing could beat a kernel that was wrong.
            if budget.reason_to_stop(self._started, self._breeder.population.since_improvement):
                break
            reason = self._breed_until_stopped(budget)
        return reason

    def check_next_fastest(self) -> None:
        """Find a successor for a winner that has failed since the search ended."""
        self._learn_afresh()
        self._screening.check_fastest(self._breeder.population)

    def _breed_until_stopped(self, budget: Budget) -> str:
        while True:
            self._heed_reviews()
            self._queued += map(Proposal.of, self._background.collect())
            self._queued = [proposal for proposal in self._queued if proposal.parent not in self._barred]

            reason_to_stop = budget.reason_to_stop(self._started, self._breeder.population.since_improvement)
            has_free_worker = len(self._being_judged) < self._evaluator.width
            if not reason_to_stop and has_free_worker and self._start_something():
                continue
            if self._being_judged:
                proposal, wait_for_result = self._being_judged.popleft()
                self._commit(proposal, wait_for_result(), budget)
                population = self._breeder.population
                if population.size % CANDIDATES_PER_CHECK == 0 and self._screening.check_fastest(population):
                    self._learn_afresh()
                continue
            if self._background.wait(budget):
                continue
            if reason_to_stop:
                return reason_to_stop
            if not self._background.wait_out_outage(budget):
                reason, outage = self._why_nothing_is_left(), self._background.outage()
                return f"{reason}. {outage}" if outage else reason

    def judge_only(self, seeds: Sequence[Proposal], budget: Budget) -> str:
        """Judge the seeds and breed nothing, as befits a target that gives no times. Say why it stopped."""
        judged = {candidate.source for candidate in self._store.each_candidate(self._run)}
        for seed in seeds:
            if seed.source not in judged:
                if reason_to_stop := budget.reason_to_stop(self._started, since_improvement=0):
                    return reason_to_stop
                self._commit(seed, self._evaluator.start(seed.source)(), budget)
        return (
            f"{self._run.target} gives no times without the device, so nothing can rank more candidates. On a machine "
            "with one, `maxagent measure` times this run, and `maxagent evolve --resume` tunes it"
        )

    @property
    def _started(self) -> int:
        """How many of the run's evaluations are done, under way, or held for a slow operator."""
        return self._breeder.population.size + len(self._being_judged) + len(self._background)

    def _start_something(self) -> bool:
        """Start an evaluation or a slow mutation. Return False if there is nothing to start at present."""
        if self._queued:
            self._start_judging(self._queued.pop(0))
            return True
        # Nothing is bred while a seed is being judged, since its child could be that very seed.
        is_judging_a_seed = any(proposal.parent is None for proposal, _ in self._being_judged)
        if is_judging_a_seed or not self._breeder.population.families:
            return False
        if self._background.start(self._started):
            return True
        if child := self._breeder.breed(len(self._being_judged)):
            self._start_judging(Proposal.of(child))
            return True
        return self._background.start(self._started, is_last_resort=True)

    def _start_judging(self, proposal: Proposal) -> None:
        options: JudgeOptions = {"skip_correctness": True} if self._can_wait_for_its_check(proposal) else {}
        self._being_judged.append((proposal, self._evaluator.start(proposal.source, **options)))

    def _can_wait_for_its_check(self, proposal: Proposal) -> bool:
        """What the user or a model wrote is checked at once, and so is the child of a failure."""
        if not self._screens or not (proposal.is_built_in or proposal.operator in _RULE_BASED):
            return False
        return proposal.parent is None or self._load(proposal.parent).is_correct

    def _load(self, name: str) -> Candidate:
        return self._store.candidate(name).as_presumed()

    def _learn_afresh(self) -> None:
        self._breeder.start_over(map(Candidate.as_presumed, self._store.each_candidate(self._run)))

    def _commit(self, proposal: Proposal, result: CheckResult, budget: Budget) -> None:
        """Store a verdict, learn from it, and announce it."""
        candidate = self._store.add_candidate(
            self._run,
            proposal.source,
            result.to_json(),
            self._versions,
            operator=proposal.operator,
            parent=proposal.parent,
            note=proposal.note,
        )
        self._breeder.add(candidate.as_presumed())
        population = self._breeder.population
        is_best = population.best is not None and population.best.id == candidate.id
        message = f"{candidate.id} {proposal.note or proposal.operator}: {describe_outcome(result)}"
        if is_best:
            message += "; the best so far" if candidate.is_correct else "; the fastest so far"
        self._on_progress(Update(message, population.size, budget.evaluations, notable=is_best, candidate=candidate))

    def _heed_reviews(self) -> None:
        """Learn afresh if a candidate was rejected, or approved again, while the search ran."""
        barred = self._store.standings.barred(self._run.id)
        if barred == self._barred:
            return
        newly_barred = barred - self._barred
        self._barred = barred
        self._learn_afresh()
        for candidate in sorted(newly_barred):
            message = f"{candidate} can no longer win, so nothing more is bred from it"
            self._on_progress(Update(message, notable=True, barred=candidate))

    def _first_proposals(self, seeds: Sequence[Proposal]) -> list[Proposal]:
        """What to judge before any breeding: the leaders that another source timed, and the seeds that are new.

        The leaders go first, or else a small budget could leave a seed as the winner.
        """
        breeder = self._breeder
        carried_over = [
            Proposal(leader.source, "rejudge", f"{leader.id} judged again", leader.id)
            for leader in breeder.leaders_set_aside()
            if breeder.claim(leader.source)
        ]
        if carried_over:
            source = self._evaluator.time_source
            evidence = "measured" if source == "measured" else describe_evidence("estimated", source)
            message = (
                f"Times here are {evidence}, and some earlier ones are not. "
                "The two are ranked apart, so the best earlier candidates are judged again first."
            )
            self._on_progress(Update(message, notable=True))
        # A model's earlier children are among the seeds. Judging them all again would use up the budget.
        wanted = [seed for seed in seeds if not (seed.parent and breeder.was_set_aside(seed.source))]
        return carried_over + [seed for seed in wanted if breeder.claim(seed.source)]

    def _why_nothing_is_left(self) -> str:
        population = self._breeder.population
        if self._barred and not population.families:
            standing = self._store.standings.get(min(self._barred))
            if standing.rejected_as:
                return (
                    f"all that could be bred from was rejected. Run `maxagent review {standing.id} --approve`, "
                    "or start --from another kernel"
                )
            return "all that could be bred from failed on the device"
        return "every setting of the knobs was tried" if population.size > 1 else "the seed has no KNOBS to turn"
