"""What kind of value an expression has: as observed where it ran, and inferred where it did not."""

from collections.abc import Callable

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.analysis import kinds
from maxagent.migration.rewrite.analysis.inference import Inference
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile, called_name


class Values:
    """`result_of` gives the tag of what a PyTorch function or `Tensor.method` returns, or None if it has no rule."""

    def __init__(self, project: Project, file: SourceFile, result_of: Callable[[str], str | None]) -> None:
        if project.inference is None:
            project.inference = Inference(project, result_of)
        self._project, self._file, self._inference = project, file, project.inference
        self._receivers = self._inference.receivers
        self._known: dict[cst.CSTNode, Tags] = {}

    def observed(self, node: cst.CSTNode) -> Tags:
        return self._file.tags_at(node)

    def of(self, node: cst.CSTNode) -> Tags:
        if node not in self._known:
            self._known[node] = kinds.UNKNOWN  # Ends the recursion of `x = x.data`.
            tags = self.observed(node) or kinds.tags_of(self._inference.kind(self._file, node))
            if not tags and self._receivers.is_written_as_array(self._file, node):
                tags = kinds.PLAIN
            self._known[node] = self._with_aliasing(node, tags)
        return self._known[node]

    def of_receiver(self, node: cst.CSTNode) -> Tags:
        """For something whose method is called, which therefore is neither None nor a number."""
        return kinds.tags_of(self._receivers.of(self._file, node))

    def classes_of(self, node: cst.CSTNode) -> list[Scope]:
        """The project's classes that it is known to be an instance of."""
        return [part.cls for part in self._inference.kind(self._file, node) if isinstance(part, kinds.Instance)]

    def may_have_own(self, node: cst.CSTNode, member: str) -> bool:
        """Whether it may be of a class of the project that defines `member`."""
        return self._receivers.may_have_own(self._file, node, member)

    def may_write_array(self, target: cst.Subscript) -> bool:
        """Whether an assignment to `target`, whose container is unknown, may be one to a tensor."""
        return self._receivers.may_write_array(self._file, target)

    def is_variable(self, node: cst.CSTNode) -> bool:
        """Always an `nnx.Variable`, so that writing through it reaches the model."""
        return tag.VARIABLE in self.of(node) and tag.PLAIN not in self.of(node)

    def is_tensor_method(self, call: cst.Call) -> bool:
        """Whether it surely is. Where it only may be, `rules.dispatch` leaves the choice to run time."""
        return self._receivers.is_tensor_method(self._file, call)

    def torch_callee(self, call: cst.Call) -> str | None:
        """The short name of what is called, if it is PyTorch's, such as `F.relu` or `Tensor.add_`."""
        if name := self._project.torch_name(self._file, call.func):
            return name
        return f"Tensor.{called_name(call)}" if self.is_tensor_method(call) else None

    def may_handle_tensors(self, node: cst.CSTNode) -> bool:
        """Whether an array of unknown origin may be a tensor there."""
        return self._receivers.may_handle_tensors(self._file, node)

    def is_given_unknown(self, node: cst.CSTNode) -> bool:
        """Whether code that uses PyTorch may pass a tensor to the function around it."""
        return self._receivers.is_given_unknown(self._file.scope_of[node].outermost_function)

    def _with_aliasing(self, node: cst.CSTNode, tags: Tags) -> Tags:
        """PyTorch cannot tell `cache = self.cache` from any other tensor, but in NNX it is still the variable."""
        if not isinstance(node, cst.Name) or tag.PLAIN not in tags:
            return tags
        bindings = self._file.scope_of[node].bindings.get(node.value, [])
        aliases = [
            binding.how == "value"
            and isinstance(binding.node, cst.Attribute | cst.Call)
            and self.is_variable(binding.node)
            for binding in bindings
        ]
        if not any(aliases):
            return tags
        return (tags - {tag.PLAIN} if all(aliases) else tags) | kinds.VARIABLE
