"""The elementwise operations that a kernel can hold, as Python. Each row compiles with Mosaic for float32."""

# The functions of `jax.nn` that read better by name than as the operations inside them.
LIBRARY_FUNCTIONS = ("relu", "silu", "softplus")

# For each primitive, its text. `{0}` is its first operand.
ELEMENTWISE = {
    "add": "{0} + {1}",
    "add_any": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "pow": "{0} ** {1}",
    "integer_pow": "{0} ** {y}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "max": "jnp.maximum({0}, {1})",
    "min": "jnp.minimum({0}, {1})",
    "rem": "jnp.fmod({0}, {1})",
    "clamp": "jnp.clip({1}, {0}, {2})",
    "select_n": "jnp.where({0}, {2}, {1})",
    "is_finite": "abs({0}) < jnp.inf",
    "logistic": "jax.nn.sigmoid({0})",
    "stop_gradient": "lax.stop_gradient({0})",
    "rsqrt": "lax.rsqrt({0})",
    "erf": "lax.erf({0})",
    "erfc": "1 - lax.erf({0})",
    **{
        name: f"jnp.{name}({{0}})" for name in "abs sign floor ceil square sqrt exp exp2 log log1p tanh sin cos".split()
    },
    **{name: f"jax.nn.{name}({{0}})" for name in LIBRARY_FUNCTIONS},
}
# For each primitive, the method of an array.
REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min"}


def elementwise(op: str, operands: list[str], *, is_float: bool, y: int | None = None) -> str:
    """Write an operation on the given expressions. `y` is the exponent of `integer_pow`."""
    form = "lax.div({0}, {1})" if op == "div" and not is_float else ELEMENTWISE[op]
    return form.format(*(f"({operand})" for operand in operands), y=f"({y})")
