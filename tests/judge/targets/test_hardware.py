"""The table of chips, the user's additions to it, and finding a chip that is present."""

import pytest
from jax.experimental.pallas import tpu as pltpu
from judging import verdict_on

from maxagent import InputError
from maxagent.judge import find_target
from maxagent.judge.protocol.task import Platform
from maxagent.judge.targets import detection, libtpu
from maxagent.judge.worker.jaxpr.jaxprs import as_chip
from maxagent.kernels.hardware import HARDWARE_VARIABLE, chips
from maxagent.kernels.workload import load_workload


@pytest.fixture
def hardware_file(tmp_path, monkeypatch):
    file = tmp_path / "my chips.toml"
    monkeypatch.setenv(HARDWARE_VARIABLE, str(file))
    return file


def test_the_peak_follows_the_dtype():
    chip = chips()["tpu-v6e"]
    peaks = [chip.ceilings(dtype).flops_per_second / 1e12 for dtype in ("bfloat16", "float32", "int8", "uint8")]
    assert peaks == [918, 918, 1840, 1840]


def test_a_slice_has_the_ceilings_of_all_its_devices(hardware_file):
    hardware_file.write_text('[four]\nlike = "tpu-v6e"\ntopology = "v6e:2x2"\ndevices = 4')
    single, four = (chips()[name].ceilings("bfloat16") for name in ("tpu-v6e", "four"))
    assert (four.flops_per_second, four.bytes_per_second) == (4 * single.flops_per_second, 4 * single.bytes_per_second)


def test_a_user_changes_a_chip_and_adds_one(hardware_file):
    rows = """[tpu-v6e]
    memory_gb_per_s = 1000
    [b200]
    backend = "gpu"
    device_kind = "NVIDIA B200"
    tflops = { bfloat16 = 2250 }
    memory_gb_per_s = 8000
    source = "a data sheet"
    """
    hardware_file.write_text(rows, encoding="utf-8-sig", newline="\r\n")
    assert (chips()["tpu-v6e"].memory_gb_per_s, chips()["tpu-v6e"].vmem_mib) == (1000, 128)
    result = verdict_on("b200", "draw(0, 64, 128)", "lambda x: 2 * x", "lambda x: x + x")
    assert result.roofline_ms == pytest.approx(2 * 2 * 64 * 128 / 8000e6)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("[h100]\nmemory_gb_per_s = 0", "h100.memory_gb_per_s"),
        ("[h100]\nmemory = 1", "h100.memory"),
        ('[mine]\nlike = "h10"', "mine.like: 'h10' is no row"),
        ('[a]\nlike = "b"\n[b]\nlike = "a"', "in a circle"),
        ("[mine]", "backend"),
        ("[", "my chips.toml"),
    ],
)
def test_a_bad_hardware_file_is_explained(hardware_file, text, phrase):
    hardware_file.write_text(text)
    with pytest.raises(InputError, match=phrase):
        chips()


def test_rows_may_be_like_later_ones_and_change_a_single_peak(hardware_file):
    hardware_file.write_text('[a]\nlike = "b"\ntflops = { int8 = 1 }\n[b]\nlike = "h100"')
    assert chips()["a"].tflops == chips()["h100"].tflops | {"int8": 1}


def test_a_tpu_on_the_bus_becomes_the_default_and_is_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "PCI_DEVICES", tmp_path)
    assert (find_target(None).name, find_target("tpu-v6e").evidence) == ("cpu", "estimated")
    (tmp_path / "0000:00:04.0").mkdir()
    (tmp_path / "0000:00:04.0/vendor").write_text("0x1ae0\n")
    (tmp_path / "0000:00:04.0/device").write_text("0x006f\n")
    monkeypatch.setattr(libtpu, "is_installed", lambda: False)
    assert (find_target(None).name, find_target("tpu-v6e").basis) == ("cpu", "lowered")  # Nothing can drive it.
    monkeypatch.setattr(libtpu, "is_installed", lambda: True)
    assert (find_target(None).name, find_target(None).evidence) == ("tpu-v6e", "measured")
    assert find_target("tpu-v5e").evidence == "estimated"


def test_another_plugins_ceilings_are_measured():
    result = verdict_on("pjrt:cpu", "draw(0, 64, 128)", "lambda x: 2 * x", "lambda x: x + x")
    assert (result.verdict, result.evidence) == ("correct", "measured") and result.roofline_ms > 0
    with pytest.raises(InputError, match="JAX cannot use pjrt:absent"):
        verdict_on("pjrt:absent", "draw(0, 64, 128)", "lambda x: 2 * x", "lambda x: x + x")


@pytest.mark.parametrize("name", ["tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-7x"])
def test_a_tpus_peaks_are_those_that_jax_knows(name):
    chip = chips()[name]
    with as_chip(Platform(name="tpu", chip=chip)):
        info = pltpu.get_tpu_info()
    for dtype, short in {"bfloat16": "bf16", "int8": "int8", "float8_e4m3fn": "fp8", "int4": "int4"}.items():
        per_core = getattr(info, f"{short}_ops_per_second") or info.bf16_ops_per_second
        assert chip.ceilings(dtype).flops_per_second == pytest.approx(per_core * chip.cores, rel=0.005), dtype


@pytest.mark.parametrize("device_id", ["0x74a1", "0x74b5", "0x74a9", "0x74bd", "0x74a5"])
def test_a_clouds_mi300x_is_found(device_id, tmp_path, monkeypatch):
    monkeypatch.setattr(detection, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(detection, "plugins", lambda: ["xla_rocm7"])
    (tmp_path / "card").mkdir()
    (tmp_path / "card/vendor").write_text("0x1002\n")
    (tmp_path / "card/device").write_text(f"{device_id}\n")
    assert detection.is_present(chips()["mi300x"]) == (device_id != "0x74a5")  # That is an MI325X.


@pytest.mark.parametrize(("visible", "name"), [("0,1", "h100"), ("1", "h200"), ("", "cpu")])
def test_the_gpu_that_is_present_is_the_first_visible_one(visible, name, tmp_path, monkeypatch):
    listing = 'case "$*" in *--id=1*) echo NVIDIA H200;; *) echo NVIDIA H100 80GB HBM3;; esac'
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(detection, "plugins", lambda: ["xla_cuda12"])
    assert find_target(None).name == name


def test_targets_and_dtypes_are_taken_as_people_write_them():
    spellings = {
        "h100": ["H100", "nvidia-h100", "NVIDIA H100 80GB HBM3"],
        "tpu-v6e": ["v6e", "TPU v6e", "tpu_v6e", "Trillium"],
        "tpu-v5e": ["v5e", "v5litepod", "TPU v5 lite"],
        "tpu-7x": ["7x", "v7x", "TPU7x", "tpu-v7x"],
        "tpu7x:2x2x1": ["v7x:2x2x1"],
        "cpu": [" CPU "],
        "pjrt:metal": ["PJRT:metal"],
    }
    for name, others in spellings.items():
        assert {find_target(other).name for other in others} == {name}
    dtypes = [load_workload("matmul", "cpu", dtype=dtype).dtype for dtype in ("bf16", "FP16", "f32", "jnp.bfloat16")]
    assert dtypes == ["bfloat16", "float16", "float32", "bfloat16"]
    for unknown in ("", "tpu", "h10", "v6"):
        with pytest.raises(InputError, match="There is no target"):
            find_target(unknown)
