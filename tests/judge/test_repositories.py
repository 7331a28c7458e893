"""Workloads and kernels that import their neighbours, are functions, or take pytrees, through real children."""

import pytest
from judging import assert_verdict
from repositories import LAYERS, write_files

from maxagent.judge import find_target, open_judge, read_kernel
from maxagent.kernels.workload import load_workload

TARGET = find_target("tpu-v6e")


@pytest.fixture
def layers(tmp_path):
    return write_files(tmp_path / "my repo", LAYERS) / "layers"


def test_a_kernel_is_judged_with_the_neighbours_that_it_was_read_with(layers, tmp_path):
    fast, helper = layers / "fast.py", layers / "kernel.py"
    workload, first = load_workload(layers / "task.py", "tpu"), read_kernel(fast, TARGET)
    helper.write_text(helper.read_text().replace("FACTOR = 2", "FACTOR = 3"))
    changed = read_kernel(fast, TARGET)
    helper.write_text("FACTOR = 2\n\ndef scaled(x, weights):\n    return missing\n")
    broken = read_kernel(fast, TARGET)
    helper.write_text(f"open({str(layers.parent / '.env')!r})")
    prying = read_kernel(fast, TARGET)

    with open_judge(workload, TARGET, cache=tmp_path / "runs") as judge:
        assert_verdict(judge.evaluate(first, with_baseline=False), "correct")
        # The reference keeps its own copy of the file that both import, and the cache does not mistake the two.
        assert_verdict(judge.evaluate(changed, with_baseline=False), "wrong")
        assert_verdict(judge.evaluate(broken), "invalid", "(layers/kernel.py, line 4) (kernel.py, line 4)")
        assert_verdict(judge.evaluate(prying), "invalid", "Permission denied")
        assert_verdict(
            judge.evaluate(judge.drafts().kernels[0].source, skip_correctness=True), "unverified", "not checked"
        )


def test_gradients_are_taken_for_every_leaf(layers):
    with open_judge(load_workload(layers / "task.py", "tpu", grad=True), TARGET) as judge:
        assert len(judge.task.full.outputs) == 4
        assert_verdict(judge.evaluate(read_kernel(layers / "fast.py", TARGET), with_baseline=False), "correct")
