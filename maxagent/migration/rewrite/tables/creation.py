"""Making arrays, converting them, and what JAX does without: devices and autograd's switches."""

from collections.abc import Callable

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.tables.rule import Facts, Row, Rule, Same, equals

# int64 is PyTorch's default, and is kept only where `widths.py` finds that it matters.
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
_RANGE = ("start", "end", "step")
_FILLS = {"zeros": "zeros", "ones": "ones", "empty": "zeros"}


def _holds_data(call: Facts) -> bool:
    """The old constructors take either values or sizes."""
    is_shape = call.is_("data", tag.SIZES)
    return call.is_("data", tag.SEQUENCE, tag.TENSOR, tag.NUMPY) and not is_shape


def _is_float_literal(parameter: str) -> Callable[[Facts], bool]:
    infinities = equals(parameter, "float('inf')", "float('-inf')", "-float('inf')", "math.inf", "-math.inf")
    return lambda call: isinstance(call.literal(parameter), float) or infinities(call)


def _holds_no_tensor(call: Facts) -> bool:
    return not call.is_("data", tag.TENSOR, tag.TENSORS, tag.VARIABLES)


def _has_number_bounds(call: Facts) -> bool:
    return all(call.is_(bound, tag.INT, tag.FLOAT) and not call.is_(bound, tag.TENSOR) for bound in ("start", "end"))


def _counts_alike(call: Facts) -> bool:
    """Whether the dtype of an `arange` surely holds its first values exactly."""
    if "dtype" not in call.code or equals("dtype", "torch.float", "torch.float32")(call):
        return True
    has_floats = any(call.is_(bound, tag.FLOAT, tag.FLOATING) for bound in _RANGE)
    return equals("dtype", "torch.long", "torch.int64", "torch.int", "torch.int32")(call) and not has_floats


def _counts_integers_by_fractions(call: Facts) -> bool:
    """PyTorch rounds the bounds one way for int64 and another for narrower integers."""
    has_fractions = any(isinstance(bound, float) and bound % 1 for bound in map(call.literal, _RANGE))
    return has_fractions and call.code["dtype"].startswith(("torch.int", "torch.uint", "torch.long", "torch.short"))


def _is_real(call: Facts) -> bool:
    """JAX draws no uniform complex numbers."""
    return not call.is_("input", f"{tag.ELEMENT_TYPE}complex64", f"{tag.ELEMENT_TYPE}complex128")


def _has_dtype(call: Facts) -> bool:
    """Whether `dtype` is given, and is not a None that stands for the default."""
    return call.is_("dtype", tag.DTYPE) and not call.is_("dtype", tag.NONE)


def _may_hold_floats(call: Facts) -> bool:
    return not call.is_comparison("input")


def _narrows_to(dtype: str) -> Callable[[Facts], bool]:
    return lambda call: equals("dtype", f"torch.{dtype}")(call) and _may_hold_floats(call)


def _is_device(call: Facts) -> bool:
    """`Tensor.to` takes a device, a dtype or a tensor in the same place."""
    if call.is_("device", tag.DTYPE, tag.TENSOR):
        return False
    return call.is_("device", tag.DEVICE, tag.TEXT, tag.INT) or "device" in call.code.get("device", "device")


def _from_data(names: str, function: str) -> list[Row]:
    """A lone Python number would be weakly typed in JAX."""
    return [
        Rule(names, "data, dtype", f"{function}(data, dtype=dtype)", _has_dtype),
        Rule(names, "data", f"{function}(data, jnp.float32)", _is_float_literal("data")),
        Rule(names, "data", f"{function}(data)", lambda call: call.is_("data", tag.SEQUENCE, tag.NUMPY, tag.TENSOR)),
        Rule(names, "data, dtype=...", f"support.strong({function}(data, dtype=dtype))"),
    ]


def _old_constructor(names: str, dtype: str, receiver: str = "") -> list[Row]:
    return [
        Rule(names, f"{receiver}data", f"jnp.array(data, {dtype})", _holds_data),
        Rule(names, receiver, f"jnp.zeros(0, {dtype})"),
        Rule(names, f"{receiver}*size", f"jnp.zeros(size, {dtype})"),
    ]


