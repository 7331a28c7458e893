"""The children that run the migrated code, under JAX."""
