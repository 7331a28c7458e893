"""Code that no example ran means what it meant in PyTorch, or is marked."""

import sys
import textwrap
import types

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from parity import HEADER, as_arrays, assert_same, rewrite, standard_inputs, to_jax

from maxagent.migration.rewrite import rewrite_project
from maxagent.migration.rewrite.analysis import members

MATRIX = torch.tensor([[1.0, -2.0, 4.0], [3.0, 0.5, -1.0]])


def both(source):
    """The namespaces of the original and of its migration without observations, and the migrated code."""
    source = HEADER + "import numpy as np\nfrom typing import *\n" + textwrap.dedent(source)
    code, original, migrated = rewrite(source), {"__name__": "snippet"}, {"__name__": "snippet"}
    exec(source, original)
    exec(code, migrated)
    return original["f"], migrated["f"], code


def check(source, *arguments):
    original, migrated, code = both(source)
    given = to_jax(arguments or (MATRIX,))
    expected = original(*(argument.clone() for argument in arguments or (MATRIX,)))
    assert "TODO(migration)" not in code, code
    assert_same(as_arrays(migrated(*given)), as_arrays(expected), code)
    return code


SHARED_WITH_NUMPY = (
    "x.transpose(0, 1), x.max(1), x.min(0)[1], x.std(), x.var(0), x.repeat(2, 1), x.flatten()[1:].cumsum(0)"
)


def test_an_unknown_receiver_may_be_a_tensor():
    check(f"def f(x): return {SHARED_WITH_NUMPY}")
    check(
        "def f(x): return x.split(2), x.sort(), x.squeeze(0), x.flatten(0), x.abs(), x.float(), x.data, x.to(x), x.argsort(0)"
    )
    check("def f(x, y): return x.max(y), torch.min(x, y), torch.Tensor(y.tolist())", MATRIX, -MATRIX)
    check("def f(x, i): return x[i], x.min(i[0].item())", MATRIX, torch.tensor([1, 0]))
    check("def f(x):\n    x[0] = 1\n    x[:, 1] += 2\n    return x")


def test_an_unknown_receiver_may_be_anything_else():
    original, migrated, code = both(f"def f(x): return {SHARED_WITH_NUMPY.replace('min(0)[1]', 'min(0)')}")
    for ours, theirs in zip(migrated(MATRIX.numpy()), original(MATRIX.numpy()), strict=True):
        assert type(ours) is type(theirs), code
        np.testing.assert_array_equal(ours, theirs)
    _, migrated, _ = both("""
        class Batch:
            data = "rows"
            def size(self): return 3
            def to(self, device): return "moved"

        def f(line, separator, table, key, make, device):
            table[key] += 1
            batch = make(Batch)
            return line.split(separator), table, batch.size(), batch.data, batch.to(device)
    """)
    counts = {"a": 1}
    assert migrated("a,b", ",", counts, "a", lambda cls: cls(), "cpu") == (["a", "b"], {"a": 2}, 3, "rows", "moved")
    assert type(counts["a"]) is int


def test_a_dictionary_of_unknown_origin_is_still_changed_for_its_caller():
    _, migrated, _ = both("""
        def count(counts, key):
            counts[key] += 1
            return len(counts)

        def put(table, key):
            table[key] = 0
            return table

        def f(counts, key, other):
            count(counts, key)
            put(counts, other)
    """)
    counts = {"a": 1}
    migrated(counts, "a", "b")
    assert counts == {"a": 2, "b": 0}


def test_a_list_of_unknown_origin_is_still_swapped():
    _, migrated, _ = both("def f(items, i, j):\n    items[i], items[j] = items[j], items[i]\n    return items")
    assert migrated(["a", "b"], 0, 1) == ["b", "a"]


def test_strings_lists_and_numpy_arrays_are_left_as_they_are():
    body = textwrap.dedent("""
        def f(line, names, seen, path, image: np.ndarray, separator):
            names.sort()
            seen.add(line)
            with open(path) as file:
                rows = [row.split(separator) for row in file]
            first = line.split(",")[0].split(separator)
            return line.split(), line.split(separator), first, rows, image.transpose(1, 0).std(), np.load(path).max(1), names.index(line)
    """)
    assert rewrite("import torch\nimport numpy as np\n" + body).endswith(body)


INFERRED = {
    "optional": "def f(x: Optional['torch.Tensor']): return x.transpose(0, 1)",
    "union": "def f(x: torch.Tensor | None = None): return x.std()",
    "container": "def g(xs: Dict[str, List[torch.Tensor]]): return [x.max(1) for x in xs['a']]\ndef f(x): return g({'a': [x]})",
    "return annotation": "def g(x) -> tuple[int, torch.Tensor]: return 1, x\ndef f(x):\n    n, y = g(x)\n    return y.split(n)",
    "returned value": "def g(x): return torch.relu(x), 'a b'\ndef f(x):\n    y, text = g(x)\n    return y.split(len(text.split(None)))",
    "call site": "def g(rows, by): return rows.split(by)\ndef f(x): return g(torch.relu(x), by=1)",
    "class attribute": "class A:\n    w: torch.Tensor\ndef g(a: A): return a.w.var()\ndef f(x):\n    a = A()\n    a.w = x\n    return g(a)",
    "constructor": "class A:\n    def __init__(self, w): self.w = w\ndef f(x): return A(torch.relu(x)).w.repeat(1, 2)",
    "flow order": "def f(x: torch.Tensor):\n    a = x.std()\n    x = x.numpy()\n    x = x.std(0)\n    x = torch.from_numpy(x)\n    return a, x.std()",
    "later use": "def f(x): return torch.matmul(x.transpose(0, 1), x.abs())",
    "accumulator": "def f(x: torch.Tensor):\n    total = 0\n    for row in x:\n        total += row\n    return total.std()",
    "type test": "def f(x):\n    if isinstance(x, np.ndarray):\n        return x.std()\n    assert torch.is_tensor(x)\n    return x.std()",
    "loop": "def f(x: torch.Tensor):\n    return [a.std() + b.var() for i, (a, b) in enumerate(zip(x, x.unbind(0)))]",
}


