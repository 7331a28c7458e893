"""The command line on a system that cannot confine a kernel."""

import sys

import pytest
from command import assert_refused, installed

WORKLOAD = "import jax\ncreate_inputs = lambda: (jax.numpy.arange(128.0),)\nworkload = lambda x: 3 * x\n"
WITHOUT_LANDLOCK = (
    "import errno, os, sys, pyseccomp as s; rules = s.SyscallFilter(s.ALLOW); "
    "rules.add_rule(s.ERRNO(errno.ENOSYS), 444); rules.load(); os.execv(sys.argv[1], sys.argv[1:])"
)


@pytest.mark.skipif(sys.platform != "linux", reason="hides Landlock with seccomp")
def test_without_confinement_a_kernel_runs_only_when_allowed(tmp_path):
    (tmp_path / "scale.py").write_text(WORKLOAD)
    check, prefix = ("check", "scale.py", "scale.py"), (sys.executable, "-c", WITHOUT_LANDLOCK)
    assert_refused(installed(*check, cwd=tmp_path, prefix=prefix), "Landlock", "--allow-unconfined")
    allowed = installed(*check, "--allow-unconfined", "--skip-correctness", cwd=tmp_path, prefix=prefix)
    assert allowed.returncode == 0, allowed.stderr
    assert "unverified" in allowed.stdout
