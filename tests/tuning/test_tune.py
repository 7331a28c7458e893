"""From a repository to a patch. The search itself is `evolve`'s, so each of these judges only the defaults."""

import dataclasses
import subprocess
import types

import jax
import numpy as np
import pytest
from repositories import write_files

import maxagent
from maxagent.kernels.knobs import write_knobs
from maxagent.runs import Store
from maxagent.source_files import read_source
from maxagent.tuning import change_for

SIZES = "BLOCK_ROWS = 8\nUNUSED_BLOCK = 0x80\nHALF = BLOCK_ROWS // 2"
# Each kernel leaves out the last rows, unless its blocks divide them.
DOUBLE = """\
import dataclasses
import jax
from jax.experimental import pallas as pl
from .sizes import HALF

@dataclasses.dataclass(frozen=True)
class Tiles:
\trows: int
\tcolumns: int

def double(x, tiles=None):
\ttiles = tiles or Tiles(len(x) // 2, x.shape[1] // 2)
\tspec = pl.BlockSpec((tiles.rows, tiles.columns), lambda i, j: (i, j))
\tdef body(x, out):
\t\tout[...] = 2 * x[...]
\tgrid = len(x) // tiles.rows, x.shape[1] // tiles.columns
\treturn pl.pallas_call(body, x, grid=grid, in_specs=[spec], out_specs=spec)(x)

def by_rows(x):
\t'''Twice é.'''
\treturn "é" and double(x, Tiles(2 * HALF, x.shape[1]))

def _body(x, out):
\tout[: 2 * HALF] = 2 * x[: 2 * HALF]

# No guard can be put in a lambda, as none can in an installed function.
twice = lambda x, block_n: pl.pallas_call(
\t_body, x, grid=(len(x) // (2 * HALF), x.shape[1] // block_n),
\tin_specs=[spec := pl.BlockSpec((2 * HALF, block_n), lambda i, j: (i, j))], out_specs=spec,
)(sharing(x))

def sharing(x):
\tspec = pl.BlockSpec((2 * HALF, x.shape[1]), lambda i: (i, 0))
\treturn pl.pallas_call(_body, x, grid=len(x) // (2 * HALF), in_specs=[spec], out_specs=spec)(x)"""
ON_DISK = DOUBLE.replace("\n", "\r\n").encode("utf-8-sig")
REPOSITORY = {
    "pyproject.toml": "",
    "my src/ops/__init__.py": "",
    "my src/ops/sizes.py": SIZES,
    "my src/ops/double.py": ON_DISK,
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path / "repository", REPOSITORY))
    return tmp_path / "repository"


def tuned(call, *all_values, **options):
    """The knobs that were found, and the change for a candidate with each of these values."""
    result = maxagent.tune(
        f"my src/ops/double.py:{call}", target="tpu-v6e", evaluations=1, confirm_seconds=0, **options
    )
    assert result.search.seed.is_correct and not result.change.values
    seed = result.search.seed
    candidates = [dataclasses.replace(seed, source=write_knobs(seed.source, values)) for values in all_values]
    with Store("runs") as store:
        return result.knobs, *(change_for(store.search_run(seed.run), candidate) for candidate in candidates)


def applied(command, change):
    subprocess.run(command, input=change.patch.encode(errors="surrogateescape"), cwd=change.root, check=True)


def grid_of(function, *shape, dtype=np.float32, **options):
    return jax.make_jaxpr(lambda x: function(x, **options))(np.zeros(shape, dtype)).eqns[0].params["grid_mapping"].grid


def patched(root):
    text = read_source(root / "my src/ops/double.py").replace("from .sizes import HALF", SIZES)
    exec(text, namespace := {"__name__": __name__})
    return types.SimpleNamespace(**namespace)


def test_a_constant_changes_only_at_the_shape_that_was_judged(root):
    knobs, change = tuned("by_rows(f32[32, 256])", {"BLOCK_ROWS": 16})
    assert knobs == {"BLOCK_ROWS": [4, 8, 16, 32, 64]} and change.call is None and "kernel itself" in change.notes[0]
    applied(["git", "apply"], change)
    by_rows, content = patched(root).by_rows, (root / "my src/ops/double.py").read_bytes()
    assert by_rows.__doc__ == "Twice é." and content.count(b"\n") == content.count(b"\r\n") and b"    " not in content
    assert [grid_of(by_rows, rows, 256) for rows in (32, 24, 8)] == [(2, 1), (3, 1), (1, 1)]
    assert grid_of(by_rows, 32, 256, dtype=np.float16) == (4, 1)
    applied(["patch", "-p1", "--binary", "--reverse"], change)
    assert (root / "my src/ops/double.py").read_bytes() == ON_DISK


def test_what_a_function_makes_of_none_is_the_start_and_a_callers_own_blocks_stay(root):
    knobs, change = tuned("double(f32[16, 256])", {"ROWS": 16}, knobs=["rows=8,16"])
    assert knobs == {"ROWS": [8, 16], "COLUMNS": [64, 128, 256]}
    applied(["git", "apply"], change)
    ops = patched(root)
    assert grid_of(ops.double, 16, 256) == (1, 2) and grid_of(ops.double, 48, 256) == (2, 2)
    assert grid_of(ops.double, 16, 256, tiles=ops.Tiles(8, 256)) == (2, 1)


def test_where_no_guard_gives_the_judged_program_there_is_a_guarded_call_or_a_note(root):
    knobs = ["block_rows=16", "block_n=256"]
    _, constant, argument = tuned("twice(f32[32, 256], block_n=128)", {"BLOCK_ROWS": 16}, {"BLOCK_N": 256}, knobs=knobs)
    assert (constant.patch, constant.call, argument.patch) == (None, None, None)
    assert "BLOCK_ROWS in ops/sizes.py, line 1" in constant.notes[-1]
    exec(argument.call.replace("from ops.double import twice", ""), call := {"twice": lambda x, block_n: block_n})
    assert [call["tuned"](np.zeros((32, columns), np.float32)) for columns in (256, 384)] == [256, 128]


def test_a_knob_that_is_not_there_is_refused(root):
    with pytest.raises(maxagent.InputError, match=r"names depth.*found: block_rows"):
        maxagent.tune("my src/ops/double.py:by_rows(f32[8, 128])", target="tpu-v6e", knobs=["depth", "block_rows=16"])
