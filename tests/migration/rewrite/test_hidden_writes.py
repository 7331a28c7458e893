"""Writes that a function's own lines do not show: through getters, NumPy, layers, and views that may be copies."""

import ast
import textwrap
import types

import jax
import jax.numpy as jnp
import pytest
import torch
from parity import HEADER, Snippet, as_arrays, assert_same, rewrite, to_jax

from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.rewrite import rewrite_project
from maxagent.migration.worker.torch.observer import Observer

X = torch.arange(-3.0, 3).reshape(3, 2)


def defined(code):
    namespace = {"__name__": "snippet"}
    exec(code, namespace)
    return namespace


def source_of(body, helpers=""):
    lines = textwrap.indent(body.replace("; ", "\n"), "    ")
    return f"import functools\nimport numpy as np\n{textwrap.dedent(helpers)}\ndef f(x):\n{lines}\n"


def migrated_after(source, example):
    snippet = Snippet(source)
    snippet.torch["f"](example.clone())
    snippet.migrated()
    return snippet.code


def assert_agrees(source, code, x):
    expected = as_arrays(defined(HEADER + source)["f"](x.clone()))
    assert_same(as_arrays(defined(code)["f"](to_jax(x))), expected, code)


HOLDER = """
    class Holder:
        def __init__(self, data):
            self._data = data * 1
        @property
        def data(self):
            return self._data
        @property
        def top(self):
            return self._data[0]
"""


@pytest.mark.parametrize(
    ("body", "helpers"),
    [
        ("y = table(); y += 1; return y", "KEPT = {0: torch.ones(2)}\ndef table():\n    return KEPT[0]"),
        ("y = table(); y += 1; return y", "@functools.cache\ndef table():\n    return torch.ones(2)"),
        ("holder = Holder(x); holder.top.zero_(); return holder.data", HOLDER),
        ("a = np.zeros(2); t = torch.from_numpy(a); t += 1; return a", ""),
        ("a = np.zeros(2); t = torch.as_tensor(a); a += 1; return t", ""),
        ("a = np.zeros(2); t = torch.from_numpy(a); a.fill(1); return t", ""),
        ("a = np.ones(2); double(a); return a", "def double(a):\n    t = torch.from_numpy(a)\n    return t.mul_(2)"),
        ("return x.grad_fn is None", ""),
        ("name = 'std'; method = getattr(x, name); return method()", ""),
    ],
)
def test_what_cannot_be_followed_is_marked_and_raises(body, helpers):
    source = source_of(body, helpers)
    for code in {migrated_after(source, X), rewrite(HEADER + source)}:
        assert "TODO(migration)" in code, code
        with pytest.raises(NotImplementedError):
            defined(code)["f"](to_jax(X))


@pytest.mark.parametrize(
    ("body", "helpers"),
    [
        ("holder = Holder(x); holder.data[0] = 9; holder.data.mul_(2); return holder.top", HOLDER),
        ("a = np.ones(2, 'f'); a[0] = 3; t = torch.from_numpy(a); t += x[0]; return t", ""),
        (
            "meter = Meter(); meter.update(x); meter.update(x); return meter.sum, x",
            "class Meter:\n    sum = 0\n    def update(self, value):\n        self.sum += value",
        ),
    ],
)
def test_a_write_to_what_an_object_holds_is_translated(body, helpers):
    source = source_of(body, helpers)
    assert_agrees(source, migrated_after(source, X), X)


@pytest.mark.parametrize(
    ("body", "copied", "viewed"),
    [
        ("y = x.float(); y += 1; return x.float(), y", X.int(), X),
        ("return x.float().div_(2), x.float()", X.int(), X),
        ("y = x.t().contiguous(); y += 1; return x, y", X, X[:1]),
        ("y = x.t().reshape(-1); x += 1; return y", X, X[:1]),
        ("t = x.t(); y = t.flatten(); y[0] = 9; return t, x", X, X[:1]),
    ],
)
def test_whether_an_operator_copies_is_not_taken_from_the_example(body, copied, viewed):
    source = source_of(body)
    for example, other in ((copied, viewed), (viewed, copied)):
        assert_agrees(source, migrated_after(source, example), other)


def test_a_copy_that_cannot_be_followed_raises_only_for_an_input_that_makes_it_a_view():
    source = source_of("y = x; for _ in range(2):;     y = y.t().contiguous();     y += 1; return x + y")
    code = migrated_after(source, X)
    assert jax.jit(defined(code)["f"])(to_jax(X)).tolist() == (2 * X + 2).tolist()
    with pytest.raises(NotImplementedError, match="gives a view"):
        defined(code)["f"](to_jax(X[:1]))


LAYERS = """
    def activation(name):
        return nn.ReLU(inplace=True) if name == "relu" else nn.Tanh()
    class Unit(nn.Sequential):
        def __init__(self):
            super().__init__(nn.ReLU(True), nn.Tanh())
    class Own(nn.Module):
        def forward(self, x):
            return x.add_(1) * 3
    class Net(nn.Module):
        def __init__(self, kind=nn.ReLU):
            super().__init__()
            layers = [nn.Identity()]
            layers.append(nn.LeakyReLU(0.5, True))
            self.layer = {}
        def forward(self, x):
            return self.layer(x) + x
"""


