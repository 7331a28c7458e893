"""Giving an example's model weights on which a mistake shows."""

import torch

from maxagent.migration.emitted.parity_kit import trees

_LARGE_MODEL, _LARGE_WEIGHT = 2**20, 2**12


def perturb(model: torch.nn.Module, *, constants: bool) -> None:
    """Weights keep their natural scale. Those that start as zeros, ones or unset memory would hide mistakes."""
    running = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor.isnan().any():
                tensor.copy_(torch.where(tensor.isnan(), 0.2 * torch.randn_like(tensor), tensor))
        for tensor in (*model.parameters(), *running) if constants else ():
            if tensor.is_floating_point() and tensor.numel() and (tensor == tensor.flatten()[0]).all():
                spread = min(0.2, tensor[0].numel() ** -0.5) if tensor.ndim > 1 else 0.2
                tensor.add_((2 * torch.rand_like(tensor) - 1) * spread * (tensor.abs().max() or 1))


def redraw_large_weights(model: torch.nn.Module) -> dict[str, tuple[int, list[int], float, float]]:
    """With their own mean and deviation, from recipes that the parity tests can repeat."""
    if sum(parameter.numel() for parameter in model.parameters()) < _LARGE_MODEL:
        return {}
    recipes = {}
    for seed, parameter in enumerate(model.parameters()):
        if parameter.numel() > _LARGE_WEIGHT and parameter.dtype == torch.float32 and parameter.std() > 0:
            recipe = seed, list(parameter.shape), parameter.mean().item(), parameter.std().item()
            parameter.data = torch.from_numpy(trees.seeded_weight(*recipe))
            recipes[id(parameter)] = recipe
    named = model.named_parameters(remove_duplicate=False)
    return {key: recipes[id(parameter)] for key, parameter in named if id(parameter) in recipes}
