"""The ways in which real PyTorch code is written, each run on both sides."""

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from parity import (
    HEADER,
    Snippet,
    as_arrays,
    assert_same,
    check_function,
    check_model,
    rewrite,
    standard_inputs,
    support,
    to_jax,
)

from maxagent.migration.rewrite import rewrite_project

X = standard_inputs()["x"]


def model_source(constructor, forward, extra=""):
    def body(text):
        return "\n        ".join(text.split("; "))

    return (
        f"{extra}\nclass Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        {body(constructor)}\n    def forward(self, x):\n        {body(forward)}\n"
        "def build():\n    return Net()\n"
    )


@pytest.mark.parametrize(
    "body",
    [
        "x.mul_(2).add_(y)\nreturn x",
        "z = x.clamp_(min=0)\nreturn x + z",
        "x[0] = 1\nx[:, 1:, k] += y[:, 1:, :3]\nx[1][2] *= 3\nx[0, 0] //= 2\nreturn x",
        "x[b] = 0\nx[y > 0] *= 2\ni[i > 1] = 5\ny[b[..., 0]] = -1\nreturn x, i, y",
        "x[b] = y[b]\nreturn x",
        "x[0], x[1] = y[1], y[0]\nreturn x",
        "x[0] = y[0] = 2\nreturn x, y",
        "x[:, 0].zero_()\nx.data[1].fill_(2)\ny.view(-1)[3] = 7\nreturn x, y",
        "F.relu(x, inplace=True)\ny.masked_fill_(b, 0)\ny.unsqueeze_(0)\nreturn x, y",
        "parts = [x, y]\nparts[0].add_(1)\nparts[1] = parts[1] * 2\nreturn parts",
        "support = x.t_() if x.dim() == 2 else x.chunk(2)\nreturn support",
        "return int(k[:1]), float(v[1:2])",
        "é = 'é'; z = x.size(1) * len(é)\nreturn z, f'{x.size(0)}'",
        "return (x.view(2, 12)  # rows\n    .t()\n    .sum(0))",
        "with torch.no_grad(), torch.autocast('cpu', enabled=False):\n    z = x * 2\nreturn z",
        "if x.is_cuda:\n    y = y.cuda(x.get_device())\nx = x.contiguous()\nreturn x + y",
        "return 'a b'.split(' '), x.numpy().max(1), x.numpy().transpose(2, 0, 1), x.numpy().size",
    ],
)
def test_statements(body):
    check_function(body)


