"""Which candidates a cluster's devices get. No device is at hand, so the times are made up."""

import dataclasses
from types import SimpleNamespace

import pytest

from maxagent import InputError
from maxagent.evolve import cluster_devices
from maxagent.evolve.cluster import ClusterEvaluator, JudgeSpec
from maxagent.evolve.cluster_devices import ClusterDevices
from maxagent.evolve.population import fitness_of
from maxagent.judge import CheckResult, find_target
from maxagent.judge.targets import libtpu
from maxagent.kernels.hardware import chips
from maxagent.kernels.workload import load_workload
from maxagent.progress import ignore
from maxagent.sandbox import Node, Outage, TaskLost

SPEC = JudgeSpec(load_workload("matmul", "tpu", "128x128x128"), "tpu-v6e", 60, allow_unconfined=True)
TPUS, OTHER_TPUS, WRONG_TPUS = (Node(name, {"TPU": 4}) for name in ("v6e", "other v6e", "v5e"))


class TwoStagePool:
    """A source is its own estimate, perhaps with a basis, and a device takes twice as long.

    A node's id names its chip. With an autoscaler, `spare` nodes join a few looks after they are asked for.
    """

    slots = 1

    def __init__(self, *nodes, spare=None):
        self.live, self.spare, self.demands, self.used, self.faults = list(nodes), spare, [], [], {}
        self.looks_until_started = 5

    def submit(self, function, source):
        if source == "wrong":
            return lambda: CheckResult("wrong", "", "tpu-v6e", "estimated")
        time_ms, _, basis = source.partition(" ")
        return lambda: CheckResult("correct", "", "tpu-v6e", "estimated", float(time_ms), basis=basis or "compiled")

    def start_where_free(self, function, source, choices, seconds):
        node, resources = choices[0]
        self.used.append((node.id, resources))

        def verdict():
            if fault := self.faults.get(node.id):
                if isinstance(fault, TaskLost):
                    self.live.remove(node)
                raise fault
            return CheckResult("correct", "", "tpu-v6e", "measured", 2 * float(source.partition(" ")[0]))

        return node, verdict

    def nodes(self):
        self.looks_until_started -= bool(self.demands)
        return self.live + (self.spare if self.spare and self.looks_until_started < 0 else [])

    def is_autoscaled(self):
        return self.spare is not None

    def patience(self):
        return 60 if self.spare else 0

    def on_node(self, function, node):
        return "v6e" in node.id

    def demand(self, resources):
        self.demands.append(resources)


def evaluator_on(pool, on_progress=ignore):
    devices = ClusterDevices(pool, "tpu-v6e", chips()["tpu-v6e"], on_progress)
    return ClusterEvaluator(SimpleNamespace(), pool, SPEC, devices)


def test_only_the_targets_kind_is_used_and_another_node_stands_in_for_a_faulty_one():
    for fault in (TaskLost("lost"), Outage("held")):
        pool = TwoStagePool(WRONG_TPUS, TPUS, OTHER_TPUS)
        pool.faults[TPUS.id] = fault
        assert evaluator_on(pool).start("10")().evidence == "measured"
        assert pool.used == [("v6e", {"TPU": 4}), ("other v6e", {"TPU": 4})]


def test_a_job_stops_when_its_last_device_is_gone():
    evaluator = evaluator_on(pool := TwoStagePool(TPUS, WRONG_TPUS))
    assert evaluator.start("10")().evidence == "measured"
    pool.live.remove(TPUS)
    with pytest.raises(Outage, match=r"has lost its tpu-v6e.*--resume"):
        evaluator.start("9")()


def test_a_job_stops_when_others_hold_every_device(monkeypatch):
    monkeypatch.setattr(cluster_devices, "DEVICE_BUSY_SECONDS", 0.01)
    monkeypatch.setattr(TwoStagePool, "start_where_free", lambda *_: None)
    with pytest.raises(Outage, match=r"Other jobs have held every tpu-v6e.*--resume"):
        evaluator_on(TwoStagePool(TPUS)).start("10")()


def test_devices_at_zero_are_asked_for_and_the_winner_waits_for_one(monkeypatch):
    monkeypatch.setattr(cluster_devices, "_POLL_SECONDS", 0)
    updates = []
    evaluator = evaluator_on(pool := TwoStagePool(spare=[TPUS]), updates.append)
    early = evaluator.start("10")()
    assert early.evidence == "estimated" and "was not measured" in early.notes[0]
    assert updates[0].notable and "nothing is measured" in updates[0].message
    assert "accelerator_type:TPU-V6E" in pool.demands[0]
    assert evaluator.start("10", full_shape=True)().evidence == "measured"
    assert "was not measured" in evaluator_on(TwoStagePool(WRONG_TPUS)).start("10", full_shape=True)().notes[0]


def test_only_promising_candidates_and_the_winner_are_measured():
    evaluator = evaluator_on(TwoStagePool(TPUS))
    results = [evaluator.start(source)() for source in ("10", "11", "12", "wrong", "5", "10.5")]
    assert [result.evidence == "measured" for result in results] == [True, True, False, False, True, False]
    assert (results[4].time_ms, results[4].diagnosis["estimated_ms"]) == (10, 5)
    assert evaluator.start("12", full_shape=True)().evidence == "measured"


def test_an_estimate_is_promising_only_among_those_of_its_basis():
    evaluator = evaluator_on(TwoStagePool(TPUS))
    results = [evaluator.start(source)() for source in ("10", "1 lowered", "11", "2 lowered")]
    assert [result.evidence == "measured" for result in results] == [True, True, True, False]
    costs = [fitness_of(result.to_json()) for result in results]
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
    spec = dataclasses.replace(SPEC, basis=target.basis_on_cluster(pool))
    evaluator = ClusterEvaluator(SimpleNamespace(target=target), pool, spec, None)
    assert (spec.basis, evaluator.time_source) == (basis, time_source)


def test_a_node_leaves_its_libtpu_unused_if_others_have_none(monkeypatch):
    monkeypatch.setattr(libtpu, "is_installed", lambda: True)
    assert find_target("tpu-v6e").basis == "compiled"
    result = dataclasses.replace(SPEC, basis="lowered").evaluate("workload = lambda a, b: a")
    assert (result.verdict, result.basis) == ("wrong", "lowered")


def test_a_node_without_the_targets_chip_measures_nothing():
    on_device = JudgeSpec(SPEC.workload, "tpu-v6e", 60, allow_unconfined=True, on_device=True)
    with pytest.raises(InputError, match="devices are not tpu-v6e"):
        on_device.evaluate(SPEC.workload.seed_source)
