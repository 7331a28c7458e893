"""Reading jaxprs alike in each of the releases of JAX that maxagent supports."""

from collections.abc import Mapping
from typing import Any

from jax._src.interpreters.partial_eval import lower_jaxpr2
from jax.extend.core import ClosedJaxpr


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carried, given its parameters."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def block_aval(mapping: Any) -> Any:
    """Return the type of the reference that a kernel gets for one of its block mappings."""
    return getattr(mapping, "transformed_block_aval", None) or mapping.block_aval


def in_plain_primitives(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Expand the operations that a trace holds as Python objects, as JAX 0.12 does `searchsorted` and `ldexp`."""
    return lower_jaxpr2(traced) if traced.jaxpr.is_high else traced
