"""Applying the tables' rows to a call."""

import re
from dataclasses import dataclass

import libcst as cst

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.rewrite.analysis.syntax import bare_code, code_of, has_keyword, keyword_of
from maxagent.migration.rewrite.engine.context import Context
from maxagent.migration.rewrite.engine.precedence import bracketed
from maxagent.migration.rewrite.engine.templates import IGNORED_KEYWORDS, Argument, BoundArguments, bind, fill
from maxagent.migration.rewrite.engine.whitespace import realigned, with_arguments
from maxagent.migration.rewrite.handlers import autocast, operands
from maxagent.migration.rewrite.handlers.floating import is_always_floating
from maxagent.migration.rewrite.tables import libraries, table, training
from maxagent.migration.rewrite.tables.rule import CallFacts, Rename, Row, Rule

# A template may use an argument twice, and a layer or a stream that is called twice draws and updates twice.
_HAS_EFFECTS = re.compile(r"self\.\w+\(|\brngs\b")


@dataclass(frozen=True)
class Translation:
    """What replaces a call, as a node or as code, and the row that gave it, if one did."""

    result: cst.CSTNode | str
    row: Row | None = None

    @property
    def code(self) -> str:
        return self.result if isinstance(self.result, str) else code_of(self.result)


def operator_name(context: Context, call: cst.Call) -> str | None:
    """Return the short name of the PyTorch function or tensor method that is called, if the tables decide its form."""
    name = context.values.torch_callee(call)
    if name is None or not context.torch_name(call.func):
        return name
    # `nn.Conv2d.__init__(self)` is an attribute of a class that migrated code has too.
    parts = name.split(".")
    is_layer_member = parts[0] == "nn" and len(parts) > 2 and parts[1] in support_library.layer_names()
    stays_on_pytorch = training.left_on_pytorch(name) and not table.rows_for(name)
    return None if is_layer_member or stays_on_pytorch or libraries.is_in_support(name) else name


def receiver_of(context: Context, call: cst.Call) -> cst.BaseExpression | None:
    """Return the `x` of a method call `x.sum()`, and None for a function such as `torch.sum(x)`."""
    if isinstance(call.func, cst.Attribute) and not context.torch_name(call.func):
        return call.func.value
    return None


def translate(context: Context, call: cst.Call, name: str, subject: str | None = None) -> Translation:
    """Translate a call by the first row of the operator `name` that fits it, or else into a stand-in that raises.

    `subject`, if given, is the code to use for the first argument.
    """
    if setting := autocast.translate_setting(context, call, name):
        return Translation(setting)
    if has_keyword(call, "generator"):
        context.note_gap(call, "the generator is replaced by rngs, so seed that")
    for row in table.rows_for(name):
        if isinstance(row, Rename):
            if renamed := _renamed(context, call, row, subject):
                return Translation(renamed, row)
        elif (code := _filled(context, call, row, subject)) is not None:
            return Translation(code, row)
    return Translation(_stand_in(context, call, name))


def _stand_in(context: Context, call: cst.Call, name: str) -> str:
    if _runs_at_import(context, call):
        return context.untranslated(call, " ".join(code_of(call).split()))
    receiver = receiver_of(context, call)
    arguments = [context.code(receiver)] if receiver else []
    arguments += [context.code(argument.with_changes(comma=cst.MaybeSentinel.DEFAULT)) for argument in call.args]
    what = f"this form of {name}" if table.rows_for(name) else name
    return f"{context.untranslated(call, what)}({', '.join(arguments)})"


def _runs_at_import(context: Context, call: cst.Call) -> bool:
    """Return whether the call makes a constant or a default.

    If that cannot be translated, it should raise when it is used, and not stop the import.
    """
    is_stored = isinstance(context.parent(call), cst.Assign | cst.AnnAssign | cst.Param | cst.DictElement)
    return is_stored and not context.file.scope_of[call].is_function


def _as_written(context: Context, argument: cst.Arg) -> Argument:
    keyword = keyword_of(argument)
    return Argument(code_of(argument.value), context.values.of(argument.value), keyword, argument.star, argument.value)


