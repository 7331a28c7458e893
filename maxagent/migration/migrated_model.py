"""Opening a folder that `migrate` wrote, in order to run one of its models under JAX."""

from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError
from maxagent.migration import support_library
from maxagent.migration.examples.reading import read_examples
from maxagent.migration.project.manifest import read_manifest
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.plumbing import pointed_at_excerpts
from maxagent.migration.rewrite import rewrite_project


@dataclass(frozen=True)
class MigratedModel:
    """A migrated folder, with examples that build its models. `package` is the root's name, if the root is one.

    `examples` is an examples file in JAX, and `support` is what that needs of the support library. Messages call the
    file `examples_name`.
    """

    root: Path
    package: str | None
    examples: str
    support: str
    examples_name: str


def read_migrated_model(folder: str | Path, examples_file: str | Path | None = None) -> MigratedModel | None:
    """Open a folder with the PyTorch examples in a file, or with the migration's own. None if it holds no migration."""
    root = Path(folder).resolve()
    manifest = read_manifest(root)
    if manifest is None or not manifest.keys() >= {"source", "examples"}:
        return None
    if examples_file:
        source = read_examples(Path(examples_file)).source
    elif stored := manifest["examples"]:
        source = stored["source"]
    else:
        raise InputError(f"The migration in {folder} has no examples. Give one at a real size with --examples FILE.py.")

    rewritten = rewrite_project({EXAMPLES_FILE: pointed_at_excerpts(source, manifest.get("include", ()))}, {})
    if rewritten.failures:
        raise InputError(f"Cannot rewrite the examples for JAX: {rewritten.failures[EXAMPLES_FILE]}. Simplify them.")
    return MigratedModel(
        root=root,
        package=Path(manifest["source"]).name if (root / "__init__.py").exists() else None,
        examples=rewritten.sources[EXAMPLES_FILE],
        support=support_library.support_source(rewritten.support_names[EXAMPLES_FILE]),
        examples_name=str(examples_file or "the migration's examples"),
    )
