"""What is left of a path in text that is shared."""

import pytest

from maxagent.local_paths import PathHider


@pytest.fixture
def hide(monkeypatch):
    monkeypatch.setenv("HOME", "/users/staff/ann")
    return PathHider(["/mnt/My Drive (2)/ann's/task.py", "matmul"])


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ('File "/opt/venv/jax/core.py", line 3', 'File "…/core.py", line 3'),
        ("It is in /home/bob/src/a.py.", "It is in …/a.py."),
        ("/home/bob, /users/staff/ann and /tmp/pytest-of-ann", "…, … and …"),
        ("PATH=/a/bin:/home/bob/bin -I/home/bob/include", "PATH=…/bin:…/bin -I…/include"),
        ("~bob/k.py ../../bob/k.py file:///home/bob/k.py", "…/k.py …/k.py …/k.py"),
        (r"'failed:\n/home/bob/k.py:3'", r"'failed:\n…/k.py:3'"),
        ("open('/data/Bob's team/bob/x y.npy')", "open('…/x y.npy')"),
        ("(/mnt/My Drive (2)/ann's/other/k.py, line 2)", "(…/k.py, line 2)"),
    ],
)
def test_only_the_last_name_is_left(hide, text, shared):
    assert hide(text) == shared


def test_what_is_no_local_path_stays(hide):
    text = (
        "#!/usr/bin/env python\nx = (a)/b/c + a / b // c + n//2 /mnt # GB/s, layers/a/b.py, https://a.example/b/c </td>"
    )
    assert hide(text) == text
