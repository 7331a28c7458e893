"""Max Kernel for an AMD target."""

from command import maxagent_json
from flydsl_kernels import flydsl
from judging import needs_flydsl
from scripted import code

WORKLOAD = """import jax
create_inputs = lambda: jax.random.normal(jax.random.key(0), (4, 128))
workload = lambda x: x[:, ::-1]
"""
RIGHT = flydsl("lds[t] = x[row, t]\nfx.gpu.barrier()\nout[row, t] = lds[127 - t]")


@needs_flydsl
def test_a_model_is_told_of_its_race_and_fixes_it(script, tmp_path):
    (tmp_path / "mirror.py").write_text(WORKLOAD)
    script.answers += ["A plan.", code(RIGHT.replace("fx.gpu.barrier()", "pass")), code(RIGHT)]
    result = maxagent_json("kernel", "write", "mirror.py", "--target", "mi300x", "--evaluations", 0, cwd=tmp_path)
    assert (result["status"], result["best"]["evidence"]) == ("done", "estimated")
    assert "FlyDSL" in script.prompts[1] and "Pallas" not in script.prompts[1] and "64 KiB of LDS" in script.prompts[1]
    assert "no barrier between them" in script.prompts[2]
