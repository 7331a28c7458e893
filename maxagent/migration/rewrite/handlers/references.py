"""Names and attributes that are not called."""

import libcst as cst
import libcst.matchers as m

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.torch_names import NAMESPACES
from maxagent.migration.rewrite.analysis.members import TENSOR_ATTRIBUTES, is_tensor_method_name
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import code_of, is_call_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import bracketed
from maxagent.migration.rewrite.engine.templates import Argument, BoundArguments, fill
from maxagent.migration.rewrite.handlers import gradients, widths
from maxagent.migration.rewrite.tables import libraries, table, training
from maxagent.migration.rewrite.tables.constants import VALUES
from maxagent.migration.rewrite.tables.rule import Rename, Rule

# JAX's arrays have these too.
_SHARED_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "T", "mT", "real", "imag", "itemsize", "nbytes", "__class__"})
# The new code for attributes that JAX's arrays lack.
_ATTRIBUTE_CODE = {
    "device": "jax.devices()[0]",
    "is_cuda": "jax.default_backend() == 'gpu'",
    "is_cpu": "jax.default_backend() == 'cpu'",
    **dict.fromkeys(("is_xpu", "is_mps", "is_meta", "is_sparse", "is_quantized", "is_nested", "is_mkldnn"), "False"),
    "volatile": "False",
}
# An object with such a name holds settings, so its `data` and `device` are no tensor's.
_SETTINGS = ("args", "opt", "opts", "options", "cfg", "conf", "config", "hparams", "settings")


def rewrite_name(context: Context, node: cst.Name) -> str | None:
    name = context.torch_name(node) if node in context.file.parents else None
    if name in NAMESPACES and _is_tested(context, node):
        return "jax"  # As in `if torch is None`, after an import that may fail.
    return torch_value(context, node, name) if name else None


def _is_tested(context: Context, node: cst.Name) -> bool:
    """Return whether the name is only compared, or tested for truth."""
    parent = context.parent(node)
    is_operand = isinstance(parent, cst.Comparison | cst.UnaryOperation | cst.BooleanOperation)
    return is_operand or node is getattr(parent, "test", None)


def rewrite_attribute(context: Context, node: cst.Attribute) -> cst.CSTNode | str | None:
    """Rewrite a path into PyTorch, a module's `forward`, or an attribute of a tensor, a device or a dtype."""
    attribute, base = node.attr.value, context.values.of(node.value)
    if name := context.torch_name(node):
        holder = context.torch_name(node.value) or ""
        if holder.removeprefix("nn.") in support_library.layer_names() or attribute == "__dict__":
            return f"{context.code(node.value)}.{'__call__' if attribute == 'forward' else attribute}"
        return torch_value(context, node, name)
    if attribute == "forward" and _was_renamed(context, node):
        return context.descend(node).with_changes(attr=cst.Name("__call__"))
    if node in context.file.stores:
        if attribute == "data":
            _mark_write_to_data(context, node)
        return None
    if attribute == "type" and tag.DEVICE in base:
        return f"{context.support}.device_type()"
    if attribute == "is_floating_point" and tag.DTYPE in base:
        return f"jnp.issubdtype({context.code(node.value)}, jnp.floating)"
    if part := indices_of_extreme(context, node.value, attribute):
        return part
    if tag.TENSOR in base:
        return _tensor_attribute(context, node)
    is_called = isinstance(context.parent(node), cst.Call)
    if base or is_called or context.project.referent(context.file, node):
        return None
    return _attribute_of_unknown(context, node)


def _attribute_of_unknown(context: Context, node: cst.Attribute) -> str | None:
    """Return the code for an attribute that a tensor has, on a value that may be one or anything else."""
    attribute = node.attr.value
    is_own = attribute in context.project.member_names
    if attribute in ("data", "device") and not context.project.uses_torch(context.file):
        return None
    is_settings = code_of(node.value).lower().endswith(_SETTINGS)
    if attribute == "data" and not is_settings and _may_be_tensor(context, node):
        return f"{context.support}.data_of({context.code(node.value)})"
    if attribute == "device" and (is_own or context.file.scope_of[node].owner not in context.project.module_family):
        default = _ATTRIBUTE_CODE[attribute]
        return None if is_settings else f"getattr({context.code(node.value)}, 'device', {default})"
    if attribute == "requires_grad" or (attribute in _ATTRIBUTE_CODE and not is_own):
        return _tensor_attribute(context, node)
    return None


