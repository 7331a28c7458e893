"""Running a user's command in a copy of their source, where it may write, with its data left in place."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError
from maxagent.migration.project.tree import SourceTree

_SIBLING_FOLDER = re.compile(r"""["']\.\./([\w-]+)""")  # As in "../data".
_LONGEST_PATH = 255


@dataclass(frozen=True)
class PreparedCommand:
    """A command that is ready to run in `root`, a copy of the source. Its child needs to read `readable`.

    `words` are the command's, with its paths leading into `root` where they can.
    """

    root: Path
    words: list[str]
    readable: tuple[Path, ...]


def prepare_command(tree: SourceTree, command: str, folder: Path, migrated: Path | None = None) -> PreparedCommand:
    """Copy the source into `folder`. With a `migrated` folder, its Python files take the place of the original's."""
    words = _split(command)
    root = folder / (tree.package or "source")
    _copy_code(tree, root, migrated)
    readable = []
    if not tree.is_one_file:
        _link_the_rest(tree, root)
        readable.append(tree.root)

    for index, word in enumerate(words):
        if (path := _path_named_by(word)) is None:
            continue
        readable.append(path)
        if path.is_relative_to(tree.root) and (copy := root / path.relative_to(tree.root)).exists():
            words[index] = str(copy)
        elif index == 0:  # Following the link of an interpreter would lead out of its virtual environment.
            words[index] = str(Path(word).absolute())
        else:
            words[index] = str(path)
    return PreparedCommand(root, words, (*readable, *_link_sibling_data(tree, folder)))


def portable_command(command: str, tree: SourceTree) -> str:
    """The command without its absolute paths into the source or to this Python, so that it also runs in a clone."""
    program, *arguments = _split(command)
    words = ["python" if program == sys.executable else program]
    words += [os.path.relpath(word, tree.root) if Path(word).is_relative_to(tree.root) else word for word in arguments]
    return command if words == [program, *arguments] else shlex.join(words)


def _split(command: str) -> list[str]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"Cannot read --observe {command!r}: {error}. Quote it as you would for a shell.") from None
    if not words:
        raise InputError('--observe is empty. Give the command that runs your model, as in "python train.py".')
    return words


def _path_named_by(word: str) -> Path | None:
    """The existing file or folder that a word names, unless showing it to the command would show the user's home."""
    if not word or len(word) > _LONGEST_PATH:
        return None
    path = Path(word).resolve()
    return path if path.exists() and not Path.home().is_relative_to(path) else None


def _copy_code(tree: SourceTree, root: Path, migrated: Path | None) -> None:
    origins = dict.fromkeys((*tree.sources, *tree.other_files), tree.root)
    if migrated:
        origins |= {file.relative_to(migrated).as_posix(): migrated for file in migrated.rglob("*.py")}
    for path, origin in origins.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin / path, root / path)
        (root / path).chmod((origin / path).stat().st_mode | 0o600)


def _link_the_rest(tree: SourceTree, root: Path) -> None:
    """What was not copied, such as data, stays where it is and is read through links."""
    for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
        original_folder = tree.root / folder.relative_to(root)
        if not original_folder.is_dir():
            continue
        for original in original_folder.iterdir():
            copy = folder / original.name
            if copy.exists():
                continue
            if original.is_dir() and all(entry.name.startswith(".") for entry in original.iterdir()):
                copy.mkdir()  # An empty folder is there to be written to.
            else:
                copy.symlink_to(original)


def _link_sibling_data(tree: SourceTree, folder: Path) -> list[Path]:
    """Scripts often keep their data in "../data". Link the folders with such a name that the source mentions."""
    mentioned = {name for source in tree.sources.values() for name in _SIBLING_FOLDER.findall(source)}
    linked = []
    for name in mentioned:
        data = tree.root.parent / name
        if "data" in name.lower() and data.is_dir() and not (folder / name).exists():
            (folder / name).symlink_to(data)
            linked.append(data.resolve())
    return linked
