"""Changing lists of arguments and parameters while keeping their author's layout."""

from collections.abc import Sequence
from typing import TypeVar

import libcst as cst

Item = TypeVar("Item", cst.Arg, cst.Param)

_NO_SPACE = cst.SimpleWhitespace("")
_DEEPEST_PLAIN_INDENT = 8  # A line that is indented further is taken to be aligned with its bracket.


def realigned(items: Sequence[Item], opening: cst.BaseParenthesizableWhitespace, shift: int) -> list[Item]:
    """Return the items with the lines that were aligned to the opening bracket moved by `shift` columns."""

    def moved(item: Item) -> Item:
        space = _after_comma(item)
        if not isinstance(space, cst.ParenthesizedWhitespace) or len(space.last_line.value) <= _DEEPEST_PLAIN_INDENT:
            return item
        indent = space.last_line.value + " " * shift if shift > 0 else space.last_line.value[: shift or None]
        return item.with_deep_changes(space, last_line=cst.SimpleWhitespace(indent))

    return list(items if isinstance(opening, cst.ParenthesizedWhitespace) else map(moved, items))


def with_arguments(call: cst.Call, kept: Sequence[cst.Arg], added: Sequence[str]) -> cst.Call:
    """Return `call` with only the `kept` arguments and then the `added` keywords, laid out as it was."""
    if len(kept) == len(call.args) and not added:
        return call
    equal = cst.AssignEqual(_NO_SPACE, _NO_SPACE)
    pairs = [code.split("=", 1) for code in added]
    new = [cst.Arg(cst.parse_expression(value), cst.Name(keyword), equal) for keyword, value in pairs]
    arguments = [*kept, *new]
    if not arguments or not call.args:
        return call.with_changes(args=arguments)
    last = call.args[-1]
    breaks = [call.whitespace_before_args, *map(_after_comma, call.args[:-1])]
    is_one_per_line = all(isinstance(space, cst.ParenthesizedWhitespace) for space in breaks)
    gap = _without_comments(breaks[-1]) if is_one_per_line else cst.SimpleWhitespace(" ")
    for index, argument in enumerate(arguments):
        if index == len(arguments) - 1:
            argument = argument.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
        elif index >= len(kept) or argument is last:
            argument = argument.with_changes(comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=_NO_SPACE)
        if isinstance(argument.value, cst.GeneratorExp) and not argument.value.lpar:
            argument = argument.with_deep_changes(argument.value, lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        arguments[index] = argument
    return call.with_changes(args=arguments)


def _after_comma(argument: cst.Arg | cst.Param) -> cst.BaseParenthesizableWhitespace:
    return argument.comma.whitespace_after if isinstance(argument.comma, cst.Comma) else _NO_SPACE


def _without_comments(line_break: cst.BaseParenthesizableWhitespace) -> cst.BaseParenthesizableWhitespace:
    return line_break.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())


def with_rngs_parameter(parameters: cst.Parameters, opening: cst.BaseParenthesizableWhitespace) -> cst.Parameters:
    """Return the parameters with a keyword-only `rngs=None`, on its own line if the others have theirs."""
    starred = [parameters.star_arg] if isinstance(parameters.star_arg, cst.Param) else []
    before = [*parameters.posonly_params, *parameters.params, *starred, *parameters.kwonly_params]
    all_parameters = [*before, *([parameters.star_kwarg] if parameters.star_kwarg else [])]
    is_annotated = any(parameter.annotation for parameter in all_parameters)
    new = cst.Param(cst.Name("rngs"), default=cst.Name("None"), equal=cst.AssignEqual(_NO_SPACE, _NO_SPACE))
    if is_annotated:
        new = new.with_changes(
            annotation=cst.Annotation(cst.parse_expression("nnx.Rngs | None")), equal=cst.AssignEqual()
        )

    breaks = [_after_comma(parameter) for parameter in all_parameters[:-1]] or [opening]
    comma = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
    if all(isinstance(space, cst.ParenthesizedWhitespace) for space in breaks):
        comma = cst.Comma(whitespace_after=_without_comments(breaks[-1]))
    if parameters.star_kwarg:
        new = new.with_changes(comma=comma)
    elif before:
        last = before[-1]
        new = new.with_changes(comma=last.comma, whitespace_after_param=last.whitespace_after_param)
        parameters = parameters.with_deep_changes(last, comma=comma, whitespace_after_param=_NO_SPACE)
    star = parameters.star_arg if parameters.star_arg is not cst.MaybeSentinel.DEFAULT else cst.ParamStar(comma)
    return parameters.with_changes(star_arg=star, kwonly_params=[*parameters.kwonly_params, new])
