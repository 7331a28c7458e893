"""A workload's inputs, and the variants of them that a kernel is checked on.

`workload_file` draws the inputs, and `variants` chooses how to vary them. For that, `integer_uses` and `reduced_axes`
find out what the reference does with each input, and the modules named `*_variants` make the new values.
"""
