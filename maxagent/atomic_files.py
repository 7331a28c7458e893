"""Changing a file, or many files of a folder, in one step that a kill cannot leave half done.

The folder is never replaced: it may be a mount point or a shell's working directory, and it holds the user's own
files. Instead, each path that will change first becomes a link through `current`, which points at copies of the old
files. One rename points `current` at the new files, and the links then give way to the files themselves. So the
folder reads as all old or all new at every moment, and the next update clears away any links that a kill left.
"""

import contextlib
import errno
import fcntl
import glob
import json
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from maxagent.errors import InputError

STATE_FOLDER = ".maxagent"

_UPDATE = f"{STATE_FOLDER}/update"
_PLAN = "plan.json"
_NO_LINKS_HERE = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


@dataclass(frozen=True)
class NewFile:
    """A file to write.

    `mode` is narrowed by the umask. A file that is replaced keeps its own mode, and gains only the executable bits.
    """

    content: bytes
    mode: int = 0o666


Changes = Mapping[str, NewFile | None]  # By relative path. None removes a file.


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yield a path to write. It then takes the place of `file`, or of the link of that name."""
    partial = file.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        if file.is_file() and not file.is_symlink():
            shutil.copymode(file, partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def _linked_parent(folder: Path, path: str) -> Path | None:
    """The link between `folder` and its file `path`, if there is one."""
    return next((folder / parent for parent in Path(path).parents[:-1] if (folder / parent).is_symlink()), None)


def require_writable(folder: Path, paths: Iterable[str]) -> None:
    """Raise `InputError` if no update could write these paths, even one that may overwrite."""
    for path in (f"{_UPDATE}/{_PLAN}", *paths):
        if link := _linked_parent(folder, path):
            raise InputError(f"{link} is a link, and nothing is written through one. Remove it, or use another folder.")
        file = folder / path
        holder = next(parent for parent in file.parents if os.path.lexists(parent))
        if not holder.is_dir():
            raise InputError(f"{holder} is a file, where a folder is needed. Move it, or use another folder.")
        if not os.access(holder, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write in {holder}. Make it writable, or use another folder.")
        if file.is_dir() and not file.is_symlink():
            raise InputError(f"{file} is a folder, where a file is needed. Move it, or use another folder.")


def update_folder(folder: Path, plan: Callable[[], Changes]) -> None:
    """Make all the changes that `plan` returns, or none.

    `plan` is called while no other update can run, so what it finds in `folder` stays true.
    """
    folder = folder.resolve()
    while not folder.exists():
        if _create(folder, plan()):
            return
    with held_still(folder):
        changes = plan()
        require_writable(folder, changes)
        changes = {path: new for path, new in changes.items() if _differs(folder / path, new)}
        try:
            _switch(folder, changes)
            _settle(folder)
        except BaseException:  # Ctrl-C may also come while it settles.
            _settle(folder)
            raise


@contextlib.contextmanager
def held_still(folder: Path) -> Iterator[None]:
    """Wait for any update of `folder`, clear up after one that was killed, and keep others out."""
    if not folder.is_dir():
        yield
        return
    with _locked(folder):
        require_writable(folder, ())
        _settle(folder)
        yield


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files one by one, for scratch space that need not survive a kill."""
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


@contextlib.contextmanager
def _locked(folder: Path, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(handle, operation)
        yield
    finally:
        os.close(handle)


def _create(folder: Path, changes: Changes) -> bool:
    """Make a new folder under another name, and rename it. Return False if another process got in the way."""
    require_writable(folder, changes)
    prefix = f".{folder.name[:100]}.partial-"
    for abandoned in folder.parent.glob(glob.escape(prefix) + "[0-9a-f]" * 16):
        with contextlib.suppress(OSError), _locked(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(abandoned)
    partial = folder.with_name(prefix + secrets.token_hex(8))
    partial.mkdir(parents=True)
    try:
        with _locked(partial):
            partial.stat()  # Before it was locked, it may have been taken for abandoned.
            _stage(partial, changes, folder)
            partial.rename(folder)
    except OSError:
        if partial.exists() and not folder.exists():
            raise
        return False
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return True


def _differs(file: Path, new: NewFile | None) -> bool:
    if new is None:
        return os.path.lexists(file)
    if file.is_symlink() or not file.is_file():
        return True
    lacks_executable_bit = bool(new.mode & ~file.stat().st_mode & stat.S_IXUSR)
    return lacks_executable_bit or file.read_bytes() != new.content


def _stage(staging: Path, changes: Changes, folder: Path) -> None:
    """Write the new files under `staging`, each with the mode of the file in `folder` that it will replace."""
    for path, new in changes.items():
        if new is None:
            continue
        file, old = staging / path, folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(new.mode)
        file.write_bytes(new.content)
        if old.is_file() and not old.is_symlink():
            file.chmod(stat.S_IMODE(old.stat().st_mode) | (file.stat().st_mode & 0o111))


def _link_text(path: str) -> Path:
    """Where the link at `path` points during an update."""
    return Path("../" * path.count("/"), _UPDATE, "current", path)


def _is_our_link(folder: Path, path: str) -> bool:
    return (folder / path).is_symlink() and (folder / path).readlink() == _link_text(path)


def _switch(folder: Path, changes: Changes) -> None:
    """Make the folder read as changed, by the steps at the top of this file. `_settle` then removes the links."""
    update = folder / _UPDATE
    update.mkdir(parents=True)
    _stage(update / "new", changes, folder)
    paths = sorted(changes)
    new_folders = {str(parent) for path in paths for parent in Path(path).parents if not (folder / parent).exists()}
    with replacing(update / _PLAN) as partial:
        partial.write_text(json.dumps({"paths": paths, "new_folders": sorted(new_folders)}))
    for path in sorted(new_folders):
        (folder / path).mkdir()
    try:
        (update / "current").symlink_to("old")
    except OSError as error:
        if error.errno not in _NO_LINKS_HERE:
            raise
        _move_one_by_one(update / "new", folder, paths)  # As on exFAT, and in some mounted buckets.
        return
    for path in paths:
        present, copy = folder / path, update / "old" / path
        copy.parent.mkdir(parents=True, exist_ok=True)
        if present.is_symlink():
            copy.symlink_to(present.parent / present.readlink())
        elif present.exists():
            shutil.copy2(present, copy)
    for path in paths:
        _replace_with_link(folder / path, _link_text(path), update)
    _replace_with_link(update / "current", Path("new"), update)  # This is the moment at which the folder changes.


def _replace_with_link(path: Path, text: Path, scratch: Path) -> None:
    (scratch / "link").symlink_to(text)
    (scratch / "link").replace(path)


def _move_one_by_one(staging: Path, folder: Path, paths: Iterable[str]) -> None:
    for path in paths:
        if os.path.lexists(staging / path):
            (staging / path).replace(folder / path)
        else:
            (folder / path).unlink()


def _settle(folder: Path) -> None:
    """Replace each link of an update by the file that it shows, and remove the update's own files.

    Nothing that a reader sees changes, and so an edit that was made since a kill is kept.
    """
    update = folder / _UPDATE
    if not update.exists():
        return
    if (update / _PLAN).exists():
        plan = json.loads((update / _PLAN).read_text())
        _move_one_by_one(update / "current", folder, [path for path in plan["paths"] if _is_our_link(folder, path)])
        for path in reversed(plan["new_folders"]):
            with contextlib.suppress(OSError):  # It is empty only if the update never took effect.
                (folder / path).rmdir()
    shutil.rmtree(update)
    if not any(update.parent.iterdir()):
        update.parent.rmdir()
