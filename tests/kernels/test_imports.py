import pytest
from repositories import write_files

from maxagent.judge import lint
from maxagent.judge.protocol.result import Rejected
from maxagent.kernels.imports.record import for_reading, imported_files, imports_of, without_record
from maxagent.kernels.imports.search import with_imports
from maxagent.source_files import fingerprint, read_source


def read(path):
    return with_imports(read_source(path), path)


@pytest.mark.parametrize(
    ("main", "files", "taken"),
    [
        ("k.py", {"k.py": "import a", "a.py": "def f():\n import b", "b.py": "import a", "c.py": ""}, "a.py b.py"),
        ("p/k.py", {"p/k.py": "from .a import x", "p/a.py": "", "p/__init__.py": "import b", "b.py": ""}, "b.py p/__init__.py p/a.py"),
        ("p/q/k.py", {"p/q/k.py": "from .. import a", "p/a.py": ""}, "p/__init__.py p/a.py"),
        ("my ops/k.py", {"my ops/k.py": "from . import a", "my ops/a.py": ""}, "my_ops/__init__.py my_ops/a.py"),
        ("jax/k.py", {"jax/k.py": "import jax\nfrom . import a", "jax/a.py": ""}, "jax_/__init__.py jax_/a.py"),
        ("p/q/k.py", {"p/q/k.py": "from p.r import a", "p/r/a.py": ""}, "p/r/a.py"),
        ("bench/k.py", {"bench/k.py": "import p.a", "src/p/a.py": "", "src/p/__init__.py": "", "setup.py": ""}, "p/__init__.py p/a.py"),
        ("k.py", {"k.py": "from p import *", "p/__init__.py": "__all__ = ['a']", "p/a.py": "", "p/b.py": ""}, "p/__init__.py p/a.py"),
        ("k.py", {"k.py": "importlib.import_module('a')", "a.py": ""}, "a.py"),
        ("k.py", {"k.py": "import a", "a.py": b"\xef\xbb\xbfimport b\r\n", "b.py": "def ("}, "a.py b.py"),
        ("k.py", {"k.py": "import math, absent\nif __name__ == '__main__':\n import a", "a.py": ""}, ""),
    ],
)  # fmt: skip
def test_exactly_the_files_that_are_imported_are_taken(tmp_path, main, files, taken):
    source = read(write_files(tmp_path, files) / main)
    assert sorted(imported_files(source)) == taken.split()
    assert without_record(source).rstrip() == files[main] and (taken or source == files[main])


def test_a_changed_neighbour_makes_another_source_and_a_stored_one_stays(tmp_path):
    write_files(tmp_path, {"k.py": "import a", "a.py": "X = 1"})
    first = read(tmp_path / "k.py")
    write_files(tmp_path, {"a.py": "X = 2", "stored.py": first})
    assert fingerprint(read(tmp_path / "k.py")) != fingerprint(first)
    assert imported_files(read(tmp_path / "stored.py")) == {"a.py": "X = 1"}
    assert for_reading(first) == "import a\n\n# It imports a.py:\nX = 1"


def test_an_installed_package_is_known_by_its_version_and_one_on_the_path_by_its_files(tmp_path, monkeypatch):
    metadata = {
        "lib/shop-1.dist-info/RECORD": "shop/__init__.py,,",
        "lib/shop-1.dist-info/METADATA": "Name: shop\nVersion: 1",
    }
    write_files(tmp_path, {"k.py": "import shop, own", "lib/shop/__init__.py": "", "lib/own.py": "", **metadata})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    imports = imports_of(read(tmp_path / "k.py"))
    assert (imports.installed, list(imports.files), imports.changed_installation()) == ({"shop": "1"}, ["own.py"], None)
    write_files(tmp_path, {"lib/shop-1.dist-info/METADATA": "Name: shop\nVersion: 2"})
    assert "Install shop==1" in imports.changed_installation()


@pytest.mark.parametrize(
    ("main", "reason"),
    [
        ("import a", "a.py, line 2: a kernel must stand alone"),
        ('__imports__ = {"files": {"../a.py": ""}}', "damaged"),
        ('__imports__ = {"files": {"a.py": "not packed"}}', "damaged"),
    ],
)
def test_the_lint_sees_what_a_kernel_imports(tmp_path, main, reason):
    write_files(tmp_path, {"k.py": main, "a.py": "import os\nfrom maxagent import judge"})
    with pytest.raises(Rejected, match=reason):
        lint(main if "__imports__" in main else read(tmp_path / "k.py"))
