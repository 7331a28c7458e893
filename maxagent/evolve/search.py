"""The loop: breed a candidate whenever a worker is free, commit each verdict, and confirm the winner."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from maxagent.evidence import TIME_SOURCES, TimeSource, describe_evidence, time_source
from maxagent.evolve.assistance import Background, SlowOperator
from maxagent.evolve.breeding import Breeder, Offspring
from maxagent.evolve.budget import Budget
from maxagent.evolve.evaluation import Evaluator, Pending
from maxagent.evolve.operators import KNOB_OPERATORS, Operator
from maxagent.evolve.rewrites import REWRITES
from maxagent.judge import CheckResult, tool_versions
from maxagent.progress import Listener, Update
from maxagent.runs import Candidate, SearchRun, Store
from maxagent.runs.results import describe_result_time, describe_verdict

_WHAT_WAS_CHECKED = "reason", "checked_shapes", "checked_sizes", "full_shape_checked"


@dataclass(frozen=True)
class Proposal:
    source: str
    operator: str
    note: str = ""
    parent: str | None = None

    @classmethod
    def of(cls, child: Offspring) -> "Proposal":
        return cls(child.mutation.source, child.operator, child.mutation.note, child.parent.id)


class Search:
    def __init__(
        self,
        store: Store,
        run: SearchRun,
        evaluator: Evaluator,
        on_progress: Listener,
        operators: Sequence[Operator] = (),
    ) -> None:
        """`operators` are used beside the built-in ones."""
        self._store, self._run, self._evaluator, self._on_progress = store, run, evaluator, on_progress
        self._versions = tool_versions()
        # The rewrites are about VMEM and its pipeline, which only a TPU has.
        rewrites = REWRITES if run.target != "cpu" else ()
        every_operator = [*KNOB_OPERATORS, *rewrites, *operators]
        self._breeder = Breeder(every_operator, run.settings["seed"], evaluator.time_source, store.candidate)
        self._barred = store.standings.barred(run.id)
        self._breeder.start_over(store.each_candidate(run))

    def go(self, seeds: Sequence[Proposal], budget: Budget, slow_operators: Sequence[SlowOperator] = ()) -> str:
        """Search until something stops it, and say what did.

        Verdicts are taken in the order in which they were asked for, so that a search can be repeated.
        """
        waiting = self._first_proposals(seeds)
        pending: collections.deque[tuple[Proposal, Pending]] = collections.deque()
        background = Background(slow_operators, self._breeder, self._run.settings["seed"])
        while True:
            self._heed_reviews()
            population = self._breeder.population
            waiting += map(Proposal.of, background.harvest())
            waiting = [proposal for proposal in waiting if proposal.parent not in self._barred]
            started = population.size + len(pending) + len(background)
            reason = budget.spent(started, population.since_improvement)
            has_room = not reason and len(pending) < self._evaluator.width
            # Nothing is bred while a seed is out, since its child could be that very seed.
            has_parents = population.families and all(proposal.parent for proposal, _ in pending)
            may_breed = has_room and not waiting and has_parents
            if may_breed and background.start(started):
                continue
            if proposal := waiting.pop(0) if has_room and waiting else self._bred(len(pending)) if may_breed else None:
                pending.append((proposal, self._evaluator.start(proposal.source)))
            elif may_breed and background.start(started, is_last_resort=True):
                continue
            elif pending:
                proposal, verdict = pending.popleft()
                self._commit(proposal, verdict(), budget)
            elif not background.wait(budget) and (reason or not background.outlast_outage(budget)):
                tried = self._why_nothing_is_left()
                seconds_away, trouble = background.absence()
                return reason or (f"{tried}. {trouble}" if seconds_away else tried)

    def _heed_reviews(self) -> None:
        """A candidate may be rejected, or approved again, while the search runs."""
        if (barred := self._store.standings.barred(self._run.id)) != self._barred:
            newly_barred, self._barred = barred - self._barred, barred
            self._breeder.start_over(self._store.each_candidate(self._run))
            for name in sorted(newly_barred):
                message = f"{name} can no longer win, so nothing more is bred from it"
                self._on_progress(Update(message, notable=True, barred=name))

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

    def _first_proposals(self, seeds: Sequence[Proposal]) -> list[Proposal]:
        """Leaders that another source timed go before the seeds, lest a small budget leave a seed as the winner."""
        breeder = self._breeder
        carried = [
            Proposal(leader.source, "rejudge", f"{leader.id} judged again", leader.id)
            for leader in breeder.leaders_set_aside()
            if breeder.claim(leader.source)
        ]
        if carried:
            message = (
                f"Times here are {_describe_source(self._evaluator.time_source)}, and some earlier ones are not. "
                "The two are ranked apart, so the best earlier candidates are judged again first."
            )
            self._on_progress(Update(message, notable=True))
        # A model's earlier children are among the seeds. Judging them all again would use up the budget.
        wanted = [seed for seed in seeds if not (seed.parent and breeder.was_set_aside(seed.source))]
        return carried + [seed for seed in wanted if breeder.claim(seed.source)]

    def _bred(self, pending: int) -> Proposal | None:
        return next(map(Proposal.of, self._breeder.breed(1, pending)), None)

    def _commit(self, proposal: Proposal, result: CheckResult, budget: Budget) -> None:
        lineage = {"operator": proposal.operator, "parent": proposal.parent, "note": proposal.note}
        candidate = self._store.add_candidate(self._run, proposal.source, result.to_json(), self._versions, **lineage)  # type: ignore[arg-type]
        self._breeder.add(candidate)
        population = self._breeder.population
        is_best = population.best is not None and population.best.id == candidate.id
        message = f"{candidate.id} {proposal.note or proposal.operator}: {_outcome(result)}"
        message += "; the best so far" if is_best else ""
        self._on_progress(Update(message, population.size, budget.evaluations, notable=is_best, candidate=candidate))

    def confirm(self, seconds: float) -> Candidate | None:
        """The winner, once it has passed afresh: timed again if it was measured, and else at the full shape."""
        while (best := self._store.best_candidate(self._run)) and not (best.result.get("confirmed") or best.run_result):
            if not seconds and best.result["evidence"] == "estimated":  # The same check would only be repeated.
                break
            self._on_progress(Update(f"Confirming {best.id}"))
            seed = self._store.seed_of(best)
            options = {"full_shape": True, "full_shape_seconds": seconds, "seed": seed and seed.source}
            result = self._evaluator.start(best.source, **options)()
            result = _after_second_check(CheckResult(**best.result), result)
            best = self._store.update_candidate(best, dataclasses.replace(result, confirmed=True).to_json())
            self._on_progress(Update(f"{best.id} checked again: {_outcome(result)}", notable=True))
        return best


def _after_second_check(first: CheckResult, second: CheckResult) -> CheckResult:
    """The result that stands. Its figures all come from one of the two, and never from the less certain source."""
    if second.verdict not in ("correct", "wrong", "invalid"):  # That says nothing against the kernel.
        return _with_note(first, f"A second check did not finish ({second.reason}), so the first one stands.")
    first_rank, second_rank = (
        TIME_SOURCES.index(time_source(check.evidence, check.basis)) for check in (first, second)
    )
    if second_rank <= first_rank or second.verdict == "wrong":
        return second
    if second.verdict == "invalid":
        return _with_note(first, f"A less certain second check refused it ({second.reason}). The first one stands.")
    if not first.full_shape_checked:
        first = dataclasses.replace(first, **{name: getattr(second, name) for name in _WHAT_WAS_CHECKED})
    evidence = describe_evidence(second.evidence, second.basis)
    return _with_note(first, f"The times are the first check's, since those of the second were {evidence}.")


def _with_note(result: CheckResult, note: str) -> CheckResult:
    return dataclasses.replace(result, notes=[*result.notes, note])


def _describe_source(source: TimeSource) -> str:
    return source if source == "measured" else describe_evidence("estimated", source)


def _outcome(result: CheckResult) -> str:
    describe = describe_result_time if result.verdict == "correct" and result.time_ms else describe_verdict
    is_paired = result.evidence == "measured" and result.speedup
    return describe(result.to_json()) + (f", {result.speedup:.3g}× the baseline's speed" if is_paired else "")
