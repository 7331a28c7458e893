"""The support library's optimisers and schedules against PyTorch's."""

import io

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from parity import support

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
        [torch.nn.Parameter(torch.tensor(weight)) for weight in start],
        [nnx.Param(jnp.array(weight)) for weight in start],
    )

    def made(library, parameters):
        return getattr(library, name)([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.2}], **options)

    reference, optimiser = made(torch.optim, theirs), made(support, ours)
    for step in range(8):
        for place, (original, migrated) in enumerate(zip(theirs, ours, strict=True)):
            grad = None if (step, place) in ((0, 1), (3, 0)) else rng.normal(size=5).astype(np.float32) / (step + 1)
            original.grad = None if grad is None else torch.tensor(grad)
            support.set_grad(migrated, None if grad is None else jnp.array(grad))
        reference.step()
        optimiser.step()
        if step in (2, 5):
            saver, saved = (torch, reference) if step == 2 else (support, optimiser)
            saver.save(saved.state_dict(), file := io.BytesIO())
            (optimiser := made(support, ours)).load_state_dict(support.load(io.BytesIO(file.getvalue())))
    np.testing.assert_allclose(
        [weight[...] for weight in ours], [weight.detach().numpy() for weight in theirs], rtol=2e-4, atol=1e-5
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
