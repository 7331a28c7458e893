"""Reading the shape of a built-in workload."""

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
