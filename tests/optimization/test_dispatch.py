"""The code that a patch copies into a model, which decides where a kernel stands in."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from maxagent.optimization.emitted.dispatch import BatchAxes, Checked, Kernel, Size
from maxagent.optimization.emitted.matching import describe


def plain_layer(x, weight, factor=2):
    return jnp.sin(x) * weight * factor


def by_pallas(function, *arrays):
    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(body, jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype))(*arrays)


# It is wrong on purpose, in both passes, so that its results show that it ran. It takes a batch of at most 4.
@jax.custom_vjp
def negating(x, weight):
    assert len(x) <= 4
    return by_pallas(lambda x, weight: -x * weight, x, weight)


def negating_backward(inputs, cotangent):
    return by_pallas(lambda cotangent: -3 * cotangent, cotangent), (cotangent * inputs[0]).sum(0)


negating.defvjp(lambda *inputs: (negating(*inputs), inputs), negating_backward)


def patched_layer(step=1, **options):
    """A layer whose kernel was checked for batches of 2 to 4 and lengths of 5 to 9."""
    x, weight = jnp.ones((3, 7)), jnp.ones(7)
    trace = describe(jax.make_jaxpr(lambda: plain_layer(x, weight))())

    def numbers(batch, length):
        return [{3: batch, 7: length}.get(number, number) for number in trace.numbers]

    checked = Checked({trace.structure: numbers}, [Size(0, 0, 2, 4, step), Size(0, 1, 5, 9)], [0], **options)
    kernel = Kernel(negating, checked, "cpu", None)
    return lambda x, weight, factor=2: kernel(lambda: plain_layer(x, weight, factor))


def took_the_kernel(layer, batch, length, **options):
    return bool((layer(jnp.ones((batch, length)), jnp.ones(length), **options) == -1).all())


def test_a_kernel_stands_in_only_for_the_checked_code_within_the_checked_range():
    layer = patched_layer()
    assert all(took_the_kernel(layer, *shape) for shape in [(2, 5), (3, 8), (4, 9)])
    assert not any(took_the_kernel(layer, *shape) for shape in [(2, 4), (2, 10), (1, 7), (8, 7)])
    assert not any(took_the_kernel(layer, 3, 7, factor=factor) for factor in (3, 2.000001))
    assert (layer(jnp.ones((3, 7), "bfloat16"), jnp.ones(7, "bfloat16")) > 0).all()


def test_without_a_backward_pass_the_derivatives_are_those_of_the_plain_code():
    layer, x, weight = patched_layer(), jnp.ones((3, 7)), jnp.ones(7)
    assert jax.grad(lambda x: layer(x, weight).sum())(x) == pytest.approx(2 * jnp.cos(x))
    assert jax.jvp(lambda x: layer(x, weight), [x], [x])[1] == pytest.approx(2 * jnp.cos(x))


def test_a_larger_batch_of_independent_samples_is_taken_in_pieces():
    layer = patched_layer(batch_axes=BatchAxes([0, None], [0]))
    x, weight = jnp.arange(54.0).reshape(9, 6), jnp.arange(6.0)
    assert (layer(x, weight) == -x * weight).all()
    assert not took_the_kernel(layer, 7, 6)  # No divisor of 7 was checked.
    in_pairs = patched_layer(step=2, batch_axes=BatchAxes([0, None], [0]))
    assert took_the_kernel(in_pairs, 6, 6) and not took_the_kernel(in_pairs, 9, 6)


@pytest.mark.parametrize(
    "transform",
    [
        lambda layer: layer,
        jax.checkpoint,
        lambda layer: lambda x, weight: jax.vmap(layer, (0, None))(x.reshape(2, 4, 6), weight),
        lambda layer: lambda x, weight: jax.lax.map(lambda x: jax.checkpoint(layer)(x, weight), x.reshape(4, 2, 6)),
    ],
    ids=["alone", "remat", "vmap", "scan"],
)
def test_both_passes_of_a_kernel_run_under_a_transform(transform):
    layer = transform(patched_layer(batch_axes=BatchAxes([0, None], [0]), has_backward=True))
    assert_both_passes_ran(layer, jnp.arange(48.0).reshape(8, 6))


def assert_both_passes_ran(layer, x):
    values = np.asarray(x)
    loss, (for_x, for_weight) = jax.jit(jax.value_and_grad(lambda *inputs: layer(*inputs).sum(), (0, 1)))(
        x, jnp.ones(6)
    )
    assert (
        loss == -values.sum() and (np.asarray(for_x) == -3).all() and (for_weight == values.reshape(-1, 6).sum(0)).all()
    )


def run_with_a_sharded_batch():
    layer = patched_layer(batch_axes=BatchAxes([0, None], [0]), has_backward=True)
    rows, kinds = jax.P("data"), jax.sharding.AxisType
    for kind in (kinds.Explicit, kinds.Auto):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        with jax.set_mesh(mesh):
            stacked = jax.device_put(np.ones((2, 4, 6), "f"), rows)
            if kind == kinds.Auto:
                assert_both_passes_ran(jax.vmap(layer, (0, None), spmd_axis_name="data"), stacked)
            else:
                assert (jax.jit(jax.vmap(layer, (0, None)))(stacked, jnp.ones(6)) > 0).all()  # The plain code.
            for batch in (4, 24):
                x = jax.device_put(np.arange(6.0 * batch).reshape(batch, 6), rows)
                assert_both_passes_ran(layer, x)
    assert_both_passes_ran(layer, x)
    assert "all-gather" not in jax.jit(layer).lower(x, jnp.ones(6)).compile().as_text()
    assert_both_passes_ran(jax.shard_map(layer, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows), x)
    mapped = jax.shard_map(jax.vmap(layer, (1, None), 1), mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)
    assert_both_passes_ran(mapped, jnp.ones((8, 2, 6)))
    assert_both_passes_ran(jax.shard_map(layer, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()), x)
    with jax.set_mesh(mesh):
        assert_both_passes_ran(jax.shard_map(layer, axis_names={"data"}, in_specs=(rows, jax.P()), out_specs=rows), x)
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        assert_both_passes_ran(patched_layer(has_backward=True), jax.device_put(np.ones((4, 6), "f"), rows))
    assert (patched_layer()(x[:4], jnp.ones(6)) >= -2).all()  # Samples that may affect each other are not divided.


def test_each_device_runs_the_kernel_on_its_part_of_a_sharded_batch():
    environment = os.environ | {
        "XLA_FLAGS": "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
    }
    finished = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_an_inner_functions_table_and_a_products_precision_tell_code_apart():
    x = jnp.ones(4)

    def trace_of(factor, precision):
        scaled = jax.jit(lambda x: x * (factor * np.arange(4.0)))
        return describe(jax.make_jaxpr(lambda: jnp.dot(scaled(x), x, precision=precision))())

    first = trace_of(1, "default")
    assert first == trace_of(1, "default")
    assert first not in (trace_of(2, "default"), trace_of(1, "highest"))


def test_a_grouped_products_axes_and_the_sign_of_zero_tell_code_apart():
    x, weights, groups = jnp.ones((4, 3)), jnp.ones((2, 3, 3)), jnp.array([1, 3])

    def trace_of(axis, zero):
        axes = jax.lax.RaggedDotDimensionNumbers((([1], [axis]), ([], [])), [0], [0])
        return describe(jax.make_jaxpr(lambda: jax.lax.ragged_dot_general(x, weights, groups, axes) / zero)())

    assert trace_of(1, 0.0) not in (trace_of(2, 0.0), trace_of(1, -0.0))


def kernel_for(plain):
    trace = describe(jax.make_jaxpr(plain)())
    return Kernel(jnp.negative, Checked({trace.structure: lambda: trace.numbers}, [], outputs=[0]), "cpu", None)


def test_each_call_keeps_its_own_custom_gradient():
    def scaled(x, factor):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
        return identity(x)

    x = jnp.ones(1)
    kernel = kernel_for(lambda: scaled(x, 1))
    gradient = jax.grad(lambda x, factor: kernel(lambda: scaled(x, factor)).sum())
    assert (gradient(x, 2), gradient(x, 3), kernel.uses) == (2, 3, 2)


def test_code_that_changes_an_object_or_takes_from_an_iterator_does_so_once():
    def layer(x, cache=None, factors=None):
        if cache:
            cache.layers[0].keys = jnp.append(cache.layers[0].keys, x)
        return x * (next(factors) if factors else 2)

    x, cache = jnp.ones(2), SimpleNamespace(layers=[SimpleNamespace(keys=jnp.zeros(1))])
    patched = kernel_for(lambda: layer(x)).method(layer)
    assert patched(x)[0] == -1 and patched(x, factors=iter([3, 4]))[0] == 3
    assert patched(x, cache=cache)[0] == 2 and cache.layers[0].keys.tolist() == [0, 1, 1]


def test_the_kernel_is_compiled_once_and_leaves_other_results_to_the_plain_code():
    x, traced = jnp.ones(4), []

    def negate(x):
        traced.append(x)
        return -x

    trace = describe(jax.make_jaxpr(lambda: (jnp.cos(x), jnp.sin(x)))())
    kernel = Kernel(negate, Checked({trace.structure: lambda: trace.numbers}, [], outputs=[1]), "cpu", None)
    method = kernel.method(lambda self, x: (jnp.cos(x), jnp.sin(x)))
    for cosine, sine in (method(None, x), method(None, x=x)):
        assert (cosine == jnp.cos(x)).all() and (sine == -1).all()
    assert len(traced) == 1


if __name__ == "__main__":
    run_with_a_sharded_batch()
