"""Reading the shape of a workload."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent import InputError
from maxagent.kernels.workload import load_workload


@given(st.lists(st.integers(1, 10**6), min_size=3, max_size=3), st.sampled_from(["x", "×", ", "]))
def test_shapes_in_order_and_by_name(sizes, separator):
    m, k, n = sizes
    assert load_workload("matmul", "cpu", separator.join(map(str, sizes))).shape == {"m": m, "k": k, "n": n}
    assert load_workload("matmul", "cpu", f"N={n},m={m}").shape == {"m": m, "k": 1024, "n": n}


@given(st.text("0123456789xmkn=,-.hs ²", max_size=9))
def test_any_other_text_is_refused_cleanly(text):
    try:
        assert min(load_workload("matmul", "cpu", text).shape.values()) >= 1
    except InputError as error:
        assert "Give" in str(error)


def load_with(tmp_path, line):
    (tmp_path / "task.py").write_text(f"CONFIG = {{'seq': 8, 'heads': 2}}\n{line}\n")
    return load_workload(tmp_path / "task.py", "cpu", "seq=16")


@pytest.mark.parametrize("line", ["SEQ = CONFIG['seq']", "def draw(seq=CONFIG.get('seq')): ...", "A = dict(**CONFIG)"])
def test_a_size_that_is_read_before_it_can_be_set_is_refused(tmp_path, line):
    with pytest.raises(InputError, match="would not reach line 2"):
        load_with(tmp_path, line)


@pytest.mark.parametrize("line", ["HEADS = CONFIG['heads']", "def draw(): CONFIG['seq']", "CONFIG.update(seq=4)"])
def test_other_uses_of_the_config_are_fine(tmp_path, line):
    assert load_with(tmp_path, line).shape == {"seq": 16, "heads": 2}
