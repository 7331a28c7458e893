"""Whisper, Wav2Vec2 and Mamba against transformers, in a repository that names them only in its examples."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from command import maxagent_json
from parity import support

from maxagent.migration.emitted.parity_kit import trees

SETTINGS = """
MAMBA = dict(vocab_size=40, hidden_size=8, state_size=4, num_hidden_layers=1, initializer_range=0.5)
WHISPER = dict(
    vocab_size=40, d_model=8, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2,
    encoder_ffn_dim=6, decoder_ffn_dim=6, init_std=0.7, num_mel_bins=4, max_source_positions=10, max_target_positions=12,
    pad_token_id=20, eos_token_id=20, bos_token_id=20, decoder_start_token_id=21, begin_suppress_tokens=[7, 20],
)
WAV2VEC2 = dict(
    vocab_size=12, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=6, conv_dim=(4,),
    conv_stride=(3,), conv_kernel=(5,), num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2,
)
"""
EXAMPLES = """import torch
from settings import MAMBA, WAV2VEC2, WHISPER
from transformers import AutoConfig, AutoModelForCausalLM, Wav2Vec2Config, Wav2Vec2ForCTC, WhisperConfig, WhisperForConditionalGeneration

def examples():
    ids = torch.randint(1, 12, (2, 5))
    yield AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba", **MAMBA)), (ids,), {}
    yield WhisperForConditionalGeneration(WhisperConfig(**WHISPER)), (torch.randn(2, 4, 20),), dict(labels=ids)
    yield Wav2Vec2ForCTC(Wav2Vec2Config(**WAV2VEC2)), (torch.randn(2, 60),), dict(labels=ids)
"""
# Both sides run this, with their own `library`, `array` and `jit`.
USE = """
draws = np.random.default_rng(0)
ids, mask = array([[5, 9, 3, 7, 2], [0, 0, 8, 4, 6]]), array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
mamba = library.AutoModelForCausalLM.from_pretrained(f"{folder}/mamba")
whisper = library.AutoModelForSpeechSeq2Seq.from_pretrained(f"{folder}/whisper")
wav2vec2 = library.AutoModelForCTC.from_pretrained(f"{folder}/wav2vec2")
long, heard = array(draws.normal(size=(2, 4, 50)).astype("float32")), array((np.arange(50) < [[50], [33]]) * 1)
results = dict(
    beams=mamba.generate(ids, attention_mask=mask, max_new_tokens=6, num_beams=2),
    timed=whisper.generate(long, attention_mask=heard, return_timestamps=True, language=["French", "en"]),
    loss=jit(lambda model, sound, labels: model(sound, labels=labels).loss)(
        wav2vec2, long[:, 0], array([[3, 3, 5, 1], [4, -100, 0, 2]])
    ),
)
"""
IN_JAX = f"""
import sys
sys.modules["torch"] = sys.modules["transformers"] = sys.modules["maxagent"] = None
import jax.numpy as jnp, numpy as np, pytest, transformers_jax as library
from flax import nnx
folder, array, jit = "..", jnp.array, nnx.jit
{USE}
np.savez("../actual.npz", **results)
with pytest.raises(NotImplementedError, match="no_speech_threshold"):
    whisper.generate(long[..., :20], no_speech_threshold=0.6)
with pytest.raises(ValueError, match="'en', 'fr'"):
    whisper.generate(long[..., :20], language="german")
with pytest.raises(ValueError, match="Label values"):
    wav2vec2(long[:, 0], labels=ids + 12)
"""
SPEECH_TOKENS = {
    "_from_model_config": False,
    "lang_to_id": {"<|en|>": 22, "<|fr|>": 23},
    "task_to_id": {"translate": 24, "transcribe": 25},
    "no_timestamps_token_id": 27,
    "max_initial_timestamp_index": 3,
    "suppress_tokens": [21, 22, 23, 24, 25, 26, 39],
    "max_length": 12,
}


@torch.no_grad()
def in_transformers(folder):
    torch.manual_seed(0)
    exec(SETTINGS, names := {"library": transformers, "array": torch.tensor, "jit": lambda function: function})
    for name in ("MambaForCausalLM", "WhisperForConditionalGeneration", "Wav2Vec2ForCTC"):
        cls, kind = getattr(transformers, name), name.partition("For")[0].lower()
        model = cls(cls.config_class(**names[kind.upper()]))
        if kind == "whisper":
            vars(model.generation_config).update(SPEECH_TOKENS)
        model.save_pretrained(folder / kind)
    exec(USE, names := names | {"np": np, "folder": folder})
    return names["results"]


def test_migrated_models_give_transformers_tokens_and_loss(tmp_path):
    (source := tmp_path / "src").mkdir()
    (source / "settings.py").write_text(SETTINGS)
    (tmp_path / "examples.py").write_text(EXAMPLES)
    options = "--examples", "examples.py", "--include", "transformers", "--no-verify"
    maxagent_json("migrate", source, *options, cwd=tmp_path)
    expected = in_transformers(tmp_path)
    subprocess.run([sys.executable, "-c", IN_JAX], cwd=tmp_path / "src_jax", check=True)
    actual = np.load(tmp_path / "actual.npz")
    for name, wanted in expected.items():
        assert actual[name] == pytest.approx(wanted.numpy(), rel=1e-5), name
    assert expected["timed"].shape[1] > 12 and (expected["timed"] < 20).any()  # It took several windows.


@pytest.mark.parametrize("lengths", [(1, 1, 5), (6, 2)])
def test_a_cache_keeps_transformers_states_and_verification_sees_them(lengths):
    ours = support.DynamicCache()
    theirs = transformers.DynamicCache(config=transformers.MambaConfig(num_hidden_layers=1))
    for length in lengths:
        inputs = torch.randn(2, 3, length)
        for cache, array in ((theirs, inputs), (ours, inputs.numpy())):
            cache.update_conv_state(array, 0, conv_kernel_size=4)
            cache.update_recurrent_state(array.sum(-1), 0)
        seen = [dict(trees.leaves(cache, lambda leaf: hasattr(leaf, "shape"), "")) for cache in (ours, theirs)]
        assert list(seen[0]) == list(seen[1]) == [".layers[0].conv_states[0]", ".layers[0].recurrent_states[0]"]
        for label, state in seen[1].items():
            np.testing.assert_allclose(seen[0][label], state, atol=1e-6)
    assert ours.get_seq_length() == sum(lengths)
