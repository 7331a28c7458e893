"""nanoGPT at a context of 2,048, from PyTorch to a patch. It has GPT-2's width and 4 of its 12 layers.

python evals/common/optimize_nanogpt.py NANOGPT [TARGET [EVALUATIONS]]
"""

import shutil
import sys
import tempfile
from pathlib import Path

import maxagent

EXAMPLES = """import torch
from model import GPT, GPTConfig


def examples():
    config = GPTConfig({})
    yield GPT(config), (torch.randint(0, config.vocab_size, (1, config.block_size)),), {{}}
"""
SMALL, REAL = "block_size=16, vocab_size=64, n_layer=2, n_head=2, n_embd=16", "block_size=2048, n_layer=4"


def main(nanogpt, target="cpu", evaluations="6"):
    with tempfile.TemporaryDirectory() as scratch:
        (source := (folder := Path(scratch)) / "gpt").mkdir()
        shutil.copy(Path(nanogpt, "model.py"), source)
        for name, sizes in (("small.py", SMALL), ("real.py", REAL)):
            (folder / name).write_text(EXAMPLES.format(sizes))
        out = maxagent.migrate(source, examples=folder / "small.py", runs=folder / "runs").out
        options = {"examples": folder / "real.py", "out": folder / "gpt.patch", "runs": folder / "runs"}
        result = maxagent.optimize(out, target=target, evaluations=int(evaluations), **options)
        print(f"{result.profile.time_ms:.4g} ms {result.evidence}, {result.basis}")
        for spot in result.profile.hot_spots:
            line = (out / spot.file).read_text().splitlines()[spot.line - 1].strip()
            print(f"{spot.name}: {spot.share:.0%} of the time, at {spot.file}:{spot.line}: {line[:60]}")
        print(*(f"{attempt.hot_spot}: {attempt.reason}" for attempt in result.attempts), sep="\n")
        print(f"{result.speedup:.2f}x as fast; {'; '.join(result.checks)}" if result.patch else "No patch.")


if __name__ == "__main__":
    main(*sys.argv[1:])
