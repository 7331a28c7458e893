"""Storing and ranking candidates, and opening the stores of earlier formats."""

import contextlib
import csv
import dataclasses
import io
import json
import re
import sqlite3
import tempfile

import pytest
import stores
from command import ROOT
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import maxagent
from maxagent.judge import CheckResult
from maxagent.judge.protocol.diagnosis import KernelDiagnosis
from maxagent.kernels.workload import Workload
from maxagent.leaderboard.terminal import render_leaderboard
from maxagent.runs import Store
from maxagent.runs.results import StoredDiagnosis, StoredMigration, StoredModule, StoredResult
from maxagent.runs.settings import StoredLlm, StoredWorkload


def timed(time_ms, evidence="measured"):
    return CheckResult("correct", "", "cpu", evidence, time_ms, 2.0, 0.5, 2.0 / time_ms, 0.5 / time_ms, 1.0).to_json()


def fill(folder, *results):
    with Store(folder) as store:
        run = store.add_search_run("matmul", "cpu", {"seed": 0})
        return [
            store.add_candidate(run, f"A = {n}\n", result, {"jax": "1"}, operator="step")
            for n, result in enumerate(results)
        ]


def test_a_candidate_is_kept_whole(tmp_path):
    (written,) = fill(tmp_path / "my runs", timed(1.0))
    (read,) = maxagent.leaderboard(runs=tmp_path / "my runs").candidates
    assert read == written
    assert (read.path.read_text(), read.tool_versions, read.result) == ("A = 0\n", {"jax": "1"}, timed(1.0))


def test_estimates_never_outrank_measurements_and_failures_come_last(tmp_path):
    failure = CheckResult("wrong", "no", "cpu", "measured").to_json()
    fill(tmp_path, failure, timed(0.1, "estimated"), timed(3.0), timed(2.0))
    assert [candidate.number for candidate in maxagent.leaderboard(runs=tmp_path).candidates] == [3, 2, 1, 0]


def test_a_lower_bound_never_outranks_an_estimate(tmp_path):
    fill(tmp_path, timed(0.1, "estimated") | {"time_is_lower_bound": True}, timed(5.0, "estimated"))
    assert [candidate.number for candidate in maxagent.leaderboard(runs=tmp_path).candidates] == [1, 0]


def test_compiled_and_lowered_times_are_ranked_apart(tmp_path):
    lowered, bound = {"basis": "lowered"}, {"time_is_lower_bound": True}
    changes = lowered | bound, bound, lowered, {}
    fill(tmp_path, *(timed(time_ms, "estimated") | change for time_ms, change in enumerate(changes, 1)), timed(5.0))
    board = maxagent.leaderboard(runs=tmp_path)
    assert [candidate.result["time_ms"] for candidate in board.candidates] == [5, 4, 3, 2, 1]
    console = Console(file=io.StringIO(), width=120)
    console.print(render_leaderboard(board))
    assert re.findall(r"(?:at least )?\d ms \w+(?:, compiled|, lowered only)?", console.file.getvalue()) == [
        "5 ms measured",
        "4 ms estimated, compiled",
        "3 ms estimated, lowered only",
        "at least 2 ms estimated, compiled",
        "at least 1 ms estimated, lowered only",
    ]
    rows = csv.DictReader(io.StringIO(board.to_csv()))
    assert [row["basis"] for row in rows] == ["compiled", "compiled", "lowered", "compiled", "lowered"]


RESULTS = st.builds(
    lambda verdict, evidence, basis, time_ms, is_bound: (
        timed(1.0, evidence) | {"verdict": verdict, "basis": basis, "time_ms": time_ms, "time_is_lower_bound": is_bound}
    ),
    st.sampled_from(["correct", "correct", "correct", "wrong"]),
    st.sampled_from(["measured", "estimated"]),
    st.sampled_from(["compiled", "lowered"]),
    st.sampled_from([1.0, 2.0, 3.0, None]),
    st.booleans(),
)
DECISIONS = st.sampled_from([None, "approved", "rejected"])


@given(st.lists(st.tuples(RESULTS, DECISIONS, st.none() | RESULTS), min_size=3, max_size=8))
def test_the_search_the_leaderboard_and_its_winner_follow_one_ranking(histories):
    with tempfile.TemporaryDirectory() as folder:
        candidates = fill(folder, *(result for result, _, _ in histories))
        with Store(folder) as store:
            assert [standing.rank_key for standing in store.standings.of(candidates[0].run)] == [
                candidate.rank_key for candidate in candidates
            ]
            eligible = set()
            for candidate, (_, decision, later) in zip(candidates, histories, strict=True):
                store.standings.add_review(candidate.id, decision, "")
                if later:
                    store.standings.add_measurement(candidate.id, later)
                if candidate.is_correct and decision != "rejected" and (not later or later["verdict"] == "correct"):
                    eligible.add(candidate.id)
            leaders = [standing.id for standing in store.standings.leaders(candidates[0].run, len(candidates))]
        board = maxagent.leaderboard(runs=folder)
    assert leaders == [candidate.id for candidate in board.candidates if candidate.id in eligible]
    assert board.winner == next(iter(leaders), None)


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


