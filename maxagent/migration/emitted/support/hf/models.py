"""The base class of transformers' models."""

import copy
import inspect
import numbers
import re
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.migration.emitted.support.hf.attention import ALL_ATTENTION_FUNCTIONS
from maxagent.migration.emitted.support.hf.checkpoints import (
    _adapted_checkpoint,
    _published_tensors,
    _untie_what_differs,
)
from maxagent.migration.emitted.support.hf.configs import (
    _HUB_OPTIONS,
    AutoConfig,
    PreTrainedConfig,
    _pretrained_folder,
    _read_json,
)
from maxagent.migration.emitted.support.hf.generation_options import GenerationConfig, _options_among
from maxagent.migration.emitted.support.hf.losses import _loss_for
from maxagent.migration.emitted.support.hf.publishing import _save_pretrained
from maxagent.migration.emitted.support.hf.recomputation import _set_recomputation
from maxagent.migration.emitted.support.hf.vocabulary import _resize_vocabulary
from maxagent.migration.emitted.support.module import Module, make_rngs
from maxagent.migration.emitted.support.nn.initialisers import init_constant, init_normal, init_xavier_uniform
from maxagent.migration.emitted.support.nn.parametrizations import _IS_INITIALISING
from maxagent.migration.emitted.support.weights.loading import Shardings, load_state_dict

_MODEL_CLASSES: dict[str, Any] = {}
# Where PyTorch puts a model and how it fetches one.
_LOADING_OPTIONS = ("device_map", "low_cpu_mem_usage", "trust_remote_code", "weights_only")
_DRAWN_LAYERS = frozenset({"Linear", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "Embedding"})