@pytest.mark.parametrize("source", INFERRED.values(), ids=INFERRED)
def test_what_can_be_inferred_needs_no_test_at_run_time(source):
    assert "is_array" not in check(source)


def test_modules_in_code_that_never_ran():
    check("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(3, 2)

        def tap(holder, seen):
            holder[0].register_forward_hook(lambda module, args, output: seen.append(output * 0))

        def convert(model, to):
            return model.float().to(to)

        def f(x):
            net, seen = Net(), []
            def attach(part: nn.Module):
                if isinstance(part, Net):
                    tap(*[[part.fc], seen])
            net.apply(attach)
            output = convert(*[net, "cpu"]).fc(x)
            return seen, torch.zeros_like(output)
    """)


@pytest.mark.parametrize(
    "body",
    [
        "return torch.relu(x).transpose",
        "return getattr(torch.relu(x), 'std')()",
        "return x.register_hook(print)",
        "return x.as_strided((1,), (1,))",
        "x[i] = 1",
        "return x.grad_fn",
    ],
)
def test_what_has_no_translation_is_marked_and_raises(body):
    _, migrated, code = both(f"def f(x, i):\n    {body}")
    assert "TODO(migration)" in code
    with pytest.raises((NotImplementedError, TypeError)):
        bool(migrated(jnp.ones(2), 0))


def test_an_optimiser_keeps_its_own_zero_grad():
    check("""
        def reset(parts):
            for part in parts:
                part.zero_grad()

        def f(x):
            layer = nn.Linear(3, 2)
            reset(*[[layer, torch.optim.SGD(layer.parameters(), 0.1)]])
            return x
    """)


def test_every_method_of_a_tensor_is_known_by_name():
    methods = [name for name in dir(torch.Tensor) if name[0] != "_" and callable(getattr(torch.Tensor, name))]
    assert [name for name in methods if not members.is_tensor_method_name(name)] == []


SILU = "from torch.nn.functional import silu"
GUARDS = {
    "None": f"try:\n    {SILU}\nexcept ImportError:\n    silu = None",
    "None first": f"silu = None\ntry:\n    {SILU}\nexcept ImportError:\n    pass",
    "function": f"try:\n    {SILU}\nexcept ImportError:\n    def silu(x): return x",
    "raising": f"try: {SILU}\nexcept Exception as error: raise RuntimeError from error",
    "if": f"if len('a'):\n    {SILU}\nelse:\n    silu = lambda x: x",
    "else": f"if len(''):\n    {SILU}\nelse:\n    from torch.nn.functional import relu as silu",
    "if or None": f"if len(''):\n    {SILU}\nelse:\n    silu = None",
    "accelerator": "try:\n    from apex.fused import silu\nexcept ImportError:\n    silu = F.relu",
    "accelerator or None": "try:\n    from flash_attn.ops import silu\nexcept ImportError:\n    silu = None",
    "flag": "try:\n    import triton\n    FAST = True\nexcept ImportError:\n    FAST = False\nsilu = F.relu if FAST else F.silu",
    "namespace": "try:\n    import torch.nn.functional as G\nexcept ImportError:\n    G = None\nsilu = G.silu if G else None",
    "wrapped": f"{SILU}\nsilu = (lambda inner: lambda x: 2 * inner(x))(silu)",
    "lazy": f"silu = None\ndef load():\n    global silu\n    {SILU}\nload()",
    "by name": "import importlib\nG = importlib.import_module('torch.nn.functional')\nsilu = G.silu",
    "alias": "largest = torch.max\nsilu = lambda x: largest(x, 1).indices",
}


@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_guarded_and_aliased_imports(guard):
    source = f"{guard}\ndef f(x): return x if silu is None else silu(x)"
    original, migrated, code = both(source)
    assert_same(as_arrays(migrated(to_jax(MATRIX))), as_arrays(original(MATRIX)), code)
    assert "import torch" not in code and "from torch" not in code


def test_names_and_arguments_are_followed_across_files(monkeypatch):
    sources = {
        "compat.py": f"{GUARDS['None']}\ndef spread(rows): return rows.std()",
        "user.py": "from compat import silu, spread\ndef f(x): return spread(silu(x))",
    }
    migrated = rewrite_project(sources, {}).sources
    assert "is_array" not in migrated["compat.py"]
    for path, code in migrated.items():
        monkeypatch.setitem(sys.modules, path[:-3], types.ModuleType(path[:-3]))
        exec(code, vars(sys.modules[path[:-3]]))
    x = standard_inputs()["m"]
    assert float(sys.modules["user"].f(to_jax(x))) == pytest.approx(torch.nn.functional.silu(x).std().item())


def test_a_value_that_is_appended_to_a_list_is_not_taken_for_a_container():
    check("""
        def f(x):
            ends, last = [], x.shape[-1] - len(x)
            ends.append(last)
            position = last
            position += 1
            return torch.tensor([position, last, *ends])
    """)
