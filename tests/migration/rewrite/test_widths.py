"""64 bits are kept where the source depends on them, and results have PyTorch's dtypes."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from parity import HEADER, Snippet, rewrite, support

from maxagent.migration import support_library

SMALL = torch.tensor([[3, 1, 4, 1, 5]])
LARGE = torch.tensor([[50256, 31000, 7, 45000, 199999]])


def as_jax(tensor):
    if tensor.dtype == torch.bfloat16:
        return jnp.asarray(tensor.float().numpy(), jnp.bfloat16)
    return jnp.asarray(tensor.numpy())


def migrated_after(body, *example):
    """The two functions, where the rules saw only the example."""
    lines = textwrap.indent(body.replace("; ", "\n"), "    ")
    snippet = Snippet(f"import numpy as np\nPRIME = 2654435761\ndef f(t, *others):\n{lines}\n")
    original = {}
    exec(snippet.source, original)
    snippet.torch["f"](*example)
    function = snippet.migrated()["f"]
    assert "TODO" not in snippet.code, snippet.code
    return original["f"], function, snippet.code


def assert_alike(original, migrated, code, *inputs, tolerance=0):
    expected = original(*(tensor.clone() for tensor in inputs))
    for function in (migrated, jax.jit(migrated)):
        actual = function(*map(as_jax, inputs))
        assert str(actual.dtype).replace("int32", "int64") == str(expected.dtype)[6:].replace("int32", "int64"), code
        if expected.is_floating_point():
            np.testing.assert_allclose(
                np.asarray(actual, np.float64), expected.double(), tolerance, tolerance, err_msg=code
            )
        else:
            assert actual.tolist() == expected.tolist(), code


@pytest.mark.parametrize(
    "body",
    [
        "return (t[:, :-1] * 92821 + t[:, 1:]) % 101",
        "vocabulary = int('200000'); return t[:, :-1] * vocabulary + t[:, 1:]",
        "return ((t * PRIME) & 0xFFFFFFFF) >> 7",
        "return (t << 20) ^ (t * t)",
        "h = torch.zeros(1, dtype=torch.long); for i in range(5):;     h = (h * 31 + t[:, i]) % 1000000007; return h",
        "h = t[:, 0].clone(); for i in range(5):;     h *= 131;     h += t[:, i]; return h % 97",
        "keys = torch.tensor([1, 2654435761, 805459861, 3674653429, 2097192037]); return (t * keys).sum(-1) % 1021",
        "return torch.mul(t, 1000003).max(-1)[0] + t.mul(70001).argmax()",
        "return (t.long() * 6364136223846793005 + 1442695040888963407) % 1000 / 1000",
        "return (t * 100000 > 2**32).int()",
        "return (t @ torch.tensor([1, 50257, 1000003, 7, 9])) % 101 + t[:, :3].prod(-1) % 101",
        "return (t * torch.zeros(90000).size(0) + 1).argsort(-1)",
        "return (t + 2**30).cumsum(-1, dtype=torch.int64)",
    ],
)
def test_integer_arithmetic_that_was_seen_only_on_small_ids_is_exact_on_large_ones(body):
    assert_alike(*migrated_after(body, SMALL), LARGE, tolerance=1e-7)


@pytest.mark.parametrize(
    "body",
    [
        "return t.sum(-1) + t.cumsum(-1) + t.int().sum() + (t % 200).byte().prod()",
        "return (t[:, 1:] + t[:, :-1]) // 2 + (-t - t)[:, 1:] * 2",
        "return (t * 3).max(-1)[0] / 2",
        "return torch.einsum('bi,bi->b', t, t) + t @ t.T + torch.outer(t[0], t[0])",
        "total = torch.zeros(2, dtype=torch.long); total.index_add_(0, torch.tensor([0, 0, 0, 1, 1]), t[0]); return total",
        "t = t.clone(); t.addcmul_(t, t); return t",
    ],
)
def test_sums_and_small_multiples_of_large_inputs_do_not_wrap(body):
    timestamps = torch.tensor([[1_700_000_000, 1_700_000_199, 1_800_000_198, 2_000_000_197, 196]])
    assert_alike(*migrated_after(body, SMALL), timestamps, tolerance=1e-7)


@pytest.mark.parametrize(
    "body",
    [
        "y = t + t; return y if y.dtype in (torch.int32, torch.int64) and y.dtype == t.dtype else y * 0",
        "return t if t.dtype is torch.long else t * 0",
        "def twice(n):;     return n * 2; return torch.ones(twice(t.size(1))) * twice(t).sum()",
        "n = t.sum(-1); return torch.div(1, n) if t.size(1) == 5 else n.sqrt() + torch.log(n + 1) + 1 / n",
    ],
)
def test_what_follows_64_bit_arithmetic_keeps_its_meaning(body):
    functions = migrated_after(body, SMALL)
    assert_alike(*functions, SMALL, tolerance=1e-6)
    assert_alike(*functions, SMALL[:, :3], tolerance=1e-6)


def test_a_divisor_is_not_wrapped_into_the_dividends_dtype():
    samples = torch.tensor([1000, -2000], dtype=torch.int16)
    assert_alike(*migrated_after("return torch.div(t, 32768)", samples), samples)
    assert (support.divide(3, 2), support.remainder("%d", jnp.array(3))) == (1.5, "3")


@pytest.mark.parametrize("step", ["self.seen += x.numel()", "self.seen.add_(len(x))", "self.seen = self.seen + len(x)"])
def test_a_counter_goes_on_past_32_bits(step):
    snippet = Snippet(f"""
        class Meter(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("seen", torch.tensor(0))

            def forward(self, x):
                {step}
                return x
    """)
    snippet.torch["Meter"]()(torch.ones(3))
    model = snippet.migrated()["Meter"]()
    model.load_state_dict({"seen": np.array(2**31 - 1)})
    nnx.jit(lambda model, x: model(x))(model, jnp.ones(3))
    assert model.seen[...].item() == 2**31 + 2, snippet.code


@pytest.mark.parametrize(
    "body",
    [
        "return t - 1 + t.size(1) * torch.arange(5) + (t > 2).long().cumsum(-1)",
        "return t * (t > 2).long() + t.float().topk(1).indices * 4",
        "return torch.arange(5) * int('4096') + t.argmax(-1) * 1000",
        "return t.float() * 1000003",
    ],
)
def test_ordinary_index_arithmetic_stays_in_32_bits(body):
    original, migrated, code = migrated_after(body, SMALL)
    assert "wide" not in code and "64" not in code, code
    assert_alike(original, migrated, code, SMALL)


@pytest.mark.parametrize(
    "body",
    [
        "f = 1.0 / 10000 ** (torch.arange(0, 16, 2, dtype=torch.float64) / 16); return (t.double()[..., None] * f).cos()",
        "return (t.to(torch.float64) * 0.1 + torch.tensor([0.3], dtype=torch.double)).sin()",
        "return (torch.linspace(0, 0.7, 5, dtype=torch.float64) * t).cos().max(-1)[0]",
        "d = F.pad(t.double(), (1, 1), value=0.1); return (torch.where(d > 9, d, 0.3) * 1e6).cos()",
        "return torch.randn_like(t, dtype=torch.float64) * 0 + t.double()",
        "return (torch.from_numpy(np.full(5, 0.1)) * t).cos()",
        "x = t.double(); x *= 1e-3 / 3; return x.cumsum(-1) if x.dtype == torch.float64 != t.float().dtype else x",
    ],
)
def test_doubles_keep_their_precision(body):
    assert_alike(*migrated_after(body, SMALL), LARGE, tolerance=1e-9)


def test_code_that_never_ran_keeps_its_64_bits():
    namespace = {}
    source = "def f(t: torch.Tensor):\n    return (t * 92821 + 7) % 101, (t.double() * 0.1).cos()\n"
    exec(rewrite(HEADER + source), namespace)
    hashed, cosines = namespace["f"](as_jax(LARGE))
    assert hashed.tolist() == ((LARGE * 92821 + 7) % 101).tolist()
    np.testing.assert_allclose(cosines, (LARGE.double() * 0.1).cos(), atol=1e-9)


def test_a_hash_in_a_method_that_never_ran_keeps_its_64_bits_and_leaves_python_integers_alone():
    namespace = {}
    exec(rewrite(HEADER + "def f(t):\n    key = t * 92821 + 7\n    return key % 101\n"), namespace)
    assert namespace["f"](as_jax(LARGE)).tolist() == ((LARGE * 92821 + 7) % 101).tolist()
    assert namespace["f"](2**70) == (2**70 * 92821 + 7) % 101


@pytest.mark.parametrize(
    "body",
    [
        "t * 50257 + t",
        "(t * base + t) % 101",
        "(t * 50257 + t).argmax(-1)",
        "t @ torch.tensor([1, 50257, 9, 1000003, 7]) % 101",
    ],
)
def test_keys_in_code_that_never_ran_keep_their_64_bits(body):
    namespace = {}
    exec(rewrite(HEADER + f"def f(t, base):\n    return {body}\n"), namespace)
    assert (
        namespace["f"](as_jax(LARGE), 92821).tolist()
        == eval(body, {"torch": torch, "t": LARGE, "base": 92821}).tolist()
    )


@pytest.mark.parametrize("operator", ["sum", "nansum"])
def test_a_sum_that_asks_for_int64_gets_it(operator):
    namespace = {}
    exec(rewrite(HEADER + f"def f(t: torch.Tensor):\n    return t.{operator}(dtype=torch.long)\n"), namespace)
    assert namespace["f"](jnp.full(4, 2**30)).item() == 2**32


def test_a_confusion_matrix_counts_wide_keys():
    original, migrated, code = migrated_after(
        "n = int('6'); return torch.bincount((n * t + t)[0], minlength=49)", SMALL
    )
    assert migrated(as_jax(SMALL)).tolist() == original(SMALL).tolist(), code


def test_64_bit_buffers_are_loaded_whole():
    model = support.Module()
    model.register_buffer("primes", jnp.zeros(1, support.int64))
    model.load_state_dict({"primes": np.array([2654435761])})
    assert model.primes[...].tolist() == [2654435761]


def test_ids_past_32_bits_are_taken_whole_and_the_code_says_how_to_pass_them():
    snippet = Snippet("class Bucket(nn.Module):\n    def forward(self, ids):\n        return ids % 1000\n")
    ids = torch.tensor([2**40 + 5, 2**31])
    expected = snippet.torch["Bucket"]()(ids).tolist()
    model = snippet.migrated()["Bucket"]()
    assert "# TODO(migration): ids holds integers past 2**31" in snippet.code
    assert model(ids.numpy()).tolist() == jax.jit(model)(support.wide(ids.numpy())).tolist() == expected


@pytest.mark.parametrize(
    "body",
    [
        "return t * others[0] + others[0] - others[0] / t",
        "return t * np.sqrt(2.0) / np.float32(3) + np.int64(2)",
        "return t.mul(np.sqrt(2.0)).clamp(max=np.log(9.0)) * torch.tensor(0.5)",
        "return torch.maximum(t, others[0]) + torch.where(t > 1, t, others[0]) + t.mul(others[0])",
        "return t + (1.0 - (t > 1).long()) * -8.0",
        "t = t.clone(); t += torch.ones(5); t.mul_(torch.ones(5)); t /= np.sqrt(4.0); return t",
        "t = t.clone(); t.fill_(2).mul_(torch.ones(5)); t += 1; return t",
        "t = t.clone(); t.copy_(t * 2).add_(torch.ones(5)); t += 1; return t",
        "return t / 2**32",
    ],
)
def test_a_bfloat16_input_gives_pytorchs_dtype(body):
    half = torch.tensor(0.5)
    original, migrated, code = migrated_after(body, SMALL.float(), half)
    if "+=" in body:  # The verifier runs every example in bfloat16 too.
        original, migrated, code = migrated_after(body, SMALL.bfloat16(), half)
    assert_alike(original, migrated, code, SMALL.bfloat16(), half, tolerance=2e-2)


def test_a_0d_integer_leaves_bytes_as_they_are():
    pixels, step = torch.tensor([200, 3], dtype=torch.uint8), torch.tensor(100)
    assert_alike(*migrated_after("return t + others[0]", pixels, step), pixels, step)


def test_a_loader_hands_over_ids_past_32_bits_whole():
    rows = [{"id": 2**40 + 1, "label": 3}, {"id": 5, "label": 4}]
    (batch,) = support.DataLoader(rows, batch_size=2)
    assert batch["id"].tolist() == [2**40 + 1, 5]
    assert batch["label"].dtype == jnp.int32


def test_ordinary_layers_leave_jaxs_64_bit_setting_alone():
    source = support_library.support_source(
        ["LayerNorm", "Embedding", "cross_entropy", "scaled_dot_product_attention", "softmax"]
    )
    assert 'jax_explicit_x64_dtypes", "allow' not in source
    assert 'jax_explicit_x64_dtypes", "allow' in support_library.support_source(["wide"])
