"""Reading the support library's source into its top-level definitions, each with the names that it needs."""

import ast
import functools
from dataclasses import dataclass, field
from pathlib import Path

_PACKAGE = "maxagent.migration.emitted.support"
_FOLDER = Path(__file__).parents[1] / "emitted" / "support"


@dataclass(frozen=True)
class Definition:
    """A function, class or constant. `module` is the module of the emitted package that holds it, such as "nn"."""

    name: str
    module: str
    node: ast.stmt
    source: str

    @functools.cached_property
    def mentions(self) -> frozenset[str]:
        """The global names that it reads."""
        return frozenset(free_names(self.node))


@dataclass(frozen=True)
class Import:
    """One imported name, as in `from origin import clause`. A plain `import clause` has no origin."""

    origin: str | None
    clause: str


@dataclass(frozen=True)
class Library:
    """The whole support library."""

    definitions: dict[str, Definition] = field(default_factory=dict)  # By name, each after the files that it needs.
    imports: dict[str, Import] = field(default_factory=dict)  # From other packages, by the name that each binds.
    docstrings: dict[str, str] = field(default_factory=dict)  # By emitted module.


@functools.cache
def read_library() -> Library:
    """Parse every file of the library, once for each process."""
    library = Library()
    seen: set[Path] = set()
    for file in sorted(_FOLDER.rglob("*.py")):
        if file != _FOLDER / "__init__.py":
            _read_file(file, library, seen)
    return library


def _read_file(file: Path, library: Library, seen: set[Path]) -> None:
    """Add a file's definitions to `library`, after those of the files that it imports."""
    if file in seen:
        return
    seen.add(file)
    text = file.read_text(encoding="utf-8")
    tree, lines = ast.parse(text), text.splitlines()
    module = file.relative_to(_FOLDER).parts[0].removesuffix(".py")
    if file.name == "__init__.py" or file.parent == _FOLDER:
        library.docstrings[module] = ast.get_docstring(tree) or ""
    for node in tree.body[1:]:
        match node:
            case ast.ImportFrom(module=str(origin)) if origin.startswith(_PACKAGE):
                parts = origin.removeprefix(f"{_PACKAGE}.").split(".")
                _read_file(_FOLDER.joinpath(*parts).with_suffix(".py"), library, seen)
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    imported = Import(getattr(node, "module", None), ast.unparse(alias))
                    library.imports[alias.asname or alias.name] = imported
            case _:
                name = _defined_name(node)
                assert name not in library.definitions, f"{name} is defined twice in the support library"
                library.definitions[name] = Definition(name, module, node, _source_of(node, lines))


def _source_of(node: ast.stmt, lines: list[str]) -> str:
    """The statement's lines, with its decorators and the comment just above it."""
    start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
    while lines[start - 1].startswith("#"):
        start -= 1
    return "\n".join(lines[start : node.end_lineno])


def _defined_name(node: ast.stmt) -> str:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
    raise AssertionError(f"A statement of the support library defines no single name: {ast.unparse(node)}")


def free_names(node: ast.AST) -> set[str]:
    """The names that `node` reads, without the parameters and local variables of its functions."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    names = {name for child in ast.iter_child_nodes(node) for name in free_names(child)}
    if isinstance(node, ast.FunctionDef):
        names -= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        names -= {name for statement in node.body for name in _assigned_names(statement)}
    return names


def _assigned_names(node: ast.AST) -> set[str]:
    """The names that `node` assigns in the scope that it stands in."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Lambda | ast.comprehension):
        return set()
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _assigned_names(child)}
