"""karpathy/llama2.c, migrated with no flags and no edits: its scripts train, sample and export as the original's do.

    python evals/migration/llama2c.py LLAMA2C [OUT]

LLAMA2C is a checkout, and the text of its README is the training data. OUT, if it exists, is a migration to reuse.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sentencepiece
import torch

import maxagent

FIRST_STEPS, COMPARED_STEPS, ALL_STEPS, SAMPLED_TOKENS = 20, 40, 120, 60
TRAINING = (
    "train.py --device=cpu --compile=False --dtype=float32 --dim=64 --n_layers=2 --n_heads=4 --n_kv_heads=2 "
    "--max_seq_len=64 --batch_size=2 --gradient_accumulation_steps=2 --learning_rate=0.01 --warmup_iters=5 "
    "--eval_interval=20 --eval_iters=2 --always_save_checkpoint=True"
)


def run(folder, command):
    """What one of the repository's scripts prints."""
    start = time.monotonic()
    arguments, environment = [sys.executable, *command.split()], os.environ | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.run(arguments, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    print(f"  {folder.name}: {command.split()[0]} took {time.monotonic() - start:.1f} s", flush=True)
    return printed.stdout


def write_data(checkout, folder):
    tokenizer = sentencepiece.SentencePieceProcessor(str(checkout / "tokenizer.model"))
    tokens = np.array(tokenizer.encode((checkout / "README.md").read_text()), np.uint16)
    shards = folder / "data" / "TinyStories_all_data"
    shards.mkdir(parents=True)
    # The training shard is so short that the model learns it by heart, and greedy sampling gives varied tokens.
    tokens[400:800].tofile(shards / "data00.bin")
    tokens[:400].tofile(shards / "data01.bin")
    (folder / "prompt.txt").write_text(tokenizer.decode(tokens[128:136].tolist()))


def losses(folder, options):
    return np.array(re.findall(r"\| loss (\S+)", run(folder, f"{TRAINING} {options}")), float)


def sampled(folder, temperature):
    options = f"--checkpoint=pytorch.pt --start=FILE:prompt.txt --max_new_tokens={SAMPLED_TOKENS}"
    return re.sub("Overriding.*\n", "", run(folder, f"sample.py {options} --temperature={temperature}"))


def compared_export(version, theirs, ours):
    """Version 0 holds computed sines and cosines. Version 2 holds quotients, and int8 values rounded from them.

    XLA divides by a number through its reciprocal, so such a value may land on the other side of a half.
    """
    differs = ours.view(np.int32) != theirs.view(np.int32)
    is_rounding = differs & np.isclose(ours, theirs, rtol=1e-6, atol=1e-7 if version == 0 else 0)
    rest = differs & ~is_rounding
    steps = np.abs(ours[rest].view(np.int8).astype(int) - theirs[rest].view(np.int8))
    allowed = 1e-5 * ours.nbytes if version == 2 else 0
    summary = (
        f"of {ours.nbytes} bytes, {is_rounding.sum()} floats differ by a rounding and {steps.sum()} int8 by a step"
    )
    return f"export {version}: {summary}", steps.max(initial=0) <= 1 and steps.sum() <= allowed


def checks(original, migrated):
    """Yield what was compared, and whether it passed."""
    scratch = losses(migrated, "--max_iters=20")
    yield f"from scratch, the loss falls from {scratch[0]} to {scratch[-1]}", scratch[-1] < scratch[0] - 1

    # Both go on from one checkpoint of PyTorch's, with its optimiser's state, on the same batches.
    losses(original, f"--max_iters={FIRST_STEPS}")
    shutil.copy(original / "out" / "ckpt.pt", migrated / "out")
    resuming = f"--max_iters={COMPARED_STEPS} --init_from=resume"
    theirs, ours = (losses(folder, resuming) for folder in (original, migrated))
    difference = np.abs(ours - theirs).max()
    yield f"resumed, {len(ours)} losses from {ours[0]} to {ours[-1]} differ by {difference:.1e}", difference <= 1e-3

    losses(original, f"--max_iters={ALL_STEPS}")
    for folder in original, migrated:
        shutil.copy(original / "out" / "ckpt.pt", folder / "pytorch.pt")
    theirs, ours = (sampled(folder, temperature=0.0) for folder in (original, migrated))
    yield f"{SAMPLED_TOKENS} greedy tokens: {ours!r}", ours == theirs
    drawn = sampled(migrated, temperature=1.5)
    yield f"{SAMPLED_TOKENS} drawn tokens: {drawn!r}", drawn != ours

    for version in 0, 1, 2:
        for folder in original, migrated:
            run(folder, f"export.py exported.bin --version {version} --checkpoint pytorch.pt")
        yield compared_export(
            version, *(np.fromfile(side / "exported.bin", np.float32) for side in (original, migrated))
        )

    for folder in original, migrated:
        run(folder, "export.py hub --version -1 --checkpoint pytorch.pt")
    theirs, ours = (torch.load(folder / "hub" / "pytorch_model.bin") for folder in (original, migrated))
    are_equal = ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in theirs)
    configs = {(folder / "hub" / "config.json").read_text() for folder in (original, migrated)}
    yield "export for transformers: the same tensors and configuration", are_equal and len(configs) == 1


def main(scratch, checkout, out=None):
    out = out or scratch / "out"
    if not out.exists():
        modules = maxagent.migrate(checkout, out, runs=scratch).modules
        print(f"{sum(module.status == 'verified' for module in modules)} of {len(modules)} modules verify")
    folders = [shutil.copytree(source, scratch / name) for source, name in [(checkout, "original"), (out, "migrated")]]
    for folder in folders:
        write_data(checkout, folder)
    failed = False
    for description, passed in checks(*folders):
        print("ok    " if passed else "FAILED", description, flush=True)
        failed |= not passed
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), *(Path(argument).resolve() for argument in sys.argv[1:])))
