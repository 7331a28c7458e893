"""What a second migration into the same folder keeps. These sources have no classes, so no child is started."""

import hashlib
import json
import re
import runpy

import pytest

import maxagent
from maxagent.atomic_files import write_files
from maxagent.source_files import encode_source


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def migrate(tmp_path):
    write_files(tmp_path, {"src/models/net.py": b"import torch\ndef f():\n    return torch.nn.Conv1d(1, 1, 1)\n"})
    return lambda source="src", **options: maxagent.migrate(
        tmp_path / source, tmp_path / "out", runs=tmp_path / "runs", **options
    )


def test_another_source_is_refused_and_with_force_the_first_still_works(tmp_path, migrate):
    (tmp_path / "b.py").write_text("import torch\nx = torch.ones(1)\n")
    migrate("src/models/net.py")
    before = contents(tmp_path / "out")
    with pytest.raises(maxagent.InputError, match=r"holds the migration of .*net\.py"):
        migrate("b.py")
    assert contents(tmp_path / "out") == before
    migrate("b.py", force=True)
    migrate("b.py")
    assert "support.Conv1d" in (tmp_path / "out/net.py").read_text()
    assert "class Conv1d" in (tmp_path / "out/nnx_support/nn.py").read_text()


def test_a_source_that_moved_is_the_same_source(tmp_path, migrate):
    migrate()
    (tmp_path / "src").rename(tmp_path / "renamed")
    assert migrate("renamed").notes == []


def test_another_project_in_a_folder_of_the_same_name_is_not_taken_for_a_moved_one(tmp_path, migrate):
    (tmp_path / "src/utils.py").write_text("A = 1\n")
    migrate()
    (tmp_path / "src").rename(tmp_path / "gone")
    (tmp_path / "other/src").mkdir(parents=True)
    (tmp_path / "other/src/utils.py").write_text("B = 1\n")
    with pytest.raises(maxagent.InputError, match="holds the migration of"):
        migrate("other/src")


def test_a_link_into_the_source_is_refused_even_with_force(tmp_path, migrate):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/models").symlink_to(tmp_path / "src/models")
    before = contents(tmp_path / "src")
    with pytest.raises(maxagent.InputError, match="models is a link"):
        migrate(force=True)
    assert contents(tmp_path / "src") == before and not list((tmp_path / "out").glob("*.*"))


def test_a_refusal_comes_before_the_work_and_an_interruption_changes_nothing(tmp_path, migrate):
    def interrupt(update):
        if update.message.startswith("Writing"):
            assert contents(tmp_path / "out") == before
            raise KeyboardInterrupt

    migrate()
    (tmp_path / "src/new.py").write_text("x = 1\n")
    before = contents(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        migrate(on_progress=interrupt)
    assert contents(tmp_path / "out") == before
    migrate()
    (tmp_path / "out/MIGRATION.md").write_text("my notes")
    with pytest.raises(maxagent.InputError, match=r"MIGRATION\.md"):
        migrate(on_progress=(updates := []).append)
    assert len(updates) == 1


def test_repairs_that_another_migration_wrote_meanwhile_are_not_overwritten(tmp_path, migrate):
    def finish_first(update):
        if update.message.startswith("Writing"):
            file.write_text(json.dumps(json.loads(file.read_text()) | {"repairs": [{"function": "f"}]}))

    file = migrate().out / ".maxagent/manifest.json"
    with pytest.raises(maxagent.InputError, match="Another migration"):
        migrate(on_progress=finish_first)


def test_scripts_stay_executable(tmp_path, migrate):
    write_files(tmp_path / "src", {"run.sh": b"#!/bin/sh\n", "train.py": b"import torch\n"})
    migrate()
    for name in ("run.sh", "train.py"):
        (tmp_path / "src" / name).chmod(0o755)
    migrate()
    modes = [(tmp_path / "out" / name).stat().st_mode & 0o100 for name in ("run.sh", "train.py", "models/net.py")]
    assert modes == [0o100, 0o100, 0]


def test_the_first_manifests_open_whole_and_code_that_wrote_pickles_is_kept(tmp_path, migrate):
    files = {"models/net.py": b"old", "stale.py": b"old", "nnx_support.py": b"import pickle\nclass _Pickler(): ...\n"}
    manifest = {"format": 1, "source": str(tmp_path / "src"), "examples": None, "command": None, "include": []}
    manifest["files"] = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    write_files(tmp_path / "out", files | {".maxagent/manifest.json": json.dumps(manifest).encode()})
    assert maxagent.verify(tmp_path / "out", mesh=None, runs=tmp_path / "runs").succeeded
    assert ".maxagent/pickling_output" in migrate().notes[0] and not (tmp_path / "out/stale.py").exists()
    assert migrate().notes == []
    assert {str(path): text for path, text in contents(tmp_path / "out/.maxagent/pickling_output").items()} == files


def test_without_examples_every_line_is_reported_as_never_run(tmp_path, migrate):
    (tmp_path / "src/plain.py").write_text("def double(x):\n\n    return 2 * x\n")
    assert migrate().to_json()["unrun_lines"] == {"models/net.py": [1, 2, 3], "plain.py": [1, 2, 3]}
    assert "| plain.py | 1-3 |" in (tmp_path / "out/MIGRATION.md").read_text()
    assert len(re.findall(r'class="n[^"]* unrun', maxagent.html_report(runs=tmp_path / "runs"))) == 6


@pytest.mark.parametrize("text", ["é", "é and ∑"])
@pytest.mark.parametrize("head", ["", "# coding: latin-1\n", "#!/bin/python\n# -*- coding: cp1252 -*-\n"])
def test_source_is_written_in_an_encoding_that_it_declares(tmp_path, head, text):
    (tmp_path / "file.py").write_bytes(encode_source(f"{head}text = '{text}'\n"))
    assert runpy.run_path(tmp_path / "file.py")["text"] == text
