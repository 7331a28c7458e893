"""Writing `OUT` without losing anything that the user, or a migration of something else, put there."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from maxagent.atomic_files import (
    STATE_FOLDER,
    NewFile,
    held_still,
    require_writable,
    update_folder,
)
from maxagent.errors import InputError
from maxagent.migration.output import parity_export
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.support_library import SINGLE_FILE, SUPPORT_MODULE

_MANIFEST = f"{STATE_FOLDER}/manifest.json"
_FORMAT = 1  # Keys have only been added, so every release reads it.
_PICKLING_OUTPUT = f"{STATE_FOLDER}/pickling_output"
_PICKLES_NOTE = (
    "Checkpoints are now safetensors. The code that was here wrote pickles. Those of state dicts still load. For "
    f"those of whole modules it is kept in {_PICKLING_OUTPUT}: load them there, and save the module's state_dict()."
)


def default_out(source: Path) -> Path:
    source = source.resolve()
    return source.with_name(f"{source.name if source.is_dir() else source.stem}_jax")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_manifest(out: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((out / _MANIFEST).read_text(encoding="utf-8"))
        is_newer = manifest["format"] > _FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if is_newer:
        raise InputError(f"{out} was written by a newer maxagent. Upgrade, or choose another folder with -o.")
    return dict(manifest)


class Destination:
    """A manifest remembers what was written, so that a later migration can tell its own files from the user's.

    `manifest` is that of the last migration into this folder, and is empty without one.
    """

    def __init__(self, out: Path, source: Path, tree: SourceTree, force: bool, spared: Path | None = None) -> None:
        """`spared` is never removed: the examples file, which an earlier migration may have written."""
        self.out, self._source, self._tree = out.resolve(), source.resolve(), tree
        self._force, self._spared = force, spared and spared.resolve()
        is_inside = self.out.is_relative_to(tree.root) and (not tree.is_one_file or self.out == tree.root)
        if is_inside or tree.root.is_relative_to(self.out):
            raise InputError(f"{out} overlaps the source, which is never changed. Choose a folder beside it with -o.")
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{out} is a file. Choose a folder with -o.")
        self.check([*tree.sources, *tree.unreadable, *tree.other_files])
        self._repairs_at_start = self.manifest.get("repairs", [])

    def check(self, paths: Iterable[str]) -> None:
        """Refuses now what `write` would refuse of these paths."""
        with self._errors_explained(), held_still(self.out):
            self._check(list(paths))

    def write(self, files: Mapping[str, bytes], **about: Any) -> None:
        """Files that an earlier migration of this source wrote, and this one does not, go unless they were edited."""
        with self._errors_explained():
            update_folder(self.out, lambda: self._changes(files, about))

    def support_in_use(self, paths: Iterable[str]) -> set[str]:
        """The names of the support library that are used by migrated files which stay, beside the new `paths`."""
        staying = (self.out / path for path in self._left_behind(set(paths)) if path.endswith(".py"))
        text = "\n".join(file.read_bytes().decode(errors="replace") for file in staying)
        return set(re.findall(r"support\.(\w+)", text))

    def notes(self) -> list[str]:
        notes = [_PICKLES_NOTE] if self._writes_pickles() else []
        if kept := self._place_for_single_file():
            notes.append(
                f"The support library is now the package {SUPPORT_MODULE}/, which would hide your {SINGLE_FILE}. "
                f"That file is kept as {kept}: carry your edits over from there."
            )
        if self.manifest and not self._earlier:
            notes.append(f"The files that were migrated from {self.manifest.get('source')} stay, and are now yours.")
        return notes

    @contextlib.contextmanager
    def _errors_explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"Cannot write {self.out}: {error.strerror}. Choose another folder with -o.") from None

    def _check(self, paths: list[str]) -> None:
        paths = [*paths, SINGLE_FILE]  # The package takes its place, so it is as good as overwritten.
        require_writable(self.out, [*paths, _MANIFEST])
        self.manifest = read_manifest(self.out) or {}
        self._earlier = self.manifest if self._is_same_source(self.manifest.get("source")) else {}
        if self._force:
            return
        if self.manifest and not self._earlier:
            raise InputError(
                f"{self.out} holds the migration of {self.manifest['source']}. Choose another folder with -o, or pass "
                "--force to overwrite its report, its parity tests and any file of the same name."
            )
        if edited := [path for path in paths if os.path.lexists(self.out / path) and not self._is_ours(path)]:
            more = f" and {len(edited) - 5} more" if len(edited) > 5 else ""
            raise InputError(
                f"{self.out} holds files that you wrote or edited: {', '.join(edited[:5])}{more}. "
                "Choose another folder with -o, or pass --force to overwrite them."
            )

    def _is_same_source(self, recorded: str | None) -> bool:
        """Also one that has moved, or has grown from a file to more of its folder."""
        if recorded is None or (earlier := Path(recorded)) == self._source:
            return True
        if earlier.parent == self._tree.root and earlier.name in self._tree.sources:
            return True
        if self.manifest.get("source_digest") == self._source_digest():
            return True
        has_moved = not earlier.exists() and earlier.name == self._source.name
        # Another project may lie in a folder of the same name, so every file of the earlier one must still be there.
        written = (path for path in self.manifest.get("files", ()) if path.endswith(".py"))
        ours = (SINGLE_FILE, f"{SUPPORT_MODULE}/", EXAMPLES_FILE, f"{parity_export.FOLDER}/", *self._library_folders())
        return has_moved and all(path in self._tree.sources or path.startswith(ours) for path in written)

    def _library_folders(self) -> list[str]:
        return [f"{name}_jax/" for name in self.manifest.get("include", ())]

    def _source_digest(self) -> str:
        return _digest(json.dumps(self._tree.sources, sort_keys=True).encode())

    def _is_plain_file(self, path: str) -> bool:
        file = self.out / path
        return file.resolve() == file and file.is_relative_to(self.out) and file.is_file()

    def _is_ours(self, path: str) -> bool:
        written = self._earlier.get("files", {}).get(path)
        return bool(written) and self._is_plain_file(path) and _digest((self.out / path).read_bytes()) == written

    def _left_behind(self, paths: set[str]) -> list[str]:
        """What a migration wrote, this one does not, and must not be removed."""
        known = {*self.manifest.get("files", ()), *self.manifest.get("left_behind", ())} - paths - {SINGLE_FILE}
        return sorted(path for path in known if self._is_plain_file(path) and not self._is_ours(path))

    def _place_for_single_file(self) -> str | None:
        """Where to keep the single-file support library of an earlier release, unless it is absent or as written."""
        file = self.out / SINGLE_FILE
        if not file.is_file():
            return None
        digest = _digest(file.read_bytes())
        if digest == self.manifest.get("files", {}).get(SINGLE_FILE):
            return None
        return f"{STATE_FOLDER}/{SUPPORT_MODULE}_{digest[:8]}.py"

    def _writes_pickles(self) -> bool:
        support = self.out / SINGLE_FILE
        return support.is_file() and b"\nclass _Pickler(" in support.read_bytes()

    def _mode(self, path: str) -> int:
        original = self._tree.root / path
        return (original.stat().st_mode & 0o777) | 0o600 if original.is_file() else 0o666

    def _changes(self, files: Mapping[str, bytes], about: Mapping[str, Any]) -> dict[str, NewFile | None]:
        self._check(list(files))
        known_repairs = [*self._repairs_at_start, *about.get("repairs", ())]
        if any(repair not in known_repairs for repair in self.manifest.get("repairs", ())):
            raise InputError(f"Another migration has meanwhile put repairs in {self.out}. Migrate again to keep them.")
        stale = self._earlier.get("files", {}).keys() - files.keys()
        changes: dict[str, NewFile | None] = {
            path: None for path in stale if self._is_ours(path) and self.out / path != self._spared
        }
        changes |= {path: NewFile(content, self._mode(path)) for path, content in files.items()}
        changes[SINGLE_FILE] = None
        if kept := self._place_for_single_file():
            changes[kept] = NewFile((self.out / SINGLE_FILE).read_bytes())
        if self._writes_pickles():  # A pickle of a module opens only with the classes that wrote it.
            code = [path for path in self.manifest.get("files", ()) if self._is_plain_file(path)]
            changes |= {
                f"{_PICKLING_OUTPUT}/{path}": NewFile((self.out / path).read_bytes())
                for path in code
                if path.endswith(".py")
            }
        manifest = {
            "format": _FORMAT,
            "source": str(self._source),
            "source_digest": self._source_digest(),
            **about,
            "files": {path: _digest(content) for path, content in files.items()},
            "left_behind": self._left_behind(set(files)),
        }
        return changes | {_MANIFEST: NewFile(json.dumps(manifest, indent=1).encode())}
