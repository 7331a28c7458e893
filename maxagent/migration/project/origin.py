"""Finding the source of a migrated folder, which may since have been cloned or moved, and noticing its changes."""

import json
from collections.abc import Iterator
from pathlib import Path

from maxagent.errors import InputError
from maxagent.migration.project.layout import PARITY_TESTS_FOLDER
from maxagent.migration.project.manifest import Manifest, digest_of
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.plumbing import migrated_name
from maxagent.migration.support_library import SINGLE_FILE, SUPPORT_MODULE

_MOST_FILES_NAMED = 5


def recorded_source(out: Path, manifest: Manifest) -> Path:
    """Where the source is if it kept its place beside `out`. Earlier releases recorded an absolute path."""
    return (out / manifest["source"]).resolve()


def find_source(out: Path, manifest: Manifest) -> Path:
    """The source in its recorded place, or else one of the same name and with the same files near `out`."""
    recorded = recorded_source(out, manifest)
    if recorded.exists():
        return recorded
    for place in _places_to_look(out, recorded):
        if place.exists() and not place.is_relative_to(out) and _has_the_files(place, manifest):
            return place
    raise InputError(f"{out} was migrated from {manifest['source']}, which is not there. Give its place with --source.")


def _places_to_look(out: Path, recorded: Path) -> Iterator[Path]:
    tails = [Path(*recorded.parts[start:]) for start in range(1, len(recorded.parts))]
    for folder in (*out.parents, Path.cwd()):
        yield from (folder / tail for tail in tails)


def _has_the_files(place: Path, manifest: Manifest) -> bool:
    if place.is_file():
        return place.name in manifest.get("files", ())
    files = project_files(manifest)
    return bool(files) and all((place / path).is_file() for path in files)


def project_files(manifest: Manifest) -> list[str]:
    """The Python files in the manifest that have an original in the source."""
    libraries = (f"{migrated_name(name)}/" for name in manifest.get("include", ()))
    added = (SINGLE_FILE, f"{SUPPORT_MODULE}/", EXAMPLES_FILE, f"{PARITY_TESTS_FOLDER}/", *libraries)
    return [path for path in manifest.get("files", ()) if path.endswith(".py") and not path.startswith(added)]


def require_related(tree: SourceTree, out: Path, manifest: Manifest) -> None:
    """Refuse a source of which `out` cannot be the migration."""
    if tree.root.is_relative_to(out):
        raise InputError(f"{tree.root} is migrated code. Give the PyTorch original with --source.")
    if (files := project_files(manifest)) and tree.sources.keys().isdisjoint(files):
        raise InputError(
            f"{tree.root} has none of the migrated files, such as {files[0]}. Give the original with --source."
        )


def source_digests(tree: SourceTree) -> dict[str, str]:
    """The digest of each Python file, whatever its line ends, which a checkout may change."""
    return {path: digest_of(source.replace("\r\n", "\n").encode()) for path, source in tree.sources.items()}


def whole_source_digest(tree: SourceTree) -> str:
    return digest_of(json.dumps(tree.sources, sort_keys=True).encode())


def notes_on_changes(tree: SourceTree, manifest: Manifest) -> list[str]:
    """Say so if the source is no longer what was migrated."""
    advice = "Run `maxagent migrate` again, which keeps your edits."
    if (earlier := manifest.get("source_files")) is None:
        is_same = manifest.get("source_digest") in (None, whole_source_digest(tree))
        return [] if is_same else [f"The source has changed since it was migrated. {advice}"]
    present = source_digests(tree)
    changed = sorted(path for path in earlier.keys() | present.keys() if earlier.get(path) != present.get(path))
    return [f"The source has changed since it was migrated: {some_of(changed)}. {advice}"] if changed else []


def some_of(paths: list[str]) -> str:
    """The first few paths, for a message."""
    more = len(paths) - _MOST_FILES_NAMED
    return ", ".join(paths[:_MOST_FILES_NAMED]) + (f" and {more} more" if more > 0 else "")
