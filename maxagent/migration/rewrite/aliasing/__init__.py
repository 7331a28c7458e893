"""Which tensors share memory, and so what else must change when PyTorch code writes to one in place."""
