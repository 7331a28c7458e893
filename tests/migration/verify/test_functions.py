"""Functions and methods as examples. The source is migrated by rules, and each fault is then an edit of the result."""

import enum
import re
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
from PIL import Image

import maxagent
from maxagent.migration.output.report_contents import headline
from maxagent.migration.protocol.cases import FunctionPlan
from maxagent.migration.protocol.file_bytes import byte_difference
from maxagent.migration.verify.coverage import coverage_of
from maxagent.migration.worker.shared.function_calls import Framework, FunctionCaller

SOURCE = """
import itertools, json, struct
import numpy as np
import torch
from torch import nn

class Talker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(5, 5), nn.Dropout(0.1)
    def forward(self, tokens):
        return self.drop(self.embed(tokens))
    @torch.inference_mode()
    def generate(self, tokens, steps, temperature=1.0):
        last = tokens[:, -1]
        for _ in range(steps):
            chances = (self(last) / temperature).softmax(-1)
            last = torch.multinomial(chances, 1)[:, 0]
            tokens = torch.cat([tokens, last[:, None]], 1).clamp(max=4)  # The clamp compiles for each length.
        return tokens

class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = torch.zeros(1)
    def forward(self, flag):
        self.seen = torch.cat([self.seen, self.seen[:1]])
        return flag * 2

class Branching(nn.Module):
    def forward(self, flag):
        if flag.item():
            return flag * 2
        return flag * 3

class Meter:
    def __init__(self):
        self.total = 0
    def __call__(self, flag):
        self.total = self.total + flag * 2

def export(model, path):
    with open(path, "wb") as file:
        file.write(struct.pack("<ib", 7, 1))
        file.write(model.embed.weight.detach().exp().numpy().tobytes())

def save(model, folder):
    torch.save({"step": 3, "weights": model.state_dict()}, folder + "/last.pt")
    with open(folder + "/log.json", "w") as file:
        json.dump({"mean": model.embed.weight.exp().mean().item()}, file)
    return folder

def restore(path):
    return torch.load(path)["w"] * 2

def penalty(flag, weight):
    return weight.square().sum() - weight.detach().sum()

def spell(samples):
    return "-" * 50 + str(int(torch.from_numpy(samples).argmax()))

def remember(cache, flag):
    cache["last"] = flag * 5

def bump(counts):
    counts += 77

def bump_twice(counts):
    bump(counts)
    bump(counts)
    return counts + 1

def pick(flag):
    chances = torch.tensor([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]])
    many = torch.distributions.Categorical(chances).sample((4,))
    return many, torch.multinomial(chances, 5, True), torch.multinomial(chances, 2), torch.rand(2) - torch.rand(2)

def silent(flag):
    flag.sum()

def ticking(flag, clock=itertools.count()):
    return flag + next(clock)

def batches(flag):
    return len(torch.utils.data.DataLoader([flag]))

def reset(model):
    nn.init.trunc_normal_(model.embed.weight)

def learn(model):
    model.embed.weight.sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

OWN = nn.Linear(1, 1)
def hidden(flag):
    return OWN(flag.float()[None])

def never_called(x):
    return x.relu()
"""
EXAMPLES = """
import functools, tempfile
import numpy as np
import torch
import net

def examples():
    model, flag = net.Talker(), torch.tensor(True)
    yield model.generate, (torch.tensor([[1], [3]]), 4), {"temperature": 0.9}
    yield net.export, (model, "model.bin"), {}
    yield functools.partial(net.save, model), (tempfile.mkdtemp(),), {}
    torch.save({"w": torch.randn(3)}, "given.pt")
    yield net.restore, ("given.pt",), {}
    weight = torch.randn(5, 5)
    yield lambda flag: net.penalty(flag, model.embed.weight * weight), (flag,), {}
    yield net.spell, (np.random.default_rng().random(99),), {}
    yield net.remember, ({}, flag), {}
    yield net.bump, (torch.tensor(0),), {}
    yield net.Meter(), (flag,), {}
    yield net.pick, (flag,), {}
    yield net.silent, (flag,), {}
    yield net.ticking, (flag,), {}
    yield net.hidden, (flag,), {}
    yield net.batches, (flag,), {}
    yield net.reset, (model,), {}
    yield net.learn, (model,), {}
    yield net.Growing().forward, (flag,), {}
    yield net.Branching(), (flag,), {}
"""
LAMBDA = "the lambda on line 15"
# By function: a pattern in the migrated file, what it becomes, and what the reason must then say.
FAULTS = {
    "Talker.generate": (r"/ temperature", "/ temperature * 1.002", "the distribution of draw 1 differs"),
    "export": (r"7, 1\)", "6, 1)", "file model.bin differs in 1 of its 105 bytes, the first at offset 0"),
    "save": (r'"step": 3', '"step": 4', "file <folder>/last.pt['step'] differs"),
    "restore": (r'\["w"\] \* 2', '["w"] * 3', "output differs"),
    LAMBDA: (r"jax.lax.stop_gradient\(weight\)", "weight", "in the backward pass"),
    "spell": (r"str\(int", "str(1 + int", "it returns output='---"),
    "remember": (r"flag \* 5", "flag * 6", "argument cache['last'] differs"),
    "bump": ("77", "78", "argument counts differs"),
    "Meter.__call__": (r"\+ flag \* 2", "+ flag * 3", "attribute self.total differs"),
    "pick": (r"rngs.uniform\(\(2,\)\) - rngs.uniform\(\(2,\)\)", "0 * rngs.uniform((2,))", "output[3] differs"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    (folder / "src").mkdir()
    (folder / "src/net.py").write_text(SOURCE)
    (folder / "examples.py").write_text(EXAMPLES)
    return folder


@pytest.fixture(scope="module")
def result(folder):
    return maxagent.migrate(folder / "src", folder / "out", examples=folder / "examples.py", runs=folder / "runs")


@pytest.fixture(scope="module")
def faulty(folder, result):
    shutil.copytree(folder / "out", folder / "faulty")
    code = (folder / "out/net.py").read_text()
    for pattern, fault, _ in FAULTS.values():
        code, count = re.subn(pattern, fault, code)
        assert count == 1, (pattern, code)
    (folder / "faulty/net.py").write_text(code)
    return maxagent.verify(folder / "faulty", mesh=None, runs=folder / "runs")


def by_name(statuses):
    return {status.name: status for status in statuses}


@pytest.mark.parametrize("name", FAULTS)
def test_a_function_verifies_and_a_fault_in_it_shows(result, faulty, name):
    sound, broken = by_name(result.functions)[name], by_name(faulty.functions)[name]
    assert sound.status == "verified", sound.reason
    assert FAULTS[name][2] in broken.reason
    assert broken.status == "mismatch"


def test_only_a_failing_function_fails_the_migration(result, faulty):
    assert {module.status for module in (*result.modules, *faulty.modules)} == {"verified"}
    assert (result.succeeded, faulty.succeeded) == (True, False)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("silent", "nothing that can be compared"),
        ("ticking", "two identical calls differ"),
        ("hidden", "a Linear"),
        ("batches", "data loading"),
        ("reset", "truncated normal"),
        ("learn", "steps an optimiser"),
    ],
)
def test_a_function_that_cannot_be_compared_says_why(result, name, reason):
    status = by_name(result.functions)[name]
    assert reason in status.reason
    assert status.status == "unverified"


