"""The child of `maxagent plan`. It builds and calls a model inside a trace, where arrays have only their shapes."""

import importlib
import inspect
import itertools
import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from maxagent.errors import InputError
from maxagent.migration.protocol.axes import MeshSizes
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.memory import Footprint, Survey, SurveyRefused, SurveyRequest
from maxagent.migration.protocol.plumbing import migrated_name
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.worker.jax.activations import Activations, trace_activations
from maxagent.migration.worker.jax.arrays import is_float
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.more_support import extend_support
from maxagent.migration.worker.shared.project_errors import project_error

_LONGEST_ERROR = 300
_TRACED_BATCH = 2  # Code may treat a batch of 1 apart.


@dataclass(frozen=True)
class _Call:
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def survey_model(request: SurveyRequest) -> Survey | SurveyRefused:
    warnings.simplefilter("ignore")
    importer = ProjectImporter(request.root, request.package)

    def build() -> _Call:
        if request.config_file:
            return _from_config(request, request.config_file)
        extend_support(request.support)
        return _from_examples(importer.run_file(EXAMPLES_FILE, request.examples), request.number)

    try:
        try:
            return _inside_a_trace(lambda: _survey(build(), request, []))
        except jax.errors.JAXTypeError:
            note = "The model's constructor reads the values of arrays, so it was built for real."
            return _survey(build(), request, [note])
    except InputError as error:
        return SurveyRefused(str(error))
    except Exception as error:
        raised = project_error(error, request.root, _LONGEST_ERROR)
        return SurveyRefused(f"The model cannot be planned, because it raises {raised}. Fix that, or give another.")


def _inside_a_trace(work: Callable[[], Survey]) -> Survey:
    results = []
    jax.eval_shape(lambda: results.append(work()))
    return results[0]


def _from_examples(file: Any, number: int) -> _Call:
    if not callable(getattr(file, "examples", None)):
        raise InputError("The examples file has no function examples(). It must yield (module, args, kwargs).")
    match next(itertools.islice(file.examples() or (), number - 1, None), None):
        case (nnx.Module() as model, tuple() | list() as args, dict() as kwargs):
            return _Call(model, tuple(args), kwargs)
        case None:
            raise InputError(f"There is no example {number}. Give a smaller --example.")
    raise InputError(f"Cannot use example {number}. examples() must yield (module, args, kwargs).")


def _from_config(request: SurveyRequest, config_file: Path) -> _Call:
    """The migrated model of transformers that a configuration describes, with a batch of tokens."""
    try:
        settings = json.loads(config_file.read_text(encoding="utf-8-sig"))
        model_type, architectures = settings["model_type"], settings.get("architectures") or []
    except (ValueError, KeyError, TypeError):
        raise InputError("--model is no configuration of transformers. Give a config.json with a model_type.") from None
    for file in sorted(request.root.glob(f"{migrated_name('transformers')}/models/*/modeling_*.py")):
        importlib.import_module(".".join(file.relative_to(request.root).with_suffix("").parts))
    base = getattr(importlib.import_module(SUPPORT_MODULE), "PreTrainedModel", None)
    classes = {cls.__name__: cls for cls in _descendants(base)} if base else {}
    of_type = [name for name, cls in classes.items() if getattr(cls.config_class, "model_type", "") == model_type]
    wanted = architectures or [name for name in of_type if name.endswith(("ForCausalLM", "LMHeadModel"))]
    cls = next((classes[name] for name in wanted if name in of_type), None)
    if cls is None:
        raise InputError(
            f"{(architectures or [model_type])[0]} is not in this migration. Migrate an example of it with "
            "--include transformers, or plan another model with --examples."
        )
    if cls.main_input_name != "input_ids":
        raise InputError(f"{cls.__name__} does not take tokens. Give its inputs with --examples.")
    model = cls._from_config(cls.config_class.from_pretrained(config_file.parent))
    tokens = jnp.zeros((_TRACED_BATCH, request.sequence), jnp.int32)
    predicts_tokens = model.get_output_embeddings() and "labels" in inspect.signature(model.__call__).parameters
    return _Call(model, (tokens,), {"labels": tokens} if predicts_tokens else {})


def _descendants(cls: type) -> list[Any]:
    children: list[type] = cls.__subclasses__()
    return [descendant for child in children for descendant in (child, *_descendants(child))]


def _survey(call: _Call, request: SurveyRequest, notes: list[str]) -> Survey:
    support, model = importlib.import_module(SUPPORT_MODULE), call.model
    parameters = dict(model.named_parameters())
    if not parameters:
        raise InputError(f"{type(model).__name__} has no parameters. Choose another model with --example.")
    arguments = call.args, call.kwargs
    if request.dtype:
        arguments = jax.tree.map(lambda leaf: _cast(leaf, request.dtype), arguments)
        for parameter in parameters.values():
            parameter.set_value(_cast(parameter[...], request.dtype))
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array) and leaf.ndim]
    batch = max(len(arrays[0]), 1) if arrays else 1
    names = support.logical_axes(model)

    try:
        mesh_axes = {path: [support.MESH_AXES.get(name) for name in names.get(path, ())] for path in parameters}
        activations = trace_activations(model, arguments, mesh_axes)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        activations = Activations()
        notes = [*notes, "The model does not run under jit, so its activations are left out. It needs more memory."]

    def footprint(mesh: MeshSizes) -> Footprint:
        specs = support.partition_specs(model, jax.sharding.AbstractMesh(tuple(mesh.values()), tuple(mesh)))
        held = trainable = adapters = gathered = 0
        for path, parameter in parameters.items():
            split_over = jax.tree.leaves(tuple(specs.get(path, ())))
            parts, size = math.prod(mesh[axis] for axis in split_over), parameter.size * parameter.dtype.itemsize
            held += size // parts
            trainable += size // parts if isinstance(parameter, nnx.Param) else 0
            if parameter.ndim == 2 and "vocab" not in names.get(path, ()):
                adapters += request.lora_rank * sum(parameter.shape) * parameter.dtype.itemsize // parts
            if parts > 1:
                kept_split = (mesh[axis] for axis in split_over if axis != "fsdp" and axis in mesh_axes[path])
                gathered = max(gathered, size // math.prod(kept_split))
        buffers = sum(buffer.size * buffer.dtype.itemsize for buffer in model.buffers())
        forward, saved = activations.on(mesh.get("tensor", 1))
        return Footprint(held, trainable, adapters, buffers, gathered, forward / batch, saved / batch)

    count = sum(parameter.size for parameter in parameters.values())
    dtype = str(max(parameters.values(), key=lambda parameter: parameter.size).dtype)
    return Survey(type(model).__name__, count, dtype, batch, list(map(footprint, request.meshes)), notes)


def _cast(leaf: Any, dtype: str | None) -> Any:
    return leaf.astype(dtype) if isinstance(leaf, jax.Array) and is_float(leaf) else leaf
