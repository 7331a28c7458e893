"""Which candidates a cluster's devices get. No device is at hand, so the times are made up."""

import dataclasses
from types import SimpleNamespace

import pytest

from maxagent import InputError
from maxagent.evolve.evaluation import ClusterEvaluator, Commission, basis_of_cluster
from maxagent.evolve.population import cost_of
from maxagent.judge import CheckResult
from maxagent.judge.libtpu import settings as libtpu
from maxagent.judge.targets import find_target
from maxagent.kernels.workload import load_workload

COMMISSION = Commission(load_workload("matmul", "tpu", "128x128x128"), "tpu-v6e", 60, allow_unconfined=True)


class TwoStagePool:
    """A source is its own estimate, perhaps with a basis, and a device takes twice as long."""

    slots = 1

    def submit(self, function, source, resources=None):
        if source == "wrong":
            return lambda: CheckResult("wrong", "", "tpu-v6e", "estimated")
        time_ms, _, basis = source.partition(" ")
        if resources == {"TPU": 4}:
            return lambda: CheckResult("correct", "", "tpu-v6e", "measured", 2 * float(time_ms))
        return lambda: CheckResult("correct", "", "tpu-v6e", "estimated", float(time_ms), basis=basis or "compiled")


def test_only_promising_candidates_and_the_winner_are_measured():
    evaluator = ClusterEvaluator(SimpleNamespace(), TwoStagePool(), COMMISSION, {"TPU": 4})
    results = [evaluator.start(source)() for source in ("10", "11", "12", "wrong", "5", "10.5")]
    assert [one.evidence == "measured" for one in results] == [True, True, False, False, True, False]
    assert (results[4].time_ms, results[4].diagnosis["estimated_ms"]) == (10, 5)
    assert evaluator.start("12", full_shape=True)().evidence == "measured"


def test_an_estimate_is_promising_only_among_those_of_its_basis():
    evaluator = ClusterEvaluator(SimpleNamespace(), TwoStagePool(), COMMISSION, {"TPU": 4})
    results = [evaluator.start(source)() for source in ("10", "1 lowered", "11", "2 lowered")]
    assert [result.evidence == "measured" for result in results] == [True, True, True, False]
    costs = [cost_of(result.to_json()) for result in results]
    assert costs == [(10, "compiled"), (1, "lowered"), (11, "compiled"), (2, "lowered")]


@pytest.mark.parametrize(
    ("name", "has_libtpu", "basis", "time_source"),
    [
        ("tpu-v6e", [True, True], "compiled", "compiled"),
        ("tpu-v6e", [True, False], "lowered", "lowered"),
        ("h100", [], "lowered", "measured"),
        ("cpu", [], "compiled", "measured"),
    ],
)
def test_a_cluster_judges_as_all_its_nodes_can(name, has_libtpu, basis, time_source):
    target, pool = find_target(name), SimpleNamespace(slots=1, on_each_node=lambda _: has_libtpu)
    commission = dataclasses.replace(COMMISSION, basis=basis_of_cluster(target, pool))
    evaluator = ClusterEvaluator(SimpleNamespace(target=target), pool, commission, {})
    assert (commission.basis, evaluator.time_source) == (basis, time_source)


def test_a_node_leaves_its_libtpu_unused_if_others_have_none(monkeypatch):
    monkeypatch.setattr(libtpu, "is_installed", lambda: True)
    assert find_target("tpu-v6e").basis == "compiled"
    result = dataclasses.replace(COMMISSION, basis="lowered").evaluate("workload = lambda a, b: a")
    assert (result.verdict, result.basis) == ("wrong", "lowered")


def test_a_node_without_the_targets_chip_measures_nothing():
    on_device = Commission(COMMISSION.workload, "tpu-v6e", 60, allow_unconfined=True, on_device=True)
    with pytest.raises(InputError, match="devices are not tpu-v6e"):
        on_device.evaluate(COMMISSION.workload.seed_source)
