"""Migrate nanoGPT, a ViT and a ResNet, and check each without maxagent's own verifier.

    python evals/migration/three_models.py NANOGPT VIT_PYTORCH PYTORCH_CIFAR

The arguments are checkouts of karpathy/nanoGPT, lucidrains/vit-pytorch and kuangliu/pytorch-cifar.
"""

import sys
import tempfile
import time
from pathlib import Path

from independent import independent_error

import maxagent

GPT = "GPT(GPTConfig(n_layer=2, n_head=4, n_embd=48, vocab_size=96, block_size=16, dropout=0.1))"
VIT = "ViT(image_size=32, patch_size=8, num_classes=10, dim=48, depth=2, heads=3, mlp_dim=80, dim_head=16)"
TOKENS, IMAGES = "torch.randint(0, 96, (2, 11))", "torch.randn(2, 3, 32, 32)"
MODELS = [
    ("model.py", [(GPT, f"{TOKENS},"), (GPT, f"{TOKENS}, {TOKENS}")]),
    ("vit_pytorch/vit.py", [(VIT, f"{IMAGES},")]),
    ("models/resnet.py", [("ResNet18()", f"{IMAGES},"), ("ResNet50()", f"{IMAGES},")]),
]


def main(checkouts: list[str]) -> None:
    for checkout, (path, cases) in zip(checkouts, MODELS, strict=True):
        source = Path(checkout, path)
        with tempfile.TemporaryDirectory() as folder:
            examples = Path(folder, "examples.py")
            yields = "".join(f"    yield {model}, ({inputs}), {{}}\n" for model, inputs in cases)
            examples.write_text(f"import torch\nfrom {source.stem} import *\ndef examples():\n{yields}")
            start = time.monotonic()
            result = maxagent.migrate(source, Path(folder, "out"), examples=examples, runs=folder)
            seconds = time.monotonic() - start
            error = max(independent_error(source.parent, result.out, source.stem, *case) for case in cases)
            lines = [len(file.read_text().splitlines()) for file in (source, result.out / source.name)]
        verified = sum(module.status == "verified" for module in result.modules)
        print(
            f"{path}: {verified} of {len(result.modules)} modules verified in {seconds:.0f} s; "
            f"independent error {error:.1e}; {lines[0]} lines became {lines[1]}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
