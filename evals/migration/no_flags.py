"""Migrate whole repositories as a new user would, with no flags.

    python evals/migration/no_flags.py FOLDER [NAME...]

FOLDER holds a checkout of each repository below, under its own name. The ten others are of different kinds, and were
chosen without being read or tried.
"""

import sys
import tempfile
import time
from pathlib import Path

import maxagent

DEVELOPED_ON = ["lucidrains/vit-pytorch"]
OTHERS = [
    "milesial/Pytorch-UNet",
    "jik876/hifi-gan",
    "tkipf/pygcn",
    "locuslab/TCN",
    "AntixK/PyTorch-VAE",
    "fxia22/pointnet.pytorch",
    "lucidrains/perceiver-pytorch",
    "jadore801120/attention-is-all-you-need-pytorch",
    "sfujim/TD3",
    "rixwew/pytorch-fm",
]


def migrate(checkout):
    """Print what does not verify. Returns how many modules do, and how many there are."""
    with tempfile.TemporaryDirectory() as scratch:
        start = time.monotonic()
        result = maxagent.migrate(checkout, Path(scratch, "out"), runs=scratch)
    others = [module for module in result.modules if module.status != "verified"]
    for module in others:
        print(f"  {module.file} {module.name} {module.status}: {module.reason}")
    verified = len(result.modules) - len(others)
    print(f"{checkout.name}: {verified} of {len(result.modules)} in {time.monotonic() - start:.0f} s", flush=True)
    return verified, len(result.modules)


def main(folder, *chosen):
    for group in OTHERS, DEVELOPED_ON:
        names = [repository.partition("/")[2] for repository in group]
        counts = [migrate(Path(folder, name)) for name in names if not chosen or name in chosen]
        if len(counts) > 1:
            verified, total = map(sum, zip(*counts, strict=True))
            print(f"Together: {verified} of {total}, {verified / total:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
