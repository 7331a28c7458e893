"""Reviews, measurements, the server's guards, and the text that leaves by the terminal or as CSV."""

import csv
import html
import re
import shlex
import sqlite3

import pytest
from command import ROOT, assert_refused, maxagent, maxagent_json
from hypothesis import given
from hypothesis import strategies as st
from stores import WORKLOAD, add, failed, start_run, timed

import maxagent as api
from maxagent.kernels.workload import Workload
from maxagent.leaderboard.web.diffs import side_by_side
from maxagent.leaderboard.web.failures import failures_by_cause
from maxagent.leaderboard.web.pages import Pages
from maxagent.runs import Store


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs") as opened:
        yield opened


def test_a_rejected_kernel_does_not_win_until_it_is_approved(store, tmp_path):
    run = start_run(store)
    slow, fast, wrong = (
        add(store, run, f"A = {number}", result)
        for number, result in enumerate((timed(2.0), timed(1.0), failed("no", "wrong")))
    )
    assert maxagent_json("review", fast.id, "--reject", "-m", "Unreadable.", cwd=tmp_path)["decision"] == "rejected"
    assert maxagent_json("review", fast.id, "-m", "Or is it?", cwd=tmp_path)["decision"] == "rejected"
    board = maxagent_json("leaderboard", cwd=tmp_path)
    assert (board["winner"], board["candidates"][1]["decision"]) == (slow.id, "rejected")
    assert_refused(maxagent("export", fast.id, "-o", "out", cwd=tmp_path), "was rejected", "--approve")
    assert_refused(maxagent("export", wrong.id, "-o", "out", cwd=tmp_path), "is wrong")
    assert_refused(maxagent("review", wrong.id, "--approve", cwd=tmp_path), "cannot be approved")
    assert "Unreadable." in maxagent("review", fast.id, "--approve", cwd=tmp_path).stdout
    assert store.standings.winner(run.id).id == fast.id


def test_measurements_are_stored_beside_estimates_and_choose_the_winner(store, tmp_path):
    right = "import jax\nworkload = lambda x, factors: jax.numpy.tanh(x) * factors\n"
    inputs = "create_inputs = lambda: (jax.random.normal(jax.random.key(0), (64, 128)), jax.numpy.arange(128))"
    run = start_run(store, workload=Workload("task", right + inputs))
    unmeasured = seed = add(store, run, right, timed(3.0))
    wrong, sound = (
        add(store, run, *arguments)
        for arguments in [(right.replace("tanh", "sin"), timed(1.0)), (right, timed(2.0), seed)]
    )
    result = maxagent_json("measure", "--top", 2, cwd=tmp_path, status=1)
    first, second = result["comparisons"]
    assert (first["measured"]["verdict"], first["error"], result["winner"]) == ("wrong", None, sound.id)
    assert second["measured"]["evidence"] == "measured" and second["error"] == 2.0 / second["measured"]["time_ms"] - 1
    low, high = api.leaderboard(runs=store.folder).gain.interval
    assert low <= second["measured"]["seed_speedup"] <= high
    assert store.candidate(sound.id).run_result == timed(2.0)
    assert [candidate.id for candidate in api.leaderboard(runs=store.folder).candidates] == [
        sound.id,
        unmeasured.id,
        wrong.id,
    ]
    assert "ms measured on the device" in maxagent("leaderboard", cwd=tmp_path).stdout
    add(store, start_run(store, "h100"), right, timed(1.0))
    assert_refused(maxagent("measure", cwd=tmp_path), "has no h100", "one that has")


def test_a_devices_figures_replace_the_runs(store, tmp_path):
    run = start_run(store)
    first, second, third = (add(store, run, f"A = {ms}", timed(ms, "measured")) for ms in (1.0, 1.5, 1.8))
    store.standings.add_measurement(first.id, timed(8.0, "measured"))
    store.standings.add_measurement(third.id, failed("no", "wrong"))
    assert [standing.id for standing in store.standings.leaders(run.id, 3)] == [second.id, first.id]
    assert store.standings.get(first.id).speedup == timed(8.0)["speedup"]
    with pytest.raises(api.InputError, match="is wrong"):
        api.review(third.id, "approved", runs=store.folder)
    api.review(second.id, "rejected", runs=store.folder)
    exported = api.export(run.id, tmp_path / "out", runs=store.folder)
    assert (exported.candidate.id, exported.candidate.result["time_ms"]) == (first.id, 8.0)
    notes = " ".join(exported.notes)
    assert "does not beat XLA" in notes and "estimate" not in notes


def test_the_command_on_a_page_reproduces_the_verdict_and_keeps_a_rejection(store, tmp_path):
    run = start_run(store, workload=Workload("gone; echo.py", WORKLOAD))
    candidate = add(store, run, "import jax\nworkload = lambda x, factor: jax.numpy.tanh(x) * factor\n", timed(1.0))
    api.review(candidate.id, "rejected", runs=store.folder)
    command = re.search("<code>maxagent (check .*?)</code>", Pages(store, is_served=True).candidate(candidate))[1]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    result = maxagent_json(*shlex.split(html.unescape(command)), cwd=elsewhere)
    assert result["verdict"] == "correct" and f"rejected as candidate {candidate.id}" in result["notes"][-1]
    assert [store.standings.winner(stored.id) for stored in store.runs()] == [None, None]


