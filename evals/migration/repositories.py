"""Migrate whole repositories: some with the examples below, and some with none.

    python evals/migration/repositories.py FOLDER [NAME...]

FOLDER holds checkouts named nanoGPT, gpt-fast, mamba-minimal, CLIP, examples and pytorch-cifar.
"""

import collections
import sys
import tempfile
import time
import tokenize
from pathlib import Path
from typing import Any

import maxagent

HEADER = "from importlib import import_module as load\nimport torch\ndef examples():\n"
GPT_FAST = """
    for name in ("model", "mixtral-moe.model"):
        sizes = dict(block_size=32, vocab_size=70, n_layer=2, n_head=4, n_local_heads=2, dim=48, intermediate_size=40)
        model = load(name).Transformer(load(name).ModelArgs(**sizes))
        model.setup_caches(1, 16)
        yield model.float(), (torch.randint(0, 70, (1, 5)), torch.arange(3, 8)), {}
"""
MAMBA = """
    arguments = load("model").ModelArgs(d_model=24, n_layer=2, vocab_size=64)
    yield load("model").Mamba(arguments), (torch.randint(0, 64, (2, 5)),), {}
"""
CLIP = """
    for layers, width, patch in ((2, 64, 16), ((1, 1, 1, 1), 16, None)):
        model = load("clip.model").CLIP(24, 64, layers, width, patch, 7, 50, 32, 4, 2)
        yield model, (torch.randn(3, 3, 64, 64), torch.randint(0, 50, (3, 7))), {}
"""
PYTORCH_EXAMPLES = """
    digits, nodes, words = torch.randn(3, 1, 28, 28), torch.randn(7, 12), torch.randint(0, 50, (5, 3))
    for name in ("mnist", "mnist_hogwild", "mnist_rnn"):
        yield load(name + ".main").Net(), (digits,), {}
    yield load("vae.main").VAE(), (digits,), {}
    edges = ((torch.rand(7, 7) > 0.5) | (torch.eye(7) > 0)).float()
    yield load("gat.main").GAT(12, 16, 2, 3), (nodes, edges), {}
    yield load("gcn.main").GCN(12, 16, 3), (nodes, edges), {}
    for name in ("actor_critic", "reinforce"):
        yield load("reinforcement_learning." + name).Policy(), (torch.randn(3, 4),), {}
    yield load("super_resolution.model").Net(3), (torch.randn(2, 1, 9, 11),), {}
    yield load("time_sequence_prediction.train").Sequence().double(), (torch.randn(3, 5).double(),), {"future": 2}
    yield load("fast_neural_style.neural_style.transformer_net").TransformerNet(), (torch.randn(2, 3, 32, 40),), {}
    dcgan = load("dcgan.main")
    dcgan.nz, dcgan.ngf, dcgan.ndf, dcgan.nc = 10, 4, 6, 3  # Its script takes these from the command line.
    yield dcgan.Generator(1), (torch.randn(3, 10, 1, 1),), {}
    yield dcgan.Discriminator(1), (torch.randn(3, 3, 64, 64),), {}
    language = load("word_language_model.model")
    for cell in ("LSTM", "GRU", "RNN_TANH"):
        model = language.RNNModel(cell, 50, 16, 16, 2, tie_weights=cell == "GRU")
        yield model, (words, model.init_hidden(3)), {}
    yield language.TransformerModel(50, 16, 2, 24, 2), (words,), {}
    causal, padding = torch.ones(5, 5).triu(1) > 0, torch.zeros(3, 5) > 0
    translator = load("language_translation.src.model").Translator(2, 2, 16, 2, 50, 60, 24, 0.1)
    yield translator, (words, words, None, causal, padding, padding, padding), {}
    for name, sizes in (("FSDP2.model", {"vocab_size": 50}), ("tensor_parallelism.llama2_model", LLAMA)):
        module = load("distributed." + name)
        yield module.Transformer(module.ModelArgs(**sizes)), (words,), {}
    mingpt = load("distributed.minGPT-ddp.mingpt.model")
    yield mingpt.GPT(mingpt.GPTConfig(None, 2, 2, 16, 50, 8)), (words,), {}
LLAMA = dict(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, vocab_size=50, multiple_of=8, max_seq_len=8)
"""
# The path to migrate, and its examples if it gets any.
REPOSITORIES = {
    "nanoGPT": ("nanoGPT", None),
    "gpt-fast": ("gpt-fast", GPT_FAST),
    "mamba-minimal": ("mamba-minimal", MAMBA),
    "CLIP": ("CLIP", CLIP),
    "examples": ("examples", PYTORCH_EXAMPLES),
    "pytorch-cifar": ("pytorch-cifar", None),
}


def main(folder: Path, names: list[str]) -> None:
    for name in names or REPOSITORIES:
        path, body = REPOSITORIES[name]
        with tempfile.TemporaryDirectory() as scratch:
            examples = Path(scratch, "examples.py")
            examples.write_text(HEADER + (body or ""))
            start = time.monotonic()
            result = maxagent.migrate(folder / path, Path(scratch, "out"), examples=body and examples, runs=scratch)
            seconds = time.monotonic() - start
            files = {module.file for module in result.modules}
            growth = max(_lines(result.out / file) / _lines(folder / path / file) for file in files)
            lost = [text for file in files for text in _comments(folder / path / file) - _comments(result.out / file)]
        # Where examples were given, every module counts in each file that they reach.
        reached = {module.file for module in result.modules if module.status in ("verified", "mismatch")}
        modules = [module for module in result.modules if not body or module.file in reached or _is_named(module, body)]
        for module in modules:
            if module.status != "verified":
                print(f"  {module.file} {module.name} {module.status}: {module.reason}")
        counts = collections.Counter(module.status for module in modules)
        share = counts["verified"] / len(modules)
        print(f"{name}: {dict(counts)}, {share:.0%} verified in {seconds:.0f} s")
        print(f"  files grew by at most {growth:.2f}×; comments lost: {lost}", flush=True)


def _is_named(module: Any, body: str) -> bool:
    return all(part in body for part in module.file.removesuffix(".py").split("/"))


def _comments(file: Path) -> set[str]:
    with file.open("rb") as stream:
        tokens = [token.string for token in tokenize.tokenize(stream.readline) if token.type == tokenize.COMMENT]
    return {part.strip() for token in tokens for part in token.split("#")}


def _lines(file: Path) -> int:
    return len(file.read_bytes().splitlines())


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
