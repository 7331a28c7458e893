"""A folder is all old or all new, wherever its update is stopped."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from maxagent.atomic_files import NewFile, held_still, update_folder, write_files
from maxagent.errors import InputError

MINE = {".git/HEAD": b"main", "pkg/notes.txt": b"mine"}
OLD = {"a.py": b"old", "gone.py": b"old", "pkg/b.py": b"old", ".maxagent/manifest.json": b"old"}
NEW = {
    "a.py": b"new",
    "pkg/b.py": b"new",
    "pkg/c.py": b"new",
    "deep/er/d.py": b"new",
    ".maxagent/manifest.json": b"new",
}
CHANGES = {"gone.py": None} | {path: NewFile(content) for path, content in NEW.items()}


def readable(folder):
    return {path: (folder / path).read_bytes() for path in OLD | NEW | MINE if (folder / path).exists()}


def everything(folder):
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def update_until(folder, last_step, stop):
    """In a child that sends itself the signal `stop` before that step. True if it finished first."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    steps = itertools.count()

    def count(event, arguments):
        if event.startswith(("os.", "open", "shutil.")) and next(steps) == last_step:
            signal.raise_signal(stop)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    sys.addaudithook(count)
    try:
        update_folder(folder, lambda: CHANGES)
    except KeyboardInterrupt:
        os._exit(1)
    os._exit(0)


def stop_at_every_step(parent):
    for stop, before in ((signal.SIGKILL, OLD | MINE), (signal.SIGINT, OLD | MINE), (signal.SIGKILL, {})):
        after, outcomes = (NEW | MINE if before else NEW), set()
        for step in range(500):
            shutil.rmtree(out := parent / "out", ignore_errors=True)
            write_files(out, before)
            has_finished = update_until(out, step, stop)
            found = readable(out)
            assert found in (before, after), step
            outcomes.add((has_finished, found == after))
            if stop == signal.SIGKILL:
                with held_still(out):
                    pass
            assert everything(out) == found, step
            if not before:
                update_folder(out, lambda: CHANGES)
            assert list(parent.iterdir()) == [out]
            if has_finished:
                break
        assert outcomes == {(False, False), (False, True), (True, True)}


def test_a_kill_or_ctrl_c_at_any_step_leaves_the_folder_whole(tmp_path):
    subprocess.run([sys.executable, __file__, tmp_path], check=True)  # A process with JAX's threads must not fork.


def test_the_folder_and_the_users_files_stay_the_same_ones(tmp_path, monkeypatch):
    write_files(out := tmp_path / "out", OLD | MINE)
    (tmp_path / "link").symlink_to(out)
    (out / "a.py").chmod(0o640)
    inodes = [path.stat().st_ino for path in (out, out / ".git/HEAD")]
    monkeypatch.chdir(out)
    update_folder(tmp_path / "link", lambda: CHANGES)
    assert everything(Path()) == NEW | MINE and (out / "a.py").stat().st_mode & 0o777 == 0o640
    assert inodes == [path.stat().st_ino for path in (out, out / ".git/HEAD")]


def test_nothing_is_written_through_a_link(tmp_path):
    write_files(tmp_path, {"theirs/b.py": b"theirs", "out/gone.py": b""})
    (tmp_path / "out/a.py").symlink_to("../theirs/b.py")
    (tmp_path / "out/pkg").symlink_to("../theirs")
    with pytest.raises(InputError, match="pkg is a link"):
        update_folder(tmp_path / "out", lambda: CHANGES)
    (tmp_path / "out/pkg").unlink()
    update_folder(tmp_path / "out", lambda: CHANGES)
    assert (everything(tmp_path / "out"), everything(tmp_path / "theirs")) == (NEW, {"b.py": b"theirs"})


def test_updates_at_once_take_turns(tmp_path):
    counter = tmp_path / "out/count"

    def add_one():
        update_folder(
            counter.parent, lambda: {"count": NewFile(b"+" + (counter.read_bytes() if counter.exists() else b""))}
        )

    threads = [threading.Thread(target=add_one) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert everything(tmp_path) == {"out/count": b"+" * 8}


def test_a_file_system_without_links_is_still_updated(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    write_files(tmp_path, OLD | MINE)
    monkeypatch.setattr(Path, "symlink_to", refuse)
    update_folder(tmp_path, lambda: CHANGES)
    assert everything(tmp_path) == NEW | MINE


if __name__ == "__main__":
    stop_at_every_step(Path(sys.argv[1]))
