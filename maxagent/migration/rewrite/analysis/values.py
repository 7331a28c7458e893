"""What kind of value an expression has: as observed where it ran, and inferred where it did not."""

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import Tags
from maxagent.migration.rewrite.analysis import kinds
from maxagent.migration.rewrite.analysis.inference import Inference
from maxagent.migration.rewrite.analysis.project import Project
from maxagent.migration.rewrite.analysis.scopes import Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import called_name


class Values:
    """The tags of the expressions in one file. `protocol/observation.py` lists the tags."""

    def __init__(self, project: Project, file: SourceFile, inference: Inference) -> None:
        self._project, self._file, self._inference = project, file, inference
        self._receivers = inference.receivers
        self._known: dict[cst.CSTNode, Tags] = {}

    def observed(self, node: cst.CSTNode) -> Tags:
        """Return the tags that running the original showed, which are none if the expression never ran."""
        return self._file.tags_at(node)

    def of(self, node: cst.CSTNode) -> Tags:
        """Return the expression's observed tags, or else its inferred ones. No tags means that nothing is known."""
        if node not in self._known:
            self._known[node] = kinds.UNKNOWN  # Ends the recursion of `x = x.data`.
            tags = self.observed(node) or kinds.tags_of(self._inference.kind(self._file, node))
            if not tags and self._receivers.is_written_as_array(self._file, node):
                tags = kinds.PLAIN
            self._known[node] = self._with_aliasing(node, tags)
        return self._known[node]

    def is_tensor(self, node: cst.CSTNode) -> bool:
        return tag.TENSOR in self.of(node)

    def is_numpy(self, node: cst.CSTNode) -> bool:
        return tag.NUMPY in self.of(node) and not self.is_tensor(node)

    def is_unknown(self, node: cst.CSTNode) -> bool:
        """Return whether nothing at all is known of the value, in a file that uses PyTorch."""
        return self._project.uses_torch(self._file) and not self.of(node)

    def may_be_unseen_tensor(self, node: cst.CSTNode) -> bool:
        """Return whether the value is not known to be anything but None, in code that a tensor can reach.

        This is wider than `is_unknown`: it also covers a default of None, and helpers in files without PyTorch.
        """
        if self.of(node) - {tag.NONE}:
            return False
        function = self._file.scope_of[node].outermost_function
        return self._project.uses_torch(self._file) or self._receivers.is_given_unknown(function)

    def of_receiver(self, node: cst.CSTNode) -> Tags:
        """Return the tags of something whose method is called, which therefore is neither None nor a number."""
        return kinds.tags_of(self._receivers.of(self._file, node))

    def classes_of(self, node: cst.CSTNode) -> list[Scope]:
        """Return the project's classes that the value is known to be an instance of."""
        return [part.cls for part in self._inference.kind(self._file, node) if isinstance(part, kinds.Instance)]

    def may_have_own(self, node: cst.CSTNode, member: str) -> bool:
        """Return whether the value may be of a class of the project that defines `member`."""
        return self._receivers.may_have_own(self._file, node, member)

    def may_write_array(self, target: cst.Subscript) -> bool:
        """Return whether an assignment to `target`, whose container is unknown, may be one to a tensor."""
        return self._receivers.may_write_array(self._file, target)

    def is_variable(self, node: cst.CSTNode) -> bool:
        """Return whether the value is always an `nnx.Variable`, so that writing through it reaches the model."""
        return tag.VARIABLE in self.of(node) and tag.PLAIN not in self.of(node)

    def is_tensor_method(self, call: cst.Call) -> bool:
        """Return whether the call is surely one of a tensor's method.

        Where it only may be, `handlers/dispatch.py` leaves the choice to run time.
        """
        return self._receivers.is_tensor_method(self._file, call)

    def torch_callee(self, call: cst.Call) -> str | None:
        """Return the short name of what is called, such as `F.relu` or `Tensor.add_`, if it is PyTorch's."""
        if name := self._project.torch_name(self._file, call.func):
            return name
        return f"Tensor.{called_name(call)}" if self.is_tensor_method(call) else None

    def may_handle_tensors(self, node: cst.CSTNode) -> bool:
        """Return whether an array of unknown origin may be a tensor at this node."""
        return self._receivers.may_handle_tensors(self._file, node)

    def _with_aliasing(self, node: cst.CSTNode, tags: Tags) -> Tags:
        """Return `tags`, marked as a variable if the node is a name for one.

        After `cache = self.cache`, PyTorch sees a tensor like any other, but in NNX the name holds the variable.
        """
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
