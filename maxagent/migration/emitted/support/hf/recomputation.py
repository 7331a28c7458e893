"""Gradient checkpointing: layers whose activations are computed again in the backward pass, and not kept."""

from collections.abc import Callable
from typing import Any

from flax import nnx

from maxagent.migration.emitted.support.explicit_axes import _mix_in
from maxagent.migration.emitted.support.hf.caches import Cache, EncoderDecoderCache
from maxagent.migration.emitted.support.hf.outputs import _OPEN_RECORDS
from maxagent.migration.emitted.support.module import Module
from maxagent.migration.emitted.support.ops.gradients import checkpoint


class GradientCheckpointingLayer(Module):
    """A layer that `gradient_checkpointing_enable` puts under `nnx.remat` while it trains."""

    gradient_checkpointing = False


def _caches_among(values: Any) -> list[Cache]:
    caches: list[Cache] = []
    for value in values:
        if isinstance(value, EncoderDecoderCache):
            caches += [value.self_attention_cache, value.cross_attention_cache]
        elif isinstance(value, Cache):
            caches.append(value)
    return caches


class _Recomputed:
    """Runs a layer's call under `nnx.remat`."""

    def _around(self: Any, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.gradient_checkpointing and self.training):
            return call(self, *args, **kwargs)
        # What the call leaves in a cache or in a record, such as a router's logits, must come out as a result too.
        lists = [*(cache.layers for cache in _caches_among((*args, *kwargs.values()))), *_OPEN_RECORDS.get()]

        output, filled = nnx.remat(lambda layer: (call(layer, *args, **kwargs), lists))(self)
        for held, new in zip(lists, filled, strict=True):
            held[:] = new
        return output


def _set_recomputation(model: Any, is_on: bool, every_n_layers: int = 1) -> None:
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for module in model.modules():
        if hasattr(module, "gradient_checkpointing"):
            module.gradient_checkpointing = is_on
            module._gradient_checkpointing_func = checkpoint  # Models in the older style call this themselves.
    for index, layer in enumerate(layers):
        layer.gradient_checkpointing = is_on and index % every_n_layers == 0
        if layer.gradient_checkpointing:
            _mix_in(_Recomputed, layer)
