"""The configurations of transformers' models."""

import copy
import dataclasses
import inspect
import json
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import jax.numpy as jnp

from maxagent.migration.emitted.support.weights.stored import _located

_CONFIG_CLASSES: dict[str, Any] = {}
_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def _pretrained_folder(source: str | PathLike[str], options: dict[str, Any]) -> Path:
    """The folder with the model's configuration. The options that say where to look leave `options`."""
    subfolder = options.pop("subfolder", None) or ""
    hub_options = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    return _located(source, "config.json", "generation_config.json", subfolder=subfolder, **hub_options)


def _read_json(path: Path, name: str) -> dict[str, Any] | None:
    file = path / name if path.is_dir() else path

    def untagged(entry: dict[str, Any]) -> Any:  # JSON has no infinity.
        return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry

    return json.loads(file.read_text(encoding="utf-8-sig"), object_hook=untagged) if file.exists() else None


def _read_config(source: str | PathLike[str], options: dict[str, Any]) -> dict[str, Any]:
    if (settings := _read_json(_pretrained_folder(source, options), "config.json")) is None:
        raise FileNotFoundError(f"{source} has no config.json. Give the folder that save_pretrained wrote.")
    return settings


class PreTrainedConfig:
    """A configuration, whose fields are its class's annotated names. Any other keyword is an attribute too."""

    model_type: ClassVar[str] = ""
    attribute_map: ClassVar[dict[str, str]] = {}
    sub_configs_defaults: ClassVar[dict[str, Any]] = {}
    default_theta: ClassVar[float] = 10_000.0
    default_rope_type: ClassVar[str] = "default"

    architectures: list[str] | None = None
    dtype: Any = None
    return_dict: bool = True
    output_hidden_states: bool = False
    output_attentions: bool = False
    chunk_size_feed_forward: int = 0
    is_encoder_decoder: bool = False
    problem_type: str | None = None
    id2label: Any = None
    label2id: Any = None

    def __init_subclass__(cls) -> None:
        if vars(cls).get("model_type"):
            _CONFIG_CLASSES.setdefault(cls.model_type, cls)

    def __init__(self, **kwargs: Any) -> None:
        for ancestor in reversed(type(self).__mro__):
            for name, annotation in inspect.get_annotations(ancestor).items():
                if "ClassVar" not in str(annotation) and self.attribute_map.get(name, name) not in vars(self):
                    setattr(self, name, kwargs.pop(name) if name in kwargs else self._default(name))
        self.__post_init__(**kwargs)

    def _default(self, name: str) -> Any:
        default = getattr(type(self), name, None)
        if isinstance(default, dataclasses.Field):
            return default.default if default.default_factory is dataclasses.MISSING else default.default_factory()
        return copy.deepcopy(default)

    def __post_init__(self, **kwargs: Any) -> None:
        for name, spec in self.sub_configs_defaults.items():
            spec = spec if isinstance(spec, SubConfigSpec) else SubConfigSpec(spec)
            setattr(self, name, spec.build(getattr(self, name)))
        older_dtype = kwargs.pop("torch_dtype", None)
        self.dtype = self.dtype or older_dtype
        self.dtype = jnp.dtype(self.dtype) if isinstance(self.dtype, str) else self.dtype
        if self.id2label is None:
            self.num_labels = kwargs.get("num_labels", 2)
        self.id2label = {int(index): label for index, label in self.id2label.items()}
        if hasattr(self, "rope_parameters"):
            kwargs = self.convert_rope_params_to_dict(**kwargs)
        self._name_or_path = ""
        self._attn_implementation = self._experts_implementation = None
        self.update(kwargs)

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__(type(self).attribute_map.get(name, name))

    def __setattr__(self, name: str, value: Any) -> None:
        name = f"_{name}" if name in ("attn_implementation", "experts_implementation", "name_or_path") else name
        if name in ("_attn_implementation", "_experts_implementation") and value is not None:
            for part in vars(self).values():
                if isinstance(part, PreTrainedConfig):
                    setattr(part, name, value)
        super().__setattr__(self.attribute_map.get(name, name), value)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        """A hash of its values, so that jit compiles again after one is changed."""
        return hash(repr([(name, value) for name, value in sorted(vars(self).items()) if "label" not in name]))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    @property
    def name_or_path(self) -> str:
        return str(self._name_or_path)

    @property
    def use_return_dict(self) -> bool:
        return self.return_dict

    @property
    def num_labels(self) -> int:
        return len(self.id2label)

    @num_labels.setter
    def num_labels(self, count: int) -> None:
        if self.id2label is None or len(self.id2label) != count:
            self.id2label = {index: f"LABEL_{index}" for index in range(count)}
            self.label2id = {label: index for index, label in self.id2label.items()}

    @property
    def per_layer_config(self) -> dict[int | str, Self]:
        """The configuration by a layer's index or type. Scaled rotary positions ask for it even if all are alike."""
        if vars(self).get("per_layer_config"):
            raise NotImplementedError(f"{type(self).__name__} sets per_layer_config. Only alike layers are supported.")
        types = [*(getattr(self, "layer_types", None) or ()), *(getattr(self, "_rope_type_labels", None) or ())]
        return dict.fromkeys([*range(getattr(self, "num_hidden_layers", 0)), *types], self)

    @per_layer_config.setter
    def per_layer_config(self, overrides: Any) -> None:
        vars(self)["per_layer_config"] = overrides

    def update(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        values = {
            name: value.to_dict() if isinstance(value, PreTrainedConfig) else value
            for name, value in vars(self).items()
        }
        return copy.deepcopy(values) | {"model_type": self.model_type}

    @classmethod
    def from_dict(cls, values: dict[str, Any], **overrides: Any) -> Self:
        config = cls(**copy.deepcopy(values))
        config.update(overrides)
        return config

    @classmethod
    def from_pretrained(cls, source: str | PathLike[str], **overrides: Any) -> Self:
        values = _read_config(source, overrides)
        parts = (
            part for part in values.values() if isinstance(part, dict) and part.get("model_type") == cls.model_type
        )
        values = values if values.get("model_type") == cls.model_type else next(parts, values)
        return cls.from_dict(values | {"name_or_path": source}, **overrides)

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> "PreTrainedConfig":
        names = []
        if encoder or not decoder:
            names.append("text_encoder")
        if decoder or not encoder:
            names += ["decoder", "generator", "text_config"]
        return next((part for name in names if (part := getattr(self, name, None)) is not None), self)

    def _rope_groups(self) -> list[dict[str, Any]]:
        """The rotary settings, of which each type of layer may have its own."""
        settings = vars(self)["rope_parameters"]
        labels = getattr(self, "_rope_type_labels", None) or getattr(self, "layer_types", None) or ()
        groups = [settings[key] for key in settings if key in labels] or [settings]
        return [group for group in groups if group is not None]

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """Older configurations spell these settings as separate keywords."""
        vars(self)["rope_parameters"] = kwargs.pop("rope_scaling", None) or vars(self).get("rope_parameters") or {}
        given = {name: kwargs.pop(name, None) for name in ("rope_theta", "partial_rotary_factor")}
        for group in self._rope_groups():
            group |= {name: value for name, value in given.items() if value is not None and name not in group}
        self.standardize_rope_params()
        return kwargs

    def standardize_rope_params(self) -> None:
        for group in self._rope_groups():
            kind = group.get("rope_type", group.get("type", "default"))
            group["rope_type"] = self.default_rope_type if kind == "default" else kind
            group.setdefault("rope_theta", getattr(self, "rope_theta", self.default_theta))
            if (share := getattr(self, "partial_rotary_factor", None)) is not None:
                group.setdefault("partial_rotary_factor", share)
            if kind in ("llama3", "yarn", "longrope"):
                name = "original_max_position_embeddings"
                group[name] = getattr(self, name, None) or group.get(name) or vars(self)["max_position_embeddings"]

    def validate_rope(self) -> None:
        """Configurations that PyTorch accepted are not checked again."""

    validate_architecture = validate_layer_type = validate_rope


def as_validated_field(validator: Any) -> Any:
    """A stand-in for transformers' validated fields, which keeps only the field's default."""
    return lambda **options: dataclasses.field(**options)


class AutoConfig:
    """Chooses among the configurations that were migrated."""

    @staticmethod
    def for_model(model_type: str, **kwargs: Any) -> Any:
        if model_type not in _CONFIG_CLASSES:
            raise ValueError(
                f"No {model_type} model was migrated. Add an example that builds one, and migrate again. "
                f"The migrated types are: {', '.join(sorted(_CONFIG_CLASSES))}."
            )
        return _CONFIG_CLASSES[model_type](**kwargs)

    @staticmethod
    def from_pretrained(source: str | PathLike[str], **overrides: Any) -> Any:
        config = AutoConfig.for_model(**_read_config(source, overrides), name_or_path=source)
        config.update(overrides)
        return config

    @staticmethod
    def register(model_type: str, config: type, exist_ok: bool = False) -> None:
        _CONFIG_CLASSES[model_type] = config


@dataclasses.dataclass
class SubConfigSpec:
    """How to build a configuration that is part of another."""

    config_class: Any
    model_type: str | None = None
    init_kwargs: dict[str, Any] | None = None
    optional: bool = False

    def build(self, given: Any) -> Any:
        if isinstance(given, PreTrainedConfig) or (given is None and self.optional):
            return given
        values = copy.deepcopy((self.init_kwargs or {}) if given is None else given)
        if self.config_class is AutoConfig:
            return AutoConfig.for_model(**{"model_type": self.model_type, **values})
        return self.config_class(**values)
