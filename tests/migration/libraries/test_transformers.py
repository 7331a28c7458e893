"""Models of the installed transformers, with checkpoints that it saved and checkpoints that it must load."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from command import maxagent_json
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

MODEL = """import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, BertConfig, BertForMaskedLM, BertModel, MixtralConfig

SIZES = dict(vocab_size=64, hidden_size=24, intermediate_size=20, num_hidden_layers=1, num_attention_heads=4, initializer_range=0.2)


def mixtral():
    options = dict(num_key_value_heads=2, num_local_experts=3, sliding_window=5, tie_word_embeddings=True, pad_token_id=0, rope_theta=300.0)
    return AutoModelForCausalLM.from_config(MixtralConfig(**SIZES, **options))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = BertModel(BertConfig(**SIZES, attn_implementation="eager"))
        self.head = nn.Linear(24, 3)

    def forward(self, ids, mask):
        output = self.encoder(ids, attention_mask=mask, output_hidden_states=True, output_attentions=True)
        return self.head(output[0]), output.hidden_states, output["attentions"]
"""
EXAMPLES = """import torch
from model import Tagger, mixtral

def examples():
    ids, mask = torch.randint(1, 64, (2, 7)), torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
    yield mixtral(), (ids,), dict(attention_mask=mask, labels=ids, output_router_logits=True)
    yield Tagger(), (ids, mask), {}
"""
IN_PYTORCH = """
import numpy as np, torch
from model import *
torch.manual_seed(0)
torch.set_grad_enabled(False)
decoder, encoder = mixtral().eval(), BertForMaskedLM(BertConfig(**SIZES)).eval()
decoder.save_pretrained("../mixtral", max_shard_size="10KB")
encoder.save_pretrained("../bert")
apart = AutoModelForCausalLM.from_pretrained("../mixtral")
apart.lm_head.weight = nn.Parameter(torch.randn(64, 24))
apart.generation_config.max_time = 2.0
apart.save_pretrained("../more/apart")
ids = torch.tensor([[5, 9, 3, 7], [0, 0, 8, 4]])
positions = torch.tensor([[0, 1, 0, 1]])

@torch.enable_grad()
def gradients():
    decoder.train()(ids, labels=ids, output_router_logits=True).loss.backward()
    return {"gradient": decoder.eval().model.layers[0].mlp.gate.weight.grad}

np.savez(
    "../expected.npz",
    tokens=decoder.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=4, do_sample=False, repetition_penalty=1.5),
    apart=apart(ids).logits,
    whole=decoder(ids).logits,
    packed=decoder(ids, position_ids=positions, use_cache=False).logits,
    encoded=encoder.bert(ids).last_hidden_state,
    **gradients(),
    resized=(decoder.resize_token_embeddings(65, 8), decoder(ids + 60).logits)[1],
)
"""
IN_JAX = """
import sys
sys.modules["torch"] = sys.modules["maxagent"] = None
import jax.numpy as jnp, numpy as np, pytest, qwix
from flax import nnx
from model import *
from transformers_jax import StaticCache
ids, call = jnp.array([[5, 9, 3, 7], [0, 0, 8, 4]]), nnx.jit(lambda model, ids, cache: model(ids, past_key_values=cache))
decoder = AutoModelForCausalLM.from_pretrained("../mixtral")
with pytest.warns(UserWarning, match="pooler.dense.weight"):
    encoder = BertModel.from_pretrained("../bert")

def in_steps(cache):
    first = call(decoder, ids[:, :3], cache)
    second = call(decoder, ids[:, 3:], first.past_key_values)
    return jnp.concatenate([first.logits, second.logits], 1), second.cache

fixed, full = in_steps(StaticCache(max_cache_len=4))
assert jnp.isnan(call(decoder, ids[:, 3:], full).logits).all()
with pytest.raises(ValueError, match="Raise max_cache_len"):
    decoder(ids, cache=StaticCache(max_cache_len=3))
apart = AutoModelForCausalLM.from_pretrained("../more", subfolder="apart", config=decoder.config, dtype="float32")
assert decoder.config.tie_word_embeddings and decoder.lm_head.weight is decoder.get_input_embeddings().weight
with pytest.raises(NotImplementedError, match="max_time"):
    apart.generate(ids)
apart.generation_config.max_time, apart.generation_config.eos_token_id = None, 0
endless = dict(max_new_tokens=4, eos_token_id=None)  # Token 0 still ends texts, so in a prompt it is no padding.
assert (apart.generate(ids, **endless) == apart.generate(ids, jnp.ones_like(ids), **endless)).all()
decoder.post_init()  # It must leave loaded weights alone.
decoder.save_pretrained("../saved again", max_shard_size="10KB")
provider = qwix.LoraProvider(module_path=".*q_proj|lm_head", rank=2, alpha=6)
adapted = nnx.jit(lambda model: qwix.apply_lora_to_model(model, provider, ids, rngs=nnx.Rngs(0)))(decoder)
for key, variable in adapted.state_dict().items():
    if key.endswith("lora_b"):
        variable.set_value(jnp.asarray(np.random.default_rng(0).normal(0, 0.1, variable.shape), "float32"))
