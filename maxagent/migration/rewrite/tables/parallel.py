"""FSDP and tensor parallelism. `protocol/torch_names.py` puts all of their names directly in `torch.distributed`."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import Rename, Row, Rule


def _named(names: str) -> str:
    return " ".join(f"torch.distributed.{name}" for name in names.split())


_HINTS = (
    "Shard Replicate SequenceParallel PrepareModuleInput PrepareModuleOutput PrepareModuleInputOutput CPUOffload "
    "OffloadPolicy CPUOffloadPolicy size_based_auto_wrap_policy transformer_auto_wrap_policy lambda_auto_wrap_policy "
    "always_wrap_policy ModuleWrapPolicy FullStateDictConfig FullOptimStateDictConfig "
    "checkpoint.state_dict.StateDictOptions"
)
_GATHERING = (
    "loss_parallel FullyShardedDataParallel.summon_full_params FullyShardedDataParallel.state_dict_type "
    "FullyShardedDataParallel.set_state_dict_type"
)
_CHOICES = {
    "ShardingStrategy": "FULL_SHARD SHARD_GRAD_OP NO_SHARD HYBRID_SHARD",
    "BackwardPrefetch": "BACKWARD_PRE BACKWARD_POST",
    "StateDictType": "FULL_STATE_DICT",
}

PARALLEL: list[Row] = [
    *(Rename(_named(name), name, returns=tag.MODULE) for name in ("fully_shard", "parallelize_module")),
    Rename(_named("FullyShardedDataParallel"), "fully_sharded_data_parallel", returns=tag.MODULE),
    *(
        Rename(_named(name), name, returns=tag.OTHER)
        for name in ("init_device_mesh", "ColwiseParallel", "RowwiseParallel")
    ),
    Rename(_named("MixedPrecision MixedPrecisionPolicy"), "compute_dtype", returns=tag.OTHER),
    Rename(_named(_HINTS), "left_to_xla", returns=tag.OTHER),
    Rename(_named(_GATHERING), "already_whole", returns=tag.OTHER),
    Rule(
        _named("checkpoint.state_dict.get_model_state_dict"),
        "model, options=None",
        "model.state_dict()",
        returns=tag.OTHER,
    ),
    Rule(
        _named("checkpoint.state_dict.set_model_state_dict"),
        "model, model_state_dict, options=None",
        "model.load_state_dict(model_state_dict)",
        returns=tag.OTHER,
    ),
    Rule(_named("get_default_backend_for_device"), "device", "jax.default_backend()", returns=tag.TEXT),
]
PARALLEL_VALUES = {
    **{_named(name): f"support.{name}" for name in ("DeviceMesh", "FSDPModule")},
    **{_named(f"{kind}.{name}"): repr(name) for kind, names in _CHOICES.items() for name in names.split()},
}
