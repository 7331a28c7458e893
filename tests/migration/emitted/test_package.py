"""The package `nnx_support` that a migration writes: what it holds, and what becomes of the earlier single file."""

import ast
import graphlib
import hashlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from parity import support, write_support

import maxagent
from maxagent.atomic_files import write_files
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.support_library import support_files, support_source
from maxagent.migration.support_library.definitions import read_library

EVERYTHING = read_library().definitions
PYPROJECT = Path(maxagent.__file__).parents[1] / "pyproject.toml"


def assert_ruff_passes(*arguments):
    lint = subprocess.run([sys.executable, "-m", "ruff", *arguments, "--no-cache"], capture_output=True, text=True)
    assert lint.returncode == 0, (lint.stdout + lint.stderr)[:2000]


def test_only_what_a_project_uses_is_emitted():
    files = support_files(["Linear"])
    assert "class Linear(" in files["nnx_support/nn.py"]
    assert {Path(path).stem for path in files} == {
        "__init__",
        "axes",
        "dtypes",
        "explicit_axes",
        "export",
        "module",
        "nn",
        "sharding",
        "weights",
    }
    assert not re.search(r"Conv|einops|maxagent\.|torch\b", "".join(files.values()))


def test_layers_cast_their_arguments_only_in_a_project_that_uses_autocast():
    layers = ["Conv2d", "MaxPool2d", "MultiheadAttention", "softmax", "cross_entropy"]
    assert "autocast" not in "".join(support_files(layers).values())
    assert "@_autocasts(autocast_low)\ndef linear(" in support_files([*layers, "autocast"])["nnx_support/nn.py"]


def test_each_definition_is_emitted_with_all_that_it_needs(tmp_path):
    sources = {support_files([name])[f"nnx_support/{own.module}.py"] for name, own in EVERYTHING.items()}
    write_files(tmp_path, {f"module_{index}.py": source.encode() for index, source in enumerate(sources)})
    assert_ruff_passes("check", "--isolated", "--select=F", tmp_path)


@pytest.mark.parametrize("names", [EVERYTHING, ["Linear", "AdamW", "load"]], ids=["all", "some"])
def test_the_package_is_linted_and_formatted(tmp_path, names):
    write_support(tmp_path, names)
    assert_ruff_passes("check", "--config", PYPROJECT, tmp_path)
    assert_ruff_passes("format", "--diff", "--config", PYPROJECT, tmp_path)


def test_the_modules_are_documented_and_import_each_other_without_a_cycle():
    imports = {}
    for path, source in support_files(EVERYTHING).items():
        tree = ast.parse(source)
        assert ast.get_docstring(tree), path
        imports[Path(path).stem] = {node.module for node in tree.body if getattr(node, "level", 0)}
    assert list(graphlib.TopologicalSorter(imports).static_order())[-1] == "__init__"
    assert imports.keys().isdisjoint(EVERYTHING)  # A module would take the place of its namesake in the package.


def test_an_error_inside_the_package_is_placed_at_the_line_that_called_it(tmp_path):
    library = {}
    exec(compile("def refuse():\n    raise ValueError('no')", tmp_path / "nnx_support/nn.py", "exec"), library)
    with pytest.raises(ValueError) as raised:
        exec(compile("\n\nrefuse()", tmp_path / "net.py", "exec"), library)
    assert str(RaisedError.of(raised.value, tmp_path, library="nnx_support")) == "ValueError: no (net.py, line 3)"


def test_a_module_that_the_single_file_saved_loads_and_is_saved_under_the_same_names():
    single = type(sys)("nnx_support")
    exec(support_source(["RNNCell", "save"]), vars(single))
    layer = single.RNNCell(2, 2, rngs=nnx.Rngs(0))
    single.save(layer, earlier := io.BytesIO())
    loaded = support.load(io.BytesIO(earlier.getvalue()))
    assert type(loaded) is support.RNNCell
    np.testing.assert_array_equal(loaded(jnp.ones(2)), layer(jnp.ones(2)))
    support.save(loaded, later := io.BytesIO())
    for saved in (earlier, later):
        assert set(re.findall(rb"nnx_support[.\w]*:\w+", saved.getvalue())) == {
            b"nnx_support:RNNCell",
            b"nnx_support:_tanh_step",
        }


@pytest.fixture
def migrate(tmp_path):
    """Migrates again into an `OUT` that holds the library as one file."""
    write_files(tmp_path, {"src/net.py": b"import torch\ndef f():\n    return torch.nn.Linear(1, 1)\n"})
    files = {"net.py": b"import nnx_support as support\n", "nnx_support.py": support_source(["Linear"]).encode()}
    manifest = {"format": 1, "source": str(tmp_path / "src"), "examples": None, "command": None, "include": []}
    manifest["files"] = {path: hashlib.sha256(content).hexdigest() for path, content in files.items()}
    write_files(tmp_path / "out", files | {".maxagent/manifest.json": json.dumps(manifest).encode()})
    return lambda **options: maxagent.migrate(tmp_path / "src", tmp_path / "out", runs=tmp_path / "runs", **options)


def test_the_package_replaces_a_single_file_that_was_not_edited(tmp_path, migrate):
    assert migrate().notes == []
    assert list((tmp_path / "out").rglob("nnx_support*")) == [tmp_path / "out/nnx_support"]


def test_an_edited_single_file_is_refused_and_with_force_is_kept_aside(tmp_path, migrate):
    single = tmp_path / "out/nnx_support.py"
    single.write_text(edited := single.read_text() + "MINE = 1\n")
    with pytest.raises(maxagent.InputError, match=r"wrote or edited: nnx_support\.py"):
        migrate()
    assert single.read_text() == edited and not (tmp_path / "out/nnx_support").exists()
    (note,) = migrate(force=True).notes
    kept = tmp_path / "out" / re.search(r"kept as (\S+):", note)[1]
    assert not single.exists() and migrate().notes == []
    assert kept.read_text() == edited


@pytest.mark.parametrize("path", ["nnx_support.py", "nnx_support/mine.py"])
def test_a_source_that_takes_the_packages_name_is_refused(tmp_path, migrate, path):
    write_files(tmp_path / "src", {path: b"MINE = 1\n"})
    with pytest.raises(maxagent.InputError, match=f"has a file {path}, whose name"):
        migrate(force=True)


def test_a_private_class_is_exported_only_to_a_project_that_names_it():
    assert "_Loss" in support_files(["_Loss"])["nnx_support/__init__.py"]
    assert "_Loss" not in support_files(["MSELoss"])["nnx_support/__init__.py"]
