"""Every example on a reference card compiles and is right."""

import re
import subprocess
import sys

import pytest
from judging import assert_verdict, needs_flydsl, task

from maxagent.agents.reference_cards import FOLDER, sections_for
from maxagent.migration import support_library

TEXT = "".join(file.read_text() for file in sorted(FOLDER.glob("*.md")))
EXAMPLES = re.findall(r"<!-- check: (.*?) -->\n```python\n(.*?)```", TEXT, re.DOTALL)


def test_no_example_goes_unchecked():
    assert len(EXAMPLES) == TEXT.count("```python") > 0


def with_its_needs(check, source):
    marks = {"mi3": [needs_flydsl]}.get(check[:3], [])
    return pytest.param(check, source, marks=marks, id=check[:20])


@pytest.mark.parametrize(
    ("check", "source"), [with_its_needs(*example) for example in EXAMPLES if example[0] != "module"]
)
def test_a_kernel_is_correct(check, source):
    with task(*check.split("; ")) as judge:
        assert_verdict(judge.evaluate(source, with_baseline=False), "correct")


def test_the_module_runs_under_jit(tmp_path):
    (tmp_path / "nnx_support.py").write_text(support_library.support_source(["Linear"]))
    use = "print(nnx.jit(lambda model, x: model(x))(Gate(3), jnp.ones((2, 3))).shape)"
    finished = subprocess.run([sys.executable, "-c", dict(EXAMPLES)["module"] + use], cwd=tmp_path, capture_output=True)
    assert finished.stdout == b"(2, 3)\n", finished.stderr


def test_sections_follow_the_error_and_the_bottleneck():
    def titles(verdict, **facts):
        return [section.title for section in sections_for("pallas_tpu", {"verdict": verdict, "diagnosis": facts})]

    assert titles("invalid", rule="vmem") == ["The model", "VMEM"]
    assert titles("correct", bound="memory") == ["The model", "Bound by memory or latency"]
