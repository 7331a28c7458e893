"""What job files and folders of workloads stand for."""

from hypothesis import given
from hypothesis import strategies as st

from maxagent import InputError
from maxagent.evolve.plan import plans_for


def test_a_job_file_and_a_folder_stand_for_their_workloads(tmp_path):
    for name in ("10k_b", "9p_a"):
        (tmp_path / "my bench" / name).mkdir(parents=True)
        (tmp_path / "my bench" / name / "baseline.py").touch()
    text = 'time = "1h30m"\nseed = 1\n[[workload]]\nname = "matmul"\nshape = {m = 8}\nfrom = "k.py"\n[[workload]]\nname = "my bench"\ntime = 5\n'
    (tmp_path / "job.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    first, *others = plans_for(str(tmp_path / "job.toml"), seed=2)
    assert (first.workload, first.seconds, first.seed, first.shape, first.start_from) == (
        "matmul",
        5400,
        2,
        {"m": 8},
        tmp_path / "k.py",
    )
    assert [(plan.workload.parent.name, plan.seconds) for plan in others] == [("9p_a", 5), ("10k_b", 5)]


LINES = ["[[workload]]", 'name = "matmul"', "name = 3", 'name = "job.toml"', "time = true", 'time = "soon"', "seed = 1.5", "evals = 3", "workload = 1", "= =", "shape = [1]"]  # fmt: skip


@given(st.lists(st.sampled_from(LINES), max_size=4))
def test_any_job_file_gives_plans_or_one_clear_error(tmp_path, lines):
    (tmp_path / "job.toml").write_text("\n".join(lines))
    try:
        assert [plan.workload for plan in plans_for(tmp_path / "job.toml")] in (["matmul"], ["matmul"] * 2)
    except InputError as error:
        assert "job file" in str(error) or "duration" in str(error)
