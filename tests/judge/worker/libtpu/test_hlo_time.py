"""The time of XLA's own operations, from modules that are written as libtpu prints them."""

import pytest

from maxagent.judge.cost_model.tpu.rates import DMA_LATENCY_SECONDS, TpuRates
from maxagent.judge.worker.libtpu.hlo_time import HloTimer
from maxagent.judge.worker.libtpu.schedule import Dumps

# At these rates a time is a count of bundles or bytes.
RATES = TpuRates(seconds_per_bundle=1, bytes_per_second=1, peak_flops_per_second=1, link_bytes_per_second=1)
ARRAY, ARRAY_BYTES = "f32[256,128]{1,0}", 4 * 256 * 128
ROW, ROW_BYTES = "f32[1,128]{1,0}", 4 * 128
CALLEES = f"""
%first_row (p: f32[256,128]) -> f32[1,128] {{
  %p = {ARRAY} parameter(0)
  ROOT %sliced = {ROW} slice(%p), slice={{[0:1], [0:128]}}
}}
%summing (p: f32[256,128]) -> f32[256,128] {{
  %p = {ARRAY} parameter(0)
  ROOT %sum = {ARRAY} all-reduce(%p), replica_groups={{{{0,1}},{{2,3}}}}
}}
%below_limit (state: (s32[], s32[])) -> pred[] {{
  %state = (s32[], s32[]) parameter(0)
  %counter = s32[] get-tuple-element(%state), index=0
  %limit = s32[] get-tuple-element(%state), index=1
  ROOT %goes_on = pred[] compare(%counter, %limit), direction=LT
}}
%count_by_three (state: (s32[], s32[])) -> (s32[], s32[]) {{
  %state = (s32[], s32[]) parameter(0)
  %counter = s32[] get-tuple-element(%state), index=0
  %limit = s32[] get-tuple-element(%state), index=1
  %three = s32[] constant(3)
  %next = s32[] add(%counter, %three)
  ROOT %carried = (s32[], s32[]) tuple(%next, %limit)
}}
"""


def module_with(*instructions):
    lines = [
        f"%x = {ARRAY} parameter(0)",
        f"%row = {ROW} parameter(1)",
        "%unknown = s32[] parameter(2)",
        "%two = s32[] constant(2)",
        "%twelve = s32[] constant(12)",
        *instructions,
    ]
    body = "".join(f"  {line}\n" for line in lines)
    return f"{CALLEES}ENTRY %main (x: f32[256,128]) -> f32[256,128] {{\n{body}}}"


def timed(folder, *instructions):
    return HloTimer(module_with(*instructions), Dumps(folder), RATES, cores=1, kernel_names=["kernel"])


@pytest.mark.parametrize(
    ("instruction", "moved_bytes"),
    [
        (f"%y = {ARRAY} negate(%x)", 2 * ARRAY_BYTES),
        ("%y = f32[256,128]{1,0:T(8,128)S(1)} negate(%x)", ARRAY_BYTES),
        (f"%y = {ROW} fusion(%x), kind=kLoop, calls=%first_row", 2 * ROW_BYTES),
        (f"%y = {ARRAY} dynamic-update-slice(%x, %row)", 2 * ROW_BYTES),
        (f"%y = {ROW} call(%x), to_apply=%first_row", 2 * ROW_BYTES),
        (f"%y = {ARRAY} copy-done(%x)", ARRAY_BYTES),
        (f'%y = {ARRAY} custom-call(%x), custom_call_target="AllocateBuffer"', 0),
        (f'%kernel.1 = {ARRAY} custom-call(%x), custom_call_target="tpu_custom_call"', 0),
    ],
)
def test_an_instruction_moves_only_what_it_needs(tmp_path, instruction, moved_bytes):
    assert timed(tmp_path, instruction).total().traffic_seconds == moved_bytes


@pytest.mark.parametrize(
    ("instruction", "sent_bytes"),
    [
        (f"%y = {ARRAY} all-reduce(%x), replica_groups=[2,4]<=[8]", 2 * ARRAY_BYTES * 3 / 4),
        (f"%y = {ARRAY} all-gather-start(%row), replica_groups={{{{0,1,2,3}}}}", 3 * ROW_BYTES),
        (f"%y = {ARRAY} collective-permute(%x), source_target_pairs={{{{0,1}}}}", ARRAY_BYTES),
        (f"%y = {ARRAY} async-start(%x), calls=%summing", ARRAY_BYTES),
    ],
)
def test_a_collective_is_charged_what_each_device_sends(tmp_path, instruction, sent_bytes):
    total = timed(tmp_path, instruction).total()
    assert total.seconds == total.link_seconds == sent_bytes


@pytest.mark.parametrize(
    ("limit", "note", "iterations", "is_counted"),
    [("twelve", "", 4, True), ("unknown", ', "known_trip_count":{"n":"7"}', 7, True), ("unknown", "", 1, False)],
)
def test_a_loop_is_charged_the_iterations_that_can_be_counted(tmp_path, limit, note, iterations, is_counted):
    timer = timed(
        tmp_path,
        f"%initial = (s32[], s32[]) tuple(%two, %{limit})",
        f"%y = (s32[], s32[]) while(%initial), condition=%below_limit, body=%count_by_three{note}",
    )
    assert timer.seconds_by_instruction == {"next": iterations * (12 + DMA_LATENCY_SECONDS)}
    assert bool(timer.total().blind_spots) != is_counted


def test_a_schedule_runs_once_for_each_window_and_its_minor_branch_once_for_each_reduction(tmp_path):
    bundles = [
        "%1 = vnop /* Start region 1 */",
        "%2 = sbr.rel (%p) target = $region2",
        "%3 = vadd",
        "%4 = vnop /* Start region 2 */",
        "%5 = sbr.rel (%q) target = $region1",
    ]
    text = "\n".join(f"{number:#6x}   : > {{ {bundle} }}" for number, bundle in enumerate(bundles))
    (tmp_path / "1-y-70-final_bundles.txt").write_text(text)
    total = timed(tmp_path, '%y = s32[] negate(%two), backend_config={"iteration_bounds":["3","8"]}').total()
    assert total.bound == "compute" and total.seconds == pytest.approx(4 * 24 + 3)
