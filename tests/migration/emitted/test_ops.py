"""The support library's functions on arrays, where no rule's test reaches them."""

import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from parity import support


@pytest.mark.parametrize("name", ["divide", "floor_divide", "remainder"])
def test_a_variable_is_divided_like_the_array_that_it_holds(name):
    expected = getattr(torch, name)(torch.tensor([5.0, -3.0], dtype=torch.bfloat16), torch.tensor(2.0))
    actual = getattr(support, name)(nnx.Param(jnp.array([5.0, -3.0], jnp.bfloat16)), jnp.float32(2))
    assert (actual.dtype, actual.tolist()) == (jnp.bfloat16, expected.tolist())
