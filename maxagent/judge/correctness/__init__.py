"""Whether a kernel is right: its lint, the reference's outputs, and the comparison with them."""
