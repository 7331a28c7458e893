"""What the verifier catches, what it lets pass, and what it survives.

The JAX side of each module is written here by hand, so that these tests do not depend on the rules.
"""

import subprocess
import sys
from typing import NamedTuple

import pytest
from parity import HEADER

from maxagent.migration import support_library
from maxagent.migration.examples.recording import Examples, record
from maxagent.migration.output.parity_export import parity_files
from maxagent.migration.output.statuses import module_statuses
from maxagent.migration.project.tree import scan
from maxagent.migration.rewrite import rewrite_project
from maxagent.migration.verify.verification import Verifier

JAX_HEADER = "import jax, time\nimport jax.numpy as jnp\nimport nnx_support as support\nnn = support\n"
ROWS = "torch.randn(4, 6)"
FLAG = "torch.tensor(True)"  # It takes the fewest trials.


class Twins(NamedTuple):
    """The two bodies of `forward(self, x)`, and what the module's reason must mention."""

    in_torch: str
    in_jax: str
    reason: str = "matches PyTorch"
    example: str = ROWS
    constructor: str = "pass"


LINEAR = "self.fc = nn.Linear(6, 6, bias=False); self.loss = None"
WRONG = {
    "Kink": Twins("return x.abs()", "return jnp.where(x >= 0, x, -x)", "backward pass on zeros"),
    "Padding": Twins(
        "return self.fc(x).std(-1)", "return self.fc(x).std(-1, ddof=1)", "is not finite", constructor=LINEAR
    ),
    "Ties": Twins("return x.max(-1).values", "return x.max(-1)", "backward pass on zeros"),
    "Repeats": Twins(
        "return torch.zeros(9).index_add(0, x[:3], torch.ones(3))",
        "return jnp.zeros(9).at[x].set(1)",
        "on zeros",
        "torch.tensor([0, 3, 1])",
    ),
    "Hash": Twins("return x * 92821 % 101", "return x * 92821 % 101", "on large integers", "torch.arange(6)"),
    "Bytes": Twins(
        "return x.cumsum(0)", "return x.cumsum(0).astype(int)", "on large integers", "torch.arange(6).byte()"
    ),
    "Empty": Twins(
        "return x.sum(-1) / x.sum(-1).clamp(min=1)",
        "return x.sum(-1) / x.sum(-1)",
        "with a mask's row all false",
        "torch.ones(3, 3).tril().bool()",
    ),
    "Unsigned": Twins("return x.sum()", "return x.sum()", "output is uint32", "torch.ones(6).byte()"),
    "Promoted": Twins("return x * 2", "return x * jnp.float32(2)", "output is float32", f"{ROWS}.bfloat16()"),
    "Truncated": Twins("return x // 2**20", "return x // 2**20", "output differs", "torch.tensor([2**40, 5])"),
    "Masked": Twins("return x.masked_fill(x < 0, -1e9)", "return jnp.where(x < 0, -1e9, 2 * x)", "output differs"),
    "Doubled": Twins(
        "self.loss = x.mean(); return x", "self.loss = 2 * x.mean(); return x", "attribute loss differs", ROWS, LINEAR
    ),
    "Detached": Twins(
        "self.loss = x.mean() / 100; return x",
        "self.loss = jax.lax.stop_gradient(x.mean() / 100); return x",
        "backward pass from attribute loss",
    ),
    "Extra": Twins("return x", "return x, x", "it returns output[0], and PyTorch returns output", FLAG),
    "Lacking": Twins("return x, x", "return [x]", "output[1] is missing", FLAG),
    "Counter": Twins("self.n += 1; return x", "self.n = 1; return x", "attribute n differs", ROWS, "self.n = 0"),
}
RIGHT = {
    "AllMasked": Twins(
        "return F.scaled_dot_product_attention(x, x, x, torch.full((3, 3), -3e38))",
        "return jax.nn.softmax(x @ x.mT / 2 - 3e38) @ x",
        example="torch.randn(1, 1, 3, 4)",
    ),
    "Twice": Twins("return self.norm(x)", "return self.norm(x)", constructor="self.norm = nn.LayerNorm(6)"),
    "Top": Twins("return x.topk(2).indices", "return 5 - jax.lax.top_k(x[:, ::-1], 2)[1]"),
    "Pooled": Twins(
        "return self.fc(x).max(0).values", "return self.fc(x).max(0)", constructor="self.fc = nn.Linear(6, 6)"
    ),
    "Normalised": Twins(
        "return F.layer_norm(x * 0.77, (6,), eps=1e-12)",
        "h = x * 0.77; h -= (h / 6).sum(-1, keepdims=True); return h / jnp.sqrt((h * h).mean(-1, keepdims=True) + 1e-12)",
    ),
    "Slots": Twins(
        *["self.at = [time.time() % 100]; self.slots[1] = x; return x"] * 2, constructor="self.slots = [None] * 2"
    ),
    "Sampling": Twins(
        "return torch.multinomial(x.softmax(-1), 1)[:, 0]",
        "return jax.random.categorical(jax.random.key(0), x)",
    ),
    "Statistics": Twins(*["self.seen['n'] += 1; return x"] * 2, "not under jit", ROWS, "self.seen = {'n': 0}"),
    "CachedByDevice": Twins(
        "self.seen[x.device] = x.detach() * 3, x * x; return x",
        "self.seen[jax.devices()[0]] = x * 3, x * x; return x",
        constructor="self.seen = {}",
    ),
    "Overwriting": Twins("return x.mul_(2)", "return x * 2", "changes an argument in place"),
}


