"""Layers and their functional forms, with PyTorch's names, layouts and defaults."""
