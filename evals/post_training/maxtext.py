"""Migrated decoders inside MaxText: their logits, wrong conversions that must be caught, and steps of its trainer.

    python evals/post_training/maxtext.py [--python MAXTEXT_ENV/bin/python] [--work DIR] [--only NAME ...]

Without --python it makes MaxText's environment, for which it needs `python3.12`. With --work, the environment and the
migration are kept for the next run. It downloads SmolLM2-135M-Instruct, and exits with 1 if anything falls short.
The target for the logits is an absolute 1e-4. PyTorch's own rounding is printed beside each difference.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, logging

import maxagent

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUIREMENTS = Path(maxagent.__file__).parent / "maxtext/emitted/requirements-maxtext.txt"
TARGET = 1e-4
SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 16384,
    "initializer_range": 0.15,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 2e4, "factor": 4.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SMALL = {
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama3.1": ("llama", {"rope_parameters": {**LLAMA3, "original_max_position_embeddings": 8192}}),
    "mistral": ("mistral", {"sliding_window": None, "rope_parameters": LINEAR, "hidden_act": "relu"}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gemma": ("gemma", {}),
}
WRONG = {"llama3.1": ["rope_use_scale=false", "rope_type=default"]}
TRAINED = {SMOLLM2: [], "mixtral": [], "llama-tied": ["logits_via_embedding=true"]}

MODELS = """from transformers import AutoConfig, AutoModelForCausalLM


def build(model_type, **settings):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
"""
EXAMPLES = f"""import torch
from models import build


def examples():
    for model_type, settings in {list(dict(SMALL.values()).items())}:
        yield build(model_type, **{SIZES | {"num_hidden_layers": 1}}, **settings), (torch.randint(64, (1, 5)),), {{}}
"""


def make_environment(folder: Path) -> Path:
    python = folder / "bin/python"
    if not folder.exists():
        subprocess.run(["python3.12", "-m", "venv", folder], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS], check=True)
    return python


def migrate(work: Path) -> Path:
    if not (work / "out").exists():
        (work / "src").mkdir(exist_ok=True)
        (work / "src/models.py").write_text(MODELS)
        (work / "examples.py").write_text(EXAMPLES)
        command = "migrate src -o out --examples examples.py --include transformers --no-llm".split()
        subprocess.run([sys.executable, "-m", "maxagent", *command], cwd=work, check=True, capture_output=True)
    return work / "out"


def save_random(name: str, folder: Path) -> Path:
    torch.manual_seed(0)
    model_type, settings = SMALL[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Norms start as ones and biases as zeros, which would hide a mix-up.
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def rounding_in_pytorch(weights: str | Path, folder: Path) -> tuple[float, float]:
    """What float32 allows: PyTorch's distance from the migrated model, and from itself in float64."""
    stored = np.load(folder / "expected_logits.npz")
    model = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32, experts_implementation="eager")
    model.requires_grad_(False)
    tokens = torch.tensor(stored["tokens"])[None]
    single, double = (model.to(dtype)(tokens).logits[0].numpy() for dtype in (torch.float32, torch.float64))
    return float(np.abs(single - stored["logits"]).max()), float(np.abs(single - double).max())


def is_caught(python: Path, folder: Path, setting: str) -> bool:
    finished = subprocess.run([python, folder / "check_logits.py", setting], capture_output=True, text=True)
    print(f"  with {setting}: {(finished.stdout or finished.stderr).splitlines()[-1]}")
    return finished.returncode == 1 and "Mismatch" in finished.stdout


def trains(command: str, settings: list[str]) -> bool:
    """Run the command that maxagent printed, for two short steps."""
    short = ["steps=2", "max_target_length=64", "jax_cache_dir=''", "save_checkpoint_on_start=false", *settings]
    with tempfile.TemporaryDirectory() as folder:
        finished = subprocess.run(" ".join([command, *short]), shell=True, cwd=folder, capture_output=True, text=True)
    printed = finished.stdout + finished.stderr
    losses = [float(loss) for loss in re.findall(r"completed step: .*?\bloss: ([\w.]+)", printed)]
    passed = finished.returncode == 0 and "restoring params from" in printed and len(losses) == 2
    print(f"  MaxText's trainer {' '.join(settings)}: losses {losses}" if passed else printed[-3000:])
    return passed and all(map(math.isfinite, losses))


def evaluate(name: str, out: Path, python: Path, work: Path) -> bool:
    weights = name if name == SMOLLM2 else save_random(name, work / "weights" / name)
    folder = work / "converted" / Path(name).name
    result = maxagent.maxtext(out, folder, weights=weights, python=python, force=True)
    if result.status != "verified":
        print(f"{name}: {result}")
        return False
    difference, (migrated, itself) = result.logits.difference, rounding_in_pytorch(weights, folder)
    print(
        f"{name}, in the {result.decoder_block} block: MaxText differs by {difference:.1e}, which "
        f"{'meets' if difference <= TARGET else 'misses'} the target. The largest logit is "
        f"{result.logits.largest_logit:.1f}\n"
        f"  PyTorch differs from the migrated model by {migrated:.1e}, and from its own float64 by {itself:.1e}"
    )
    caught = [is_caught(python, folder, setting) for setting in WRONG.get(name, ())]
    is_trainable = name not in TRAINED or trains(result.train_command, TRAINED[name])
    return difference <= TARGET and all(caught) and is_trainable


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", type=Path)
    parser.add_argument("--work", type=Path)
    parser.add_argument("--only", nargs="+", choices=[SMOLLM2, *SMALL], default=[SMOLLM2, *SMALL])
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        work = (arguments.work or Path(temporary)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        python = arguments.python.absolute() if arguments.python else make_environment(work / "maxtext-env")
        out = migrate(work)
        passed = [evaluate(name, out, python, work) for name in arguments.only]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
