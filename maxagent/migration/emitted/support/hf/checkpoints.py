"""Published checkpoints of transformers and timm, whose names and shapes may be older than the code."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from maxagent.migration.emitted.support.io.restoring import _read_checkpoint
from maxagent.migration.emitted.support.weights.loading import load_state_dict
from maxagent.migration.emitted.support.weights.stored import (
    WEIGHT_FILE_NAMES,
    _in_memory,
    _safetensors_in,
    _Stored,
    _stored_tensors,
)

# By class or model type: patterns of stored keys, what replaces them, and the steps that make the new tensors.
CHECKPOINT_CONVERSIONS: dict[str, list[tuple[list[str], list[str], list[Any]]]] = {}


def _tensors_in(shard: Path) -> dict[str, _Stored]:
    if shard.suffix == ".safetensors":
        return _safetensors_in(shard)
    loaded = _read_checkpoint(shard, lambda view: view)
    state = loaded.get("state_dict") or loaded.get("model") or loaded
    return {key: _in_memory(array) for key, array in state.items()}


def _with_variant(file_name: str, variant: str | None) -> str:
    stem, _, suffix = file_name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else file_name


def _published_tensors(
    source: Any, variant: str | None = None, use_safetensors: bool | None = None, file: str | None = None, **where: Any
) -> dict[str, _Stored]:
    """The tensors of the files that transformers would choose. The configuration may name one, `file`."""
    names = [name for name in WEIGHT_FILE_NAMES if use_safetensors in (None, "safetensors" in name)]
    names = [_with_variant(name, variant) for name in names]
    return _stored_tensors(source, [file] if file else names, _tensors_in, is_exact=bool(file or variant), **where)


def _after_steps(library: Any, steps: Sequence[Any], count: int, index: int, groups: list[list[Any]]) -> Any:
    """Part `index` of the `count` tensors that `steps` make from `groups`, which matched each pattern."""
    arrays = [group[0] for group in groups]
    for step, *axes in steps:
        if step == "stack":
            arrays = [library.stack(group, *axes) for group in groups]
        elif step == "concatenate":
            arrays = [library.concatenate(arrays, *axes)]
        elif step == "split":
            arrays = library.split(arrays[0], count, *axes)
        else:
            arrays = [array.swapaxes(*axes) for array in arrays]
    return arrays[index]


def _combined(make: Callable[..., Any], groups: list[list[_Stored]]) -> _Stored:
    shapes = [[jax.ShapeDtypeStruct(tensor.shape, jnp.float32) for tensor in group] for group in groups]
    shape = jax.eval_shape(lambda arrays: make(jnp, groups=arrays), shapes).shape

    def read() -> Any:
        return make(np, groups=[[np.asarray(tensor.read()) for tensor in group] for group in groups])

    return _Stored(shape, read, groups[0][0].dtype)


def _converted(
    stored: dict[str, _Stored], wanted: Container[str], patterns: list[str], targets: list[str], steps: list[Any]
) -> dict[str, _Stored]:
    """The stored tensors, with those whose keys match `patterns` renamed to `targets` and put through `steps`."""
    result: dict[str, _Stored] = {}
    groups: dict[tuple[str, ...], list[list[_Stored]]] = defaultdict(lambda: [[] for _ in patterns])
    for key in sorted(stored, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(9), key)):
        matches = ((index, re.search(pattern, key)) for index, pattern in enumerate(patterns))
        index, match = next((pair for pair in matches if pair[1]), (0, None))
        if match is None or key in wanted:
            result[key] = stored[key]
            continue
        names = [target.replace("\\1", match[1]) if "\\1" in target else target for target in targets]
        names = [key[: match.start()] + name + key[match.end() :] for name in names]
        if steps:
            groups[tuple(names)][index].append(stored[key])
        else:
            result[names[0]] = stored[key]
    for keys, parts in groups.items():
        if not all(parts):
            continue
        for index, key in enumerate(keys):
            result[key] = _combined(functools.partial(_after_steps, steps=steps, count=len(keys), index=index), parts)
    return result


def _adapted_checkpoint(model: Any, stored: dict[str, _Stored]) -> dict[str, _Stored]:
    """The stored tensors under the model's keys, also if they are of the same model with another head."""
    wanted, prefix = model.state_dict(), f"{model.base_model_prefix}."
    if stored.keys() <= wanted.keys():
        return stored
    by_class = CHECKPOINT_CONVERSIONS.get(type(model).__name__)
    conversions = by_class or CHECKPOINT_CONVERSIONS.get(model.config.model_type, [])
    for conversion in (*conversions, *CHECKPOINT_CONVERSIONS.get("legacy", ())):
        stored = _converted(stored, wanted, *conversion)
    if model.base_model is model and any(key.removeprefix(prefix) in wanted for key in stored.keys() - wanted.keys()):
        stored = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    stored = {prefix + key if key not in wanted and prefix + key in wanted else key: stored[key] for key in stored}
    computed = {name for name, _ in model.named_buffers()}
    stale = [r"rotary_emb\.inv_freq$", r"position_ids$", *(model._keys_to_ignore_on_load_unexpected or ())]
    return {
        key: tensor
        for key, tensor in stored.items()
        if key in wanted or not (key in computed or any(re.search(pattern, key) for pattern in stale))
    }


def _untie_what_differs(model: Any, stored: dict[str, _Stored]) -> None:
    """Untie the weights whose stored values differ, such as a head trained apart from the embeddings."""
    modules = dict(model._walk())
    first_names: dict[int, str] = {}
    for key, variable in model.state_dict().items():
        first = first_names.setdefault(id(variable), key) if key in stored else key
        if first != key and not np.array_equal(stored[first].read(), stored[key].read()):
            path, _, name = key.rpartition(".")
            setattr(modules[path], name, variable.copy())
            model.config.tie_word_embeddings = False


def load_timm_weights(
    model: Any,
    pretrained_cfg: dict[str, Any] | None = None,
    num_classes: int = 1000,
    in_chans: int = 3,
    filter_fn: Any = None,
    strict: bool = True,
    **options: Any,
) -> None:
    """What `pretrained=True` does. A classifier of another size stays freshly initialised."""
    settings = pretrained_cfg or model.pretrained_cfg
    if not (source := settings.get("file") or settings.get("hf_hub_id")):
        raise ValueError(f"{settings.get('architecture')} has no weights on Hugging Face. Use load_state_dict.")
    stored: dict[str, Any] = _published_tensors(source)
    if num_classes != settings["num_classes"]:
        heads = tuple(f"{name}." for name in np.atleast_1d(settings.get("classifier") or []))
        stored = {key: tensor for key, tensor in stored.items() if not key.startswith(heads)}
        stored |= {key: variable[...] for key, variable in model.state_dict().items() if key.startswith(heads)}
    load_state_dict(model, stored, strict)
