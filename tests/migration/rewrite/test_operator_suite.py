"""A seeded slice of PyTorch's operator suite, and the edges that no entry of it reaches."""

import importlib
import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[3] / "evals" / "migration" / "torch_suite"))

from compare import NO_OBSERVATIONS, Kind, Program, check, difference, run_jax
from tally import FAULTS

from maxagent.migration.rewrite.tables import table
from maxagent.migration.rewrite.tables.rule import Rule

SLICE = {
    "abs": (torch.float32,),
    "std": (torch.float32,),
    "sum": (torch.uint8, torch.bool),
    "cumsum": (torch.uint8, torch.bfloat16),
    "maximum": (torch.bfloat16, torch.int8),
    "topk": (torch.uint8,),
    "gather": (torch.float32, torch.int64),
    "index_select": (torch.bfloat16,),
    "scatter_reduce.amax": (torch.float16,),
    "masked_fill": (torch.int8, torch.bfloat16),
    "squeeze": (torch.float32,),
    "linalg.vector_norm": (torch.float16,),
    "full": (torch.float32,),
}


@pytest.fixture
def run_operator():
    """Importing PyTorch's suite takes seconds, which only the worker that runs these tests should pay."""
    return importlib.import_module("operators").run_operator


@pytest.mark.parametrize("name", SLICE)
def test_no_sample_differs_or_raises(run_operator, name):
    records = run_operator(name, cap=1, seed=0, dtypes=SLICE[name])
    assert [record for record in records if record.kind in FAULTS] == []
    assert any(record.kind == Kind.AGREES for record in records)


@pytest.mark.parametrize(
    ("name", "signature", "template", "dtype", "complaint"),
    [
        ("sin", "input", "jnp.cos(input)", torch.float16, "value [0] at"),
        ("abs", "input", "jnp.abs(input)", torch.float16, "gradient"),
        ("cumsum", "input, dim, dtype=...", "jnp.cumsum(input, dim, dtype=dtype)", torch.uint8, "has dtype uint8"),
        ("take", "input, index", "jnp.take(input, index, mode='clip')", torch.float32, "a plausible value"),
    ],
)
def test_the_suite_catches_a_wrong_rule(run_operator, monkeypatch, name, signature, template, dtype, complaint):
    for owner in ("torch", "Tensor"):
        monkeypatch.setitem(table.ROWS, f"{owner}.{name}", [Rule(name, signature, template)])
    records = run_operator(name, cap=1, seed=0, dtypes=(dtype,))
    assert any(record.kind == Kind.DIFFERS and complaint in record.detail for record in records)


ROWS = torch.tensor([[1.0, -2, 3], [0.7, 0.7, 0.7], [0, 0, 0]])
MASK = torch.stack([torch.ones(300), torch.zeros(300)])
EDGES = {
    "a penalty at zero": ("x.abs().sum(), x.norm(1), x.norm(torch.inf, 1), torch.linalg.norm(x, 1)", ROWS, ROWS),
    "a constant row": ("x.std(-1), torch.std_mean(x, 1, False), x.var(1, correction=None)", ROWS + 1, ROWS),
    "a tie": ("x.median(), x.fmax(x.T), x.clamp(0, 1), x.max(1), x.atan2(x)", ROWS, ROWS),
    "an axis of another size": ("x.squeeze(-1), x.squeeze(1)", ROWS[:, :1], ROWS),
    "a mask of another dtype": ("x.sum(-1) - 1, x.cumsum(-1), x[:, 1:].sum(), x.any(1), x.rsqrt()", MASK, MASK.byte()),
    "no axes": ("x.sum(tuple(range(1, x.ndim))), x.mean(tuple(range(1, x.ndim)))", ROWS, ROWS[0]),
    "lone numbers": (
        "x * torch.full((3,), 0.5), x * torch.full((3,), len(x) / 2), x * torch.where(x > 0, 1.0, 0.0), "
        "x * torch.tensor(0.5).expand(3), x.masked_fill(x > 0, x.float().max())",
        ROWS.bfloat16(),
        ROWS.bfloat16(),
    ),
    "results in place": ("x.clone().gt_(0), x.clone().cumsum_(1)", MASK.long(), MASK.byte()),
    "a dtype of None": ("x.new_zeros(2, dtype=None), x.to('cpu', None), torch.tensor(x)", ROWS.half(), ROWS.half()),
    "a narrow range": ("torch.arange(300, 320, 3, dtype=x.dtype), torch.hann_window(1)", ROWS, ROWS.bfloat16()),
    "a value on a boundary": ("torch.bucketize(x, x[0].sort()[0]), torch.searchsorted(x.sort()[0], x)", ROWS, ROWS),
}


