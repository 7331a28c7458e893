"""What an annotation, or the class in an `isinstance` test, says of a value."""

import ast

import libcst as cst

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.torch_names import short_torch_name
from maxagent.migration.rewrite.analysis import kinds
from maxagent.migration.rewrite.analysis.kinds import UNKNOWN, Instance, Kind
from maxagent.migration.rewrite.analysis.project import MODULE_BASES, Project
from maxagent.migration.rewrite.analysis.scopes import Scope
from maxagent.migration.rewrite.analysis.syntax import code_of

_MAX_ALIASES = 5
_TYPES: dict[str, Kind] = {
    **{"int": kinds.INT, "bool": kinds.INT, "float": kinds.FLOAT, "str": kinds.TEXT, "bytes": kinds.TEXT},
    **dict.fromkeys(("dict", "set", "frozenset", "slice"), kinds.OTHER),
    **{"list": frozenset({tag.SEQUENCE, tag.LIST}), "tuple": frozenset({tag.SEQUENCE})},
    **{"torch.dtype": frozenset({tag.DTYPE}), "torch.device": frozenset({tag.DEVICE}), "torch.Size": kinds.SIZES},
    **{"nn.Parameter": kinds.VARIABLE, "torch.BoolTensor": kinds.PLAIN | {tag.BOOLEAN}},
}
_COLLECTIONS = frozenset({"list", "sequence", "iterable", "iterator", "generator", "collection", "deque"})
_MAPPINGS = frozenset({"dict", "mapping", "mutablemapping", "ordereddict", "defaultdict"})
_WRAPPERS = frozenset({"annotated", "final", "classvar"})


def instance_of(project: Project, cls: Scope) -> Kind:
    """Return the kind of an instance of one of the project's classes."""
    return frozenset({tag.MODULE if cls in project.module_family else tag.OTHER, Instance(cls)})


def annotated(project: Project, scope: Scope, annotation: cst.BaseExpression) -> Kind:
    """Return the kind that an annotation declares, with its names looked up from `scope`."""
    return _AnnotationReader(project, scope).read(code_of(annotation))


class _AnnotationReader:
    """Reads annotations in one scope. `depth` counts the type aliases that were followed to get here."""

    def __init__(self, project: Project, scope: Scope, depth: int = 0) -> None:
        self._project, self._scope, self._depth = project, scope, depth

    def read(self, code: str) -> Kind:
        try:
            return self._of(ast.parse(f"({code})", mode="eval").body)
        except (SyntaxError, ValueError):  # A string in an annotation may be any text.
            return UNKNOWN

    def _of(self, node: ast.expr) -> Kind:
        match node:
            case ast.Constant(value=None):
                return kinds.NONE
            case ast.Constant(value=str(quoted)):
                return self.read(quoted)
            case ast.BinOp(left=left, op=ast.BitOr(), right=right):
                return kinds.either([self._of(left), self._of(right)])
            case ast.Tuple(elts=options):
                return kinds.either(map(self._of, options))
            case ast.Name() | ast.Attribute():
                return self._named(ast.unparse(node))
            case ast.Subscript(value=generic, slice=inside):
                return self._generic(generic, inside.elts if isinstance(inside, ast.Tuple) else [inside])
        return UNKNOWN

    def _generic(self, generic: ast.expr, parameters: list[ast.expr]) -> Kind:
        """Return the kind of a type with parameters, such as `list[Tensor]`."""
        written = ast.unparse(generic)
        name = written.rpartition(".")[2].lower()
        inner = [self._of(parameter) for parameter in parameters]
        if not inner:
            return self._of(generic)
        if name in ("optional", "union"):
            return kinds.either([*inner, kinds.NONE] if name == "optional" else inner)
        if name in _WRAPPERS or str(self._project.named(self._scope, written)).startswith("jaxtyping."):
            return inner[0]
        if name in _MAPPINGS:
            return kinds.dictionary_of(inner[-1])
        if name == "tuple" and ast.unparse(parameters[-1]) != "...":
            return kinds.tuple_of(inner)
        if name == "tuple" or name in _COLLECTIONS:
            return kinds.sequence_of(inner[0]) | ({tag.LIST} if name == "list" else set())
        return self._of(generic)

    def _named(self, written: str) -> Kind:
        """Return the kind of a type that is written as a dotted name."""
        found = self._project.named(self._scope, written)
        if isinstance(found, Scope):
            return instance_of(self._project, found) if found.is_class else UNKNOWN
        if found is None:
            return self._aliased(written)
        name = short_torch_name(found)
        if name is None:
            if found.startswith("typing."):
                return _TYPES.get(found.removeprefix("typing.").lower(), UNKNOWN)
            return kinds.from_library(found)
        if name in _TYPES:
            return _TYPES[name]
        if name.endswith("Tensor"):
            return kinds.PLAIN
        return kinds.MODULE if name in MODULE_BASES else UNKNOWN

    def _aliased(self, name: str) -> Kind:
        """Return the kind of a built-in type, or of a type alias that the file defines."""
        home = self._scope.find(name)
        if home is None:
            return _TYPES.get(name, UNKNOWN)
        binding = home.bindings[name][-1]
        if binding.how != "value" or self._depth > _MAX_ALIASES:
            return UNKNOWN
        return _AnnotationReader(self._project, home, self._depth + 1).read(code_of(binding.node))
