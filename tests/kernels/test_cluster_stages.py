"""Which candidates a cluster's devices get. No device is at hand, so the times are made up."""

from types import SimpleNamespace

import pytest

from maxagent import InputError
from maxagent.evolve.evaluation import ClusterEvaluator, Commission
from maxagent.judge import CheckResult
from maxagent.kernels.workload import load_workload

COMMISSION = Commission(load_workload("matmul", "tpu", "128x128x128"), "tpu-v6e", 60, allow_unconfined=True)


class TwoStagePool:
    """A source is its own estimate, and a device takes twice as long."""

    slots = 1

    def submit(self, function, source, resources=None):
        if source == "wrong":
            return lambda: CheckResult("wrong", "", "tpu-v6e", "estimated")
        evidence, factor = ("measured", 2) if resources == {"TPU": 4} else ("estimated", 1)
        return lambda: CheckResult("correct", "", "tpu-v6e", evidence, factor * float(source))


def test_only_promising_candidates_and_the_winner_are_measured():
    evaluator = ClusterEvaluator(SimpleNamespace(), TwoStagePool(), COMMISSION, {"TPU": 4})
    results = [evaluator.start(source)() for source in ("10", "11", "12", "wrong", "5", "10.5")]
    assert [one.evidence == "measured" for one in results] == [True, True, False, False, True, False]
    assert (results[4].time_ms, results[4].diagnosis["estimated_ms"]) == (10, 5)
    assert evaluator.start("12", full_shape=True)().evidence == "measured"


def test_a_node_without_the_targets_chip_measures_nothing():
    on_device = Commission(COMMISSION.workload, "tpu-v6e", 60, allow_unconfined=True, on_device=True)
    with pytest.raises(InputError, match="devices are not tpu-v6e"):
        on_device.evaluate(COMMISSION.workload.seed_source)
