"""One of tokamax's grouped matmuls, from a checkout on `PYTHONPATH`, with the arguments of an autotuning record."""

import importlib.util
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

# Only the kernel's own module is needed. The package around it wants Python 3.12 and many more libraries.
sys.modules["tokamax"] = importlib.util.module_from_spec(importlib.util.find_spec("tokamax"))
sys.modules["tokamax._src.ops.ragged_dot.base"] = mock.MagicMock()
kernels = importlib.import_module("tokamax._src.ops.ragged_dot.pallas_mosaic_tpu_kernel")

SETTINGS = {}


def create_inputs():
    groups, rows = SETTINGS["groups"], SETTINGS["lhs"][0]
    # The recorded runs drew their groups in this way.
    sizes = np.bincount(np.random.default_rng(0).choice(groups, rows), minlength=groups)
    return *(jnp.ones(SETTINGS[side], jnp.bfloat16) for side in ("lhs", "rhs")), jnp.asarray(sizes, jnp.int32)


def workload(left, right, sizes):
    m, k, n = (SETTINGS[f"tile_{axis}"] for axis in "mkn")
    options = {"precision": (jax.lax.Precision.DEFAULT,) * 2, "out_dtype": jnp.bfloat16}
    options["input_buffer_count"] = SETTINGS["input_buffer_count"]
    if SETTINGS["contracted"] == 0:
        return kernels.tgmm(left.T, right, sizes, tiling=(m, k, n), **options)
    return kernels.gmm(left, right, sizes, tiling=(m, k, n), transpose_rhs=SETTINGS["contracted"] == 2, **options)
