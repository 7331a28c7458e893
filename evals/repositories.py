"""Migrate whole repositories: some with the examples below, and some with none.

    python evals/repositories.py FOLDER [NAME...]

FOLDER holds checkouts named nanoGPT, gpt-fast, mamba-minimal, CLIP, pytorch-cifar and vit-pytorch.
"""

import collections
import sys
import tempfile
import time
from pathlib import Path

import maxagent

HEADER = "from importlib import import_module as load\nimport torch\ndef examples():\n"
GPT_FAST = """
    for name in ("model", "mixtral-moe.model"):
        sizes = dict(block_size=32, vocab_size=70, n_layer=2, n_head=4, n_local_heads=2, dim=48, intermediate_size=40)
        model = load(name).Transformer(load(name).ModelArgs(**sizes))
        model.setup_caches(1, 16)
        yield model.float(), (torch.randint(0, 70, (1, 5)), torch.arange(3, 8)), {}
"""
MAMBA = """
    arguments = load("model").ModelArgs(d_model=24, n_layer=2, vocab_size=64)
    yield load("model").Mamba(arguments), (torch.randint(0, 64, (2, 5)),), {}
"""
CLIP = """
    for layers, width, patch in ((2, 64, 16), ((1, 1, 1, 1), 16, None)):
        model = load("clip.model").CLIP(24, 64, layers, width, patch, 7, 50, 32, 4, 2)
        yield model, (torch.randn(3, 3, 64, 64), torch.randint(0, 50, (3, 7))), {}
"""
# The path to migrate, and its examples if it gets any.
REPOSITORIES = {
    "nanoGPT": ("nanoGPT", None),
    "gpt-fast": ("gpt-fast", GPT_FAST),
    "mamba-minimal": ("mamba-minimal", MAMBA),
    "CLIP": ("CLIP", CLIP),
    "pytorch-cifar": ("pytorch-cifar", None),
    "vit-pytorch": ("vit-pytorch/vit_pytorch", None),
}


def main(folder: Path, names: list[str]) -> None:
    for name in names or REPOSITORIES:
        path, body = REPOSITORIES[name]
        with tempfile.TemporaryDirectory() as scratch:
            examples = Path(scratch, "examples.py")
            examples.write_text(HEADER + (body or ""))
            start = time.monotonic()
            result = maxagent.migrate(folder / path, Path(scratch, "out"), examples=body and examples, runs=scratch)
            seconds = time.monotonic() - start
            files = {module.file for module in result.modules}
            growth = max(_lines(result.out / file) / _lines(folder / path / file) for file in files)
        # Where examples were given, they are for the files that define the models.
        modules = [module for module in result.modules if not body or module.file.endswith("model.py")]
        for module in modules:
            if module.status != "verified":
                print(f"  {module.file} {module.name} {module.status}: {module.reason}")
        counts = collections.Counter(module.status for module in modules)
        share = counts["verified"] / len(modules)
        print(
            f"{name}: {dict(counts)}, {share:.0%} verified in {seconds:.0f} s; files grew by at most {growth:.2f}×",
            flush=True,
        )


def _lines(file: Path) -> int:
    return len(file.read_bytes().splitlines())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
