"""A subject as a function of arrays."""

import ast
import itertools
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.errors import InputError
from maxagent.judge.protocol.task import SeededWorkload
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr.jaxprs import over_arrays
from maxagent.kernels.workload import Workload
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.support_library import SUPPORT_MODULE, imported_support_modules
from maxagent.migration.worker.shared.importer import ProjectImporter, Transform
from maxagent.sandbox.child import announce

WORKLOAD_FILE = "workload.py"

_MUST_YIELD = "must yield (module, args, kwargs), as in `yield model, (x,), {}`"


@dataclass
class Loaded:
    """`names` has each module's path by its id, once `function` has been traced."""

    function: Callable[..., list[Any]]
    arrays: list[Any]
    weights: int = 0  # How many of the first arrays are the model's state.
    names: dict[int, str] = field(default_factory=dict)

    @property
    def dtype(self) -> str:
        """That of its largest floating-point array."""
        floats = [array for array in self.arrays if jnp.issubdtype(array.dtype, jnp.floating)]
        return str(max(floats, key=lambda array: array.size).dtype) if floats else "float32"


def unchanged(path: str, source: str, tree: ast.Module) -> ast.Module:
    return tree


def load_workload(workload: dict[str, Any], dtype: str, transform: Transform) -> Loaded:
    """Its functions are defined again from the transformed source."""
    file = WorkloadFile(SeededWorkload(workload=Workload(**workload), default_dtype=dtype, secret=0))
    tree = transform(WORKLOAD_FILE, workload["source"], ast.parse(workload["source"]))
    tree.body = [one for one in tree.body if isinstance(one, ast.FunctionDef | ast.ClassDef)]
    exec(compile(tree, str(file.module.__file__), "exec"), vars(file.module))
    signature = file.arguments()
    arrays = file.draw(range(len(signature.inputs)))
    return Loaded(over_arrays(file.module.workload, signature.static_inputs), list(map(jnp.asarray, arrays)))


def load_model(subject: dict[str, Any], root: Path, transform: Transform = unchanged) -> Loaded:
    """In eval mode. The same example gives the same weights and inputs each time, from whichever `root`."""
    warnings.simplefilter("ignore")
    announce("building the example")
    seeds, importer = itertools.count(), ProjectImporter(root, subject["package"], transform, lambda path, error: True)
    with mock.patch("secrets.randbits", lambda bits: next(seeds)):
        _extend_support(subject["support"])
        model, *arguments = _example(importer.run_file(EXAMPLES_FILE, subject["examples"]), subject)
    model.eval()
    graph, state = nnx.split(model)
    leaves, structure = jax.tree.flatten((state, arguments))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

    def forward(*arrays: Any) -> list[Any]:
        given = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
        state, (args, kwargs) = jax.tree.unflatten(structure, list(given.values()))
        copy = nnx.merge(graph, state, copy=True)
        loaded.names = {id(module): name or type(module).__name__ for name, module in copy.named_modules()}
        return [leaf for leaf in jax.tree.leaves(copy(*args, **kwargs)) if isinstance(leaf, jax.Array)]

    loaded = Loaded(forward, [leaves[place] for place in places], len(jax.tree.leaves(state)))
    return loaded


def _example(file: types.ModuleType, subject: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    name, number, found = subject["examples_name"], subject["example"], 0
    if not callable(examples := getattr(file, "examples", None)):
        raise InputError(f"There is no function examples() in {name}. It {_MUST_YIELD}.")
    for found, example in enumerate(examples() or (), 1):
        if found < number:
            continue
        match example:
            case (nnx.Module() as model, tuple() | list() as args, dict() as kwargs):
                return model, tuple(args), kwargs
        raise InputError(f"Cannot use example {number} of {name}. examples() {_MUST_YIELD}.")
    fix = f"Give --example {found} or less" if found else f"examples() {_MUST_YIELD}"
    raise InputError(f"There is no example {number} in {name}. {fix}.")


def _extend_support(source: str) -> None:
    """New examples may use parts of the library that the model did not."""
    exec(source, vars(extra := types.ModuleType(SUPPORT_MODULE)))
    own = vars(__import__(SUPPORT_MODULE))
    for module in imported_support_modules():  # The new parts must share the private ones that the package has.
        own.update({name: value for name, value in vars(module).items() if name not in own})
    missing = [node for node in ast.parse(source).body if getattr(node, "name", "") not in own]
    own.update({name: one for name, one in vars(extra).items() if name not in own})
    exec(
        compile(
            ast.Module([one for one in missing if isinstance(one, ast.FunctionDef | ast.ClassDef)], []),
            SUPPORT_MODULE,
            "exec",
        ),
        own,
    )


def forget(root: Path) -> None:
    """So that another copy of the project can be imported."""
    sys.meta_path[:] = [one for one in sys.meta_path if not isinstance(one, ProjectImporter)]
    sys.path.remove(str(root))
    for name, module in list(sys.modules.items()):
        places = (
            [vars(module).get("__file__"), *vars(module).get("__path__", ())]
            if isinstance(module, types.ModuleType)
            else []
        )
        if any(Path(place).is_relative_to(root) for place in places if isinstance(place, str)):
            del sys.modules[name]
