"""Following names across a project's files: imports, re-exports, aliases and base classes."""

import enum
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import libcst as cst

from maxagent.migration.protocol.import_paths import SOURCE_FOLDER
from maxagent.migration.protocol.parallelism import names_a_wrapper
from maxagent.migration.protocol.torch_names import NAMESPACES, short_torch_name
from maxagent.migration.rewrite.analysis.import_guards import ImportGuards, is_placeholder
from maxagent.migration.rewrite.analysis.reaching import ReachingDefinitions
from maxagent.migration.rewrite.analysis.scopes import Binding, Scope, SourceFile
from maxagent.migration.rewrite.analysis.syntax import code_of
from maxagent.migration.support_library import layer_names

# What a name refers to: a class, function or file of the project, or the dotted name of something outside it.
# A dotted name that starts with a dot is a folder of the project that has no `__init__.py`.
Referent = Scope | str | None

_MAX_HOPS = 20  # How many imports and aliases a name is followed through. The limit ends circular ones.
MODULE_BASES = frozenset(
    {
        "torch.jit.ScriptModule",
        "plumbing.PreTrainedModel",
        "plumbing.GradientCheckpointingLayer",
        *(f"nn.{name}" for name in layer_names()),
    }
)


class _Use(enum.Enum):
    """How a name is used where it is read: it is called, a member of it is taken, or it is passed on as a value."""

    CALL = enum.auto()
    MEMBER = enum.auto()  # An attribute of it is read, or it is a base class.
    VALUE = enum.auto()


def _use_of(file: SourceFile, node: cst.CSTNode) -> _Use:
    parent = file.parents.get(node)
    if isinstance(parent, cst.Call):
        return _Use.CALL
    is_base = isinstance(parent, cst.Arg) and isinstance(file.parents[parent], cst.ClassDef)
    return _Use.MEMBER if is_base or isinstance(parent, cst.Attribute) else _Use.VALUE


def _shortened(found: Scope | str) -> Scope | str:
    return (short_torch_name(found) or found) if isinstance(found, str) else found


