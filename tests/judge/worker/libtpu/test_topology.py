"""What only libtpu reads from the table of chips."""

import pytest
from judging import needs_libtpu, verdict_on

from maxagent import InputError
from maxagent.kernels.hardware import HARDWARE_VARIABLE

pytestmark = needs_libtpu


def test_a_bad_topology_is_not_blamed_on_the_kernel(tmp_path, monkeypatch):
    file = tmp_path / "chips.toml"
    file.write_text('[tpu-v6e]\ntopology = "v6e-1"')
    monkeypatch.setenv(HARDWARE_VARIABLE, str(file))
    with pytest.raises(InputError, match="topology of tpu-v6e"):
        verdict_on("tpu-v6e", "draw(0, 64, 128)", "lambda x: 2 * x", "lambda x: x + x")
