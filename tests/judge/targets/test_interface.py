"""Every class of target answers what a search, a cluster and a profile ask of it."""

import pickle

import pytest

from maxagent import InputError
from maxagent.judge import find_target
from maxagent.judge.targets.amd import AbsentAmd, PresentAmd
from maxagent.judge.targets.nvidia import LoweredNvidia, PresentNvidia
from maxagent.judge.targets.tpu import CompiledTpu, LoweredTpu, PresentTpu
from maxagent.kernels.hardware import chips


@pytest.mark.parametrize(
    ("kind", "name", "evidence", "absent_kind", "has_estimates"),
    [
        (LoweredTpu, "tpu-v6e", "estimated", LoweredTpu, True),
        (CompiledTpu, "tpu-v6e", "estimated", LoweredTpu, True),
        (PresentTpu, "tpu-v6e", "measured", LoweredTpu, True),
        (LoweredNvidia, "h100", None, LoweredNvidia, False),
        (PresentNvidia, "h100", "measured", LoweredNvidia, False),
        (AbsentAmd, "mi300x", "estimated", AbsentAmd, True),
        (PresentAmd, "mi300x", "measured", AbsentAmd, True),
    ],
)
def test_a_worker_can_judge_for_any_chip_without_it(kind, name, evidence, absent_kind, has_estimates):
    target = pickle.loads(pickle.dumps(kind(name, chips()[name])))
    assert (target.evidence, target.has_estimates, target.is_detectable) == (evidence, has_estimates, True)
    absent = target.without_device("lowered")
    assert type(absent) is absent_kind and not absent.has_device
    assert (absent.name, absent.platform, absent.language) == (name, target.platform, target.language)


@pytest.mark.parametrize(("name", "dtype"), [("cpu", "float32"), ("pjrt:cpu", "float32"), ("pjrt:metal", "bfloat16")])
def test_a_device_that_is_in_no_table_is_judged_only_on_itself(name, dtype):
    target = find_target(name)
    assert target.without_device() is target and target.has_device and target.default_dtype == dtype
    assert not target.has_estimates and not target.is_detectable


@pytest.mark.parametrize(("kind", "name"), [(LoweredNvidia, "h100"), (AbsentAmd, "mi300x"), (PresentAmd, "mi300x")])
def test_a_whole_model_is_refused_where_xla_has_no_time(kind, name):
    with pytest.raises(InputError, match="XLA cannot compile"):
        kind(name, chips()[name]).require_xla()
