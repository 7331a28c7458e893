"""Inputs that are pytrees. The judge knows only their leaves, and puts those together again to call a function."""

import base64
import functools
import importlib
import inspect
import io
import pickle
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from maxagent.judge.protocol.task import InputTree
from maxagent.judge.worker.user_modules import import_source, module_name, provide_imports
from maxagent.kernels.imports.record import imported_files, module_of, without_record


def _is_none(value: Any) -> bool:
    return value is None  # To the judge it is a Python scalar like any other.


def _is_leaf(value: Any) -> bool:
    return value is None or jax.tree_util.all_leaves([value])


def flatten(arguments: Sequence[Any]) -> tuple[list[Any], PyTreeDef | None]:
    """All leaves, and the structure of the arguments up to the last that is no leaf. Flat arguments have none."""
    count = max((number for number, value in enumerate(arguments, 1) if not _is_leaf(value)), default=0)
    leaves, structure = jax.tree.flatten(tuple(arguments[:count]), is_leaf=_is_none)
    return [*leaves, *arguments[count:]], structure if count else None


def unflatten(structure: PyTreeDef | None, leaves: Sequence[Any]) -> tuple[Any, ...]:
    if structure is None:
        return tuple(leaves)
    return *structure.unflatten(leaves[: structure.num_leaves]), *leaves[structure.num_leaves :]


def over_leaves(function: Callable[..., Any], structure: PyTreeDef | None) -> Callable[..., Any]:
    """Let a function take the leaves of its arguments. Its own file may go on calling it with the pytrees."""
    if structure is None:
        return function

    @functools.wraps(function)
    def flat(*arguments: Any, **options: Any) -> Any:
        are_leaves = not options and all(map(_is_leaf, arguments))
        return function(*(unflatten(structure, arguments) if are_leaves else arguments), **options)

    names = _leaf_names(function, structure)
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(flat)["__signature__"] = inspect.Signature(parameters)  # The drafter names its arguments after these.
    return flat


def kernel_over_leaves(kernel: Callable[..., Any], structure: PyTreeDef | None) -> Callable[..., Any]:
    """Do the same for a kernel. It may leave out Python scalars at the end, which often only the reference needs."""

    def flat(*leaves: Any) -> Any:
        arguments = list(unflatten(structure, leaves))
        try:
            inspect.signature(kernel).bind(*arguments)
        except (TypeError, ValueError):
            while arguments and _is_leaf(arguments[-1]) and not hasattr(arguments[-1], "shape"):
                arguments.pop()
        return kernel(*arguments)

    return flat


def _leaf_names(function: Callable[..., Any], structure: PyTreeDef) -> list[str]:
    """A name for each argument of the flat function, such as `params_bias` for `params["bias"]`."""
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    own = [name for name, parameter in inspect.signature(function).parameters.items() if parameter.kind in positional]
    trees = structure.unflatten([0] * structure.num_leaves)
    if len(own) < len(trees):
        return []
    names = [
        "_".join([name, *re.findall(r"[^\W_]+", jax.tree_util.keystr(path), re.ASCII)])
        for name, tree in zip(own, trees, strict=False)
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    names += own[len(trees) :]
    return names if len(set(names)) == len(names) else []


def describe_structure(structure: PyTreeDef, workload_source: str) -> InputTree:
    """What another process needs to rebuild a structure."""
    try:
        pickled = base64.b64encode(pickle.dumps(structure)).decode()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(
            f"the structure of its inputs cannot be passed to a kernel ({error}); define their classes, and any "
            "functions that they hold, at the top level of a module"
        ) from None
    return InputTree(pickled=pickled, arguments=list(map(str, structure.children())), source=workload_source)


def rebuild_structure(tree: InputTree, kernel_source: str) -> PyTreeDef:
    """The structure, in the process of a kernel that has been imported. It has no value of any array."""
    structure: PyTreeDef = _Unpickler(tree, kernel_source).load()
    return structure


class _Unpickler(pickle.Unpickler):
    """Finds the classes of the inputs, and where the kernel imports them too, the very ones that it has."""

    def __init__(self, tree: InputTree, kernel_source: str) -> None:
        super().__init__(io.BytesIO(base64.b64decode(tree.pickled)))
        self._source = tree.source
        self._kernel_source = kernel_source
        provide_imports(tree.source)

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(self._workload_module() if module == module_name("workload") else module, name)

    def _workload_module(self) -> str:
        text = without_record(self._source).rstrip()
        for path, other in imported_files(self._kernel_source).items():
            if other.rstrip() == text:
                return importlib.import_module(module_of(path)).__name__
        if module_name("workload") not in sys.modules:
            import_source("workload", self._source)
        return module_name("workload")
