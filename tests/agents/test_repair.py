"""Max Code's agents, from the first call to the stored result."""

import json
import subprocess

import pytest
from command import COMMAND, assert_refused, maxagent, maxagent_json
from scripted import HANG, code, error, gemini

import maxagent as api
from maxagent.agents.models import allowance
from maxagent.atomic_files import write_files
from maxagent.migration.examples.recording import Recording
from maxagent.migration.project.tree import scan
from maxagent.migration.repair import earlier_repairs, splicing
from maxagent.migration.translation import translate

MODEL = """import torch
from torch import nn


def shaped(x):
    return torch.special.i0e(x) if x.dim() == 3 else x * 2


class Plain(nn.Module):
    def forward(self, x):
        return shaped(x) + 1


class Odd(nn.Module):
    def forward(self, x):
        return shaped(x) * x
"""
EXAMPLES = """import torch
from model import Odd, Plain
def examples():
    yield Plain(), (torch.randn(2, 3),), {}
    yield Odd(), (torch.randn(2, 3, 4),), {}
"""
ARGUMENTS = ("migrate", "src", "--examples", "examples.py")


def shaped(three, other="x * 2"):
    return code(f"from jax.scipy import special\ndef shaped(x):\n    return {three} if x.ndim == 3 else {other}")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/model.py").write_text(MODEL, newline="\r\n")
    (tmp_path / "examples.py").write_text(EXAMPLES)
    return tmp_path


def migrated(project, **settings):
    place = {"examples": project / "examples.py", "runs": project / "runs"}
    return api.migrate(project / "src", llm=api.Llm(**settings), **place)


def without_a_model(project):
    return api.migrate(project / "src", examples=project / "examples.py", runs=project / "runs")


def test_a_repair_is_kept_once_it_verifies_and_breaks_nothing_even_across_a_kill(script, project):
    script.answers = [shaped("special.i1e(x)"), error(429, "slow down"), shaped("special.i0e(x)", "x"), HANG]
    with subprocess.Popen([COMMAND, *ARGUMENTS], cwd=project, stderr=subprocess.DEVNULL) as job:
        assert script.hanging.wait(300)
        job.kill()
    script.answers = [shaped("special.i0e(x)")]
    result = maxagent_json(*ARGUMENTS, cwd=project)

    assert len(script.prompts) == 5 and result["usage"]["calls"] == 3
    assert "torch.special.i0e(x)" in script.prompts[0] and "was not translated" in script.prompts[0]
    assert "float32[2, 3, 4]" in script.prompts[0]
    assert "differs by" in script.prompts[1] and "it breaks Plain" in script.prompts[4]
    assert [module["status"] for module in result["modules"]] == ["verified"] * 2 and result["untranslated"] == []
    assert result["repairs"] == [{"file": "model.py", "function": "shaped", "model": "gemini-3.8-flash"}]
    written = (project / "src_jax/model.py").read_bytes()
    assert written.count(b"# Written by gemini-3.8-flash") == 1 and written.count(b"\n") == written.count(b"\r\n")
    assert "Model-written functions" in (project / "src_jax/MIGRATION.md").read_text()


def test_without_a_good_answer_the_rules_result_stands(script, project, monkeypatch):
    monkeypatch.setattr(allowance, "guess_tokens", lambda prompt: 3500)  # So the cap has room for two answers.
    cheat = code("import torch\ndef shaped(x):\n    return torch.special.i0e(x)")
    script.answers, script.otherwise = (
        [HANG, gemini("```python\ndef", "MAX_TOKENS"), error(500, "oops"), cheat],
        "More.",
    )
    result = migrated(project, timeout=1, max_tokens=5500)
    assert "cut off" in script.prompts[2] and len(script.prompts) == 4 and "The cap of" in result.notes[-1]
    assert ([module.status for module in result.modules], result.repairs) == (["verified", "unsupported"], [])
    assert "imports torch" in api.calls(runs=project / "runs")[-1].outcome


def test_no_llm_sends_nothing_and_a_bad_key_is_an_error(script, project):
    script.otherwise = error(400, "API key not valid.")
    assert maxagent(*ARGUMENTS, "--no-llm", cwd=project).returncode == 1 and script.prompts == []
    assert_refused(maxagent(*ARGUMENTS, cwd=project), "Source code will be sent", "API key not valid.")


