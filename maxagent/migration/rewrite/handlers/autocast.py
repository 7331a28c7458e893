"""Autocast: its spellings, and the casts that it adds to the operators of a project that switches it on.

Functions of the support library, such as `linear` and the losses, cast for themselves and are not listed here.
"""

import weakref

import libcst as cst
from libcst import matchers

from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import SourceFile
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.tables.rule import Row, Rule, Same

_CPU, _CUDA = "cpu", "cuda"
_BOTH = frozenset({_CPU, _CUDA})
_ANY_DEVICE = "torch.autocast torch.amp.autocast torch.amp.autocast_mode.autocast"
_ONE_DEVICE = {
    "torch.cuda.amp.autocast": _CUDA,
    "torch.cuda.amp.autocast_mode.autocast": _CUDA,
    "torch.cpu.amp.autocast": _CPU,
}
_REGIONS = frozenset({*_ANY_DEVICE.split(), *_ONE_DEVICE})
_FUNCTION_DECORATORS = {
    f"{package}.{name}": name for package in ("torch.amp", "torch.cuda.amp") for name in ("custom_fwd", "custom_bwd")
}
_SCALER_OPTIONS = ("init_scale", "growth_factor", "backoff_factor", "growth_interval", "enabled")
_SCALER_PARAMETERS = ", ".join(f"{name}=..." for name in _SCALER_OPTIONS)
_SCALER_ARGUMENTS = ", ".join(f"{name}={name}" for name in _SCALER_OPTIONS)

AUTOCAST: list[Row] = [
    Same(_ANY_DEVICE, "autocast", returns=tag.OTHER),
    *(
        Rule(
            name,
            "enabled=..., dtype=..., cache_enabled=None",
            f"support.autocast({device!r}, dtype=dtype, enabled=enabled)",
            returns=tag.OTHER,
        )
        for name, device in _ONE_DEVICE.items()
    ),
    *(Same(name, function, returns=tag.OTHER) for name, function in _FUNCTION_DECORATORS.items()),
    Same("torch.is_autocast_enabled", "is_autocast_enabled", returns=tag.INT),
    Same("torch.is_autocast_cpu_enabled", "is_autocast_enabled", "device_type='cpu'", returns=tag.INT),
    Same("torch.get_autocast_dtype torch.get_autocast_gpu_dtype", "get_autocast_dtype", returns=tag.DTYPE),
    Same("torch.get_autocast_cpu_dtype", "get_autocast_dtype", "device_type='cpu'", returns=tag.DTYPE),
    Rule(
        "torch.amp.is_autocast_available torch.amp.autocast_mode.is_autocast_available",
        "device_type",
        "True",
        returns=tag.INT,
    ),
    Rule("torch.clear_autocast_cache", "", "None", returns=tag.NONE),
    Rule(
        "torch.amp.GradScaler torch.GradScaler torch.amp.grad_scaler.GradScaler",
        f"device=..., {_SCALER_PARAMETERS}",
        f"support.GradScaler(device, {_SCALER_ARGUMENTS})",
        returns=tag.OTHER,
    ),
    *(
        Rule(names, _SCALER_PARAMETERS, f"support.GradScaler({device!r}, {_SCALER_ARGUMENTS})", returns=tag.OTHER)
        for names, device in (
            ("torch.cuda.amp.GradScaler torch.cuda.amp.grad_scaler.GradScaler", _CUDA),
            ("torch.cpu.amp.GradScaler", _CPU),
        )
    ),
]

