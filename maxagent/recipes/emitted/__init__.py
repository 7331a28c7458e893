"""The code that is copied into `OUT`, where `nnx_support` and `tunix_recipe` are top-level packages."""
