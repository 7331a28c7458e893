"""Writes through views, aliases and arguments reach everything that they reach in PyTorch, or are marked."""

import textwrap

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from parity import HEADER, Snippet, as_arrays, assert_same, check_model, rewrite, support, to_jax

X = torch.arange(-5.0, 7).reshape(3, 4)


def program(body, helpers=""):
    lines = textwrap.indent(textwrap.dedent(body).replace("; ", "\n"), "    ")
    return f"{textwrap.dedent(helpers)}\ndef f(given: torch.Tensor, flag: bool):\n    x = given * 1\n{lines}\n"


def both_rewrites(source):
    """With what running it showed, and as code that never ran."""
    snippet = Snippet(source)
    expected = {
        flag: as_arrays(snippet.torch["f"](X, flag))
        for flag in ((True, False) if source.count("flag") > 1 else (True,))
    }
    snippet.migrated()
    return expected, {"observed": snippet.code, "unrun": rewrite(snippet.source)}


def assert_runs_alike(code, expected):
    namespace = {}
    exec(code, namespace)
    for flag, wanted in expected.items():
        assert_same(as_arrays(jax.jit(namespace["f"], static_argnums=1)(to_jax(X), flag)), wanted, code)


def check(body, helpers=""):
    expected, rewrites = both_rewrites(program(body, helpers))
    for code in dict.fromkeys(rewrites.values()):
        assert "TODO(migration)" not in code, code
        assert_runs_alike(code, expected)
    return rewrites["observed"]


@pytest.mark.parametrize(
    "body",
    [
        "corners = x[:, :2]; corners -= 1; return x",
        "row = x[0]; x += 1; return row",
        "y = x; y.mul_(2); return x",
        "a = x[:2]; b = x[1:]; a.zero_(); return b",
        "a = x[1:]; b = a[:, 1]; b[0] = 50; return x, a",
        "flat = x.view(-1); flat[5] = 50; x *= 2; return x, flat",
        "t = x.t(); t[0] += 9; x.T[1].fill_(3); return x, t",
        "x.diagonal().fill_(9); x.narrow(1, 1, 2).mul_(2); x.permute(1, 0)[3].zero_(); return x",
        "a, b = x.chunk(2, dim=1); a.neg_(); return x, b",
        "parts = x.split(1); parts[1].add_(3); return x, parts",
        "a, b, c = x; b *= 3; return x",
        "y = x[1:]; y = y[:, 2:]; y += 5; return x",
        "for row in x:;     row -= row.min(); return x",
        "for i, row in enumerate(x):;     row += i; return x",
        "for a, b in zip(x[1:], x):;     a += b; return x",
        "for column in x.unbind(1):;     column[0] = 7; return x",
        "parts = [x, x * 2]; for part in parts:;     part.clamp_(min=0); return parts, x",
        "parts = (x, x * 2); parts[0].add_(1); return parts, x",
        "by = {'a': x * 2, 'b': x * 3}; for part in by.values():;     part += 1; a = by['a'][0]; a *= 2; return by",
        "kept = []; for _ in range(2):;     kept.append(x);     kept.append(x.clone());     x += 1; return kept",
        "y = x; if flag:;     y = y * 2; y += 1; return x, y",
        "if flag:;     y = x; x += 1; return y if flag else x",
        "y = x.float(); y += 1; return x",
        "y = x.clone(); y += 1; z = x.t().contiguous(); z += 1; return x, y, z",
        "x[[0, 1]].zero_(); x[x > 0][0] = 5; y = x[[2]]; y += 1; return x, y",
        "y = x; row = x[0]; y.unsqueeze_(0); return x, row",
        "return x + x.mul_(2), x.sum() + x.add_(1).sum()",
        "y = x[0]; z = x.relu_() + 1; return y, z",
        "y = x.add_(1) if flag else x * 2; return x, y",
        "y = x[1]; if x.add_(1).ndim:;     y = y * 2; return y",
        "def put(i):;     x[i] = 9; put(0); put(2); return x",
        "y = x.detach(); y[0] = 3; x.data[1] *= 2; return x, y",
        "h = x; for _ in range(2):;     before = h;     h = h * 2;     h += 1; return before, h",
        "a = b = 0; for row in x:;     a += row;     c = a;     b += 1; a += 1; return a, b, c",
        "y = x[0]; x.neg_(); x.sigmoid_(); return y",
        "x[0], x[1] = x[1], x[0]; x[[1]], x[[2]] = x[[2]], x[[1]]; return x",
        "flat = x.float().flatten(); flat -= 1; return flat.view_as(x), x.new_ones(1)",
        "half = x.bfloat16(); half += x; half.mul_(x); return half.element_size(), half.float()",
        "F.relu(x[0], inplace=True); F.silu(x[1], True); return x",
    ],
)
def test_a_write_reaches_the_views_and_aliases_in_its_function(body):
    check(body)


