"""SFT, DPO and GRPO under Tunix on 8 simulated devices, against PyTorch and against one device.

python evals/post_training/recipes.py smollm2|mixtral|nanogpt FOLDER [NANOGPT]

NANOGPT is a clone of karpathy/nanoGPT. FOLDER keeps the migration and the runs, and a finished run is not repeated.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytorch_training
import torch
from safetensors.torch import load_file, save_file
from tiny_tokenizer import tokenizer_of
from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralConfig

import maxagent

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"
DATA = EXAMPLES / "capitals.jsonl"
STEPS, BATCH_SIZE = 10, 4
# Eight devices on few cores wait long for each other.
XLA_FLAGS = "--xla_force_host_platform_device_count=8 --xla_cpu_collective_call_terminate_timeout_seconds=1200"
MIXTRAL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
}
GPT_SIZES = "block_size=32, vocab_size=65, n_layer=3, n_head=4, n_embd=128"


class Subject:
    """A model in PyTorch, with its checkpoint and its migration."""

    mesh = "fsdp=2,tensor=4"
    rates = {"sft": 1e-3, "dpo": 1e-4, "grpo": 1e-3, "lora": 1e-2}  # noqa: RUF012

    def grpo_options(self, folder):
        """A random model knows no capitals, so its task is to give one answer to every question."""
        rows = [json.loads(line) | {"answer": "Paris"} for line in DATA.read_text().splitlines()]
        (folder / "paris.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return {"data": folder / "paris.jsonl", "steps": 40, "new_tokens": 2, "generations": 8}

    def load(self, folder):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def logits(self, model, tokens):
        return model(tokens).logits


class SmolLM2(Subject):
    rates = {"sft": 2e-5, "dpo": 1e-6, "grpo": 1e-3, "lora": 1e-3}  # noqa: RUF012

    def __init__(self, folder):
        self.weights = "HuggingFaceTB/SmolLM2-135M-Instruct"
        self.tokenizer = AutoTokenizer.from_pretrained(self.weights)
        self.out = migrated(folder, EXAMPLES / "chat_lm", EXAMPLES / "chat_lm_examples.py", ["transformers"])

    def grpo_options(self, folder):
        """It answers in a sentence, and the reward is highest for the capital alone."""
        return {"steps": 20, "new_tokens": 8, "generations": 4, "lora_rank": 8, "temperature": 1.3}


class Mixtral(Subject):
    mesh = "fsdp=2,expert=4"

    def __init__(self, folder):
        self.weights, self.tokenizer = folder / "weights", tokenizer_of(DATA.read_text())
        AutoModelForCausalLM.from_config(MixtralConfig(**MIXTRAL)).save_pretrained(self.weights)
        self.tokenizer.save_pretrained(self.weights)
        (folder / "source").mkdir(exist_ok=True)
        (folder / "source/model.py").write_text("from transformers import MixtralConfig, MixtralForCausalLM\n")
        build = f"MixtralForCausalLM(MixtralConfig(**{MIXTRAL}))"
        self.out = migrated(folder, folder / "source", examples(folder, build, "tokens,"), ["transformers"])


class NanoGpt(Subject):
    def __init__(self, folder, clone):
        (folder / "source").mkdir(exist_ok=True)
        shutil.copy(Path(clone, "model.py"), folder / "source")
        sys.path.insert(0, str(folder / "source"))
        self.weights, self.tokenizer = folder / "weights", tokenizer_of(DATA.read_text())
        self.tokenizer.save_pretrained(self.weights)
        state = self._build().state_dict()
        save_file({key: tensor.clone() for key, tensor in state.items()}, self.weights / "model.safetensors")
        self.out = migrated(folder, folder / "source", examples(folder, f"GPT(GPTConfig({GPT_SIZES}))", "tokens,"), [])

    def _build(self):
        return eval(f"GPT(GPTConfig({GPT_SIZES}))", vars(__import__("model")))

    def load(self, folder):
        model = self._build()
        model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        return model.eval()

    def logits(self, model, tokens):
        return model(tokens, tokens)[0]


def examples(folder, build, arguments):
    lines = "import torch", "from model import *", "def examples():", "    tokens = torch.randint(64, (2, 7))"
    (folder / "examples.py").write_text("\n".join([*lines, f"    yield {build}, ({arguments}), {{}}\n"]))
    return folder / "examples.py"


def migrated(folder, source, examples_file, include):
    if not (folder / "out").exists():
        maxagent.migrate(source, folder / "out", examples=examples_file, include=include, runs=folder / "runs")
    for method in ("sft", "dpo", "grpo"):
        if not (folder / f"out/tunix_{method}.py").exists():
            maxagent.recipe(folder / "out", method)
    return folder / "out"


def train(subject, output, method, **options):
    """Run a recipe. Returns its losses or rewards, and the inspection of its model."""
    options = {"weights": subject.weights, "data": DATA, "output": output, "batch_size": BATCH_SIZE, **options}
    if not (output / "model").exists():
        command = [sys.executable, HERE / "inspected.py", subject.out / f"tunix_{method}.py"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": XLA_FLAGS}
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    lines = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    values = np.array([line["reward" if method == "grpo" else "loss"] for line in lines])
    return values, json.loads((output / "inspection.json").read_text())


def export_error(subject, output, inspection):
    with torch.no_grad():
        logits = subject.logits(subject.load(output / "model"), torch.tensor(inspection["tokens"])).numpy()
    return f"{np.abs(logits - inspection['logits']).max():.1e} (the largest logit is {np.abs(logits).max():.1f})"


def main(name, folder, *clone):
    torch.manual_seed(0)
    (folder := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    subject = {"smollm2": SmolLM2, "mixtral": Mixtral, "nanogpt": NanoGpt}[name](folder, *clone)

    for method in ("sft", "dpo"):
        options = {"steps": STEPS, "learning_rate": subject.rates[method]}
        alone, _ = train(subject, folder / f"{method}_alone", method, mesh="fsdp=1", **options)
        sharded, inspection = train(subject, folder / f"{method}_sharded", method, mesh=subject.mesh, **options)
        model = subject.load(subject.weights)
        expected = pytorch_training.losses(
            method, model, subject.logits, subject.tokenizer, DATA, batch_size=BATCH_SIZE, **options
        )
        print(
            f"{method}: the loss goes from {sharded[0]:.3f} to {sharded[-1]:.3f}. On {subject.mesh} it is within "
            f"{np.abs(sharded - expected).max():.1e} of PyTorch's and {np.abs(sharded - alone).max():.1e} of one "
            f"device's; a device holds at most {inspection['largest_share']:.3f} times its share.",
            flush=True,
        )

    options = {"steps": STEPS, "learning_rate": subject.rates["lora"], "lora_rank": 8, "mesh": subject.mesh}
    losses, inspection = train(subject, folder / "lora", "sft", **options)
    print(
        f"LoRA: the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}, with {inspection['adapters']} adapter arrays; "
        f"{inspection['changed']} others changed. PyTorch's logits from the merged export are within "
        f"{export_error(subject, folder / 'lora', inspection)}.",
        flush=True,
    )

    options = {"learning_rate": subject.rates["grpo"], "mesh": "fsdp=2,tensor=2", "sampler_mesh": "data=4"}
    rewards, _ = train(subject, folder / "grpo", "grpo", **options, **subject.grpo_options(folder))
    print(f"GRPO: the mean reward of 5 steps goes from {rewards[:5].mean():.2f} to {rewards[-5:].mean():.2f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
