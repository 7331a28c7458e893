"""The function that an export gives: what it runs at which shape, how often it compiles, and under JAX's transforms."""

import contextlib
import json
import runpy
import types
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from shape_jobs import MadeUpJob

import maxagent
from maxagent.export import selection


def exported(monkeypatch, folder, shape="rows=16..512", **options):
    job = MadeUpJob(monkeypatch, folder)
    judge = types.SimpleNamespace(task=types.SimpleNamespace(input_tree=None))
    monkeypatch.setattr(selection, "_forward_judge", lambda run, shape: contextlib.nullcontext(judge))
    monkeypatch.setattr(selection, "_tolerances", lambda judge, check: [(1e-5, 1e-4)])
    result = job.evolve(shape, **options)
    maxagent.export(result.run, folder / "out", runs=job.runs)
    return result, SimpleNamespace(**runpy.run_path(str(folder / "out/kernel.py")))


def draw(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=(*shape, 128)).astype(dtype)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def uses_pallas(function, *arguments):
    return "pallas_call" in str(jax.make_jaxpr(function)(*arguments))


def test_the_reference_runs_wherever_no_kernel_serves(monkeypatch, tmp_path, caplog):
    _, kernel = exported(monkeypatch, tmp_path, target="cpu")
    for x, has_kernel, warns in [
        (draw(300), True, False),
        (draw(20), False, False),  # XLA is faster.
        (draw(333), False, True),  # The kernel refuses it.
        (draw(513), False, True),
        (draw(300)[:, :64], False, True),
        (draw(300, dtype=jnp.bfloat16), False, True),
    ]:
        caplog.clear()
        assert uses_pallas(kernel.workload, x) == has_kernel and bool(caplog.records) == warns
        assert_close(kernel.workload(x).astype(float), (jnp.tanh(x) * len(x)).astype(float))
    kernel.allow(draw(513))
    assert kernel.kernel_for(draw(513)) == kernel.kernel_for(draw(512)) and kernel.kernel_for(draw(514)) is None


@pytest.mark.parametrize(("target", "grad"), [("cpu", False), ("cpu", True), ("tpu-v6e", True)])
def test_it_compiles_once_and_works_under_transforms(monkeypatch, tmp_path, caplog, target, grad):
    _, kernel = exported(monkeypatch, tmp_path, "rows=120..128", target=target, grad=grad)
    xs = jnp.asarray(draw(2, 125))
    x, values, slopes = xs[0], 125 * np.tanh(xs), 125 / np.cosh(xs) ** 2
    assert uses_pallas(kernel.workload, x)

    def eagerly():
        return kernel.workload(x), jax.grad(lambda x: kernel.workload(x).sum())(x)

    assert_close(eagerly(), [values[0], slopes[0]])
    with jax.log_compiles():
        eagerly()
    # The interpreter's callbacks may compile their own arithmetic, on whichever thread runs them.
    assert not [line for line in caplog.messages if "Compiling" in line and "float32[125," in line]

    def scanned(xs):
        return jax.lax.scan(lambda total, x: (total + jax.checkpoint(kernel.workload)(x).sum(), None), 0.0, xs)[0]

    assert_close(jax.jit(jax.grad(scanned))(xs), slopes)
    assert_close(jax.jit(jax.vmap(jax.value_and_grad(lambda x: kernel.workload(x).sum())))(xs)[1], slopes)


def test_its_files_cover_the_range_and_leave_out_a_rejected_kernel(monkeypatch, tmp_path):
    result, kernel = exported(monkeypatch, tmp_path)
    provenance = json.loads((tmp_path / "out/provenance.json").read_text())
    records = [provenance, *provenance["other_kernels"]]
    assert [record["file"] for record in records] == [f"{name}.py" for name in kernel.KERNELS] and len(records) > 2
    assert all(
        f"{record['file']} --target tpu-v6e --no-cache --shape rows=" in record["reproduce"] for record in records
    )
    checks = runpy.run_path(str(tmp_path / "out/test_kernel.py"))["CHECKS"]
    assert len(checks) == sum(len(record["checks"]) for record in records)
    assert "rows=512,columns=128" in (tmp_path / "out/README.md").read_text()

    maxagent.review(result.best.id, decision="rejected", runs=tmp_path / "runs")
    again = maxagent.export(result.run, tmp_path / "again", runs=tmp_path / "runs")
    assert "--resume" in again.notes[0] and kernel.kernel_for(draw(512))
    assert runpy.run_path(str(again.out / "kernel.py"))["kernel_for"](draw(512)) is None