HELPERS = """
    def ban(scores: torch.Tensor, where=0):
        scores[:, where] = -9.0
        if where > 2:
            return
        scores[0, 0] += 1

    def add_up(total: torch.Tensor, scores: torch.Tensor) -> bool:
        total += scores.sum(-1)
        return True

    def doubled(values: torch.Tensor):
        return values.mul_(2)

    def first_row(values: torch.Tensor):
        values = values[0]
        values += 100
        values = values * 0
        return values

    def twice(scores):
        ban(scores)
        ban(where=3, scores=scores)

    def halves(values: torch.Tensor):
        top, left = values[:2], values[:, :2]
        values = None
        top.neg_()
        return left

    def same(values):
        return values

    def fill(caches: list[torch.Tensor]):
        for cache in caches:
            cache.fill_(4)

    class Filter:
        def apply(self, logits: torch.Tensor, step: int) -> None:
            raise NotImplementedError

    class Nothing(Filter):
        def apply(self, logits: torch.Tensor, step: int) -> None:
            pass

    class Suppress(Filter):
        def apply(self, logits: torch.Tensor, step: int) -> None:
            logits[:, step] = 77
"""


@pytest.mark.parametrize(
    "body",
    [
        "ban(x); return x",
        "row = x[0]; ban(x[:2], 3); return x, row",
        "total = torch.zeros(3); done = add_up(total, x); return total, done",
        "total = torch.zeros(3); return total + add_up(total, x), add_up(total * 2, x)",
        "y = doubled(x); return x, y + 1",
        "y = first_row(x); return x, y",
        "twice(x); return x",
        "return halves(x * 1)",
        "y = same(x); y += 1; return x",
        "caches = [x * 1, x * 2]; fill(caches); return caches",
        "for step, rule in enumerate([Suppress(), Nothing(), Suppress()]):;     rule.apply(x, step); return x",
    ],
)
def test_a_write_to_an_argument_reaches_the_caller(body):
    used = "\n".join(part for part in textwrap.dedent(HELPERS).split("\n\n") if is_needed(part, body))
    check(body, used)


def is_needed(definition, body):
    name = definition.split()[1].split("(")[0].rstrip(":")
    return name in body or (name, "twice" in body) == ("ban", True) or (name, "rule" in body) == ("Filter", True)


def test_the_functional_form_reads_as_it_would_be_written():
    helpers = "def ban(scores):\n    scores[:, 0] = -9.0\n"
    code = check("corners = x[:, :2]; corners -= 1; ban(x); return x", helpers)
    assert "    scores = scores.at[:, 0].set(-9.0)\n    return scores\n" in code
    assert "    x = ban(x)\n    return x\n" in code


CACHED = """
    class Layer(nn.Module):
        def forward(self, x, cache, position):
            cache[position] = x
            return cache.sum(0)
    class Shift(nn.Module):
        def forward(self, x):
            x += 1
            return x * 2
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.shift = nn.ModuleList([Layer(), Layer()]), Shift()
            self.register_buffer("cache", torch.zeros(2, 3, 3, 4))
            self.steps = torch.zeros(2)
        def forward(self, x):
            for position in range(2):
                for index, layer in enumerate(self.layers):
                    x = layer(x, self.cache[index], position)
            corner, steps = self.cache[0, 2], self.steps
            corner += 1
            steps[1] += 1
            return x + self.shift(x), self.steps * 1
    build = Net
"""


