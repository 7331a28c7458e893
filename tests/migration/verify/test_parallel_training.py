"""Scripts with PyTorch's FSDP and tensor-parallel wrappers."""

import jax
import pytest
from parity import rewrite, support

from maxagent.migration.project.tree import scan
from maxagent.migration.rewrite import rewrite_project
from maxagent.migration.support_library import support_files
from maxagent.migration.verify import training

SCRIPT = """import os
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._tensor import Replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (dist.get_world_size() // 4, 4), mesh_dim_names=("dp", "tp"))
model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))
parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(input_layouts=Replicate()), "2": RowwiseParallel()})
fully_shard(model[0], mesh=mesh["dp"])
model = FSDP(model, device_mesh=mesh["dp"], sharding_strategy=ShardingStrategy.FULL_SHARD)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(3):
    x = torch.randn(4, 4)
    loss = model(x).square().mean()
    loss.backward()
    model.clip_grad_norm_(0.1)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss, op=dist.ReduceOp.AVG)
"""
# After training, each of the 8 devices still holds an eighth.
LAYOUT = """
sizes = [parameter[...].addressable_shards[0].data.size for parameter in model.parameters()]
open("sizes.txt", "w").write(str(sizes))
"""


def test_a_script_trains_on_eight_devices_as_the_original_does_on_one(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/train.py").write_text(SCRIPT)
    tree, out = scan(tmp_path / "src"), tmp_path / "out"
    original = training.run_original(tree, "python train.py", tmp_path)
    rewritten = rewrite_project(tree.sources, original.observations)
    (out / "nnx_support").mkdir(parents=True)
    (out / "train.py").write_text(rewritten.sources["train.py"] + LAYOUT)
    for path, source in support_files(rewritten.support_names["train.py"]).items():
        (out / path).write_text(source)

    status = training.compare(tree, original, out, tmp_path)
    assert (status.status, len(status.losses)) == ("verified", 3), status
    assert [file.read_text() for file in tmp_path.rglob("sizes.txt")] == ["[4, 2]"]


def test_options_and_checkpoints_run_on_one_device():
    source = """import functools, os, torch
from torch.distributed import fsdp, get_default_backend_for_device
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
def run():
    policy = functools.partial(fsdp.wrap.size_based_auto_wrap_policy, min_num_params=9)
    precision = fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    first = FSDP(torch.nn.Linear(2, 2), auto_wrap_policy=policy, mixed_precision=precision)
    second = fsdp.fully_shard(torch.nn.Linear(2, 2), reshard_after_forward=False)
    with FSDP.state_dict_type(first, fsdp.StateDictType.FULL_STATE_DICT):
        set_model_state_dict(second, get_model_state_dict(first, options=StateDictOptions(full_state_dict=True)))
    facts = isinstance(first, FSDP), isinstance(second, FSDP), isinstance(second, fsdp.FSDPModule)
    return first, second, *facts, os.environ["WORLD_SIZE"], get_default_backend_for_device("cpu")
"""
    exec(rewrite(source), migrated := {})
    first, second, *facts = migrated["run"]()
    assert facts == [True, False, True, "1", "cpu"] and (first.weight[...] == second.weight[...]).all()
    assert [layer(jax.numpy.ones((1, 2))).dtype for layer in (first, second)] == ["bfloat16", "float32"]


def test_a_mesh_that_needs_more_devices_shrinks_with_a_warning():
    with pytest.warns(UserWarning, match=r"\(2, 4\) became \(1, 1\)"):
        mesh = support.init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "tp"))
    with pytest.raises(ValueError, match=r"Pass mesh\['tp'\]"):
        support.parallelize_module(support.Linear(2, 2), mesh, support.ColwiseParallel())
