"""How a function that writes to its arguments gets the new values to its callers."""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from maxagent.migration.rewrite.aliasing.callees import Invocation, parameter_names
from maxagent.migration.rewrite.aliasing.flow import MemoryFlow
from maxagent.migration.rewrite.aliasing.memory import Memory, argument_place
from maxagent.migration.rewrite.aliasing.origins import Origins
from maxagent.migration.rewrite.aliasing.sharing import Sharing
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile

_PLAIN_DECORATORS = frozenset({"staticmethod", "classmethod", "no_grad", "inference_mode", "abstractmethod"})


class Way(enum.Enum):
    RESULT = enum.auto()  # It already returns the tensor that it changed.
    ONLY_RESULTS = enum.auto()  # It returned nothing, and now returns the changed arguments.
    MORE_RESULTS = enum.auto()  # They follow its own result.
    VARIABLES = enum.auto()  # Its signature is not ours to change, so a caller may pass a variable for it to set.


@dataclass(frozen=True)
class HandBack:
    """Functions that one call may reach must all do it in the same way."""

    way: Way
    positions: tuple[int, ...]

    @property
    def changes_result(self) -> bool:
        return self.way in (Way.ONLY_RESULTS, Way.MORE_RESULTS)

    def parameters(self, function: Scope) -> list[str]:
        names = parameter_names(function)
        return [names[position] for position in self.positions if position < len(names)]


def family_of(function: Scope, sites: Mapping[Scope, list[Invocation]]) -> list[Scope]:
    """With the functions that some call may reach in its place, and theirs in turn."""
    family = [function]
    for member in family:
        for site in sites.get(member, ()):
            family += [callee for callee in site.callees if callee not in family]
    return family


def choose_way(sharing: Sharing, family: list[Scope], positions: Collection[int], sites: list[Invocation]) -> Way:
    flows = [sharing.flow(function) for function in family]
    gives_own_result = not any(site.is_indirect for site in sites)
    if (
        gives_own_result
        and len(positions) == 1
        and all(_returns_argument(flow, sharing.origins[flow.scope.file], *positions) for flow in flows)
    ):
        return Way.RESULT
    is_ours_to_change = (
        sites
        and all(_is_plain(function) and len(parameter_names(function)) > max(positions) for function in family)
        and not any(argument.star for site in sites for argument in site.call.args)
        and not any(_is_passed_around(file, family[0].name) for file in sharing.project.files)
    )
    if not is_ours_to_change:
        return Way.VARIABLES
    return Way.MORE_RESULTS if any(map(returns_something, flows)) else Way.ONLY_RESULTS


def returns_something(flow: MemoryFlow) -> bool:
    return any(value is not None and not m.matches(value, m.Name("None")) for value, _ in flow.returns())


def _returns_argument(flow: MemoryFlow, origins: Origins, position: int) -> bool:
    names = parameter_names(flow.scope)[position : position + 1]

    def is_argument(value: cst.BaseExpression | None, memory: Memory) -> bool:
        link = origins.of(value, memory).link if value else None
        if link is None or link.steps:
            return False
        *views, root = memory.ancestors(link.parent)
        return root == argument_place(names[0]) and not any(memory.links[view].steps for view in views)

    return bool(names) and all(is_argument(value, memory) for value, memory in flow.returns())


def _is_plain(function: Scope) -> bool:
    """Only a call that names it runs it, and gets what it returns."""
    node = cst.ensure_type(function.node, cst.FunctionDef)
    is_special = function.name in ("forward", "backward") or function.name.startswith("__")
    is_wrapped = bool(function.decorators - _PLAIN_DECORATORS)
    return not (is_special or is_wrapped or node.asynchronous or m.findall(node, m.Yield()))


def _is_passed_around(file: SourceFile, name: str) -> bool:
    """Whether a function of this name is used as a value, or called in a lambda, where no statement can follow."""
    for node, parent in file.parents.items():
        is_method = isinstance(node, cst.Attribute) and node.attr.value == name
        if is_method or (isinstance(node, cst.Name) and node.value == name and node not in file.stores):
            is_called = isinstance(parent, cst.Call) and parent.func is node
            if not is_called or isinstance(file.scope_of[node].node, cst.Lambda):
                return True
    return False