def test_a_layers_writes_reach_the_models_buffers_and_attributes():
    check_model(CACHED, X)


def test_a_caller_outside_the_project_passes_a_variable_and_the_code_says_so():
    code = rewrite(HEADER + textwrap.dedent(CACHED).split("class Shift")[0].replace("cache,", "cache: torch.Tensor,"))
    assert "TODO(migration): this changed the caller's cache in place" in code
    namespace, cache = {}, nnx.Variable(jnp.zeros(3))
    exec(code, namespace)
    assert nnx.jit(lambda layer, cache: layer(5.0, cache, 1))(namespace["Layer"](), cache) == 5
    assert cache[...].tolist() == [0, 5, 0]


def test_a_moving_average_over_a_state_dict_reaches_the_weights():
    source = """
        def build():
            model, other = nn.BatchNorm1d(4), nn.BatchNorm1d(4).state_dict()
            for name, value in model.state_dict().items():
                if value.dtype.is_floating_point:
                    value *= 0.5
                    value += 2 * other[name]
            state = model.state_dict()
            state["bias"].add_(3)
            for buffer in model.buffers():
                buffer.add_(1)
            return model
    """
    snippet = Snippet(source)
    expected = as_arrays(dict(snippet.torch["build"]().state_dict()))
    assert_same(as_arrays(snippet.migrated()["build"]().state_dict()), expected, snippet.code)


def test_a_write_that_autograd_does_not_see_leaves_the_gradient_alone():
    source = """
        class Net(nn.Module):
            def forward(self, x):
                y, z = x * 2, x * 3
                y.data.clamp_(-1, 1)
                with torch.no_grad():
                    z[0] = 0
                return (y + z).sum()
    """
    snippet, x = Snippet(source), X.clone().requires_grad_()
    loss = snippet.torch["Net"]()(x)
    loss.backward()
    actual = jax.value_and_grad(snippet.migrated()["Net"]())(to_jax(X))
    assert_same(as_arrays(actual), as_arrays((loss, x.grad)), snippet.code)


@pytest.mark.parametrize(
    ("body", "helpers"),
    [
        ("y = x[0] if flag else x[1]; y += 1; return x", ""),
        ("i = 0; row = x[i]; i += 1; row += 1; return x", ""),
        ("rows = [x[0], x[1]]; x += 1; return rows", ""),
        ("[row.zero_() for row in x]; return x", ""),
        ("y = top(x); y += 1; return x", "def top(values):\n    return values[:1]"),
        ("fill([x]); return x", "def fill(caches: list[torch.Tensor]):\n    caches[0].fill_(4)"),
        ("array = x.numpy(); array[0] = 1; return x", ""),
    ],
)
def test_a_write_that_cannot_be_followed_is_marked_and_raises(body, helpers):
    for code in both_rewrites(program(body, helpers))[1].values():
        assert "# TODO(migration): no rule translates an in-place change" in code, code
        namespace = {}
        exec(code, namespace)
        with pytest.raises(NotImplementedError, match="an in-place change"):
            namespace["f"](to_jax(X), True)


def test_writes_in_a_class_body_and_at_the_top_of_a_file_reach_their_importers():
    namespace = {}
    exec(rewrite(f"{HEADER}A = torch.ones(2)\nA.mul_(3)\nclass K:\n    B = torch.ones(2)\n    B[0] = 5\n"), namespace)
    assert (namespace["A"].tolist(), namespace["K"].B.tolist()) == ([3, 3], [5, 1])