def test_the_report_leads_with_the_share_that_was_compared(folder, result, faulty):
    (file,) = result.coverage
    # These are the building of OWN, and the bodies of the functions that were not called or not compared.
    assert (file.file, file.statements - file.compared, file.matched) == ("net.py", 12, file.compared)
    assert (folder / "out/MIGRATION.md").read_text().split("\n\n")[1] == headline(result.to_json())
    assert f"({file.compared} of {file.statements})." in headline(result.to_json())
    assert "ran only where results differ" in headline(faulty.to_json())


def test_slow_lines_are_those_of_the_migrated_file(folder, result):
    lines = (folder / "out/net.py").read_text().splitlines()
    found = [(slow.kind, lines[slow.line - 1].strip()) for slow in result.slow_lines]
    assert [kind for kind, _ in found] == ["recompiles", "recompiles", "eager"], found
    for (_, line), start in zip(found, ["tokens = ", "self.seen = ", "if flag.item()"], strict=True):
        assert line.startswith(start)
    assert "## Slow under JAX" in (folder / "out/MIGRATION.md").read_text()


def test_the_parity_tests_repeat_functions(folder, faulty):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "-k", "lambda or spell", "parity_tests"]
    printed = subprocess.run(command, cwd=folder / "faulty", capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in printed  # They compare no gradients.
    assert "spell" in printed


@pytest.mark.parametrize(
    "make",
    [
        lambda number: {7, number},
        lambda number: range(number),
        lambda number: {"a": number}.values(),
        lambda number: iter([number]),
        lambda number: np.array(["a", str(number)]),
        lambda number: enum.Enum("Label", "cat dog")(number),
        lambda number: Image.new("L", (2, 2), number),
        lambda number: types.SimpleNamespace(score=1.0, text=str(number)),
    ],
    ids=["set", "range", "view", "iterator", "words", "enum", "image", "record"],
)
def test_no_part_of_a_result_is_passed_over(make, tmp_path, monkeypatch):
    def results(number):
        framework = Framework(lambda value: False, types.ModuleType, np.load, lambda value: value)
        caller = FunctionCaller(FunctionPlan(file=""), [lambda: (0.5, make(number)), (), {}], framework)
        return {label.text: array.tolist() for label, array in caller.call(None, [], (), {}).items()}

    monkeypatch.chdir(tmp_path)
    assert results(1) == results(1) != results(2)


def test_floats_in_a_file_may_round_but_nothing_else_may_differ():
    def differing(left, right, header=b""):
        return byte_difference(*(np.frombuffer(header + array.tobytes(), np.uint8) for array in (left, right))).offsets

    generator = np.random.default_rng(0)
    for dtype in (np.float32, np.float64):
        values = np.append(generator.standard_normal(200), 0).astype(dtype)
        rounded = values + (1e-7 * generator.standard_normal(201)).astype(dtype)
        for length in range(8):
            assert not len(differing(values, rounded, bytes(length)))
        assert len(differing(values, values * dtype(1.001)))
        assert len(differing(values, np.append(values[:-1], dtype(np.nan))))
    for dtype in (np.int8, np.int32, np.int64):
        integers = generator.integers(-100, 100, 200).astype(dtype)
        assert len(differing(integers, integers + dtype(1)))
    assert list(differing(np.int32([5, 0, 9]), np.int32([5, 1, 9]))) == [4]
    assert not len(differing(np.int8([]), np.int8([])))


def test_declarations_are_no_statements_and_a_run_that_raised_compares_nothing():
    source = 'import os\nLIMIT = 3\nprint(LIMIT)\nclass A:\n    size: int = 1\n    def f(self):\n        "Doc."\n        a = 1\n        return a\n'
    runs = [("verified", {"a.py": [1, 2, 8]}), ("mismatch", {"a.py": [8, 9]}), ("unsupported", {"a.py": [3]})]
    (file,) = coverage_of({"a.py": source, "empty.py": "import os\n"}, runs)
    assert (file.statements, file.compared, file.matched) == (3, 2, 1)