@pytest.mark.parametrize(
    ("constructor", "forward"),
    [
        (
            "self.w = nn.Parameter(torch.Tensor(4, 4)); self.w.data.uniform_(); self.w.data *= 2",
            "return x @ self.w.t()",
        ),
        (
            "self.w = nn.Parameter(torch.empty(4)); self.w.data = torch.ones(4); self.w.data[1:].zero_()",
            "return F.relu(self.w) * x",
        ),
        ("self.register_buffer('n', torch.zeros(()))", "self.n += 1; self.n.mul_(2); return x * self.n"),
        ("self.register_buffer('avg', torch.zeros(4))", "self.avg = self.avg + x.mean((0, 1)); return self.avg"),
        ("self.register_buffer('cache', torch.zeros(2, 9))", "out = self.cache; out[:, 1:4] = x[..., 0]; return out"),
        (
            "self.register_buffer('mask', torch.ones(4), persistent=False); self.register_parameter('b', None)",
            "return x * self.mask",
        ),
        ("self.last = None", "previous, self.last = self.last, x * 2; return x if previous is None else previous"),
        ("self.scale = torch.tensor([2.0]).to('cpu')", "return x * self.scale.to(x.device)"),
        (
            "self.a = nn.Linear(4, 4); self.b = nn.Linear(4, 4); self.b.weight = self.a.weight",
            "return self.b.forward(self.a(x))",
        ),
        (
            "self.net = nn.Sequential(); self.net.add_module('z', nn.Linear(4, 5)); self.net.add_module('a.'[0], nn.ReLU())",
            "return self.net(x), self.net[:1](x)",
        ),
        (
            "self.all = nn.ModuleList(nn.Linear(4, 4) for _ in range(12)); self.all.insert(0, nn.Tanh())",
            "for layer in self.children():;     for part in layer[::-1]: x = part(x); return x",
        ),
        (
            "self.by = nn.ModuleDict({'z': nn.Linear(4, 2), 'a': nn.Tanh()})",
            "return [layer(x) for layer in self.by.values()]",
        ),
        (
            "self.ws = nn.ParameterList([nn.Parameter(torch.ones(4))]); self.d = nn.ParameterDict({'b': nn.Parameter(torch.ones(1))})",
            "return torch.cat([self.ws[0], self.d['b']])",
        ),
        (
            "self.act = getattr(nn, 'ELU')(); self.f = F.gelu; self.norm = functools.partial(nn.LayerNorm, eps=1)(4)",
            "return self.norm(self.f(self.act(x)))",
        ),
        ("self.a = a = nn.Linear(4, 4); self.f = lambda x: a(self.g(x)); self.g = self.a.forward", "return self.f(x)"),
        (
            "self.a = nn.Linear(4, 4); self.a.register_forward_hook(lambda m, args, out: out * args[0]); self.a.register_forward_pre_hook(lambda m, args: -args[0]); self.a.register_forward_hook(lambda *_: 0).remove()",
            "return self.get_submodule('a')(x)",
        ),
        (
            "self.a = nn.Linear(4, 4); self._register_load_state_dict_pre_hook(lambda state, prefix, *_: state[prefix + 'a.bias'])",
            "return self.a(x)",
        ),
        ("self.n = nn.BatchNorm1d(3)", "return self.n(x).logcumsumexp(-1)"),
        ("self.a = nn.ReLU(inplace=True); self.b = nn.Linear(4, 4, bias=True)", "return self.a(self.b(x))"),
        ("self.relu = nn.ReLU(inplace=True)", "y = self.relu(x); return x + y"),
        ("self.relu = nn.ReLU(inplace=True)", "skip = x; x = self.relu(x); return x + skip"),
        ("self.block = nn.Sequential(nn.ReLU(True), nn.Linear(4, 4))", "return x + self.block(x)"),
        (
            "self.layers = nn.ModuleList(copy.deepcopy(nn.Linear(4, 4)) for _ in range(2))",
            "return checkpoint(self.layers[1], x, use_reentrant=False)",
        ),
        (
            "self.net = nn.Linear(4, 4).float().to(torch.float32).cpu(); self.net.requires_grad_(False); self.register_module('other', nn.Tanh())",
            "return self.net(x)",
        ),
        ("self.net = nn.Sequential(Rearrange('b n d -> b d n'), Reduce('b d n -> b d', 'max'))", "return self.net(x)"),
        (
            "self.rnn = nn.GRU(4, 2, batch_first=True, bidirectional=True)",
            "out, last = self.rnn(pack_padded_sequence(x, [2, 1], True)); return pad_packed_sequence(out)[0], last",
        ),
    ],
)
def test_models(constructor, forward):
    imports = (
        "import functools\nfrom einops.layers.torch import Rearrange, Reduce\n"
        "from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence\n"
        "from torch.utils.checkpoint import checkpoint"
    )
    check_model(model_source(constructor, forward, imports), X)


def test_a_subclass_of_a_stock_layer():
    source = """
        class Scaled(nn.Conv1d):
            def reset_parameters(self):
                nn.init.ones_(self.weight)
            def forward(self, x):
                return super().forward(x) + F.conv1d(x, self.weight / self.weight.std(), None, self.stride)
        def build():
            return Scaled(3, 2, 2, stride=2)
    """
    check_model(source, X)


def test_a_layer_whose_base_is_chosen_at_run_time_beside_an_empty_configuration():
    source = """
        class Options(dict):
            pass
        def with_label(kind):
            base = {"batch": nn.BatchNorm1d}.get(kind)
            class Labelled(base):
                def forward(self, x, label=None):
                    return super().forward(x) * (1 if x.is_xpu or not x.is_cpu else 2)
            return Labelled
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.options, self.norm = Options(), with_label("batch")(3)
            def forward(self, x):
                return self.norm(x, None)
        build = Model
    """
    check_model(source, X)


def test_a_cache_of_tensors_is_dropped_and_one_of_numbers_is_kept():
    snippet = Snippet("""
        from functools import cache, lru_cache
        @lru_cache(maxsize=4)
        def ramp(size):
            return torch.arange(size)
        @cache
        def double(size):
            return 2 * size
    """)
    expected = snippet.torch["ramp"](snippet.torch["double"](2)).tolist()
    migrated = snippet.migrated()
    for _ in range(2):
        assert nnx.jit(lambda: migrated["ramp"](migrated["double"](2)) + 0)().tolist() == expected
    assert migrated["double"].cache_info().hits == 1


