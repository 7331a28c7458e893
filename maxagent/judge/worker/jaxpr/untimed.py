"""Compiling the programs that only prepare arrays. Each runs once or twice, so compiling it is most of its time."""

import contextlib
import math
import re
from typing import Any

from maxagent.judge.protocol.quick_compile import QUICK_COMPILE
from maxagent.judge.worker.jaxpr import jax_internals

_SHAPE = re.compile(r"tensor<((?:\d+x)+)")


def compiling_quickly(small: int = 2**17) -> contextlib.AbstractContextManager[Any]:
    """A context in which the CPU's programs get `QUICK_COMPILE`, even the single operations of eager code.

    One with no array of more than `small` elements is not optimised at all, which halves its compiling again and makes
    it run some five times slower. JAX keeps what it compiles, so jit a function anew before timing it.
    """

    def options_for(stablehlo: str) -> dict[str, Any]:
        sizes = (math.prod(map(int, shape.split("x")[:-1])) for shape in set(_SHAPE.findall(stablehlo)))
        is_small = max(sizes, default=1) <= small
        return QUICK_COMPILE | {"xla_backend_optimization_level": 0} if is_small else QUICK_COMPILE

    return jax_internals.with_cpu_compiler_options(options_for)
