"""Reading an AMD GPU's assembly."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maxagent.judge.cost_model.amd import isa

NESTS = st.recursive(st.just("v_add_f32 v0, v0, v1"), lambda inner: st.lists(inner, min_size=1, max_size=3))


@given(st.lists(NESTS, max_size=4))
def test_loops_are_read_as_they_nest(nest):
    def written(item, label):
        if isinstance(item, str):
            return f"\t{item} ; a comment: with a colon\n"
        body = "".join(written(inner, f"{label}_{place}") for place, inner in enumerate(item))
        return f"{label}:\n\t.p2align 4\n\ts_nop 0\n{body}\ts_cbranch_scc1 {label}\n"

    def read(region):
        return [
            read(inner) if isinstance(inner, isa.Region) else "v_add_f32 v0, v0, v1"
            for inner in region.items
            if getattr(inner, "unit", "") != "scalar"
        ]

    assert read(isa.read_code("".join(written(inner, f".LBB{place}") for place, inner in enumerate(nest)))) == nest


@pytest.mark.parametrize(
    ("line", "unit", "cycles", "nbytes"),
    [
        ("buffer_store_short v0, v1, s[0:3], 0 offen", "store", 4, 2),
        ("buffer_load_ushort v0, v1, s[0:3], 0 offen", "load", 4, 2),
        ("global_load_dwordx4 v[0:3], v1, off", "load", 4, 16),
        ("scratch_load_dword v0, off, off", "load", 4, 0),
        ("v_mfma_f32_32x32x8_bf16 a[0:15], v[0:1], v[2:3], a[0:15]", "mfma", 32, 0),
        ("v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[4:7], v[8:11], v[0:3], v1, v2 cbsz:4 blgp:4", "mfma", 16, 0),
        ("v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[4:11], v[12:19], v[0:3]", "mfma", 32, 0),
    ],
)
def test_an_instruction_has_its_unit_and_cost(line, unit, cycles, nbytes):
    assert isa.read_code(line).items == (isa.Instruction(unit, cycles, nbytes),)