def restore(folder, version):
    """Gives each candidate's result as it was stored."""
    with contextlib.closing(sqlite3.connect(folder / "maxagent.db")) as database:
        database.executescript((ROOT / "tests" / f"store_format_{version}.sql").read_text())
        return {name: json.loads(result) for name, result in database.execute("SELECT id, result FROM candidates")}


def test_a_store_of_format_1_opens(tmp_path):
    restore(tmp_path, 1)
    best, failed = maxagent.leaderboard(runs=tmp_path).candidates
    assert (best.source, best.result["time_ms"], failed.parent) == ("A = 1\n", 1.0, best.id)
    assert best.result["basis"] == failed.result["basis"] == "compiled"


def test_a_store_of_format_4_opens_whole_and_gains_each_results_basis(tmp_path):
    before = restore(tmp_path, 4)
    with Store(tmp_path) as store:
        on_gpu, on_cluster, on_tpu = store.runs()
        after = {name: store.candidate(name).as_in_its_run().result for name in before}
        (measured,) = store.candidates(on_cluster)
        assert after[measured.id]["diagnosis"].pop("estimate_basis") == "compiled"
        for name, result in after.items():
            assert result.pop("basis") == ("lowered" if result["target"] == "h100" else "compiled")
            assert json.dumps(result) == json.dumps(before[name])

        # What comes later is ranked among the old.
        lowered = timed(0.1, "estimated") | {"basis": "lowered"}
        store.add_candidate(on_tpu, "A = 9\n", lowered, {}, operator="step", note="lowered")
        board = maxagent.leaderboard(on_tpu.id, runs=tmp_path)
        notes = [candidate.note for candidate in board.candidates]
        assert notes == ["measured later", "seed", "lowered", "lower bound", "rejected", "invalid", "holds NaN"]
        winner, rejected = (board.standings[candidate.id] for candidate in board.candidates[:5:4])
        assert (winner.device_ms, winner.speedup, rejected.decision) == (4.0, 0.5, "rejected")
        assert store.standings.measurements(winner.id)[0].result["basis"] == "compiled"
        assert (store.calls.usage([on_tpu]).calls, store.standings.winner(on_gpu.id).basis) == (1, "lowered")
    assert "estimated, compiled" in maxagent.html_report(on_tpu.id, runs=tmp_path)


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


def test_a_run_is_claimed_by_one_process(tmp_path):
    with Store(tmp_path) as store:
        run = store.add_search_run("made up", "cpu", {})
        with store.claimed(run), pytest.raises(maxagent.InputError, match="Another process"), store.claimed(run):
            pass


def test_the_stored_types_have_the_fields_of_the_classes_that_they_stand_for():
    for stored, original in ((StoredResult, CheckResult), (StoredWorkload, Workload), (StoredLlm, maxagent.Llm)):
        assert list(stored.__annotations__) == [field.name for field in dataclasses.fields(original)]
    assert StoredDiagnosis.__annotations__.keys() - KernelDiagnosis.__annotations__.keys() == {"withdrawn_verdict"}
    for stored, original in ((StoredMigration, maxagent.MigrationResult), (StoredModule, maxagent.ModuleStatus)):
        assert stored.__annotations__.keys() <= {field.name for field in dataclasses.fields(original)}


def test_settings_of_an_earlier_format_are_read_and_written_back_as_they_are(tmp_path):
    def stored_settings():
        with contextlib.closing(sqlite3.connect(tmp_path / "maxagent.db")) as database:
            return database.execute("SELECT settings FROM runs").fetchall()

    restore(tmp_path, 1)
    before = stored_settings()
    with Store(tmp_path) as store:
        run = store.search_run(None)
        assert "stagnation" not in run.settings and not Workload(**run.settings["workload"]).grad
        store.reopen(run, run.settings)
    assert stored_settings() == before


def test_only_a_models_kernel_names_a_model(tmp_path):
    with Store(tmp_path) as store:
        run = stores.start_run(store)
        names = ("edit by gemini", "unroll by 2", "crossover")
        candidates = [stores.add(store, run, f"A = {name!r}", stores.timed(1.0), operator=name) for name in names]
    assert [candidate.model for candidate in candidates] == ["gemini", None, None]
