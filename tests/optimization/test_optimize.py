"""Profiling a model, and the effect of a patch on it."""

import functools
import shutil
import subprocess

import pytest
from command import assert_refused, maxagent, maxagent_json

import maxagent as api
from maxagent.evolve import CheckedRange
from maxagent.judge import find_target
from maxagent.kernels.shapes import SizeRange
from maxagent.optimization import api as optimization
from maxagent.optimization import patch_check
from maxagent.optimization.patch_check import check_patch
from maxagent.optimization.patching import PatchKernel, as_patch, patched_files
from maxagent.optimization.protocol.requests import ModelSubject
from maxagent.optimization.subject import find_model
from maxagent.sandbox import Outage

MODEL = """import torch
import torch.nn.functional as F
class Net(torch.nn.Module):
\tdef __init__(self):
\t\tsuper().__init__()
\t\tself.linear = torch.nn.Linear(32, 32)
\tdef forward(self, x):
\t\tq = self.linear(x)
\t\t"é"; y = F.scaled_dot_product_attention(q, x, x, is_causal=True)
\t\treturn y + x"""
EXAMPLES = "import torch\nfrom net import Net\ndef examples():\n    yield Net(), (torch.randn(1, 2, {}, 32),), {{}}\n"


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("migrated")
    (source := folder / "my net").mkdir()
    (source / "net.py").write_text(MODEL, encoding="utf-8-sig", newline="\r\n")
    (folder / "small.py").write_text(EXAMPLES.format(5))
    return api.migrate(source, examples=folder / "small.py", verify=False, runs=folder / "runs").out


@pytest.fixture
def out(migrated, tmp_path):
    return shutil.copytree(migrated, tmp_path / migrated.name)


def test_only_traced_programs_reach_a_device_and_a_right_kernels_patch_applies(migrated, out, tmp_path, device):
    (out / "table.bin").write_bytes(bytes(2**21))
    reading = "import net, pathlib\npathlib.Path(net.__file__).with_name('table.bin').read_bytes()\n"
    escaped = tmp_path / "escaped"
    escaping = f"import contextlib\nwith contextlib.suppress(OSError):\n    open({str(escaped)!r}, 'w')\n"
    (tmp_path / "real.py").write_text(reading + escaping + EXAMPLES.format(256))
    found = api.profile(out, target=device.target, examples=tmp_path / "real.py", stablehlo=tmp_path / "net.mlir")
    spot = next(spot for spot in found.hot_spots if spot.kind == "attention")
    assert (found.evidence, escaped.exists()) == ("measured", False)
    assert "stablehlo.dot_general" in (tmp_path / "net.mlir").read_text()
    assert "scaled_dot_product_attention" in (out / "net.py").read_text().splitlines()[spot.line - 1]

    cpu, accelerator = find_target("cpu"), find_target(device.target)
    subject = find_model(out, tmp_path / "real.py", 1)
    right, wrong = (
        PatchKernel(spot, "0", source, spot.coverage)
        for source in (spot.source, escaping + spot.source.replace(">=", "<="))
    )
    assert "gradients match" in check_patch([right], subject, cpu).checks[-1]
    original = (out / "net.py").read_bytes()
    assert b"return y + x" in original
    (out / "net.py").write_bytes(original.replace(b"return y + x", b"return 0 * y + x"))  # As a gate that starts shut.
    assert "output moves" in check_patch([wrong], subject, accelerator).reason and not escaped.exists()
    (out / "net.py").write_bytes(original)

    files = patched_files(out, [right], cpu.platform)
    subprocess.run(["git", "apply"], input=as_patch(out, files), cwd=out, check=True)
    assert {path: (out / path).read_bytes() for path in files} == files
    assert api.verify(out, source=migrated.with_name("my net"), runs=tmp_path / "runs").modules[0].status == "verified"


def test_a_busy_device_stops_the_job_and_rules_out_no_kernel(device, tmp_path, monkeypatch):
    monkeypatch.setattr(patch_check, "run_confined", lambda *_: None)  # Tracing is not at stake.
    device.behave("held")
    with pytest.raises(Outage, match="in use by process 4242"):
        check_patch([], ModelSubject("net", tmp_path, None, "", "", "", 1), find_target(device.target))


