"""The parts of shared classes and functions that few projects need, and how a project's code shows that it does.

In the library, a comment such as `# Only with: stored_closures` marks the statement or method below it. Each test here
errs towards needing its feature.
"""

import ast
import enum
import functools
import re
import symtable
import warnings
from collections.abc import Collection, Iterator

from maxagent.migration.support_library.definitions import read_library
from maxagent.migration.support_library.signatures import layer_names


class Feature(enum.StrEnum):
    """What a mark in the library can name."""

    CHECKPOINT_HOOKS = enum.auto()  # A module renames or converts its tensors as they are loaded.
    LIST_EDITING = enum.auto()  # Members are inserted into a `ModuleList` or `Sequential`, or removed from one.
    PYTORCH_OPTIMISER_STATE = enum.auto()  # An optimiser resumes from the state of PyTorch's.
    STORED_CLOSURES = enum.auto()  # A module holds a function that refers to it, or to a part of it.


# Code that has one of these words may use the feature. A word in a string counts, since `getattr` may get it.
_WORDS = {
    Feature.CHECKPOINT_HOOKS: {"adapt_checkpoint", "before_loading"},
    Feature.LIST_EDITING: {"del", "__delitem__", "insert", "pop"},
    Feature.PYTORCH_OPTIMISER_STATE: {"load_state_dict"},
    Feature.STORED_CLOSURES: {"MethodType", "__get__", "__getattribute__", "attrgetter", "getattr"},
}
# Those of JAX and NNX that may take a module and return a plain function.
_TRANSFORMS = frozenset(
    {"checkpoint", "grad", "hessian", "jacfwd", "jacrev", "jit", "pmap", "remat", "scan", "value_and_grad", "vmap"}
)


def features_used(sources: Collection[str]) -> frozenset[Feature]:
    """The features that code in these files may use. A file that does not parse may use any."""
    words = {word for source in sources for word in re.findall(r"\w+", source)}
    features = {feature for feature, signs in _WORDS.items() if signs & words}
    try:
        with warnings.catch_warnings(action="ignore"):  # Parsing warns of such things as a stray backslash.
            if Feature.STORED_CLOSURES not in features and _may_make_closures(sources):
                features.add(Feature.STORED_CLOSURES)
    except (SyntaxError, ValueError, RecursionError):
        return frozenset(Feature)
    return frozenset(features)


def _may_make_closures(sources: Collection[str]) -> bool:
    """Whether the code can make a function that refers to a module: a closure, a bound method or a wrapper."""
    if any(_has_closure(symtable.symtable(source, "<project>", "exec")) for source in sources):
        return True
    trees = [ast.parse(source) for source in sources]
    own_methods = {name for tree in trees for name in _method_names(tree)}
    return any(_takes_method(tree, own_methods) or _wraps_function(tree) for tree in trees)


def _has_closure(scope: symtable.SymbolTable) -> bool:
    """Whether a function within `scope` reads a variable of a function around it."""
    is_comprehension = scope.get_name() in ("genexpr", "listcomp", "setcomp", "dictcomp")
    if isinstance(scope, symtable.Function) and not is_comprehension and set(scope.get_frees()) - {"__class__"}:
        return True
    return any(map(_has_closure, scope.get_children()))


def _method_names(tree: ast.AST) -> Iterator[str]:
    """The names of the functions in `tree`, and those that it assigns them to. Any of them may be a method's."""
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    yield from functions
    for node in ast.walk(tree):
        match node:
            case ast.Assign(value=value) if isinstance(value, ast.Lambda) or _last_name(value) in functions:
                yield from filter(None, map(_last_name, node.targets))


@functools.cache
def _layer_methods() -> frozenset[str]:
    definitions = read_library().definitions
    return frozenset(method for name in layer_names() for method in _method_names(definitions[name].node))


def _takes_method(tree: ast.AST, own_methods: set[str]) -> bool:
    """Whether a method is read other than to be compared or called, directly or by the library's `apply`."""
    methods = own_methods | _layer_methods()
    read: set[ast.expr] = set()
    used_up: set[ast.expr] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Load()) if name in methods:
                read.add(node)
            case ast.Call(func=ast.Attribute(attr="apply"), args=[function]) if "apply" not in own_methods:
                used_up |= {node.func, function}
            case ast.Call():
                used_up.add(node.func)
            case ast.Compare():
                used_up |= {node.left, *node.comparators}
    return bool(read - used_up)


def _wraps_function(tree: ast.AST) -> bool:
    """Whether a function that returns a function is named, other than as a decorator, which gets no module."""
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    decorators = {decorator for function in functions for decorator in function.decorator_list}
    return any(_last_name(node) in _wrappers() and node not in decorators for node in ast.walk(tree))


@functools.cache
def _wrappers() -> frozenset[str]:
    names = set(_TRANSFORMS)
    for name, definition in read_library().definitions.items():
        match definition.node:
            case ast.FunctionDef(returns=ast.expr() as returns) if "Callable" in ast.unparse(returns):
                names.add(name)
    return frozenset(names)


def _last_name(node: ast.AST) -> str | None:
    """`name`, for the expressions `name` and `owner.name`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return None