CREATION: list[Row] = [
    *(
        row
        for name, function in _FILLS.items()
        for row in (
            Rule(f"torch.{name}", "*size, dtype=...", f"jnp.{function}(size, dtype=dtype)"),
            Rule(f"torch.{name}_like", "input, *, dtype=...", f"jnp.{function}_like(input, dtype=dtype)"),
            Rule(f"Tensor.new_{name}", "input, *size, dtype", f"jnp.{function}(size, dtype)", _has_dtype),
            Rule(f"Tensor.new_{name}", "input, *size, dtype", f"jnp.{function}(size, dtype or input.dtype)"),
            Rule(f"Tensor.new_{name}", "input, *size", f"jnp.{function}(size, input.dtype)"),
        )
    ),
    Rule("torch.full", "size, fill_value, *, dtype", "jnp.full(size, fill_value, dtype=dtype)", _has_dtype),
    Rule("torch.full", "size, fill_value", "jnp.full(size, fill_value, jnp.float32)", _is_float_literal("fill_value")),
    Rule("torch.full", "size, fill_value, *, dtype=...", "support.strong(jnp.full(size, fill_value, dtype=dtype))"),
    Rule("torch.full_like", "input, fill_value, *, dtype=...", "jnp.full_like(input, fill_value, dtype=dtype)"),
    Rule("Tensor.new_full", "input, size, fill_value, *, dtype", "jnp.full(size, fill_value, dtype)", _has_dtype),
    Rule("Tensor.new_full", "input, size, fill_value, *, dtype", "jnp.full(size, fill_value, dtype or input.dtype)"),
    Rule("Tensor.new_full", "input, size, fill_value", "jnp.full(size, fill_value, input.dtype)"),
    Rule("Tensor.new_tensor", "input, data", "jnp.array(data, input.dtype)", _holds_no_tensor),
    Rule("Tensor.new_tensor", "input, data", "jax.lax.stop_gradient(jnp.array(data, input.dtype))"),
    Rule("Tensor.new_tensor", "input, data, *, dtype", "jax.lax.stop_gradient(jnp.array(data, dtype or input.dtype))"),
    # Unlike `as_tensor`, `torch.tensor` cuts its data off from the gradient.
    Rule(
        "torch.tensor",
        "data, dtype=...",
        "jax.lax.stop_gradient(jnp.array(data, dtype=dtype))",
        lambda call: not _holds_no_tensor(call),
    ),
    *_from_data("torch.tensor", "jnp.array"),
    *_from_data("torch.as_tensor torch.asarray", "jnp.asarray"),
    Rule("torch.from_numpy", "data", "jnp.asarray(data)"),
    Rule("torch.scalar_tensor", "data, dtype=None", "jnp.array(data, dtype or jnp.float32)"),
    *_old_constructor("torch.Tensor", "jnp.float32"),
    *(
        row
        for kinds, dtype in TENSOR_TYPES.items()
        for row in _old_constructor(" ".join(f"torch.{kind}Tensor" for kind in kinds.split()), dtype)
    ),
    *_old_constructor("Tensor.new", "input.dtype", "input, "),
    Rule("torch.arange", "end, *, dtype=...", "jnp.arange(end, dtype=dtype)"),
    Rule(
        "torch.arange",
        "start=0, end=None, step=..., *, dtype=...",
        "jnp.arange(start, end, step, dtype=dtype)",
        _counts_alike,
    ),
    Rule(
        "torch.arange",
        "start=0, end=None, step=..., *, dtype",
        "support.arange(start, end, step, dtype=dtype)",
        lambda call: not _counts_integers_by_fractions(call),
    ),
    Rule(
        "torch.range",
        "start, end, step=1, *, dtype=jnp.float32",
        "jnp.arange(start, end + step / 2, step).astype(dtype)",
    ),
    Rule("torch.linspace", "start, end, steps", "jnp.linspace(start, end, steps)", _has_number_bounds),
    Rule("torch.linspace", "start, end, steps, *, dtype=...", "support.linspace(start, end, steps, dtype=dtype)"),
    Rule(
        "torch.logspace",
        "start, end, steps, base=..., *, dtype=...",
        "support.logspace(start, end, steps, base=base, dtype=dtype)",
    ),
    Rule("torch.eye", "n, m=..., *, dtype=...", "jnp.eye(n, m, dtype=dtype)"),
    Rule("torch.hann_window", "window_length", "support.periodic_window(jnp.hanning, window_length)"),
    Rule("torch.hamming_window", "window_length", "support.periodic_window(jnp.hamming, window_length)"),
    Rule("Tensor.zero_", "input", "jnp.zeros_like(input)"),
    Rule("Tensor.fill_", "input, value", "jnp.full_like(input, value)"),
    Rule("Tensor.copy_", "input, src, non_blocking=False", "support.assign(input, src)"),
    Rule(
        "nn.Parameter",
        "data, requires_grad=True",
        "nnx.Param(data)",
        lambda call: call.code.get("requires_grad", "True") == "True",
        tag.VARIABLE,
    ),
    Rule(
        "nn.Parameter",
        "data, requires_grad",
        "support.FrozenParam(data)",
        equals("requires_grad", "False"),
        tag.VARIABLE,
    ),
    Rule(
        "nn.Parameter",
        "data, requires_grad",
        "support.set_trainable(nnx.Param(data), requires_grad)",
        returns=tag.VARIABLE,
    ),
    Rule("nn.Parameter", "", "nnx.Param(jnp.zeros(0))", returns=tag.VARIABLE),
    Rule(
        "nn.Buffer", "data, *, persistent=...", "support.new_buffer(data, persistent=persistent)", returns=tag.VARIABLE
    ),
]