def test_a_model_is_profiled_and_patched_for_a_tpu_that_is_not_there(out, tmp_path, monkeypatch):
    # Interpreting the kernel at more sizes takes minutes, and has its own tests.
    monkeypatch.setattr(optimization, "evolve", functools.partial(optimization.evolve, confirm_seconds=0))
    narrowed = CheckedRange({"length": SizeRange(512, 2048)}, [])
    monkeypatch.setattr(optimization, "check_range", lambda *arguments, **options: narrowed)
    (tmp_path / "real.py").write_text(EXAMPLES.format(2048))
    options = {"target": "tpu-v5p", "examples": tmp_path / "real.py"}
    result = api.optimize(
        out, **options, top=1, evaluations=1, out=tmp_path / "net.patch", apply=True, runs=tmp_path / "runs"
    )
    spot, basis = result.profile.hot_spots[0], find_target("tpu-v5p").basis
    line = (out / "net.py").read_text().splitlines()[spot.line]  # The patch adds an import above it.
    assert spot.kind == "attention" and "fast_kernels.attention(lambda: support.scaled_dot_product_attention" in line
    assert result.attempts[0].sizes == "any batch, length 512..2048"
    assert result.profile.peak_memory_bytes > 2 * 4 * 2048**2
    assert result.is_applied and result.speedup > 1.02, result.attempts
    assert (result.to_json()["evidence"], result.to_json()["basis"]) == ("estimated", basis)
    assert "for the chip" in result.checks[0] and "gradients match" in result.checks[-1]

    patched = api.profile(out, **options, stablehlo=tmp_path / "net.mlir")
    assert "tpu_custom_call" in (tmp_path / "net.mlir").read_text()
    assert result.profile.time_ms / patched.time_ms == pytest.approx(result.speedup, rel=1e-9)
    assert {fusion.file for fusion in patched.fusions if fusion.name.startswith("kernel")} == {"net.py"}


@pytest.mark.parametrize(
    ("examples", "edit", "phrase"),
    [
        ("", None, r"no function examples\(\) in .*mine.py"),
        ("def examples(): pass", None, "no example 1 in .* must yield"),
        (EXAMPLES.replace("32),),", "32)),").format(5), None, "Cannot use example 1 of .* must yield"),
        (EXAMPLES.replace("32", "31").format(5), None, r"does not run: TypeError.*\(net.py, line \d+\)"),
        (EXAMPLES.format(5), (b"class Net", b"class class"), "net.py has a syntax error on line"),
        (EXAMPLES.format(5), (b"class Net(", b"class Net(absent, "), "mine.py. Before that, .* 'absent'"),
    ],
    ids=["no function", "no example", "no tuple", "bad shape", "bad syntax", "bad class"],
)
def test_a_model_that_does_not_run_is_explained(out, tmp_path, examples, edit, phrase):
    (tmp_path / "mine.py").write_text(examples)
    if edit:
        (out / "net.py").write_bytes((out / "net.py").read_bytes().replace(*edit))
    with pytest.raises(api.InputError, match=phrase):
        api.profile(out, target="cpu", examples=tmp_path / "mine.py")


def test_what_an_undone_patch_leaves_behind_is_no_obstacle(out, tmp_path):
    (out / "fast_kernels/__pycache__").mkdir(parents=True)
    (tmp_path / "taken.patch").touch()
    with pytest.raises(api.InputError, match="Choose another file"):
        api.optimize(out, target="cpu", out=tmp_path / "taken.patch")
    (out / "fast_kernels/__init__.py").touch()
    with pytest.raises(api.InputError, match="Undo the earlier patch"):
        api.optimize(out, target="cpu", out=tmp_path / "taken.patch")


def test_optimize_writes_through_no_link(out, tmp_path):
    options = {"target": "cpu", "apply": True, "runs": tmp_path / "runs"}
    (tmp_path / "link.patch").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(api.InputError, match=r"link\.patch exists"):
        api.optimize(out, out=tmp_path / "link.patch", **options)
    (tmp_path / "elsewhere").mkdir()
    (out / "fast_kernels").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(api.InputError, match="fast_kernels is a link"):
        api.optimize(out, out=tmp_path / "net.patch", **options)


def test_a_workload_is_profiled_too(tmp_path):
    found = maxagent_json("profile", "matmul", "--target", "cpu", "--shape", "256x256x256", cwd=tmp_path)
    assert sum(fusion["flops"] for fusion in found["fusions"]) == pytest.approx(2 * 256**3, rel=0.05)


def test_bad_subjects_are_refused(tmp_path):
    assert_refused(
        maxagent("profile", ".", "--target", "cpu", cwd=tmp_path), "holds no migration. If its code is in JAX"
    )
    assert_refused(maxagent("optimize", "matmul", "--target", "cpu", cwd=tmp_path), "is no folder")
    assert_refused(maxagent("profile", "matmul", "--target", "h100", cwd=tmp_path), "cannot compile")