_LOW, _FLOAT32 = "autocast_low", "autocast_float32"
# The cast, the one device on which it is made if not on both, and the operators, without their namespaces.
_POLICIES = (
    (_LOW, None, "matmul mm bmm addmm baddbmm addbmm einsum vecdot"),
    (_LOW, _CUDA, "mv addmv addr multi_dot chain_matmul"),
    (_LOW, _CPU, "tensordot inner"),
    (_FLOAT32, None, "prod cdist"),
    (
        _FLOAT32,
        _CUDA,
        "acos arccos asin arcsin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow square "
        "softplus softmax softmin log_softmax sum cumsum cumprod logsumexp norm vector_norm matrix_norm normalize dist "
        "pdist renorm cosine_similarity pairwise_distance",
    ),
    (
        _FLOAT32,
        _CPU,
        "trace quantile nanquantile polar view_as_complex stft inverse inv pinverse cholesky qr svd svdvals eig eigh "
        "eigvals eigvalsh solve lstsq matrix_rank cond fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn "
        "irfftn hfft ihfft",
    ),
)
_CASTS = {name: (function, device) for function, device, names in _POLICIES for name in names.split()}
_WITH_SEVERAL_OPERANDS = frozenset(
    {name for name, (function, _) in _CASTS.items() if function == _LOW}
    | {"cdist", "dist", "cosine_similarity", "pairwise_distance", "polar", "solve", "lstsq"}
)
_WHEN_NEVER_ON = {
    **dict.fromkeys(_REGIONS, "contextlib.nullcontext()"),
    **dict.fromkeys(("torch.is_autocast_enabled", "torch.is_autocast_cpu_enabled"), "False"),
}
_NUMBER = matchers.Integer() | matchers.Float()
_LITERAL = _NUMBER | matchers.UnaryOperation(expression=_NUMBER) | matchers.SimpleString()
_DEVICES: weakref.WeakKeyDictionary[Project, frozenset[str]] = weakref.WeakKeyDictionary()

OTHER_EINSUMS = ("einops.einsum", "opt_einsum.contract")


def _argument(call: cst.Call, keyword: str, position: int) -> cst.BaseExpression | None:
    positional = [argument.value for argument in call.args if not argument.keyword and not argument.star]
    named = [argument.value for argument in call.args if argument.keyword and argument.keyword.value == keyword]
    return next(iter([*named, *positional[position:]]), None)


def _devices_switched_on(file: SourceFile, reference: cst.CSTNode, name: str) -> frozenset[str]:
    call, devices = file.parents[reference], frozenset({_ONE_DEVICE[name]}) if name in _ONE_DEVICE else _BOTH
    if not isinstance(call, cst.Call) or call.func is not reference:
        return devices
    enabled = _argument(call, "enabled", 0 if name in _ONE_DEVICE else 2)
    if enabled is not None and code_of(enabled) == "False":
        return frozenset()
    device = _argument(call, "device_type", 0)
    if isinstance(device, cst.SimpleString):
        return frozenset({_CPU if device.evaluated_value == _CPU else _CUDA})
    return devices


def _possible_references(file: SourceFile) -> list[cst.CSTNode]:
    """An import can give it any name."""
    is_imported = any(name.endswith("autocast") for name in file.imports)
    return [
        node
        for node in file.parents
        if (isinstance(node, cst.Attribute) and node.attr.value == "autocast")
        or (isinstance(node, cst.Name) and (is_imported or node.value == "autocast"))
    ]


def devices_of(project: Project) -> frozenset[str]:
    """Those for which the project may switch autocast on. With none, it gets no casts."""
    if project not in _DEVICES:
        found = (
            _devices_switched_on(file, node, name)
            for file in project.files
            for node in _possible_references(file)
            if (name := project.torch_name(file, node) or "") in _REGIONS
        )
        _DEVICES[project] = frozenset().union(*found)
    return _DEVICES[project]


def _switch_name(context: Context, node: cst.BaseExpression) -> str | None:
    function = node.func if isinstance(node, cst.Call) else node
    name = context.torch_name(function)
    # transformers' wrapper takes the same arguments.
    return (
        "torch.autocast"
        if name == "plumbing.no_effect" and matchers.matches(function, matchers.Name("maybe_autocast"))
        else name
    )


def is_switch(context: Context, node: cst.BaseExpression) -> bool:
    """Whether this item of a `with`, or this decorator, is autocast's."""
    name = _switch_name(context, node)
    return name in _REGIONS or name in _FUNCTION_DECORATORS


def _may_run_inside(context: Context, node: cst.CSTNode) -> bool:
    """A function may be called from anywhere, but a script's top level is inside only the blocks around it."""
    return context.file.scope_of[node].is_function or any(
        isinstance(ancestor, cst.With) for ancestor in context.file.ancestors(node)
    )


