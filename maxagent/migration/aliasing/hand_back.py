"""How a function that writes to its arguments gets the new values to its callers."""

import enum
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m

from maxagent.migration.aliasing.callees import CallSite, decorators_of, parameter_names
from maxagent.migration.aliasing.flow import MemoryFlow
from maxagent.migration.aliasing.memory import Memory, argument_place
from maxagent.migration.aliasing.origins import Origins
from maxagent.migration.analysis.scopes import Scope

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


def family_of(function: Scope, sites: Mapping[Scope, list[CallSite]]) -> list[Scope]:
    """With the functions that some call may reach in its place, and theirs in turn."""
    family = [function]
    for member in family:
        for site in sites.get(member, ()):
            family += [callee for callee in site.callees if callee not in family]
    return family


def choose_way(
    members: Mapping[Scope, tuple[MemoryFlow, Origins]], positions: Collection[int], sites: Iterable[CallSite]
) -> Way:
    if len(positions) == 1 and all(_returns_argument(flow, origins, *positions) for flow, origins in members.values()):
        return Way.RESULT
    calls = {site.call for site in sites}
    is_ours_to_change = (
        calls
        and all(_is_plain(function) and len(parameter_names(function)) > max(positions) for function in members)
        and not any(argument.star for call in calls for argument in call.args)
    )
    if not is_ours_to_change:
        return Way.VARIABLES
    return Way.MORE_RESULTS if any(returns_something(flow) for flow, _ in members.values()) else Way.ONLY_RESULTS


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
    decorators = {name.rpartition(".")[2] for name in decorators_of(function)}
    is_special = function.name in ("forward", "backward") or function.name.startswith("__")
    return not (is_special or decorators - _PLAIN_DECORATORS or node.asynchronous or m.findall(node, m.Yield()))
