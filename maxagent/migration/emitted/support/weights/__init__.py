"""Loading PyTorch's weights into a model, from safetensors files, the Hugging Face Hub or a mapping."""