def _may_hold_floats(context: Context, node: cst.BaseExpression) -> bool:
    tags = context.values.of(node)
    if matchers.matches(node, _LITERAL):
        return False
    is_integral = bool(tags & {tag.INTEGRAL, tag.BOOLEAN}) and tag.FLOATING not in tags
    return not is_integral and (not tags or bool(tags & {tag.TENSOR, tag.TENSORS, tag.VARIABLES}))


def _operator_of(context: Context, call: cst.Call) -> str:
    if context.project.referent(context.file, call.func) in OTHER_EINSUMS:
        return "einsum"
    method = call.func.attr.value if isinstance(call.func, cst.Attribute) else ""
    return (context.torch_name(call.func) or method).rpartition(".")[2]


def _is_cast_alike(context: Context, call: cst.Call, operator: str) -> bool:
    """Whether `call` gets the same cast as `operator`, so that its result needs no second one."""
    is_torch = context.torch_name(call.func) or (
        isinstance(call.func, cst.Attribute) and context.values.is_tensor_method(call)
    )
    names_dtype = any(argument.keyword and argument.keyword.value == "dtype" for argument in call.args)
    return bool(is_torch) and not names_dtype and _CASTS.get(_operator_of(context, call)) == _CASTS[operator]


def _cast(context: Context, operator: str, node: cst.BaseExpression, code: cst.BaseExpression) -> cst.BaseExpression:
    function, device = _CASTS.get(operator, (None, None))
    if function is None or not (devices := devices_of(context.project)) or (device and device not in devices):
        return code
    if not _may_run_inside(context, node) or not _may_hold_floats(context, node):
        return code
    if function == _FLOAT32 and isinstance(node, cst.Call) and _is_cast_alike(context, node, operator):
        return code
    arguments = [cst.Arg(code if isinstance(code, cst.Tuple) else code.with_changes(lpar=(), rpar=()))]
    if device and len(devices) > 1:
        arguments.append(cst.Arg(cst.SimpleString(repr(device))))
    return cst.Call(cst.Attribute(cst.Name(context.support), cst.Name(function)), arguments)


def cast_argument(
    context: Context, call: cst.Call, argument: cst.BaseExpression, rewritten: cst.BaseExpression
) -> cst.BaseExpression:
    """`rewritten` with the cast that autocast would give this argument or receiver. In-place forms get none."""
    operator = _operator_of(context, call)
    is_method = isinstance(call.func, cst.Attribute) and not context.torch_name(call.func)
    first = call.func.value if is_method else call.args[0].value  # type: ignore[attr-defined]
    if argument is not first and operator not in _WITH_SEVERAL_OPERANDS:
        return rewritten
    return _cast(context, operator, argument, rewritten)


def cast_operands(context: Context, node: cst.BinaryOperation, rewritten: cst.BinaryOperation) -> cst.BaseExpression:
    """`rewritten`, as `@` and `**` run under autocast."""
    if isinstance(node.operator, cst.Power) and tag.TENSOR in context.values.of(node.left):
        return rewritten.with_changes(left=_cast(context, "pow", node.left, rewritten.left))
    is_product = isinstance(node.operator, cst.MatrixMultiply) and _may_hold_floats(context, node.left)
    if not (is_product and devices_of(context.project) and _may_run_inside(context, node)):
        return rewritten
    operands = [cst.Arg(operand.with_changes(lpar=(), rpar=())) for operand in (rewritten.left, rewritten.right)]
    return cst.Call(cst.Attribute(cst.Name(context.support), cst.Name("matmul")), operands)


def translate_setting(context: Context, call: cst.Call, name: str) -> cst.CSTNode | str | None:
    """The calls whose translation depends on whether the project switches autocast on. None for any other."""
    if not devices_of(context.project):
        return _WHEN_NEVER_ON.get(name)
    if name == "plumbing.no_effect" and is_switch(context, call):
        function = cst.Attribute(cst.Name(context.support), cst.Name("autocast"))
        return call.with_changes(func=function, args=[context.rewrite(argument) for argument in call.args])
    return None
