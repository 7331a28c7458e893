"""The rewritten project, as the files that go into `OUT`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from maxagent.migration import notebooks, support_library
from maxagent.migration.examples.recording import Examples, Recording
from maxagent.migration.project.dependencies import PYPROJECT_FILE, PYTORCH_PACKAGES, with_requirements
from maxagent.migration.project.edits import Edits
from maxagent.migration.project.layout import require_free_names
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.axes import AxesTable
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.cuts import without_cuts
from maxagent.migration.rewrite import Rewritten, rewrite_project
from maxagent.migration.syntax import support_alias
from maxagent.source_files import encode_like, encode_source
from maxagent.tested_versions import REQUIREMENTS_FILE, requirements_text

_AXES_FILE = f"{support_library.SUPPORT_MODULE}/axes.py"
# Each package, and the sign in the code that it is needed.
_OPTIONAL_REQUIREMENTS = {
    "einops": r"^\s*(import|from) einops\b",
    "huggingface_hub": r"^class PreTrainedModel|^def load_timm_weights",
    "optax": "^import optax",
    "transformers": r"^\s*(import|from) transformers\b",
    "torch": "^class _Deferred",
    "torchvision": "^torchvision = ",
}


@dataclass(frozen=True)
class TranslatedProject:
    """What the rules made of a project, and the content of each of its `files` by its path in `OUT`."""

    rewritten: Rewritten
    files: dict[str, bytes]

    @property
    def jax_examples(self) -> str | None:
        """The examples file in JAX, if there is one."""
        return self.rewritten.sources.get(EXAMPLES_FILE)

    @property
    def support_names(self) -> set[str]:
        """The names of the support library that its code uses."""
        return set().union(*self.rewritten.support_names.values())

    def with_sources(self, changed: Mapping[str, str]) -> "TranslatedProject":
        """Replace the source of some files. The support library grows by whatever the new sources use."""
        if not changed:
            return self
        files, support_names = dict(self.files), dict(self.rewritten.support_names)
        for path, source in changed.items():
            newly_used = re.findall(rf"\b{support_alias(source)}\.(\w+)", source)
            support_names[path] = {*support_names.get(path, ()), *newly_used}
            files[path] = _written_like(path, files[path], source)
        rewritten = replace(self.rewritten, sources=self.rewritten.sources | dict(changed), support_names=support_names)
        return TranslatedProject(rewritten, files).with_support()

    def with_support(
        self, more_names: Iterable[str] = (), logical_axes: AxesTable | None = None
    ) -> "TranslatedProject":
        """Cut the support library afresh, for this code and for other code in `OUT` that uses `more_names`."""
        support = support_library.support_files({*self.support_names, *more_names}, logical_axes)
        return replace(self, files=self.files | {path: source.encode() for path, source in support.items()})

    def files_to_check(self, edits: Edits) -> dict[str, bytes]:
        """The files as they will be in `OUT`, with the user's edits."""
        if not edits.changed:
            return self.files
        files = self.with_support(edits.support_names).files
        # The table of axes is inferred from the check itself, so an edit has nothing to be merged into yet.
        mergeable = {path: content for path, content in files.items() if path != _AXES_FILE}
        return edits.imported | files | edits.merge(mergeable).files


def translate(tree: SourceTree, examples: Examples | None, recording: Recording) -> TranslatedProject:
    """Rewrite a project by rules. Its examples are rewritten with it, to build the same models on the JAX side."""
    sources = dict(tree.sources)
    if examples:
        sources[EXAMPLES_FILE] = examples.source
    sources |= tree.included.relinked | tree.included.sources
    rewritten = rewrite_project(sources, recording.observations, tree.package)
    rewritten.sources = {path: without_cuts(text) for path, text in rewritten.sources.items()}

    additions = _additions(rewritten, examples)
    require_free_names(tree, additions)
    files = additions | _library_files(tree, rewritten) | _project_files(tree, rewritten)
    if PYPROJECT_FILE in files:
        code = (text for path, text in (sources | rewritten.sources).items() if path != EXAMPLES_FILE)
        files[PYPROJECT_FILE] = _pyproject(files[PYPROJECT_FILE], additions[REQUIREMENTS_FILE], code)
    return TranslatedProject(rewritten, files)


def _project_files(tree: SourceTree, rewritten: Rewritten) -> dict[str, bytes]:
    """Each file keeps its encoding and line ends, and one that the rules did not change keeps every byte."""
    files = {}
    for path in (*tree.sources, *tree.unreadable, *tree.other_files):
        try:
            original = (tree.root / path).read_bytes()
        except OSError:
            continue
        new_source = rewritten.sources.get(path)
        if new_source is None or new_source == tree.sources.get(path):
            files[path] = original
        else:
            files[path] = _written_like(path, original, new_source)
    return files


def _written_like(path: str, original: bytes, source: str) -> bytes:
    return notebooks.with_script(original, source) if path.endswith(notebooks.SUFFIX) else encode_like(original, source)


def _pyproject(original: bytes, requirements: bytes, sources: Iterable[str]) -> bytes:
    """PyTorch's packages go, unless the migrated code still imports them, as for loading data."""
    needed, code = requirements.decode().split(), "\n".join(sources)
    imported = set(re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE))
    unused = set(PYTORCH_PACKAGES) - imported - set(needed)
    text = original.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    changed = with_requirements(text, needed, unused)
    return original if changed == text else encode_like(original, changed)


def _library_files(tree: SourceTree, rewritten: Rewritten) -> dict[str, bytes]:
    """The excerpts of the included libraries, with their licences."""
    files = dict(tree.included.notices)
    for path, excerpt in tree.included.sources.items():
        files[path] = encode_source(rewritten.sources.get(path, without_cuts(excerpt)))
    return files


def _additions(rewritten: Rewritten, examples: Examples | None) -> dict[str, bytes]:
    """The files that have no original: the support library, the requirements, and the examples that were found."""
    support = support_library.support_files(name for names in rewritten.support_names.values() for name in names)
    additions = {
        **support,
        REQUIREMENTS_FILE: _requirements([*support.values(), *rewritten.sources.values()]),
    }
    if examples and not examples.is_users:
        additions[EXAMPLES_FILE] = examples.source
    return {path: encode_source(text) for path, text in additions.items()}


def _requirements(sources: Iterable[str]) -> str:
    code = "\n".join(sources)
    optional = [name for name, sign in _OPTIONAL_REQUIREMENTS.items() if re.search(sign, code, re.MULTILINE)]
    return requirements_text([*optional, "flax", "jax", "jaxlib", "numpy", "safetensors"])
