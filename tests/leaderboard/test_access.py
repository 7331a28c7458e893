"""Whom the server answers, and what a report gives away."""

import html
import re
import shlex

import pytest
from command import ROOT, assert_refused, maxagent
from stores import WORKLOAD, add, failed, served, start_run, timed

import maxagent as api
from maxagent.kernels.workload import Workload
from maxagent.runs import Store


def test_the_server_answers_only_its_own_pages_and_only_with_its_token(tmp_path):
    with Store(tmp_path) as store, served(tmp_path) as server:
        candidate = add(store, start_run(store), "SECRET = 1\n", timed(1.0))
        page, reviews = f"/candidates/{candidate.id}", f"/candidates/{candidate.id}/reviews"
        assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[0-9a-f]{48}", server.link)

        def status(path, form=None, **headers):
            return server.ask(path, form, **{"Cookie": server.cookie} | headers).status

        run = f"/runs/{candidate.run}"
        for path in ("/", "/revision", run, f"{run}/standings.csv", page, "/static/page.js"):
            assert status(path) == 200
            strangers = [
                server.ask(path),
                server.ask(f"{path}?token="),
                server.ask(f"{path}?token=%C3%A9"),
                server.ask(path, Cookie=server.cookie[:-1]),
            ]
            for answer in strangers:
                assert answer.status == 403 and "Set-Cookie" not in answer.headers
                assert not any(secret in answer.text for secret in ("SECRET", candidate.id, server.token))

        arrival = server.ask(f"{page}?against=seed&token={server.token}", Accept="text/html")
        assert (arrival.status, arrival.headers["Location"]) == (303, f"{server.url}{page}?against=seed")
        assert arrival.headers["Set-Cookie"] == f"maxagent-{server.port}={server.token}; HttpOnly; Path=/; SameSite=lax"
        by_script = server.ask(f"{page}?token={server.token}")
        assert "SECRET" in by_script.text and server.token not in by_script.text
        assert status(page, Host="localhost:9000", Cookie=f"maxagent-9000={server.token}") == 200

        for host in ("site.example", f"127.0.0.1.example:{server.port}"):
            assert status(f"{page}?token={server.token}", Host=host) == 403
        assert status(page, Origin="http://site.example") == 403
        form = {"decision": "rejected", "comment": "An hour's <work>"}
        for origin in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
            assert status(reviews, form, **origin) == 403
        stale = server.ask(reviews, form, Origin=server.url)
        assert stale.status == 403 and "&lt;work&gt;" in stale.text and "leaderboard --serve" in stale.text
        assert status(reviews, form | {"decision": "maybe"}, Origin=server.url) == 400
        assert status(reviews, {"comment": "x" * 130_000}, Origin=server.url) == 413
        paths = reviews, "/runs/none", "/static/../server.py", f"{run}?page=-1&sort=x"
        assert [status(path) for path in paths] == [405, 404, 404, 200]
        assert store.standings.reviews(candidate.id) == []
        assert status(reviews, form, Origin=server.url) == 303
        assert store.standings.get(candidate.id).decision == "rejected"
        assert_refused(
            maxagent("leaderboard", "--serve", "--port", server.port, "--runs", tmp_path, cwd=ROOT), "--port"
        )


@pytest.fixture
def private(tmp_path):
    return tmp_path / "O'Brien (work)" / "zelda"


def shared_text(run, store, private):
    page = api.html_report(run.id, runs=store.folder)
    text = html.unescape(re.sub("<[^>]*>", "", page))
    for secret in ("zelda", "Brien", str(private.parents[2])):
        assert secret not in page and secret not in text
    return text


def test_a_runs_report_holds_no_local_paths(private):
    elsewhere = "/home/zelda/venv/jax/core.py"
    with Store(private / "runs") as store:
        run = start_run(store, workload=Workload(str(private / "task.py"), WORKLOAD))
        facts = {"notes": [f"It read {elsewhere}"], "diagnosis": {"advice": f"See {private}/notes.md"}}
        seed = add(store, run, f"DATA = '{private}/a.npy'\n", timed(2.0), note=str(private / "k.py"), operator="given")
        best = add(store, run, "DATA = '/home/zelda/b.npy'\n", timed(1.0, **facts), seed, elsewhere, "edit by m")
        add(store, run, "", failed(f'File "{elsewhere}", line 3'), seed)
        call = {"purpose": "", "model": "m", "is_finished": True, "flaw": None, "cost": None, "prompt": elsewhere}
        store.calls.add(run, **call, input_tokens=1, output_tokens=1, reply=f"{elsewhere} is slow.")
        api.review(best.id, comment=f"Unlike {private}/old.py", runs=store.folder)
        text = shared_text(run, store, private)
    assert all(f"…/{name}" in text for name in ("task.py", "k.py", "b.npy", "notes.md", "old.py", "core.py is slow"))
    assert shlex.join(["check", f"runs/{run.id}/workload.py", f"runs/{run.id}/{best.id}.py"]) in text


def test_a_migrations_report_holds_no_local_paths(private):
    module = {"file": "a.py", "name": "Net", "status": "unsupported", "reason": f"no {private}/w.pt", "error": None}
    result = {"out": str(private / "src_jax"), "modules": [module], "notes": ["It ran in /tmp/zelda-1/src."]}
    with Store(private / "runs") as store:
        run = store.add_migration_run(str(private / "src"), {})
        store.set_result(run, result)
        store.add_migrated_files(run, {"a.py": ("load('/data/zelda/x.pt')\n", "load('/data/zelda/y.pt')\n")})
        assert "written to …/src_jax" in shared_text(run, store, private)