@pytest.mark.parametrize(("expressions", "example", "later"), EDGES.values(), ids=EDGES)
def test_code_holds_beyond_its_example(expressions, example, later):
    program = Program(f"def f(x: torch.Tensor):\n    return {expressions}\n")
    for code in {program.migrate(program.observe([example])), program.migrate(NO_OBSERVATIONS)}:
        outcome = check(program, [later], code)
        assert outcome.kind is Kind.AGREES, f"{outcome}\n{code}"


def test_a_target_of_to_that_was_never_seen_may_be_a_dtype():
    program = Program("def f(x: torch.Tensor, like=None):\n    return [x.to(target) for target in (like, like.dtype)]")
    assert check(program, [ROWS, ROWS.half()], program.migrate(NO_OBSERVATIONS)).kind is Kind.AGREES


def test_options_in_a_dictionary_are_not_dropped():
    program = Program("def f(x):\n    options = {'dim': 1}\n    return x.sum(**options)\n")
    assert check(program, [ROWS]).kind is Kind.MARKED


def test_a_class_past_the_last_raises_under_jit():
    program = Program("def f(labels):\n    return F.one_hot(labels, 3)\n")
    assert check(program, [torch.tensor([0, 2])]).kind is Kind.AGREES
    assert check(program, [torch.tensor([0, 3])]).kind is Kind.BAD_INDEX_CAUGHT


def test_floats_keep_their_idioms():
    program = Program(
        "def f(x):\n"
        "    scores = x @ x.T * 0.5\n"
        "    x = scores.masked_fill(x > 2, -9).softmax(-1)\n"
        "    return x.sum(-1), (x > 0).sum(), torch.rsqrt(x.pow(2).mean(-1) + 1), torch.mul(x, x), x.var(1)\n"
    )
    code = program.migrate(program.observe([ROWS]))
    for idiom in ("jnp.where(", "x.sum(axis=-1)", "(x > 0).sum()", "jax.lax.rsqrt(", "x * x", "x.var(axis=1, ddof=1)"):
        assert idiom in code
    assert check(program, [ROWS], code).kind is Kind.AGREES


HALVES, IDS = ROWS.bfloat16(), torch.tensor([[1, 0, 1]] * 3)
OPEN_OPERANDS = {
    "a 0-d float": (
        "x + y, x * y, y - x, x / y, x % y, torch.mul(x, y)",
        (ROWS, ROWS + 5),
        (HALVES, torch.tensor(3.0)),
    ),
    "a 0-d integer": ("x | y, x & y, x // y, x.sub(y)", (IDS, IDS + 1), (IDS.byte(), torch.tensor(3))),
    "integers beside a 0-d float": ("x * y, x ** y", (ROWS, ROWS[0, 0]), (IDS.byte(), ROWS[0, 0].bfloat16())),
    "a mask": ("x + (1.0 - y[:, None]) * -1e4, y / 2.0, (y > 0) / 2", (ROWS, ROWS), (HALVES, IDS)),
    "the sigmoid of integers": ("x.sigmoid(), nn.Sigmoid()(y)", (ROWS, ROWS), (IDS, IDS.bool())),
    "an axis of a 0-d tensor": ("x.mean(0), x.argmax(-1), y.transpose(0, -1)", (ROWS, ROWS), (ROWS[0, 0], ROWS[0, 1])),
    "a small divisor": ("x / y", (ROWS, ROWS), (torch.zeros(2).half(), torch.full((2,), 1e-3).half())),
    "floats past a byte": ("x.byte(), y.to(torch.int8)", (IDS, IDS), (ROWS * 100, ROWS * 100)),
}


