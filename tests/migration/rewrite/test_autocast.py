"""Autocast and `GradScaler` give PyTorch's dtypes and values, and cost nothing in a project without them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import HEADER, Snippet, rewrite, standard_inputs, support, to_jax

MODEL = """
import einops
class Doubled(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, x):
        return 2 * x @ x.mT

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.conv, self.norm = nn.Linear(4, 4), nn.Conv1d(3, 3, 1), nn.LayerNorm(4)
        self.attention, self.gru, self.rnn = nn.MultiheadAttention(4, 2), nn.GRU(4, 4), nn.RNN(4, 4)
        self.mix = nn.Parameter(torch.randn(4, 4))

    @torch.autocast("cpu", dtype=torch.float16)
    def halved(self, x):
        return x @ x.mT

    def forward(self, x):
        h = self.linear(x)
        with torch.autocast(device_type=x.device.type, enabled=False):
            exact = x @ self.mix
        with torch.cuda.amp.autocast():
            elsewhere = x @ self.mix
        asked = x.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else x
        return {
            "linear": h, "exact": exact, "elsewhere": elsewhere, "asked": asked, "decorated": self.halved(x),
            "conv": self.conv(x), "norm": self.norm(x + h), "softmax": h.softmax(-1), "prod": h.prod(-1),
            "bmm": x.bmm(h.mT), "einsum": torch.einsum("bij,jk->bik", x, self.mix),
            "addmm": torch.addmm(x[0], x[1], self.mix), "loss": F.mse_loss(h, h.flip(0)),
            "sdpa": F.scaled_dot_product_attention(x, x, x), "attention": self.attention(x, x, x)[0],
            "gru": self.gru(x)[0], "rnn": self.rnn(x)[0], "custom": Doubled.apply(h),
            "einops": einops.einsum(x, self.mix, "b i j, j k -> b i k"),
            "reflected": F.pad(h, (1, 1), "reflect"),
        }


def region():
    return torch.amp.autocast(device_type="cpu", dtype=torch.bfloat16)


def run(call, model, x):
    ctx = region()
    with ctx:
        inside = call(model, x)
    return inside, call(model, x)
"""


def dtype_names(outputs):
    return {name: str(output.dtype).removeprefix("torch.") for name, output in outputs.items()}


@pytest.mark.filterwarnings("ignore")
def test_every_spelling_gives_pytorchs_dtypes_inside_and_outside():
    snippet, x = Snippet(MODEL), standard_inputs()["x"]
    torch.manual_seed(0)
    original = snippet.torch["Net"]()
    expected = snippet.torch["run"](lambda model, x: model(x), original, x)
    migrated = snippet.migrated()
    model = migrated["Net"](rngs=nnx.Rngs(0))
    model.load_state_dict(to_jax(dict(original.state_dict())))
    actual = migrated["run"](nnx.jit(lambda model, x: model(x)), model, to_jax(x))
    for ours, theirs, tolerance in zip(actual, expected, (0.05, 0.005), strict=True):
        assert dtype_names(ours) == dtype_names(theirs)
        for name, output in theirs.items():
            wanted = output.detach().float().numpy()
            np.testing.assert_allclose(np.float32(ours[name]), wanted, rtol=tolerance, atol=tolerance, err_msg=name)


def test_cuda_autocast_is_on_only_where_there_is_an_accelerator(monkeypatch):
    source = """
from torch.cuda.amp import autocast as mixed
@mixed(dtype=torch.bfloat16)
def f(x: torch.Tensor):
    h = x @ x
    with torch.autocast("cpu", enabled=False):
        return h @ x, F.softmax(h, -1), h.exp().sum(), h**2, F.layer_norm(h, (2,)), F.relu(h)
"""
    exec(rewrite(HEADER + source), migrated := {})

    def dtypes():
        return [output.dtype.name for output in jax.eval_shape(lambda x: migrated["f"](x), jnp.ones((2, 2)))]

    assert dtypes() == ["float32"] * 6
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert dtypes() == ["bfloat16", "float32", "float32", "float32", "float32", "bfloat16"]


@pytest.mark.filterwarnings("ignore")
def test_the_spellings_for_one_device():
    snippet = Snippet("""
def f():
    with torch.serialization.safe_globals([]), torch.cpu.amp.autocast(dtype=torch.float16):
        torch.clear_autocast_cache()
        inside = torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype() == torch.float16
    scalers = torch.cpu.amp.GradScaler(4.0), torch.cuda.amp.GradScaler(4.0, enabled=False)
    return inside, torch.amp.is_autocast_available("cpu"), [scaler.get_scale() for scaler in scalers]
""")
    expected = snippet.torch["f"]()
    assert snippet.migrated()["f"]() == expected == ((True, True), True, [4.0, 1.0])


def test_a_project_that_never_switches_it_on_stays_plain():
    source = """
def f(x: torch.Tensor):
    with torch.autocast("cuda", enabled=False):
        return (x @ x).exp(), torch.is_autocast_enabled()
"""
    assert "return jnp.exp(x @ x), False" in (code := rewrite(HEADER + source))
    assert "support" not in code


def test_a_scaler_rescues_small_gradients_and_skips_steps_that_overflow():
    snippet = Snippet("""
def train(model, x: torch.Tensor):
    optimizer, scales = torch.optim.SGD(model.parameters(), lr=1e7), []
    scaler = torch.amp.GradScaler(device="cpu", init_scale=2.0**44, growth_interval=2)
    for step in range(8):
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(x).float().sum() * 1e-8
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales, loss.item()
""")
    torch.manual_seed(0)
    original, model, x = torch.nn.Linear(4, 2), support.Linear(4, 2), standard_inputs()["m"]
    model.load_state_dict(to_jax(dict(original.state_dict())))
    scales, loss = snippet.torch["train"](original, x)
    assert snippet.migrated()["train"](model, to_jax(x)) == (scales, pytest.approx(loss, rel=0.01))
    assert len(set(scales)) > 2
    np.testing.assert_allclose(model.weight[...], original.weight.detach(), atol=5e-3)
