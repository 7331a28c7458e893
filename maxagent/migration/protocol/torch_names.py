"""One short name for each of the many ways to import a PyTorch object: `F.relu`, `nn.Linear`, `torch.cat`."""

import re

# Importing any of these imports torch, which migrated code must not do.
_TORCH_LIBRARIES = (
    "torch torchvision torchaudio torchtext torchmetrics torchsummary torchinfo timm apex triton xformers flash_attn "
    "fairscale deepspeed accelerate lightning pytorch_lightning kornia functorch torch_geometric torch_scatter "
    "einops.layers.torch safetensors.torch maxagent_plumbing"
)
_PREFIXES = tuple(f"{library}." for library in _TORCH_LIBRARIES.split())

# Each pattern and its replacement, applied in turn.
_SHORTENINGS = (
    (r"^torch\.nn\.modules\.utils\b", "nn.utils"),
    (r"^torch\.nn\.(modules|parameter)(\.[a-z]\w*)?", "nn"),
    (r"^torch\.nn\.functional\b", "F"),
    (r"^torch\.nn\.init\b", "init"),
    (r"^torch\.nn\b", "nn"),
    (r"^nn\.utils\.(weight_norm|spectral_norm)\.\1", r"nn.utils.\1"),
    (r"^nn\.parallel(\.[a-z]\w*(?=\.))?", "nn"),
    (r"^nn\.utils\.clip_grad\.", "nn.utils."),
    (r"^torch\.optim\.(?!lr_scheduler)[a-z]\w*\.", "torch.optim."),
    (r"^torch\.utils\.data\.[a-z]\w*\.(?=\w)", "torch.utils.data."),
    (r"^torch\.distributed\.(fsdp|_?tensor|device_mesh|_composable)(\.[a-z_]\w*)*\.(?=\w)", "torch.distributed."),
    (r"^torch\.functional\b", "torch"),
    (r"^torch\.autograd\.(function|variable)\b", "torch.autograd"),
    (r"^torch\.cuda\.(?=[A-Z]\w+Tensor$)", "torch."),
    (r"^torch\.Tensor\.", "Tensor."),
    (r"^maxagent_plumbing\.Module$", "nn.Module"),
    (r"^maxagent_plumbing\b", "plumbing"),
    (r"^einops\.layers\.torch\b", "nn"),
)
NAMESPACES = frozenset({"torch", "nn", "F", "init", "nn.utils", "nn.utils.rnn", "torch.fft", "torch.linalg"})


def short_torch_name(dotted: str) -> str | None:
    """The short name of `dotted`, or None unless it lies in PyTorch or in a library built on it."""
    if not f"{dotted}.".startswith(_PREFIXES):
        return None
    for pattern, replacement in _SHORTENINGS:
        dotted = re.sub(pattern, replacement, dotted)
    return dotted
