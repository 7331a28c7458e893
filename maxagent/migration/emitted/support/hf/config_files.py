"""A configuration as config.json holds it, for transformers 5 and for the serving engines that pin transformers 4."""

import json
import math
from typing import Any

import numpy as np

from maxagent.migration.emitted.support.hf.configs import PreTrainedConfig

_UNSAVED_SETTINGS = (
    "_attn_implementation",
    "_experts_implementation",
    "_generation",
    "_name_or_path",
    "ignore_keys_at_rope_validation",
    "transformers_weights",
)
# A value that no configuration has, by which to see where a keyword ends up.
_MARKER = 0.8125


def _json_text(values: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [plain(item) for item in value]
        if isinstance(value, np.dtype | type):
            return np.dtype(value).name
        if isinstance(value, float) and not math.isfinite(value):
            return {"__float__": json.dumps(value)}
        return plain(value.tolist()) if hasattr(value, "tolist") else value

    return json.dumps(plain(values), indent=2, sort_keys=True) + "\n"


def _config_values(config: PreTrainedConfig, **changes: Any) -> dict[str, Any]:
    """The values to save. `changes` replace those that are set, in the configuration and in all its parts."""
    values = {
        name: _config_values(value, **changes) if isinstance(value, PreTrainedConfig) else value
        for name, value in vars(config).items()
        if name not in _UNSAVED_SETTINGS
    }
    values |= {name: value for name, value in changes.items() if values.get(name) is not None}
    values["model_type"] = config.model_type
    if values.get("rope_parameters"):
        values |= _older_rope_keywords(config, values)
    return values


def _older_rope_keywords(config: Any, values: dict[str, Any]) -> dict[str, Any]:
    """The rotary settings in transformers 4's words. It passes over `rope_parameters`, and would use its defaults.

    Each model has its own words, such as `rotary_emb_base`. They are found among those that its class still reads.
    """
    others = {name: value for name, value in values.items() if name != "rope_parameters"}

    def groups_of(config: Any) -> dict[str, dict[str, Any]]:
        """The settings by type of layer, or under "" if all layers share them."""
        settings = config.rope_parameters
        return {label: group for label, group in settings.items() if isinstance(group, dict)} or {"": settings}

    def groups_from(keywords: dict[str, Any]) -> dict[str, dict[str, Any]]:
        try:
            return groups_of(type(config).from_dict(others | keywords))
        except (TypeError, ValueError, KeyError, AttributeError):  # The class takes no such keyword.
            return {}

    groups, keywords = groups_of(config), {}
    constants = type(config).convert_rope_params_to_dict.__code__.co_consts
    words = {"rope_theta", "partial_rotary_factor", *(word for word in constants if isinstance(word, str))}
    for word in filter(str.isidentifier, words - {"rope_scaling", "rope_parameters"}):
        marked = groups_from({word: _MARKER})
        for label, group in groups.items():
            if names := [name for name in group if marked.get(label, {}).get(name) == _MARKER]:
                keywords[word] = group[names[0]]
    for group in groups.values():
        scaling = {name: value for name, value in group.items() if name not in ("rope_theta", "partial_rotary_factor")}
        if scaling != {"rope_type": config.default_rope_type}:
            keywords["rope_scaling"] = scaling
    # Alone they must say it all, and transformers 5, which reads both spellings, must find the same.
    both = keywords | {"rope_parameters": values["rope_parameters"]}
    return keywords if groups_from(keywords) == groups_from(both) == groups else {}
