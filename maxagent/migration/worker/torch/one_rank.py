"""Running a distributed program as its only rank, unsharded. A confined child can have no process group."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from maxagent.migration.protocol.parallelism import COLLECTIVES, ONE_RANK_VARIABLE, RANK_VARIABLES

_MODULE_HINTS = (
    "unshard reshard set_requires_gradient_sync set_requires_all_reduce set_is_last_backward set_reshard_after_forward "
    "set_reshard_after_backward set_modules_to_forward_prefetch set_modules_to_backward_prefetch"
).split()


def run_as_one_rank() -> None:
    """In a project that shards, make the wrappers leave their modules as they are, for the rest of the process."""
    if ONE_RANK_VARIABLE not in os.environ:
        return
    for name, value in RANK_VARIABLES.items():
        os.environ.setdefault(name, value)
    for package in ("fsdp", "tensor.parallel"):
        importlib.import_module(f"torch.distributed.{package}")
    stand_ins = {
        **dict.fromkeys(("init_process_group", "destroy_process_group", "barrier", *COLLECTIVES), _always(None)),
        **dict.fromkeys(("fully_shard", "parallelize_module"), lambda module, *args, **options: module),
        "get_rank": _always(0),
        "get_world_size": _always(1),
        "init_device_mesh": _always(_Mesh()),
        "loss_parallel": _always(contextlib.nullcontext()),
        "FullyShardedDataParallel": _Unwrapped,
    }
    for name, module in list(sys.modules.items()):  # Each can be imported from several.
        if name.startswith("torch.distributed") and module:
            vars(module).update({key: value for key, value in stand_ins.items() if callable(vars(module).get(key))})
    torch.cuda.set_device = _always(None)
    for name in _MODULE_HINTS:
        setattr(torch.nn.Module, name, _always(None))


def _always(result: Any) -> Callable[..., Any]:
    return lambda *args, **options: result


class _Mesh:
    size = _always(1)
    get_rank = get_local_rank = _always(0)

    def __getitem__(self, names: Any = None) -> "_Mesh":
        return self

    get_group = __getitem__


class _Unwrapped:
    """Stands for `FullyShardedDataParallel`, and gives back the module with that wrapper's members."""

    state_dict_type = set_state_dict_type = summon_full_params = _always(contextlib.nullcontext())

    def __new__(cls, module: torch.nn.Module, *args: Any, **options: Any) -> Any:
        def clip(max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
            return torch.nn.utils.clip_grad_norm_(module.parameters(), max_norm, norm_type)

        vars(module).update(no_sync=contextlib.nullcontext, clip_grad_norm_=clip)
        if not hasattr(module, "module"):
            vars(module)["module"] = module
        return module
