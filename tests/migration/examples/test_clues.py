"""Examples from what a repository says about its models."""

import ast
import inspect
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent.atomic_files import write_files
from maxagent.migration.examples.finder import infer_examples
from maxagent.migration.project.tree import scan
from maxagent.migration.worker.discovery import guesses, settings, snippets
from maxagent.migration.worker.discovery.shrinking import STRENGTHS, smaller

MODELS = """import torch
import torch.nn.functional as F
from torch import nn


class Documented(nn.Module):
    def __init__(self, *, kind, image_size, dim):
        super().__init__()
        self.side, self.linear = {"square": image_size}[kind], nn.Linear(image_size, dim)

    def forward(self, image, *, gain):
        assert image.shape[-2] == self.side
        return self.linear(image) * gain


class Configured(nn.Module):
    def __init__(self, h):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv1d(h.channels, h.channels, size) for size in h.taps))

    def forward(self, x):
        return self.layers(x)


class Scripted(nn.Module):
    def __init__(self, cell, width):
        super().__init__()
        self.linear = {"affine": nn.Linear}[cell](width, width)

    def forward(self, x):
        return self.linear(x)


class Huge(nn.Module):
    def __init__(self, vocab_size=200_000, dim=1024):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, dim), nn.Linear(dim, vocab_size)

    def forward(self, tokens, targets=None):
        logits = self.head(self.embed(tokens))
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Heir(Scripted):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def forward(self, x):
        return -self.linear(x)
"""
README = """
```bash
pip install models
```

```python
import torch
from models import Documented as Net

net = Net(kind="square", image_size=256, dim=1024).cuda()
```

1. And then:
   ```py
   image = torch.randn(2, 256, 256, device="cuda")
   with torch.no_grad():
       print(net(image, gain=2))
   ```
"""
TRAIN = 'parser.add_argument("-c", "--cell", default="affine")\nparser.add_argument("--width", default=512)\n'


def test_examples_come_from_the_readme_configurations_and_defaults_and_are_small(tmp_path):
    files = {"models.py": MODELS, "README.md": README.replace("\n", "\r\n"), "train.py": TRAIN, "broken.json": "{"}
    files["configs/base.yaml"] = "seed: 1\nmodel:\n  api_key: secret\n  channels: 256\n  taps: [3, 5]\n"
    write_files(tmp_path / "repo", {path: text.encode() for path, text in files.items()})
    examples, obstacles = infer_examples(scan(tmp_path / "repo"), tmp_path)
    assert obstacles == {}
    lines = examples.source.replace('"', "'").replace("load('models').", "").split("    yield ")[1:]
    assert sorted(map(str.strip, lines)) == [
        "Configured(h=load('argparse').Namespace(channels=16, taps=[3, 5])), [torch.randn(2, 16, 32)], {}",
        "Documented(kind='square', image_size=64, dim=64), [torch.randn(2, 64, 64)], {'gain': 2}",
        "Heir(cell='affine', width=32), [torch.randn(2, 6, 32)], {}",
        "Huge(vocab_size=50, dim=64), [torch.randint(0, 50, (2, 6))], {'targets': torch.randint(0, 50, (2, 6))}",
        "Huge(vocab_size=50, dim=64), [torch.randint(0, 50, (2, 6))], {}",
        "Scripted(cell='affine', width=32), [torch.randn(2, 6, 32)], {}",
    ]


STATEMENTS = st.sampled_from(
    [
        "from m import A",
        "import m.n as A",
        "a = A(b)",
        "b = [b, b, b, b]",
        "b = 1",
        "b = unknown",
        "a(b)",
        "for b in c: a(b)",
        "def f(b): a(b)",
        "a, b = b, a",
        "a = a.to(device)",
        "oops(",
    ]
)


