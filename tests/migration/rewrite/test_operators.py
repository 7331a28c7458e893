"""Each operator's row against PyTorch: by the listed cases, over ranges of options, and for random draws."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from parity import Snippet, as_arrays, check_function, standard_inputs, to_jax

from maxagent.migration import support_library
from maxagent.migration.rewrite.tables import table

LINES = Path(__file__).with_name("operator_cases.txt").read_text().splitlines()
CASES = [line.split(": ", 1) for line in LINES if line and not line.startswith("#")]


@pytest.mark.filterwarnings("ignore:Under jit, a fresh seed is frozen")
@pytest.mark.parametrize("expressions", [pytest.param(expressions, id=operator) for operator, expressions in CASES])
def test_operator_equals_pytorchs(expressions):
    check_function(f"[{expressions}]", jit=True)


def test_every_row_is_named_in_a_test():
    tests = "".join(
        path.read_text() for path in Path(__file__).parents[1].rglob("*.[pt][yx]*") if path.suffix != ".pyc"
    )
    words = {word.rstrip("_") for word in re.findall(r"\w+", tests)}
    rows = {id(row): row for rows in table.ROWS.values() for row in rows}.values()
    untested = [
        row.names for row in rows if not words & {name.split(".")[-1].rstrip("_") for name in row.names.split()}
    ]
    assert [names for names in untested if names.removeprefix("nn.") not in support_library.layer_names()] == []


def check_unless_pytorch_refuses(expression):
    try:
        eval(expression, {"F": torch.nn.functional, "torch": torch}, standard_inputs())
    except (RuntimeError, ValueError):
        assume(False)
    check_function(expression, jit=True)


def pairs(low, high):
    return st.integers(low, high) | st.tuples(st.integers(low, high), st.integers(low, high))


@given(pairs(1, 3), pairs(0, 2), pairs(1, 2), st.sampled_from([1, 2]))
def test_convolutions(stride, padding, dilation, groups):
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    check_unless_pytorch_refuses(f"F.conv2d(image, volume[0, :, :{4 // groups}, :3, :2], v, {options})")


@given(pairs(1, 3), pairs(0, 2), pairs(0, 1), pairs(1, 2), st.sampled_from([1, 2]))
def test_transposed_convolutions(stride, padding, extra, dilation, groups):
    options = f"{stride}, {padding}, {extra}, {groups}, {dilation}"
    check_unless_pytorch_refuses(f"F.conv_transpose2d(image, volume[0, :, :3, :3, :2], None, {options})")


@given(pairs(1, 4), st.none() | pairs(1, 3), pairs(0, 2), pairs(1, 2), st.booleans(), st.booleans())
def test_pooling(kernel, stride, padding, dilation, ceil_mode, flag):
    window = f"image, {kernel}, {stride}, {padding}"
    check_unless_pytorch_refuses(
        f"[F.max_pool2d({window}, {dilation}, {ceil_mode}, return_indices={flag}), "
        f"F.avg_pool2d({window}, {ceil_mode}, {flag})]"
    )


@settings(max_examples=40)
@given(
    st.sampled_from(["nearest", "nearest-exact", "area", "bilinear", "bicubic"]),
    pairs(1, 15).map("size={}".format) | st.sampled_from([0.5, 0.7, 1.1, 1.7, 2, 3]).map("scale_factor={}".format),
    st.booleans(),
    st.booleans(),
)
def test_interpolation(mode, size, align_corners, antialias):
    options = ""
    if mode in ("bilinear", "bicubic"):
        options = f", align_corners={align_corners}, antialias={antialias and not align_corners}"
    check_unless_pytorch_refuses(f"F.interpolate(image, {size}, mode={mode!r}{options})")


def combined(inner):
    forms = ["{}.add({})", "torch.sub({}, {})", "{}.mul({})", "({} - {})", "torch.mul({} + 1, -{})", "({} * {})"]
    forms += ["torch.neg({}).sub(2 - {})", "(-{}.pow(2) + {})", "{}.div({}.pow(2) + 1)", "torch.max({},\n {})"]
    return st.builds(str.format, st.sampled_from(forms), inner, inner)


@settings(max_examples=60)
@given(st.recursive(st.sampled_from("xyp"), combined, max_leaves=6))
def test_nested_calls_keep_their_order_of_evaluation(expression):
    check_function(expression)


@pytest.mark.parametrize(
    "draw",
    [
        "torch.randn(90, 90)",
        "torch.rand([90, 90])",
        "torch.randn_like(w)",
        "torch.rand_like(w, dtype=torch.float)",
        "torch.randint(3, 9, (90, 90))",
        "torch.randint(5, size=(90, 90))",
        "torch.randperm(8100)[:4000]",
        "torch.normal(2, 3, (90, 90))",
        "torch.normal(w, 0.5)",
        "torch.bernoulli(w * 0.3)",
        "torch.multinomial(torch.arange(4.0).expand(9000, 4), 2)",
        "torch.multinomial(torch.arange(4.0), 9000, replacement=True)",
        "w.bernoulli_(0.2)",
        "w.normal_(1, 2)",
        "w.uniform_(-3, 1)",
        "w.exponential_(2)",
        "w.random_(4)",
        "w.random_(2, 4)",
        "F.dropout(w, 0.3)",
        "F.gumbel_softmax(w, hard=True)",
        "nn.init.uniform_(w, 1, 4)",
        "nn.init.normal_(w, std=3)",
        "nn.init.trunc_normal_(w, std=2)",
        "nn.init.orthogonal_(w, 2)",
        "nn.init.xavier_uniform_(w[:, :60], 2)",
        "nn.init.xavier_normal_(w[:60])",
        "nn.init.kaiming_uniform_(w[:60], a=2)",
        "nn.init.kaiming_normal_(w[:50], mode='fan_out', nonlinearity='relu')",
    ],
)
def test_random_draws_have_pytorchs_distribution(draw):
    snippet = Snippet(f"def f(w):\n    torch.manual_seed(0)\n    return {draw}\n")
    (expected,) = as_arrays(snippet.torch["f"](torch.ones(90, 90))).values()
    function = snippet.migrated()["f"]
    (actual,), (again,) = (as_arrays(function(to_jax(torch.ones(90, 90)))).values() for _ in range(2))
    assert (actual == again).all()
    assert (actual.shape, actual.dtype.kind) == (expected.shape, expected.dtype.kind)
    assert abs(actual.mean() - expected.mean()) < 0.08 * expected.std()
    assert abs(actual.std() - expected.std()) < 0.06 * expected.std()
