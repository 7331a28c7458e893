"""PyTorch's rules for dtypes: promotion, 64-bit types and mixed precision."""
