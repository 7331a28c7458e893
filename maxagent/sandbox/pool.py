"""A private Ray cluster on loopback, or the user's. Ray only schedules: its tasks start confined children."""

import contextlib
import functools
import logging
import operator
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from maxagent.sandbox.environment import PACKAGE, clean_environment
from maxagent.sandbox.job import Outage
from maxagent.sandbox.scratch import scratch_folder
from maxagent.sandbox.watchdog import watching

Item = TypeVar("Item")
Result = TypeVar("Result")

_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes Ray bind 127.0.0.1 and not probe a public address for its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # The supervisor ends the child at fault; Ray's monitor would kill an innocent worker.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It answers SIGTERM with a native stack dump.
    "SPT_NOENV": "1",  # Or a process that sets its title erases the environment by which the watchdog knows it.
    # Other users of this machine can reach loopback too. Ray keeps the first token for the life of the process.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
_SMALLEST_OBJECT_STORE = 80 * 2**20


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class TaskLost(Exception):
    """Every worker that took a task died."""


class Pool:
    """Runs up to `slots` tasks at a time. Ray starts on entering the context and stops on leaving it.

    With an `address`, it joins that cluster instead, and has a slot for each of its CPUs.
    """

    def __init__(self, slots: int, address: str | None = None) -> None:
        self.slots, self._address = slots, address
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._address:
            self._join(self._address)
        else:
            self._start()
        return self

    def _join(self, address: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        if not ray.is_initialized():
            try:
                _require_listener(address)
                with _keeping_signals():
                    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise Outage(f"Cannot join a Ray cluster at {address} ({error}). Check it with `ray status`.") from None
            self._cleanup.callback(ray.shutdown)
        self.slots = max(1, int(ray.cluster_resources().get("CPU", 1)))

    def _start(self) -> None:
        with contextlib.ExitStack() as stack:
            # Ray's sockets live here and their paths must be short, which TMPDIR need not be.
            home = stack.enter_context(scratch_folder("/tmp"))
            stack.enter_context(watching(home))
            # Without this file Ray asks the cloud metadata servers where it runs, even with statistics off.
            (home / "ray_bootstrap_config.yaml").write_text("{}")
            environment = {**clean_environment(home), **_RAY_SETTINGS, "TMPDIR": tempfile.gettempdir()}
            if str(PACKAGE.parent) not in (roots := environment["PYTHONPATH"].split(os.pathsep)):
                # First, or the workers would run another maxagent that is installed.
                environment["PYTHONPATH"] = os.pathsep.join([str(PACKAGE.parent), *roots])
            with _environment(environment), _keeping_signals():
                import ray

                if not ray.is_initialized():
                    stack.callback(ray.shutdown)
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
            self._cleanup = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def map(
        self, function: Callable[[Item], Result], items: Sequence[Item], *, exclusive: bool = False
    ) -> Iterator[Result]:
        """Results in the order of `items`."""
        tasks = [self.submit(function, item, exclusive=exclusive) for item in items]
        return (task() for task in tasks)

    def submit(
        self,
        function: Callable[[Item], Result],
        item: Item,
        *,
        exclusive: bool = False,
        resources: Mapping[str, float] | None = None,
    ) -> Callable[[], Result]:
        """Calling what it returns waits for the result. Ray runs a task again if its worker or its node is lost.

        An `exclusive` task has the pool to itself, as timing needs. One that asks for `resources` takes no slot.
        """
        others = dict(resources or {})
        cpus = 0 if others else self.slots if exclusive else 1
        # Nothing is cancelled: Ray aborts if a cancel races with the task's end, and leaving the pool ends them all.
        task = self._remote.options(num_cpus=cpus, num_gpus=others.pop("GPU", 0), resources=others)
        return functools.partial(_result, task.remote(function, item))

    @functools.cached_property
    def _remote(self) -> Any:
        import ray

        return ray.remote(_call)

    def on_each_node(self, function: Callable[[], Result]) -> list[Result]:
        """What `function` returns on each node that has slots. It takes none of them."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        # Softly, so that the loss of a node does not fail the question.
        placements = [NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes]
        tasks = [self._remote.options(num_cpus=0, scheduling_strategy=placement) for placement in placements]
        return list(map(_result, [task.remote(operator.call, function) for task in tasks]))

    def whole_node(self, resource: str) -> dict[str, float]:
        """All that one node has of a resource, such as its TPUs, or nothing if no node has any."""
        import ray

        amounts = [
            node["Resources"][resource] for node in ray.nodes() if node["Alive"] and resource in node["Resources"]
        ]
        return {resource: min(amounts)} if amounts else {}


def _result(reference: Any) -> Any:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ImportError):
            raise Outage(f"A worker cannot start ({error.cause}). Install this maxagent on every node.") from None
        raise error.cause from None
    except ray.exceptions.WorkerCrashedError:
        raise TaskLost from None
    except ray.exceptions.RayError as error:
        raise Outage(f"Ray has failed ({type(error).__name__}). Go on with `maxagent evolve --resume`.") from None


def _require_listener(address: str) -> None:
    """Ray would go on trying for many minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError("give HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextlib.contextmanager
def _keeping_signals() -> Iterator[None]:
    """Ray puts in its own handler."""
    on_termination = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_termination)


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
