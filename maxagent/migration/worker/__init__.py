"""What runs in confined children: the original under PyTorch, and the migrated code under JAX.

Only `migration/entries.py` leads here. Each layer imports only from those below it:

    discovery/  libraries/    finding examples; cutting excerpts out of installed libraries
    torch/  jax/              recording the original, from `record`; replaying that, from `replay`
    shared/                   what must be the same on both sides
"""
