"""Run a recipe's script, and also write what its model held at the end to `OUTPUT/inspection.json`.

python evals/post_training/inspected.py OUT/tunix_sft.py ARGUMENT...
"""

import collections
import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx


def largest_share(state):
    """The most that a device holds of these arrays, over an equal share."""
    arrays, held = jax.tree.leaves(state), collections.Counter()
    for array in arrays:
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    return max(held.values()) * len(held) / sum(array.nbytes for array in arrays), len(held)


def inspection(run):
    trained, loaded = (dict(nnx.to_flat_state(nnx.state(model, nnx.Param))) for model in (run.model, run.reference))
    tokens = np.random.default_rng(0).integers(run.model.num_embed, size=(1, 12))
    logits, _ = nnx.jit(lambda model, *inputs: model(*inputs))(
        run.model, tokens, np.arange(12)[None], None, np.tri(12, dtype=bool)[None]
    )
    share, devices = largest_share(nnx.state(run.model, nnx.Param))
    return {
        "tokens": tokens.tolist(),
        "logits": np.asarray(logits).tolist(),
        "changed": sum(not np.array_equal(trained[path][...], loaded[path][...]) for path in loaded),
        "adapters": len(trained) - len(loaded),
        "largest_share": share,
        "devices": devices,
    }


def main():
    sys.argv.pop(0)
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    from tunix_recipe.run import Run

    export = Run.export

    def inspect_and_export(run):
        (run._options.output / "inspection.json").write_text(json.dumps(inspection(run)))
        export(run)

    Run.export = inspect_and_export
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
