"""The options of `generate` against transformers', on a model that is small enough to write in both frameworks."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

from maxagent.migration.emitted.support.hf.configs import PreTrainedConfig
from maxagent.migration.emitted.support.hf.generation import GenerationMixin, UntranslatedGenerationMixin
from maxagent.migration.emitted.support.hf.generation_options import GenerationConfig
from maxagent.migration.emitted.support.hf.models import PreTrainedModel

TOKENS, START, NEW = 9, 4, 7
DRAWS = np.random.default_rng(0)
# The logits are a sum over the whole text, so that a beam with another's cache goes wrong.
BY_PLACE, BY_LAST = (DRAWS.normal(0, 0.7, (*shape, TOKENS)).astype("float32") for shape in [(30, TOKENS), (TOKENS,)])
MASK = (np.arange(START) >= DRAWS.integers(0, 3, (24, 1))).astype(int)
PROMPTS = DRAWS.integers(1, TOKENS, MASK.shape) * MASK


class Original(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self):
        super().__init__(transformers.PreTrainedConfig(vocab_size=TOKENS))
        self.by_place = torch.nn.Parameter(torch.from_numpy(BY_PLACE))

    def forward(self, input_ids, attention_mask=None, position_ids=None, **options):
        terms = self.by_place[position_ids, input_ids] * (1 if attention_mask is None else attention_mask[..., None])
        logits = terms.sum(1, keepdim=True) + torch.from_numpy(BY_LAST)[input_ids[:, -1:]]
        return transformers.modeling_outputs.CausalLMOutput(logits=logits)


class Migrated(PreTrainedModel, GenerationMixin):
    traces = 0

    def __call__(self, input_ids, attention_mask, position_ids, cache, **options):
        Migrated.traces += 1
        terms = jnp.asarray(BY_PLACE).at[position_ids, input_ids].get(mode="fill")
        held, _ = cache.update(terms, terms, 0)
        total = (held * attention_mask[..., None]).sum(1, keepdims=True)
        logits = total + jnp.asarray(BY_LAST)[input_ids[:, -1:]]
        return types.SimpleNamespace(logits=logits + getattr(self.config, "bias_of_zero", 0) * (np.arange(TOKENS) == 0))


def generated(prompts=PROMPTS, **options):
    return Migrated(PreTrainedConfig()).generate(prompts, **{"max_new_tokens": NEW} | options)


def expected(prompts=PROMPTS, **options):
    options = {"max_new_tokens": NEW, "use_cache": False} | options
    options = {name: torch.tensor(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}
    return Original().generate(torch.tensor(prompts), **options).numpy()


@pytest.mark.parametrize(
    "options",
    [
        {
            "eos_token_id": [3, 5],
            "pad_token_id": 0,
            "repetition_penalty": 1.7,
            "min_new_tokens": 2,
            "bad_words_ids": [[3], [1, 2], [4, 4, 6], [7]],
        },
        {
            "eos_token_id": 3,
            "no_repeat_ngram_size": 2,
            "min_length": 7,
            "begin_suppress_tokens": [1, 2],
            "suppress_tokens": [6],
            "forced_eos_token_id": 8,
        },
        {"num_beams": 3, "eos_token_id": 3, "pad_token_id": 0, "num_return_sequences": 3},
        {
            "num_beams": 3,
            "eos_token_id": [3, 5],
            "pad_token_id": 1,
            "early_stopping": True,
            "length_penalty": 2.0,
            "no_repeat_ngram_size": 3,
        },
        {
            "num_beams": 3,
            "eos_token_id": 3,
            "early_stopping": "never",
            "length_penalty": 1.5,
            "forced_eos_token_id": 3,
            "num_return_sequences": 2,
        },
        {
            "num_beams": 3,
            "eos_token_id": 3,
            "length_penalty": -1.0,
            "repetition_penalty": 1.3,
            "renormalize_logits": True,
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_tokens_are_transformers(options):
    assert generated(attention_mask=MASK, **options).tolist() == expected(attention_mask=MASK, **options).tolist()


@pytest.mark.parametrize("options", [{"top_k": 5, "top_p": 0.9, "min_p": 0.1}, {"num_beams": 2, "top_k": None}])
def test_samples_are_distributed_as_transformers(options):
    prompts, options = PROMPTS[:1].repeat(4000, 0), dict(options, do_sample=True, temperature=2.5, max_new_tokens=2)
    torch.manual_seed(0)
    texts = generated(prompts, **options, rngs=nnx.Rngs(0)), expected(prompts, **options)
    ours, theirs = (np.bincount(text[:, -2] * TOKENS + text[:, -1], minlength=TOKENS**2) for text in texts)
    assert (np.abs(ours - theirs) <= 4 * np.sqrt(ours + theirs)).all()
    assert (ours > 50).sum() > 3


def test_more_tokens_compile_nothing_more(caplog):
    def compilations(count):
        caplog.clear()
        with jax.log_compiles():
            assert generated(PROMPTS[:1], max_new_tokens=count).shape == (1, START + count)
        return sum("Finished XLA compilation" in message for message in caplog.messages)

    compilations(2)
    Migrated.traces = 0
    assert 0 < compilations(25) <= compilations(3)
    assert (Migrated.traces, compilations(25)) == (4, 0)


def test_a_changed_configuration_takes_effect():
    model = Migrated(PreTrainedConfig(bias_of_zero=-99))
    model.sizes = [1, 2]  # It cannot be hashed.
    assert model.generate(PROMPTS, max_new_tokens=1)[:, -1].all()
    model.config.bias_of_zero = 99
    assert not model.generate(PROMPTS, max_new_tokens=1)[:, -1].any()


def test_a_call_goes_before_a_passed_configuration_and_that_before_the_models():
    model = Migrated(PreTrainedConfig(eos_token_id=[3, 5], pad_token_id=0))
    model.generation_config.update(max_new_tokens=2, typical_p=1.0, a_switch_of_its_own=False, num_beams=5)
    passed = GenerationConfig(max_new_tokens=NEW, num_beams=2)
    tokens = model.generate(input_ids=PROMPTS, generation_config=passed, num_beams=1, top_p=None, streamer=None)
    assert tokens.tolist() == expected(eos_token_id=[3, 5], pad_token_id=0).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"num_beam_groups": 2},
        {"guidance_scale": 0},
        {"do_smaple": False},
        {"return_dict_in_generate": True},
        {"cache_implementation": "quantized"},
        {"inputs_embeds": np.zeros((2, 2))},
        {"decoder_input_ids": PROMPTS},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_unsupported_option_is_refused_by_name(options):
    with pytest.raises(NotImplementedError, match=f"does not support {next(iter(options))}"):
        generated(**options)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"max_new_tokens": None, "max_length": START}, "Pass max_new_tokens"),
        ({"num_beams": 2, "num_return_sequences": 3}, "as many beams"),
        ({"do_sample": True, "temperature": 0}, "do_sample=False"),
        ({"early_stopping": "always"}, "'never'"),
        ({"bad_words_ids": [3]}, "list of tokens"),
        ({"forced_eos_token_id": TOKENS}, "only 9"),
        ({"prompts": PROMPTS[0]}, r"\[batch, length\]"),
        ({"prompts": None}, "Pass input_ids"),
        ({"attention_mask": MASK[:1]}, "attention mask"),
        ({"prompts": np.ones((1, 30), int)}, "after 31 tokens are NaN"),
    ],
)
def test_bad_input_is_refused(options, phrase):
    with pytest.raises(ValueError, match=phrase):
        generated(**options)


def test_a_model_that_would_generate_wrongly_is_refused():
    class Forgetful(Migrated):
        def __call__(self, input_ids, **options):
            return types.SimpleNamespace(logits=jnp.asarray(BY_LAST)[input_ids])

    class Peculiar(UntranslatedGenerationMixin, Migrated):
        pass

    for model, phrase in ((Forgetful, "common cache"), (Peculiar, "generate of its own")):
        with pytest.raises(NotImplementedError, match=phrase):
            model(PreTrainedConfig()).generate(PROMPTS)
