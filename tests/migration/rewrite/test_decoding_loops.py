"""Migrated decoding loops of many shapes: PyTorch's tokens, and no compilation for each of them."""

import textwrap

import jax.numpy as jnp
import pytest
import torch
from compilations import counted_compilations
from flax import nnx
from parity import HEADER, Snippet, rewrite

MODELS = """
class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(31, 8), nn.Embedding(32, 8)
        self.key, self.head = nn.Linear(8, 8), nn.Linear(8, 31)
        self.register_buffer("mask", torch.ones(32, 32).tril())

    def forward(self, tokens):
        length = tokens.size(1)
        assert length <= 32
        x = self.embed(tokens) + self.places(torch.arange(length))
        scores = (x @ self.key(x).transpose(1, 2)).masked_fill(self.mask[:length, :length] == 0, float("-inf"))
        self.last_loss = None
        return self.head((x + scores.softmax(-1) @ x)[:, [-1], :])

    def step(self, tokens, past=None):
        start = 0 if past is None else past.shape[1]
        x = self.embed(tokens) + self.places.weight[start : start + tokens.shape[1]]
        keys = self.key(x) if past is None else torch.cat([past, self.key(x)], 1)
        return self.head(x + F.scaled_dot_product_attention(x, keys, keys)), keys

    def hooked(self, tokens, cache):
        start = next(iter(cache.values())).shape[1] if cache else 0
        x = self.embed(tokens) + self.places.weight[start : start + tokens.shape[1]]
        keys = self.key(x)
        return self.head(x + F.scaled_dot_product_attention(x, keys, keys))

class Bidirectional(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(31, 8), nn.Linear(8, 31)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, tokens):
        x = self.layer(self.embed(tokens))
        return self.head(x - x.mean(1, keepdim=True))

class Search:
    def update(self, tokens, logits):
        return torch.cat([tokens, logits.argmax(-1)[:, None]], dim=-1), False
"""
LOOPS = {
    "a window that fills and slides": (
        "Decoder",
        """
        for _ in range(count):
            logits = model(tokens if tokens.size(1) <= 7 else tokens[:, -7:])
            tokens = torch.cat((tokens, logits[:, -1, :].argmax(-1, keepdim=True)), dim=1)
        """,
    ),
    "a model that is not causal": (
        "Bidirectional",
        """
        while tokens.shape[1] < count + 2:
            best = model(tokens)[:, -1].argmax(-1)
            tokens = torch.cat([tokens, best.unsqueeze(1)], 1)
        """,
    ),
    "a cache that is returned": (
        "Decoder",
        """
        new, past = tokens, None
        for _ in range(count):
            logits, past = model.step(new, past=past)
            new = logits[:, -1:].argmax(-1)
            tokens = torch.cat([tokens, new], 1)
        """,
    ),
    "a cache that a hook fills": (
        "Decoder",
        """
        cache, search = {}, Search()
        def keep(module, _, output):
            assert module is model.key
            cache[module] = torch.cat([cache[module], output], dim=1) if module in cache else output
            return cache[module]
        hook = model.key.register_forward_hook(keep)
        for step in range(count):
            logits = model.hooked(tokens[:, -1:] if step else tokens, cache)
            tokens, _ = search.update(tokens, logits[:, -1])
        hook.remove()
        assert cache[model.key].shape[1] == count + 1
        """,
    ),
    "a buffer of a fixed size": (
        "Decoder",
        """
        tokens = F.pad(tokens, (0, 30))
        for end in range(2, count + 2):
            tokens[:, end] = model(tokens[:, :end])[:, 0].argmax(-1)
        """,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_the_same_tokens_and_stops_compiling(name, caplog):
    cls, loop = LOOPS[name]
    body = textwrap.indent(textwrap.dedent(loop), "    ")
    snippet = Snippet(f"{MODELS}\ndef generate(model, tokens, count):{body}    return tokens\n")
    torch.manual_seed(0)
    original, prompt = snippet.torch[cls]().eval(), [[3, 1], [4, 15]]
    with torch.no_grad():
        expected = snippet.torch["generate"](original, torch.tensor(prompt), 24).tolist()
    migrated = snippet.migrated()
    model = migrated[cls](rngs=nnx.Rngs(0)).eval()
    model.load_state_dict({key: value.numpy() for key, value in original.state_dict().items()})
    migrated["generate"](model, jnp.array(prompt), 9)
    with counted_compilations() as compilations:
        actual = migrated["generate"](model, jnp.array(prompt), 24).tolist()
    assert actual == expected and len(set(expected[0])) > 3
    assert not compilations and not caplog.text, snippet.code


def rewritten_function(body):
    return rewrite(f"{HEADER}def run(self, model, x, h, batches):{textwrap.indent(textwrap.dedent(body), '    ')}")


def test_a_list_of_tokens_and_two_models_in_one_loop():
    code = rewritten_function(
        """
        decoding = []
        while len(decoding) < 9:
            hidden = model(
                torch.tensor([decoding]),
            )
            decoding.append(h(hidden[:, -1]).item())
        """
    )
    assert "    decoding_ = support.DecodingLoop()\n    decoding_2 = support.DecodingLoop()\n    while" in code
    assert "decoding_.call(\n            model,\n            jnp.array([decoding]),\n" in code
    assert "decoding_2.call(h, support.growing(hidden)[:, -1])" in code


@pytest.mark.parametrize(
    "body",
    [
        "\nfor layer in model:\n    x = torch.cat([x, layer(x)], 1)\n",
        "\nfor batch in batches:\n    x = torch.cat([x, model(batch).argmax(-1)])\n",
        "\nfor row in x:\n    h = model(row, h)\n    batches.append(h)\n",
        "\nfor _ in batches:\n    x = torch.cat([x, model(x)])\n    x.sum().backward()\n",
        "\nfor row in batches:\n    x = torch.cat([row, h], 1)\n    h = model(x)\n",
        "\ndef learn(y):\n    model(y).backward()\nfor _ in batches:\n    x = torch.cat([x, model(x)])\n    learn(x)\n",
    ],
    ids=["dense layers", "collected predictions", "a recurrent cell", "training", "joined features", "a helper"],
)
def test_other_loops_stay_as_they_are(body):
    code = rewritten_function(body)
    assert "DecodingLoop" not in code and "growing" not in code
