"""Where each function of the project is called, and what it is given there."""

import functools
from collections import defaultdict
from typing import NamedTuple

import libcst as cst

from maxagent.migration.rewrite.analysis import members
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile


class CallSite(NamedTuple):
    file: SourceFile
    call: cst.Call
    passes_self: bool  # Implicitly, so that the first argument is for the second parameter.

    def argument(self, function: Scope, parameter: cst.Param) -> cst.Arg | None:
        """What is given for `parameter`. A starred argument means that it cannot be told."""
        assert isinstance(function.node, cst.FunctionDef)
        positional = [*function.node.params.posonly_params, *function.node.params.params][self.passes_self :]
        for place, argument in enumerate(self.call.args):
            if argument.keyword:
                if argument.keyword.value == parameter.name.value:
                    return argument
            elif argument.star or positional[place : place + 1] == [parameter]:
                return argument
        return None


class CallSites:
    def __init__(self, project: Project) -> None:
        self._project = project

    def of(self, function: Scope) -> list[CallSite]:
        return self._sites.get(function, [])

    def member(self, cls: Scope, name: str) -> Scope | None:
        """The method that an instance of `cls` has under `name`."""
        ancestors = (ancestor for ancestor in self._project.lineage(cls) if isinstance(ancestor, Scope))
        return next((method for ancestor in ancestors if (method := ancestor.method(name))), None)

    def methods_named(self, name: str) -> list[Scope]:
        """Those that a call on an object of unknown class may reach. A name that libraries use too says nothing."""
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
                    for callee, passes_self in self._callees(scope, call):
                        sites[callee].append(CallSite(file, call, passes_self))
        return sites

    def _callees(self, scope: Scope, call: cst.Call) -> list[tuple[Scope, bool]]:
        referent = self._project.referent(scope.file, call.func)
        if isinstance(referent, Scope) and referent.is_class:
            constructor = self.member(referent, "__init__")
            return [(constructor, True)] if constructor else []
        if isinstance(referent, Scope):
            return [(referent, "classmethod" in referent.decorators)]
        if referent or not isinstance(call.func, cst.Attribute):
            return []
        name, methods = call.func.attr.value, []
        match call.func.value:
            case cst.Name(value=receiver) if receiver == scope.self_name and scope.owner:
                methods = [self.member(scope.owner, name)]
            case cst.Call(func=cst.Name(value="super")) if scope.owner:
                parents = [parent for parent in self._project.lineage(scope.owner)[1:] if isinstance(parent, Scope)]
                methods = [self.member(parent, name) for parent in parents[:1]]
            case _ if len(self.methods_named(name)) == 1:
                methods = [*self.methods_named(name)]
        return [(method, "staticmethod" not in method.decorators) for method in methods if method]
