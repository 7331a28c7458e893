import pytest

from maxagent.errors import InputError
from maxagent.tuning.choices import choices_for, parse_knobs
from maxagent.tuning.literals import LiteralFinder


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ("BLOCK_M, HEADS = 128, 8\nMIN_BLOCK = 8\nblock_idx = 1", {"block_m": 128}),
        ("def ran(x, eps=1, tiling=(8, 16), *, bk=32): ...", {"tiling_0": 8, "tiling_1": 16, "bk": 32}),
        ("def other(block=8): ...", {}),
        ("class Config:\n    kv_block: int = field(default=256)\n    window: int = 64", {"kv_block": 256}),
        ("def ran():\n    return 2 * inner(x, 4, sizes=BlockSizes(q=128), axis=1).sum()", {"q": 128}),
        ("def ran(block=None):\n    block = block or min(512, n)\n    steps = n // 128", {"block": 512}),
        ("CONFIG = {'tile_n': 256, 'seq': 2048}", {"tile_n": 256}),
        ("def ran():\n    blocks = pl.BlockSpec(block_shape=(8, 128))", {}),
        ("ROWS = 100\ndef ran(fused=True): ...", {"rows": 100, "fused": True}),
    ],
)
def test_block_sizes_are_found_by_their_names(code, found):
    literals = LiteralFinder("f.py", named=["rows", "fused"]).in_module(code, functions=["ran"])
    assert {literal.label: literal.value for literal in literals} == found and len(literals) == len(found)
    for _, line, start, end in (literal.place for literal in literals):
        assert code.split("\n")[line - 1][start:end] in map(repr, found.values())


def test_choices_lie_around_the_default_and_within_the_inputs():
    assert choices_for(128, {8, 1536}) == [64, 128, 256, 384, 512, 768, 1024, 1536]
    assert choices_for(1024, {1024}) == [256, 512, 1024]
    assert choices_for(2, {4096}) == [1, 2, 4, 8, 16]


def test_knob_options():
    assert parse_knobs(["Block_Q = 128, 256", "rows"]) == {"block_q": [128, 256], "rows": None}
    for option in ("=1", "a=", "a=b", "a=(1,2)"):
        with pytest.raises(InputError, match="Cannot read --knob"):
            parse_knobs([option])