BROKEN = {
    "Misspelt": Twins("return x", "return x.nothing()", "AttributeError", FLAG),
    "Importing": Twins("return x", "import torch; return x", "it needs a library that is built on torch", FLAG),
}
UNSUPPORTED = {"torch": "nn.Identity()", "jax": "support.Untranslated('Exotic')()"}
FAMILY = {
    "Leaf": Twins(*["return self.fc(x)"] * 2, constructor=LINEAR),
    "Configured": Twins(*["return x * self.gain"] * 2, constructor="self.gain = size()"),
    "Dependent": Twins(*["return x + self.size"] * 2, constructor="self.size = size"),
    "Faulty": Twins("return x * 2", "return x * 3"),
    "Middle": Twins(
        *["return self.all(x)"] * 2, constructor="self.all = nn.Sequential(EXOTIC, Configured(lambda: 3), Leaf())"
    ),
    "Outer": Twins(
        *["return self.c(self.b(self.a(x)))"] * 2,
        constructor="size = len(EXOTIC._modules); self.a = Dependent(size); self.b = Middle(); self.c = Faulty()",
    ),
}
DEADLY = {
    "Fragile": Twins(
        "return os.abort() if x.dtype == torch.bfloat16 else torch.empty(2**50) if self.training else x", "return x"
    ),
    "Greedy": Twins("return torch.empty(2**50)", "return x"),
    "Huge": Twins("return x", "return x", constructor="bytes(2**50)"),
}


