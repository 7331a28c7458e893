"""Load this folder's checkpoint into MaxText, and compare its logits with those of the migrated model.

    python check_logits.py [SETTING=VALUE ...]

Run it in MaxText's environment. It computes in float32 on the CPU, and exits with 1 if the logits differ.
"""

import argparse
import json
import os
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

SCRIPT = "check_logits.py"
CONFIG = "config.yml"
CHECKPOINT = "orbax_checkpoint"
EXPECTED_LOGITS = "expected_logits.npz"
TOLERANCE = 1e-4  # Times the largest logit, if that is above 1: float32 rounds in proportion.


def maxtext_logits(folder: Path, tokens: np.ndarray, overrides: list[str]) -> np.ndarray:
    """The logits of one sequence, with the shape (tokens, vocabulary)."""
    # Before the imports, so that nothing asks for Google Cloud's services or its metadata.
    os.environ.update(DECOUPLE_GCLOUD="TRUE", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_OFFLINE="1")
    from flax import linen, nnx
    from maxtext.configs import pyconfig
    from maxtext.utils import model_creation_utils

    config = pyconfig.initialize(
        [SCRIPT, str(folder / CONFIG), *overrides],
        load_parameters_path=str(folder / CHECKPOINT).replace("${", r"\${"),
        skip_jax_distributed_system=True,
        hardware="cpu",
        jax_cache_dir="",
        log_config=False,
        per_device_batch_size=1,
        max_target_length=len(tokens),
        max_prefill_predict_length=len(tokens),
        dtype="float32",
        weight_dtype="float32",
        matmul_precision="highest",
        attention="dot_product",
        sparse_matmul=False,
    )
    model, mesh = model_creation_utils.from_pretrained(config)
    batch = np.tile(tokens.astype(np.int32), (mesh.size, 1))
    positions = np.tile(np.arange(len(tokens), dtype=np.int32), (mesh.size, 1))
    forward = nnx.jit(lambda model, *inputs: model(*inputs, enable_dropout=False))
    with mesh, linen.logical_axis_rules(config.logical_axis_rules):
        return np.asarray(forward(model, batch, positions, np.ones_like(batch)))[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("overrides", nargs="*", metavar="SETTING=VALUE", help="as on MaxText's command line")
    parser.add_argument("--report", type=Path, help="also write the figures to this JSON file")
    arguments = parser.parse_args()

    folder = Path(__file__).resolve().parent
    with np.load(folder / EXPECTED_LOGITS) as stored:
        tokens, expected = stored["tokens"], stored["logits"]
    difference = float(np.abs(maxtext_logits(folder, tokens, arguments.overrides) - expected).max())
    largest = float(np.abs(expected).max())
    tolerance = TOLERANCE * max(1.0, largest)
    if arguments.report:
        report = {
            "maxtext_version": metadata.version("maxtext"),
            "tokens": len(tokens),
            "difference": difference if np.isfinite(difference) else None,
            "largest_logit": largest,
            "tolerance": tolerance,
        }
        arguments.report.write_text(json.dumps(report))
    passed = difference <= tolerance
    verdict = "Verified" if passed else "Mismatch"
    print(f"{verdict}: on {len(tokens)} tokens the logits differ by {difference:.1e}, and {tolerance:.1e} is allowed.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
