"""The code in `OUT` as it was checked, which the store keeps beside the statuses."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path

from maxagent.errors import InputError
from maxagent.migration import notebooks
from maxagent.migration.project.manifest import digest_of
from maxagent.migration.project.tree import SourceTree, neighbours
from maxagent.migration.protocol.import_paths import SOURCE_FOLDER
from maxagent.source_files import parse_source


def originals(tree: SourceTree) -> dict[str, str]:
    """The PyTorch source of every migrated file, the libraries' excerpts included."""
    return tree.sources | tree.included.sources


def read(folder: Path, paths: Iterable[str]) -> dict[str, str]:
    """Read the files at these paths. One that is gone or unreadable counts as empty."""
    code = dict.fromkeys(paths, "")
    for path in code:
        with contextlib.suppress(InputError):
            code[path] = notebooks.read_code(folder / path)
    return code


def read_edited(out: Path, tree: SourceTree, digests: Mapping[str, str]) -> dict[str, str]:
    """Read the migrated files, and those they import that the user has added or changed.

    `digests` are the manifest's.
    """
    code = read(out, originals(tree))
    return with_imported(out, code, lambda path, text: digest_of(text.encode()) != digests.get(path))


def with_imported(out: Path, code: Mapping[str, str], is_wanted: Callable[[str, str], bool]) -> dict[str, str]:
    """The code, with the wanted files in `out` that it imports, directly or through others of them."""
    code, pending = dict(code), list(code)
    while pending:
        importer = pending.pop()
        imported = {path for path in _imports(out, importer, code[importer]) if path not in code}
        for path, text in read(out, imported).items():
            if is_wanted(path, text):
                code[path] = text
                pending.append(path)
    return code


def beside_originals(tree: SourceTree, code: Mapping[str, str], wanted: Collection[str]) -> dict[str, tuple[str, str]]:
    """Pair each file's original with its migrated code. Those that are the same are left out, unless `wanted`."""
    before = originals(tree)
    pairs = {path: (before.get(path, ""), text) for path, text in code.items()}
    return {path: (old, new) for path, (old, new) in pairs.items() if old != new or path in wanted}


def _imports(out: Path, path: str, source: str) -> Iterator[str]:
    """The files in `out` that a file may import, from its own folder or from any above it."""
    with contextlib.suppress(SyntaxError):
        parsed = parse_source(source)
        for folder in (*Path(path).parents, Path(SOURCE_FOLDER)):
            yield from ((folder / found).as_posix() for found in neighbours(out / folder, parsed))