@given(st.lists(STATEMENTS, max_size=20))
def test_a_usage_names_nothing_that_an_examples_file_lacks(statements):
    blocks = ["from m import A\nb = 2\na = A(b)", *statements]
    usages = snippets.in_document("".join(f"```python\n{block}\n```\n" for block in blocks))
    assert ast.unparse(usages[0].construction) == "load('m').A(2)"
    for usage in usages:
        names = {node.id for node in ast.walk(usage.call or usage.construction) if isinstance(node, ast.Name)}
        assert names == {"load"}


@given(st.recursive(st.none() | st.floats() | st.text(), lambda inner: st.dictionaries(st.text("ab if1"), inner)))
def test_any_settings_can_be_written_as_keywords(content):
    for found in settings.in_file("a.json", json.dumps(content)):
        assert eval(f"dict({', '.join(f'{name}={value!r}' for name, value in found.items())})") == found


@pytest.mark.parametrize(
    ("name", "guess"),
    [("action_dim", "32"), ("act_layer", "torch.nn.ReLU"), ("mlp_dims", "(48,) * 6"), ("num_residual_streams", "4")],
)
def test_a_guess_has_the_type_that_the_whole_name_suggests(name, guess):
    assert guesses.for_parameter(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY))[0] == guess


@given(width=st.integers(1, 5000), strength=st.sampled_from(STRENGTHS))
def test_a_smaller_width_divides_the_original(width, strength):
    small = smaller("hidden_dim", width, strength)
    assert width % small == 0 and small >= min(width, 16)
    assert smaller("patch_size", width, strength) == width


WRAPPERS = """import torch
from torch import nn


class Masked(nn.Module):
    def __init__(self, *, encoder, dim):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(dim, encoder.side)

    def forward(self, image):
        return self.head(self.encoder(image, gain=1))


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(7, 1)

    def forward(self, x, **kwargs):
        return x.sum() * self.embed(kwargs["labels"])


class Tapped(nn.Module):
    def __init__(self, *, depth, layer_indices, kind, trunk_dim=8192):
        super().__init__()
        self.layers = nn.ModuleList({"plain": nn.Linear}[kind](trunk_dim, trunk_dim) for _ in range(depth))
        self.layer_indices = layer_indices

    def forward(self, x, *, gain):
        return gain * sum(self.layers[index](x) for index in self.layer_indices)


class Averaged(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        return x[: self.count - 4].mean()
"""
TEST = """import pytest, torch
from wrappers import Tapped

@pytest.mark.parametrize("kind, depth", [("absent", 1), ("plain", 3)])
def test_tapped(kind, depth):
    for gain in (1, 5):
        Tapped(depth=depth, layer_indices=(0, 2), kind=kind)(torch.randn(2, 8192), gain=gain)
"""


def test_examples_wrap_the_repositorys_own_models_and_take_values_from_loops_and_tests(tmp_path):
    files = {"models.py": MODELS.partition("class Configured")[0], "README.md": README}
    files |= {"wrappers.py": WRAPPERS, "tests/test_tapped.py": TEST}
    write_files(tmp_path / "repo", {path: text.encode() for path, text in files.items()})
    examples, _ = infer_examples(scan(tmp_path / "repo"), tmp_path)
    lines = examples.source.replace('"', "'").replace("load('models').", "").replace("load('wrappers').", "")
    assert sorted(map(str.strip, lines.split("    yield ")[1:])) == [
        "Averaged(count=32), [torch.randn(2, 3, 32, 32)], {}",  # The first guess, 4, gives NaN.
        "Conditioned(), [torch.randn(2, 6, 7)], {'labels': torch.rand(2, 7)}",
        "Documented(kind='square', image_size=64, dim=64), [torch.randn(2, 64, 64)], {'gain': 2}",
        "Masked(encoder=Documented(kind='square', image_size=64, dim=64), dim=64), [torch.randn(2, 64, 64)], {}",
        "Tapped(depth=3, layer_indices=(0, 2), kind='plain', trunk_dim=512), [torch.randn(2, 512)], {'gain': 5}",
    ]
