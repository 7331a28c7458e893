"""The results of `maxagent evolve` for a terminal."""

import collections
import statistics

from maxagent.cli import output
from maxagent.evidence import describe_evidence
from maxagent.evolve import EvolveResult, JobResult
from maxagent.evolve.shapes.records import describe_piece, describe_speed
from maxagent.kernels.shapes import describe_shape
from maxagent.leaderboard import Leaderboard
from maxagent.leaderboard.descriptions import describe_figures
from maxagent.leaderboard.terminal import render_leaderboard
from maxagent.runs import Candidate
from maxagent.runs.ranking import Tier

_ROWS_SHOWN = 5


def show_search(result: EvolveResult, board: Leaderboard) -> None:
    """The top of a search's leaderboard, why it stopped, and its winner."""
    output.show(render_leaderboard(board, limit=_ROWS_SHOWN))
    output.say(f"Stopped after {result.evaluations} evaluations: {result.stopped_because}.")
    # A measured seed's time is from another minute than the winner's. The table gives their paired ratio instead.
    if result.seed.rank_key.tier != Tier.MEASURED:
        output.say(f"Seed: {describe_figures(result.seed.result)}")
    if result.usage.calls:
        output.say(result.usage)
    best = result.best
    if best is None:
        output.say(
            "No candidate is both correct and unrejected. `maxagent leaderboard` gives each one's reason.", "red"
        )
        return
    _show_candidate("Best", best, "bold")
    rival = _best_on_the_other_basis(board, best)
    if rival:
        _show_candidate("Best of those ranked apart", rival)
    for note in best.result["notes"]:
        output.say(note, "yellow")
    if result.beats_baseline is False:
        subject = "The winner does not" if rival else "No kernel"
        margin = " by more than the noise" if (best.result["speedup"] or 0) > 1 else ""
        output.say(f"{subject} beat plain JAX under jit{margin}.", "yellow")


def show_dispatch(result: EvolveResult) -> None:
    """For several shapes: the other searches' winners, and which kernel serves which sizes."""
    if result.dispatch is None:
        return
    for search in result.other_searches:
        outcome = describe_figures(search.best.result) if search.best else "none was correct"
        output.say(f"At {describe_shape(search.shape)}, after {search.evaluations} evaluations: {outcome}")
    output.say(f"\n`maxagent export {result.run}` writes one function that runs:", "bold")
    for region in result.dispatch["regions"]:
        for piece in region["pieces"]:
            kernel = f"{piece['candidate']}, {describe_speed(piece)}" if piece["candidate"] else "the reference"
            output.say(f"  {describe_piece(region, piece)}: {kernel}")
    for note in result.dispatch["notes"]:
        output.say(note, "yellow")


def show_job_summary(job: JobResult) -> None:
    """A line for each workload of a job, and the mean speed-up for each kind of evidence."""
    winners = [search.best.result for search in job.runs if search.best]
    output.say(f"\n{len(winners)} of {len(job.runs) + len(job.failures)} workloads have a correct kernel.", "bold")
    for search in job.runs:
        outcome = describe_figures(search.best.result) if search.best else "none was correct"
        output.say(f"{search.workload}: {outcome}")
    for reason in job.failures.values():
        output.say(reason, "red")
    by_evidence = collections.defaultdict(list)
    for winner in winners:
        if winner["speedup"]:
            by_evidence[describe_evidence(winner["evidence"], winner["basis"])].append(winner["speedup"])
    for evidence, speedups in by_evidence.items():
        mean = statistics.geometric_mean(speedups)
        output.say(f"Geometric mean of {len(speedups)} speed-ups: {mean:.2f}× {evidence}", "bold")


def _show_candidate(heading: str, candidate: Candidate, style: str = "") -> None:
    output.say(f"{heading}: {describe_figures(candidate.result)}", style)
    output.say(f"      {candidate.path}")


def _best_on_the_other_basis(board: Leaderboard, best: Candidate) -> Candidate | None:
    for candidate in board.candidates:
        if candidate.result["basis"] != best.result["basis"] and board.standings[candidate.id].may_win:
            return candidate
    return None
