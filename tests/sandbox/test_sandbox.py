import math
import os
import socket
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import snippets

from maxagent import sandbox

needs_confinement = pytest.mark.skipif(bool(sandbox.missing_protections()), reason="this system cannot confine")


def run_code(code, readable=(), entry=snippets.run_job, request=None, **limits):
    with sandbox.scratch_folder() as scratch:
        (scratch / "job.py").write_text(f"import os, subprocess, sys\ndef main():\n    {code}\n")
        (scratch / "snippets.py").write_text(Path(snippets.__file__).read_text())
        job = sandbox.Job(scratch, readable, {"PYTHONPATH": str(scratch)}, sandbox.Limits(**limits))
        return sandbox.run(entry, request, job)


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_running(marker):
    return any(marker in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def sleeper(marker):
    return f"subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(100)', '{marker}'])"


def test_a_result_comes_back_and_printing_does_not_disturb_it():
    outcome = run_code("print('{\"fake\": 1}'); open('note', 'w').write('x'); return [1, 'é']")
    assert (outcome.status, outcome.result, outcome.printed) == ("ok", [1, "é"], '{"fake": 1}\n')


def test_a_request_and_its_reply_keep_their_types():
    sample = snippets.Sample(Path("a b"), {1: (math.inf, "\udcff")})
    assert run_code("pass", entry=snippets.echo, request=sample).reply == sample


def test_a_reply_of_another_type_is_a_crash():
    outcome = run_code("return {'path': 3}", entry=snippets.echo, request=snippets.Sample(Path(), {}))
    assert (outcome.status, outcome.problem) == ("crashed", "left a garbled report")


def test_secrets_stay_out_of_the_environment(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "secret")
    environment = run_code("return dict(os.environ)").result
    assert "secret" not in environment.values()
    assert environment["HOME"] != os.environ.get("HOME")


@needs_confinement
@pytest.mark.parametrize(
    "attempt",
    [
        "open({file!r}).read()",
        "os.listdir({home!r})",
        "open({file!r}, 'w')",
        "os.remove({file!r})",
        "os.chmod({file!r}, 0o777)",
        "os.truncate({file!r}, 0)",
        "open({home!r} + '/new', 'w')",
        "os.symlink({file!r}, 'link')",
        "open(f'/proc/{pid}/environ').read()",
        "os.kill({pid}, 0)",
        "os.setsid()",
    ],
)
def test_nothing_outside_the_scratch_folder_can_be_reached(attempt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    secret = tmp_path / "key"
    secret.write_text("secret")
    outcome = run_code(attempt.format(file=str(secret), home=str(tmp_path), pid=os.getpid()))
    assert outcome.status == "raised"
    assert outcome.problem.startswith("PermissionError")
    assert secret.read_text() == "secret"


UNDER_AN_OLD_LANDLOCK = """
import contextlib, ctypes, os, platform, struct, sys
from pathlib import Path
from maxagent.sandbox import confinement

file, scratch = map(Path, sys.argv[2:])
confinement._landlock_abi = lambda: int(sys.argv[1])
confinement.confine([file], [scratch])
for access in (os.O_RDONLY, os.O_ACCMODE, os.O_WRONLY):
    with contextlib.suppress(PermissionError):
        os.open(file, access | os.O_TRUNC)
libc, name = ctypes.CDLL(None), os.fsencode(file)
libc.creat(name, 0o644)
libc.truncate(name, 0)
libc.syscall(437, -100, name, struct.pack("3Q", os.O_TRUNC, 0, 0), ctypes.c_size_t(24))  # openat2
if platform.machine() == "x86_64":
    libc.syscall(2, name, os.O_TRUNC)  # open, which libc no longer uses
for text in ("first", file.read_text()):
    (scratch / "copy").write_text(text)
"""


@needs_confinement
@pytest.mark.parametrize("abi", ["1", "2"])
def test_an_old_landlock_lets_no_open_empty_a_file(abi, tmp_path):
    (file := tmp_path / "model.py").write_text("kept")
    (scratch := tmp_path / "scratch").mkdir()
    subprocess.run([sys.executable, "-c", UNDER_AN_OLD_LANDLOCK, abi, file, scratch], check=True)
    assert file.read_text() == (scratch / "copy").read_text() == "kept"


@pytest.mark.parametrize(("code", "stage"), [("pass", ""), ("open('.stage', 'w').write('work')", "work")])
def test_a_start_has_a_time_limit_of_its_own(code, stage):
    limits = {"start_seconds": 60, "seconds": 0.2} if stage else {"start_seconds": 0.2, "seconds": 60}
    outcome = run_code(f"{code}; import time; time.sleep(30)", **limits)
    assert (outcome.problem, outcome.stage) == ("ran past the time limit of 0.2 s", stage)


@needs_confinement
def test_a_readable_folder_is_not_writable(tmp_path):
    (tmp_path / "data").write_text("data")
    assert run_code(f"return open('{tmp_path}/data').read()", (tmp_path,)).result == "data"
    assert run_code(f"open('{tmp_path}/data', 'a')", (tmp_path,)).problem.startswith("PermissionError")


@needs_confinement
@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_there_is_no_network(kind):
    with socket.socket(type=getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0))
        outcome = run_code(f"import socket; socket.socket(type=socket.{kind}).connect({server.getsockname()})")
    assert outcome.problem.startswith("PermissionError")


@pytest.mark.parametrize(
    ("code", "limits", "status", "phrase"),
    [
        ("while True: pass", {"seconds": 1}, "timeout", "time limit of 1 s"),
        (
            "held = [b'x' * 2**24 for _ in range(40)]; import time; time.sleep(30)",
            {"memory_bytes": 2**28},
            "memory",
            "256 MiB",
        ),
        ("bytearray(2**42)", {}, "memory", "out of memory"),
        ("while True: print('x' * 9999)", {"printed_bytes": 2**20}, "output", "printed more"),
        (
            "[open(str(n), 'wb').write(bytes(2**19)) for n in range(9)]",
            {"scratch_bytes": 2**20},
            "output",
            "wrote more",
        ),
        ("[subprocess.Popen(['sleep', '30']) for _ in range(9)][0].wait()", {"processes": 5}, "crashed", "5 processes"),
        ("import ctypes; ctypes.string_at(0)", {}, "crashed", "signal 11"),
        ("os._exit(0)", {}, "crashed", "before it had a result"),
        ("raise ValueError('no')", {}, "raised", "ValueError: no (job.py, line 3)"),
    ],
)
def test_each_way_of_failing_is_told_apart(code, limits, status, phrase):
    outcome = run_code(code, **limits)
    assert outcome.status == status
    assert phrase in outcome.problem


def test_a_large_child_is_ended_before_the_machine_runs_out_of_memory(monkeypatch):
    nearly_full = psutil.virtual_memory()._replace(total=2 * 2**30, available=2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: nearly_full)
    holding = "held = b'x' * {}; import time; time.sleep(1)".format
    assert run_code(holding(2**20)).status == "ok"
    assert "the machine ran out of memory" in run_code(holding(2**28)).problem


@pytest.mark.parametrize("ending", ["; return 1", ".wait()"])
def test_no_descendant_outlives_the_job(ending):
    marker = uuid.uuid4().hex
    assert run_code(sleeper(marker) + ending, seconds=3).status in ("ok", "timeout")
    assert wait_until(lambda: not is_running(marker))


def test_no_descendant_outlives_a_killed_supervisor(tmp_path):
    marker = uuid.uuid4().hex
    script = f"from sandbox.test_sandbox import run_code; run_code({sleeper(marker) + '.wait()'!r})"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(snippets.__file__).parent, env=environment
    ) as supervisor:
        assert wait_until(lambda: is_running(marker))
        supervisor.kill()
    assert wait_until(lambda: not is_running(marker))


