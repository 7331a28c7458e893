import sys

import numpy as np
import pytest
from repositories import write_files

from maxagent.errors import InputError
from maxagent.judge import find_target
from maxagent.judge.user_files import function_kernel
from maxagent.kernels.workload import load_workload


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    echo = "import collections\nPair = collections.namedtuple('Pair', 'a b')\necho = lambda *given, **named: (given, named)"
    monkeypatch.chdir(write_files(tmp_path, {"echoes.py": echo}))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("echoes", None)


def run(source):
    exec(source, module := {})
    return module


def arguments_of(call, shape=None):
    """What the function gets."""
    workload = load_workload(f"echoes:echo({call})", "tpu", shape)
    module = run(workload.source)
    module.get("CONFIG", {}).update(workload.shape)
    return module["workload"](*module["create_inputs"]())


def test_the_function_gets_its_arrays_pytrees_and_constants():
    call = "{'w': bf16[n=4, 2 * n]}, -1, f32, pair=Pair(f32[()], bool[3]), scale=n**-0.5, mode='a=1', causal=True"
    (tree, scalar, dtype), named = arguments_of(call, "n=16")
    assert (tree["w"].shape, str(tree["w"].dtype), scalar, np.dtype(dtype)) == ((16, 32), "bfloat16", -1, np.float32)
    assert (named.pop("pair").b.dtype, named) == (bool, {"scale": 0.25, "mode": "a=1", "causal": True})


def test_integers_hold_valid_values():
    call = "i32[8](sum=100), i32[2, 5](offsets=64), i32[3, 4](min=1, max=12, distinct=True, sorted=True), i32[2](values=[3, 4])"
    (groups, offsets, pages, given), _ = arguments_of(call)
    assert groups.sum() == 100 and len(set(groups)) > 1 and groups.dtype == np.int32
    assert (offsets[:, 0] == 0).all() and (offsets[:, -1] == 64).all() and (np.diff(offsets) >= 0).all()
    assert sorted(pages.ravel()) == list(range(1, 13)) and (np.diff(pages) > 0).all() and list(given) == [3, 4]


def test_counts_follow_the_lengths_that_they_count():
    module = run(load_workload("echoes.py:echo(f32[64, 4], i32[4](sum=64), i32[999](max=63))", "tpu").source)
    module["LENGTH_64"] = 16
    rows, groups, indices = module["create_inputs"]()
    assert (len(rows), groups.sum(), indices.max()) == (16, 16, 15)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("", ((1,), {"y": 2, "causal": True})),
        ("(causal=False, block=8)", ((1,), {"y": 2, "causal": False, "block": 8})),
        ("(y, None, z=x0)", ((2, None), {"z": 1})),
    ],
)
def test_a_function_as_a_kernel_is_called_like_the_reference_unless_it_says_otherwise(kernel, expected):
    name = "echoes:echo(f32[4], y=f32[4], causal=True)"
    source = function_kernel(f"echoes:echo{kernel}", name, load_workload(name, "tpu"), find_target("cpu"))
    assert run(source)["workload"](1, 2) == expected


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("echoes:echo", "needs example inputs"),
        ("absent.module:echo(f32[4])", "no module absent"),
        ("absent.py:echo(f32[4])", "does not exist"),
        ("echoes:echo(f32[4]", "Cannot read the arguments"),
        ("echoes:echo(f32[4], a=1, a=2)", "each once"),
        ("echoes:echo(fp16[4])", "no dtype fp16"),
        ("echoes:echo(f32[n])", "n=128"),
        ("echoes:echo(f32[n=2], f32[n=3])", "both 2 and 3"),
        ("echoes:echo(f32[0])", "positive"),
        ("echoes:echo(i32[4])", "sum=N"),
        ("echoes:echo(f32[4](sum=3))", "mean and std"),
    ],
)
def test_a_bad_call_is_explained(name, phrase):
    with pytest.raises(InputError, match=phrase):
        load_workload(name, "tpu")