def test_one_stream_seeds_everything_and_the_forward_pass_advances_its_own():
    source = """
        def block(width):
            return nn.Sequential(nn.Linear(width, width), nn.Dropout())
        def initialise(module):
            if type(module) == nn.Linear:
                module.bias.data.normal_()
        class Noise(nn.Module):
            def forward(self, x):
                return self.sample(x)
            def sample(self, x):
                return x + torch.randn_like(x)
        def build(factory=block):
            return nn.Sequential(factory(4), block(4), Noise()).apply(initialise)
    """
    snippet = Snippet(source)
    snippet.torch["build"]()(X)
    build, call = snippet.migrated()["build"], nnx.jit(lambda model: model(jnp.ones((8, 4))))
    first, second, other = build(rngs=nnx.Rngs(0)), build(rngs=nnx.Rngs(0)), build(rngs=nnx.Rngs(1))
    outputs = [call(model).tobytes() for model in (first, second, other)]
    outputs += [call(first.eval()).tobytes() for _ in range(2)]
    assert outputs[0] == outputs[1]
    assert len(set(outputs)) == 4
    assert (first[0][0].weight[...] != first[1][0].weight[...]).all()


def test_gradients_follow_custom_functions_and_stop_where_pytorchs_do():
    source = """
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, scale):
                ctx.save_for_backward(x)
                ctx.scale = scale
                return x.round()
            @staticmethod
            def backward(ctx, grad):
                (x,) = ctx.saved_tensors
                return grad * x * -ctx.scale, None
        @torch.no_grad()
        def frozen(x):
            return x * 5
        def loss(x):
            with torch.no_grad():
                weight = x * 7
            return (Reverse.apply(x, 2) + frozen(x) + weight + x.detach() + x.data + x.clamp(0, 3)).sum()
    """
    snippet = Snippet(source)
    snippet.torch["loss"](X)
    assert jax.jit(jax.grad(snippet.migrated()["loss"]))(jnp.array([0.0, 1.5, 4.0])).tolist() == [1, -2, -8]


@pytest.mark.parametrize(
    ("switch", "value"),
    [("torch.no_grad()", "x.detach() + x * x"), ("torch.set_grad_enabled(mode=False)", "x + x * x")],
)
def test_all_of_a_value_is_stopped_where_gradients_are_off(switch, value):
    snippet = Snippet(f"def loss(x):\n    with {switch}:\n        weight = {value}\n    return (weight * x).sum()\n")
    snippet.torch["loss"](X)
    assert jax.grad(snippet.migrated()["loss"])(jnp.array([1.0, 2.0])).tolist() == [2, 6], snippet.code


@pytest.mark.parametrize(
    ("imports", "call"),
    [
        ("import torch as th", "th.nn.functional.relu(x)"),
        ("from torch.nn.functional import relu as act", "act(x)"),
        ("from torch.nn.functional import *", "relu(x)"),
        ("from torch import *", "nn.functional.relu(x)"),
        ("import torch\nF = torch.nn.functional", "F.relu(x)"),
        ("from common import F", "F.relu(x)"),
        ("from .common import *", "F.relu(x)"),
        ("import common", "common.F.relu(x)"),
    ],
)
def test_any_spelling_of_an_import(imports, call):
    sources = {
        "pkg/common.py": "import torch.nn.functional as F\n",
        "pkg/a.py": f"{imports}\ndef f(x):\n    return {call}\n",
    }
    code = rewrite_project(sources, {}).sources["pkg/a.py"]
    assert "return jax.nn.relu(x)" in code
    assert "torch" not in code
    assert "import F" not in code


def test_code_that_never_ran_is_rewritten_from_its_syntax():
    code = rewrite(
        HEADER
        + model_source(
            "self.w = nn.Parameter(torch.ones(3))", "a, b = x.split(2); return (a * self.w).max(1)[0].view(-1)"
        )
    )
    assert "a, b = support.split(x, 2)" in code
    assert "return support.max_along(a * self.w[...], axis=1)[0].reshape(-1)" in code


def test_code_without_pytorch_is_left_exactly_as_it_is():
    source = "import re, numpy as np\ndef f(path, log, a):\n\tlog.log(re.sub('a', 'b', path).split('/'))\n\treturn a.max(1), np.ones(2).mean(0)\n"
    assert rewrite(source) == source


def test_comments_survive_dropped_statements_and_rearranged_calls():
    body = "# first\nx = x.contiguous()\nwith torch.no_grad():  # second\n    z = torch.matmul(x,  # third\n        n)  # fourth\nreturn z"
    code = check_function(body)
    assert all(f"# {word}" in code for word in ("first", "second", "third", "fourth"))


