"""What speech models need of PyTorch: the CTC loss, and a weight norm that is a parametrization."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from parity import check_function, check_model

from maxagent.migration.emitted.support.nn.ctc import ctc_loss

FRAMES, CLASSES, LONGEST = 6, 4, 4
ROW = st.tuples(st.integers(0, FRAMES), st.lists(st.integers(0, CLASSES - 2), max_size=LONGEST))


@jax.jit
def losses_and_gradient(*arguments):
    def loss(log_probs):
        return ctc_loss(log_probs, *arguments[1:], CLASSES - 1, zero_infinity=True)

    return ctc_loss(*arguments, CLASSES - 1, "none"), loss(arguments[0]), jax.grad(loss)(arguments[0])


@settings(max_examples=60, deadline=None)
@given(st.lists(ROW, min_size=3, max_size=3))
@example([(0, []), (2, [1, 1]), (3, [1, 1])])
def test_ctc_loss_and_its_gradient_with_repeats_and_with_empty_and_impossible_targets(rows):
    log_probs = torch.randn(FRAMES, 3, CLASSES, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    targets = torch.tensor([labels + [-100] * (LONGEST - len(labels)) for _, labels in rows])
    lengths = torch.tensor([frames for frames, _ in rows]), torch.tensor([len(labels) for _, labels in rows])
    actual = losses_and_gradient(*(tensor.numpy() for tensor in (log_probs, targets, *lengths)))
    arguments = log_probs.requires_grad_(), targets, *lengths, CLASSES - 1
    mean = torch.nn.functional.ctc_loss(*arguments, zero_infinity=True)
    expected = torch.nn.functional.ctc_loss(*arguments, "none"), mean, *torch.autograd.grad(mean, log_probs)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-5, atol=1e-6)


def test_ctc_loss_takes_joined_targets_and_a_single_sequence():
    joined = "F.ctc_loss(x.transpose(0, 1).log_softmax(-1), k + 1, (3, 2), (2, 1), reduction='sum')"
    single = "F.ctc_loss(m.log_softmax(-1), k[:2] + 1, torch.tensor(3), torch.tensor(2), reduction='none')"
    check_function(f"[{joined}, {single}, torch.ones(1, device=torch.get_default_device())]", jit=True)
    with pytest.raises(ValueError, match="only 2 frames"):
        ctc_loss(jnp.zeros((2, 1, 3)), jnp.ones((1, 1), int), [3], [1])


def test_a_parametrized_weight_norm_has_pytorchs_keys_and_loads_the_older_ones():
    layer = "nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2), dim=2)"
    model = check_model(f"def build():\n    return nn.Sequential({layer})\n", torch.randn(2, 3, 4))
    older = {"weight_g": np.full((1, 1, 2), 6**0.5), "weight_v": np.full((2, 3, 2), -5.0), "bias": np.zeros(2)}
    model.load_state_dict({f"0.{key}": value.astype("float32") for key, value in older.items()})
    np.testing.assert_allclose(model[0].weight, -np.ones((2, 3, 2)), rtol=1e-6)
