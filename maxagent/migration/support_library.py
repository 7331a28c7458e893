"""The support library as source: what it offers, and one file with the parts that a project uses."""

import ast
import functools
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

SUPPORT_MODULE = "nnx_support"

_FOLDER = Path(__file__).parent / "emitted" / "support"
_ALWAYS = ("Module", "load_state_dict")
_HEADER = '''"""Flax NNX layers and functions with PyTorch's layouts, parameter names and defaults.

maxagent wrote this file for the code beside it. It is yours to keep and to edit.
"""
'''


@dataclass(frozen=True)
class Definition:
    name: str
    module: str
    node: ast.stmt
    source: str

    @functools.cached_property
    def mentions(self) -> frozenset[str]:
        return frozenset(_free_names(self.node))


def _free_names(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in _free_names(child)}
    if isinstance(node, ast.FunctionDef):
        names -= {argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)}
        names -= {name for statement in node.body for name in _assigned_names(statement)}
    return names


def _assigned_names(node: ast.AST) -> set[str]:
    """In the scope that it stands in."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
        return set()
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _assigned_names(child)}


@dataclass(frozen=True)
class _Library:
    definitions: dict[str, Definition]  # Each after those that it needs.
    imports: dict[str, tuple[str, str]]  # Bound name: the module, if it is a from-import, and what is imported.
    titles: dict[str, str]


@functools.cache
def _library() -> _Library:
    library = _Library({}, {}, {})

    def read(module: str) -> None:
        if module in library.titles:
            return
        text = (_FOLDER / f"{module}.py").read_text(encoding="utf-8")
        tree, lines = ast.parse(text), text.splitlines()
        library.titles[module] = ast.get_docstring(tree) or ""
        for node in tree.body[1:]:
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("maxagent."):
                read((node.module or "").rpartition(".")[2])
            elif isinstance(node, ast.Import | ast.ImportFrom):
                origin = getattr(node, "module", "")
                library.imports.update({one.asname or one.name: (origin, ast.unparse(one)) for one in node.names})
            else:
                name = _defined_name(node)
                assert name not in library.definitions, f"{name} is defined twice in the support library"
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                library.definitions[name] = Definition(
                    name, module, node, "\n".join(lines[first - 1 : node.end_lineno])
                )

    for module in ("module", *sorted(path.stem for path in _FOLDER.glob("[!_]*.py"))):
        read(module)
    return library


def _defined_name(node: ast.stmt) -> str:
    match node:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return ast.unparse(target)
    return str(node.name)  # type: ignore[attr-defined]


def _lineage(name: str) -> list[ast.ClassDef]:
    definition = _library().definitions.get(name)
    if definition is None or not isinstance(definition.node, ast.ClassDef):
        return []
    return [definition.node, *(parent for base in definition.node.bases for parent in _lineage(ast.unparse(base)))]


def _constructors(name: str) -> list[ast.FunctionDef]:
    members = [member for ancestor in _lineage(name) for member in ancestor.body]
    return [member for member in members if isinstance(member, ast.FunctionDef) and member.name == "__init__"]


@functools.cache
def layer_names() -> frozenset[str]:
    """Those that `torch.nn` has."""
    names = (name for name, one in _library().definitions.items() if not one.module.startswith("hf_"))
    return frozenset(name for name in names if any(one.name == "Module" for one in _lineage(name)))


@functools.cache
def attribute_names() -> frozenset[str]:
    """The methods that the support library has or may call, which a subclass may override."""
    nodes = (node for one in _library().definitions.values() for node in ast.walk(one.node))
    return frozenset(name for node in nodes if (name := getattr(node, "attr", None) or getattr(node, "name", None)))


def _signature(name: str) -> ast.arguments:
    node = _library().definitions[name].node
    return (node if isinstance(node, ast.FunctionDef) else _constructors(name)[0]).args


def public_signatures() -> list[str]:
    """Layers by name, and functions with their parameters."""
    public = (one for name, one in _library().definitions.items() if not name.startswith("_"))
    return [
        f"{one.name}({', '.join(argument.arg for argument in (*one.node.args.args, *one.node.args.kwonlyargs))})"
        if isinstance(one.node, ast.FunctionDef)
        else one.name
        for one in public
    ]


def accepts(name: str, keyword: str) -> bool:
    signature = _signature(name)
    return signature.kwarg is not None or any(one.arg == keyword for one in (*signature.args, *signature.kwonlyargs))


@functools.cache
def draws_random_numbers(name: str) -> bool:
    """Whether calling this function or layer class uses the stream that it is given."""
    if isinstance(_library().definitions[name].node, ast.FunctionDef):
        return any(one.arg == "rngs" for one in _signature(name).kwonlyargs)
    return any("make_rngs" in _free_names(constructor) for constructor in _constructors(name))


def support_source(used: Iterable[str]) -> str:
    library = _library()
    needed, pending = set(), [*_ALWAYS, *used]
    while pending:
        name = pending.pop()
        if name in library.definitions and name not in needed:
            needed.add(name)
            pending += library.definitions[name].mentions
    chosen = [definition for name, definition in library.definitions.items() if name in needed]
    parts, module = [], None
    for definition in chosen:
        if definition.module != module:
            module = definition.module
            parts.append(f"# {library.titles[module]}")
        parts.append(re.sub(r"  # type: ignore\[.*", "", definition.source))
    mentioned = frozenset().union(*(definition.mentions for definition in chosen))
    imports = _import_block([entry for name, entry in library.imports.items() if name in mentioned])
    return f"{_HEADER}\n{imports}\n\n" + "\n\n\n".join(parts) + "\n"


def _import_block(entries: list[tuple[str, str]]) -> str:
    standard: list[str] = []
    others: list[str] = []
    for origin in sorted({origin for origin, _ in entries}):
        names = sorted((name for one, name in entries if one == origin), key=lambda name: (not name.isupper(), name))
        for line in [f"from {origin} import {', '.join(names)}"] if origin else [f"import {name}" for name in names]:
            is_standard = line.split()[1].split(".")[0] in sys.stdlib_module_names
            (standard if is_standard else others).append(f"{line}\n")
    return "".join([*standard, "\n", *others])
