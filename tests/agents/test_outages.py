"""Jobs on `cpu` whose model is away or of no use."""

from scripted import code, error

import maxagent as api
from maxagent.agents.models import client

WORKLOAD = """import jax
def create_inputs(dtype="float32"):
    return jax.random.normal(jax.random.key(0), (256, 128), dtype)
def workload(x):
    return jax.nn.relu(x) * 2
"""
DOUBLED_FIRST = WORKLOAD.replace("relu(x) * 2", "relu(x * 2)")


def test_a_search_with_time_left_outlasts_an_outage(script, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 1.0)
    script.answers, script.otherwise = ["OK", *[error(503, "overloaded")] * 8], code(DOUBLED_FIRST)
    (file := tmp_path / "relu.py").write_text(WORKLOAD)
    options = {"target": "cpu", "evaluations": 2, "seconds": 600, "runs": tmp_path / "runs"}
    assert api.evolve(file, start_from=file, llm=api.Llm(), **options).stopped_because == "the evaluations were used up"


def test_plain_jax_from_the_model_is_no_kernel(script, tmp_path):
    script.answers = ["A plan.", code(WORKLOAD)]
    (file := tmp_path / "relu.py").write_text(WORKLOAD)
    result = api.write_kernel(file, target="cpu", attempts=1, evaluations=1, runs=tmp_path / "runs")
    assert "rules took over" in result.notes[0]
    assert any("pallas_call" in candidate.source for candidate in api.leaderboard(runs=tmp_path / "runs").candidates)
