"""Writing `OUT` without losing anything that the user put there."""

import hashlib
import io
import json
import tokenize
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maxagent.errors import InputError
from maxagent.migration.tree import SourceTree

STATE_FOLDER = ".maxagent"
_MANIFEST = f"{STATE_FOLDER}/manifest.json"
_FORMAT = 1


def default_out(source: Path) -> Path:
    source = source.resolve()
    return source.with_name(f"{source.name if source.is_dir() else source.stem}_jax")


def encode_like(original: bytes, text: str) -> bytes:
    """`text` with the encoding, byte-order mark and line ends of `original`."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(original).readline)
    return text.replace("\n", "\r\n" if b"\r\n" in original else "\n").encode(encoding)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_manifest(out: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((out / _MANIFEST).read_text(encoding="utf-8"))
        version = manifest["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    if version > _FORMAT:
        raise InputError(f"{out} was written by a newer maxagent. Upgrade, or choose another folder with -o.")
    return dict(manifest)


class Destination:
    """A manifest remembers what was written, so that a later migration can tell its own files from the user's."""

    def __init__(self, out: Path, tree: SourceTree, force: bool, spared: Path | None = None) -> None:
        """`spared` is never removed: the examples file, which an earlier migration may have written."""
        self.out, self._force, self._spared = out.resolve(), force, spared and spared.resolve()
        is_inside = self.out.is_relative_to(tree.root) and (not tree.is_one_file or self.out == tree.root)
        if is_inside or tree.root.is_relative_to(self.out):
            raise InputError(f"{out} overlaps the source, which is never changed. Choose a folder beside it with -o.")
        if self.out.exists() and not self.out.is_dir():
            raise InputError(f"{out} is a file. Choose a folder with -o.")
        self._written: dict[str, str] = (read_manifest(self.out) or {}).get("files", {})
        self._refuse_to_overwrite(dict.fromkeys([*tree.sources, *tree.other_files], b""))

    def _is_ours(self, path: str) -> bool:
        file = self.out / path
        return file.is_file() and not file.is_symlink() and _digest(file.read_bytes()) == self._written.get(path)

    def _refuse_to_overwrite(self, files: Mapping[str, bytes]) -> None:
        edited = [path for path in files if (self.out / path).exists() and not self._is_ours(path)]
        if edited and not self._force:
            listed = ", ".join(edited[:5]) + f" and {len(edited) - 5} more" * (len(edited) > 5)
            raise InputError(
                f"{self.out} holds files that you wrote or edited: {listed}. "
                "Choose another folder with -o, or pass --force to overwrite them."
            )

    def write(self, files: Mapping[str, bytes], **about: Any) -> None:
        """Files of an earlier migration that are not among `files` are removed, unless the user has edited them."""
        self._refuse_to_overwrite(files)
        try:
            for path in self._written.keys() - files.keys():
                file = (self.out / path).resolve()
                if file.is_relative_to(self.out) and file != self._spared and self._is_ours(path):
                    (self.out / path).unlink()
            for path, content in files.items():
                (self.out / path).parent.mkdir(parents=True, exist_ok=True)
                (self.out / path).unlink(missing_ok=True)  # Never write through a link.
                (self.out / path).write_bytes(content)
            self._written = {path: _digest(content) for path, content in files.items()}
            (self.out / STATE_FOLDER).mkdir(exist_ok=True)
            manifest = {"format": _FORMAT, **about, "files": self._written}
            (self.out / _MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
        except OSError as error:
            raise InputError(
                f"Cannot write {error.filename}: {error.strerror}. Choose another folder with -o."
            ) from None
