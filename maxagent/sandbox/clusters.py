"""Starting a private Ray cluster on loopback, or joining the user's."""

import contextlib
import importlib
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from unittest import mock

from maxagent.errors import Outage
from maxagent.sandbox.environment import PACKAGE, clean_environment
from maxagent.sandbox.scratch import scratch_folder
from maxagent.sandbox.watchdog import watching

_RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what makes Ray bind 127.0.0.1 and not probe a public address for its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # The supervisor ends the child at fault; Ray's monitor would kill an innocent worker.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # It answers SIGTERM with a native stack dump.
    "SPT_NOENV": "1",  # Or a process that sets its title erases the environment by which the watchdog knows it.
    # Other users of this machine can reach loopback too.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
_SMALLEST_OBJECT_STORE = 80 * 2**20
_UNUSED_DAEMONS = "start_monitor", "start_log_monitor", "start_api_server"


@contextlib.contextmanager
def private_cluster(cpus: int) -> Iterator[None]:
    """Run Ray on this machine, unless the user's program has already started it."""
    with contextlib.ExitStack() as stack:
        # Ray's sockets live here and their paths must be short, which TMPDIR need not be.
        home = stack.enter_context(scratch_folder("/tmp"))
        stack.enter_context(watching(home))
        # Without this file Ray asks the cloud metadata servers where it runs, even with statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        with _environment(_ray_environment(home)), _keeping_signals():
            import ray

            if not ray.is_initialized():
                stack.callback(_reload_ray_settings)
                stack.callback(ray.shutdown)
                _reload_ray_settings()
                with _without_unused_daemons():
                    ray.init(
                        address="local",
                        num_cpus=cpus,
                        num_gpus=0,
                        resources={"TPU": 0},
                        object_store_memory=_SMALLEST_OBJECT_STORE,
                        include_dashboard=False,
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        _temp_dir=str(home),
                    )
        yield


@contextlib.contextmanager
def joined_cluster(address: str) -> Iterator[int]:
    """Connect to the cluster at `address`, and yield its number of CPUs."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            _reload_ray_settings()
            try:
                _require_listener(address)
                with _keeping_signals():
                    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
                raise Outage(f"Cannot join a Ray cluster at {address} ({error}). Check it with `ray status`.") from None
            stack.callback(ray.shutdown)
        yield max(1, int(ray.cluster_resources().get("CPU", 1)))


@contextlib.contextmanager
def _without_unused_daemons() -> Iterator[None]:
    """A node that starts inside has no autoscaler, log forwarder or dashboard server, which each take a second.

    `ray.init` has no option for that: it starts them even if it is asked for no dashboard and no logs. In a release
    that names these methods otherwise, they start as usual.
    """
    from ray._private.node import Node

    with mock.patch.multiple(Node, create=True, **dict.fromkeys(_UNUSED_DAEMONS, mock.DEFAULT)):
        yield


def _ray_environment(home: Path) -> dict[str, str]:
    environment = {**clean_environment(home), **_RAY_SETTINGS, "TMPDIR": tempfile.gettempdir()}
    roots = environment["PYTHONPATH"].split(os.pathsep)
    if str(PACKAGE.parent) not in roots:
        # It goes first, or the workers would run another maxagent that is installed.
        environment["PYTHONPATH"] = os.pathsep.join([str(PACKAGE.parent), *roots])
    return environment


def _reload_ray_settings() -> None:
    """Ray reads these from the environment once, which may have been when the user's program imported it.

    It has no public way to read them again, which is why `tested_versions` holds it to one release.
    """
    from ray._private import ray_constants

    name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(name, not ray_constants.IS_WINDOWS_OR_OSX)
    native = importlib.import_module("ray._raylet")
    native.Config.initialize("")
    native.AuthenticationTokenLoader.instance().reset_cache()


def _require_listener(address: str) -> None:
    """Raise at once if nothing listens at the address. Ray would go on trying for many minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError("give HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextlib.contextmanager
def _keeping_signals() -> Iterator[None]:
    """Restore our handler of SIGTERM, which Ray replaces with its own."""
    on_termination = signal.getsignal(signal.SIGTERM)
    yield
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_termination)


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replace the environment for a while. Ray's daemons inherit whatever is set as they start, API keys included."""
    saved = dict(os.environ)
    os.environ.clear()
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)