RANDOM: list[Row] = [
    *(
        row
        for name, method in (("randn", "normal"), ("rand", "uniform"))
        for row in (
            Rule(f"torch.{name}", "*size, dtype=...", f"rngs.{method}(size, dtype=dtype)"),
            Rule(f"torch.{name}_like", "input, *, dtype", f"rngs.{method}(input.shape, dtype)", _has_dtype),
            Rule(f"torch.{name}_like", "input, *, dtype", f"rngs.{method}(input.shape, dtype or input.dtype)"),
            Rule(
                f"torch.{name}_like",
                "input",
                f"rngs.{method}(input.shape, input.dtype)",
                _is_real if name == "rand" else None,
            ),
        )
    ),
    Rule("torch.randint", "high, size", "rngs.randint(size, 0, high)"),
    Rule("torch.randint", "low, high, size", "rngs.randint(size, low, high)"),
    Rule("torch.randint", "high, size, *, dtype", "rngs.randint(size, 0, high).astype(dtype or int)"),
    Rule("torch.randint", "low, high, size, *, dtype", "rngs.randint(size, low, high).astype(dtype or int)"),
    Rule("torch.randperm", "n", "rngs.permutation(n)"),
    Rule("torch.randperm", "n, *, dtype", "rngs.permutation(n).astype(dtype or int)"),
    Rule("torch.normal", "mean=0.0, std=1.0, size=...", "support.normal(mean, std, size, rngs=rngs)"),
    Rule("Tensor.bernoulli_", "input, p=0.5", "rngs.bernoulli(p, input.shape).astype(input.dtype)"),
    Rule("bernoulli", "input", "rngs.bernoulli(input).astype(input.dtype)"),
    Rule(
        "multinomial",
        "input, num_samples, replacement=...",
        "support.multinomial(input, num_samples, replacement, rngs=rngs)",
    ),
    Rule("Tensor.normal_", "input, mean=..., std=...", "support.init_normal(input, mean=mean, std=std, rngs=rngs)"),
    Rule("Tensor.uniform_", "input, a=..., to=...", "support.init_uniform(input, a, b=to, rngs=rngs)"),
    Rule("Tensor.exponential_", "input, lambd=1", "rngs.exponential(input.shape, input.dtype) / lambd"),
    Rule("Tensor.random_", "input, to", "rngs.randint(input.shape, 0, to).astype(input.dtype)"),
    Rule("Tensor.random_", "input, start, to", "rngs.randint(input.shape, start, to).astype(input.dtype)"),
    Same("torch.distributions.Normal torch.distributions.normal.Normal", "Normal", returns=tag.OTHER),
    Same(
        "torch.distributions.Categorical torch.distributions.categorical.Categorical", "Categorical", returns=tag.OTHER
    ),
    # A statement that seeds rebinds the stream; see `statements.py`.
    Rule("torch.manual_seed torch.random.manual_seed", "seed", "(rngs := nnx.Rngs(seed))", returns=tag.OTHER),
]

INITIALISERS: list[Row] = [
    *(
        Same(f"init.{name}_ init.{name}", f"init_{name}")
        for name in (
            "constant zeros ones eye dirac uniform normal trunc_normal orthogonal xavier_uniform xavier_normal "
            "kaiming_uniform kaiming_normal"
        ).split()
    ),
    Same("timm.layers.trunc_normal_ timm.models.layers.trunc_normal_", "init_trunc_normal"),
    Same("init.calculate_gain", "calculate_gain", returns=tag.FLOAT),
    Same("init._calculate_fan_in_and_fan_out", "fans", returns=tag.SEQUENCE),
    Same("init._calculate_correct_fan", "fan", returns=tag.INT),
]

