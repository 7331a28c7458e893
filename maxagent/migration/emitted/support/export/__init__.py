"""The way back to PyTorch: a model's weights under PyTorch's keys, with qwix's LoRA adapters merged."""