def test_formulas_and_escapes_stay_text(store, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    run, escape = start_run(store), "\x1b]0;title\x07\x9b2J[red]x[/red]"
    notes = "=SUM(A1)", " +1", "\t-2", "@x", '\r=1,"2"', escape
    for note in notes:
        candidate = add(store, run, f"# {escape}\n", failed(note), note=note)
    api.review(candidate.id, comment=escape, runs=store.folder)
    for command in (
        ["leaderboard", "--csv", "new/board.csv"],
        ["leaderboard"],
        ["diff", candidate.id],
        ["review", candidate.id],
    ):
        printed = maxagent(*command, cwd=tmp_path).stdout
        assert not re.search("\x1b]|\x07|\x9b", printed) and ("--csv" in command or "[red]x[/red]" in printed)
    with (tmp_path / "new/board.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["note"] for row in rows[:4]] == [f"'{note}" for note in notes[:4]] and len(rows) == len(notes)
    assert not any(re.search(r"^\s*[=+@-]|[\x1b\r]", cell) for row in rows for cell in row.values())


def test_a_store_of_the_first_format_gets_its_standings(tmp_path):
    with sqlite3.connect(tmp_path / "maxagent.db") as database:
        database.executescript((ROOT / "tests/store_format_1.sql").read_text())
    board = api.leaderboard(runs=tmp_path)
    assert board.winner == board.candidates[0].id and board.winner in api.html_report(runs=tmp_path)


SOURCES = st.lists(
    st.sampled_from(["", "a = 1", "a = 12  # b", '"""', "\tdef f(x):", "é = '<b>'", "\x0c", "$ ?"]), max_size=30
)


@given(SOURCES, SOURCES)
def test_a_diff_holds_both_sources_whole(old, new):
    rows = [
        row
        for hunk in side_by_side(*("".join(f"{line}\n" for line in lines) for lines in (old, new)))
        for row in hunk.rows
    ]
    for side, lines in enumerate((old, new)):
        shown = [(row[side].number, "".join(text for _, text in row[side].pieces)) for row in rows if row[side]]
        assert shown == list(enumerate(lines, 1))


def test_a_page_shows_the_reply_that_wrote_its_candidate(store):
    run = start_run(store)
    seed = add(store, run, "BLOCK = 8\nworkload = abs\n", timed(4.0))
    replies = {
        "BLOCK = 16\nworkload = abs\n": "Wider blocks.\n<<<<<<< SEARCH\n8\n=======\n16\n>>>>>>> REPLACE\nReason 0.",
        "BLOCK = 32\nworkload = abs\n": "Wider blocks.\r\n<<<<<<< SEARCH\r\n8\r\n=======\r\n32\r\n>>>>>>> REPLACE\nReason 1.",
        "workload = min\n": "## Wider   blocks.\n```python\nworkload = min\n```\nReason 2.",
    }
    call = {"purpose": "", "model": "m", "prompt": "", "is_finished": True, "flaw": None, "cost": None}
    for reply in ("Wider blocks.\nI forgot the code.", *replies.values()):
        store.calls.add(run, **call, reply=reply, input_tokens=1, output_tokens=1)
    for number, source in enumerate(replies):
        candidate = add(store, run, source, timed(1.0), seed, "Wider blocks.", "edit by m")
        assert f"Reason {number}." in Pages(store, is_served=True).candidate(candidate)


def test_a_failure_on_the_device_holds_for_estimates_of_the_same_source_and_task(store):
    def estimated(**task):
        return add(store, start_run(store, **task), "A = 1", timed(1.0))

    earlier, measured = estimated(), estimated()
    store.standings.add_measurement(measured.id, failed("it differs", "wrong"))
    others = estimated(target="h100"), estimated(workload=Workload("my task.py", WORKLOAD, {"rows": 128}))
    later = estimated(workload=Workload("a copy.py", WORKLOAD, {"rows": 64}))
    assert [store.standings.winner(copy.run) for copy in (earlier, later)] == [None, None]
    assert store.candidate(later.id).result["reason"] == "it differs"
    passed_there = add(store, start_run(store), "A = 1", timed(1.0, "measured"))
    assert all(store.standings.winner(copy.run) for copy in (*others, passed_there))


def test_failures_are_grouped_by_their_facts_whatever_their_words(store):
    causes = [
        [failed(words, rule="vmem", line=line) for line, words in enumerate(["too big", "far too big", "no room"])],
        [failed(words, stage="trace", line=4) for words in ("shapes differ", "ranks differ")],
        [failed(words, "wrong", output=0, inputs="normal") for words in ("3% differ", "it holds NaN")],
        [failed("it imports os"), failed("it imports os") | {"kernel_share": float("nan")}],
        [failed("shapes differ", stage="trace", line=9)],
        [failed("it has no workload")],
    ]
    run = start_run(store)
    expected = [[add(store, run, "A = 1", result).id for result in results] for results in causes]
    groups = failures_by_cause(store.standings.of(run.id), store.standings.failure_sites(run.id))
    assert [[standing.id for standing in group] for group in groups] == expected
