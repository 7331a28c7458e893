"""A workload's inputs, and the variants of them that a kernel is checked on."""
