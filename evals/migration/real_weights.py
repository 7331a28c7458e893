"""Three published models, migrated from small examples and then loaded by their Hugging Face names.

    python evals/migration/real_weights.py

The JAX side is a process that can import neither torch nor maxagent.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

import maxagent

RESNET, BERT, SMOL = "timm/resnet18.a1_in1k", "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = """import timm
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM


def resnet():
    return timm.create_model("resnet18")


def bert(**sizes):
    return BertModel(BertConfig(**sizes))


def llama(**sizes):
    return LlamaForCausalLM(LlamaConfig(**sizes))
"""
EXAMPLES = """import torch
import models

SIZES = dict(vocab_size=99, hidden_size=48, intermediate_size=56, num_hidden_layers=2, num_attention_heads=4)


def examples():
    yield models.resnet(), (torch.randn(2, 3, 64, 64),), {}
    yield models.bert(**SIZES), (torch.randint(99, (2, 7)),), {}
    yield models.llama(**SIZES, num_key_value_heads=2), (torch.randint(99, (2, 7)),), {}
"""
IN_JAX = f"""import sys, time
sys.modules["torch"] = sys.modules["maxagent"] = None
import jax, numpy as np
from flax import nnx
import models, nnx_support
from transformers_jax import LlamaForCausalLM

given, call = np.load("../given.npz"), nnx.jit(lambda model, *args: model(*args))
resnet, bert = (nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))).eval() for build in (models.resnet, models.bert))
nnx_support.load_state_dict(resnet, {RESNET!r})
nnx_support.load_state_dict(bert, {BERT!r})
results = dict(resnet=call(resnet, given["images"]), bert=call(bert, given["ids"], given["mask"]).last_hidden_state)

compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **about: compiled.append(about["fun_name"]) if event.endswith("backend_compile_duration") else None
)
llama = LlamaForCausalLM.from_pretrained({SMOL!r}, dtype="float32")
results["tokens"] = llama.generate(given["prompt"], max_new_tokens=32, eos_token_id=None)
print("decode_step was compiled", sum("decode_step" in name for name in compiled), "times, once of them for the prompt")
start = time.monotonic()
llama.generate(given["prompt"], max_new_tokens=32, eos_token_id=None)
print(f"32 tokens then take {{time.monotonic() - start:.1f}} s")
np.savez("../results.npz", **results)
"""


@torch.no_grad()
def in_pytorch() -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    sentences = ["The kernel ran all night.", "By morning it was faster, and it still gave the same answers."]
    text = transformers.AutoTokenizer.from_pretrained(BERT)(sentences, padding=True, return_tensors="pt")
    chat = [{"role": "user", "content": "Explain how a rainbow forms."}]
    prompt = transformers.AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )["input_ids"]
    llama = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    given = {"images": images, "ids": text["input_ids"], "mask": text["attention_mask"], "prompt": prompt}
    return given, {
        "resnet": timm.create_model(RESNET.removeprefix("timm/"), pretrained=True).eval()(images),
        "bert": transformers.BertModel.from_pretrained(BERT)(given["ids"], given["mask"]).last_hidden_state,
        "tokens": llama.generate(prompt, max_new_tokens=32, do_sample=False),
    }


def main(folder: Path) -> None:
    (folder / "models.py").write_text(MODELS)
    (folder / "examples.py").write_text(EXAMPLES)
    paths = {"examples": folder / "examples.py", "runs": folder / "runs"}
    result = maxagent.migrate(folder / "models.py", folder / "out", include=["timm", "transformers"], **paths)
    print(sum(module.status == "verified" for module in result.modules), "of", len(result.modules), "modules verify")
    given, expected = in_pytorch()
    np.savez(folder / "given.npz", **given)
    subprocess.run([sys.executable, "-c", IN_JAX], cwd=folder / "out", check=True)
    actual = np.load(folder / "results.npz")
    for name in ("resnet", "bert"):
        wanted = expected[name].numpy()
        print(f"{name}: off by {np.abs(actual[name] - wanted).max() / np.abs(wanted).max():.1e} of the output's scale")
    new = [tokens[0, given["prompt"].shape[1] :].tolist() for tokens in (expected["tokens"], actual["tokens"])]
    print(f"{sum(a == b for a, b in zip(*new, strict=True))} of {len(new[0])} greedy tokens are PyTorch's")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