def test_what_has_no_rule_is_marked_and_raises_only_when_reached():
    code = rewrite(
        HEADER + "from torch.nn import Bilinear3d as Dataset\nWINDOW = torch.kaiser_window(4)\n"
        "class Data(Dataset):\n    pass\ndef fine(x):\n    return F.relu(x)\n"
        "def train(model):\n    return torch.optim.LBFGS(model, lr=1)\n"
    )
    assert "    # TODO(migration): no rule translates torch.optim.LBFGS.\n    return" in code
    namespace = {}
    exec(code, namespace)
    assert namespace["fine"](jnp.array(-1.0)) == 0
    for use in (lambda: namespace["train"](None), namespace["Data"], lambda: namespace["WINDOW"].sum()):
        with pytest.raises(NotImplementedError, match="was not translated"):
            use()


@pytest.mark.parametrize(
    "write", ["x.mul_(2)", "x[0] = x.size(0)", "x[: x.dim()] += 1", "for row in x.unbind(): row.mul_(2)"]
)
def test_a_write_that_only_the_caller_could_see_is_reported(write):
    namespace = {}
    exec(rewrite(f"{HEADER}def change(x):\n    {write}\n"), namespace)
    with pytest.raises(NotImplementedError, match="an in-place change to"):
        namespace["change"](jnp.ones(2))


def test_a_moving_average_that_never_ran_reaches_the_weights():
    namespace = {}
    source = """def blend(model, average):
    for new, old in zip(model.parameters(), average.parameters()):
        old.data = old.data * 0.5 + new.data * 0.5
    for index, old in enumerate(list(average.parameters())):
        old.data.mul_(index + 2)
"""
    exec(rewrite(HEADER + source), namespace)
    model, average = support.PReLU(init=3), support.PReLU(init=1)
    namespace["blend"](model, average)
    assert average.weight[...].tolist() == [4]


def test_a_stream_that_jit_would_freeze_is_warned_about():
    with pytest.warns(UserWarning, match="Pass rngs"):
        jax.jit(support.dropout)(jnp.ones(2))


def test_pytorchs_runtime_switches_leave_working_code():
    code = rewrite(
        HEADER + "torch.backends.cudnn.benchmark = True\ntorch.cuda.synchronize()\n"
        "f = torch.jit.script(torch.compile(lambda: torch.jit.annotate(list, [])))\n"
        "facts = f(), torch.cuda.device_count(), torch.cuda.current_device(), nn.Buffer(torch.ones(1)).shape\n"
        "half = nn.Linear(1, 1).half().weight.dtype, nn.Linear(1, 1).bfloat16().share_memory().weight.dtype\n"
        "from timm.layers import to_2tuple\npair = to_2tuple(3)\n"
    )
    namespace = {}
    exec(code, namespace)
    assert namespace["facts"] == ([], 1, 0, (1,))
    assert namespace["half"] == (jnp.float16, jnp.bfloat16)
    assert namespace["pair"] == (3, 3)


def test_torchscripts_annotations_become_pythons():
    code = rewrite(
        HEADER + "from torch.jit.annotations import BroadcastingList2, List\nfrom torch._jit_internal import Optional\n"
        "def f(sizes: List[int], stride: BroadcastingList2[int]):\n    torch._C._log_api_usage_once('f')\n"
        "kind = Optional[torch.Tensor]\n"
    )
    namespace = {}
    exec(code, namespace)
    assert namespace["f"]([], 1) is None
    assert (namespace["f"].__annotations__["sizes"].__args__, namespace["kind"]) == ((int,), jax.Array | None)


@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_initialising_a_computed_weight_has_pytorchs_effect(norm):
    constructor = f"self.layer = nn.utils.{norm}(nn.Linear(4, 4)); self.apply(reset)"
    reset = "def reset(m):\n    if 'Linear' in type(m).__name__:\n        m.weight.data.uniform_(5, 6)\n"
    snippet = Snippet(model_source(constructor, "return self.layer(x)", reset))
    models = snippet.torch["build"](), snippet.migrated()["build"]()
    original, migrated = ({key for key, value in model.state_dict().items() if value.min() >= 5} for model in models)
    assert migrated == original == ({"layer.weight_orig"} if norm == "spectral_norm" else set())


