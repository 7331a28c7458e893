"""In-place writes. A variable is written through; any other array is replaced under the name that holds it."""

import libcst as cst

from maxagent.migration import observation as tag
from maxagent.migration.rules import subscripts, table
from maxagent.migration.rules.context import Context, code_of
from maxagent.migration.rules.operators import operator_name, receiver_of, translate
from maxagent.migration.rules.templates import bracketed


def without_data(context: Context, node: cst.BaseExpression) -> cst.BaseExpression:
    """`p.data` and `p.detach()` share their memory with `p`."""
    match node:
        case cst.Attribute(value=base, attr=cst.Name(value="data")) if tag.TENSOR in context.values.of(base):
            return without_data(context, base)
        case cst.Call(func=cst.Attribute(value=base, attr=cst.Name(value="detach"))):
            return without_data(context, base)
    return node


def gradient_owner(context: Context, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The `p` of `p.grad`."""
    match without_data(context, node):
        case cst.Attribute(value=owner, attr=cst.Name(value="grad")) if tag.TENSOR in context.values.of(owner):
            return owner
    return None


def _subject(context: Context, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The tensor that this call changes, if it is an in-place operation."""
    name = operator_name(context, node) if isinstance(node, cst.Call) else None
    if not name or not isinstance(node, cst.Call) or table.result_of(name) in (None, tag.MODULE, tag.OTHER):
        return None
    is_flagged = any(
        one.keyword and one.keyword.value == "inplace" and code_of(one.value) == "True" for one in node.args
    )
    is_initialiser = any(getattr(row, "function", "").startswith("init_") for row in table.rows_for(name))
    if not (name.endswith("_") or is_initialiser or is_flagged):
        return None
    return receiver_of(context, node) or next((argument.value for argument in node.args), None)


def _root(context: Context, call: cst.Call) -> cst.BaseExpression | None:
    """What a chain such as `x.mul_(2).add_(1)` changes."""
    node: cst.BaseExpression = call
    while subject := _subject(context, node):
        node = without_data(context, subject)
    return None if node is call else node


def _result(context: Context, node: cst.BaseExpression) -> str:
    """The value that a chain leaves behind, computed without writing."""
    subject = _subject(context, node)
    if subject is None or not isinstance(node, cst.Call):
        return context.array(node)
    name = operator_name(context, node) or ""
    result = translate(context, node, name, _result(context, without_data(context, subject)))
    return result if isinstance(result, str) else code_of(result)


def _fills_variable(context: Context, call: cst.Call, root: cst.BaseExpression) -> str | None:
    """Initialisers and `copy_` write to a variable themselves."""
    subject = _subject(context, call)
    if subject is None or without_data(context, subject) is not root:
        return None
    name, tags = operator_name(context, call) or "", context.values.of(root)
    if name in ("Tensor.zero_", "Tensor.fill_") and context.values.is_variable(root):
        value = context.array(call.args[0].value) if call.args else "0"
        return f"{context.support}.assign({context.code(root)}, {value})"
    if tag.PLAIN in tags or (not name.startswith(("init.", "timm.")) and tag.VARIABLE not in tags):
        return None
    result = translate(context, call, name, context.code(root))
    code = result if isinstance(result, str) else code_of(result)
    return code if code.startswith((f"{context.support}.init_", f"{context.support}.assign(")) else None


def as_statement(context: Context, call: cst.Call) -> str | None:
    root = _root(context, call)
    if root is None:
        return None
    return (
        _fills_variable(context, call, root)
        or lost_write(context, root, call)
        or write(context, root, _result(context, call))
    )


def lost_write(context: Context, target: cst.BaseExpression, statement: cst.CSTNode) -> str | None:
    """A stand-in, if the array that is written is never read again: the write was meant for a caller or a container."""
    name = without_data(context, target)
    while isinstance(name, cst.Subscript) and is_tensor_element(context, name):
        name = without_data(context, name.value)
    if (
        not isinstance(name, cst.Name)
        or context.values.is_variable(name)
        or context.file.is_read_later(name, statement)
    ):
        return None
    scope = context.file.scope_of[name]
    if not scope.is_function or name.value not in scope.bindings:
        return None
    return f"{context.untranslated(statement, f'an in-place change to {name.value} that is meant for its aliases')}()"


def as_expression(context: Context, call: cst.Call) -> str | None:
    match call.func:
        case cst.Attribute(value=base, attr=cst.Name(value="requires_grad_")):
            if not context.values.is_variable(base):
                return context.code(base)
            arguments = ", ".join(map(context.code, [base, *(one.value for one in call.args)]))
            return f"{context.support}.set_trainable({arguments})"
    root = _root(context, call)
    if root is None:
        return None
    if context.values.is_variable(root):
        written = f"{context.support}.assign({context.code(root)}, {_result(context, call)})"
        return _fills_variable(context, call, root) or written
    return _rebinding(context, root, call, _result(context, call))


def _rebinding(context: Context, root: cst.BaseExpression, call: cst.Call, result: str) -> str:
    if isinstance(root, cst.Name) and context.file.is_read_later(root, call) and _is_plain_context(context, call):
        return f"({root.value} := {result})"
    return result


def _is_plain_context(context: Context, node: cst.CSTNode) -> bool:
    """Evaluated once, in its function's own scope."""
    statement = context.file.statement_of(node)
    for ancestor in context.file.ancestors(node):
        if ancestor is statement:
            break
        if isinstance(ancestor, cst.Lambda | cst.BaseComp):
            return False
    return True


def of_overwriting_layer(context: Context, call: cst.Call) -> str | None:
    """`self.relu(x)` with `inplace=True` changes `x` too, which matters if `x` is used again."""
    effects = context.values.observed(call)
    if tag.CHANGES_INPUT not in effects or len(call.args) != 1 or tag.MODULE not in context.values.of(call.func):
        return None
    name, statement = call.args[0].value, context.file.statement_of(call)
    if not isinstance(name, cst.Name) or not _is_plain_context(context, call):
        return None
    aliases = _aliases(context, name, statement)
    reads = context.file.scope_of[name].reads[name.value]
    # In `x + block(x)` the sum is taken after the block has run, though `x` is written first.
    is_operand = any(
        context.file.statement_of(read) is statement
        and isinstance(context.parent(read), cst.BinaryOperation | cst.Element)
        for read in reads
    )
    if not (aliases or is_operand or context.file.is_read_later(name, call)):
        return None
    layer, targets = bracketed(context.code(call.func)), " = ".join([*aliases, name.value])
    if tag.RETURNS_INPUT in effects:
        context.hoisted.append(f"{targets} = {layer}({name.value})")
        return name.value
    if tag.FIRST_LAYER_IN_PLACE in context.values.of(call.func):
        context.hoisted.append(f"{targets} = {layer}[0]({name.value})  # PyTorch ran this layer in place")
        return f"{layer}[1:]({name.value})"
    context.note_gap(call, f"in PyTorch this call also changed {name.value} in place")
    return None


def _aliases(context: Context, name: cst.Name, statement: cst.CSTNode) -> list[str]:
    """Names that were set to `name`, as in `residual = x`, with neither assigned again before `statement`."""
    file, bindings = context.file, context.file.scope_of[name].bindings
    start = file.position(statement)[:2]

    def latest(variable: str) -> cst.CSTNode | None:
        earlier = [one.node for one in bindings.get(variable, ()) if file.position(one.node)[2:] <= start]
        return max(earlier, key=file.position, default=None)

    own = latest(name.value)
    aliases = [
        other
        for other in bindings
        if isinstance(value := latest(other), cst.Name)
        and value.value == name.value
        and (own is None or file.position(own) < file.position(value))
    ]
    return [*aliases, own.value] if isinstance(own, cst.Name) and own.value in bindings else aliases


def is_tensor_element(context: Context, target: cst.BaseExpression) -> bool:
    return isinstance(target, cst.Subscript) and tag.TENSOR in context.values.of(target.value)


def write(context: Context, target: cst.BaseExpression, value: str, operator: str = "", is_scalar: bool = False) -> str:
    """A statement that stores `value` in the tensor `target`, or combines the two with `operator`."""
    target = without_data(context, target)
    if isinstance(target, cst.Subscript) and is_tensor_element(context, target):
        return _write_element(context, target, value, operator, is_scalar)
    if owner := gradient_owner(context, target):
        combined = f"{context.code(target)} {operator} {bracketed(value, 13)}" if operator else value
        return f"{context.support}.set_grad({context.code(owner)}, {combined})"
    if context.values.is_variable(target):
        return f"{context.code(target)}[...] {operator}= {value}"
    if isinstance(target, cst.Name | cst.Attribute | cst.Subscript):
        return f"{context.code(target)} {operator}= {value}"
    match target:
        case cst.Call(
            func=cst.Attribute(value=base, attr=cst.Name(value="view" | "flatten" | "unsqueeze" | "squeeze"))
        ):
            combined = f"{context.array(target)} {operator} {bracketed(value, 13)}" if operator else value
            return write(
                context, base, f"{bracketed(combined)}.reshape({context.code(without_data(context, base))}.shape)"
            )
    return f"{context.untranslated(target, 'an in-place write to this view')}({context.code(target)}, {value})"


def _write_element(context: Context, target: cst.Subscript, value: str, operator: str, is_scalar: bool) -> str:
    base = without_data(context, target.value)
    array = bracketed(context.array(base))
    whole = subscripts.updated(context, target, array, value, operator, is_scalar)
    index = "".join(map(code_of, subscripts.tensor_index(context, target)))
    if context.values.is_variable(base) and whole.startswith(f"{array}.at[{index}]."):
        return f"{context.code(base)}[{index}] {operator}= {value}"
    return write(context, base, whole)
