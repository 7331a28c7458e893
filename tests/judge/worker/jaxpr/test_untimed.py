import jax
import jax.numpy as jnp
import numpy as np
from jax._src import compiler

from maxagent.judge.worker.jaxpr.untimed import compiling_quickly


def test_a_program_is_optimised_only_if_one_of_its_arrays_is_large(monkeypatch):
    levels, jax_compile = [], compiler.backend_compile_and_load

    def noting_the_level(backend, module, devices, options, callbacks):
        levels.append(dict(options.env_option_overrides).get("xla_backend_optimization_level"))
        return jax_compile(backend, module, devices, options, callbacks)

    def sum_of_products(length, **options):
        return jax.jit(lambda x: jnp.outer(x, x).sum(), compiler_options=options)(np.ones(length, np.float32))

    monkeypatch.setattr(compiler, "backend_compile_and_load", noting_the_level)
    with compiling_quickly(small=100):
        sums = [sum_of_products(10), sum_of_products(11), sum_of_products(10, xla_backend_optimization_level=2)]
    sums.append(sum_of_products(10))
    assert levels == [0, 1, 2, None]
    assert list(map(float, sums)) == [100, 121, 100, 100]
