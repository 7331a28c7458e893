"""What the models of transformers and timm share: configurations, outputs, caches, loading and generation."""
