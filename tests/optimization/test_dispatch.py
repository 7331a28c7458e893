"""The code that a patch copies into a model, which decides where a kernel stands in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxagent.optimization.emitted.dispatch import Kernel, fingerprint


def test_a_kernel_stands_in_only_for_what_was_checked_and_keeps_the_plain_gradient():
    x = jnp.ones(4)
    marked = Kernel(lambda x: -x, fingerprint(jax.make_jaxpr(lambda: jnp.sin(x) * 2)()), "cpu", None)

    def model(x, factor=2):
        return marked(lambda: jnp.sin(x) * factor).sum()

    assert jax.jit(model)(x) == model(x) == -4
    assert jax.grad(model)(x) == pytest.approx(2 * jnp.cos(x))
    assert jax.jvp(model, [x], [x])[1] == pytest.approx(8 * jnp.cos(1))
    assert model(x, 3) > 0 and model(jnp.ones(5)) > 0 and model(x.astype("bfloat16")) > 0


def test_an_inner_functions_table_and_a_products_precision_tell_code_apart():
    x = jnp.ones(4)

    def fingerprint_of(factor, precision):
        scaled = jax.jit(lambda x: x * (factor * np.arange(4.0)))
        return fingerprint(jax.make_jaxpr(lambda: jnp.dot(scaled(x), x, precision=precision))())

    first = fingerprint_of(1, "default")
    assert first == fingerprint_of(1, "default")
    assert first not in (fingerprint_of(2, "default"), fingerprint_of(1, "highest"))


def test_other_shapes_are_not_traced_and_the_kernel_is_compiled_once():
    x, runs = jnp.ones(4), []

    def noted(name, value):
        runs.append(name)
        return value

    marked = Kernel(
        lambda x: noted("kernel", -x), fingerprint(jax.make_jaxpr(lambda: jnp.sin(x))()), "cpu", None, [((4,),)]
    )
    method = marked.method(lambda self, x: noted("plain", jnp.sin(x)))
    for model in (lambda x: marked(lambda: noted("plain", jnp.sin(x))), lambda x: method(None, x=x)):
        assert model(jnp.ones(5))[0] > 0 and model(x)[0] == model(x)[0] == jax.vmap(model)(jnp.ones((2, 4)))[0, 0] == -1
    assert (runs.count("plain"), runs.count("kernel")) == (8, 1)
