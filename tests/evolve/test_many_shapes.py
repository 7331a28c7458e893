"""Jobs with several shapes or a range: their searches, and which kernel then serves which sizes."""

import json

import pytest
from shape_jobs import MadeUpJob, block_of, cost

import maxagent
from maxagent import InputError
from maxagent.evolve.emitted.regions import locate
from maxagent.evolve.plan import plans_for
from maxagent.evolve.shapes.formulas import fit_region
from maxagent.evolve.shapes.partition import samples_of
from maxagent.evolve.shapes.records import read_region
from maxagent.evolve.shapes.searches import ranges_of
from maxagent.kernels.shapes import SizeRange, describe_shape
from maxagent.runs import Store


def described(name, **options):
    (plan,) = plans_for(name, **options)
    return list(map(describe_shape, ranges_of(plan, "tpu")))


def blocks_by_rows(job, result, all_rows, columns=128):
    """The block of the kernel that serves each number of rows, or None for the reference."""
    regions = list(map(read_region, result.dispatch["regions"]))
    with Store(job.runs) as store:
        blocks = {candidate: block_of(store.candidate(candidate).source) for candidate in result.dispatch["checks"]}
    pieces = {rows: locate(regions, (("float32", (rows, columns)),))[1] for rows in all_rows}
    return {rows: piece and blocks.get(piece.kernel) for rows, piece in pieces.items()}


def test_the_ways_to_write_shapes_and_ranges(tmp_path):
    assert described("attention", shape="1..8 x 512 .. 8192:64 x 64") == ["heads=1..8,seq=512..8192:64,head_dim=64"]
    assert described("attention", shape=["llama3-70b", "HEADS=64", {"heads": 64}, {"seq": "7..9"}]) == [
        "heads=64,seq=4096,head_dim=128",
        "heads=32,seq=7..9,head_dim=128",
    ]
    (tmp_path / "job.toml").write_text('[[workload]]\nname = "matmul"\nshape = ["1x2x3", {m = "1..9", k = 2, n = 3}]')
    assert described(tmp_path / "job.toml") == ["m=1,k=2,n=3", "m=1..9,k=2,n=3"]


@pytest.mark.parametrize(
    "shape", ["seq=9..5", "seq=0..5", "seq=5..9:2", "seq=4..8:0", "seq=5..", "len=1..2", "seq=1...2"]
)
def test_a_bad_range_is_refused(shape):
    with pytest.raises(InputError, match="Give"):
        described("attention", shape=shape)


def test_sizes_are_read_from_arguments_that_follow_them_by_products_and_quotients():
    def signature(batch, seq, dtype="float32"):
        return (dtype, (batch * seq, 64)), ("int32", (-(-seq // 16), seq + 1)), "text", 3 * batch * seq

    def fit(ranges, signature):
        return fit_region(ranges, [(shape, signature(**shape)) for shape in samples_of(ranges)])

    ranges = {"batch": SizeRange(1, 64), "seq": SizeRange(100, 8192)}
    region = fit(ranges, signature)
    for batch, seq in [(1, 100), (7, 1001), (5, 16), (100, 9000)]:
        assert region.signature_at({"batch": batch, "seq": seq}) == signature(batch, seq)
        assert locate([region], signature(batch, seq, "bfloat16")) == ({"batch": batch, "seq": seq}, None)
    with pytest.raises(InputError, match="do not show batch"):
        fit(ranges, lambda batch, seq: (("float32", (batch * seq,)),))
    with pytest.raises(InputError, match="more than its arguments' sizes change"):
        fit(ranges, lambda batch, seq: (("float32", (batch, seq)), seq**-0.5))


def test_a_range_is_served_nearly_as_well_as_each_size_alone(monkeypatch, tmp_path):
    job = MadeUpJob(monkeypatch, tmp_path)
    result = job.evolve("rows=16..2048", seconds=60)
    served = blocks_by_rows(job, result, range(1, 2100))
    assert not any(served[rows] for rows in [*range(1, 60), *range(2049, 2100)])
    for rows in range(100, 2049):
        assert cost(served[rows], rows) <= 1.1 * min(cost(block, rows) for block in (32, 64, 128, 256)), rows
    for block in set(served.values()) - {None}:
        sizes, checked = (
            [rows for rows in served if served[rows] == block],
            {rows for b, rows in job.checks if b == block},
        )
        assert {min(sizes), max(sizes)} <= checked and len(checked) <= 5
        assert {1, block - 1} <= {rows % block for rows in checked}
    with Store(job.runs) as store:
        later, first = (run.settings for run in store.search_runs())
    assert (first["seconds"], first["stagnation"], later["seconds"], later["stagnation"]) == (30, None, 30, 8)
    assert json.loads(json.dumps(result.to_json()))["other_searches"][0]["shape"] == {"rows": 16, "columns": 128}


def test_a_kernel_that_is_wrong_at_an_uneven_size_serves_only_where_it_was_searched(monkeypatch, tmp_path):
    job = MadeUpJob(monkeypatch, tmp_path, lambda block, rows: "wrong" if rows % block == block - 1 else "correct")
    result = job.evolve("rows=512..2048")
    assert [rows for rows, block in blocks_by_rows(job, result, range(1, 2100)).items() if block] == [512, 2048]
    assert "it is wrong" in result.dispatch["notes"][0]
    assert all(blocks_by_rows(job, job.evolve("rows=512..2048:64"), range(512, 2049, 64)).values())


def test_a_rejected_kernel_is_replaced_when_the_job_is_resumed(monkeypatch, tmp_path):
    job = MadeUpJob(monkeypatch, tmp_path)
    result = job.evolve(["rows=513..1024,columns=128..256", "rows=4096"])
    assert blocks_by_rows(job, result, [4096, 4095, 1024, 513]) == {4096: 256, 4095: None, 1024: 256, 513: 128}
    assert blocks_by_rows(job, result, [4096, 1024], columns=200) == {4096: None, 1024: 256}
    candidate = locate(list(map(read_region, result.dispatch["regions"])), (("float32", (513, 128)),))[1].kernel
    maxagent.review(candidate, decision="rejected", runs=job.runs)
    resumed = maxagent.resume(result.other_searches[-1].run, runs=job.runs)
    assert resumed.run == result.run and blocks_by_rows(job, resumed, [513])[513] in (32, 64)