class Project:
    """All the files that are rewritten together, and what the names in them refer to.

    `package` is the root's own name, if it can be imported as one. `is_known` says whether a name of PyTorch's has a
    translation. `referent`, `lineage`, `uses_torch` and `may_handle_tensors` are cached forms of the private methods of
    those names.
    """

    def __init__(self, files: Iterable[SourceFile], package: str | None, is_known: Callable[[str], bool]) -> None:
        self.files, self.package, self._is_known = list(files), package, is_known
        self._modules = {file.module_name: file for file in self.files}
        self._folders = {
            ".".join(name.split(".")[:end]) for name in self._modules for end in range(1, name.count(".") + 1)
        }
        self._being_resolved: set[tuple[Scope, str]] = set()
        self.reaching_definitions = functools.cache(ReachingDefinitions)

        self.guards = ImportGuards(is_known)
        self.referent = functools.cache(self._referent)
        self.uses_torch = functools.cache(self._uses_torch)
        self.may_handle_tensors = functools.cache(self._may_handle_tensors)
        self.lineage = functools.cache(self._lineage)

    @functools.cached_property
    def shards(self) -> bool:
        """Whether any file uses PyTorch's FSDP or tensor-parallel wrappers."""
        return any(names_a_wrapper(code_of(file.top.node)) for file in self.files)

    @functools.cached_property
    def builds_sparse_tensors(self) -> bool:
        """Whether any file makes a sparse tensor from its entries, some of which may then be zero."""
        constructors = re.compile(r"sparse_\w+_tensor|sparse\.\w+Tensor")
        return any(constructors.search(code_of(file.top.node)) for file in self.files)

    def _uses_torch(self, file: SourceFile) -> bool:
        """Return whether the file imports anything of PyTorch's, or defines a module class."""
        found = (self.imported(file, dotted) for dotted in file.imports)
        is_direct = any(isinstance(name, str) and short_torch_name(name) for name in found)
        return is_direct or any(map(self.is_module_class, file.scopes.values()))

    def _may_handle_tensors(self, file: SourceFile) -> bool:
        """Return whether an array of unknown origin may be a tensor in this file.

        In one that imports NumPy and not PyTorch, it is taken for NumPy's.
        """
        if self.uses_torch(file):
            return True
        has_numpy = any(dotted.split(".")[0] == "numpy" for dotted in file.imports)
        return not has_numpy and any(map(self.uses_torch, self.files))

    def classes(self) -> Iterator[Scope]:
        return (scope for file in self.files for scope in file.scopes.values() if scope.is_class)

    def torch_name(self, file: SourceFile, node: cst.CSTNode) -> str | None:
        """Return the expression's short name, such as `F.relu`, if it is written as a path into PyTorch."""
        referent = self.referent(file, node)
        return short_torch_name(referent) if isinstance(referent, str) else None

    def named(self, scope: Scope, dotted: str) -> Referent:
        """Return what a path that is not in the syntax tree refers to, such as one in a quoted annotation."""
        first, *rest = dotted.split(".")
        found = self._look_up(scope, first, 0, _Use.MEMBER)
        for name in rest:
            found = self._member(found, name, 0)
        return found

    def _referent(self, file: SourceFile, node: cst.CSTNode, hops: int = 0, use: _Use | None = None) -> Referent:
        """Return what a name or a chain of attributes refers to, or None if it is an ordinary value."""
        match node:
            case cst.Name(value=name) if node not in file.stores:
                return self._look_up(file.scope_of[node], name, hops, use or _use_of(file, node), node)
            case cst.Attribute(value=holder, attr=member):
                return self._member(self._referent(file, holder, hops), member.value, hops, use or _use_of(file, node))
            case cst.Call(func=function, args=[cst.Arg(value=cst.SimpleString(evaluated_value=str(module)))]):
                if short_torch_name(module) and self._referent(file, function, hops) == "importlib.import_module":
                    return module
        return None

    def _look_up(self, scope: Scope, name: str, hops: int, use: _Use, read: cst.Name | None = None) -> Referent:
        """Return what `name` refers to in `scope`: at `read` if that is given, or else once the scope has run."""
        if hops > _MAX_HOPS:
            return None
        if home := scope.find(name):
            if (home, name) in self._being_resolved:  # As in `x = x.shape`. Several of those would branch without end.
                return None
            self._being_resolved.add((home, name))
            found = self._agreed(home, self.reaching_definitions(home).reaching(name, read), hops + 1, use)
            self._being_resolved.discard((home, name))
            return found
        for module in reversed(scope.file.star_imports):
            found = self._member(self.imported(scope.file, module), name, hops + 4, use)
            if isinstance(found, Scope) or (found and self._exists(found, module, name)):
                return found
        return None

    def _agreed(self, home: Scope, bindings: Sequence[Binding], hops: int, use: _Use) -> Referent:
        """Return what a name refers to, if that does not depend on which of `bindings` ran."""
        bindings = self.guards.live(home.file, bindings, is_tested=use is _Use.VALUE)
        if use is not _Use.VALUE:  # Calling `None` is an error, so the code expects the other binding.
            bindings = [binding for binding in bindings if not is_placeholder(binding)]
        options = []
        for binding in bindings:
            if not (option := self._bound(home.file, binding, hops, use)):
                return None
            options.append(option)
        torch_names = {short_torch_name(option) if isinstance(option, str) else None for option in options}
        return options[-1] if len(torch_names) == 1 else None

    def is_resolved_everywhere(self, home: Scope, name: str, binding: Binding) -> bool:
        """Return whether every use of this import is rewritten, so that the name need not exist."""
        definitions = self.reaching_definitions(home)
        reads = [read for read in home.reads[name] if binding in definitions.reaching(name, read)]
        if not all(self.torch_name(home.file, read) for read in reads):
            return False
        is_exported = home.parent is None and binding in definitions.reaching(name)
        return not is_exported or self._look_up(home, name, 0, _Use.VALUE) is not None

    def _exists(self, dotted: str, module: str, name: str) -> bool:
        """Return whether `from module import *` gives `name`.

        A module from outside the project is trusted only for names that PyTorch is known to have.
        """
        if dotted != f"{module}.{name}":
            return True
        short = short_torch_name(dotted)
        return short is not None and (short in NAMESPACES or self._is_known(short))

    def _bound(self, file: SourceFile, binding: Binding, hops: int, use: _Use) -> Referent:
        """Return what one binding makes its name refer to."""
        if binding.how == "definition":
            return file.scopes[binding.node]
        if binding.how == "import":
            return self.imported(file, binding.imported, hops, use)
        if binding.how != "value":
            return None
        found = self._referent(file, binding.node, hops, use)
        short = short_torch_name(found) if isinstance(found, str) else None
        if short is None:
            return None
        # Another name for a namespace is an import in effect.
        if short in NAMESPACES or short.startswith("plumbing."):
            return found
        # Other aliases stay in the migrated code, but a call through one is translated where it stands,
        # since the rule depends on the arguments.
        is_function = short.startswith(("torch.", "F.", "init.")) and short.rpartition(".")[2].islower()
        return found if use is _Use.CALL and is_function and self._is_known(short) else None

    def imported(self, file: SourceFile, dotted: str, hops: int = 0, use: _Use = _Use.VALUE) -> Referent:
        """Return what importing `dotted` gives, looking beside `file` too, as a script in that folder would."""
        first, *rest = dotted.split(".")
        beside, in_src = f"{file.package}.{first}", f"{SOURCE_FOLDER}.{first}"
        found: Referent = first
        if first == self.package and not self.is_local(first):
            found = self._module_or_folder("")
        elif self.is_local(first) or not first:
            found = self._module_or_folder(first)
        elif self.is_local(beside) and beside != file.module_name and short_torch_name(first) is None:
            found = self._module_or_folder(beside)
        elif self.is_local(in_src) and SOURCE_FOLDER not in self._modules and short_torch_name(first) is None:
            found = self._module_or_folder(in_src)
        elif "" in self._modules and first in self._modules[""].top.bindings and not rest and hops < 2:
            found = self._member(self._modules[""].top, first, hops + 2) or first
        for name in rest:
            found = self._member(found, name, hops, use)
        return found

    def is_local(self, name: str) -> bool:
        """Return whether this dotted name is a module or a folder of the project."""
        return name in self._modules or name in self._folders

    def _module_or_folder(self, name: str) -> Referent:
        return self._modules[name].top if name in self._modules else f".{name}"

    def _member(self, holder: Referent, name: str, hops: int, use: _Use = _Use.VALUE) -> Referent:
        """Return what `holder.name` refers to."""
        if isinstance(holder, str) and not holder.startswith("."):
            return f"{holder}.{name}"
        if isinstance(holder, Scope) and not isinstance(holder.node, cst.Module):
            return holder.method(name) if holder.is_class else None
        if holder is None:
            return None
        path = f"{holder.file.module_name if isinstance(holder, Scope) else holder}.{name}".lstrip(".")
        if self.is_local(path):
            return self._module_or_folder(path)
        return self._look_up(holder, name, hops + 1, use) if isinstance(holder, Scope) else None

    def through_aliases(self, file: SourceFile, node: cst.CSTNode, hops: int = 0) -> list[Scope | str]:
        """Return all that a name may stand for, following `Norm = nn.BatchNorm2d`, defaults and `partial`."""
        if found := self.referent(file, node):
            return [_shortened(found)]
        values: list[cst.CSTNode | None] = []
        direct: list[Referent] = []
        match node:
            case cst.Name(value=name) if home := file.scope_of[node].find(name):
                for binding in home.bindings[name]:
                    values.append(binding.node if binding.how == "value" else getattr(binding.node, "default", None))
                    if binding.how in ("import", "definition"):
                        direct.append(self._bound(file, binding, hops, _Use.VALUE))
            case cst.IfExp(body=first, orelse=second) | cst.BooleanOperation(left=first, right=second):
                values += [first, second]
            case cst.Call(func=function, args=[first, *_]) if self.referent(file, function) == "functools.partial":
                values.append(first.value)
        if hops > 3:
            return []
        aliased = [found for value in values if value for found in self.through_aliases(file, value, hops + 1)]
        return [*(_shortened(found) for found in direct if found), *aliased]

    def _lineage(self, cls: Scope, depth: int = 0) -> list[Scope | str]:
        """Return the class and its ancestors, nearest first. One from outside the project is a dotted name."""
        assert isinstance(cls.node, cst.ClassDef)
        lineage: list[Scope | str] = [cls]
        for base in cls.node.bases if depth < _MAX_HOPS else ():
            parents = self.through_aliases(cls.file, base.value)
            looks_like_layer = "forward" in cls.bindings and "backward" not in cls.bindings  # Autograd's have both.
            if not parents and looks_like_layer and self._is_computed(cls.file, base.value):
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

    def own_lineage(self, cls: Scope) -> list[Scope]:
        """Return the class and those of its ancestors that the project defines, nearest first."""
        return [ancestor for ancestor in self.lineage(cls) if isinstance(ancestor, Scope)]

    def member_of(self, cls: Scope, name: str, *, skip_own: bool = False) -> Scope | None:
        """Return the method or nested class that `cls` defines or inherits. `skip_own` looks as `super()` does."""
        ancestors = self.own_lineage(cls)[1:] if skip_own else self.own_lineage(cls)
        return next((member for ancestor in ancestors if (member := ancestor.method(name))), None)

    def is_module_class(self, scope: Scope | None) -> bool:
        """Return whether the scope is a class that derives from `nn.Module`."""
        if scope is None or not scope.is_class:
            return False
        library_bases = (base for base in self.lineage(scope) if isinstance(base, str))
        return any(
            base in MODULE_BASES or base.startswith(("nn.", "torchvision.models", "timm.")) for base in library_bases
        )

    @functools.cached_property
    def module_family(self) -> frozenset[Scope]:
        """The project's module classes, and the plain classes that are mixed into them."""
        modules = filter(self.is_module_class, self.classes())
        return frozenset(ancestor for cls in modules for ancestor in self.own_lineage(cls))

    @functools.cached_property
    def methods(self) -> dict[str, list[Scope]]:
        """The methods of all the project's classes, by name."""
        methods: dict[str, list[Scope]] = {}
        for cls in self.classes():
            for name in cls.bindings:
                if (method := cls.method(name)) and method.is_function:
                    methods.setdefault(name, []).append(method)
        return methods

    @functools.cached_property
    def member_names(self) -> frozenset[str]:
        """Every method and attribute name that a class of the project defines."""
        return frozenset(name for cls in self.classes() for name in (*cls.bindings, *cls.attributes))
