"""Where Mosaic GPU's elementwise operations differ from those in the drafter's table."""

from maxagent.kernels.worker.drafter.fusion import is_elementwise
from maxagent.kernels.worker.drafter.graph import Node

# It lowers neither a square root nor a function that has a custom derivative.
FORMS = {"sqrt": "1 / lax.rsqrt({0})", "relu": "jnp.maximum({0}, 0.0)"}
_MISSING = ("floor", "ceil", "log1p", "pow", "softplus")


def is_lowered(node: Node) -> bool:
    """Whether the node is an elementwise operation that Mosaic GPU can lower. The others are left to XLA."""
    if not is_elementwise(node) or node.op in _MISSING:
        return False
    if node.op == "integer_pow":
        return bool(node.params["y"] == -1 or node.params["y"] > 1)
    return not (node.op == "rem" and node.is_float)
