"""The options of `generate`: which there are, where their values come from, and which are refused."""

import dataclasses
import inspect
import types
from collections.abc import Container, Mapping
from os import PathLike
from typing import Any, Self

import numpy as np

from maxagent.migration.emitted.support.hf.configs import _pretrained_folder, _read_json


@dataclasses.dataclass(frozen=True)
class _GenerationOptions:
    """The options that `generate` follows, with transformers' defaults. Lists are tuples, so that jit can hash it."""

    max_new_tokens: Any = None
    max_length: Any = None
    min_new_tokens: Any = None
    min_length: int = 0
    bos_token_id: Any = None
    eos_token_id: Any = None
    pad_token_id: Any = None
    decoder_start_token_id: Any = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    num_beams: int = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Any = None
    forced_bos_token_id: Any = None
    forced_eos_token_id: Any = None
    suppress_tokens: Any = None
    begin_suppress_tokens: Any = None
    renormalize_logits: bool = False

    def __post_init__(self) -> None:
        for name, least in _LEAST_COUNTS.items():
            count = getattr(self, name)
            if count is not None and (not isinstance(count, int) or count < least):
                raise ValueError(f"{name} is {count!r}. Give a whole number of at least {least}.")
        if self.do_sample and self.temperature <= 0:
            raise ValueError(f"temperature is {self.temperature}. Give a positive one, or pass do_sample=False.")
        if self.repetition_penalty <= 0:
            raise ValueError(f"repetition_penalty is {self.repetition_penalty}. Give a positive one; 1 has no effect.")
        if self.do_sample and not (0 <= self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise ValueError(f"top_p is {self.top_p} and min_p is {self.min_p}. Both must lie between 0 and 1.")
        if self.early_stopping not in (True, False, "never"):
            raise ValueError(f"early_stopping is {self.early_stopping!r}. Give True, False or 'never'.")
        if not all(isinstance(word, tuple) and word for word in self.bad_words_ids or ()):
            raise ValueError(f"bad_words_ids is {self.bad_words_ids}. Give a list of tokens for each word.")
        if self.num_return_sequences > self.num_beams and (self.num_beams > 1 or not self.do_sample):
            raise ValueError(
                f"num_return_sequences is {self.num_return_sequences}, but num_beams is {self.num_beams}. "
                "Use as many beams, or sample without beams."
            )

    @property
    def ends(self) -> tuple[int, ...]:
        return _token_ids(self.eos_token_id)

    @property
    def candidates_per_beam(self) -> int:
        """How many next tokens a beam must offer, so that one of them does not end the text."""
        return max(2, 1 + len(self.ends)) if self.num_beams > 1 else 1


_LEAST_COUNTS = {
    **dict.fromkeys(("max_new_tokens", "max_length", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size"), 0),
}
_GENERATION_DEFAULTS = {field.name: field.default for field in dataclasses.fields(_GenerationOptions)}
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# transformers' other options, with the values at which they do not change the result. None never does.
_HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"), (1,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), (0,)),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "remove_invalid_values", "token_healing", "low_memory"), (0,)),
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions", "output_hidden_states"), (False,)),
    **dict.fromkeys(("return_dict_in_generate", "return_segments", "return_token_timestamps", "synced_gpus"), (False,)),
    **dict.fromkeys(("use_cache", "disable_compile", "_from_model_config"), (False, True)),
    "condition_on_prev_tokens": (False,),
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window", "offloaded", "offloaded_static"),
}


def _token_ids(value: Any) -> tuple[int, ...]:
    """An option that is None, one token or several, as a tuple."""
    return () if value is None else tuple(np.ravel(value).tolist())


class GenerationConfig(types.SimpleNamespace):
    """Options for `generate`. One that was not set reads as its default."""

    def __getattr__(self, name: str) -> Any:
        return _GENERATION_DEFAULTS[name] if name in _GENERATION_DEFAULTS else object.__getattribute__(self, name)

    @classmethod
    def from_pretrained(cls, source: str | PathLike[str], **overrides: Any) -> Self:
        if (options := _read_json(_pretrained_folder(source, overrides), "generation_config.json")) is None:
            raise FileNotFoundError(f"{source} has no generation_config.json. Use the model's generation_config.")
        return cls(**options | overrides)

    def update(self, **options: Any) -> None:
        vars(self).update(options)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def _options_among(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options in a model's settings, where older checkpoints keep them all."""
    names = {*_GENERATION_DEFAULTS, *_HARMLESS_VALUES} - {"use_cache", "output_attentions", "output_hidden_states"}
    return {name: value for name, value in settings.items() if name in names and value is not None}


def _generation_config_of(config: Any) -> GenerationConfig:
    """A model's options. They start as the special tokens, and whatever else its configuration has a field for."""
    if "_generation" not in vars(config):
        options: dict[str, Any] = {}
        for part in (config.get_text_config(decoder=True), config):
            fields = {name for ancestor in type(part).__mro__ for name in inspect.get_annotations(ancestor)}
            options |= _options_among({name: getattr(part, name, None) for name in (*fields, *_SPECIAL_TOKENS)})
        vars(config)["_generation"] = GenerationConfig(**dict(sorted(options.items())))
    return vars(config)["_generation"]


def _stored_generation_options(config: Any) -> dict[str, Any]:
    """What generation_config.json holds: the configuration's special tokens, and the options that were set."""
    options = {name: getattr(config, name, None) for name in _SPECIAL_TOKENS} | vars(_generation_config_of(config))
    options.pop("_from_model_config", None)  # With it, transformers 4 may put the configuration's values back.
    return {name: value for name, value in options.items() if value is not None}


def _merged_options(
    stored: GenerationConfig, passed: Any, given: Mapping[str, Any], own: Container[str] = ()
) -> dict[str, Any]:
    """The model's options, under a passed configuration's, under the call's. Only this model has those in `own`."""
    options = stored.to_dict() | (passed.to_dict() if passed is not None else {})
    # A checkpoint may hold switches of any name, and its writer's version.
    unknown = [name for name in options if name not in _GENERATION_DEFAULTS and name not in own]
    idle = {"transformers_version", *(name for name in unknown if options[name] is False)}
    return {name: value for name, value in options.items() if name not in idle} | dict(given)


def _checked_options(options: Mapping[str, Any]) -> _GenerationOptions:
    """The options as `generate` follows them. It raises for any other that would change the result."""

    def plain(value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value
        return tuple(map(plain, value)) if isinstance(value, list | tuple) else value

    chosen = {name: plain(value) for name, value in options.items() if value is not None}
    others = chosen.keys() - _GENERATION_DEFAULTS.keys()
    if refused := sorted(name for name in others if chosen[name] not in _HARMLESS_VALUES.get(name, ())):
        raise NotImplementedError(
            f"generate does not support {', '.join(refused)}. Set that to None, in the call or in the model's "
            "generation_config, or write a loop around the model."
        )
    if "top_k" in options:  # None switches it off, which its default does not.
        chosen.setdefault("top_k", 0)
    return _GenerationOptions(**{name: value for name, value in chosen.items() if name not in others})
