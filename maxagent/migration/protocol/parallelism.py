"""Projects that use PyTorch's FSDP or tensor-parallel wrappers, which both sides run as a single rank."""

import re

ONE_RANK_VARIABLE = "MAXAGENT_ONE_RANK"  # It is set for the children of such a project.
# What torchrun would tell the only rank.
RANK_VARIABLES = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# Over one rank, these leave their tensor as it is.
COLLECTIVES = ("all_reduce", "reduce", "broadcast")
_WRAPPERS = re.compile(r"\b(FullyShardedDataParallel|fully_shard|parallelize_module|init_device_mesh)\b")


def names_a_wrapper(code: str) -> bool:
    return bool(_WRAPPERS.search(code))