def assert_a_task_never_runs_once_its_wait_is_over(pool, log, gate):
    def note(word):
        with log.open("a") as file:
            print(word, file=file)
        while not gate.exists():
            time.sleep(0.02)
        return word

    choices = [(node, {"node:127.0.0.1": 1}) for node in pool.nodes()]  # Ray gives each node one of these.
    with ThreadPoolExecutor() as threads:
        holder = threads.submit(pool.start_where_free, note, "holder", choices, 60)
        try:
            assert wait_until(log.exists, 60)
            patient = threads.submit(pool.start_where_free, note, "next", choices, 60)
            assert pool.start_where_free(note, "late", choices, 0.1) is None
        finally:
            gate.touch()
    assert [task.result()[1]() for task in (holder, patient)] == ["holder", "next"]
    assert pool.start_where_free(note, "last", choices, 60)[1]() == "last"
    assert log.read_text().split() == ["holder", "next", "last"]


def test_ray_schedules_on_loopback_alone_and_sees_no_secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMINI_API_KEY", "secret")
    earlier = psutil.Process().children(recursive=True)  # Such as the fork servers of other tests, which stay.
    with sandbox.Pool(2) as pool:
        assert list(pool.map(os.getenv, ["GEMINI_API_KEY", "RAY_USAGE_STATS_ENABLED"])) == [None, "0"]
        assert pool.on_each_node(os.getuid) == [os.getuid()]
        assert pool.submit(eval, "__import__('maxagent.sandbox').sandbox.__file__")() == sandbox.__file__
        daemons = [child for child in psutil.Process().children(recursive=True) if child not in earlier]
        assert not any(word.endswith(("monitor.py", "dashboard.py")) for daemon in daemons for word in daemon.cmdline())
        connections = [connection for daemon in daemons for connection in daemon.net_connections()]
        addresses = {end.ip for connection in connections for end in (connection.laddr, connection.raddr) if end}
        assert_a_task_never_runs_once_its_wait_is_over(pool, tmp_path / "log", tmp_path / "gate")
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert os.environ["GEMINI_API_KEY"] == "secret"
    assert wait_until(lambda: not any(daemon.is_running() and daemon.status() != "zombie" for daemon in daemons))


def test_ray_keeps_to_loopback_though_it_was_imported_before(monkeypatch):
    import ray
    from ray._private import ray_constants

    looks_for_its_address = []  # No cluster starts, since one that is set up wrongly would reach for the network.
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray, "init", lambda **_: looks_for_its_address.append(ray_constants.ENABLE_RAY_CLUSTER))
    with sandbox.Pool(1):
        assert looks_for_its_address == [False]


def test_children_order_sets_alike():
    first, second = (run_code("print(list(set('abcdefghijklmnop')))").printed for _ in range(2))
    assert first == second != ""
