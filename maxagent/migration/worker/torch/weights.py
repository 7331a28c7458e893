"""Reading an example's weights, and giving it weights on which a mistake shows."""

import torch

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.protocol.cases import WeightRecipe, WeightStatistics
from maxagent.migration.worker.shared.weight_statistics import statistics_of
from maxagent.migration.worker.torch.tensors import is_tensor, to_numpy

_LARGE_MODEL, _LARGE_WEIGHT = 2**20, 2**12  # In elements.
_SPREAD = 0.2


def weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The model's `state_dict`, without any extra state that is no tensor."""
    return {key: value for key, value in model.state_dict().items() if is_tensor(value)}


def weight_statistics(model: torch.nn.Module) -> dict[str, WeightStatistics]:
    return {key: statistics_of(to_numpy(weight)) for key, weight in weights_of(model).items()}


def perturb(model: torch.nn.Module, *, constants: bool) -> None:
    """Fill the weights that are unset memory, and with `constants` vary those that are all zeros or all ones.

    Either kind would hide mistakes. The other weights keep their natural scale.
    """
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor.isnan().any():
                tensor.copy_(torch.where(tensor.isnan(), _SPREAD * torch.randn_like(tensor), tensor))
        if constants:
            _vary_constants(model)


def _vary_constants(model: torch.nn.Module) -> None:
    running = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    for tensor in (*model.parameters(), *running):
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if (tensor == tensor.flatten()[0]).all():
            fan_in = tensor[0].numel() if tensor.ndim > 1 else 1
            spread = min(_SPREAD, fan_in**-0.5)
            size = tensor.abs().max() or 1
            tensor.add_((2 * torch.rand_like(tensor) - 1) * spread * size)


def redraw_large_weights(model: torch.nn.Module) -> dict[str, WeightRecipe]:
    """Draw a large model's large weights again, with their own mean and deviation, and return their recipes."""
    if sum(parameter.numel() for parameter in model.parameters()) < _LARGE_MODEL:
        return {}
    recipes = {}  # By identity, since a tied parameter has several keys.
    for seed, parameter in enumerate(model.parameters()):
        if parameter.numel() > _LARGE_WEIGHT and parameter.dtype == torch.float32 and parameter.std() > 0:
            recipe = WeightRecipe(seed, list(parameter.shape), parameter.mean().item(), parameter.std().item())
            parameter.data = torch.from_numpy(trees.seeded_weight(*recipe))
            recipes[id(parameter)] = recipe
    named = model.named_parameters(remove_duplicate=False)
    return {key: recipes[id(parameter)] for key, parameter in named if id(parameter) in recipes}
