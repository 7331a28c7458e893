"""A private Ray cluster on loopback. Ray only schedules: its tasks are our code, which starts confined children."""

import contextlib
import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

from maxagent.sandbox.environment import PACKAGE, clean_environment

Item = TypeVar("Item")
Result = TypeVar("Result")

_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes Ray bind 127.0.0.1 and not probe a public address for its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # The supervisor ends the child at fault; Ray's monitor would kill an innocent worker.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It answers SIGTERM with a native stack dump.
    # Other users of this machine can reach loopback too. Ray keeps the first token for the life of the process.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
_SMALLEST_OBJECT_STORE = 80 * 2**20


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Runs up to `slots` tasks at a time. Ray starts on entering the context and stops on leaving it."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # Ray's sockets live here and their paths must be short, which TMPDIR need not be.
            home = Path(stack.enter_context(tempfile.TemporaryDirectory("", "ray-", "/tmp", True)))
            # Without this file Ray asks the cloud metadata servers where it runs, even with statistics off.
            (home / "ray_bootstrap_config.yaml").write_text("{}")
            environment = {**clean_environment(home), **_RAY_SETTINGS, "TMPDIR": tempfile.gettempdir()}
            environment["PYTHONPATH"] += os.pathsep + str(PACKAGE.parent)
            with _environment(environment):
                import ray

                if not ray.is_initialized():
                    stack.callback(ray.shutdown)
                    on_termination = signal.getsignal(signal.SIGTERM)
                    ray.init(
                        address="local",
                        num_cpus=self.slots,
                        num_gpus=0,
                        resources={"TPU": 0},
                        object_store_memory=_SMALLEST_OBJECT_STORE,
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        _temp_dir=str(home),
                    )
                    if threading.current_thread() is threading.main_thread():
                        signal.signal(signal.SIGTERM, on_termination)  # Ray has put in its own.
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], *, exclusive: bool = False
    ) -> Iterator[Result]:
        """Results in the order of `items`. An `exclusive` task has the pool to itself, as timing needs."""
        import ray

        task = ray.remote(num_cpus=self.slots if exclusive else 1)(_call)
        # Nothing is cancelled: Ray aborts if a cancel races with the task's end, and leaving the pool ends them all.
        return map(ray.get, [task.remote(function, item) for item in items])


def _call(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Ray's daemons and workers inherit whatever is set while they start, API keys included."""
    saved = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)
