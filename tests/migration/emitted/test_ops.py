"""The support library's functions on arrays, where no rule's test reaches them."""

import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from parity import check_function, support


@pytest.mark.parametrize("name", ["divide", "floor_divide", "remainder"])
def test_a_variable_is_divided_like_the_array_that_it_holds(name):
    expected = getattr(torch, name)(torch.tensor([5.0, -3.0], dtype=torch.bfloat16), torch.tensor(2.0))
    actual = getattr(support, name)(nnx.Param(jnp.array([5.0, -3.0], jnp.bfloat16)), jnp.float32(2))
    assert (actual.dtype, actual.tolist()) == (jnp.bfloat16, expected.tolist())


def test_common_subscripts_do_without_the_general_indexer():
    code = check_function("x[x < y[:, [-1]]] = -float('Inf')\ni[i > k[:, None]] = 7\nreturn x, i, y[:, [0], 1:]")
    assert "support.set_where(" in code and "support.at(" not in code


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(IndexError, match="does not fit"):
        support.set_where(jnp.zeros(3), jnp.ones((2, 3), bool), 1)
