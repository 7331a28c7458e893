import io
import sqlite3
from pathlib import Path

import pytest
from rich.console import Console

import maxagent
from maxagent.judge import CheckResult
from maxagent.leaderboard.terminal import render_leaderboard
from maxagent.runs import Store


def timed(time_ms, evidence="measured"):
    return CheckResult("correct", "", "cpu", evidence, time_ms, 2.0, 0.5, 2.0 / time_ms, 0.5 / time_ms, 1.0).to_json()


def fill(folder, *results):
    with Store(folder) as store:
        run = store.add_run("evolve", "matmul", "cpu", {"seed": 0})
        return [
            store.add_candidate(run, f"A = {n}\n", one, {"jax": "1"}, operator="step") for n, one in enumerate(results)
        ]


def test_a_candidate_is_kept_whole(tmp_path):
    (written,) = fill(tmp_path / "my runs", timed(1.0))
    (read,) = maxagent.leaderboard(runs=tmp_path / "my runs").candidates
    assert read == written
    assert (read.path.read_text(), read.tool_versions, read.result) == ("A = 0\n", {"jax": "1"}, timed(1.0))


def test_estimates_never_outrank_measurements_and_failures_come_last(tmp_path):
    failure = CheckResult("wrong", "no", "cpu", "measured").to_json()
    fill(tmp_path, failure, timed(0.1, "estimated"), timed(3.0), timed(2.0))
    assert [one.number for one in maxagent.leaderboard(runs=tmp_path).candidates] == [3, 2, 1, 0]


def test_a_lower_bound_never_outranks_an_estimate(tmp_path):
    fill(tmp_path, timed(0.1, "estimated") | {"time_is_lower_bound": True}, timed(5.0, "estimated"))
    assert [one.number for one in maxagent.leaderboard(runs=tmp_path).candidates] == [1, 0]


def test_ids_are_found_by_their_start_and_are_never_sql(tmp_path):
    first, second = fill(tmp_path, timed(1.0), timed(2.0))
    assert "-A = 0\n+A = 1\n" in maxagent.diff(second.id[:7], first.id, runs=tmp_path).diff
    for name in ("%", "' OR 1=1 --"):
        with pytest.raises(maxagent.InputError, match="There is no candidate"):
            maxagent.diff(name, runs=tmp_path)


def test_a_reason_is_shown_as_text(tmp_path):
    fill(tmp_path, CheckResult("invalid", "[red]x[/red]\x1b[2J", "cpu", "measured").to_json())
    console = Console(file=io.StringIO(), width=120)
    console.print(render_leaderboard(maxagent.leaderboard(runs=tmp_path)))
    assert "[red]x[/red]\ufffd[2J" in console.file.getvalue()


def test_a_store_of_format_1_opens(tmp_path):
    with sqlite3.connect(tmp_path / "maxagent.db") as database:
        database.executescript(Path(__file__).with_name("store_format_1.sql").read_text())
    best, failed = maxagent.leaderboard(runs=tmp_path).candidates
    assert (best.source, best.result["time_ms"], failed.parent) == ("A = 1\n", 1.0, best.id)


@pytest.mark.parametrize(("damage", "phrase"), [("newer", "Upgrade maxagent"), ("garbage", "Cannot open")])
def test_a_store_that_cannot_be_read_is_left_as_it_is(tmp_path, damage, phrase):
    path = tmp_path / "maxagent.db"
    if damage == "newer":
        sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    else:
        path.write_text("not a database" * 20)
    before = path.read_bytes()
    with pytest.raises(maxagent.InputError, match=phrase):
        Store(tmp_path)
    assert path.read_bytes() == before
