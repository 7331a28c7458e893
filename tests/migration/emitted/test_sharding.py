"""`make_mesh` and `shard`. Layouts are checked on abstract meshes, and arrays are moved in one child with 8 devices."""

import math
import os
import subprocess
import sys

import jax
import pytest
from flax import nnx
from parity import support, write_support


class Block(support.Module):
    def __init__(self, vocab, rngs):
        self.table = support.Embedding(vocab, 16, rngs=rngs)
        self.layers = support.ModuleList([support.Linear(16, 32, rngs=rngs) for _ in range(2)])
        self.conv = support.Conv2d(3, 4, 2, bias=False, rngs=rngs)


class Derived(Block):
    pass


def abstract_mesh(**sizes):
    return jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes))


@pytest.fixture
def table(monkeypatch):
    entries = {
        "table.weight": ("vocab", "embed"),
        "layers.*.weight": ("mlp", "embed"),
        "layers.1.weight": ("embed", "mlp"),
        "conv.weight": ("out_channels", "in_channels", "window", "window"),
    }
    monkeypatch.setitem(support.LOGICAL_AXES, "Block", entries)
    return entries


def specs(vocab=64, **sizes):
    return support.partition_specs(nnx.eval_shape(lambda: Derived(vocab, nnx.Rngs(0))), abstract_mesh(**sizes))


def test_logical_axes_go_to_their_mesh_axes(table):
    found = specs(data=2, fsdp=2, tensor=4)
    assert found["table.weight"] == found["layers.0.weight"] == jax.P("tensor", "fsdp")
    assert found["layers.1.weight"] == jax.P("fsdp", "tensor")
    assert found["conv.weight"] == jax.P("tensor", None, None, None)
    assert specs(dp=2, tp=4)["table.weight"] == jax.P("tp", None)


@pytest.mark.parametrize("second", ["tensor", "expert"])
def test_another_axis_takes_a_mesh_axis_that_does_not_divide_or_is_not_named(table, second):
    found = specs(vocab=65, fsdp=2, **{second: 4})
    assert found["table.weight"] == jax.P(None, ("fsdp", second))
    assert found["layers.0.bias"] == jax.P(("fsdp", second))


def test_vectors_stay_whole_where_that_costs_little(table):
    assert specs(vocab=4096, fsdp=2, tensor=4)["layers.0.bias"] == jax.P(None)


def test_adapters_follow_their_weight_where_that_costs_little(table):
    model = nnx.eval_shape(lambda: Block(4096, nnx.Rngs(0)))
    model.layers[0].weight_lora_a = nnx.LoRAParam(jax.numpy.ones((16, 4)))
    model.layers[0].weight_lora_b = nnx.LoRAParam(jax.numpy.ones((4, 32)))
    found = support.partition_specs(model, abstract_mesh(fsdp=2, tensor=4))
    assert found["layers.0.weight_lora_a"] == jax.P("fsdp", None)
    assert found["layers.0.weight_lora_b"] == jax.P(None, "tensor")


def test_a_mesh_axis_that_is_not_named_keeps_off_the_residual_stream(table):
    assert specs(vocab=8, fsdp=2, expert=4)["table.weight"] == jax.P("expert", "fsdp")


def test_without_names_the_longest_axis_is_split():
    assert specs(fsdp=8)["layers.1.weight"] == jax.P("fsdp", None)


def test_unknown_axes_are_refused(table):
    with pytest.raises(ValueError, match=r"axis 'x'.*make_mesh"):
        specs(x=2)
    table["table.weight"] = ("vocabulary", "embed")
    with pytest.raises(ValueError, match=r"table\.weight the axis 'vocabulary'"):
        specs(fsdp=2)


def test_a_mesh_must_match_the_devices():
    assert math.prod(support.make_mesh().shape.values()) == 1
    with pytest.raises(ValueError, match="fsdp=2, tensor=4 needs 8 devices, not 1"):
        support.make_mesh(fsdp=2, tensor=4)
    with pytest.raises(ValueError, match="positive integers"):
        support.make_mesh(fsdp=-1, tensor=-1)


ON_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, optax, qwix
from flax import nnx
from safetensors.numpy import load_file
import nnx_support as support

class Net(support.Module):
    def __init__(self, rngs):
        self.table, self.head = support.Embedding(5, 8, rngs=rngs), support.Linear(8, 5, bias=False, rngs=rngs)
        self.head.weight = self.table.weight
        self.frozen = support.set_trainable(nnx.Param(jnp.ones(8)), False)
        self.register_buffer("scale", jnp.full(8, 2.0), persistent=False)
        self.plain, self.rngs = jnp.ones(8), rngs.fork()

    def __call__(self, tokens):
        return self.head(self.table(tokens) * self.scale * self.plain * self.frozen)