@pytest.mark.parametrize(
    "layer",
    [
        "activation('relu')",
        "activation('tanh')",
        "kind(inplace=True)",
        "nn.Sequential(*layers, nn.Tanh())",
        "nn.Sequential(Unit(), Unit())",
        "nn.Sequential(*[Own() for _ in range(2)], nn.Tanh())",
    ],
)
def test_a_layer_that_never_ran_overwrites_its_input_however_it_was_built(layer):
    source = source_of("return Net()(x)", LAYERS.format(layer))
    assert_agrees(source, rewrite(HEADER + source), X)


def test_a_sequence_whose_layers_all_write_to_its_input_is_marked():
    layers = LAYERS.format("nn.Sequential(Own(), Own())").replace(" * 3", "")
    with pytest.raises(NotImplementedError, match="an in-place change"):
        defined(rewrite(HEADER + source_of("return Net()(x)", layers)))["f"](to_jax(X))


def test_a_sequence_that_begins_with_an_ordinary_layer_is_called_as_it_was():
    assert "return self.layer(x) + x" in rewrite(
        HEADER + source_of("pass", LAYERS.format("nn.Sequential(nn.Tanh(), Unit())"))
    )


def test_a_write_to_an_argument_of_unknown_type_reaches_the_caller_unless_it_is_a_number():
    source = source_of(
        "first = x.value; result = bump(x.value); x.value += 1; return result, first",
        "def bump(value):\n    value += 1\n    return value * 2",
    )
    function = defined(rewrite(HEADER + source))["f"]
    assert function(types.SimpleNamespace(value=1)) == (4, 1)
    assert function(types.SimpleNamespace(value=jnp.array(1))) == (4, 3)


def test_a_write_inside_a_holder_raises_if_a_name_of_unknown_type_is_an_array():
    source = source_of("add({'total': x}, 0.5); return x", "def add(state, step):\n    state['total'] += step")
    function = defined(rewrite(HEADER + source))["f"]
    assert function(1) == 1
    with pytest.raises(NotImplementedError, match="may also reach x"):
        function(to_jax(X))


def test_a_writing_method_that_recurses_through_an_attribute_is_rewritten():
    source = """
        class Node:
            def clear(self):
                self.total.zero_()
                self.child.clear_all()
            def clear_all(self):
                self.clear()
    """
    assert "self.total = " in rewrite(HEADER + textwrap.dedent(source))


def test_a_numpy_helper_that_pytorch_code_calls_may_be_given_tensors():
    sources = {
        "helper.py": "import numpy as np\ndef spread(values):\n    return values.std(0)\n",
        "main.py": "import torch\nfrom helper import spread\ndef f(batch):\n    return spread(batch.x)\n",
    }
    spread = defined(rewrite_project(sources, {}).sources["helper.py"])["spread"]
    assert spread(to_jax(X)).tolist() == pytest.approx(X.std(0).tolist())
    assert spread(X.numpy()).tolist() == pytest.approx(X.numpy().std(0).tolist())


def test_an_index_that_was_a_number_in_the_example_may_be_a_list_or_out_of_range():
    snippet = Snippet("def f(x, i):\n    return x[i]")
    snippet.torch["f"](X, 1)
    function = snippet.migrated()["f"]
    assert function(to_jax(X), [0, 2]).tolist() == X[[0, 2]].tolist()
    with pytest.raises(IndexError):
        function(to_jax(X), jnp.array([0, 5]))


def test_a_parameter_that_is_made_anew_from_itself_is_rewritten():
    source = """
        class Net(nn.Module):
            def tie(self):
                self.scale = nn.Parameter(self.scale)
            def forward(self, x: torch.Tensor):
                return x * self.scale
    """
    assert "nnx.Param(self.scale" in rewrite(HEADER + textwrap.dedent(source))


def test_an_initialiser_that_passes_its_parameter_on_fills_it():
    snippet = Snippet("""
        def _fill(tensor, value):
            with torch.no_grad():
                tensor.zero_()
                tensor.add_(value)
                return tensor

        def fill_(tensor, value=0.5):
            return _fill(tensor, value)

        def build():
            layer = nn.Linear(2, 2)
            fill_(layer.weight)
            return layer
    """)
    snippet.torch["build"]()
    assert snippet.migrated()["build"]().weight[...].tolist() == [[0.5, 0.5]] * 2


def test_a_class_of_the_same_name_in_another_file_is_not_taken_for_the_one_that_ran():
    layer = HEADER + "class Layer(nn.Module):\n    def forward(self, x):\n        return {}\n"
    user = "def f(x, layer, skip):\n    return x + layer(x) if skip else x\n"
    sources = {"reading.py": layer.format("x * 2") + user, "writing.py": layer.format("x.mul_(2)")}
    observer, namespace = Observer(), {"__name__": "reading"}
    code = observer.instrument("reading.py", sources["reading.py"], ast.parse(sources["reading.py"]))
    exec(compile(code, "", "exec"), namespace)
    namespace["f"](torch.ones(2), namespace["Layer"](), True)
    observed = {"reading.py": FileObservations(observer.observations()["reading.py"].tags)}
    rewritten = rewrite_project(sources, observed | {"writing.py": FileObservations()})
    assert user in rewritten.sources["reading.py"]
