"""Where each function of the project is called, as far as names alone can tell.

Inference takes the kinds of a function's parameters from these sites, so they cannot depend on inferred kinds.
`aliasing/callees.py` asks the opposite question, which functions one call may run, and does use them.
"""

import functools
from collections import defaultdict
from typing import NamedTuple

import libcst as cst

from maxagent.migration.rewrite.analysis import members
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile


class CallSite(NamedTuple):
    """One call of a function. If it `is_bound`, Python passes `self`, so the first argument is the second parameter."""

    file: SourceFile
    call: cst.Call
    is_bound: bool

    def argument(self, function: Scope, parameter: cst.Param) -> cst.Arg | None:
        """Return what the call gives for `parameter`. A starred result means that this cannot be told."""
        signature = cst.ensure_type(function.node, cst.FunctionDef).params
        positional = [*signature.posonly_params, *signature.params]
        if self.is_bound:
            positional = positional[1:]
        for position, argument in enumerate(self.call.args):
            if argument.keyword:
                if argument.keyword.value == parameter.name.value:
                    return argument
            elif argument.star or positional[position : position + 1] == [parameter]:
                return argument
        return None


class CallSites:
    """An index of the project's calls, by the function that each one runs."""

    def __init__(self, project: Project) -> None:
        self._project = project

    def of(self, function: Scope) -> list[CallSite]:
        """Return the calls that run this function."""
        return self._sites.get(function, [])

    def methods_named(self, name: str) -> list[Scope]:
        """Return the methods that a call of this name may run on an object of unknown class.

        A name that Python, NumPy or tensors use too says nothing, and gives none.
        """
        is_common = (
            name in members.BUILT_IN_METHODS or name in members.NUMPY_METHODS or members.is_tensor_method_name(name)
        )
        return [] if is_common else self._project.methods.get(name, [])

    @functools.cached_property
    def _sites(self) -> dict[Scope, list[CallSite]]:
        sites = defaultdict(list)
        for file in self._project.files:
            for scope in file.scopes.values():
                for call in scope.calls:
                    for callee, is_bound in self._callees(scope, call):
                        sites[callee].append(CallSite(file, call, is_bound))
        return sites

    def _callees(self, scope: Scope, call: cst.Call) -> list[tuple[Scope, bool]]:
        """Return the function that the call runs, if names can tell, with whether the call is bound."""
        referent = self._project.referent(scope.file, call.func)
        if isinstance(referent, Scope) and referent.is_class:
            constructor = self._project.member_of(referent, "__init__")
            return [(constructor, True)] if constructor else []
        if isinstance(referent, Scope):
            return [(referent, "classmethod" in referent.decorators)]
        if referent or not isinstance(call.func, cst.Attribute):
            return []
        name, methods = call.func.attr.value, []
        match call.func.value:
            case receiver if scope.owner and scope.is_self(receiver):
                methods = [self._project.member_of(scope.owner, name)]
            case cst.Call(func=cst.Name(value="super")) if scope.owner:
                parents = self._project.own_lineage(scope.owner)[1:]
                methods = [self._project.member_of(parent, name) for parent in parents[:1]]
            case _ if len(self.methods_named(name)) == 1:
                methods = [*self.methods_named(name)]
        return [(method, "staticmethod" not in method.decorators) for method in methods if method]
