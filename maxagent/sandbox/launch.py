"""Starting a keeper: in a new interpreter, or forked from a server that has the job's slow imports behind it."""

import contextlib
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

from maxagent.sandbox import child, entries
from maxagent.sandbox.environment import IMPORT_THIS_MAXAGENT, clean_environment
from maxagent.sandbox.job import Job

_START_KEEPER = f"{IMPORT_THIS_MAXAGENT}; from maxagent.sandbox.child import main; main(sys.argv[1])"
_START_SERVER = f"{IMPORT_THIS_MAXAGENT}; from maxagent.sandbox.launch import serve; serve(sys.argv[1])"

_servers: dict[str, tuple[socket.socket, subprocess.Popen[bytes]]] = {}
_lock = threading.Lock()


@contextlib.contextmanager
def keeper_for(job: Job, preload: str | None, control: Path, log: IO[bytes]) -> Iterator[tuple[int, socket.socket]]:
    """Yields the keeper's process group, and a lifeline that reads as closed once it has ended.

    On leaving, the whole group is killed.
    """
    environment = {**clean_environment(job.scratch), **job.environment}
    with contextlib.ExitStack() as stack:
        lifeline, far_end = map(stack.enter_context, socket.socketpair())
        (control / "start.json").write_text(json.dumps([str(job.scratch), environment]))
        group = _forked(preload, control, far_end, log) if preload else None
        if group is None:
            command = [sys.executable, "-P", "-c", _START_KEEPER, str(control)]
            process = subprocess.Popen(
                command,
                cwd=job.scratch,
                env=environment,
                stdin=far_end.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            group = stack.enter_context(process).pid
        far_end.close()
        try:
            yield group, lifeline
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)


def _forked(preload: str, control: Path, far_end: socket.socket, log: IO[bytes]) -> int | None:
    """Fork a keeper from the server for `preload`, and return its process group.

    Returns None if the server has died. The job then starts cold, where a broken import is reported as usual.
    """
    environment = clean_environment(Path(os.devnull))
    key = repr((os.getpid(), preload, environment))
    with _lock:
        if key not in _servers:
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-c", _START_SERVER, preload]
                quiet = subprocess.DEVNULL
                server = subprocess.Popen(
                    command,
                    cwd="/",
                    env=environment,
                    stdin=theirs.fileno(),
                    stdout=quiet,
                    stderr=quiet,
                    start_new_session=True,
                )
            _servers[key] = ours, server
        # An interrupt between the question and its answer must not leave this channel in use.
        channel, server = _servers.pop(key)
        try:
            socket.send_fds(channel, [os.fsencode(control)], [far_end.fileno(), log.fileno()])
            group = int(channel.recv(32))
        except (OSError, ValueError):
            channel.close()
            return None
        _servers[key] = channel, server
        return group


def serve(preload: str) -> None:
    """Fork keepers until the owner is gone. It sees no request, so no child can find another's in its memory."""
    gc.disable()  # Imports make little garbage, and looking for it is a fifth of their time.
    entries.find(preload)()
    gc.freeze()  # Or each child's collector walks, and so copies, all that was imported.
    gc.enable()
    signal.signal(signal.SIGCHLD, _reap)
    channel = socket.socket(fileno=os.dup(0))
    while (request := socket.recv_fds(channel, 4096, 2))[0]:
        control, (lifeline, log) = os.fsdecode(request[0]), request[1]
        if os.fork() == 0:
            _become_keeper(control, channel, lifeline, log)
        os.close(lifeline)
        os.close(log)


def _reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _become_keeper(control: str, channel: socket.socket, lifeline: int, log: int) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        with channel:
            channel.sendall(str(os.getpid()).encode())
        for source, standard in ((lifeline, 0), (log, 1), (log, 2)):
            os.dup2(source, standard)
        os.close(lifeline)
        os.close(log)
        scratch, environment = json.loads(Path(control, "start.json").read_text())
        os.chdir(scratch)
        os.environ.update(environment)
        tempfile.tempdir = None
        child.main(control)
    finally:
        os._exit(1)
