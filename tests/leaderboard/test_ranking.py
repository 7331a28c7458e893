"""One ranking and one current figure in every view, and rejections that follow the source."""

import csv
import io

import pytest
from command import assert_refused, maxagent, maxagent_json
from rich.console import Console
from stores import add, failed, start_run, timed

import maxagent as api
from maxagent.leaderboard.terminal import render_leaderboard
from maxagent.leaderboard.web.failures import failures_by_cause
from maxagent.runs import Store
from maxagent.source_files import fingerprint

SOURCE = "def workload(x):\n    return f(x, 'a') * 2\n"


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs") as opened:
        yield opened


def paired(time_ms, speedup, **more):
    return timed(time_ms, "measured", **more) | {"speedup": speedup, "baseline_ms": time_ms * speedup}


def test_measured_candidates_are_ranked_by_their_paired_ratios(store):
    run = start_run(store)
    in_a_quiet_minute = add(store, run, "A = 1", paired(60.0, 1.1))
    in_a_busy_minute = add(store, run, "A = 2", paired(106.0, 1.4))
    board = api.leaderboard(runs=store.folder)
    assert board.candidates == [in_a_busy_minute, in_a_quiet_minute] and board.winner == in_a_busy_minute.id
    assert store.best_candidate(run) == in_a_busy_minute


@pytest.mark.parametrize(
    ("speedup", "interval", "claimed", "words"),
    [
        (None, None, None, "not timed in turns"),
        (1.2, [0.9, 1.5], None, "no gain beyond the noise"),
        (1.2, [1.1, 1.3], 1.2, "1.20× its speed, measured"),
    ],
)
def test_a_gain_over_the_seed_needs_a_paired_interval_that_excludes_1(
    store, tmp_path, speedup, interval, claimed, words
):
    run = start_run(store)
    seed = add(store, run, "A = 1", paired(106.0, 1.0))
    add(store, run, "A = 2", paired(53.0, 1.5, seed_speedup=speedup, seed_speedup_interval=interval), seed)
    assert maxagent_json("leaderboard", cwd=tmp_path)["gain"]["speedup"] == claimed
    shown = maxagent("leaderboard", cwd=tmp_path).stdout
    assert words in shown and "2.00×" not in shown + api.html_report(runs=store.folder)


def test_every_view_shows_the_latest_measurement(store, tmp_path):
    run = start_run(store)
    winner, second = (add(store, run, f"A = {ms}", paired(ms, speedup)) for ms, speedup in ((7.77, 3.43), (9.0, 2.0)))
    store.standings.add_measurement(winner.id, paired(11.0, 2.64))
    store.standings.add_measurement(winner.id, failed("it ran out of time", "timeout"))
    board = api.leaderboard(runs=store.folder)
    for result in (
        board.candidates[0].result,
        api.diff(winner.id, runs=store.folder).candidate.result,
        maxagent_json("leaderboard", cwd=tmp_path)["candidates"][0],
        next(csv.DictReader(io.StringIO(board.to_csv()))),
    ):
        assert (float(result["time_ms"]), float(result["speedup"])) == (11.0, 2.64)
    for text in (
        maxagent("leaderboard", cwd=tmp_path).stdout,
        maxagent("diff", winner.id, second.id, cwd=tmp_path).stdout,
        api.html_report(runs=store.folder),
    ):
        assert "2.64×" in text and "3.43×" not in text and "7.77 ms" not in text


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ('"""Notes."""\r\n\r\ndef workload( x ):  # Fast.\r\n\t"""More."""\r\n\treturn (f(x, "a",)\r\n * 0x2)', True),
        (SOURCE.replace("2", "2.0"), False),
        (SOURCE.replace("'a'", "'a '"), False),
        (SOURCE.replace("x, 'a'", "'a', x"), False),
    ],
)
def test_sources_are_the_same_if_only_comments_and_layout_differ(other, is_same):
    assert (fingerprint(other) == fingerprint(SOURCE)) == is_same


def test_a_rejection_follows_the_source_into_earlier_and_later_runs(store, tmp_path):
    earlier, rejected = (add(store, start_run(store), SOURCE, timed(1.0)) for _ in range(2))
    api.review(earlier.id, "approved", runs=store.folder)
    api.review(rejected.id, "rejected", runs=store.folder)
    run = start_run(store)
    again, honest = add(store, run, f"# Tidied.\n{SOURCE}", timed(1.0)), add(store, run, "A = 1", timed(3.0))
    assert store.standings.winner(earlier.run) is None
    board = maxagent_json("leaderboard", cwd=tmp_path)
    assert [(row["id"], row["rejected_as"]) for row in board["candidates"]] == [
        (honest.id, None),
        (again.id, rejected.id),
    ]
    shown = maxagent("leaderboard", cwd=tmp_path).stdout
    assert shown.index(honest.id) < shown.index("winner") < shown.index(f"rejected as {rejected.id}")
    assert_refused(maxagent("export", again.id, "-o", "out", cwd=tmp_path), f"rejected as {rejected.id}")

    def decisions():
        return [store.candidate(candidate.id).decision for candidate in (earlier, rejected, again)]

    api.review(again.id, "approved", runs=store.folder)
    assert decisions() == ["rejected", "rejected", "approved"]
    api.review(rejected.id, "approved", runs=store.folder)
    assert decisions() == ["approved"] * 3


def test_the_same_review_twice_in_a_row_is_stored_once(store):
    candidate = add(store, start_run(store), SOURCE, timed(1.0))
    for decision in ("rejected", "rejected", "approved", "rejected", None, None):
        reviews = api.review(candidate.id, decision, "Hm.", runs=store.folder).reviews
    assert [review.decision for review in reviews] == ["rejected", "approved", "rejected", None]


def test_unchecked_candidates_are_listed_by_their_estimates_and_are_no_failures(store):
    run = start_run(store)
    wrong, winner = add(store, run, "A = 0", failed("it is off")), add(store, run, "A = 1", timed(5.0))
    skipped = {"verdict": "unverified", "reason": "correctness was not checked"}
    slow, fast = (add(store, run, f"A = {ms}", timed(ms) | skipped) for ms in (9.25, 6.25))
    board = api.leaderboard(runs=store.folder)
    assert (board.winner, board.candidates) == (winner.id, [winner, fast, slow, wrong])
    assert failures_by_cause(store.standings.of(run.id), {}) == [[board.standings[wrong.id]]]

    console = Console(file=io.StringIO(), width=120)
    console.print(render_leaderboard(board))
    correct, others = console.file.getvalue().split("Not checked")
    assert fast.id not in correct and others.count(fast.id) == 1 and "6.25 ms" in others
