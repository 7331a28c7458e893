"""Sampling and the three export formats of karpathy/llama2.c."""

import io
import tempfile

import export
import torch
from model import ModelArgs, Transformer


def examples():
    model = Transformer(ModelArgs(dim=32, n_layers=1, n_heads=4, vocab_size=50, multiple_of=16, max_seq_len=8))
    tokens = torch.randint(0, 50, (2, 6))
    yield model.generate, (tokens, 5), {"temperature": 0.8, "top_k": 20}
    yield export.legacy_export, (model, "model.bin"), {}
    yield export.version1_export, (model, tempfile.mkdtemp() + "/model.bin"), {}
    yield export.version2_export, (model, "model.bin"), {"group_size": 16}
    yield export.quantize_q80, (torch.randn(4, 32), 16), {}
    yield export.serialize_fp32, (io.BytesIO(), torch.randn(4, 32)), {}
