"""Four training scripts, migrated unedited, against PyTorch over 20 steps on synthetic data. It needs torchvision.

python evals/migration/training.py PYTORCH_EXAMPLES NANOGPT [NAME...]

Each migrated script is then also run to its end by itself, with its own initialisation, dropout and checkpoints.
"""

import pickle
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import maxagent

WORDS = "python main.py --data corpus --emsize 32 --nhid 32 --bptt 12 --batch_size 4 --epochs 1 --log-interval 10"
GPT = (
    "python train.py --device=cpu --compile=False --dtype=float32 --dataset=synthetic --n_layer=2 --n_head=2 "
    "--n_embd=32 --block_size=16 --batch_size=4 --gradient_accumulation_steps=2 --max_iters=24 --eval_interval=12 "
    "--eval_iters=2 --warmup_iters=5 --lr_decay_iters=24 --learning_rate=0.003 --dropout=0.1"
)
JOBS = {
    "mnist": ("mnist", "python main.py --batch-size 16 --epochs 2 --save-model"),
    "vae": ("vae", "python main.py --batch-size 16 --epochs 2"),
    "lstm": ("word_language_model", WORDS),
    "transformer": ("word_language_model", f"{WORDS} --model Transformer --use-optimizer --lr 0.003"),
    "nanoGPT": (None, GPT),
}


def write_data(folder, source):
    """Digits that are bars at a height, and text in which a word mostly follows from the one before."""
    rng = np.random.default_rng(0)
    (raw := folder / "data/MNIST/raw").mkdir(parents=True)
    for name, count in (("train", 192), ("t10k", 32)):
        labels, images = rng.integers(0, 10, count, np.uint8), rng.integers(0, 60, (count, 28, 28), np.uint8)
        images[np.arange(count), 4 + 2 * labels] = 255
        (raw / f"{name}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + images.tobytes())
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())
    tokens = np.cumsum(rng.choice([1, 2, 7], 1500, p=[0.8, 0.1, 0.1])) % 50
    for name in ("corpus", "data/synthetic", "results"):
        (source / name).mkdir(parents=True, exist_ok=True)
    for name, count in (("train", 1500), ("valid", 250), ("val", 250), ("test", 250)):
        (source / f"corpus/{name}.txt").write_text(" ".join(f"w{token}" for token in tokens[:count]) + "\n")
        tokens[:count].astype(np.uint16).tofile(source / f"data/synthetic/{name}.bin")
    (source / "data/synthetic/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 50}))


def main(examples, nanogpt, *names):
    for name in names or JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            (part, command), folder = JOBS[name], Path(scratch)
            source = shutil.copytree(Path(examples, part) if part else nanogpt, folder / "source")
            write_data(folder, source)
            result = maxagent.migrate(source, observe=command, runs=folder / "runs")
            training = result.training
            print(f"{name}: {training.status}: {training.reason}")
            if training.losses:
                print(f"    PyTorch's loss went from {training.losses[0][0]:.4g} to {training.losses[-1][0]:.4g}")
            print(*(f"    {gap.file}:{gap.line}: {gap.reason}\n" for gap in result.untranslated), sep="", end="")
            write_data(folder / "again", result.out)
            alone = subprocess.run(
                [sys.executable, *shlex.split(command)[1:]], cwd=result.out, capture_output=True, text=True
            )
            last_line = (alone.stderr if alone.returncode else alone.stdout).strip(" =\n").splitlines()[-1]
            print(f"    by itself it exits {alone.returncode}: {last_line}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
