"""The operators that change a kernel's structure."""

import random

import pytest

from maxagent.evolve.mutations import rewrites_for
from maxagent.evolve.mutations.rewrites import Buffering, GridOrder, MoreVmem
from maxagent.judge import find_target
from maxagent.kernels.workload import load_workload
from maxagent.runs import Candidate


def rewritten(operator, source, vmem_bytes=30):
    result = {"diagnosis": {"vmem_bytes": vmem_bytes, "vmem_limit_bytes": 32}}
    parent = Candidate("id", "run", 0, None, "seed", "", source, None, result, {})
    mutation = operator.mutate(parent, [parent], random.Random(0))
    return mutation and mutation.source


def test_structural_rewrites_keep_the_result():
    import jax
    import numpy as np

    from maxagent.judge.worker.jaxpr import rewrites

    seed = load_workload("matmul", "tpu").seed_source
    swapped = rewritten(GridOrder(), seed)
    assert "lambda column, row, step: (row, step)" in swapped and rewritten(GridOrder(), swapped) == seed
    assert rewritten(MoreVmem(), seed, vmem_bytes=1) is None
    source = rewritten(MoreVmem(), rewritten(Buffering(), swapped))
    assert "pipeline_mode=pl.Buffered(1)" in source and rewritten(MoreVmem(), source) is None
    exec(source, names := {})
    left, right = (np.random.default_rng(0).random(shape, np.float32) for shape in ((256, 256), (256, 384)))
    traced = jax.make_jaxpr(names["workload"])(left, right)
    (product,) = rewrites.with_kernels(traced, lambda kernel: rewrites.with_params(kernel, interpret=True))(left, right)
    np.testing.assert_allclose(product, left @ right, rtol=1e-5)


@pytest.mark.parametrize("name", ["tpu-v6e", "pjrt:tpu", "cpu", "pjrt:cpu", "pjrt:cuda", "mi300x"])
def test_only_a_tpu_gets_the_rewrites_about_vmem(name):
    assert bool(rewrites_for(find_target(name))) == ("tpu" in name)
