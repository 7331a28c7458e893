"""The files that `leaderboard` writes, and the ids that commands take."""

import pytest
from command import assert_refused, maxagent
from stores import add, failed, start_run, timed

from maxagent.runs import Store


@pytest.fixture
def candidate(tmp_path):
    with Store(tmp_path / "runs") as store:
        run, given = start_run(store), tmp_path / "my kernels" / "mine.py"
        add(store, run, "A = 2", failed(f"cannot read {tmp_path}/data.bin"))
        return add(store, run, "A = 1", timed(1.0), note=str(given))


@pytest.mark.parametrize(("option", "other"), [("--html", "--csv"), ("--csv", "--html")])
def test_only_an_earlier_output_is_replaced_unasked_and_never_through_a_link(candidate, tmp_path, option, other):
    def write(*arguments):
        return maxagent("leaderboard", *arguments, cwd=tmp_path)

    (mine := tmp_path / "mine").write_text("<!doctype html>\nMy notes")
    (tmp_path / "link").symlink_to(mine)
    assert_refused(write(option, "mine", other, "new"), "--force")
    assert_refused(write(option, "link", "--force"), "is a link")
    assert_refused(write(option, "runs/maxagent.db", "--force"), "is the run store")
    assert_refused(write(option, "new", other, "./new"), "its own file")
    assert mine.read_text().endswith("My notes") and not (tmp_path / "new").exists()
    assert write(option, "mine", "--force").returncode == write(option, "mine").returncode == 0
    assert candidate.id in mine.read_text()
    assert_refused(write(other, "mine"), "--force")


def test_a_spreadsheet_holds_no_local_paths(candidate, tmp_path):
    maxagent("leaderboard", "--csv", "board.csv", cwd=tmp_path)
    text = (tmp_path / "board.csv").read_text()
    assert f'"{candidate.run}/{candidate.id}.py"' in text and "mine.py" in text and "data.bin" in text
    assert tmp_path.name not in text and "my kernels" not in text


@pytest.mark.parametrize("name", ["", " "])
def test_an_empty_id_is_refused(candidate, tmp_path, name):
    for command in (
        ["export", name, "-o", "out"],
        ["leaderboard", name],
        ["diff", candidate.id, name],
        ["review", name, "--reject"],
        ["measure", name],
        ["calls", name],
        ["evolve", "--resume", name],
    ):
        assert_refused(maxagent(*command, cwd=tmp_path), "is empty")


def test_an_id_that_starts_both_a_run_and_a_candidate_is_refused(tmp_path, monkeypatch):
    with Store(tmp_path / "runs") as store:
        run = start_run(store)
        monkeypatch.setattr("secrets.token_hex", lambda _: f"{run.id[:4]}abcd")
        candidate = add(store, run, "A = 1", timed(1.0))
    assert_refused(maxagent("export", run.id[:4], "-o", "out", cwd=tmp_path), "More than one", run.id, candidate.id)
