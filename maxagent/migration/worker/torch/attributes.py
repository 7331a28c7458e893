"""Finding the attributes of a PyTorch model that a call has changed."""

from typing import Any

import torch

from maxagent.migration.emitted.parity_kit import trees

_SAMPLE = 1024
# Bookkeeping: PyTorch's own, that of its recurrent layers, and that of the hooks which transformers installs.
_INTERNAL = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs", "_output_capturing_hooks_installed"}


def _fingerprint(leaf: Any) -> Any:
    """Something cheap that differs once the tensor or number has been replaced or written to."""
    if not isinstance(leaf, torch.Tensor):
        return leaf.tobytes()
    if leaf.layout != torch.strided or leaf.is_inference() or leaf.is_meta:
        return id(leaf)
    # A write through `.data` leaves the version as it was, so some of the values are taken too.
    sample = trees.sample(leaf.detach(), _SAMPLE).resolve_conj().clone(memory_format=torch.contiguous_format)
    values = sample.view(torch.uint8).numpy().tobytes() if sample.numel() > 1 else repr(sample.tolist())
    return id(leaf), leaf._version, values


def fingerprints(value: Any) -> dict[str, Any]:
    """Those of all the tensors and numbers in a value. Keep the tensors alive while these are in use."""
    return {label: _fingerprint(leaf) for label, leaf in trees.leaves(value, torch.is_tensor, "")}


class AttributeWatch:
    """Watches a model's parameters and plain attributes. Buffers are left out, since they are always compared."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._held: list[Any] = []  # So that no later tensor gets the identity of an earlier one.
        self._before = self._fingerprints()

    def changed(self) -> list[str]:
        """The paths of the attributes that hold other values than when the watch began."""
        return [path for path, now in self._fingerprints().items() if now and now != self._before.get(path)]

    def _fingerprints(self) -> dict[str, dict[str, Any]]:
        found = {}
        for path, module in self._modules.items():
            for name, value in (vars(module) | module._parameters).items():
                # Weight and spectral normalisation compute the weight afresh in each call.
                is_normalised_weight = f"{name}_g" in module._parameters or f"{name}_orig" in module._parameters
                if name not in _INTERNAL and not is_normalised_weight:
                    leaves = dict(trees.leaves(value, torch.is_tensor, ""))
                    self._held.append(leaves)
                    found[f"{path}.{name}".lstrip(".")] = {label: _fingerprint(leaf) for label, leaf in leaves.items()}
        return found