def classes_for(side):
    method = "forward" if side == "torch" else "__call__"
    return "".join(
        f"class {name}(nn.Module):\n    def __init__(self, size=6):\n        super().__init__()\n"
        f"        {twins.constructor.replace('EXOTIC', UNSUPPORTED[side])}\n"
        f"    def {method}(self, x):\n        {twins.in_torch if side == 'torch' else twins.in_jax}\n"
        for name, twins in (DEADLY | WRONG | RIGHT | BROKEN | FAMILY).items()
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("twins")


@pytest.fixture(scope="module")
def verification(folder):
    """The result of each case, and each module's status. The parity tests are left in `folder`."""
    source, out = f"import os, time\n{HEADER}{classes_for('torch')}", folder / "out"
    (folder / "net.py").write_text(source)
    out.mkdir()
    (out / "net.py").write_text(JAX_HEADER + classes_for("jax"))
    (out / "nnx_support.py").write_text(
        support_library.support_source(["LayerNorm", "Linear", "Sequential", "Untranslated"])
    )
    examples = "from net import *\ndef examples():\n" + "".join(
        f"    model = {name}()\n    yield model, ({twins.example},), {{}}\n"
        for name, twins in (DEADLY | WRONG | RIGHT | BROKEN | {"Outer": FAMILY["Outer"]}).items()
    )
    examples += "    model = Twice()\n" + f"    yield model, ({ROWS},), {{}}\n" * 2  # The first changes its weights.
    tree, given = scan(folder / "net.py"), Examples(examples, "examples.py")
    recording = record(tree, given, folder / "recording")
    case_results = Verifier(tree, out, given, examples, folder).verify(recording)
    for path, content in parity_files(case_results, recording.folder, examples, None).items():
        (out / path).parent.mkdir(exist_ok=True)
        (out / path).write_bytes(content)
    classes = rewrite_project({"net.py": source}, recording.observations).classes
    statuses = module_statuses(classes, case_results, [], recording.observations, "no example runs it", {})
    return case_results, {status.name: status for status in statuses}


@pytest.fixture
def case_results(verification):
    return verification[0]


@pytest.fixture
def modules(verification):
    return verification[1]


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_that_random_floats_hide_is_a_mismatch(modules, name):
    assert WRONG[name].reason in modules[name].reason
    assert modules[name].status == "mismatch"


@pytest.mark.parametrize("name", RIGHT)
def test_what_pytorch_leaves_open_raises_no_alarm(modules, name):
    assert RIGHT[name].reason in modules[name].reason
    assert (modules[name].status, modules[name].jittable) == ("verified", name != "Statistics")


def test_the_parity_tests_check_attributes_and_dtypes(modules, folder):
    out = folder / "out"
    code = (out / "net.py").read_text().replace("self.slots[1] = x", "self.slots[1] = -x")
    (out / "net.py").write_text(code.replace("return x * 2\n", "return (x * 2).astype(jnp.complex64)\n"))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=line",
        "-k",
        "Slots or Overwriting or Statistics",
        "parity_tests",
    ]
    printed = subprocess.run(command, cwd=out, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed" in printed
    assert "attribute slots[1]" in printed
    assert "output is complex64" in printed


def test_a_constructor_that_fails_does_not_hide_its_children(modules):
    assert [modules[name].status for name in FAMILY] == [*["verified"] * 3, "mismatch", "unsupported", "unsupported"]
    assert "building it raised NotImplementedError: Exotic" in modules["Middle"].reason


def test_what_pytorch_does_not_survive_costs_only_that_example_or_check(modules):
    assert [modules[name].status for name in DEADLY] == ["verified", "unverified", "unverified"]
    assert "not compared in bfloat16, where PyTorch was killed by signal 6" in modules["Fragile"].reason
    assert "not compared in train mode, where PyTorch ran out of memory" in modules["Fragile"].reason
    assert "example 2, where PyTorch ran out of memory" in modules["Greedy"].reason
    assert "example 3, where PyTorch ran out of memory" in modules["Huge"].reason


@pytest.mark.parametrize("name", BROKEN)
def test_a_failure_has_its_phase_and_its_exception_as_data(case_results, folder, name):
    parity = next(result.parity for result in case_results if result.case.name == name)
    assert (parity.status, parity.phase) == ("unsupported", "calling")
    assert BROKEN[name].reason in parity.reason
    assert parity.reason.startswith(f"calling it in eval mode raised {parity.raised.kind}: ")
    assert BROKEN[name].in_jax in (folder / "out" / parity.raised.file).read_text().splitlines()[parity.raised.line - 1]
