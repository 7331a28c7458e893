"""Writing a model's folder as transformers does: its configuration, and safetensors under the published keys."""

import functools
import inspect
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from maxagent.migration.emitted.support.export.files import (
    _byte_count,
    _gather_for_the_first_host,
    _replacing,
    _write_safetensors,
)
from maxagent.migration.emitted.support.export.state import _exported_tensors
from maxagent.migration.emitted.support.hf.checkpoints import _converted, _with_variant
from maxagent.migration.emitted.support.hf.config_files import _config_values, _json_text
from maxagent.migration.emitted.support.hf.generation_options import _stored_generation_options
from maxagent.migration.emitted.support.module import _joined
from maxagent.migration.emitted.support.weights.stored import _SAFETENSORS_NAMES, _Stored

# What undoes CHECKPOINT_CONVERSIONS, in the same form. A `*` in a new key stands for an index along the first axis.
REVERSE_CONVERSIONS: dict[str, list[tuple[list[str], list[str], list[Any]]]] = {}


def _in_bytes(size: int | str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?)B)?", str(size).strip().upper())
    if match is None or not float(match[1]):
        raise ValueError(f"max_shard_size is {size!r}. Give a number of bytes, or a size such as '5GB'.")
    power = "KMGT".index(match[2]) + 1 if match[2] else 0
    return float(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _declared_ties(model: Any) -> Iterator[tuple[str, str]]:
    """Each key that transformers would tie on loading, with the key whose weight it would get."""
    for path, module in model._walk():
        if hasattr(module, "_tied_pairs"):
            yield from ((_joined(path, key), _joined(path, source)) for key, source in module._tied_pairs())


def _can_untie(model: Any) -> bool:
    """Whether `tie_word_embeddings` means nothing else to this model. T5 also scales its outputs by it."""
    calls = {inspect.unwrap(type(module).__call__) for module in model.modules() if callable(module)}
    if any("tie_word_embeddings" in call.__code__.co_names for call in calls):
        return False
    untied = type(model.config).from_dict(_config_values(model.config, tie_word_embeddings=False))
    return not untied.tie_word_embeddings


def _under_published_keys(model: Any, tensors: dict[str, _Stored]) -> dict[str, _Stored]:
    """The tensors as published checkpoints have them, such as one for each expert. Serving engines read those."""
    by_class = REVERSE_CONVERSIONS.get(type(model).__name__)
    converted = tensors
    for conversion in by_class or REVERSE_CONVERSIONS.get(model.config.model_type, []):
        converted = _converted(converted, (), *conversion)
    read_stack = functools.lru_cache(maxsize=1)(lambda key: converted[key].read())

    def read_row(key: str, index: int) -> Any:
        return read_stack(key)[index]

    published = {key: tensor for key, tensor in converted.items() if "*" not in key}
    for key, stack in converted.items():
        for index in range(stack.shape[0] if "*" in key else 0):
            row = _Stored(stack.shape[1:], functools.partial(read_row, key, index), stack.dtype)
            published[key.replace("*", str(index))] = row
    read_back = model.adapt_checkpoint(published)
    if {key: tensor.shape for key, tensor in read_back.items()} != {key: tensors[key].shape for key in tensors}:
        warnings.warn(
            f"The published keys of {type(model).__name__} would not load back, so its weights keep the model's own. "
            "transformers 5 reads those, but a serving engine may not.",
            stacklevel=4,
        )
        return tensors
    return published


def _in_shards(tensors: dict[str, _Stored], limit: float, name: str) -> dict[str, dict[str, _Stored]]:
    """The tensors of each file, by its name. A tensor over the limit gets a file to itself."""
    shards: list[dict[str, _Stored]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if shards[-1] and size + _byte_count(tensor) > limit:
            shards.append({})
            size = 0
        shards[-1][key] = tensor
        size += _byte_count(tensor)
    if len(shards) == 1:
        return {name: tensors}
    stem = name.removesuffix(".safetensors")
    return {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": part for number, part in enumerate(shards, 1)}


def _write_folder(folder: Path, shards: dict[str, dict[str, _Stored]], texts: dict[str, str], variant: Any) -> None:
    """Write all files aside, then move them in. No reader ever finds the shards of two saves under one index."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_files = [_with_variant(name, variant) for name in _SAFETENSORS_NAMES]
    with tempfile.TemporaryDirectory(suffix=".partial", prefix=".", dir=folder) as aside:
        for file_name, tensors in shards.items():
            with _replacing(Path(aside, file_name)) as partial, partial.open("wb") as file:
                _write_safetensors(tensors, file)
        for file_name, text in texts.items():
            with _replacing(Path(aside, file_name)) as partial:
                partial.write_text(text, encoding="utf-8")
        for earlier in list(folder.iterdir()):
            if re.sub(r"-\d+-of-\d+", "", earlier.name) in weight_files:
                earlier.unlink()
        for file_name in (*texts, *shards):
            Path(aside, file_name).replace(folder / file_name)


def _save_pretrained(
    model: Any, folder: Path, max_shard_size: int | str, variant: str | None, save_original_format: bool
) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give save_pretrained a folder.")
    limit = _in_bytes(max_shard_size)
    plain, tensors = _exported_tensors(model)
    variables, ties = plain.state_dict(), dict(_declared_ties(plain))
    changes: dict[str, Any] = {"dtype": np.dtype(plain.dtype)}
    left_out = set(plain._keys_to_ignore_on_save or ())
    if all(variables[key] is variables[source] for key, source in ties.items()):
        left_out |= {key for key, source in ties.items() if key != source}
    elif _can_untie(plain):
        changes["tie_word_embeddings"] = False
    else:
        warnings.warn(
            f"The tied weights of {type(model).__name__} now differ, and its config.json cannot say so. "
            "transformers 5 loads them apart, but other readers may tie them again.",
            stacklevel=3,
        )
    tensors = {key: tensor for key, tensor in tensors.items() if key not in left_out}
    if save_original_format:
        tensors = _under_published_keys(plain, tensors)

    config = _config_values(plain.config, **changes) | {"architectures": [type(model).__name__]}
    config["dtype"] = config["torch_dtype"] = changes["dtype"]  # transformers 4 knows only the second.
    texts = {"config.json": _json_text(config)}
    if hasattr(plain, "generate"):
        texts["generation_config.json"] = _json_text(_stored_generation_options(plain.config))
    name, index_name = (_with_variant(name, variant) for name in _SAFETENSORS_NAMES)
    shards = _in_shards(tensors, limit, name)
    if len(shards) > 1:
        sizes = {"total_parameters": plain.num_parameters(), "total_size": sum(map(_byte_count, tensors.values()))}
        homes = {key: file_name for file_name, part in shards.items() for key in part}
        texts[index_name] = _json_text({"metadata": sizes, "weight_map": homes})
    if jax.process_index() == 0:
        _write_folder(folder, shards, texts, variant)
    else:
        for part in shards.values():
            _gather_for_the_first_host(part)
