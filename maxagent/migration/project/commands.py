"""Running a user's command in a copy of their source, where it may write, with its data left in place."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError
from maxagent.migration.project.tree import SourceTree

_BESIDE = re.compile(r"""["']\.\./([\w-]+)""")


@dataclass(frozen=True)
class Workplace:
    """`words` are the command's, with its paths leading into `root` where they can."""

    root: Path
    words: list[str]
    readable: tuple[Path, ...]


def workplace(tree: SourceTree, command: str, folder: Path, migrated: Path | None = None) -> Workplace:
    """With `migrated`, its Python files take the place of the original's."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"Cannot read --observe {command!r}: {error}. Quote it as you would for a shell.") from None
    if not words:
        raise InputError('--observe is empty. Give the command that runs your model, as in "python train.py".')
    root = _working_copy(tree, folder / (tree.package or "source"), migrated)
    readable = [] if tree.is_one_file else [tree.root]
    for index, word in enumerate(words):
        if (
            word
            and len(word) < 256
            and (path := Path(word).resolve()).exists()
            and not Path.home().is_relative_to(path)
        ):
            inside = root / path.relative_to(tree.root) if path.is_relative_to(tree.root) else None
            words[index] = str(inside if inside and inside.exists() else path if index else Path(word).absolute())
            readable.append(path)
    # Scripts often keep their data in "../data". Only a folder of that kind of name is shown to them.
    for name in {
        name for source in tree.sources.values() for name in _BESIDE.findall(source) if "data" in name.lower()
    }:
        if (data := tree.root.parent / name).is_dir() and not (folder / name).exists():
            (folder / name).symlink_to(data)
            readable.append(data.resolve())
    return Workplace(root, words, tuple(readable))


def _working_copy(tree: SourceTree, root: Path, migrated: Path | None) -> Path:
    files = dict.fromkeys((*tree.sources, *tree.other_files), tree.root)
    if migrated:
        files |= {file.relative_to(migrated).as_posix(): migrated for file in migrated.rglob("*.py")}
    for path, origin in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin / path, root / path)
        (root / path).chmod((origin / path).stat().st_mode | 0o600)
    for parent in [root, *(path for path in root.rglob("*") if path.is_dir())] if not tree.is_one_file else ():
        original = tree.root / parent.relative_to(root)
        for entry in original.iterdir() if original.is_dir() else ():  # Data stays where it is, read-only.
            if (parent / entry.name).exists():
                continue
            if entry.is_dir() and not any(not one.name.startswith(".") for one in entry.iterdir()):
                (parent / entry.name).mkdir()  # An empty folder is there to be written to.
            else:
                (parent / entry.name).symlink_to(entry)
    return root
