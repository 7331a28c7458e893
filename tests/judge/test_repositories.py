"""Workloads and kernels that import their neighbours, are functions, or take pytrees, through real children."""

import pytest
from judging import assert_verdict
from repositories import write_files

from maxagent.judge import find_target, open_judge, read_kernel
from maxagent.kernels.workload import load_workload

TARGET = find_target("tpu-v6e")
REPOSITORY = {
    "pyproject.toml": "",
    ".env": "KEY=secret",
    "layers/__init__.py": "",
    "layers/state.py": """
        import dataclasses, jax
        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Weights:
            scale: jax.Array
            bias: jax.Array | None
            power: int = dataclasses.field(metadata={"static": True})
    """,
    "layers/kernel.py": """
        FACTOR = 2
        def scaled(x, weights):
            return FACTOR * x ** weights.power * weights.scale
    """,
    "layers/task.py": """
        import typing, jax
        from .kernel import scaled
        from layers.state import Weights
        class Pair(typing.NamedTuple):
            x: jax.Array
            shift: jax.Array
            def total(self):
                return self.x + self.shift
        def create_inputs():
            x, shift, scale = jax.random.normal(jax.random.key(0), (3, 8, 128))
            return {"pair": Pair(x, shift), "gain": 3.0}, Weights(scale, None, 1)
        def workload(data, weights):
            return {"out": data["gain"] * scaled(data["pair"].total(), weights)}
    """,
    "layers/fast.py": """
        from . import kernel, state
        def workload(data, weights):
            assert isinstance(weights, state.Weights) and weights.bias is None
            return {"out": kernel.scaled(data["gain"] * data["pair"].total(), weights)}
    """,
}


@pytest.fixture
def layers(tmp_path):
    return write_files(tmp_path / "my repo", REPOSITORY) / "layers"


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