def check(model, devices):
    assert model.head.weight is model.table.weight
    assert all(leaf.devices() == set(devices) for leaf in jax.tree.leaves(nnx.state(model)))
    for parameter in (model.table.weight, model.frozen):
        assert parameter[...].addressable_shards[0].data.size * len(devices) == parameter.size
    assert model.scale[...].is_fully_replicated
    np.testing.assert_allclose(nnx.jit(lambda model: model(tokens))(model), 2 * table[tokens] @ table.T, rtol=1e-6)

table, tokens = np.arange(40, dtype="f").reshape(5, 8), np.array([[0, 4], [1, 2]])
model = nnx.eval_shape(lambda: Net(rngs=nnx.Rngs(0)))
mesh = jax.make_mesh((2, 4), ("fsdp", "tensor"))  # Its axes are Explicit.
support.load_state_dict(model, {"table.weight": table}, strict=False, shardings=mesh)
check(model, jax.devices())
np.testing.assert_array_equal(support.state_dict(model)["head.weight"], table)
with jax.set_mesh(mesh):
    batch = support.shard_batch(tokens, mesh)
    assert jax.typeof(model(batch)).sharding.spec[0] == "fsdp"
    grads = nnx.jit(nnx.grad(lambda model: model(batch).sum()))(model)
(grad,), counts = jax.tree.leaves(grads), np.bincount(tokens.ravel())[:, None]
np.testing.assert_allclose(grad, 2 * (counts * table.sum(0) + table[tokens].sum((0, 1))), rtol=1e-6)
assert support.shard_batch([tokens, tokens[:1]], mesh)[0].sharding.spec == jax.P("fsdp")

provider = qwix.LoraProvider(module_path="head", rank=2, alpha=2)
model = qwix.apply_lora_to_model(model, provider, tokens, rngs=nnx.Rngs(0))
check(support.shard(model, support.make_mesh(fsdp=4, devices=jax.devices()[4:])), jax.devices()[4:])
moments = nnx.get_partition_spec(nnx.state(nnx.Optimizer(model, optax.adam(1), wrt=nnx.LoRAParam))).opt_state[0].mu
assert moments["head"]["weight_lora_a"].get_value() == jax.P("fsdp", None)
first, second = model.head.weight_lora_a, model.head.weight_lora_b
second[...] += 1
support.save_state_dict(model, "merged.safetensors")
merged = load_file("merged.safetensors")
np.testing.assert_array_equal(merged["table.weight"], table)
np.testing.assert_allclose(merged["head.weight"], table + (np.asarray(first[...]) @ np.asarray(second[...])).T, atol=1e-5)

mesh = support.make_mesh(fsdp=8)
wide = support.shard(support.Embedding(5, 64, rngs=nnx.Rngs(0)), mesh)
rows = nnx.jit(lambda model, tokens: model(tokens))(wide, jnp.zeros((8, 2), int))
assert rows.addressable_shards[0].data.shape == (1, 2, 64), "each device must have its own samples"

def layouts(model):
    return [parameter[...].sharding.spec for parameter in model.parameters()]

def layers():
    rngs = nnx.Rngs(0)
    return support.Sequential(support.Embedding(8, 8, rngs=rngs), support.Linear(8, 16, rngs=rngs), support.Linear(16, 8, bias=False, rngs=rngs))

grid = support.init_device_mesh("cuda", (0, 4), mesh_dim_names=("dp", "tp"))
plan = {"[02]": support.RowwiseParallel(), "1": support.ColwiseParallel()}
model = support.fully_shard(support.parallelize_module(layers(), grid["tp"], plan), mesh=grid["dp"], mp_policy=jnp.bfloat16)
assert layouts(model) == [jax.P("tp", "dp"), jax.P("tp", "dp"), jax.P(("tp", "dp")), jax.P("dp", "tp")]
assert nnx.eval_shape(lambda model: model(tokens), model).dtype == jnp.bfloat16 and model[0].weight.dtype == jnp.float32
model = support.fully_sharded_data_parallel(layers(), None, "HYBRID_SHARD", device_mesh=grid)
assert layouts(model.module)[1:3] == [jax.P("tp", None), jax.P("tp")] and "0.weight" in model.state_dict()
assert support.state_dict(model).keys() == layers().state_dict().keys()
assert nnx.jit(lambda model: model(jnp.zeros((8, 2), int)))(model).addressable_shards[0].data.shape[0] == 1
assert not jax.tree.leaves(list(map(tuple, layouts(support.fully_sharded_data_parallel(layers(), None, "NO_SHARD")))))
print("sharded")
"""


def test_models_are_loaded_adapted_moved_and_wrapped_on_eight_devices(tmp_path):
    write_support(
        tmp_path,
        "Linear Embedding Sequential set_trainable fully_sharded_data_parallel parallelize_module RowwiseParallel".split(),
    )
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    assert subprocess.check_output([sys.executable, "-c", ON_DEVICES], cwd=tmp_path, env=settings) == b"sharded\n"
