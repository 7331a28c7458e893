"""Real devices, played by a fake one: whose fault a failure is, which settings count, and whose turn it is."""

import errno
import fcntl
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import slow_device
from command import assert_refused, maxagent
from judging import needs_flydsl
from stores import WORKLOAD, add, start_run, timed

import maxagent as api
from maxagent.judge import find_target
from maxagent.judge.children import ChildRunner
from maxagent.judge.locks import locked
from maxagent.judge.targets.device import Device
from maxagent.judge.targets.nvidia import PresentNvidia
from maxagent.judge.targets.tpu import PresentTpu
from maxagent.kernels.hardware import Ceilings, chips
from maxagent.runs import Store
from maxagent.sandbox import Outage

RIGHT = "import jax\nworkload = lambda x, factor: jax.numpy.tanh(x) * factor\n"


@pytest.fixture
def estimated(device, tmp_path, monkeypatch):
    """The id of a candidate that awaits the device, whose peaks are known as those of a chip in the table are."""
    monkeypatch.setattr(Device, "ceilings", lambda *_: Ceilings(1e12, 1e11))
    with Store(tmp_path / "runs") as store:
        return add(store, start_run(store, device.target), RIGHT, timed(1.0)).id


def test_a_machines_fault_is_no_verdict(device, estimated, tmp_path):
    for behaviour, cause in (("held", "in use by process 4242"), ("broken", "assembler was not found")):
        device.behave(behaviour)
        assert_refused(maxagent("measure", cwd=tmp_path), cause, "no fault of a kernel")
        assert api.leaderboard(runs=tmp_path / "runs").winner == estimated


@pytest.mark.parametrize(("second_try", "verdict"), [("broken", "invalid"), ("works", "correct")])
def test_a_failure_is_the_kernels_only_if_it_recurs_on_a_sound_device(second_try, verdict, device, estimated, tmp_path):
    device.behave("broken", "works", second_try)
    (comparison,) = api.measure(runs=tmp_path / "runs").comparisons
    assert comparison.measured.verdict == verdict


def test_a_slow_start_is_not_the_kernels_time(tmp_path):
    options = {"environment": {"PYTHONPATH": str(Path(slow_device.__file__).parent)}, "drives_device": True}
    assert ChildRunner(tmp_path, 0.05).run(slow_device.start, 0.3, **options).reply == "up"


def test_a_job_does_not_wait_for_ever_for_its_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("maxagent.judge.targets.device.DEVICE_BUSY_SECONDS", 0.05)
    target = PresentNvidia("h100", chips()["h100"])
    with target.turn(), pytest.raises(Outage, match="Another maxagent job has held"), target.turn():
        pass


def test_a_target_carries_the_users_settings_to_a_worker(monkeypatch):
    settings = {"CUDA_VISIBLE_DEVICES": "3", "PJRT_NPROC": "1", "ROCM_PATH": "/rocm", "TPU_LIBRARY_PATH": "/libtpu.so"}
    with monkeypatch.context() as in_the_driver:
        for name, value in {**settings, "NVIDIA_API_KEY": "secret"}.items():
            in_the_driver.setenv(name, value)
        sent = pickle.dumps(PresentNvidia("h100", chips()["h100"]))
    assert pickle.loads(sent).environment.items() >= settings.items() and b"secret" not in sent


@pytest.mark.parametrize(
    ("name", "settings", "visible", "bounds"),
    [
        ("tpu-v6e", {}, "0", "1,1,1"),
        ("tpu-v6e", {"TPU_VISIBLE_CHIPS": "2,3", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, "2,3", "1,2,1"),
        ("tpu-v6e", {"TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}, None, "2,2,1"),
        ("tpu7x:2x2x1", {}, None, "2,2,1"),
    ],
)
def test_one_host_of_a_slice_does_not_wait_for_the_others(name, settings, visible, bounds, monkeypatch):
    of_the_slice = {"TPU_HOST_BOUNDS": "2,2,1", "TPU_WORKER_HOSTNAMES": "a,b,c,d", "TPU_PROCESS_ADDRESSES": "a:1,b:1"}
    for variable, value in (of_the_slice | settings).items():
        monkeypatch.setenv(variable, value)
    given = PresentTpu(name, chips()[name]).environment
    assert given["TPU_HOST_BOUNDS"] == given["TPU_PROCESS_BOUNDS"] == "1,1,1"
    assert given["TPU_WORKER_HOSTNAMES"] == "localhost" and "TPU_PROCESS_ADDRESSES" not in given
    assert (given.get("TPU_VISIBLE_CHIPS"), given["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == (visible, bounds)


def test_the_lock_works_where_it_needs_a_writable_file(tmp_path, monkeypatch):
    def flock_as_on_nfs(file, operation, flock=fcntl.flock):
        if operation & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    with locked(path := tmp_path / "lock"), path.open("ab") as rival, pytest.raises(BlockingIOError):
        fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert path.stat().st_mode & 0o666 == 0o666  # The next user must be able to open it so too.
    with pytest.raises(Outage, match="TMPDIR"), locked(tmp_path):
        pass


@needs_flydsl
def test_rocms_libraries_are_where_the_driver_found_them(monkeypatch):
    with monkeypatch.context() as in_the_driver:
        in_the_driver.setenv("ROCM_PATH", "/my/rocm")
        sent = pickle.dumps(find_target("mi300x"))
    assert str(pickle.loads(sent).libraries) == "/my/rocm/amdgcn/bitcode"


@pytest.mark.parametrize(
    ("imports", "target", "phrases"),
    [
        pytest.param("import jax", "MI300X", ["in JAX, and mi300x takes FlyDSL", "kernel port"], marks=needs_flydsl),
        ("from torch import nn", "v6e", ["in PyTorch, and tpu-v6e takes JAX", "kernel port"]),
        ("import torch, flydsl.expr", "cpu", ["in FlyDSL", "--target mi300x"]),
    ],
)
def test_a_file_in_another_language_is_refused_up_front(imports, target, phrases, tmp_path):
    (tmp_path / "task.py").write_text(WORKLOAD)
    (tmp_path / "kernel.py").write_text(f"{imports}\nworkload = lambda x, factor: x\n")
    for command in (["check", "task.py"], ["evolve", "task.py", "--from"]):
        assert_refused(maxagent(*command, "kernel.py", "--target", target, cwd=tmp_path), *phrases)
    if "jax" not in imports:
        assert_refused(maxagent("evolve", "kernel.py", "--target", target, cwd=tmp_path), "a workload is in JAX")