def test_a_module_that_inference_cannot_call_gets_a_proposed_example(script, tmp_path):
    source = """import torch
class Picky(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.linear = torch.nn.Linear(*map(int, spec.split(" to ")))
    def forward(self, batch):
        return self.linear(batch["left"] * batch["right"]).relu()
"""
    (tmp_path / "picky.py").write_text(source)
    example = (
        'yield load("picky").Picky("3 to 4"), ({{"left": torch.randn(2, {0}), "right": torch.randn(2, {0})}},), {{}}'
    )
    script.answers = [code(example.format(5)), code(example.format(3))]
    result = api.migrate(tmp_path / "picky.py", llm=api.Llm(), runs=tmp_path / "runs")
    assert result.modules[0].status == "verified" and "cannot be multiplied" in script.prompts[1]
    examples = (result.out / "maxagent_examples.py").read_text()
    assert "# Proposed by gemini" in examples
    api.migrate(tmp_path / "picky.py", verify=False, runs=tmp_path / "runs")
    assert (result.out / "maxagent_examples.py").read_text() == examples


def test_a_gap_that_no_example_reaches_stays_in_the_report_and_an_outage_loses_no_repair(script, project):
    unreached = "def shaped(x):\n    if x.dim() == 5:\n        return torch.special.airy_ai(x)\n"
    (project / "src/model.py").write_text(MODEL.replace("def shaped(x):\n", unreached))
    script.answers, script.otherwise = [shaped("special.i0e(x)")], error(503, "overloaded")
    first = migrated(project)
    manifest = json.loads((file := first.out / ".maxagent/manifest.json").read_text())
    first_keys = "format", "source", "examples", "command", "include", "files"
    file.write_text(json.dumps({key: manifest[key] for key in first_keys}))
    for result in (first, without_a_model(project)):
        assert [(repair.function, repair.model) for repair in result.repairs] == [("shaped", "gemini-3.8-flash")]
        assert [module.status for module in result.modules] == ["verified"] * 2
        assert [(gap.line, "no example runs" in gap.reason) for gap in result.untranslated] == [(7, True)]


def test_a_repair_that_no_longer_holds_is_set_aside_and_comes_back_with_its_original(project):
    def saved(body, original=MODEL):
        remark = f"# {splicing.CREDIT.format(model='m')}"
        migrated = f"{remark}\ndef twice(x):\n    return x * 2\n{remark}\ndef shaped(x):\n    return {body}\n"
        return earlier_repairs.repairs_in("model.py", migrated, original)

    tree = scan(project / "src")
    by_rules = translate(tree, None, Recording(project))
    stale = saved("twice(x)", MODEL.replace("x * 2", "x * 3"))
    same, outcomes = earlier_repairs.applied(by_rules, tree, stale)
    assert same == by_rules and "its original has changed" in earlier_repairs.notes_on_set_aside(outcomes)[0]
    tree.sources["model.py"] = MODEL.replace("x * 2", "x * 3  # As it was.")
    assert b"def twice" in earlier_repairs.applied(by_rules, tree, outcomes)[0].files["model.py"]

    method = (
        f"class Odd:\n\t# {splicing.CREDIT.format(model='m')}\n\tdef __call__(self, x):\n\t\treturn support.gelu(x)\n"
    )
    repaired, carried = earlier_repairs.applied(by_rules, tree, earlier_repairs.repairs_in("model.py", method, MODEL))
    assert b"def gelu" in repaired.files["nnx_support/nn.py"]
    assert [repair.function for repair in earlier_repairs.to_keep(repaired, tree, carried)] == ["Odd.__call__"]

    manifest = {"format": 1, "source": str(project / "src"), "repairs": [vars(saved("twice(x) + 1")[0])]}
    write_files(project / "src_jax", {".maxagent/manifest.json": json.dumps(manifest).encode()})
    (project / "examples.py").write_text(EXAMPLES.replace("    yield Odd", "    # Odd"))
    result = without_a_model(project)
    assert (result.modules[0].status, result.repairs) == ("verified", []) and "set aside" in result.notes[0]
    assert "twice(x) + 1" in (result.out / earlier_repairs.SET_ASIDE_FILE).read_text()
