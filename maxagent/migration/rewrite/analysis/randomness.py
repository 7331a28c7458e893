"""Which functions need a random stream, and which calls must hand one over."""

from collections.abc import Callable, Mapping

import libcst as cst

from maxagent.migration import support_library
from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol import plumbing
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import has_keyword
from maxagent.migration.rewrite.analysis.values import Values


class Randomness:
    """The functions of a project that draw random numbers, by themselves or through their callees.

    PyTorch has a global generator, and JAX has none. Each such function therefore gains a parameter `rngs`, which is
    called its stream here. `draws` says whether the rule for a PyTorch function or `Tensor.method` uses a stream.
    """

    def __init__(self, project: Project, values: Mapping[SourceFile, Values], draws: Callable[[str], bool]) -> None:
        self._project, self._values, self._draws = project, values, draws
        self._functions: set[Scope] = set()
        self._function_names: set[str] = set()
        # Methods are matched by name, so that an override accepts whatever its callers pass.
        self._method_names = {"reset_parameters"}
        self._has_plumbing = any(map(self._is_pretrained, project.classes()))
        if self._has_plumbing:
            self._method_names |= plumbing.DRAWING_METHODS
            self._function_names |= plumbing.DRAWING_FUNCTIONS
        self._propagate()

    def _is_pretrained(self, cls: Scope) -> bool:
        return "plumbing.PreTrainedModel" in self._project.lineage(cls)

    def _propagate(self) -> None:
        """Add the callers of functions that need a stream, until no more are found."""
        pending = [
            (scope, call) for file in self._project.files for scope in file.scopes.values() for call in scope.calls
        ]
        while True:
            before = len(self._functions)
            pending = [(scope, call) for scope, call in pending if scope.outermost_function not in self._functions]
            for scope, call in pending:
                if self.uses_stream(scope.file, call):
                    self._add(scope.outermost_function)
            if len(self._functions) == before:
                return

    def _add(self, function: Scope) -> None:
        self._functions.add(function)
        if function.owner is None:
            self._function_names.add(function.name)
        elif self._is_module_method(function):
            self._method_names.add(function.name)

    def _is_module_method(self, function: Scope) -> bool:
        """Return whether the function is a module's method, other than `forward` and the special ones."""
        is_special = function.name == "forward" or function.name.startswith("__")
        return function.owner in self._project.module_family and not is_special

    def is_used_in(self, function: Scope) -> bool:
        """Return whether the function's body uses a stream."""
        return function in self._functions

    def is_parameter_of(self, function: Scope) -> bool:
        """Return whether the function gains the parameter `rngs`."""
        if function.outermost_function is not function or self.is_stored_for(function):
            return False
        if function.owner in self._project.module_family and function.name == "__init__":
            return True
        return function in self._functions or (self._is_module_method(function) and function.name in self._method_names)

    def is_stored_for(self, function: Scope) -> bool:
        """Return whether the function draws from `self.rngs`.

        A module's `forward` does, so that `__call__` keeps its signature.
        """
        return function.name == "forward" and function.owner in self._project.module_family

    def is_stored_by(self, cls: Scope) -> bool:
        """Return whether the class's constructor must fork a stream into `self.rngs`."""
        forward = cls.method("forward")
        return cls in self._project.module_family and forward in self._functions

    def uses_stream(self, file: SourceFile, call: cst.Call) -> bool:
        """Return whether the call draws from the stream, or hands it on."""
        return self._is_drawn_by(file, call) or self.is_passed_to(file, call)

    def _is_drawn_by(self, file: SourceFile, call: cst.Call) -> bool:
        """Return whether the call is one of a PyTorch operator that draws random numbers."""
        if name := self._project.torch_name(file, call.func):
            return self._draws(name)
        if not isinstance(call.func, cst.Attribute) or not self._draws(f"Tensor.{call.func.attr.value}"):
            return False
        values = self._values[file]
        may_be_tensor = not values.of_receiver(call.func.value) and not self._project.referent(file, call.func)
        return may_be_tensor or values.is_tensor_method(call)

    def is_passed_to(self, file: SourceFile, call: cst.Call) -> bool:
        """Return whether a call that no rule rewrites gains the argument `rngs`.

        Those are calls of the project's own classes and functions, and of layers that are chosen at run time.
        """
        if has_keyword(call, "rngs"):
            return False
        if isinstance(call.func, cst.Attribute):
            method = call.func.attr.value
            if method == "__init__":
                return self._base_needs_stream(file, call.func.value)
            if method in plumbing.DRAWING_FACTORIES and self._makes_pretrained(file, call.func.value):
                return True
            if method == "apply" and len(call.args) == 1 and self._may_be_module(file, call.func.value):
                return self._callee_needs_stream(file, call.args[0].value)
        return self._project.torch_name(file, call.func) is None and self._callee_needs_stream(file, call.func)

    def _makes_pretrained(self, file: SourceFile, node: cst.BaseExpression) -> bool:
        """Return whether the node is a class whose factory methods build a transformers model."""
        if isinstance(cls := self._project.referent(file, node), Scope):
            return cls.is_class and self._is_pretrained(cls)
        name = node.attr if isinstance(node, cst.Attribute) else node
        return self._has_plumbing and isinstance(name, cst.Name) and name.value.startswith("AutoModel")

    def _may_be_module(self, file: SourceFile, node: cst.BaseExpression) -> bool:
        tags = self._values[file].of(node)
        is_super = isinstance(node, cst.Call) and isinstance(node.func, cst.Name) and node.func.value == "super"
        return tag.MODULE in tags or is_super or (not tags and self._project.referent(file, node) is None)

    def _base_needs_stream(self, file: SourceFile, base: cst.BaseExpression) -> bool:
        """Return whether `base.__init__(...)` needs a stream, where `base` is `super()` or a class."""
        owner = file.scope_of[base].owner
        if owner is None or not self._project.is_module_class(owner):
            return False
        if isinstance(base, cst.Call):
            return any(map(self._constructor_draws, self._project.lineage(owner)[1:]))
        return self._callee_needs_stream(file, base)

    def _callee_needs_stream(self, file: SourceFile, callee: cst.BaseExpression) -> bool:
        """Return whether calling this expression needs a stream, by its name or by what was observed."""
        scope, seen = file.scope_of[callee], self._values[file].observed(callee)
        referent = self._project.referent(file, callee)
        if isinstance(referent, Scope):
            return self._takes_stream(referent)
        if isinstance(callee, cst.Attribute) and callee.attr.value in self._method_names and tag.MODULE not in seen:
            return self._may_be_module(file, callee.value)
        if functions := tag.tag_values(seen, tag.PROJECT_FUNCTION):
            return functions <= self._function_names and tag.OTHER not in seen
        if seen:
            layers = tag.tag_values(seen, tag.TORCH_NAME)
            return tag.OTHER not in seen and (tag.PROJECT_MODULE_CLASS in seen or any(map(self._takes_stream, layers)))
        if isinstance(callee, cst.Name) and callee.value == "cls" and scope.owner:
            return self._takes_stream(scope.owner)
        return any(map(self._takes_stream, self._project.through_aliases(file, callee)))

    def _takes_stream(self, callee: Scope | str) -> bool:
        """Return whether this function or class, or the stock layer of this name, needs a stream."""
        if isinstance(callee, str):
            return self._constructor_draws(callee)
        if not callee.is_class:
            return self.is_parameter_of(callee) and callee in self._functions
        if self._project.is_module_class(callee):
            return any(map(self._constructor_draws, self._project.lineage(callee)))
        return callee.method("__init__") in self._functions

    def _constructor_draws(self, cls: Scope | str) -> bool:
        if isinstance(cls, Scope):
            return cls.method("__init__") in self._functions or self.is_stored_by(cls)
        name = cls.removeprefix("nn.")
        return name in support_library.layer_names() and support_library.draws_random_numbers(name)
