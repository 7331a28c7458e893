"""What the judge's own process loads, and what its cache depends on."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from maxagent.judge import versions


def test_the_judges_own_process_loads_no_worker_and_no_framework():
    script = (
        "import sys, maxagent.judge; maxagent.judge.tool_versions(); maxagent.judge.all_targets(); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "maxagent.judge.entries" in loaded
    assert [name for name in loaded if name in ("jax", "torch", "flydsl") or "judge.worker" in name] == []


@pytest.mark.parametrize("file", ["judge/worker/entries/oracle.py", "kernels/gradients.py"])
def test_a_change_to_the_judging_code_empties_the_cache(file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True)
    shutil.copy(Path(versions.__file__).parents[1] / file, tmp_path / file)
    monkeypatch.setattr(versions, "__file__", str(tmp_path / "judge/versions.py"))
    before = versions.judge_fingerprint.__wrapped__()
    (tmp_path / file).write_text("")
    assert versions.judge_fingerprint.__wrapped__() != before
