"""Following names across a project's files: imports, re-exports, aliases and base classes."""

import functools
from collections.abc import Callable, Iterable, Iterator

import libcst as cst

from maxagent.migration.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.analysis.torch_names import NAMESPACES, short_torch_name
from maxagent.migration.emit import layer_names

# A class, function or file of the project, or the dotted name of something outside it.
Referent = Scope | str | None

_PASSES = frozenset({"forward", "backward"})  # An autograd function has both.
_MOST_HOPS = 20
MODULE_BASES = frozenset(
    {"torch.jit.ScriptModule", "plumbing.PreTrainedModel", *(f"nn.{name}" for name in layer_names())}
)


class Project:
    """`package` is the root's own name, if it can be imported as one. `is_known` says whether PyTorch has a name."""

    def __init__(self, files: Iterable[SourceFile], package: str | None, is_known: Callable[[str], bool]) -> None:
        self.files, self.package, self._is_known = list(files), package, is_known
        self._modules = {file.module_name: file for file in self.files}
        self._folders = {
            ".".join(name.split(".")[:end]) for name in self._modules for end in range(1, name.count(".") + 1)
        }
        self._being_resolved: set[tuple[Scope, str]] = set()
        self.referent = functools.cache(self._referent)
        self.lineage = functools.cache(self._lineage)

    def classes(self) -> Iterator[Scope]:
        return (scope for file in self.files for scope in file.scopes.values() if scope.is_class)

    def torch_name(self, file: SourceFile, node: cst.CSTNode) -> str | None:
        """If the expression is written as a path into PyTorch, its short name."""
        referent = self.referent(file, node)
        return short_torch_name(referent) if isinstance(referent, str) else None

    def _referent(self, file: SourceFile, node: cst.CSTNode, hops: int = 0) -> Referent:
        if isinstance(node, cst.Name) and node not in file.stores:
            return self._look_up(file.scope_of[node], node.value, hops)
        if isinstance(node, cst.Attribute):
            return self._member(self._referent(file, node.value, hops), node.attr.value, hops)
        return None

    def _look_up(self, scope: Scope, name: str, hops: int) -> Referent:
        if hops > _MOST_HOPS:
            return None
        if home := scope.find(name):
            if (home, name) in self._being_resolved:  # As in `x = x.shape`. Several of those would branch without end.
                return None
            self._being_resolved.add((home, name))
            options = [self._bound(home.file, binding, hops + 1) for binding in home.bindings[name]]
            self._being_resolved.discard((home, name))
            return options[-1] if all(options) else None
        for module in reversed(scope.file.star_imports):
            found = self._member(self.imported(scope.file, module), name, hops + 4)
            if isinstance(found, Scope) or (found and self._exists(found, module, name)):
                return found
        return None

    def _exists(self, dotted: str, module: str, name: str) -> bool:
        """A star import from outside the project is trusted only for names that PyTorch is known to have."""
        if dotted != f"{module}.{name}":
            return True
        short = short_torch_name(dotted)
        return short is not None and (short in NAMESPACES or self._is_known(short))

    def _bound(self, file: SourceFile, binding: Binding, hops: int) -> Referent:
        if binding.how == "definition":
            return file.scopes[binding.node]
        if binding.how == "import":
            return self.imported(file, binding.imported, hops)
        if binding.how == "value":
            found = self._referent(file, binding.node, hops)
            # Another name for a namespace is an import in effect. Other aliases stay in the migrated code.
            short = short_torch_name(found) or "" if isinstance(found, str) else ""
            return found if short in NAMESPACES or short.startswith("plumbing.") else None
        return None

    def imported(self, file: SourceFile, dotted: str, hops: int = 0) -> Referent:
        """What `dotted` names, looking beside `file` too, as a script run from its own folder does."""
        first, *rest = dotted.split(".")
        beside = f"{file.package}.{first}"
        found: Referent = first
        if first == self.package and not self.is_local(first):
            found = self._module_or_folder("")
        elif self.is_local(first) or not first:
            found = self._module_or_folder(first)
        elif self.is_local(beside) and beside != file.module_name and short_torch_name(first) is None:
            found = self._module_or_folder(beside)
        elif "" in self._modules and first in self._modules[""].top.bindings and not rest and hops < 2:
            found = self._member(self._modules[""].top, first, hops + 2) or first
        for name in rest:
            found = self._member(found, name, hops)
        return found

    def is_local(self, name: str) -> bool:
        return name in self._modules or name in self._folders

    def _module_or_folder(self, name: str) -> Referent:
        return self._modules[name].top if name in self._modules else f".{name}"

    def _member(self, holder: Referent, name: str, hops: int) -> Referent:
        if isinstance(holder, str) and not holder.startswith("."):
            return f"{holder}.{name}"
        if isinstance(holder, Scope) and not isinstance(holder.node, cst.Module):
            return holder.method(name) if holder.is_class else None
        if holder is None:
            return None
        path = f"{holder.file.module_name if isinstance(holder, Scope) else holder}.{name}".lstrip(".")
        if self.is_local(path):
            return self._module_or_folder(path)
        return self._look_up(holder, name, hops + 1) if isinstance(holder, Scope) else None

    def through_aliases(self, file: SourceFile, node: cst.CSTNode, hops: int = 0) -> list[Scope | str]:
        """Everything that a name may stand for, following `Norm = nn.BatchNorm2d`, defaults and `partial`."""
        if found := self.referent(file, node):
            return [short_torch_name(found) or found if isinstance(found, str) else found]
        values: list[cst.CSTNode | None] = []
        match node:
            case cst.Name(value=name) if home := file.scope_of[node].find(name):
                for binding in home.bindings[name]:
                    values.append(binding.node if binding.how == "value" else getattr(binding.node, "default", None))
            case cst.IfExp(body=first, orelse=second) | cst.BooleanOperation(left=first, right=second):
                values += [first, second]
            case cst.Call(func=function, args=[first, *_]) if self.referent(file, function) == "functools.partial":
                values.append(first.value)
        if hops > 3:
            return []
        return [found for value in values if value for found in self.through_aliases(file, value, hops + 1)]

    def _lineage(self, cls: Scope, depth: int = 0) -> list[Scope | str]:
        """The class and its ancestors, nearest first."""
        assert isinstance(cls.node, cst.ClassDef)
        lineage: list[Scope | str] = [cls]
        for base in cls.node.bases if depth < _MOST_HOPS else ():
            parents = self.through_aliases(cls.file, base.value)
            if not parents and self._is_computed(cls.file, base.value) and {"forward"} == cls.bindings.keys() & _PASSES:
                parents = ["nn.Module"]  # As in a factory that subclasses whichever layer it is given.
            for parent in parents:
                if isinstance(parent, str):
                    lineage.append(parent)
                elif parent.is_class and parent is not cls:
                    lineage += self._lineage(parent, depth + 1)
        return lineage

    def _is_computed(self, file: SourceFile, node: cst.CSTNode) -> bool:
        is_variable = isinstance(node, cst.Name) and file.scope_of[node].find(node.value) is not None
        return is_variable or isinstance(node, cst.Call)

    def is_module_class(self, scope: Scope | None) -> bool:
        if scope is None or not scope.is_class:
            return False
        return any(
            isinstance(one, str) and (one in MODULE_BASES or one.startswith(("nn.", "torchvision.models", "timm.")))
            for one in self.lineage(scope)
        )

    @functools.cached_property
    def module_family(self) -> frozenset[Scope]:
        """Module classes, and the plain classes that are mixed into them."""
        modules = filter(self.is_module_class, self.classes())
        return frozenset(one for cls in modules for one in self.lineage(cls) if isinstance(one, Scope))

    @functools.cached_property
    def member_names(self) -> frozenset[str]:
        """Every method and attribute name that a class of the project defines."""
        return frozenset(name for cls in self.classes() for name in (*cls.bindings, *cls.attributes))
