"""The code in `OUT` as it was checked, which the store keeps beside the statuses."""

import contextlib
import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from maxagent.errors import InputError
from maxagent.migration.project.tree import SourceTree, neighbours
from maxagent.source_files import parse_source, read_source


def originals(tree: SourceTree) -> dict[str, str]:
    return tree.sources | tree.included.sources


def read(folder: Path, paths: Iterable[str]) -> dict[str, str]:
    """A file that is gone or unreadable counts as empty."""
    code = dict.fromkeys(paths, "")
    for path in code:
        with contextlib.suppress(InputError):
            code[path] = read_source(folder / path)
    return code


def read_edited(out: Path, tree: SourceTree, digests: Mapping[str, str]) -> dict[str, str]:
    """The migrated files, and those they import that the user has added or changed. `digests` are the manifest's."""
    code = read(out, originals(tree))
    pending = list(code)
    while pending:
        importer = pending.pop()
        imported = {path for path in _imports(out, importer, code[importer]) if path not in code}
        added = {path: text for path, text in read(out, imported).items() if digests.get(path) != _digest(text)}
        code |= added
        pending += added
    return code


def beside_originals(tree: SourceTree, code: Mapping[str, str], wanted: Collection[str]) -> dict[str, tuple[str, str]]:
    """Without the files that are as they were, unless they are `wanted`."""
    before = originals(tree)
    pairs = {path: (before.get(path, ""), text) for path, text in code.items()}
    return {path: (old, new) for path, (old, new) in pairs.items() if old != new or path in wanted}


def _imports(out: Path, path: str, source: str) -> Iterator[str]:
    with contextlib.suppress(SyntaxError):
        parsed = parse_source(source)
        for folder in Path(path).parents:
            yield from ((folder / found).as_posix() for found in neighbours(out / folder, parsed))


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()
