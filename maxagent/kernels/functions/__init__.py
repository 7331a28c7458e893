"""A function as a workload or a kernel: `package.module:function(bf16[8, 4096, 128], causal=True)`.

`calls` parses that text, `examples` reads the inputs in it, and `sources` writes the file that it stands for. All that
follows sees an ordinary workload or kernel file.
"""
