"""Stores that are read-only or damaged, or that hold a machine's fault as a kernel's verdict."""

import contextlib
import dataclasses
import errno
import json
import os
import pickle
import sqlite3

import pytest
from command import ROOT, assert_refused, installed, maxagent
from stores import WORKLOAD, add, failed, start_run, timed

import maxagent as api
from maxagent.evolve.population import is_comparable
from maxagent.evolve.runner import stopping_at_a_full_disk
from maxagent.kernels.workload import Workload
from maxagent.runs import Store, StoreError

# Root writes whatever a file's mode says, until it gives up that right.
AS_A_USER = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override") if os.getuid() == 0 else ()


@contextlib.contextmanager
def database_in(folder):
    folder.mkdir(exist_ok=True)
    with contextlib.closing(sqlite3.connect(folder / "maxagent.db")) as database, database:
        yield database


def test_a_read_only_store_of_an_old_format_is_read_and_never_written(tmp_path):
    with database_in(runs := tmp_path / "runs") as database:
        database.executescript((ROOT / "tests/store_format_1.sql").read_text())
    before = (runs / "maxagent.db").read_bytes()
    (runs / "maxagent.db").chmod(0o444)
    runs.chmod(0o555)
    board = installed("leaderboard", "--json", cwd=tmp_path, prefix=AS_A_USER)
    winner = json.loads(board.stdout)["winner"]
    for command in (["review", winner, "--reject"], ["evolve", "matmul"]):
        assert_refused(installed(*command, cwd=tmp_path, prefix=AS_A_USER), "read-only", "--runs")
    runs.chmod(0o755)
    assert (runs / "maxagent.db").read_bytes() == before


def overwrite_the_candidates(folder):
    with database_in(folder) as database:
        (page,) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'candidates'").fetchone()
        (size,) = database.execute("PRAGMA page_size").fetchone()
    with (folder / "maxagent.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


@pytest.mark.parametrize("damage", [None, "DROP TABLE reviews", "UPDATE candidates SET result = substr(result, 9)"])
def test_a_damaged_store_gives_one_error_in_every_command(tmp_path, damage):
    with Store(runs := tmp_path / "runs") as store:
        candidate = add(store, run := start_run(store), "A = 1", timed(1.0))
        store.update_settings(run, run.settings | {"seed_source": None})
    if damage:
        with database_in(runs) as database:
            database.execute(damage)
    else:
        overwrite_the_candidates(runs)
    for command in (
        ["leaderboard"],
        ["leaderboard", "--html", "page.html"],
        ["diff", candidate.id],
        ["review", candidate.id, "--reject"],
        ["export", candidate.run, "-o", "out"],
        ["evolve", "--resume"],
    ):
        assert_refused(maxagent(*command, cwd=tmp_path), "damaged", "Restore it")


def test_a_full_disk_is_told_from_damage_also_in_another_process(tmp_path):
    error = pickle.loads(pickle.dumps(StoreError(tmp_path, OSError(errno.ENOSPC, "No space left on device"))))
    with pytest.raises(api.InputError, match="evolve --resume"), stopping_at_a_full_disk():
        raise error


FAULTS = [
    "RuntimeError: Unable to initialize backend 'tpu': ABORTED: The TPU is already in use by process with pid 7",
    "RuntimeError: Unknown backend: 'gpu' requested, but no platforms that are instances of gpu are present.",
    "XlaRuntimeError: FAILED_PRECONDITION: DNN library initialization failed. (kernel.py, line 9)",
    "AssertionError (kernel.py, line 9)",
]
REFUSAL = "MosaicError: INTERNAL: Mosaic failed to compile TPU kernel: unsupported shape cast"


def test_verdicts_that_a_device_fault_caused_are_withdrawn_and_nothing_is_lost(tmp_path):
    reasons = [f"compile failed: {text}" for text in (*FAULTS, REFUSAL)]
    verdicts = [json.dumps(failed(reason) | {"evidence": "measured"}) for reason in reasons]
    settings = json.dumps({"workload": dataclasses.asdict(Workload("task", WORKLOAD))})
    add_candidate = "INSERT INTO candidates VALUES (?, 'run', ?, '2026', NULL, 'seed', '', ?, ?, ?, '{}')"
    with database_in(tmp_path) as database:
        database.executescript((ROOT / "tests/store_format_5.sql").read_text())
        database.execute("INSERT INTO runs VALUES ('run', 'evolve', '2026', 'task', 'cpu', ?, NULL)", [settings])
        for number, verdict in enumerate(verdicts):
            database.execute(add_candidate, [f"c{number}", number, f"C = {number}", "correct", json.dumps(timed(1.0))])
            database.execute("INSERT INTO measurements VALUES (NULL, ?, '2026', ?)", [f"c{number}", verdict])
        database.execute(add_candidate, ["in-search", 5, "B = 1", "invalid", verdicts[0]])
        assert database.execute("SELECT count(*) FROM standings WHERE device_verdict = 'invalid'").fetchone() == (5,)
    with Store(tmp_path) as store:
        assert [standing.id for standing in store.standings.leaders("run", 9)] == ["c0", "c1", "c2", "c3"]
        kept = [store.standings.measurements(f"c{number}")[0].result for number in range(5)]
        assert [result["reason"] for result in kept] == reasons
        assert [result["verdict"] for result in kept] == [*["unverified"] * 4, "invalid"]
        assert store.candidate("c0").result == timed(1.0)
        assert not is_comparable(store.candidate("in-search"), "measured")  # So a resumed search may judge it again.


def test_a_store_of_format_5_opens_whole_and_its_rejections_follow_the_source(tmp_path):
    with database_in(tmp_path) as database:
        database.executescript((ROOT / "tests/store_format_5.sql").read_text())
        before = dict(database.execute("SELECT id, result FROM candidates"))
    with Store(tmp_path) as store:
        assert {name: json.dumps(store.candidate(name).as_in_its_run().result) for name in before} == before
    board = api.leaderboard(runs=tmp_path)
    assert [(candidate.note, candidate.decision) for candidate in board.candidates] == [
        ("measured later", None),
        ("seed", None),
        ("rejected", "rejected"),
        ("same source", "rejected"),
    ]


def test_an_unexpected_error_is_not_taken_for_a_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "check", lambda *_, **__: 1 / 0)
    finished = maxagent("check", "matmul", "kernel.py", cwd=tmp_path)
    assert finished.returncode == 3 and "ZeroDivisionError" in finished.stderr