def test_a_training_step_keeps_what_the_forward_pass_wrote_to_its_arguments():
    source = """
        def count(seen, x):
            seen += 1
            return x * seen
        def train():
            model, seen = nn.Linear(1, 1), torch.zeros(1)
            for _ in range(3):
                loss = count(seen, model(torch.ones(1))).sum()
                loss.backward()
            return seen
    """
    snippet = Snippet(source)
    assert snippet.torch["train"]().tolist() == snippet.migrated()["train"]().tolist() == [3]


@pytest.mark.parametrize(
    "body",
    [
        "corners = boxes[:, :2]; corners -= 1; return boxes",
        "h = boxes + 1; skip = h; h *= 2; return skip",
        "h = boxes.float(); h /= 2; return h + boxes",
    ],
)
def test_a_write_to_something_of_unknown_type_reaches_aliases_of_arrays_only(body):
    source, original, migrated = HEADER + "def f(boxes):\n    " + body.replace("; ", "\n    ") + "\n", {}, {}
    exec(source, original)
    exec(rewrite(source), migrated)
    assert migrated["f"](to_jax(X)).tolist() == original["f"](X.clone()).tolist()
    if "skip" in body:
        assert migrated["f"](3) == original["f"](3) == 4


@pytest.mark.parametrize("tapped", [(0,), (1, 3)])
def test_features_that_are_tapped_from_a_loop_see_the_layers_that_work_in_place(tapped):
    source = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.ReLU(True)])
            def forward(self, x):
                taps = []
                for index, layer in enumerate(self.layers):
                    x = layer(x)
                    if index in {tapped}:
                        taps.append(x)
                return taps
        build = Net
    """
    check_model(source, X, modes=(False,))


def test_weights_that_are_averaged_by_name_or_swapped_through_data_keep_their_meaning():
    source = """
        def blend(model, other):
            own = dict(model.named_parameters())
            for name, parameter in other.named_parameters():
                own[name].mul_(0.5).add_(parameter.data, alpha=0.5)
        def swap(model, other):
            for first, second in zip(model.parameters(), other.parameters()):
                saved = first.data
                first.data = second.data
                second.data = saved
    """
    namespace, model, other = {}, support.PReLU(init=4), support.PReLU(init=2)
    exec(rewrite(HEADER + textwrap.dedent(source)), namespace)
    namespace["blend"](model, other)
    namespace["swap"](model, other)
    assert (model.weight[0], other.weight[0]) == (2, 3)


def test_an_index_of_unknown_kind_is_looked_at_when_it_runs():
    namespace = {}
    exec(rewrite(f"{HEADER}def f(i):\n    x = torch.zeros(2, 2)\n    x[i][0] = 1\n    return x\n"), namespace)
    assert namespace["f"](1).tolist() == [[0, 0], [1, 0]]
    assert namespace["f"](jnp.array([1])).tolist() == [[0, 0], [0, 0]]


NAMES = st.sampled_from("xyz")
VALUES = ["{}", "{}[1:]", "{}[..., ::2]", "{}.transpose(0, -1)", "{}.clone()", "{} * 2", "{}.chunk(2)[0]", "{}[None]"]
WRITES = ["{} += 1", "{}.mul_(2)", "{}[..., :1] = 9", "{}[:1].neg_()", "bump({})"]
STATEMENTS = st.builds(
    lambda guard, statement: guard + statement,
    st.sampled_from(["", "", "", "if flag: ", "for _ in range(2): "]),
    st.builds(lambda name, value, source: f"{name} = {value.format(source)}", NAMES, st.sampled_from(VALUES), NAMES)
    | st.builds(str.format, st.sampled_from(WRITES), NAMES),
)


@given(st.lists(STATEMENTS, min_size=2, max_size=6))
def test_any_program_of_views_and_writes_agrees_or_is_marked(statements):
    body = "; ".join(["y = x[:]", "z = x * 3", *statements, "return x, y, z"])
    expected, rewrites = both_rewrites(program(body, "def bump(values):\n    values[-1:] += 5"))
    for code in dict.fromkeys(rewrites.values()):
        if "Untranslated" not in code:
            assert_runs_alike(code, expected)
