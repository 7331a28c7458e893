"""What the rules and the repair prompts ask about the support library's layers and functions."""

import ast
import functools

from maxagent.migration.support_library.definitions import free_names, read_library


@functools.cache
def layer_names() -> frozenset[str]:
    """The names of the layers that stand for those of `torch.nn`, and of their base classes."""
    definitions = read_library().definitions.values()
    return frozenset(
        definition.name
        for definition in definitions
        if definition.module != "hf" and any(ancestor.name == "Module" for ancestor in _lineage(definition.name))
    )


@functools.cache
def attribute_names() -> frozenset[str]:
    """The methods that the support library has or may call, which a subclass may override."""
    nodes = (node for definition in read_library().definitions.values() for node in ast.walk(definition.node))
    return frozenset(name for node in nodes if (name := getattr(node, "attr", None) or getattr(node, "name", None)))


def public_signatures() -> list[str]:
    """Every public name of the library. A function's comes with its parameters, as in `split(array, sizes, axis)`."""
    signatures = []
    for name, definition in read_library().definitions.items():
        if name.startswith("_"):
            continue
        if isinstance(definition.node, ast.FunctionDef):
            signatures.append(f"{name}({', '.join(_keywords(definition.node.args))})")
        else:
            signatures.append(name)
    return signatures


def accepts(name: str, keyword: str) -> bool:
    """Whether the function or class `name` can be called with this keyword."""
    node = read_library().definitions[name].node
    function = node if isinstance(node, ast.FunctionDef) else _constructors(name)[0]
    return function.args.kwarg is not None or keyword in _keywords(function.args)


@functools.cache
def draws_random_numbers(name: str) -> bool:
    """Whether calling this function or layer class uses the stream that it is given."""
    node = read_library().definitions[name].node
    if isinstance(node, ast.FunctionDef):
        return any(parameter.arg == "rngs" for parameter in node.args.kwonlyargs)
    # A layer draws as it is built. Another class, such as a distribution, keeps the stream for its methods.
    drawing = _constructors(name) if name in layer_names() else _lineage(name)
    return any("make_rngs" in free_names(part) for part in drawing)


def _keywords(parameters: ast.arguments) -> list[str]:
    return [parameter.arg for parameter in (*parameters.args, *parameters.kwonlyargs)]


def _lineage(name: str) -> list[ast.ClassDef]:
    """The class `name` and its ancestors in the library. It is empty if the library has no such class."""
    definition = read_library().definitions.get(name)
    if definition is None or not isinstance(definition.node, ast.ClassDef):
        return []
    return [definition.node, *(parent for base in definition.node.bases for parent in _lineage(ast.unparse(base)))]


def _constructors(name: str) -> list[ast.FunctionDef]:
    """Each `__init__` in the lineage of the class `name`, nearest first."""
    members = [member for ancestor in _lineage(name) for member in ancestor.body]
    return [member for member in members if isinstance(member, ast.FunctionDef) and member.name == "__init__"]
