"""Writing `OUT` without losing anything that the user, or a migration of something else, put there."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from maxagent.atomic_files import STATE_FOLDER, NewFile, held_still, require_writable, update_folder
from maxagent.errors import InputError
from maxagent.migration.project import checked_code
from maxagent.migration.project.edits import BASES_FOLDER, Edit, Edits, is_text, support_names_in
from maxagent.migration.project.layout import PARITY_TESTS_FOLDER, report_path, require_free_names
from maxagent.migration.project.manifest import (
    MANIFEST_FILE,
    MANIFEST_FORMAT,
    Manifest,
    Recipe,
    digest_of,
    read_manifest,
)
from maxagent.migration.project.origin import (
    project_files,
    recorded_source,
    some_of,
    source_digests,
    whole_source_digest,
)
from maxagent.migration.project.tree import SourceTree
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.support_library import SINGLE_FILE, SUPPORT_MODULE, support_files
from maxagent.tested_versions import REQUIREMENTS_FILE

_PICKLING_OUTPUT = f"{STATE_FOLDER}/pickling_output"
_PICKLES_NOTE = (
    "Checkpoints are now safetensors. The code that was here wrote pickles. Those of state dicts still load. For "
    f"those of whole modules it is kept in {_PICKLING_OUTPUT}: load them there, and save the module's state_dict()."
)


def default_out(source: Path) -> Path:
    """The folder beside the source, with `_jax` after its name."""
    source = source.resolve()
    return source.with_name(f"{source.name if source.is_dir() else source.stem}_jax")


class Destination:
    """The folder `OUT`. Its manifest lets a migration tell the files that it wrote earlier from the user's.

    `manifest` is that of the last migration into the folder, and is empty without one. Every check reads it afresh,
    since another migration may write the folder meanwhile.
    """

    def __init__(
        self, out: Path, source: Path, tree: SourceTree, force: bool, examples_file: Path | None = None
    ) -> None:
        """The `examples_file` in use is never removed, even if an earlier migration wrote it."""
        self.out = out.resolve()
        self.manifest: Manifest = {}
        self._source = source.resolve()
        self._tree = tree
        self._force = force
        self._examples_file = examples_file.resolve() if examples_file else None
        self._holds_another_source = False

        # A lone file's root is just the folder that it lies in, so `out` may be further down.
        is_inside_the_source = self.out == tree.root if tree.is_one_file else self.out.is_relative_to(tree.root)
        if is_inside_the_source or tree.root.is_relative_to(self.out):
            raise InputError(f"{out} overlaps the source, which is never changed. Choose a folder beside it with -o.")
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{out} is a file. Choose a folder with -o.")
        self.check([*tree.sources, *tree.unreadable, *tree.other_files])
        self._repairs_at_start = self.manifest.get("repairs", [])

    def check(self, paths: Iterable[str]) -> None:
        """Refuse now what `write` would refuse of these paths."""
        with self._errors_explained(), held_still(self.out):
            self._check(list(paths))

    def check_additions(self, *, writes_examples: bool, writes_tests: bool) -> None:
        """Do the same for the files that the migration will add to the source's, as far as they are known by now."""
        paths = [*support_files(()), REQUIREMENTS_FILE, report_path(self._tree)]
        if writes_examples:
            paths.append(EXAMPLES_FILE)
        require_free_names(self._tree, paths)
        if writes_tests:
            paths.append(f"{PARITY_TESTS_FOLDER}/conftest.py")
            paths += [path for path in self.manifest.get("files", ()) if path.startswith(f"{PARITY_TESTS_FOLDER}/")]
        self.check(dict.fromkeys(paths))

    def edits(self) -> Edits:
        """The user's edits that `write` will merge."""
        written = self.manifest.get("files", {})
        changed = {path: edit for path in written if (edit := self._edit_of(path))}
        if not changed:
            return Edits()
        own = checked_code.read_edited(self.out, self._tree, written).keys() - written.keys()
        return Edits(changed, {path: (self.out / path).read_bytes() for path in own if self._is_plain_file(path)})

    def write(self, code: Mapping[str, bytes], generated: Mapping[str, bytes], recipe: Recipe) -> None:
        """Write the files and a manifest. Edits to `code` are merged, and those to `generated` files refused.

        What only an earlier migration of this source wrote goes, unless it was edited.
        """
        with self._errors_explained():
            update_folder(self.out, lambda: self._changes(code, generated, recipe))

    def support_in_use(self, new_paths: Iterable[str]) -> set[str]:
        """The names of the support library that are used by the migrated files which stay beside the new ones."""
        staying = (self.out / path for path in self._left_behind(set(new_paths)) if path.endswith(".py"))
        return support_names_in(file.read_bytes() for file in staying) | self.edits().support_names

    def notes(self) -> list[str]:
        """What the report should say about the files that were here before."""
        notes = [_PICKLES_NOTE] if self._holds_code_that_pickles() else []
        if kept := self._place_for_single_file():
            notes.append(
                f"The support library is now the package {SUPPORT_MODULE}/, which would hide your {SINGLE_FILE}. "
                f"That file is kept as {kept}: carry your edits over from there."
            )
        if self._holds_another_source:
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
        require_writable(self.out, [*paths, MANIFEST_FILE])
        self.manifest = read_manifest(self.out) or {}
        self._holds_another_source = not self._is_manifest_of_this_source()
        if self._force:
            return
        if self._holds_another_source:
            raise InputError(
                f"{self.out} holds the migration of {self.manifest['source']}. Choose another folder with -o, or pass "
                "--force to overwrite its report, its parity tests and any file of the same name."
            )
        others = [path for path in paths if os.path.lexists(self.out / path) and not self._is_ours(path)]
        if unmergeable := [path for path in others if not self._edit_of(path)]:
            raise InputError(
                f"{self.out} holds files that you wrote or edited: {some_of(unmergeable)}. "
                "Choose another folder with -o, or pass --force to overwrite them."
            )

    def _is_manifest_of_this_source(self) -> bool:
        """A source counts as the same also if it has moved, or has grown from one file to more of its folder."""
        if "source" not in self.manifest:
            return True
        earlier = recorded_source(self.out, self.manifest)
        has_grown = earlier.parent == self._tree.root and earlier.name in self._tree.sources
        if (
            earlier == self._source
            or has_grown
            or self.manifest.get("source_digest") == whole_source_digest(self._tree)
        ):
            return True
        may_have_moved = not earlier.exists() and earlier.name == self._source.name
        # Another project may lie in a folder of the same name, so every file of the earlier one must still be there.
        return may_have_moved and all(path in self._tree.sources for path in project_files(self.manifest))

    def _is_plain_file(self, path: str) -> bool:
        """Whether it is a file in `OUT` that no link leads to."""
        file = self.out / path
        return file.resolve() == file and file.is_relative_to(self.out) and file.is_file()

    def _is_ours(self, path: str) -> bool:
        """Whether a migration of this source wrote it, and it is still as it was written."""
        written_digest = self.manifest.get("files", {}).get(path)
        if self._holds_another_source or not written_digest or not self._is_plain_file(path):
            return False
        return digest_of((self.out / path).read_bytes()) == written_digest

    def _edit_of(self, path: str) -> Edit | None:
        """The user's edit to a file, if there is one and a copy shows what it was made to."""
        digest = self.manifest.get("files", {}).get(path)
        base = f"{BASES_FOLDER}/{digest}"
        if self._force or self._is_ours(path) or not (self._is_plain_file(path) and self._is_plain_file(base)):
            return None
        return Edit((self.out / base).read_bytes(), (self.out / path).read_bytes())

    def _left_behind(self, new_paths: set[str]) -> list[str]:
        """What an earlier migration wrote, this one does not write, and must not be removed."""
        earlier = {*self.manifest.get("files", ()), *self.manifest.get("left_behind", ())} - new_paths - {SINGLE_FILE}
        return sorted(path for path in earlier if self._is_plain_file(path) and not self._is_ours(path))

    def _place_for_single_file(self) -> str | None:
        """Where to keep the single-file support library of an earlier release, unless it is absent or as written."""
        file = self.out / SINGLE_FILE
        if not file.is_file():
            return None
        digest = digest_of(file.read_bytes())
        if digest == self.manifest.get("files", {}).get(SINGLE_FILE):
            return None
        return f"{STATE_FOLDER}/{SUPPORT_MODULE}_{digest[:8]}.py"

    def _holds_code_that_pickles(self) -> bool:
        """Whether the support library here is of a release that saved checkpoints as pickles."""
        support = self.out / SINGLE_FILE
        return support.is_file() and b"\nclass _Pickler(" in support.read_bytes()

    def _mode(self, path: str) -> int:
        """A file keeps its original's permissions, so that scripts stay executable."""
        original = self._tree.root / path
        return (original.stat().st_mode & 0o777) | 0o600 if original.is_file() else 0o666

    def _base_changes(self, code: Mapping[str, bytes]) -> dict[str, NewFile | None]:
        """Keep a copy of each file whose edits can be merged, and of no other."""
        earlier = (f"{BASES_FOLDER}/{digest}" for digest in self.manifest.get("files", {}).values())
        mergeable = (content for path, content in code.items() if path != EXAMPLES_FILE and is_text(content))
        copies = {f"{BASES_FOLDER}/{digest_of(content)}": NewFile(content) for content in mergeable}
        return dict.fromkeys(filter(self._is_plain_file, earlier)) | copies

    def _changes(
        self, code: Mapping[str, bytes], generated: Mapping[str, bytes], recipe: Recipe
    ) -> dict[str, NewFile | None]:
        """Each file to write, and None for each to remove. The folder is locked meanwhile."""
        files = {**generated, **code}
        self._check(list(files))
        known_repairs = [*self._repairs_at_start, *recipe["repairs"]]
        if any(repair not in known_repairs for repair in self.manifest.get("repairs", ())):
            raise InputError(f"Another migration has meanwhile put repairs in {self.out}. Migrate again to keep them.")

        changes = self._base_changes(code)
        for path in self.manifest.get("files", {}).keys() - files.keys():
            if self._is_ours(path) and self.out / path != self._examples_file:
                changes[path] = None
        merged = files | self.edits().merge(files).files
        changes |= {path: NewFile(content, self._mode(path)) for path, content in merged.items()}
        changes[SINGLE_FILE] = None
        if kept := self._place_for_single_file():
            changes[kept] = NewFile((self.out / SINGLE_FILE).read_bytes())
        if self._holds_code_that_pickles():  # A pickle of a module opens only with the classes that wrote it.
            for path in self.manifest.get("files", ()):
                if path.endswith(".py") and self._is_plain_file(path):
                    changes[f"{_PICKLING_OUTPUT}/{path}"] = NewFile((self.out / path).read_bytes())

        manifest: Manifest = {
            "format": MANIFEST_FORMAT,
            "source": os.path.relpath(self._source, self.out),
            "source_files": source_digests(self._tree),
            "source_digest": whole_source_digest(self._tree),
            **recipe,
            "files": {path: digest_of(content) for path, content in files.items()},
            "left_behind": self._left_behind(set(files)),
        }
        changes[MANIFEST_FILE] = NewFile(json.dumps(manifest, indent=1).encode())
        return changes
