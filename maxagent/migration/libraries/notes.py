"""What a report says about libraries: those that were included, and those that should have been."""

import ast
import re
from collections.abc import Sequence

from maxagent.migration.libraries.licences import origin_file
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol import plumbing
from maxagent.migration.protocol.torch_names import short_torch_name
from maxagent.source_files import parse_source

_MODEL_LIBRARIES = ("transformers", "timm", "torchvision")
_NO_PART_OF_A_MODEL = re.compile(r"Tokenizer|Processor|Trainer|TrainingArguments")


def notes_on_libraries(tree: SourceTree, built_from: Sequence[str]) -> list[str]:
    """`built_from` are the libraries whose layers the examples built."""
    notes = [
        f"This code imports {name}, which is built on PyTorch. To migrate what it uses of it, pass --include {name}."
        for name in _libraries_to_include(tree, built_from)
    ]
    for name in tree.included.packages:
        if origin_file(name) in tree.included.notices:
            notes.append(f"The parts of {name} that this code reaches are in {name}_jax, with its licence.")
        else:
            notes.append(f"This code reaches nothing in {name} that is part of a model.")
    if tree.included.unreached:
        notes.append(f"No example reaches these, so they stay on PyTorch: {', '.join(tree.included.unreached)}.")
    return notes


def _libraries_to_include(tree: SourceTree, built_from: Sequence[str]) -> list[str]:
    """The libraries of models that the project imports or is built from, and that were not included."""
    sources = (source for source in tree.sources.values() if any(name in source for name in _MODEL_LIBRARIES))
    imported = {dotted for source in sources for dotted in _absolute_imports(source)}
    used = {dotted.partition(".")[0] for dotted in imported if _may_hold_layers(dotted)}
    return sorted({*used.intersection(_MODEL_LIBRARIES), *built_from} - {*tree.included.packages, tree.package})


def _absolute_imports(source: str) -> set[str]:
    """The dotted name of all that a file imports, other than by relative imports."""
    imported = set()
    for node in ast.walk(parse_source(source)):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    return imported


def _may_hold_layers(dotted: str) -> bool:
    if dotted.startswith("torchvision"):
        return (short_torch_name(dotted) or "").startswith(("torchvision.models", "torchvision.ops"))
    return not _NO_PART_OF_A_MODEL.search(dotted) and not plumbing.stays_in_the_library(dotted)
