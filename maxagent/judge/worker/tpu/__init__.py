"""Judging a program for a TPU that is not there, with JAX alone.

- `lowering` runs JAX's own lowering to Mosaic, the TPU's kernel compiler.
- `rules` refuses what Mosaic would refuse after that.
- `kernel_time` reads a kernel's cycles and traffic from its jaxpr, and `xla_time` does so for all that is left to XLA.
- `estimation` hands both to `judge/cost_model/tpu`, which does the arithmetic. `whole_model` does so for a profile.

`arrays`, `inlining` and `operation_work` are shared by these.
"""
