"""Optimisers, schedulers, data loaders and distributed training."""

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.parallel import PARALLEL_VALUES
from maxagent.migration.rewrite.tables.rule import Rename, Row, Rule

_OPTIMISERS = "SGD Adam AdamW RMSprop Adadelta".split()
_SCHEDULERS = (
    "LRScheduler LambdaLR StepLR MultiStepLR ExponentialLR LinearLR ConstantLR CosineAnnealingLR "
    "CosineAnnealingWarmRestarts OneCycleLR SequentialLR ReduceLROnPlateau"
).split()

TRAINING: list[Row] = [
    *(Rename(f"torch.optim.{name}", name, returns=tag.OTHER) for name in _OPTIMISERS),
    *(Rename(f"torch.optim.lr_scheduler.{name}", name, returns=tag.OTHER) for name in _SCHEDULERS),
    Rename("torch.optim.lr_scheduler._LRScheduler", "LRScheduler", returns=tag.OTHER),
    Rename("nn.utils.clip_grad_norm_ nn.utils.clip_grad_norm", "clip_grad_norm", returns=tag.OTHER),
    Rename("nn.utils.clip_grad_value_", "clip_grad_value", returns=tag.OTHER),
    Rule("Module.zero_grad", "input, set_to_none=...", "support.zero_grad(input, set_to_none)", returns=tag.NONE),
    Rule("torch.serialization.safe_globals", "safe_globals", "contextlib.nullcontext()", returns=tag.OTHER),
    Rename("torch.save", "save", returns=tag.NONE),
    Rename("torch.load", "load", returns=tag.OTHER),
    *(
        Rename(f"torch.utils.data.{name}", name, returns=tag.OTHER)
        for name in ("DataLoader", "TensorDataset", "random_split")
    ),
    *(Rename(f"torchvision.utils.{name}", name, returns=tag.OTHER) for name in ("save_image", "make_grid")),
    Rule("torch.accelerator.is_available", "", "jax.default_backend() != 'cpu'", returns=tag.INT),
    Rule("torch.accelerator.current_accelerator", "check_available=False", "jax.devices()[0]", returns=tag.DEVICE),
    Rule("torch.cuda.is_bf16_supported", "including_emulation=True", "True", returns=tag.INT),
    Rule("torch.set_float32_matmul_precision torch.autograd.set_detect_anomaly", "mode", "None", returns=tag.NONE),
    # One process drives all devices, so it is the only rank. `handlers/one_rank.py` has the collectives.
    Rule(
        "torch.distributed.init_process_group torch.distributed.destroy_process_group torch.distributed.barrier",
        "backend=None, init_method=None, timeout=None, world_size=None, rank=None, device_id=None, device_ids=None",
        "None",
        returns=tag.NONE,
    ),
    Rule("torch.distributed.get_rank", "", "0", returns=tag.INT),
    Rule("torch.distributed.get_world_size", "", "1", returns=tag.INT),
    Rule(
        "torch.utils.data.DistributedSampler",
        "dataset, num_replicas=None, rank=None, shuffle=..., seed=..., drop_last=...",
        "support.torch_data.DistributedSampler(dataset, 1, 0, shuffle=shuffle, seed=seed, drop_last=drop_last)",
        returns=tag.OTHER,
    ),
]
TRAINING_VALUES = {
    **PARALLEL_VALUES,
    "torch.optim.Optimizer": "support.Optimizer",
    "torch.utils.data.Dataset": "object",
    "nn.NonDynamicallyQuantizableLinear": "support.Linear",
}


def left_on_pytorch(name: str) -> str | None:
    """Return the support library's path to a dataset, a sampler or a transform, which stay PyTorch's own."""
    if name.startswith(("torchvision.datasets", "torchvision.transforms")):
        return name
    return name.replace("torch.utils.data", "torch_data") if name.startswith("torch.utils.data.") else None
