"""The tested versions, what pip and the lock file install, and how `doctor` mends another combination."""

import os
import shlex
import subprocess
import sys
import tomllib

import pytest
from command import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from maxagent import tested_versions as tables
from maxagent.diagnosis.packages import INSPECTED, Packages
from maxagent.judge import tool_versions

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
LOCK = (ROOT / "requirements.lock").read_text()
NEWEST, OLDEST = tables.JAX_RELEASES[0], tables.JAX_RELEASES[-1]


def required_on(minor, lines):
    python = {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0", "sys_platform": "linux"}
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {canonicalize_name(r.name): r.specifier for r in requirements if not r.marker or r.marker.evaluate(python)}


@pytest.mark.parametrize("minor", [11, 12, 13, 14])
def test_pip_and_the_lock_file_install_the_tested_versions(minor):
    tested = tables.tested_versions(None, (3, minor))
    declared = required_on(minor, [*PROJECT["dependencies"], *EXTRAS["rocm"]])
    assert {name: str(declared[name]) for name in tested} == {name: f"=={tested[name]}" for name in tested}
    assert declared["torch"] == tables.TORCH_RANGE
    assert all(required_on(minor, EXTRAS[extra]) == {"jax": declared["jax"]} for extra in ("tpu", "cuda"))
    locked = required_on(minor, LOCK.splitlines())
    for name, allowed in [*declared.items(), *required_on(minor, EXTRAS["dev"]).items()]:
        assert name in locked and str(locked[name]).removeprefix("==") in allowed, f"{name}: run `make lock`"
    assert "/" not in LOCK  # No address, and no path.


def test_the_suite_runs_with_the_tested_versions():
    installed = tool_versions(tuple(tables.TESTED_VERSIONS))
    assert all(installed.get(name, version) == version for name, version in tables.TESTED_VERSIONS.items()), installed


def fix_for(changes, python=(3, 13), failing=()):
    """The packages that each of the doctor's commands installs, with its options."""
    others = dict.fromkeys(("optax", "libcst", "langgraph", "sqlite-utils"), "1") | {"torch": "2.13.0+cpu"}
    installed = others | tables.tested_versions(None, python) | changes
    assert set(installed) <= set(INSPECTED)
    fix = Packages({name: version for name, version in installed.items() if version}, python).fix(failing)
    commands = map(shlex.split, fix.split(" && ") if fix else [])
    return [set(words[words.index("install") + 1 :]) - {"--python", sys.executable} for words in commands]


def pins(release):
    return {f"{name}=={version}" for name, version in release.versions().items()}


def test_each_tested_pair_needs_no_fix_and_a_mixed_one_gets_the_flax_of_its_jax():
    assert fix_for({}) == fix_for(OLDEST.versions()) == fix_for({"jaxlib": f"{NEWEST.jax}+vendor"}) == []
    assert fix_for({"flax": OLDEST.flax}) == [pins(NEWEST)]
    assert fix_for(OLDEST.versions() | {"flax": NEWEST.flax}) == [pins(OLDEST)]


@pytest.mark.parametrize("jax", ["0.4.1", "99.0", "0.12.1.dev1", None])
def test_another_jax_gets_the_newest_that_this_python_runs(jax):
    assert fix_for({"jax": jax}) == [pins(NEWEST)]
    assert fix_for({"jax": jax}, python=(3, 11)) == [pins(OLDEST)]


def test_the_fix_moves_a_devices_plugin_too_and_names_all_that_is_wrong():
    with_plugin = pins(NEWEST) - {f"jax=={NEWEST.jax}"} | {f"jax[cuda12]=={NEWEST.jax}"}
    assert fix_for({"jax-cuda12-plugin": OLDEST.jax}) == [with_plugin]
    assert fix_for({"jax-cuda12-plugin": NEWEST.jax}) == []
    assert fix_for({"torch": "1.13.1", "libcst": None}) == [{f"torch{tables.TORCH_RANGE}", "libcst"}]


def test_only_a_failure_that_no_version_explains_is_reinstalled():
    assert fix_for({"jax": "99.0"}, failing=[("jax", "flax"), ("torch",)]) == [
        pins(NEWEST),
        {"--force-reinstall", f"torch{tables.TORCH_RANGE}"},
    ]


def test_doctor_finds_a_flax_that_cannot_be_imported_and_prints_the_fix(tmp_path):
    (tmp_path / "flax.py").write_text("from jax._src.tree_util import what_jax_has_dropped\n")
    (tmp_path / "flax-99.0.dist-info").mkdir()
    (tmp_path / "flax-99.0.dist-info/METADATA").write_text("Name: flax\nVersion: 99.0\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    done = subprocess.run([sys.executable, "-m", "maxagent", "doctor"], env=environment, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    (problem,) = (line for line in lines if line.startswith("problem"))
    assert done.returncode == 1 and "Flax" in problem and "what_jax_has_dropped" in problem
    assert {sys.executable, "install", f"flax=={tables.TESTED_VERSIONS['flax']}"} <= set(shlex.split(lines[-1]))
