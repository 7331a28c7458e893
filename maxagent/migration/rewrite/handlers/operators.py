"""Applying the tables' rows to a call."""

import ast
import re

import libcst as cst

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.engine.context import Context, code_of
from maxagent.migration.rewrite.engine.templates import IGNORED_KEYWORDS, Argument, Bound, bind, bracketed, fill
from maxagent.migration.rewrite.engine.whitespace import realigned, with_arguments
from maxagent.migration.rewrite.handlers import autocast, operands, training
from maxagent.migration.rewrite.handlers.floating import is_always_floating
from maxagent.migration.rewrite.tables import libraries, table
from maxagent.migration.rewrite.tables.rule import Facts, Rule, Same


def operator_name(context: Context, call: cst.Call) -> str | None:
    """The short name of the PyTorch function or tensor method that is called, if one is."""
    name = context.values.torch_callee(call)
    if name is None or not context.torch_name(call.func):
        return name
    # `nn.Conv2d.__init__(self)` is an attribute of a class that migrated code has too.
    is_member = name.startswith("nn.") and name.split(".")[1] in support_library.layer_names() and name.count(".") > 1
    is_member |= libraries.is_in_support(name)
    return None if is_member or (training.left_on_pytorch(name) and not table.rows_for(name)) else name


def receiver_of(context: Context, call: cst.Call) -> cst.BaseExpression | None:
    is_method = isinstance(call.func, cst.Attribute) and not context.torch_name(call.func)
    return call.func.value if is_method else None  # type: ignore[attr-defined]


def translate(context: Context, call: cst.Call, name: str, subject: str | None = None) -> cst.CSTNode | str:
    """`subject`, if given, is the code of the first argument."""
    if setting := autocast.translate_setting(context, call, name):
        return setting
    receiver = receiver_of(context, call)
    if any(one.keyword and one.keyword.value == "generator" for one in call.args):
        context.note_gap(call, "the generator is replaced by rngs, so seed that")
    for row in table.rows_for(name):
        if isinstance(row, Same):
            if renamed := _renamed(context, call, row, subject):
                return renamed
        elif (code := _filled(context, call, row, receiver, subject)) is not None:
            return code
    what = f"this form of {name}" if table.rows_for(name) else name
    if _runs_at_import(context, call):
        return context.untranslated(call, " ".join(code_of(call).split()))
    arguments = [context.code(receiver)] if receiver else []
    arguments += [context.code(one.with_changes(comma=cst.MaybeSentinel.DEFAULT)) for one in call.args]
    return f"{context.untranslated(call, what)}({', '.join(arguments)})"


def translated_code(context: Context, call: cst.Call, name: str, subject: str | None = None) -> str:
    result = translate(context, call, name, subject)
    return result if isinstance(result, str) else code_of(result)


def _runs_at_import(context: Context, call: cst.Call) -> bool:
    """A constant or a default that cannot be translated should raise when it is used, not stop the import."""
    is_stored = isinstance(context.parent(call), cst.Assign | cst.AnnAssign | cst.Param | cst.DictElement)
    return is_stored and not context.file.scope_of[call].is_function


def _as_written(context: Context, argument: cst.Arg) -> Argument:
    keyword = argument.keyword.value if argument.keyword else None
    return Argument(code_of(argument.value), context.values.of(argument.value), keyword, argument.star, argument.value)


