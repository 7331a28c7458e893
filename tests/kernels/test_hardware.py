"""The table of chips, the user's additions to it, and finding a chip that is present."""

import pytest
from judging import verdict_on

from maxagent import InputError
from maxagent.judge.libtpu import settings as libtpu
from maxagent.judge.targets import detection, find_target
from maxagent.kernels.hardware import HARDWARE_VARIABLE, chips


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
    one, four = (chips()[name].ceilings("bfloat16") for name in ("tpu-v6e", "four"))
    assert (four.flops_per_second, four.bytes_per_second) == (4 * one.flops_per_second, 4 * one.bytes_per_second)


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
