"""Requests and replies come through the process boundary as they were."""

import math
from pathlib import Path

from maxagent.migration import entries
from maxagent.migration.protocol.calls import RecordReply
from maxagent.migration.protocol.cases import Case, CaseReplay, ExpectedResult, Trial, WeightRecipe, WeightStatistics
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.protocol.labels import ResultLabel
from maxagent.migration.protocol.observation import FileObservations
from maxagent.sandbox import Entry


def test_a_recording_keeps_its_infinities_positions_and_labels():
    label = ResultLabel("submodule fc: output", "submodule", "fc", (2, 3))
    trial = Trial(description="", expected=[ExpectedResult(label=label, largest_noise=math.inf, total_noise=0)])
    case = Case(number=0, example=0, path="", name="Net", classes={"": [("net.py", "Net")]}, trials=[trial])
    case.argument_tree, case.seeded_weights = {"constant": -math.inf}, {"weight": WeightRecipe(1, [2], 0.0, 1.0)}
    observations = {"net.py": FileObservations({(1, 0, 1, 4): frozenset({"tensor", "rank=2"})}, [7])}
    reply = RecordReply({"net.py": RaisedError("OSError", "gone", "net.py", 3)}, [case], observations)

    def echo(request: None) -> RecordReply:
        return reply

    assert entries.record_examples.decode_reply(Entry(echo).answer("null")) == reply


def test_a_replay_keeps_the_statistics_of_unset_weights():
    replay = CaseReplay(fresh_statistics={"weight": WeightStatistics(size=2, mean=math.nan, deviation=math.inf)})
    statistics = CaseReplay.model_validate_json(replay.model_dump_json()).fresh_statistics["weight"]
    assert math.isnan(statistics.mean) and statistics.deviation == math.inf


def test_an_error_is_cut_and_placed_at_the_innermost_line_outside_the_library():
    namespace = {}
    exec(compile("def fail():\n    raise ValueError('a\\n  b' * 9)", "/src/library/ops.py", "exec"), namespace)
    try:
        exec(compile("\nfail()", "/src/net.py", "exec"), namespace)
    except ValueError as error:
        raised = RaisedError.of(error, Path("/src"), limit=16, library="library")
    assert raised == RaisedError("ValueError", "a ba…", "net.py", 2)
    assert str(raised) == "ValueError: a ba… (net.py, line 2)"
