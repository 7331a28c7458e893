"""Runs a snippet under PyTorch, rewrites it with what was observed, and runs the result under JAX, in this process."""

import ast
import importlib.util
import re
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

from maxagent.atomic_files import write_files
from maxagent.migration import support_library
from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.rewrite import rewrite_project
from maxagent.migration.support_library.definitions import read_library
from maxagent.migration.worker.torch.observer import Observer
from maxagent.migration.worker.torch.tensors import is_tensor, to_numpy
from maxagent.migration.worker.torch.weights import perturb

HEADER = "import copy, math\nimport torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n"


def write_support(folder, names):
    """Writes the package `nnx_support` into `folder`, as a migration that uses `names` would."""
    write_files(folder, {path: source.encode() for path, source in support_library.support_files(names).items()})


def _whole_support_library(folder):
    write_support(folder, read_library().definitions)
    name = support_library.SUPPORT_MODULE
    spec = importlib.util.spec_from_file_location(name, folder / name / "__init__.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_SUPPORT_FOLDER = tempfile.TemporaryDirectory()
support = _whole_support_library(Path(_SUPPORT_FOLDER.name))


def rewrite(source, observations=None):
    rewritten = rewrite_project({"snippet.py": source}, {"snippet.py": observations or FileObservations()})
    assert not rewritten.failures, rewritten.failures
    return rewritten.sources["snippet.py"]


class Snippet:
    """Source that runs under PyTorch, observed, in the namespace `torch`."""

    def __init__(self, source):
        self.source = HEADER + textwrap.dedent(source)
        self._observer = Observer()
        self.torch = {"__name__": "snippet"}
        exec(
            compile(self._observer.instrument("snippet.py", self.source, ast.parse(self.source)), "", "exec"),
            self.torch,
        )

    def migrated(self):
        """Rewrite the source with what has been observed so far, run it, and return its namespace."""
        tags = self._observer.observations()["snippet.py"].tags
        self.code = rewrite(self.source, FileObservations(tags))
        namespace = {"__name__": "snippet"}
        exec(self.code, namespace)
        return namespace


def to_jax(value):
    return jax.tree.map(lambda leaf: jnp.asarray(to_numpy(leaf)) if is_tensor(leaf) else leaf, value)


def as_arrays(value):
    found = trees.leaves(value, lambda leaf: is_tensor(leaf) or isinstance(leaf, jax.Array | nnx.Variable), "")
    return {name: to_numpy(leaf if is_tensor(leaf) else leaf[...]) for name, leaf in found}


def assert_same(actual, expected, code=""):
    assert actual.keys() == expected.keys(), code
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, code
        assert actual[name].dtype.kind == wanted.dtype.kind, code
        np.testing.assert_allclose(actual[name], wanted, rtol=1e-4, atol=2e-5, err_msg=code)


def standard_inputs():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "x": normal(2, 3, 4),
        "y": normal(2, 3, 4),
        "p": normal(2, 3, 4).sigmoid(),
        "m": normal(3, 4),
        "n": normal(4, 5),
        "s": normal(4, 4) + 4 * torch.eye(4),
        "v": normal(4),
        "i": torch.randint(0, 3, (2, 3, 4), generator=generator),
        "k": torch.tensor([2, 0, 1]),
        "b": normal(2, 3, 4) > 0,
        "image": normal(2, 4, 7, 6),
        "volume": normal(2, 4, 5, 6, 7),
    }


def _results_under_jit(function, inputs):
    """Compile the function once, which is quicker than compiling each operation. One that needs values runs as it is."""

    def named_results(inputs):
        return dict(trees.leaves(function(**inputs), lambda leaf: isinstance(leaf, jax.Array), ""))

    try:
        return {name: to_numpy(result) for name, result in jax.jit(named_results)(inputs).items()}
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return as_arrays(function(**inputs))


def check_function(body, *, jit=False, **extra_inputs):
    """Compare `body` on both sides, and return the migrated code.

    `body` is an expression, or statements that return, over the standard inputs.
    """
    words = set(re.findall(r"\w+", body))
    inputs = {name: value for name, value in standard_inputs().items() if name in words} | extra_inputs
    body = textwrap.dedent(body) if "return" in body else f"return {body}"
    snippet = Snippet(f"def f({', '.join(inputs)}):\n{textwrap.indent(body, '    ')}\n")
    given = to_jax(inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = as_arrays(snippet.torch["f"](**inputs))
    function = snippet.migrated()["f"]
    assert "Untranslated" not in snippet.code, snippet.code
    actual = _results_under_jit(function, given) if jit else as_arrays(function(**given))
    assert_same(actual, expected, snippet.code)
    return snippet.code


def check_model(source, *inputs, modes=(False, True), jit=True):
    """`source` defines `build()`. The model is compared in each mode, state included. Returns the JAX one."""
    snippet = Snippet(source)
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        original = snippet.torch["build"]()
        perturb(original, constants=True)
        weights, expected = as_arrays(list(original.state_dict().values())), []
        for training in modes:
            output = original.train(training)(
                *jax.tree.map(lambda leaf: leaf.clone() if is_tensor(leaf) else leaf, inputs)
            )
            expected.append(as_arrays([output, dict(original.state_dict())]))
    model = snippet.migrated()["build"]()
    support.load_state_dict(model, dict(zip(original.state_dict(), weights.values(), strict=True)))
    call = (nnx.jit if jit else lambda function: function)(lambda model, inputs: model(*inputs))
    for training, wanted in zip(modes, expected, strict=True):
        output = call(model.train(training), to_jax(inputs))
        assert_same(as_arrays([output, model.state_dict()]), wanted, snippet.code)
    return model
