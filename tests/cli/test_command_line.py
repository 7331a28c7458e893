import re
import subprocess
import sys
import zipfile

import pytest
from command import ROOT, assert_refused, installed, maxagent, maxagent_json

import maxagent as package
from maxagent.cli import app, kernel
from maxagent.evidence import BASIS_WORDS
from maxagent.judge import find_target


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("check nothing kernel.py", "one of attention, "),
        ("check matmul absent.py", "does not exist"),
        ("check matmul kernel.py --target tpu-v9", "one of cpu, tpu-v5e"),
        ("check matmul kernel.py --shape 0x1x1", "m=1024,k=1024,n=1024"),
        ("check matmul kernel.py --dtype int3", "bfloat16"),
        ("check matmul kernel.py --timeout 0", "positive"),
        ("check kernel.py kernel.py", "has no create_inputs"),
        ("check broken.py kernel.py", "syntax error on line 1"),
        ("check matmul kernel.py --runs kernel.py", "--runs"),
        ("evolve", "Name one"),
        ("evolve kernel.py", "has no create_inputs"),
        ("evolve matmul --time soon", "8h"),
        ("evolve matmul --evaluations 0", "at least 1"),
        ("evolve matmul --from broken.py", "syntax error"),
        ("evolve --resume", "no runs"),
        ("leaderboard", "maxagent evolve"),
        ("migrate absent", "does not exist"),
        ("migrate broken.py", "syntax error on line 1"),
        ("migrate . -o inside", "overlaps the source"),
        ("migrate kernel.py --examples absent.py", "does not exist"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, arguments, phrase):
    (tmp_path / "kernel.py").write_text("def workload(a, b):\n    return a @ b\n")
    (tmp_path / "broken.py").write_text("def (")
    assert_refused(maxagent(*arguments.split(), "--json", cwd=tmp_path), phrase)


def test_the_command_line_starts_without_heavy_imports():
    script = (
        "import sys, maxagent.cli; print(*{'jax', 'torch', 'ray', 'numpy', 'libcst', 'langgraph'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_subpackages_do_not_hide_the_functions_that_share_their_names():
    from maxagent.evolve import budget  # noqa: F401
    from maxagent.leaderboard import terminal  # noqa: F401

    assert all(callable(getattr(package, name)) for name in package.__all__)


def test_doctor_and_the_lists(tmp_path):
    diagnosis, words = (
        maxagent_json("doctor", cwd=tmp_path, run=installed),
        f"estimated, {BASIS_WORDS[find_target('tpu-7x').basis]}",
    )
    assert diagnosis["healthy"]
    assert {"name": "tpu-7x", "status": "ok", "detail": f"times are {words}"} in diagnosis["findings"]
    assert {target["name"]: target["basis"] for target in package.targets()}["h100"] == "lowered"
    assert {workload["name"] for workload in maxagent_json("workloads", cwd=tmp_path)["workloads"]} > {
        "attention",
        "fused-moe",
    }
    assert re.search(f"tpu-7x +{words}", maxagent("targets", cwd=tmp_path).stdout)


def test_the_docs_name_every_command_and_option(tmp_path):
    manual = (ROOT / "docs/commands.md").read_text()
    names = [command.callback.__name__ for command in app.registered_commands]
    for name in [*names, *(f"kernel {command.callback.__name__}" for command in kernel.app.registered_commands)]:
        options = set(re.findall(r"--[a-z-]+", maxagent(*name.split(), "--help", cwd=tmp_path).stdout)) - {"--help"}
        assert [word for word in (f"maxagent {name}", *options) if word not in manual] == []


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    files = {path for path in (ROOT / "maxagent").rglob("*.*") if path.suffix != ".pyc"}
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {path.relative_to(ROOT).as_posix() for path in files} <= packed