@pytest.mark.parametrize(("expressions", "example", "later"), OPEN_OPERANDS.values(), ids=OPEN_OPERANDS)
def test_an_argument_may_have_another_rank_or_dtype(expressions, example, later):
    program = Program(f"def f(x: torch.Tensor, y: torch.Tensor):\n    return {expressions}\n")
    for code in {program.migrate(program.observe(example)), program.migrate(NO_OBSERVATIONS)}:
        outcome = check(program, later, code)
        assert outcome.kind is Kind.AGREES, f"{outcome}\n{code}"


def test_activations_keep_their_operators_whether_or_not_they_ran():
    program = Program(
        "class Block(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.layer, self.gain = nn.Linear(3, 3), nn.Parameter(torch.ones(3))\n"
        "    def forward(self, x):\n"
        "        x = x + self.layer(x) * 0.5\n"
        "        return self.gain * (x - x.mean(-1, keepdim=True))\n"
        "def f(x):\n"
        "    return Block()(x)\n"
    )
    for observations in (program.observe([ROWS]), NO_OBSERVATIONS):
        code = program.migrate(observations)
        assert "x = x + self.layer(x) * 0.5" in code
        assert "self.gain[...] * (x - x.mean(axis=-1, keepdims=True))" in code


def test_attention_to_one_key_has_no_gradient_for_the_query():
    calls = (f"F.scaled_dot_product_attention(q, k, v, scale=0.7, is_causal={flag})" for flag in (False, True))
    program = Program(f"def f(q, k, v):\n    return {', '.join(calls)}\n")
    queries, keys, values = torch.randn(3, 1, 4, 6, generator=torch.Generator().manual_seed(0)) * 300
    assert check(program, [queries, keys, values]).kind is Kind.AGREES
    blind = [torch.full((1, 1, 2), -torch.inf), torch.ones(1, 3, 2), torch.ones(1, 3, 2)]
    assert check(program, blind).kind not in FAULTS


def test_rounding_noise_excuses_no_fault():
    """Terms of 10,000 cancel in this gradient, and leave about 1."""
    program = Program("def f(x, y):\n    return x * (y * y - (y - 0.005) * (y - 0.005))\n")
    tensors = [torch.ones(8), torch.linspace(100, 101, 8)]
    code = program.migrate(program.observe(tensors))
    assert check(program, tensors, code).kind is Kind.AGREES
    steeper = code.replace("return ", "x = x + (x - jax.lax.stop_gradient(x)) * 0.02\n    return ")
    outcome = check(program, tensors, f"import jax\n{steeper}")
    assert outcome.kind is Kind.DIFFERS
    assert "gradient" in outcome.detail


def test_a_gradient_that_overflows_in_pytorch_must_be_that_of_wider_integers():
    program = Program("def f(x, y):\n    return F.soft_margin_loss(x, y)\n")
    tensors = [torch.tensor([-0.1, 0.1]), torch.ones(2, dtype=torch.uint8)]
    code = program.migrate(program.observe(tensors))
    assert check(program, tensors, code).kind is Kind.AGREES_WHERE_SPECIFIED
    detached = code.replace("(x, y)\n", "(jax.lax.stop_gradient(x), y)\n")
    assert check(program, tensors, f"import jax\n{detached}").kind is Kind.DIFFERS


def test_activations_of_doubles_keep_every_bit():
    calls = "F.gelu(d), F.selu(d), F.elu(d, 0.3), F.leaky_relu(d), nn.Softplus(0.3)(d), d.digamma(), d.abs().log10()"
    program = Program(f"def f(x):\n    d = x.double()\n    return {calls}\n")
    inputs = torch.tensor([-2.3, -0.4, 1.7])
    actual = run_jax(program.migrate(program.observe([inputs])), [inputs.numpy()]).values
    assert difference(actual, [value.numpy() for value in program.original(inputs)], tolerance=1e-12) is None
