"""Building a subject, and making a function of plain arrays of it."""

import ast
import functools
import itertools
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.errors import InputError
from maxagent.judge.protocol.task import SeededWorkload
from maxagent.judge.worker.public import WorkloadFile, compiling_quickly, over_arrays
from maxagent.migration import EXAMPLES_FILE
from maxagent.migration.protocol.import_paths import import_paths
from maxagent.migration.worker.public import ProjectImporter, Transform, extend_support, project_path, run_definitions
from maxagent.optimization.protocol.requests import ModelSubject, WorkloadSubject
from maxagent.optimization.worker.programs import Function
from maxagent.optimization.worker.training import moments_of, training_step
from maxagent.sandbox.child import announce

_WORKLOAD_FILE = "workload.py"
_MUST_YIELD = "must yield (module, args, kwargs), as in `yield model, (x,), {}`"


@dataclass
class LoadedSubject:
    """A subject's `forward` pass as a function of its `arrays`, of which the first `weight_count` are its state.

    `parameters` are the places of those that are trained, if it is to be. `module_names` has each module's path in the
    model by the module's id, once `forward` is being traced.
    """

    forward: Function
    arrays: list[Any]
    weight_count: int = 0
    parameters: list[int] = field(default_factory=list)
    module_names: dict[int, str] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        return bool(self.parameters)

    def program(self, forward: Function | None = None) -> tuple[Function, list[Any]]:
        """What is timed, with its arrays: the training step or the forward pass. `forward` replaces its own."""
        forward = forward or self.forward
        if not self.trains:
            return forward, self.arrays
        return training_step(forward, self.parameters), [*self.arrays, *moments_of(self.arrays, self.parameters)]

    @property
    def dtype(self) -> str:
        """The dtype of its largest floating-point array."""
        floats = [array for array in self.arrays if jnp.issubdtype(array.dtype, jnp.floating)]
        return str(max(floats, key=lambda array: array.size).dtype) if floats else "float32"


class _Example(NamedTuple):
    """What an examples file yields: a module, or a function whose first argument is the module or the weights."""

    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def load_workload(subject: WorkloadSubject, transform: Transform) -> LoadedSubject:
    """Import a workload, and then define its functions again from the transformed source."""
    source = subject.workload.source
    file = WorkloadFile(SeededWorkload(workload=subject.workload, default_dtype=subject.default_dtype, secret=0))
    transformed = transform(_WORKLOAD_FILE, source, ast.parse(source))
    run_definitions(transformed.body, str(file.module.__file__), vars(file.module))
    signature = file.arguments()
    arrays = file.draw(range(len(signature.inputs)))
    return LoadedSubject(over_arrays(file.reference, signature.static_inputs), list(map(jnp.asarray, arrays)))


def load_model(subject: ModelSubject, root: Path, transform: Transform | None = None) -> LoadedSubject:
    """Build the subject's example from the code in `root`. A migrated one always has the same weights and inputs."""
    warnings.simplefilter("ignore")
    announce("building the example")
    importer = ProjectImporter(root, subject.package, transform or _unchanged, lambda path, error: True)
    seeds = itertools.count()
    with mock.patch("secrets.randbits", lambda bits: next(seeds)):  # The support library seeds itself with this.
        if subject.support is not None:
            extend_support(subject.support)
        with compiling_quickly():
            example = _pick_example(importer.run_file(EXAMPLES_FILE, subject.examples), subject)
    return _as_function_of_arrays(_unbound(example), subject.train)


def forget_project(root: Path) -> None:
    """Undo the import of the project in `root`, so that another copy of it can be imported."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, ProjectImporter)]
    for folder in import_paths(root):
        sys.path.remove(folder)
    for name, module in list(sys.modules.items()):
        if isinstance(module, types.ModuleType) and _lies_in(module, root):
            del sys.modules[name]


def _lies_in(module: types.ModuleType, root: Path) -> bool:
    places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    return any(project_path(Path(place), root) for place in places if isinstance(place, str))


def _unchanged(path: str, source: str, tree: ast.Module) -> ast.Module:
    return tree


def _unbound(example: _Example) -> _Example:
    """Take the weights out of `model.loss` or `functools.partial(apply, weights)`, and make them the first argument."""
    model, args, kwargs = example
    if type(model) is functools.partial:
        return _unbound(_Example(model.func, (*model.args, *args), model.keywords | kwargs))
    if isinstance(model, types.MethodType) and _holds_weights(model.__self__):
        return _Example(model.__func__, (model.__self__, *args), kwargs)
    return example


def _holds_weights(model: Any) -> bool:
    return isinstance(model, nnx.Module) or _count_arrays(model) > 0


def _as_function_of_arrays(example: _Example, train: bool) -> LoadedSubject:
    # A module that is a pytree holds its own weights. Otherwise they are the first argument, as in `apply(params, x)`.
    holds_weights = _holds_weights(example.model)
    if not holds_weights and not example.args:
        raise InputError("The example's function has no argument. Give it the weights first, and then its inputs.")
    owner, args = (example.model, example.args) if holds_weights else (example.args[0], example.args[1:])
    graph: Any = None
    others: Any = None
    parameters = owner
    if isinstance(owner, nnx.Module):
        (owner.train if train else owner.eval)()
        graph, parameters, others = nnx.split(owner, nnx.Param, ...)  # type: ignore[misc]
    leaves, structure = jax.tree.flatten((parameters, others, args, example.kwargs))
    array_places = [place for place, leaf in enumerate(leaves) if _is_array(leaf)]

    def forward(*arrays: Any) -> list[Any]:
        new_leaves = dict(enumerate(leaves)) | dict(zip(array_places, arrays, strict=True))
        owner, others, args, kwargs = jax.tree.unflatten(structure, new_leaves.values())
        if graph is not None:
            owner = nnx.merge(graph, owner, others, copy=True)
            loaded.module_names = {
                id(module): ".".join(map(str, path)) or type(module).__name__
                for path, module in nnx.iter_modules(owner)
            }
        outputs = owner(*args, **kwargs) if holds_weights else example.model(owner, *args, **kwargs)
        return [leaf for leaf in jax.tree.leaves(outputs) if isinstance(leaf, jax.Array)]

    arrays = [jnp.asarray(leaves[place]) for place in array_places]
    trainable = arrays[: _count_arrays(parameters)] if train else []
    trained = [place for place, array in enumerate(trainable) if jnp.issubdtype(array.dtype, jnp.floating)]
    if train and not trained:
        raise InputError("--train needs parameters, and the example has none. Give them as its first argument.")
    loaded = LoadedSubject(forward, arrays, _count_arrays((parameters, others)), trained)
    return loaded


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _count_arrays(tree: Any) -> int:
    return sum(map(_is_array, jax.tree.leaves(tree)))


def _pick_example(file: types.ModuleType, subject: ModelSubject) -> _Example:
    name, wanted = subject.examples_name, subject.number
    examples = getattr(file, "examples", None)
    if not callable(examples):
        raise InputError(f"There is no function examples() in {name}. It {_MUST_YIELD}.")
    count = 0
    for count, example in enumerate(examples() or (), 1):
        if count == wanted:
            match example:
                case (model, tuple() | list() as args, dict() as kwargs) if callable(model):
                    return _Example(model, tuple(args), kwargs)
            raise InputError(f"Cannot use example {wanted} of {name}. examples() {_MUST_YIELD}.")
    fix = f"Give --example {count} or less" if count else f"examples() {_MUST_YIELD}"
    raise InputError(f"There is no example {wanted} in {name}. {fix}.")
