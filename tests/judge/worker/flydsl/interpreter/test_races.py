"""Waits, barriers and garbage, in kernels that are lowered and interpreted in this process."""

import runpy

import numpy as np
import pytest
from flydsl_kernels import flydsl
from judging import needs_flydsl

from maxagent.judge.worker.flydsl.interpreter.machine import RunOptions, execute

pytestmark = needs_flydsl

SETUP = """from flydsl._mlir.dialects import rocdl
source = fx.rocdl.get_buffer_rsrc(fx.get_iter(fx.rocdl.make_buffer_tensor(x, max_size=False)))
target, offset = fx.to_llvm_ptr(fx.get_iter(lds) + t // 64 * 64), fx.Int32(4 * (row * 128 + t))
zero, extra = fx.Int32(0).ir_value(), fx.Float32(0)
"""
ASSEMBLY = 'llvm.inline_asm(None, [], "{}", "", has_side_effects=True)'
LOAD = "extra += fx.Float32(fx.rocdl.raw_ptr_buffer_load(fx.Float32.ir_type, source, offset + {}, fx.Int32(0)))"
STEPS = {
    "copy": "fx.rocdl.buffer_load_to_lds(source, target, offset)",
    "copy elsewhere": "fx.rocdl.buffer_load_to_lds(source, fx.to_llvm_ptr(fx.get_iter(lds) + (128 + t // 64 * 64)), offset)",
    "async copy": "rocdl.raw_ptr_buffer_load_async_lds(source, target, fx.Int32(4).ir_value(), offset.ir_value(), zero, zero)",
    "second array": "allocator.allocate(fx.Array[fx.Float32, 128, 16]).peek().view(fx.make_layout(128, 1))[t] = extra",
    "by integer": "target = llvm.inttoptr(target.type, llvm.ptrtoint(fx.Int32.ir_type, target))",
    "store": "lds[t] = x[row, t]",
    "read own": "extra += lds[t]",
    "read other": "extra += lds[127 - t]",
    "start read": "later = lds[127 - t]",
    "use read": "extra += later",
    "load": LOAD.format(0),
    "load beside": LOAD.format(4),
    "load far": LOAD.format(64),
    "barrier": "fx.gpu.barrier()",
    "bare barrier": "fx.rocdl.s_barrier()",
    "release": 'llvm.fence(llvm.AtomicOrdering.release, syncscope="workgroup")',
    "keep order": "fx.rocdl.sched_barrier(0)",
    "mark": "fx.rocdl.asyncmark()",
    "lgkmcnt 0": "fx.rocdl.s_waitcnt(lgkmcnt=0)",
    "first wave waits": "if t < 64:\n    fx.rocdl.s_waitcnt(vmcnt=0)",
    "wait and barrier": ASSEMBLY.format(r"s_waitcnt vmcnt(0)\ns_barrier"),
    "barrier and wait": ASSEMBLY.format(r"s_barrier\ns_waitcnt vmcnt(0)"),
    **{f"vmcnt {left}": f"fx.rocdl.s_waitcnt(vmcnt={left})" for left in range(3)},
    **{f"marks {left}": f"fx.rocdl.wait_asyncmark({left})" for left in range(2)},
}


def errors_in(body, folder):
    import torch

    from maxagent.judge.worker.flydsl import internals, recording

    source = flydsl(body, lds=256).replace(
        "lds = fx.SharedAllocator()", "allocator = fx.SharedAllocator(); lds = allocator"
    )
    (folder / "kernel.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLYDSL_GPU_ARCH", "gfx950")
        program, _ = recording.record(runpy.run_path(str(folder / "kernel.py"))["workload"], [torch.empty(2, 128)])
        module = internals.Compilation(program.calls[0]).lowered
    inputs = [np.arange(256, dtype=np.float32).view(np.uint8)]
    return [found.text for found in execute(program, [module], inputs, "gfx950", RunOptions()).findings.of("error")]


@pytest.mark.parametrize(
    ("racy", "phrase", "repaired"),
    [
        ("copy, bare barrier, read other", "covers the write", "copy, barrier, read other"),
        ("copy, barrier and wait, read other", "covers the write", "copy, wait and barrier, read other"),
        ("copy, first wave waits, bare barrier, read other", "covers the write", "copy, release, bare barrier, read other"),
        ("async copy, barrier, read other", "covers the write", "async copy, vmcnt 0, barrier, read other"),
        ("async copy, read own", "its own copy", "copy, read own"),
        ("async copy, store", "overwrites LDS", "async copy, vmcnt 0, store"),
        ("second array, by integer, copy, read own", "its own copy", "second array, copy, read own"),
        ("async copy, mark, marks 1, read own", "its own copy", "async copy, mark, mark, marks 1, read own"),
        ("copy elsewhere, copy, vmcnt 1, bare barrier, read other", "covers the write", "copy, copy elsewhere, vmcnt 1, bare barrier, read other"),
        ("async copy, load, vmcnt 1, read own", "its own copy", "async copy, keep order, load, vmcnt 1, read own"),
        ("async copy, keep order, load, load beside, vmcnt 2, read own", "its own copy", "async copy, keep order, load, load far, vmcnt 2, read own"),
        ("store, bare barrier, read other", "covers the write", "store, lgkmcnt 0, bare barrier, read other"),
        ("store, barrier, start read, bare barrier, store, use read", "covers the read", "store, barrier, start read, use read, bare barrier, store"),
    ],
)  # fmt: skip
def test_an_access_in_flight_races_until_a_wait_covers_it(tmp_path, racy, phrase, repaired):
    def errors(steps, name):
        (tmp_path / name).mkdir()
        body = "\n".join(STEPS[step] for step in steps.split(", "))
        return errors_in(f"{SETUP}{body}\nout[row, t] = extra", tmp_path / name)

    assert any(phrase in text for text in errors(racy, "racy"))
    assert not errors(repaired, "repaired")


@pytest.mark.parametrize(("summed", "is_tolerated"), [("x[row, t] - word", True), ("x[row, t]", False)])
def test_a_broadcast_word_may_be_reused_only_for_a_reduction_that_depends_on_it(tmp_path, summed, is_tolerated):
    body = "\n".join(
        [
            "lds[t] = x[row, t]",
            "fx.gpu.barrier()",
            "word = lds[0]",
            f"total = {summed}",
            *(f"total += fx.gpu.shuffle_xor(total, {2**step}, 64)" for step in range(6)),
            *["total = total * total + 1"] * 20,
            "if t == 0:\n    lds[0] = total",
            "out[row, t] = word",
        ]
    )
    assert bool(errors_in(body, tmp_path)) != is_tolerated