def test_parametrizations_chain_and_keep_pytorchs_keys():
    classes = """
from torch.nn.utils import parametrize
class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).transpose(0, 1)
    def right_inverse(self, weight):
        return weight.triu()
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(3.0))
    def forward(self, weight):
        return self.gain * weight
"""
    register = "parametrize.register_parametrization(self.layer, 'weight', {}())".format
    constructor = f"self.layer = nn.Linear(4, 4); {register('Symmetric')}; {register('Scaled')}"
    snippet = Snippet(
        model_source(constructor, "return self.layer(x) * parametrize.is_parametrized(self.layer)", classes)
    )
    original, x = snippet.torch["build"](), torch.randn(2, 4)
    expected = original(x).detach().numpy()
    migrated = snippet.migrated()["build"]()
    assert migrated.state_dict().keys() == original.state_dict().keys()
    assert not jnp.tril(migrated.layer.parametrizations["weight"].original[...], -1).any()
    migrated.load_state_dict({key: value.numpy() for key, value in original.state_dict().items()})
    assert jnp.allclose(nnx.jit(lambda model, x: model(x))(migrated, x.numpy()), expected, atol=1e-5)


def test_a_list_of_parameters_may_hold_another():
    constructor = "self.scales = nn.ParameterList([nn.ParameterList([torch.ones(2)]), torch.ones(3)])"
    snippet = Snippet(model_source(constructor, "return x * self.scales[0][0]", ""))
    original, migrated = snippet.torch["build"](), snippet.migrated()["build"]()
    assert migrated.state_dict().keys() == original.state_dict().keys() == {"scales.0.0", "scales.1"}


def test_a_name_that_is_rebound_to_its_own_attributes_is_resolved():
    """Each binding refers to all the others, which once took time exponential in their number."""
    source = "import torch\ndef f(x):\n" + "    x = x.parent\n" * 12 + "    return torch.relu(x)\n"
    assert "jax.nn.relu(x)" in rewrite_project({"model.py": source}, {}).sources["model.py"]


def test_a_gpu_is_of_type_cuda(monkeypatch):
    namespace = {}
    exec(rewrite(HEADER + "def on_gpu(x: torch.Tensor):\n    return x.device.type == 'cuda'\n"), namespace)
    assert not namespace["on_gpu"](jnp.ones(1))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert namespace["on_gpu"](None)


def test_pythons_abs_and_power_have_pytorchs_gradients_at_zero():
    snippet, x = Snippet("def f(x):\n    return (abs(x) + x ** x.abs()).sum()\n"), X[0, 0].relu().requires_grad_()
    snippet.torch["f"](x).backward()
    assert (x == 0).any()
    assert_same(as_arrays(jax.grad(snippet.migrated()["f"])(to_jax(x))), as_arrays(x.grad))


def test_an_abstract_method_is_enforced_only_where_pytorch_would():
    source = "import abc\nclass Base({}):\n    @abc.abstractmethod\n    def loss(self): ...\n"
    assert not Snippet(source.format("nn.Module")).migrated()["Base"]().state_dict()
    with pytest.raises(TypeError, match="abstract"):
        Snippet(source.format("nn.Module, abc.ABC")).migrated()["Base"]()


def test_equal_and_allclose_give_python_bools_outside_jit():
    snippet = Snippet("def f(x):\n    return torch.equal(x, x), x.allclose(x + 1)\n")
    assert rewrite(HEADER + "def f(x):\n    same = torch.equal(x, x)\n    return int(same)\n").endswith("int(same)\n")
    function = snippet.migrated()["f"]
    assert [repr(answer) for answer in function(to_jax(X))] == ["True", "False"]
    assert [bool(answer) for answer in jax.jit(function)(to_jax(X))] == [True, False]


def test_an_attribute_may_be_filled_in_numpy_before_it_becomes_a_tensor():
    constructor = "self.grid = np.zeros((3, 4), np.float32); self.grid[1] = 2; self.grid = torch.from_numpy(self.grid)"
    check_model(model_source(constructor, "return x + self.grid", "import numpy as np"), X)


def test_a_jitted_policy_returns_its_distribution_which_draws_from_the_models_stream():
    forward = "return torch.distributions.Independent(torch.distributions.Normal(self.mean(x), 2), 1)"
    snippet = Snippet(model_source("self.mean = nn.Linear(4, 4)", forward))
    snippet.torch["build"]()(X)
    model, x = snippet.migrated()["build"](), to_jax(X)
    policy = nnx.jit(lambda model: model(x))
    assert_same(as_arrays(policy(model).log_prob(x)), as_arrays(model(x).log_prob(x)))
    assert policy(model).log_prob(x).shape == (2, 3)
    assert (policy(model).sample() != policy(model).sample()).all()


def test_an_alias_of_an_old_tensor_class_takes_sizes_as_well_as_values():
    check_function("""
        Float = torch.cuda.FloatTensor if x.is_cuda else torch.FloatTensor
        return Float(x.shape).fill_(1), Float(2, 3).fill_(2), Float(len(x)).fill_(3), Float([2, 3])
    """)
