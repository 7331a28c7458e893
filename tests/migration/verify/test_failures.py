"""Where repair looks for a fault, from the phase and the exception of a failed comparison."""

import pytest

from maxagent.migration.examples.recording import Examples, Recording
from maxagent.migration.project.tree import scan
from maxagent.migration.protocol.cases import Case, CaseReplay, Trial
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.repair.revision import Revision
from maxagent.migration.translation import translate
from maxagent.migration.verify.comparison import compare_case
from maxagent.migration.verify.verification import CaseResult, Verifier

SOURCE = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
    def forward(self, x):
        return helper(x)
def helper(x):
    return 2 * x
"""


@pytest.fixture
def failure_after(tmp_path):
    """A function from a replay of `Net` to what repair makes of it, and the migrated source."""
    (tmp_path / "net.py").write_text(SOURCE)
    tree, recording = scan(tmp_path / "net.py"), Recording(tmp_path)
    translation, verifier = translate(tree, None, recording), Verifier(tree, tmp_path, Examples("", ""), "", tmp_path)
    trials = [Trial(description="in eval mode")]
    case = Case(number=0, example=0, path="", name="Net", classes={"": [("net.py", "Net")]}, trials=trials)

    def failure(replay):
        result = CaseResult(case, compare_case(case, replay, tmp_path, tmp_path))
        return Revision(verifier, recording, translation, [result]).next_failure()

    return failure, translation.rewritten.sources["net.py"]


@pytest.mark.parametrize(
    ("replay", "function"),
    [
        (CaseReplay(error=RaisedError("TypeError", "")), "Net.__init__"),
        (CaseReplay(streams_differ=False), "Net.__init__"),
        (CaseReplay(weights_error="These weights do not fit Net: bias is missing"), "Net.__init__"),
        (CaseReplay(trial=0, error=RaisedError("TypeError", "")), "Net.__call__"),
    ],
    ids=["building", "initialising", "loading weights", "calling"],
)
def test_the_phase_says_which_method_is_at_fault(failure_after, replay, function):
    failure, _ = failure_after
    assert failure(replay).function == function


def test_the_function_that_raised_is_at_fault(failure_after):
    failure, migrated = failure_after
    line = migrated.splitlines().index("    return 2 * x") + 1
    found = failure(CaseReplay(trial=0, error=RaisedError("TypeError", "no", "net.py", line)))
    assert found.function == "helper"
    assert (
        found.reason == f"calling it in eval mode raised TypeError: no (net.py, line {line}), which is `return 2 * x`"
    )
