"""From a repository to a patch. The search itself is `evolve`'s, so each of these judges only the defaults."""

import dataclasses
import subprocess

import pytest
from repositories import write_files

import maxagent
from maxagent.kernels.imports.record import imported_files
from maxagent.kernels.knobs import write_knobs
from maxagent.runs import Store
from maxagent.source_files import read_source
from maxagent.tuning import change_for

SIZES = b"\xef\xbb\xbf# \xc3\xa9\r\nNAME = '\xc3\xa9'; BLOCK_ROWS = 8\nUNUSED_BLOCK = 0x80\r\nHALF = BLOCK_ROWS // 2"
REPOSITORY = {
    "pyproject.toml": "",
    "my src/ops/__init__.py": "",
    "my src/ops/sizes.py": SIZES,
    "my src/ops/double.py": """
        import dataclasses
        from jax.experimental import pallas as pl
        from .sizes import HALF

        @dataclasses.dataclass(frozen=True)
        class Tiles:
            rows: int
            columns: int

        def double(x, tiles=None):
            tiles = tiles or Tiles(len(x) // 2, x.shape[1] // 2)
            spec = pl.BlockSpec((tiles.rows, tiles.columns), lambda i, j: (i, j))
            def body(x, out):
                out[...] = 2 * x[...]
            grid = len(x) // tiles.rows, x.shape[1] // tiles.columns
            return pl.pallas_call(body, x, grid=grid, in_specs=[spec], out_specs=spec)(x)

        def by_rows(x):
            return double(x, Tiles(2 * HALF, x.shape[1]))
    """,
    "model.py": """
        from ops import double as kernels
        from ops.double import Tiles, double
        from elsewhere import other
        same = double(x, tiles=Tiles(rows=8, columns=128))
        also = kernels.double(x, tiles=Tiles(rows=8, columns=128))
        different = double(x, tiles=Tiles(rows=8, columns=256))
        unrelated = other.double(x, tiles=Tiles(rows=8, columns=128))
    """,
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path / "repository", REPOSITORY))
    return tmp_path / "repository"


def tuned(call, values, **options):
    """The knobs that were found, a candidate with these values, and its change."""
    result = maxagent.tune(
        f"my src/ops/double.py:{call}", target="tpu-v6e", evaluations=1, confirm_seconds=0, **options
    )
    assert result.search.seed.is_correct and not result.change.values
    candidate = dataclasses.replace(result.search.seed, source=write_knobs(result.search.seed.source, values))
    with Store("runs") as store:
        return result.knobs, candidate, change_for(store.search_run(result.search.run), candidate)


def applied(command, change):
    subprocess.run(command, input=change.patch.encode(errors="surrogateescape"), cwd=change.root, check=True)


def test_the_patch_of_a_constant_gives_the_very_files_that_were_judged(root):
    knobs, candidate, change = tuned("by_rows(f32[32, 256])", {"BLOCK_ROWS": 16})
    assert knobs == {"BLOCK_ROWS": [4, 8, 16, 32, 64]} and change.call is None
    assert "kernel itself" in change.notes[0] and "float32[32, 256]" in change.notes[1]
    sizes = root / "my src/ops/sizes.py"
    applied(["git", "apply"], change)
    assert sizes.read_bytes() == SIZES.replace(b"ROWS = 8", b"ROWS = 16")
    assert read_source(sizes) == imported_files(candidate.source)["ops/sizes.py"]
    applied(["patch", "-p1", "--reverse"], change)
    assert sizes.read_bytes() == SIZES


def test_what_a_function_makes_of_none_is_the_start_and_only_its_matching_calls_are_patched(root):
    knobs, _, change = tuned("double(f32[16, 256])", {"ROWS": 16}, knobs=["rows=8,16"])
    assert knobs == {"ROWS": [8, 16], "COLUMNS": [64, 128, 256]}
    assert "tiles=Tiles(rows=16, columns=128)," in change.call
    applied(["git", "apply"], change)
    assert [line.split()[0] for line in (root / "model.py").read_text().splitlines() if "=16" in line] == [
        "same",
        "also",
    ]


def test_a_knob_that_is_not_there_is_refused(root):
    with pytest.raises(maxagent.InputError, match=r"names depth.*found: block_rows"):
        maxagent.tune("my src/ops/double.py:by_rows(f32[8, 128])", target="tpu-v6e", knobs=["depth", "block_rows=16"])
