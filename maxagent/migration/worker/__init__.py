"""What runs in confined children: the original under PyTorch, and the migrated code under JAX."""
