"""A language model whose layers all come from transformers."""

from transformers import LlamaConfig, LlamaForCausalLM


def build(**sizes):
    return LlamaForCausalLM(LlamaConfig(**sizes))