def _may_be_tensor(context: Context, node: cst.Attribute) -> bool:
    """Return whether an unknown value's `.data` may be a tensor, judging by what is done with it."""
    match parent := context.parent(node):
        case cst.Attribute(attr=cst.Name(value=member)):
            return is_tensor_method_name(member) or member in (*_SHARED_ATTRIBUTES, *_ATTRIBUTE_CODE)
        case cst.AugAssign() | cst.Del():
            return parent.target is not node
    return tag.OTHER not in context.values.of(node)


def _mark_write_to_data(context: Context, node: cst.Attribute) -> None:
    """Report `x.data = ...` on an unknown value, which would raise if it is a parameter."""
    if context.values.of(node.value) or "data" in context.project.member_names:
        return
    if context.project.uses_torch(context.file) and not context.project.referent(context.file, node.value):
        context.note_gap(node, f"if {code_of(node.value)} is a parameter, this raises; call its set_value instead")


def _was_renamed(context: Context, node: cst.Attribute) -> bool:
    """Return whether this `.forward` is that of a module whose `forward` became `__call__`."""
    owner, referent = context.file.scope_of[node].owner, context.project.referent(context.file, node.value)
    if isinstance(referent, Scope):
        return referent in context.project.module_family
    if owner is not None and (owner.method("__call__") or owner not in context.project.module_family):
        return False
    tags = context.values.of(node.value)
    return tag.MODULE in tags or not tags or is_call_of(node.value, "super")


def _is_bound_method(context: Context, node: cst.Attribute) -> bool:
    """Return whether a tensor's method is taken without being called, as in `flip = x.transpose`."""
    is_called = isinstance(context.parent(node), cst.Call)
    is_sure = tag.NUMPY not in context.values.of(node.value) and node.attr.value not in ("values", "indices")
    return is_sure and not is_called and is_tensor_method_name(node.attr.value)


def _tensor_attribute(context: Context, node: cst.Attribute) -> str | None:
    """Return the code for an attribute of a tensor, or None if it stays as it is."""
    attribute = node.attr.value
    if attribute in _SHARED_ATTRIBUTES:
        return None
    if attribute in _ATTRIBUTE_CODE:
        return _ATTRIBUTE_CODE[attribute]
    if attribute == "requires_grad":
        return f"isinstance({context.code(node.value)}, nnx.Param)"
    if attribute == "grad" and tag.VARIABLE in context.values.of(node.value):
        return f"{context.support}.grad_of({context.code(node.value)})"
    if attribute == "data":
        return _data_attribute(context, node)
    is_certain = (
        context.values.observed(node.value) or attribute in TENSOR_ATTRIBUTES or _is_bound_method(context, node)
    )
    # It raises where it is read, since `is None` would not make a stand-in raise.
    return f"{context.untranslated(node, f'Tensor.{attribute}')}()" if is_certain else None


def _data_attribute(context: Context, node: cst.Attribute) -> str:
    """Return the code for a tensor's `.data`, which stops the gradient wherever one could flow."""
    # Outside the forward pass no gradient flows, and `.data` is how code reaches a parameter to write to it.
    function = context.file.scope_of[node].outermost_function
    parent = context.parent(node)
    is_measured = isinstance(parent, cst.Attribute) and parent.attr.value in (*_SHARED_ATTRIBUTES, "size", "new", "dim")
    is_handed_on = isinstance(parent, cst.Arg | cst.Assign) and context.values.is_variable(node.value)
    if is_handed_on and _is_kept_as_it_is_now(context, node):
        return context.array(node.value)
    if is_measured or function.name == "__init__" or (is_handed_on and function.name != "forward"):
        return context.code(node.value)
    return f"jax.lax.stop_gradient({context.array(node.value)})"


def _is_kept_as_it_is_now(context: Context, data: cst.Attribute) -> bool:
    """Return whether `p.data` is stored while `p.data` is assigned nearby.

    After `saved = p.data`, such an assignment leaves `saved` with the old values.
    """
    parent = context.parent(data)
    is_appended = m.matches(context.parent(parent), m.Call(m.Attribute(attr=m.Name("append"))))
    assignment = m.AssignTarget(m.Attribute(attr=m.Name("data")))
    scope = context.file.scope_of[data]
    is_local = m.matches(parent, m.Assign([m.AssignTarget(m.Name())]))
    region = scope if is_local else scope.owner or scope
    return (isinstance(parent, cst.Assign) or is_appended) and bool(m.findall(region.node, assignment))


