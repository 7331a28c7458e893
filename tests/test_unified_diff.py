"""Diffs that other tools can apply."""

import subprocess
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from maxagent.source_files import unified_diff


@given(*[st.text("a\n\r\f\u2028", min_size=1, max_size=12)] * 2)
def test_a_diff_turns_one_text_into_the_other(old, new):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "one")).write_bytes(old.encode())
        if diff := unified_diff(old, new, "a/one", "b/one"):
            subprocess.run(["git", "apply"], input=diff.encode(), cwd=folder, check=True)
        assert file.read_bytes() == new.encode()
