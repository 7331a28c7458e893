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
from parity import support

import maxagent
from maxagent.atomic_files import write_files
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.rewrite import rewrite_project
from maxagent.migration.support_library import support_files, support_source
from maxagent.migration.support_library.definitions import read_library
from maxagent.migration.support_library.emission import _module_source
from maxagent.migration.support_library.features import Feature, features_used
from maxagent.migration.support_library.selection import needed_definitions

EVERYTHING = read_library().definitions
PYPROJECT = Path(maxagent.__file__).parents[1] / "pyproject.toml"


def assert_ruff_passes(*arguments):
    lint = subprocess.run([sys.executable, "-m", "ruff", *arguments, "--no-cache"], capture_output=True, text=True)
    assert lint.returncode == 0, (lint.stdout + lint.stderr)[:2000]


def test_only_what_a_project_uses_is_emitted():
    files = support_files(["Linear"])
    assert "class Linear(" in files["nnx_support/nn.py"]
    assert {Path(path).stem for path in files} == {"__init__", "dtypes", "module", "nn", "weights"}
    assert not re.search(r"Conv|einops|maxagent\.|torch\b", "".join(files.values()))


def test_layers_cast_their_arguments_only_in_a_project_that_uses_autocast():
    layers = ["Conv2d", "MaxPool2d", "MultiheadAttention", "softmax", "cross_entropy"]
    assert "autocast" not in "".join(support_files(layers).values())
    assert "@_autocasts(autocast_low)\ndef linear(" in support_files([*layers, "autocast"])["nnx_support/nn.py"]


def test_a_plain_model_gets_none_of_the_rare_features():
    tiny_lm = (PYPROJECT.parent / "examples/tiny_lm/model.py").read_text()
    rewritten = rewrite_project({"model.py": tiny_lm}, {})
    names = {*rewritten.support_names["model.py"], "AdamW"}
    plain = "".join(support_files(names, rewritten.sources.values()).values())
    whole = "".join(support_files(names).values())
    for name in ("_Closure", "_under_the_models_names", "_refill", "__delitem__", "_from_pytorch", "state_names"):
        assert name in whole and name not in plain
    assert not re.search("_with_grads|Only with", plain + whole)


@pytest.mark.parametrize("name", ["load", "PreTrainedModel"])
def test_modules_that_come_from_files_or_configurations_get_every_feature(name):
    assert support_files([name, "AdamW"], [""]) == support_files([name, "AdamW"])


@pytest.mark.parametrize(
    ("line", "feature"),
    [
        ("self.f = lambda x: self.layer(x)", Feature.STORED_CLOSURES),
        ("self.f = [lambda x: layer(x) for layer in self.layers][0]", Feature.STORED_CLOSURES),
        ("self.f = self.helper", Feature.STORED_CLOSURES),
        ("self.f = self.alias", Feature.STORED_CLOSURES),
        ("self.part = Part(self.layer.__call__)", Feature.STORED_CLOSURES),
        ("self.f = getattr(self, name)", Feature.STORED_CLOSURES),
        ("self.f = support.no_grad(self.layer)", Feature.STORED_CLOSURES),
        ("self.f = jax.vmap(self.layer)", Feature.STORED_CLOSURES),
        ("del self.layers[0]", Feature.LIST_EDITING),
        ("self.layers.insert(0, layer)", Feature.LIST_EDITING),
        ("optimizer.load_state_dict(state)", Feature.PYTORCH_OPTIMISER_STATE),
        ("setattr(self, 'before_loading', hook)", Feature.CHECKPOINT_HOOKS),
        ("self.apply(self.helper, rngs=rngs)", None),
        ("self.f = lambda x: 2 * x", None),
        ("self.sizes = [self.helper(size) for size in sizes]", None),
        ("assert 'size' in signature.parameters", None),
    ],
)
def test_a_feature_is_chosen_by_code_that_may_use_it(line, feature):
    base = "class Base:\n    @support.no_grad\n    def helper(self): pass\n    alias = helper"
    net = f"class Net(Base):\n    def __init__(self):\n        super().__init__()\n        {line}"
    assert features_used([base, net]) == ({feature} if feature else set())


def test_code_that_does_not_parse_gets_every_feature():
    assert features_used(["print 'old'"]) == set(Feature)


def test_without_its_features_the_library_still_loads_weights_and_trains():
    plain = type(sys)("nnx_support")
    definitions = needed_definitions(["AdamW", "Linear", "Sequential"], [""])
    exec(_module_source("", definitions), vars(plain))
    model = plain.Sequential(plain.Linear(1, 1, bias=False, rngs=nnx.Rngs(0)))
    plain.load_state_dict(model, {"0.weight": np.ones((1, 1))})
    optimizer = plain.AdamW(model.parameters(), lr=0.25, weight_decay=0)
    plain.set_grad(model[0].weight, jnp.ones((1, 1)))
    for _ in range(2):
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.zero_grad()
    optimizer.step()
    np.testing.assert_allclose(model(jnp.ones(1)), 0.5, rtol=1e-4)


def test_each_definition_is_emitted_with_all_that_it_needs(tmp_path):
    sources = {support_files([name], [""])[f"nnx_support/{own.module}.py"] for name, own in EVERYTHING.items()}
    write_files(tmp_path, {f"module_{index}.py": source.encode() for index, source in enumerate(sources)})
    assert_ruff_passes("check", "--isolated", "--select=F", tmp_path)


@pytest.mark.parametrize(
    "names", [EVERYTHING, ["Linear", "AdamW", "load"], ["AdamW", "SGD", "Sequential"]], ids=["all", "some", "plain"]
)
def test_the_package_is_linted_and_formatted(tmp_path, names):
    write_files(tmp_path, {path: source.encode() for path, source in support_files(names, [""]).items()})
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
