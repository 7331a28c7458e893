"""Reading MLIR's text."""

from hypothesis import given
from hypothesis import strategies as st
from judging import needs_flydsl

from maxagent.judge.worker.flydsl import ir


@needs_flydsl
@given(st.sampled_from(["f16", "bf16", "f32", "i8", "i64"]), st.binary(min_size=8, max_size=8), st.integers(1, 200))
def test_a_constant_reads_back_as_mlir_prints_it(name, pattern, count):
    from flydsl._mlir import ir as mlir

    kind = f"vector<{count}x{name}>"
    raw = (pattern * count)[: ir.parse_type(kind).nbytes]
    with mlir.Context():
        printed = str(mlir.Attribute.parse(f'dense<"0x{raw.hex()}"> : {kind}'))
    assert ir.constant(printed, kind).tobytes() == raw