adapted.save_pretrained("../merged")
options = dict(max_new_tokens=4, repetition_penalty=1.5)
tuned = AutoModelForCausalLM.from_pretrained("../mixtral").train()
tuned.gradient_checkpointing_enable({"use_reentrant": False})
# The router's logits, which add to the loss, are recorded inside the layer that is computed again.
step = nnx.jit(nnx.grad(lambda model: model(ids, labels=ids, output_router_logits=True).loss))
assert tuned.is_gradient_checkpointing and "optimization_barrier" in step.lower(tuned).as_text()  # It is remat's.
gradient = step(tuned)["model"]["layers"]
with pytest.raises(NotImplementedError, match="offload"):
    tuned.gradient_checkpointing_enable(offload=True)
assert tuned.resize_token_embeddings(65, 8, rngs=nnx.Rngs(0)).weight is tuned.lm_head.weight
assert tuned.config.vocab_size == tuned.lm_head.out_features == 72
np.savez(
    "../actual.npz",
    adapted=call(adapted, ids, None).logits,
    tokens=decoder.generate(ids, **options),
    gradient=next(iter(gradient.values()))["mlp"]["gate"]["weight"][...],
    resized=call(tuned, ids + 60, StaticCache(max_cache_len=4)).logits,
    likeliest=decoder.generate(ids, **options, do_sample=True, top_p=1e-6, rngs=nnx.Rngs(0)),
    sampled=decoder.generate(ids, **options, do_sample=True, temperature=9.0, rngs=nnx.Rngs(0)),
    fixed=fixed,
    eager=call(AutoModelForCausalLM.from_pretrained("../mixtral", attn_implementation="eager"), ids, None).logits,
    apart=call(apart, ids, None).logits,
    growing=in_steps(None)[0],
    packed=nnx.jit(lambda model: model(ids, position_ids=jnp.array([[0, 1, 0, 1]]), use_cache=False).logits)(decoder),
    encoded=nnx.jit(lambda model: model(ids).last_hidden_state)(encoder),
)
"""


def tensors_in(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def logits_in_transformers(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model(torch.tensor([[5, 9, 3, 7], [0, 0, 8, 4]])).logits.detach().numpy()


def test_models_verify_load_their_checkpoints_decode_with_a_cache_and_go_back(tmp_path):
    (source := tmp_path / "src").mkdir()
    (source / "model.py").write_text(MODEL)
    (tmp_path / "examples.py").write_text(EXAMPLES)
    result = maxagent_json("migrate", source, "--examples", "examples.py", "--include", "transformers", cwd=tmp_path)
    assert {"Tagger", "BertSelfAttention", "MixtralExperts"} <= {module["name"] for module in result["modules"]}
    assert {(module["status"], module["jittable"]) for module in result["modules"]} == {("verified", True)}
    out = tmp_path / "src_jax"
    assert "layers[0]['keys']" in (out / "parity_tests/cases.json").read_text()
    tests = [sys.executable, "-m", "pytest", "--import-mode=importlib", "--collect-only", "-q", "parity_tests"]
    assert b"MixtralForCausalLM-0" in subprocess.check_output(tests, cwd=out)
    assert "Apache License" in (out / "transformers_jax/LICENSE").read_text()
    assert "from transformers import AutoTokenizer" in (out / "model.py").read_text()
    assert "ForQuestionAnswering" not in (out / "transformers_jax/models/bert/modeling_bert.py").read_text()

    assert maxagent_json("profile", out, "--target", "tpu-v6e", cwd=tmp_path)["hot_spots"]

    subprocess.run([sys.executable, "-c", IN_PYTORCH], cwd=source, check=True)
    subprocess.run([sys.executable, "-c", IN_JAX], cwd=out, check=True)
    expected, actual = np.load(tmp_path / "expected.npz"), np.load(tmp_path / "actual.npz")
    assert actual["tokens"].tolist() == actual["likeliest"].tolist() == expected["tokens"].tolist()
    assert actual["sampled"].tolist() != actual["tokens"].tolist()
    for ours, theirs in {
        "fixed": "whole",
        "growing": "whole",
        "eager": "whole",
        "packed": "packed",
        "encoded": "encoded",
        "apart": "apart",
        "gradient": "gradient",
    }.items():
        assert actual[ours] == pytest.approx(expected[theirs], abs=1e-4), ours

    assert np.abs(expected["gradient"]).max() > 0.01
    assert actual["resized"] == pytest.approx(expected["resized"], abs=5e-3)  # The new rows have a little noise.

    torch.testing.assert_close(tensors_in(tmp_path / "saved again"), tensors_in(tmp_path / "mixtral"), rtol=0, atol=0)
    assert logits_in_transformers(tmp_path / "saved again") == pytest.approx(expected["whole"], abs=1e-6)
    assert logits_in_transformers(tmp_path / "merged") == pytest.approx(actual["adapted"], abs=1e-4)
    assert np.abs(actual["adapted"] - expected["whole"]).max() > 0.1
    config = json.loads((tmp_path / "merged/config.json").read_text())
    assert not config["tie_word_embeddings"]  # The head has an adapter, and the embeddings have none.
    assert config["rope_theta"] == 300  # Where transformers 4 looks.