def torch_value(context: Context, node: cst.CSTNode, name: str) -> str:
    """Return the code for one of PyTorch's names where it is used as a value, and not called."""
    in_annotation = is_in_annotation(context, node)
    if libraries.is_in_support(name):
        return name.replace("plumbing", context.support, 1)
    if name.endswith("Tensor") and name in VALUES and (in_annotation or _is_class_test(context, node)):
        return "jax.Array"
    if name == "torch.distributed.FullyShardedDataParallel" and (in_annotation or _is_class_test(context, node)):
        return f"{context.support}.FSDPWrapper"
    if value := widths.long_dtype(context, node) or gradients.chosen_mode(context, node):
        return value
    if value := VALUES.get(name) or training.TRAINING_VALUES.get(name):
        return value.replace("support.", f"{context.support}.")
    if name == "nn":
        context.needs_all_layers = True
        return context.support
    rows = table.rows_for(name)
    if not rows and not in_annotation and (kept := training.left_on_pytorch(name)):
        return f"{context.support}.{kept}"
    if not rows:
        return "object" if in_annotation else context.untranslated(node, name)
    if rename := next((row for row in rows if isinstance(row, Rename)), None):
        function = f"{context.support}.{rename.function}"
        return f"functools.partial({function}, {rename.extra})" if rename.extra else function
    return _as_function(context, next(row for row in rows if isinstance(row, Rule) and not row.when), name)


def is_in_annotation(context: Context, node: cst.CSTNode) -> bool:
    return any(isinstance(ancestor, cst.Annotation) for ancestor in context.file.ancestors(node))


def _is_class_test(context: Context, node: cst.CSTNode) -> bool:
    call = next((ancestor for ancestor in context.file.ancestors(node) if isinstance(ancestor, cst.Call)), None)
    return call is not None and code_of(call.func) == "isinstance"


def _as_function(context: Context, rule: Rule, name: str) -> str:
    """Return code for an operator that is passed around: a lambda with PyTorch's parameters, or JAX's own function."""
    used = [parameter.arg for parameter in rule.parameters.args if parameter.arg in rule.mentions]
    required = [parameter for parameter in used if parameter not in rule.defaults]
    # Only defaults that the signature gives, or that reductions share, can be offered.
    defaults = {} if name == "F.glu" else {"dim": "0" if "tensors" in used else "None", "keepdim": "False"}
    defaults |= {parameter: default for parameter, default in rule.defaults.items() if default != "..."}
    optional = [parameter for parameter in used if parameter not in required and parameter in defaults]
    parameters = [*required, *(f"{parameter}={defaults[parameter]}" for parameter in optional)]
    bound: BoundArguments = {parameter: Argument(parameter) for parameter in (*required, *optional)}
    if rule.parameters.vararg:
        parameters.append(f"*{rule.parameters.vararg.arg}")
        bound[rule.parameters.vararg.arg] = [Argument(rule.parameters.vararg.arg, star="*")]
    body = fill(rule, bound, {"support": context.support, "rngs": f"{context.support}.make_rngs()"})
    function, _, arguments = body.partition("(")
    is_renaming = arguments == f"{', '.join(parameters)})" and function.startswith(("jnp.", "jax."))
    return function if is_renaming else f"lambda {', '.join(parameters)}: {body}"


def indices_of_extreme(context: Context, extreme: cst.BaseExpression, part: str) -> str | None:
    """Return `x.argmax(1)` for `x.max(1)[1]` or `x.max(1).indices`, where `part` is "1" or "indices".

    The values have no such short form, since at a tie PyTorch gives the whole gradient to the first.
    """
    if part not in ("1", "indices") or not isinstance(extreme, cst.Call):
        return None
    call = context.rewrite(extreme)
    for name in ("max", "min"):
        if isinstance(call, cst.Call) and code_of(call.func) == f"{context.support}.{name}_along":
            options = "".join(map(code_of, call.args[1:]))
            return f"{bracketed(code_of(call.args[0].value))}.arg{name}({options})"
    return None