def _filled(context: Context, call: cst.Call, rule: Rule, subject: str | None) -> str | None:
    """Return the rule's template filled in for this call, or None if its signature or its condition does not fit."""
    receiver = receiver_of(context, call)
    given = [cst.Arg(receiver), *call.args] if receiver else list(call.args)
    # Binding comes first and on the original code, so that arguments which are dropped are never rewritten.
    bound = bind(rule, [_as_written(context, argument) for argument in given])
    if bound is None or (rule.when and not rule.when(_facts(context, call, bound))):
        return None

    def rewritten(parameter: str, argument: Argument) -> Argument:
        if parameter not in rule.mentions:
            return argument
        if argument.trailer:
            return Argument(bracketed(context.code(argument.node)) + argument.trailer)
        if subject is not None and argument.node is given[0].value:
            return Argument(subject)
        code = _argument_code(context, call, argument.node, as_array=not _accepts_variable(rule, parameter))
        return Argument(code, argument.tags, star=argument.star)

    filled: BoundArguments = {
        name: [rewritten(name, part) for part in value] if isinstance(value, list) else rewritten(name, value)
        for name, value in bound.items()
    }
    # These become the parameters of a lambda around the template, so that each is evaluated once.
    once = {
        name: value.code
        for name, value in filled.items()
        if isinstance(value, Argument) and name in rule.repeats and _HAS_EFFECTS.search(value.code)
    }
    filled |= {name: Argument(name) for name in once}
    spacing = ""
    if receiver and "input" not in once:
        spacing = code_of(cst.ensure_type(call.func, cst.Attribute).dot.whitespace_before)
    names = {"support": context.support, "rngs": context.stream(call)}
    code = fill(rule, filled, names, as_method=receiver is not None, dot_spacing=spacing)
    return f"(lambda {', '.join(once)}: {code})({', '.join(once.values())})" if once else code


def _facts(context: Context, call: cst.Call, bound: BoundArguments) -> CallFacts:
    """Return what a condition may ask. Nothing is known of a part of a starred argument, which has a `trailer`."""
    single = {name: value for name, value in bound.items() if isinstance(value, Argument)}
    return CallFacts(
        tags={name: value.tags for name, value in single.items()},
        code={name: value.code for name, value in single.items()},
        result=context.values.observed(call),
        stores_no_zeros=not context.project.builds_sparse_tensors,
        is_always_floating=lambda name: not single[name].trailer and is_always_floating(context, single[name].node),
        has_axes=lambda name: not single[name].trailer and operands.has_axes(context, single[name].node),
        may_hold_integers=lambda name: (
            bool(single[name].trailer) or operands.may_hold_integers(context, single[name].node)
        ),
    )


def _accepts_variable(rule: Rule, parameter: str) -> bool:
    """Return whether the argument may stay a variable: it goes to a module's method, or only its shape is read."""
    if rule.names.startswith("Module."):
        return True
    is_measured = f"{parameter}.shape" in rule.template or rule.template in (f"{parameter}.size", f"{parameter}.ndim")
    return is_measured and rule.template.count(parameter) == 1


def _argument_code(context: Context, call: cst.Call, node: cst.BaseExpression, as_array: bool) -> str:
    new = autocast.cast_argument(context, call, node, context.array_node(node)) if as_array else context.rewrite(node)
    if isinstance(new, cst.BinaryOperation | cst.Comparison) and "\n" not in code_of(new):
        return bare_code(new)  # The template brackets it again if it must.
    is_bare_generator = isinstance(new, cst.GeneratorExp) and not new.lpar
    return f"({code_of(new)})" if is_bare_generator else code_of(new)


def _renamed(context: Context, call: cst.Call, row: Rename, subject: str | None) -> cst.Call | None:
    """Return the call with the support library's function in it, or None if it uses an option which that lacks."""
    arguments, kept = [], []  # Dropped arguments stay in `arguments`, from which the call's layout is read.
    for index, argument in enumerate(call.args):
        keyword = keyword_of(argument)
        is_asked_for = keyword == "inplace" and row.returns == tag.MODULE and context.writes.asks_layers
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
    extra = row.extra.split(", ") if row.extra else []
    if row.draws:
        extra.append(f"rngs={context.stream(call)}")
    function = cst.Attribute(cst.Name(context.support), cst.Name(row.function))
    renamed = with_arguments(call.with_changes(func=function, args=arguments), kept, extra)
    shift = len(code_of(function)) - len(code_of(call.func))
    return renamed.with_changes(args=realigned(renamed.args, call.whitespace_before_args, shift))
