"""The second check of a search's winner: it is timed again if it was measured, and else checked at the full shape."""

import dataclasses
import math
from collections.abc import Callable

from maxagent.evidence import TIME_SOURCES, TimeSource, describe_evidence, time_source
from maxagent.evolve.evaluation import Evaluator, describe_outcome
from maxagent.judge import CheckResult
from maxagent.progress import Listener, Update
from maxagent.runs import Candidate, SearchRun, Store


def confirm_winner(
    store: Store,
    run: SearchRun,
    evaluator: Evaluator,
    full_shape_seconds: float,
    on_progress: Listener,
    after_failure: Callable[[], None] = lambda: None,
) -> Candidate | None:
    """Check the run's leader again, and each one that takes its place, until one holds. Return that winner.

    `after_failure` is called before a failed leader is replaced, since the next fastest may yet be unchecked.
    """
    while (leader := store.best_candidate(run)) and _needs_second_check(leader, full_shape_seconds):
        seed = store.seed_of(leader)
        plan = _describe_check(evaluator.time_source, run.settings["timeout"], full_shape_seconds, seed is not None)
        on_progress(Update(f"Confirming {leader.id} {plan}", notable=True))
        wait_for_result = evaluator.start(
            leader.source, full_shape=True, full_shape_seconds=full_shape_seconds, seed=seed.source if seed else None
        )
        result = _result_that_stands(CheckResult.from_json(leader.result), wait_for_result())
        store.update_candidate(leader, dataclasses.replace(result, confirmed=True).to_json())
        on_progress(Update(f"{leader.id} checked again: {describe_outcome(result)}", notable=True))
        if result.verdict != "correct":
            after_failure()
    return leader


def _needs_second_check(leader: Candidate, full_shape_seconds: float) -> bool:
    was_measured_since = leader.run_result is not None
    if leader.result.get("confirmed") or was_measured_since:
        return False
    # With no time for the full shape, an interpreter's first check would only be repeated.
    return bool(full_shape_seconds) or leader.result["evidence"] == "measured"


def _describe_check(source: TimeSource, timeout: float, full_shape_seconds: float, has_seed: bool) -> str:
    """What the second check does, and for how long. Nothing else is reported until it ends."""
    if source != "measured":
        limit = _describe_limit(timeout + full_shape_seconds)
        return f"at the full shape, or the largest that fits --confirm-time. By the judge's estimate that takes {limit}"
    if has_seed:  # The timing in turns has a limit of its own, for two kernels.
        return f"by timing it again, and in turns with its seed. That takes {_describe_limit(3 * timeout)}"
    return f"by timing it again. That takes {_describe_limit(timeout)}"


def _describe_limit(seconds: float) -> str:
    if math.isinf(seconds):
        return "as long as it needs"
    return f"at most {math.ceil(seconds / 60)} minutes" if seconds > 60 else f"at most {math.ceil(seconds)} s"


def _result_that_stands(first: CheckResult, second: CheckResult) -> CheckResult:
    """Decide between two checks. The figures all come from one of them, and never from the less certain source."""
    if second.verdict not in ("correct", "wrong", "invalid"):  # That says nothing against the kernel.
        return first.with_notes(f"A second check did not finish ({second.reason}), so the first one stands.")
    if second.verdict == "wrong" or _uncertainty(second) <= _uncertainty(first):
        return second
    if second.verdict == "invalid":
        return first.with_notes(f"A less certain second check refused it ({second.reason}). The first one stands.")
    if not first.full_shape_checked:
        first = dataclasses.replace(
            first,
            reason=second.reason,
            checked_shapes=second.checked_shapes,
            checked_sizes=second.checked_sizes,
            full_shape_checked=second.full_shape_checked,
        )
    evidence = describe_evidence(second.evidence, second.basis)
    return first.with_notes(f"The times are the first check's, since those of the second were {evidence}.")


def _uncertainty(result: CheckResult) -> int:
    return TIME_SOURCES.index(time_source(result.evidence, result.basis))
