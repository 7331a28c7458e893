"""Repositories as people keep them: with `src/`, notebooks, a `pyproject.toml` and packages that are not installed."""

import json
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxagent
from maxagent.atomic_files import write_files
from maxagent.migration import notebooks
from maxagent.migration.project.dependencies import with_requirements
from maxagent.migration.protocol.import_paths import module_name
from maxagent.source_files import parse_source

PYPROJECT = """[project]
name = "nets"
dependencies = [
    "Torch >= 2.0",
    "numpy<3",  # Ours.
    "torchvision; sys_platform == 'linux'",
    "jax>=0.4",
]
"""
LAYERS = """from torch import nn


class Base(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.linear = nn.Linear(dim, dim)
"""
NET = """from nets.layers import Base


class Net(Base):
    def forward(self, x):
        return self.linear(x).relu()
"""
BLOCKED = """from torch import nn
from absent_package import Layer


class Derived(nn.Module, Layer):
    def forward(self, x):
        return x


class Picky(nn.Module):
    def forward(self, x):
        raise ValueError("it wants a graph")
"""
DEPENDENT = """from torch import nn
from nets.blocked import Derived


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Derived()

    def forward(self, x):
        return self.inner(x)
"""
CELLS = [
    "%matplotlib inline\nimport torch\nfrom nets.net import Net",
    "%%bash\nls -l",
    "class Twice(Net):\n    def forward(self, x):\n        return 2 * self.linear(x).transpose(0, 1)",
    "if False:\n    !echo never\nresult = Twice(3)(torch.ones(2, 3))",
]


def notebook(texts):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["# Title ∑"]}]
    cells += [
        {"cell_type": "code", "source": text, "outputs": [{"text": "old"}], "execution_count": 1} for text in texts
    ]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}).encode()


def code_cells(content):
    return ["".join(cell["source"]) for cell in json.loads(content)["cells"] if cell["cell_type"] == "code"]


def test_a_repository_migrates_with_no_flags(tmp_path):
    sources = {"__init__": "", "layers": LAYERS, "net": NET, "blocked": BLOCKED, "dependent": DEPENDENT}
    files = {f"src/nets/{name}.py": text.encode() for name, text in sources.items()}
    files |= {"pyproject.toml": PYPROJECT.replace("\n", "\r\n").encode("utf-8-sig")}
    files |= {"docs/My demo.ipynb": notebook(CELLS), "plain.ipynb": notebook(["1 + 1"]), "broken.ipynb": b"{"}
    write_files(tmp_path / "repo", files)

    result = maxagent.migrate(tmp_path / "repo", runs=tmp_path / "runs")

    assert result.succeeded
    reasons = {module.name: module.reason for module in result.modules if module.status != "verified"}
    assert {module.name for module in result.modules} - reasons.keys() == {"Base", "Net", "Twice"}
    for name in "Derived", "Outer":
        assert "No module named 'absent_package' (src/nets/blocked.py, line 2)" in reasons[name]
    assert "calling it on guessed inputs raises ValueError: it wants a graph" in reasons["Picky"]
    assert "could not run without absent_package" in result.notes[0]

    out = result.out
    pyproject = (out / "pyproject.toml").read_bytes()
    assert pyproject.startswith(b"\xef\xbb\xbf") and b'"numpy<3",  # Ours.\r\n' in pyproject
    listed = tomllib.loads(pyproject.decode("utf-8-sig"))["project"]["dependencies"]
    assert set(listed) == {*(out / "requirements-jax.txt").read_text().split(), "numpy<3"} - {"numpy"}

    assert [(out / name).read_bytes() for name in ("plain.ipynb", "broken.ipynb")] == [files["plain.ipynb"], b"{"]
    migrated = (out / "docs/My demo.ipynb").read_bytes()
    cells = code_cells(migrated)
    assert "%matplotlib inline" in cells[0] and cells[1] == CELLS[1] and "    !echo never\n" in cells[3]
    assert "def __call__" in cells[2] and b"old" not in migrated and "# Title ∑".encode() in migrated
    script = f"import sys\nsys.modules['torch'] = None\nsys.path.append('src')\n{notebooks.script_of(migrated)}"
    script += "assert result.shape == (3, 2)\nsys.path.remove('src')\nimport pytest\n"
    script += "for name in [name for name in sys.modules if name.startswith('nets')]: del sys.modules[name]\n"
    script += "sys.exit(pytest.main(['-c', 'empty.ini', '-p', 'no:langsmith_plugin', 'parity_tests']))"
    (out / "empty.ini").touch()  # pytest itself cannot read a byte-order mark.
    finished = subprocess.run([sys.executable, "-c", script], cwd=out, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@pytest.mark.parametrize(
    ("files", "name"),
    [({}, "nets.a"), ({"src/__init__.py": b""}, "src.nets.a"), ({"run.py": b"from src.nets import a\n"}, "src.nets.a")],
)
def test_src_is_a_package_if_the_project_treats_it_as_one(tmp_path, files, name):
    write_files(tmp_path, {"src/nets/a.py": b"", **files})
    assert module_name(tmp_path, "src/nets/a.py", None) == name


def test_poetrys_dependencies_follow_too_and_a_broken_file_stays():
    poetry = '[tool.poetry.dependencies]\npython = "^3.11"\ntorch = { version = "2" }\ntorchvision = "*"\n'
    changed = tomllib.loads(with_requirements(poetry, ["jax==1.2", "numpy"], {"torch"}))
    assert changed["tool"]["poetry"]["dependencies"] == {
        "python": "^3.11",
        "torchvision": "*",
        "jax": "1.2",
        "numpy": "*",
    }
    for broken in "[project", "project = 3", "[project]\ndependencies = 'torch'":
        assert with_requirements(broken, ["jax"], {"torch"}) == broken


LINES = ["x = 1", "%time x", "!ls", "%%bash", "if x:", "    !ls", "    x += 1", "x = (1", "% 2)", "x?", "", "'é\u2028'"]


@given(st.lists(st.lists(st.sampled_from(LINES), max_size=5).map("\n".join), max_size=4))
def test_any_notebook_gives_python_and_gets_its_cells_back(texts):
    script = notebooks.script_of(notebook(texts))
    parse_source(script)
    assert code_cells(notebooks.with_script(notebook(texts), script)) == [text.strip("\n") for text in texts]