class PreTrainedModel(Module):
    """The base of transformers' models: their initialisation, tied weights, loading and saving."""

    config_class: ClassVar[Any] = None
    base_model_prefix = ""
    main_input_name = "input_ids"
    supports_gradient_checkpointing = False
    gradient_checkpointing = False
    _supports_sdpa = False
    _input_embed_layer = "embed_tokens"
    _tied_weights_keys: Any = None
    _can_record_outputs: Any = None
    _keys_to_ignore_on_load_unexpected: Any = None
    _keys_to_ignore_on_save: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("transformers_jax."):
            _MODEL_CLASSES[cls.__name__] = cls
        annotated = inspect.get_annotations(cls).get("config")
        if "config_class" not in vars(cls) and isinstance(annotated, type):
            cls.config_class = annotated

    def __init__(self, config: Any, *args: Any, rngs: nnx.Rngs | None = None, **kwargs: Any) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"{type(self).__name__} takes a migrated configuration, not {type(config).__module__}'s.")
        self.config = config
        # Not through setattr, which would hand the choice down to parts that may not support it.
        vars(config)["_attn_implementation"] = self._check_and_adjust_attn_implementation(config._attn_implementation)

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if attn_implementation in ("eager", *ALL_ATTENTION_FUNCTIONS):
            return str(attn_implementation)
        return "sdpa" if self._supports_sdpa and not self.config.output_attentions else "eager"

    def post_init(self, *, rngs: nnx.Rngs | None = None) -> None:
        self._initialise_parts(self, make_rngs(rngs))
        self.tie_weights()
        if self.supports_gradient_checkpointing and vars(self.config).pop("gradient_checkpointing", False):
            self.gradient_checkpointing_enable()

    init_weights = post_init

    def _initialise_parts(self, module: Any, rngs: nnx.Rngs) -> None:
        """Initialise each part only once, so that a new head can join trained weights."""
        for child in module.children():
            (child if isinstance(child, PreTrainedModel) else self)._initialise_parts(child, rngs)
        if not vars(module).get("_is_initialised"):
            earlier = _IS_INITIALISING.set(True)
            try:
                self._init_weights(module, rngs=rngs)
            finally:
                _IS_INITIALISING.reset(earlier)
            module._is_initialised = True

    def _init_weights(self, module: Any, *, rngs: nnx.Rngs | None = None) -> None:
        names = ("initializer_range", "init_std", "initializer_factor")
        configs = self.config, self.config.get_text_config()
        std = (
            next((getattr(config, name) for config in configs for name in names if hasattr(config, name)), None) or 0.02
        )
        kinds = {cls.__name__ for cls in type(module).__mro__}
        weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
        if kinds & _DRAWN_LAYERS:
            init_normal(weight, 0.0, std, rngs=rngs)
            if getattr(module, "padding_idx", None) is not None:
                module.weight[module.padding_idx] = 0
        elif "LSTM" in kinds:
            for name, parameter in module.named_parameters():
                if "weight" in name:
                    init_xavier_uniform(parameter, rngs=rngs)
                else:
                    init_constant(parameter, 0)
        elif not re.search("LayerNorm|RMSNorm|GroupNorm|BatchNorm", type(module).__name__):
            return
        elif weight is not None:
            init_constant(weight, 1)
        if isinstance(bias, nnx.Variable):
            init_constant(bias, 0)

    def _tied_pairs(self) -> list[tuple[str, str]]:
        """Each key that the configuration ties, with the key whose weight it shares."""
        if not getattr(self.config, "tie_word_embeddings", False):
            return []
        keys, pairs = sorted(self.state_dict()), []
        for target, source in (self._tied_weights_keys or {}).items():
            sources = [key for key in keys if re.match(source, key)]
            targets = [key for key in keys if re.match(target, key)]
            pairs += [(key, sources[index % len(sources)]) for index, key in enumerate(targets)]
        return pairs

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        modules, variables = dict(self._walk()), self.state_dict()
        for key, source in self._tied_pairs():
            path, _, name = key.rpartition(".")
            variables[key] = variables[source]
            setattr(modules[path], name, variables[key])

    @classmethod
    def _from_config(cls, config: Any, *, rngs: nnx.Rngs | None = None, **kwargs: Any) -> Self:
        dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or config.dtype
        config.update({name: kwargs.pop(name) for name in list(kwargs) if name.endswith("_implementation")})
        model = cls(config, **kwargs, rngs=rngs)
        for parameter in model.parameters():
            if dtype is not None and jnp.issubdtype(parameter.dtype, jnp.floating):
                parameter.set_value(parameter[...].astype(dtype))
        return model

    @classmethod
    def from_pretrained(
        cls,
        source: str | PathLike[str],
        *,
        config: Any = None,
        dtype: Any = None,
        shardings: Shardings = None,
        rngs: nnx.Rngs | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a folder or a Hugging Face name, in eval mode and by default in its own dtype."""
        where = {name: kwargs[name] for name in (*_HUB_OPTIONS, "subfolder") if kwargs.get(name)}
        where |= {name: kwargs.pop(name, None) for name in ("variant", "use_safetensors")}
        folder = _pretrained_folder(source, kwargs)
        if isinstance(config, PreTrainedConfig):
            config = copy.deepcopy(config)
        else:
            config = cls.config_class.from_pretrained(config or folder, name_or_path=source)
        ignores_sizes = kwargs.pop("ignore_mismatched_sizes", False)
        dtype = dtype or kwargs.pop("torch_dtype", None)
        config.dtype = config.dtype if dtype in (None, "auto") else jnp.dtype(dtype)
        config.update({name: kwargs.pop(name) for name in list(kwargs) if hasattr(config, name)})
        kwargs = {name: value for name, value in kwargs.items() if name not in _LOADING_OPTIONS}
        model = nnx.eval_shape(lambda: cls._from_config(config, **kwargs, rngs=nnx.Rngs(0)))
        stored = _published_tensors(source, file=getattr(config, "transformers_weights", None), **where)
        stored, wanted = model.adapt_checkpoint(stored), model.state_dict()
        if ignores_sizes:
            stored = {
                key: tensor for key, tensor in stored.items() if key not in wanted or tensor.shape == wanted[key].shape
            }
        _untie_what_differs(model, stored)
        if missing := load_state_dict(model, stored, strict=False, shardings=shardings, rngs=rngs).missing_keys:
            warnings.warn(f"{source} lacks these weights, which start afresh: {', '.join(missing)}", stacklevel=2)
        if hasattr(model, "generate"):
            options = _read_json(folder, "generation_config.json")
            if options is None:
                options = model.generation_config.to_dict() | _options_among(vars(config))
            model.generation_config = GenerationConfig(**options)
        return model.eval()

    def save_pretrained(
        self,
        save_directory: str | PathLike[str],
        *,
        max_shard_size: int | str = "50GB",
        variant: str | None = None,
        save_original_format: bool = True,
        safe_serialization: bool = True,
    ) -> None:
        """Write a folder that transformers and serving engines load, with qwix's LoRA adapters merged.

        As in transformers 5, the weights are always safetensors. With several hosts, all must call this.
        """
        _save_pretrained(self, Path(save_directory), max_shard_size, variant, save_original_format)

    def adapt_checkpoint(self, stored: dict[str, Any]) -> dict[str, Any]:
        return _adapted_checkpoint(self, stored)

    @property
    def base_model(self) -> Any:
        return getattr(self, self.base_model_prefix, self)

    @property
    def name_or_path(self) -> str:
        return self.config.name_or_path

    @property
    def dtype(self) -> Any:
        return next(parameter.dtype for parameter in self.parameters() if jnp.issubdtype(parameter.dtype, jnp.floating))

    @property
    def device(self) -> Any:
        return jax.devices()[0]

    @property
    def loss_function(self) -> Any:
        return _loss_for(type(self).__name__)

    def num_parameters(self) -> int:
        return sum(parameter.size for parameter in self.parameters())

    def _holder_of_embeddings(self) -> Any:
        """The module that has the input embeddings as a member, if it is this one or near it."""
        holders = self, getattr(self, "embeddings", None), getattr(self, "model", None)
        return next((holder for holder in holders if getattr(holder, self._input_embed_layer, None) is not None), None)

    def _model_with_embeddings(self) -> Any:
        if (inner := getattr(self, "language_model", self.base_model)) is self:
            raise NotImplementedError(f"{type(self).__name__} has no {self._input_embed_layer}.")
        return inner

    def get_input_embeddings(self) -> Any:
        if (holder := self._holder_of_embeddings()) is None:
            return self._model_with_embeddings().get_input_embeddings()
        return getattr(holder, self._input_embed_layer)

    def set_input_embeddings(self, value: Any) -> None:
        if (holder := self._holder_of_embeddings()) is None:
            self._model_with_embeddings().set_input_embeddings(value)
        else:
            setattr(holder, self._input_embed_layer, value)

    def get_output_embeddings(self) -> Any:
        return getattr(self, "lm_head", None)

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        old = self.get_output_embeddings()
        if old is None:
            raise NotImplementedError(f"{type(self).__name__} has no output embeddings.")
        if old is not new_embeddings:
            self.lm_head = new_embeddings

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> Any:
        """Cut or grow the embeddings and the head. New rows lie near the old rows' mean, or are freshly initialised."""
        for name, count in {"new_num_tokens": new_num_tokens, "pad_to_multiple_of": pad_to_multiple_of}.items():
            if count is not None and (not isinstance(count, numbers.Integral) or int(count) < 1):
                raise ValueError(f"{name} is {count!r}. Give a positive whole number.")
        if new_num_tokens or pad_to_multiple_of:
            size = int(new_num_tokens or self.get_input_embeddings().weight.shape[0])
            _resize_vocabulary(self, size + -size % (pad_to_multiple_of or 1), mean_resizing, make_rngs(rngs))
        return self.get_input_embeddings()

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: Any = None, every_n_layers: int = 1, offload: bool = False
    ) -> None:
        """In train mode, compute each layer's activations again in the backward pass, instead of keeping them."""
        if not self.supports_gradient_checkpointing:
            raise ValueError(f"{type(self).__name__} does not support gradient checkpointing.")
        if every_n_layers < 1:
            raise ValueError(f"every_n_layers is {every_n_layers}. Give at least 1.")
        refused = {*(activation_checkpointing_kwargs or ()), *(["offload"] if offload else [])}
        if refused := refused - {"use_reentrant", "preserve_rng_state"}:
            raise NotImplementedError(f"Checkpointing does not support {', '.join(sorted(refused))}. Leave that out.")
        _set_recomputation(self, True, every_n_layers)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: Any = None, **options: Any) -> None:
        self.activation_checkpointing_enable(gradient_checkpointing_kwargs, **options)

    def activation_checkpointing_disable(self) -> None:
        _set_recomputation(self, False)

    gradient_checkpointing_disable = activation_checkpointing_disable

    @property
    def is_activation_checkpointing(self) -> bool:
        return any(getattr(module, "gradient_checkpointing", False) for module in self.modules())

    is_gradient_checkpointing = is_activation_checkpointing

    def enable_input_require_grads(self) -> None:
        """Do nothing: in JAX, gradients pass through a frozen embedding's output anyway."""

    def get_encoder(self) -> Any:
        return getattr(self, "encoder", None) or getattr(self.base_model, "encoder", self)

    def get_decoder(self) -> Any:
        return getattr(self, "decoder", None) or getattr(self.base_model, "decoder", self.base_model)

    def warn_if_padding_and_no_attention_mask(self, input_ids: Any, attention_mask: Any) -> None:
        """Do nothing: that warning reads the tokens, which jit does not allow."""


class AutoModelClass:
    """Stands for `AutoModel` and its like. `names` gives the class for each model type that was migrated."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def _class_for(self, config: Any) -> Any:
        if config.model_type not in self._names:
            raise ValueError(
                f"No such {config.model_type} model was migrated. Add an example, and migrate again. "
                f"The migrated types are: {', '.join(sorted(self._names))}."
            )
        chosen = self._names[config.model_type]
        return _MODEL_CLASSES.get(chosen, chosen)

    def register(self, config_class: Any, model_class: type, exist_ok: bool = False) -> None:
        self._names[config_class.model_type] = model_class

    def from_config(self, config: Any, **kwargs: Any) -> Any:
        return self._class_for(config)._from_config(config, **kwargs)

    def from_pretrained(self, source: str | PathLike[str], *, config: Any = None, **kwargs: Any) -> Any:
        if not isinstance(config, PreTrainedConfig):
            config = AutoConfig.from_pretrained(config or _pretrained_folder(source, dict(kwargs)), name_or_path=source)
        return self._class_for(config).from_pretrained(source, config=config, **kwargs)
