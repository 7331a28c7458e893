"""What crosses the process boundary arrives as it was sent, and a child cannot say more than it may."""

import json

import pytest

from maxagent.judge import entries
from maxagent.judge.protocol.replies import Assessment, Rejection


def rejection_from_child(**fields):
    reply = entries.trace_candidate.decode_reply(json.dumps({"verdict": "wrong", "reason": "", **fields}))
    assert isinstance(reply, Rejection)
    return reply


@pytest.mark.parametrize("verdict", ["correct", "timeout", None, ["wrong"]])
def test_a_child_can_claim_only_a_verdict_against_the_kernel(verdict):
    assert rejection_from_child(verdict=verdict).verdict == "crashed"


def test_what_a_child_says_is_cut_to_size():
    assert rejection_from_child(reason="a" * 10**6).reason == "a" * 2000
    assert rejection_from_child(diagnosis={"advice": "a" * 10**6}).diagnosis == {}
    facts = {"line": 3, "region": [[0, 1]], "stage": None, "time_ms": 1}
    assert rejection_from_child(diagnosis=facts).diagnosis == {"line": 3}


def test_a_reason_may_quote_bytes_that_are_no_text():
    assert rejection_from_child(reason="caf\udce9").reason == "caf\udce9"


def test_a_diagnosis_keeps_its_order_and_its_numbers():
    facts = {"vmem_limit_bytes": 120795955.2, "grid_steps": 4, "bound": "memory", "vmem_bytes": 7}
    sent = Assessment(flops=1, kernel_shares={}, diagnosis=facts)
    received = entries.lower_for_tpu.decode_reply(sent.model_dump_json())
    assert json.dumps(received.diagnosis) == json.dumps(facts)