CONVERSIONS: list[Row] = [
    # A float that a narrow integer cannot hold wraps around in PyTorch. JAX would give the nearest that it can hold.
    *(
        row
        for method, dtype in (("byte", "uint8"), ("char", "int8"), ("short", "int16"))
        for row in (
            Rule(f"Tensor.{method}", "input", f"input.astype(jnp.int32).astype(jnp.{dtype})", _may_hold_floats),
            Rule("Tensor.to Tensor.type", "input, dtype", "input.astype(jnp.int32).astype(dtype)", _narrows_to(dtype)),
        )
    ),
    *(
        Rule(" ".join(f"Tensor.{kind.lower()}" for kind in kinds.split()), "input", f"input.astype({dtype})")
        for kinds, dtype in TENSOR_TYPES.items()
    ),
    Rule("Tensor.type_as", "input, other", "input.astype(other.dtype)"),
    Rule("Tensor.type", "input", "input.dtype", returns=tag.DTYPE),
    Rule("Tensor.type", "input, dtype", "input.astype(dtype)", lambda call: not isinstance(call.literal("dtype"), str)),
    Rule("Tensor.to", "input, other", "input.astype(other.dtype)", lambda call: call.is_("other", tag.TENSOR)),
    Rule("Tensor.to", "input, dtype", "input.astype(dtype)", _has_dtype),
    Rule("Tensor.to", "input, device=None", "input", _is_device),
    Rule("Tensor.to", "input, device, dtype", "input.astype(dtype)", _has_dtype),
    Rule("Tensor.to", "input, dtype", "support.to(input, dtype)"),
    Rule("Tensor.to", "input, device, dtype=..., non_blocking=False, copy=False", "support.to(input, device, dtype)"),
    Rule("Tensor.cuda", "input, device=None", "input"),
    Rule("clone Tensor.contiguous Tensor.cpu Tensor.pin_memory Tensor.to_dense", "input", "input"),
    Rule("Tensor.to_sparse", "input", "input"),  # It stays dense. What only a sparse tensor can do has no rule.
    Rule("torch.autograd.Variable", "data, requires_grad=False, volatile=False", "data"),
    Rule("detach", "input", "jax.lax.stop_gradient(input)"),
    Rule("Tensor.item", "input", "input.item()", returns=tag.FLOAT),
    Rule("Tensor.tolist", "input", "input.tolist()", returns=tag.SEQUENCE),
    Rule("Tensor.numpy", "input", "np.array(input)", returns=tag.NUMPY),
    Rule("torch.is_tensor", "obj", "isinstance(obj, jax.Array | nnx.Variable)", returns=tag.INT),
    Rule("is_floating_point", "input", "jnp.issubdtype(input.dtype, jnp.floating)", returns=tag.INT),
    Rule("is_complex", "input", "jnp.iscomplexobj(input)", returns=tag.INT),
    Rule("torch.finfo", "type=jnp.float32", "jnp.finfo(type)", returns=tag.OTHER),
    Rule("torch.iinfo", "type", "jnp.iinfo(type)", returns=tag.OTHER),
    Rule("torch.promote_types", "type1, type2", "jnp.promote_types(type1, type2)", returns=tag.DTYPE),
    Rule("torch.get_default_dtype", "", "jnp.float32", returns=tag.DTYPE),
]

RUNTIME: list[Row] = [
    Rule("torch.device", "*type", "jax.devices()[0]", returns=tag.DEVICE),
    Rule("Tensor.get_device", "input", "jax.devices()[0]", returns=tag.DEVICE),
    Rule("torch.cuda.current_device", "", "0", returns=tag.INT),
    Rule("torch.cuda.is_available", "", "jax.default_backend() == 'gpu'", returns=tag.INT),
    Rule("torch.cuda.device_count", "", "jax.device_count()", returns=tag.INT),
    Rule(
        "torch.jit.is_scripting torch.jit.is_tracing torch.onnx.is_in_onnx_export "
        "torch.compiler.is_compiling torch._C._get_tracing_state torch.backends.mps.is_available "
        "torch.distributed.is_available torch.distributed.is_initialized torch.compiler.is_exporting",
        "*device_type",
        "False",
        returns=tag.INT,
    ),
    Rule(
        "torch.cuda.synchronize torch.cuda.empty_cache torch.cuda.manual_seed torch.cuda.manual_seed_all "
        "torch.cuda.set_device torch.set_num_threads torch.set_printoptions torch._C._log_api_usage_once "
        "torchvision.utils._log_api_usage_once",
        "*args",
        "None",
        returns=tag.NONE,
    ),
    Rule("torch.jit.script torch.compile", "model", "model", returns=tag.OTHER),
    Rule(
        "torch._assert torch._check",
        "cond, message=''",
        "support.require(cond, message, AssertionError)",
        returns=tag.NONE,
    ),
    Rule("torch.jit.annotate", "the_type, the_value", "the_value"),
    Same("torch.utils.checkpoint.checkpoint", "checkpoint"),
]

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
