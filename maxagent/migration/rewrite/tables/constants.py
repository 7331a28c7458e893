"""PyTorch's names that are used without being called: dtypes, classes and constants."""

# int64 is PyTorch's default, and is kept only where `analysis/integers/` finds that it matters.
DTYPES = {
    "float32 float": "jnp.float32",
    "float64 double": "support.float64",
    "float16 half": "jnp.float16",
    "bfloat16": "jnp.bfloat16",
    "int32 int int64 long": "jnp.int32",
    "int16 short": "jnp.int16",
    "int8": "jnp.int8",
    "uint8": "jnp.uint8",
    "bool": "jnp.bool",
    "complex64 cfloat": "jnp.complex64",
    "complex128 cdouble": "support.complex128",
}
# The old classes, such as `torch.FloatTensor`, by the first word of their names.
TENSOR_TYPES = {
    "Float": "jnp.float32",
    "Double": "support.float64",
    "Half": "jnp.float16",
    "BFloat16": "jnp.bfloat16",
    "Long Int": "jnp.int32",
    "Short": "jnp.int16",
    "Char": "jnp.int8",
    "Byte": "jnp.uint8",
    "Bool": "jnp.bool",
}
# The new code for each name.
VALUES = {
    **{f"torch.{name}": dtype for names, dtype in DTYPES.items() for name in names.split()},
    **{f"torch.{kind}Tensor": dtype for kinds, dtype in TENSOR_TYPES.items() for kind in kinds.split()},
    **{f"torch.{name}": f"jnp.{name}" for name in ("pi", "e", "inf", "nan", "newaxis", "dtype")},
    "torch.Tensor": "jax.Array",
    "torch.autograd.Variable": "jax.Array",
    "torch.Size": "tuple",
    "torch.device": "jax.Device",
    "torch.__version__": "'2.6.0'",  # Version checks take the branch whose behaviour the rules follow.
    "nn.Parameter": "nnx.Param",
    "torch.jit.ScriptModule": "support.Module",
    "torch.autograd.Function": "support.Function",
    "nn.utils.rnn.PackedSequence": "support.PackedSequence",
    **{f"nn.common_types._size_{rank}_t": "int | tuple" for rank in (1, 2, 3, "any")},
    **{
        f"torch.{module}.{name}": f"typing.{name}"
        for module in ("jit", "jit.annotations", "_jit_internal")
        for name in ("Any", "Callable", "Dict", "Final", "List", "Optional", "Tuple", "Union")
    },
}
