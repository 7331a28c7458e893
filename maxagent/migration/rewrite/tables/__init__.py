"""PyTorch's operators and their JAX forms. A new operator is one row in a table."""
