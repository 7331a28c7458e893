"""The time of a program on a TPU. `docs/speed.md` gives the method.

From the top down:

- `program` adds up a program's kernels and the operations that are left to XLA.
- `pipeline` times one kernel, and `fusions` times XLA's operations.
- `matmul` and `elementwise` give the work of single operations, and `units` turns work into cycles.
- `tiling`, `rates` and `fitted` describe the hardware.

`judge/worker/tpu` reads these modules' inputs from a jaxpr, and `judge/worker/libtpu` from the compiler's output.
"""
