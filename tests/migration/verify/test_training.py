"""Optimisers and schedules against PyTorch's, loops of many shapes, and the verifier of training."""

import io
import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from command import maxagent_json
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from parity import Snippet, rewrite, support

MAYBE = st.sampled_from
OPTIONS = {
    "SGD": {"momentum": MAYBE([0, 0.9]), "dampening": MAYBE([0, 0.3])},
    "SGD ": {"momentum": st.just(0.8), "nesterov": st.booleans()},
    "Adam": {"amsgrad": st.booleans(), "betas": MAYBE([(0.9, 0.999), (0.0, 0.5)]), "eps": MAYBE([1e-8, 0.1])},
    "AdamW": {"amsgrad": st.booleans(), "betas": st.just((0.5, 0.6))},
    "RMSprop": {"momentum": MAYBE([0, 0.9]), "centered": st.booleans(), "eps": MAYBE([1e-8, 0.1])},
    "Adadelta": {"rho": MAYBE([0.9, 0.5])},
}
COMMON = {"lr": st.just(0.05), "weight_decay": MAYBE([0, 0.1]), "maximize": st.booleans()}


@given(
    MAYBE(sorted(OPTIONS)).flatmap(
        lambda name: st.tuples(st.just(name.strip()), st.fixed_dictionaries(OPTIONS[name] | COMMON))
    )
)
def test_an_optimiser_takes_pytorchs_steps(case):
    (name, options), rng = case, np.random.default_rng(0)
    start = rng.normal(size=(2, 5)).astype(np.float32)
    theirs, ours = (
        [torch.nn.Parameter(torch.tensor(one)) for one in start],
        [nnx.Param(jnp.array(one)) for one in start],
    )

    def made(library, parameters):
        return getattr(library, name)([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.2}], **options)

    reference, optimiser = made(torch.optim, theirs), made(support, ours)
    for step in range(8):
        for place, (one, other) in enumerate(zip(theirs, ours, strict=True)):
            grad = None if (step, place) in ((0, 1), (3, 0)) else rng.normal(size=5).astype(np.float32) / (step + 1)
            one.grad = None if grad is None else torch.tensor(grad)
            support.set_grad(other, None if grad is None else jnp.array(grad))
        reference.step()
        optimiser.step()
        if step in (2, 5):
            saver, saved = (torch, reference) if step == 2 else (support, optimiser)
            saver.save(saved.state_dict(), file := io.BytesIO())
            (optimiser := made(support, ours)).load_state_dict(support.load(io.BytesIO(file.getvalue())))
    np.testing.assert_allclose(
        [one[...] for one in ours], [one.detach().numpy() for one in theirs], rtol=2e-4, atol=1e-5
    )


@pytest.mark.parametrize(
    "schedule",
    [
        "s.StepLR(o, 3, 0.5)",
        "s.MultiStepLR(o, [2, 2, 7])",
        "s.ExponentialLR(o, 0.9)",
        "s.LambdaLR(o, lambda epoch: 1 / (1 + epoch))",
        "s.LinearLR(o, 0.1, total_iters=4)",
        "s.ConstantLR(o, 0.5, 3)",
        "s.CosineAnnealingLR(o, 5, 0.01)",
        "s.CosineAnnealingWarmRestarts(o, 3, 2, 0.01)",
        "s.OneCycleLR(o, 1.0, total_steps=20)",
        "s.OneCycleLR(o, 1.0, epochs=4, steps_per_epoch=5, anneal_strategy='linear', cycle_momentum=False)",
        "s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=4), s.CosineAnnealingLR(o, 9)], [4])",
        "s.ReduceLROnPlateau(o, patience=1, cooldown=1, min_lr=1e-3)",
        "s.ReduceLROnPlateau(o, 'max', patience=0, threshold=1.5, threshold_mode='abs')",
    ],
)
def test_a_schedule_gives_pytorchs_rates(schedule):
    def rates(library, optimiser):
        scheduler = eval(schedule, {"s": library, "o": optimiser})
        for step in range(16):
            if library is support and step in (3, 9):  # It resumes from PyTorch's state, and later from its own.
                file = pytorch_state if step == 3 else io.BytesIO()
                if step == 9:
                    support.save([optimiser.state_dict(), scheduler.state_dict()], file)
                states = support.load(io.BytesIO(file.getvalue()))
                optimiser = support.Adam([nnx.Param(jnp.ones(1))], 0.5)
                scheduler = eval(schedule, {"s": library, "o": optimiser})
                optimiser.load_state_dict(states[0])
                scheduler.load_state_dict(states[1])
            elif step == 3:
                torch.save([optimiser.state_dict(), scheduler.state_dict()], pytorch_state)
            yield optimiser.param_groups[0]["lr"], optimiser.param_groups[0]["betas"][0]
            optimiser.step()
            scheduler.step(*[abs(step - 4)] * ("Plateau" in schedule))

    pytorch_state = io.BytesIO()
    expected = list(rates(torch.optim.lr_scheduler, torch.optim.Adam([torch.nn.Parameter(torch.ones(1))], 0.5)))
    np.testing.assert_allclose(list(rates(support, support.Adam([nnx.Param(jnp.ones(1))], 0.5))), expected, atol=1e-12)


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
    states = [{key: one.numpy().copy() for key, one in model.state_dict().items()} for model in theirs]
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


SCRIPT = """import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset


class Points(Dataset):
    def __init__(self):
        self.x = torch.randn(48, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], int(self.x[index, 0] > 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers(x + 0.1 * torch.randn_like(x))


class Trainer:
    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)

    def fit(self, loader):
        for x, y in loader:
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(x), y)
            loss.backward()
            self.optimizer.step()
        return loss.item()


def main(is_parallel=False):
    torch.manual_seed(0)
    trainer = Trainer(DistributedDataParallel(Net()) if is_parallel else Net())
    loader = DataLoader(Points(), batch_size=8, shuffle=True)
    losses = [trainer.fit(loader) for _ in range(4)]
    torch.save(trainer.model, "model.pt")
    return losses, trainer.model


if __name__ == "__main__":
    main()
"""


def test_a_script_is_verified_and_then_trains_on_four_devices(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text(SCRIPT)
    result = maxagent_json("migrate", "src", "--observe", "python train.py", cwd=tmp_path)
    training, script = result["training"], tmp_path / "src_jax/train.py"
    assert (training["status"], len(training["losses"]), result["untranslated"]) == ("verified", 20, []), training
    assert any("Data loading stays on PyTorch" in note for note in result["notes"])

    use = "import jax, train; train.support.save = lambda *_: None; (one, _), (four, model) = train.main(), train.main(True); "
    use += "print(max(abs(a - b) for a, b in zip(one, four)) < 1e-4, model(jax.numpy.ones((8, 4))).addressable_shards[0].data.shape)"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    finished = subprocess.run(
        [sys.executable, "-c", use], cwd=script.parent, env=environment, capture_output=True, text=True
    )
    assert finished.stdout == "True (2, 2)\n", finished.stderr

    script.write_text(script.read_text().replace("momentum=0.9", "momentum=0.88"))
    training = maxagent_json("verify", "src_jax", cwd=tmp_path, status=1)["training"]
    assert training["status"] == "mismatch" and "PyTorch's is" in training["reason"]
