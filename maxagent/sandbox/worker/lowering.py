"""Making JAX quicker at lowering many small programs. It needs JAX's private modules, and starts no back end."""

import functools
import threading
from typing import Any

import jaxlib.mlir.dialects.mhlo  # noqa: F401  JAX puts this import off until first use.
from jax._src.interpreters import mlir

# A context never frees the constants of its programs, so it is not kept for long.
_PROGRAMS_PER_CONTEXT = 32


@functools.cache
def share_contexts() -> None:
    """From now on, a thread's programs share MLIR contexts. The first is made here, for forked processes to inherit.

    JAX makes one for each program, and loading all its dialects is a quarter of compiling a small one.
    """
    make_context, local = mlir.make_ir_context, threading.local()

    def shared_context() -> Any:
        if not getattr(local, "unused", None):
            local.unused = [make_context()] * _PROGRAMS_PER_CONTEXT
        return local.unused.pop()

    mlir.make_ir_context = shared_context
    shared_context()