def _filled(
    context: Context, call: cst.Call, rule: Rule, receiver: cst.BaseExpression | None, subject: str | None
) -> str | None:
    # Binding comes first and on the original code, so that arguments which are dropped are never rewritten.
    given = [*([cst.Arg(receiver)] if receiver else []), *call.args]
    bound = bind(rule, [_as_written(context, one) for one in given])
    if bound is None:
        return None
    single = {name: value for name, value in bound.items() if isinstance(value, Argument)}
    facts = Facts(
        {name: value.tags for name, value in single.items()},
        {name: value.code for name, value in single.items()},
        context.values.observed(call),
        lambda name: not single[name].trailer and is_always_floating(context, single[name].node),
        lambda name: not single[name].trailer and operands.has_axes(context, single[name].node),
        lambda name: bool(single[name].trailer) or operands.may_hold_integers(context, single[name].node),
    )
    if rule.when and not rule.when(facts):
        return None

    keeps_variables = rule.names.startswith("Module.")

    def rewritten(name: str, argument: Argument) -> Argument:
        node = argument.node
        if name not in rule.mentions:
            return argument
        if argument.trailer:
            return Argument(bracketed(context.code(node)) + argument.trailer)
        if subject is not None and node is given[0].value:
            return Argument(subject)
        is_measured = f"{name}.shape" in rule.template or rule.template in (f"{name}.size", f"{name}.ndim")
        as_is = keeps_variables or (is_measured and rule.template.count(name) == 1)
        new = context.rewrite(node) if as_is else autocast.cast_argument(context, call, node, context.array_node(node))
        if isinstance(new, cst.BinaryOperation | cst.Comparison) and "\n" not in code_of(new):
            new = new.with_changes(lpar=(), rpar=())  # The template brackets it again if it must.
        is_bare_generator = isinstance(new, cst.GeneratorExp) and not new.lpar
        return Argument(f"({code_of(new)})" if is_bare_generator else code_of(new), argument.tags, star=argument.star)

    filled: Bound = {
        name: [rewritten(name, one) for one in value] if isinstance(value, list) else rewritten(name, value)
        for name, value in bound.items()
    }
    spacing = code_of(call.func.dot.whitespace_before) if receiver else ""  # type: ignore[attr-defined]
    names = {"support": context.support, "rngs": context.stream(call)}
    # A template may use an argument twice, and a layer or a stream that is called twice draws and updates twice.
    repeated = {
        name: value.code
        for name, value in filled.items()
        if isinstance(value, Argument) and name in rule.repeats and re.search(r"self\.\w+\(|\brngs\b", value.code)
    }
    filled |= {name: Argument(name) for name in repeated}
    code = fill(rule, filled, names, as_method=receiver is not None, dot_spacing=spacing * ("input" not in repeated))
    return f"(lambda {', '.join(repeated)}: {code})({', '.join(repeated.values())})" if repeated else code


def _renamed(context: Context, call: cst.Call, row: Same, subject: str | None) -> cst.Call | None:
    arguments, kept = [], []
    for index, argument in enumerate(call.args):
        keyword = argument.keyword.value if argument.keyword else None
        is_asked_for = keyword == "inplace" and row.returns == tag.MODULE and context.aliasing.asks_layers
        if keyword in IGNORED_KEYWORDS and not is_asked_for:
            arguments.append(argument)
            continue
        if keyword and not support_library.accepts(row.function, keyword):
            if code_of(argument.value) not in ("None", "False", "0"):
                return None
            arguments.append(argument)  # An option that the support library lacks, switched off.
            continue
        if index == 0 and subject is not None:
            value = cst.parse_expression(subject)
        elif index == 0 and row.takes_array:
            value = context.array_node(argument.value)
        else:
            value = context.rewrite(argument.value)
        arguments.append(argument.with_changes(value=autocast.cast_argument(context, call, argument.value, value)))
        kept.append(arguments[-1])
    extra = [ast.unparse(one) for one in ast.parse(f"f({row.extra})").body[0].value.keywords]  # type: ignore[attr-defined]
    extra += [f"rngs={context.stream(call)}"] if row.draws else []
    function = cst.Attribute(cst.Name(context.support), cst.Name(row.function))
    renamed = with_arguments(call.with_changes(func=function, args=arguments), kept, extra)
    shift = len(code_of(function)) - len(code_of(call.func))
    return renamed.with_changes(args=realigned(renamed.args, call.whitespace_before_args, shift))
