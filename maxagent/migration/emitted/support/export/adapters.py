"""Undoing what qwix did to a model: its LoRA adapters are merged, and its quantised weights are dequantised."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.export.products import _Product, _traced_uses
from maxagent.migration.emitted.support.module import FrozenParam, Module, _joined
from maxagent.migration.emitted.support.nn.linear import Linear, _is_under_qwix

_ADAPTER_SUFFIXES = ("_lora_a", "_lora_b")


def _on_host(array: Any) -> np.ndarray:
    """A writable copy of an array, gathered from all its devices."""
    if not isinstance(array, jax.Array):
        return np.array(array)
    with jax.enable_x64():
        if array.is_fully_addressable:
            return np.array(array.copy())  # JAX would keep what it fetched for as long as the model's array lives.
        from jax.experimental import multihost_utils

        return np.array(multihost_utils.process_allgather(array, tiled=True))


def _is_quantised(member: Any) -> bool:
    return type(member).__name__ == "WithAux"


def _adapted_names(module: Module) -> list[str]:
    """The names of the module's own weights that have adapters."""
    names = module._members if _is_under_qwix(module) else ()
    return [name for name in names if all(name + suffix in vars(module) for suffix in _ADAPTER_SUFFIXES)]


def _base_weight(weight: Any) -> np.ndarray:
    if not _is_quantised(weight):
        return _on_host(weight.get_value())
    import qwix

    return _on_host(qwix.dequantize(weight.value.array))


def _merged_weight(read_base: Callable[[], np.ndarray], module: Any, name: str, axes: _Product, scale: float) -> Any:
    """The weight plus its adapter's update, in at least float32."""
    base = read_base()
    dtype = np.result_type(np.float32 if base.itemsize < 4 else base.dtype)
    first, second = (_base_weight(getattr(module, name + suffix)).astype(dtype) for suffix in _ADAPTER_SUFFIXES)
    leading = [*axes.batch, *axes.contracting]
    if hasattr(module, f"{name}_lora_einsum_str"):  # For an einsum, qwix keeps the weight's axes and their order.
        leading, update = sorted(leading), np.tensordot(first, second, 1)
    else:
        update = first @ second
    order = leading + [axis for axis in range(base.ndim) if axis not in leading]
    update = update.reshape([base.shape[axis] for axis in order]).transpose(np.argsort(order))
    return base.astype(dtype) + float(scale) * update


def _lora_scale(root: Any, module: Any, name: str, key: str) -> float:
    """alpha / rank. qwix keeps them only in the rules of its provider, where the first that matches wins."""
    import qwix

    path = "/".join(map(str, module.qwix_path))
    operation = "einsum" if hasattr(module, f"{name}_lora_einsum_str") else "dot_general"
    rules = root._qwix_provider._rules if type(root._qwix_provider) is qwix.LoraProvider else []
    matching = (rule for rule in rules if re.fullmatch(rule.module_path, path))
    rule = next((rule for rule in matching if not rule.op_names or operation in rule.op_names), None)
    if not isinstance(rule, qwix.LoraRule):
        raise ValueError(
            f"The alpha of {key}'s adapter is unknown, since the provider that qwix last applied has no rule for it. "
            "Apply one plain qwix.LoraProvider with all the rules."
        )
    return float(rule.alpha / rule.rank)


def _adapted_products(root: Any) -> dict[str, _Product]:
    """By key, the product in which each adapter of `root` takes part. It must be the weight's only use."""
    watched, adapted = [], {}
    for path, module in root.named_modules():
        for name in _adapted_names(module):
            adapted[_joined(path, name)] = module
            watched.append((path, f"{name}_lora_a"))
        watched += [(path, name) for name in module._members_where(_is_placeholder)]
    products: dict[str, _Product] = {}
    for training in (False, True):  # Some layers run only in training.
        if products.keys() == adapted.keys():
            break
        try:
            uses = _traced_uses(root, watched, training)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            warnings.warn(
                f"{type(root).__name__} cannot be traced, so nothing has checked that each adapted weight is used "
                "only by its own layer. Compare the export's outputs with this model's.",
                stacklevel=2,
            )
            linear = (key for key, module in adapted.items() if type(module).__call__ is Linear.__call__)
            return dict.fromkeys(linear, _Product((1,))) | products
        for key in (key for key in adapted if key not in products and uses[key]):
            product, *others = set(uses[key])
            if product is None or others or len(uses[key]) != len(uses[f"{key}_lora_a"]):
                raise ValueError(
                    f"{key} is used in some way besides the one product that its adapter changes, so no merged weight "
                    "gives this model's results. Leave its module out of the LoRA rule's module_path."
                )
            products[key] = product
    return products


def _is_placeholder(member: Any) -> bool:
    return isinstance(member, nnx.Variable) and isinstance(member.get_raw_value(), jax.ShapeDtypeStruct)


def _adapted_root(model: Module, path: str) -> tuple[str, Any]:
    """The path and the module that qwix was applied to, of those that contain the module at `path`."""
    modules, steps = dict(model._walk()), path.split(".")
    above = {".".join(steps[:depth]) for depth in range(len(steps) + 1)}
    roots = [(place, modules[place]) for place in above if hasattr(modules[place], "_first_call")]
    if len(roots) != 1:
        raise ValueError(
            f"The alpha of the adapters in {path or type(model).__name__} is unknown. Apply qwix (0.1.10 or later) "
            "once, to the migrated model itself, and export the model that it returns."
        )
    return roots[0]


def _without_qwix(model: Module) -> tuple[Module, dict[int, Callable[[], np.ndarray]]]:
    """A copy with a placeholder for each weight that qwix changed, and by `id` what computes each of those.

    The placeholders are tied to nothing, since an adapter changes a tied weight for one of its layers only.
    """
    if not any(map(_is_under_qwix, model.modules())):
        return model, {}
    plain, originals = nnx.clone(model), dict(model._walk())
    readers: dict[int, Callable[[], np.ndarray]] = {}
    for module in plain.modules():
        for name in {*_adapted_names(module), *module._members_where(_is_quantised)}:
            weight = getattr(module, name)
            kind = FrozenParam if isinstance(weight, FrozenParam) else nnx.Param
            setattr(module, name, kind(jax.ShapeDtypeStruct(weight.shape, weight.dtype)))
            readers[id(getattr(module, name))] = functools.partial(_base_weight, weight)

    products = functools.cache(_adapted_products)
    for path, module in plain.named_modules():
        for name in _adapted_names(module):
            key, placeholder = _joined(path, name), id(getattr(module, name))
            root_path, root = _adapted_root(plain, path)
            scale = _lora_scale(root, module, name, key)
            if (axes := products(root).get(key.removeprefix(root_path).lstrip("."))) is None:
                raise ValueError(
                    f"Tracing the model did not show how {key} is used, so its adapter cannot be merged. "
                    "Leave its module out of the LoRA rule's module_path."
                )
            merge = functools.partial(_merged_weight, readers[placeholder], originals[path], name, axes, scale)
            readers[placeholder] = merge

    for module in plain.modules():
        statistics = module._members_where(lambda member: type(member).__module__.startswith("qwix."))
        for name in (*statistics, *(name + suffix for name in _adapted_names(module) for suffix in _ADAPTER_SUFFIXES)):
            delattr(module, name)
    return plain, readers
