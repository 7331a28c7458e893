"""A migrated folder that is committed, cloned, edited and migrated again."""

import json
import shutil
import subprocess
import sys

import pytest
from command import assert_refused, maxagent_json
from command import maxagent as command
from hypothesis import given
from hypothesis import strategies as st

import maxagent
from maxagent.atomic_files import write_files
from maxagent.migration.project.commands import portable_command
from maxagent.migration.project.edits import Edit, Edits
from maxagent.migration.project.tree import SourceTree

FUNCTIONS = """import torch


def first(x):
    return torch.relu(x)


def middle(x):
    return x


def last(x):
    return torch.sin(x)
"""
MODULE = """import torch
{imports}

class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(3))

    def forward(self, x):
        return {result}
"""
EXAMPLES = """import torch
from importlib import import_module as load

def examples():
    yield load("a").A(), (torch.randn(2, 3),), {}
    yield load("b").B(), (torch.randn(2, 3),), {}
"""


def replace(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def repo(tmp_path):
    write_files(tmp_path / "my repo", {"src/functions.py": FUNCTIONS.encode(), "src/README.md": b"One.\n"})
    return tmp_path / "my repo"


def migrate(repo, **options):
    return maxagent.migrate(repo / "src", repo / "ports/jax", runs=repo.parent / "runs", **options)


def verify(out, **options):
    return maxagent.verify(out, mesh=None, runs=out.parents[2] / "runs", **options)


def test_a_clone_verifies_and_migrates_again_and_notices_a_changed_source(repo, tmp_path):
    migrate(repo)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in ["init"], ["add", "."], ["commit", "-m", "Migrate"], ["clone", ".", tmp_path / "clone"]:
        subprocess.run([*git, *words], cwd=repo, check=True, capture_output=True)
    shutil.rmtree(repo)
    clone, out = tmp_path / "clone", tmp_path / "clone/ports/jax"
    assert verify(out).notes == []

    replace(out / "functions.py", "    return x\n", "    return x + 0  # Mine.\n")
    replace(clone / "src/functions.py", "torch.sin", "torch.cos")
    (clone / "src/new.py").write_text("A = 1\n")
    assert "The source has changed since it was migrated: functions.py, new.py." in verify(out).notes[0]
    result = migrate(clone)
    assert (result.notes, result.succeeded) == (["Your edits to functions.py were kept."], True)
    assert "# Mine." in (text := (out / "functions.py").read_text()) and "cos(x)" in text and "sin" not in text
    assert verify(out).notes == []

    replace(clone / "src/functions.py", "torch.cos", "torch.tan")
    migrate(clone)
    assert "# Mine." in (text := (out / "functions.py").read_text()) and "tan(x)" in text
    digests = json.loads((out / ".maxagent/manifest.json").read_text())["files"].values()
    assert {file.name for file in (out / ".maxagent/written").iterdir()} <= set(digests)
    migrate(clone, force=True)
    assert "# Mine." not in (out / "functions.py").read_text()


def test_a_conflict_keeps_both_sides_and_fails_until_it_is_resolved(repo):
    readme = migrate(repo).out / "README.md"
    readme.write_text("Mine.\n")
    (repo / "src/README.md").write_text("Two.\n")
    for _ in range(2):
        result = maxagent_json("migrate", "src", "-o", "ports/jax", cwd=repo, status=1)
        assert result["conflicts"] == ["README.md"]
        assert readme.read_text() == "<<<<<<< your edit\nMine.\n=======\nTwo.\n>>>>>>> the new migration\n"
    readme.write_text("Mine, and two.\n")
    assert migrate(repo).succeeded and readme.read_text() == "Mine, and two.\n"


def test_an_edit_keeps_the_support_code_that_only_it_still_uses(repo):
    (repo / "src/layers.py").write_text("import torch\n\n\ndef make():\n    return torch.nn.Conv1d(1, 1, 1)\n")
    out = migrate(repo).out
    replace(out / "functions.py", "    return x\n", "    return support.Conv1d(1, 1, 1)(x)\n")
    (repo / "src/layers.py").unlink()
    migrate(repo)
    assert "class Conv1d" in (out / "nnx_support/nn.py").read_text()


def test_a_source_is_found_nearby_or_must_be_given(repo, tmp_path):
    out = migrate(repo).out.rename(repo / "moved")
    assert maxagent_json("verify", "moved", "--mesh=none", cwd=repo)["notes"] == []
    (repo / "src").rename(tmp_path / "elsewhere")
    write_files(repo, {"src/other.py": b"A = 1\n"})
    assert_refused(command("verify", out, cwd=tmp_path), "../../src, which is not there", "--source")
    assert_refused(command("verify", out, "--source", repo / "src", cwd=tmp_path), "none of the migrated files")
    assert_refused(command("verify", out, "--source", out, cwd=tmp_path), "is migrated code")
    assert maxagent_json("verify", out, "--source=elsewhere", "--mesh=none", cwd=tmp_path)["notes"] == []


def test_the_absolute_source_of_an_earlier_release_is_found_in_a_clone(repo):
    file = migrate(repo).out / ".maxagent/manifest.json"
    manifest = json.loads(file.read_text()) | {"source": "/home/someone/project/src"}
    file.write_text(json.dumps({key: value for key, value in manifest.items() if key != "source_files"}))
    assert verify(repo / "ports/jax").notes == []
    replace(repo / "src/functions.py", "torch.sin", "torch.cos")
    assert "The source has changed" in verify(repo / "ports/jax").notes[0]


def test_only_what_changed_is_compared_again_and_an_edit_is_checked(repo, tmp_path):
    (repo / "src/a.py").write_text(MODULE.format(name="A", imports="", result="x * self.scale"))
    (repo / "src/b.py").write_text(MODULE.format(name="B", imports="import functions\n", result="functions.middle(x)"))
    (repo / "examples.py").write_text(EXAMPLES)

    def again():
        result = migrate(repo, examples=repo / "examples.py", on_progress=(updates := []).append)
        compared = [update.message.rpartition(": ")[2] for update in updates if "under JAX" in update.message]
        return compared, [module.status for module in result.modules]

    assert again() == (["2 examples"], ["verified", "verified"])
    out = repo / "ports/jax"
    files = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    assert not [file for file, content in files.items() if bytes(tmp_path) in content]

    assert again() == ([], ["verified", "verified"])
    assert {file: file.read_bytes() for file in out.rglob("*") if file.is_file()} == files

    (out / "mine.py").write_text("TWO = 2\n")
    replace(out / "functions.py", "    return x\n", "    from mine import TWO\n\n    return TWO * x\n")
    assert again() == (["1 example"], ["verified", "mismatch"])


def test_a_stored_command_has_no_path_into_the_source(tmp_path):
    tree = SourceTree(tmp_path, is_one_file=False)
    typed = f"{sys.executable} '{tmp_path}/my train.py' /data/set"
    assert portable_command(typed, tree) == "python 'my train.py' /data/set"
    assert portable_command('python "train.py"', tree) == 'python "train.py"'


@given(
    owners=st.lists(st.sampled_from(["nobody", "user", "source", "both"]), min_size=1, max_size=6),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_changes_to_different_lines_all_survive_a_merge(owners, line_end):
    def text(changers, line_end="\n"):
        lines = (f"{'new' if owner in changers else 'old'} {n}\na{n}\nb{n}\n" for n, owner in enumerate(owners))
        return "".join(lines).replace("\n", line_end).encode()

    edits = Edits({"file": Edit(text(()), text(("user", "both"), line_end))})
    merge = edits.merge({"file": text(("source", "both"))})
    assert merge.conflicts == []
    assert merge.files["file"].splitlines() == text(("user", "source", "both")).splitlines()
