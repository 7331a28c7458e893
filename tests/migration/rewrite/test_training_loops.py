"""Migrated training loops of many shapes against PyTorch's."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from parity import Snippet, rewrite

LOOPS = {
    "zero_grad between the passes": """
        out = a(x)
        _, guess = out.max(1)
        loss = F.mse_loss(out, y) * (1 + 0.1 * step)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(a.parameters(), 0.1)
        optimizer.step()
        seen.append(loss.item() + guess.sum().item())
    """,
    "accumulation with a scaler": """
        with torch.autocast("cpu", enabled=False):
            loss = F.l1_loss(b(a(x)), y)
        x = x.roll(1, 0)
        scaler.scale(loss / 2).backward()
        if step % 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=False)
        seen.append(loss.item())
    """,
    "a conditional backward pass": """
        loss = 0
        for scale in (1, 2):
            loss += (a(scale * x) - y).pow(2).mean()
        if step != 2:
            loss.backward()
            optimizer.step()
        a.zero_grad()
        seen.append(loss.item())
    """,
    "two models in turn": """
        optimizer.zero_grad()
        fake = a(x)
        first = b(fake.detach()).pow(2).mean()
        first.backward()
        optimizer.step()
        optimizer.zero_grad()
        (b(fake) - y).abs().mean().backward()
        optimizer.step()
        seen.append(first.item())
    """,
    "steps by hand, on a frozen layer's output": """
        b.requires_grad_(False)
        with torch.no_grad():
            target = b(y)
        loss = F.mse_loss(b(a(x))[: 2 + step % 2], target[: 2 + step % 2])
        loss.backward()
        with torch.no_grad():
            for p in a.parameters():
                p.grad.data.clamp_(-0.05, 0.05)
                p -= 0.5 * p.grad
                p.grad = None
        seen.append(loss.item())
    """,
    "a branch on a value": """
        optimizer.zero_grad()
        loss = F.mse_loss(a(x), y)
        if loss > 0.8:
            loss = loss.sqrt()
        loss.backward()
        nn.utils.clip_grad_value_(a.parameters(), 0.02)
        optimizer.step()
        seen.append(loss.item())
    """,
}


@pytest.mark.filterwarnings("ignore:This loss depends on values")
@pytest.mark.parametrize("is_observed", [True, False])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_trains_as_in_pytorch(name, is_observed):
    body = textwrap.indent(textwrap.dedent(LOOPS[name]), " " * 8)
    snippet = Snippet(f"""
def build():
    return nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)), nn.Linear(3, 3)
def train(a, b, x: torch.Tensor, y: torch.Tensor):
    optimizer, seen = torch.optim.AdamW([*a.parameters(), *b.parameters()], lr=0.05, weight_decay=0.5), []
    scaler = torch.amp.GradScaler(enabled=False)
    for step in range(6):{body}
    return seen
""")
    torch.manual_seed(0)
    theirs, data = snippet.torch["build"](), torch.randn(2, 5, 3)
    states = [{key: weight.numpy().copy() for key, weight in model.state_dict().items()} for model in theirs]
    expected = snippet.torch["train"](*theirs, *data)
    if is_observed:
        migrated = snippet.migrated()
    else:
        exec(rewrite(snippet.source), migrated := {})
    ours = migrated["build"]()
    for model, state in zip(ours, states, strict=True):
        model.load_state_dict(state)
    np.testing.assert_allclose(migrated["train"](*ours, *jnp.array(data.numpy())), expected, rtol=1e-3)
    for model, original in zip(ours, theirs, strict=True):
        for key, parameter in original.named_parameters():
            np.testing.assert_allclose(model.state_dict()[key][...], parameter.detach(), atol=1e-3, err_msg=key)


@pytest.mark.parametrize(
    ("code", "mark"),
    [
        ("def update(loss):\n    loss.backward()\n", "no rule translates Tensor.backward"),
        ("def mean(x):\n    torch.distributed.all_reduce(x)\n", "no rule translates torch.distributed.all_reduce"),
        (
            "def f(a, b, x):\n    a.train()\n    h = a(x)\n    for _ in x:\n        b(h).sum().backward(retain_graph=True)\n",
            "outside this block",
        ),
    ],
)
def test_what_cannot_be_followed_is_marked(code, mark):
    assert mark in rewrite(f"import torch\n{code}")


@pytest.mark.parametrize("base", ["LRScheduler", "_LRScheduler"])
def test_a_scripts_set_up_runs_as_the_only_rank(base):
    source = f"""import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split
class Halving(torch.optim.lr_scheduler.{base}):
    def get_lr(self):
        return [rate / 2**self.last_epoch for rate in self.base_lrs]
def set_up():
    dist.init_process_group("gloo")
    torch.set_float32_matmul_precision("high")
    part, _ = random_split(TensorDataset(torch.ones(10, 3)), [6, 4])
    loader = DataLoader(part, batch_size=4, sampler=DistributedSampler(part))
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1.0)
    Halving(optimizer).step()
    device, sums = torch.accelerator.current_accelerator(), [batch.sum() for batch, in loader]
    return dist.get_rank(), dist.get_world_size(), torch.cuda.is_bf16_supported(), device, sums, optimizer
"""
    exec(rewrite(source), migrated := {})
    *facts, sums, optimiser = migrated["set_up"]()
    assert facts == [0, 1, True, jax.devices()[0]] and optimiser.param_groups[0]["lr"] == 0.5
    assert sums == [12, 6] and isinstance(sums[0], jax.Array)


@pytest.mark.parametrize("name", ["save_image", "make_grid"])
def test_images_go_to_torchvision_through_the_edge(name):
    assert f"support.{name}(x" in rewrite(f"import torchvision\ndef f(x):\n    return torchvision.utils.{name}(x, 4)\n")
