"""Building the migrated model."""

import importlib
import warnings
from typing import Any
from unittest import mock

from maxagent.errors import InputError
from maxagent.maxtext import fit
from maxagent.maxtext.protocol import Conversion, ConvertRequest, ExamineRequest, Misfit, Refusal
from maxagent.migration import EXAMPLES_FILE
from maxagent.migration.worker.public import ProjectImporter, extend_support

_NO_CONFIGURATION = (
    "maxagent reads a decoder's settings from a configuration of transformers, and this class has none. If it is "
    "built like Llama, load its weights into transformers' Llama, and migrate that with --include transformers"
)


def load_pretrained(request: ConvertRequest) -> Any:
    """The model in float32. Raises `InputError` unless the checkpoint has exactly the model's tensors."""
    importer = ProjectImporter(request.root, request.package)
    cls = getattr(importlib.import_module(request.module), request.class_name, None)
    if cls is None:
        causes = "; ".join(f"{path}: {error.message}" for path, error in importer.skipped.items())
        raise InputError(f"Cannot import {request.class_name} ({causes}). Fix that and run again.")
    if not hasattr(cls, "from_pretrained") or not hasattr(cls, "adapt_checkpoint"):
        raise InputError(f"{request.class_name} is no PreTrainedModel of transformers. Name one with --model.")
    stored: set[str] = set()
    adapt = cls.adapt_checkpoint

    def noting_keys(self: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        adapted = adapt(self, tensors)
        stored.update(adapted)
        return adapted

    # from_pretrained drops the tensors that it has no place for, and draws those that it lacks.
    with mock.patch.object(cls, "adapt_checkpoint", noting_keys), warnings.catch_warnings(action="ignore"):
        model = cls.from_pretrained(request.weights, dtype="float32")
    variables = model.state_dict()
    loaded = {id(variables[key]) for key in stored & variables.keys()}
    unmatched = [
        Misfit.of([key for key, variable in variables.items() if id(variable) not in loaded], "they lack"),
        Misfit.of(sorted(stored - variables.keys()), "the model has no"),
    ]
    if problems := "; ".join(f"{keys.reason} {keys.part}" for keys in unmatched if keys.part):
        raise InputError(f"The weights are not those of {request.class_name}: {problems}. Give that model's weights.")
    return model


def examine(request: ExamineRequest) -> Conversion | Refusal:
    """The misfits of the largest model that the examples build."""
    migration = request.migration
    importer = ProjectImporter(migration.root, migration.package)
    extend_support(migration.support)
    examples = importer.run_file(EXAMPLES_FILE, migration.examples).examples()
    models = [example[0] for example in examples if hasattr(example[0], "state_dict")]
    if not models:
        return Refusal("The migration's examples build no model. Migrate again with an example that does.")
    model = max(models, key=lambda model: sum(parameter.size for parameter in model.parameters()))
    name = type(model).__name__
    if hasattr(model, "adapt_checkpoint") and hasattr(model, "config"):
        return Refusal(f"{name} needs weights. Give --weights, a Hugging Face name or what save_pretrained wrote.")
    misfits = [*fit.foreign_parameters(fit.parameters_of(model)), Misfit(name, _NO_CONFIGURATION)]
    return Conversion(name, misfits=misfits)
