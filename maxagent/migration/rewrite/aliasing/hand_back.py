"""How a function that writes to its arguments gets the new values to its callers."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from maxagent.migration.rewrite.aliasing.alias_analysis import AliasAnalysis
from maxagent.migration.rewrite.aliasing.callees import Invocation
from maxagent.migration.rewrite.aliasing.flow import AliasFlow
from maxagent.migration.rewrite.aliasing.origins import Origins
from maxagent.migration.rewrite.aliasing.state import AliasState, argument_place
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile

_PLAIN_DECORATORS = frozenset({"staticmethod", "classmethod", "no_grad", "inference_mode", "abstractmethod"})


class Convention(enum.Enum):
    """The calling convention by which a function hands back the arguments that it changed."""

    RESULT = enum.auto()  # It already returns the tensor that it changed.
    ONLY_RESULTS = enum.auto()  # It returned nothing, and now returns the changed arguments.
    MORE_RESULTS = enum.auto()  # They follow its own result.
    VARIABLES = enum.auto()  # Its signature is not ours to change, so a caller may pass a variable for it to set.


@dataclass(frozen=True)
class HandBack:
    """Which arguments a function hands back, by position, and how. Functions that one call may reach all share one."""

    convention: Convention
    positions: tuple[int, ...]

    @property
    def changes_result(self) -> bool:
        return self.convention in (Convention.ONLY_RESULTS, Convention.MORE_RESULTS)

    def parameters(self, function: Scope) -> list[str]:
        """Return the names that this function gives to those arguments."""
        names = function.parameter_names
        return [names[position] for position in self.positions if position < len(names)]


def family_of(function: Scope, sites: Mapping[Scope, list[Invocation]]) -> list[Scope]:
    """Return the function, those that some call may reach in its place, and theirs in turn."""
    family = [function]
    for member in family:
        for site in sites.get(member, ()):
            family += [callee for callee in site.callees if callee not in family]
    return family


def choose_convention(
    aliases: AliasAnalysis, family: list[Scope], positions: Collection[int], sites: list[Invocation]
) -> Convention:
    """Return the plainest convention by which all of `family` can hand back the arguments at `positions`."""
    flows = [aliases.flow(function) for function in family]
    could_be_result = len(positions) == 1 and not any(site.is_indirect for site in sites)
    if could_be_result and all(_returns_argument(flow, aliases.origins[flow.scope.file], *positions) for flow in flows):
        return Convention.RESULT
    if not _can_change_results(aliases, family, positions, sites):
        return Convention.VARIABLES
    return Convention.MORE_RESULTS if any(map(returns_something, flows)) else Convention.ONLY_RESULTS


def _can_change_results(
    aliases: AliasAnalysis, family: list[Scope], positions: Collection[int], sites: list[Invocation]
) -> bool:
    """Return whether every call of these functions is known, and can be rewritten to take more results."""
    if not sites or any(argument.star for site in sites for argument in site.call.args):
        return False
    if not all(_is_plain(function) and len(function.parameter_names) > max(positions) for function in family):
        return False
    return not any(_is_passed_around(file, family[0].name) for file in aliases.project.files)


def returns_something(flow: AliasFlow) -> bool:
    return any(value is not None and not m.matches(value, m.Name("None")) for value, _ in flow.returns())


def _returns_argument(flow: AliasFlow, origins: Origins, position: int) -> bool:
    """Return whether every way out of the function returns the whole tensor that came in at `position`."""
    names = flow.scope.parameter_names[position : position + 1]

    def is_argument(value: cst.BaseExpression | None, state: AliasState) -> bool:
        link = origins.of(value, state).link if value else None
        if link is None or link.steps:
            return False
        *views, root = state.ancestors(link.parent)
        return root == argument_place(names[0]) and not any(state.links[view].steps for view in views)

    return bool(names) and all(is_argument(value, state) for value, state in flow.returns())


def _is_plain(function: Scope) -> bool:
    """Return whether only a call that names the function runs it, and that call gets what it returns."""
    node = cst.ensure_type(function.node, cst.FunctionDef)
    is_special = function.name in ("forward", "backward") or function.name.startswith("__")
    is_wrapped = bool(function.decorators - _PLAIN_DECORATORS)
    return not (is_special or is_wrapped or node.asynchronous or m.findall(node, m.Yield()))


def _is_passed_around(file: SourceFile, name: str) -> bool:
    """Return whether a function of this name is used as a value, or is called in a lambda.

    No statement can follow either use.
    """
    for node, parent in file.parents.items():
        is_method = isinstance(node, cst.Attribute) and node.attr.value == name
        if is_method or (isinstance(node, cst.Name) and node.value == name and node not in file.stores):
            is_called = isinstance(parent, cst.Call) and parent.func is node
            if not is_called or isinstance(file.scope_of[node].node, cst.Lambda):
                return True
    return False
