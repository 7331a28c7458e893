"""Time limits inside a child."""

import subprocess
import sys


def test_a_hang_in_native_code_ends_the_process_and_is_noted(tmp_path):
    code = "from maxagent.migration.worker.shared.time_limits import *\nwith ending_a_hang(0.05): sum(range(10**13))"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, timeout=60).returncode == 1
    assert "Timeout" in (tmp_path / ".hang").read_text()
