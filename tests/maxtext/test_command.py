"""`maxagent maxtext` on a Llama that is written as a migration would write it, which is far quicker than migrating."""

import json
import sys

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import yaml
from command import assert_refused, maxagent, maxagent_json
from safetensors.numpy import save_file

from maxagent import sandbox

MODEL = """import jax, jax.numpy as jnp
from flax import nnx
from maxagent.migration.emitted.support.hf.configs import PreTrainedConfig
from maxagent.migration.emitted.support.hf.models import PreTrainedModel
from maxagent.migration.emitted.support.module import Module

class TinyConfig(PreTrainedConfig):
    num_hidden_layers: int = 1
    num_attention_heads: int = 1
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-5
    rope_parameters: dict = None
    max_position_embeddings: int = 8
    attention_dropout: float = 0.1

class Linear(Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros((8, 8)))
    def __call__(self, x):
        return x @ self.weight[...].T

class Norm(Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(8))
    def __call__(self, x):
        return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weight[...]

@jax.jit
def attend(q, k, v):
    angles = jnp.tile(jnp.arange(8)[:, None] * 1e4 ** -(jnp.arange(4) / 4), 2)
    q, k = (x * jnp.cos(angles) + jnp.concatenate([-x[..., 4:], x[..., :4]], -1) * jnp.sin(angles) for x in (q, k))
    return jax.nn.softmax(q @ k.mT / 8**0.5, where=jnp.tri(8, dtype=bool)) @ v

class Attention(Module):
    def __init__(self):
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = Linear(), Linear(), Linear(), Linear()
    def __call__(self, hidden_states):
        return self.o_proj(attend(self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states))), None

class Mlp(Module):
    def __init__(self):
        self.gate_proj, self.up_proj, self.down_proj = Linear(), Linear(), Linear()
    def __call__(self, x):
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))

def group(**members):
    module = Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module

class TinyForCausalLM(PreTrainedModel):
    config: TinyConfig
    def __init__(self, config, *, rngs=None):
        super().__init__(config)
        layer = group(input_layernorm=Norm(), self_attn=Attention(), post_attention_layernorm=Norm(), mlp=Mlp())
        self.model, self.lm_head = group(embed_tokens=Linear(), layers=group(**{"0": layer}), norm=Norm()), Linear()
        self.lm_head.weight = self.model.embed_tokens.weight
    def __call__(self, tokens):
        x, layer = self.model.embed_tokens.weight[...][tokens], getattr(self.model.layers, "0")
        x = x + layer.self_attn(hidden_states=layer.input_layernorm(x))[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.lm_head(self.model.norm(x))
"""
OWN_MODEL = """from flax import nnx
import jax.numpy as jnp
from maxagent.migration.emitted.support.module import Module

class LayerNorm(Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(8))

class Own(Module):
    def __init__(self):
        self.ln_f = LayerNorm()
"""
EXAMPLES = "from tiny import Own\ndef examples():\n    yield Own(), (), {}\n"
# Stands for MaxText's Python: it answers the probe, and then does what the test says in place of the check.
INTERPRETER = """#!/bin/sh
if [ "$2" = -c ]; then echo '["{folder}/maxtext/__init__.py", "{folder}", "{folder}"]'; exit; fi
test -f "$2" && test -d "$(dirname "$2")/orbax_checkpoint" && {check}
"""
COMMAND = "maxtext", "out", "--weights", "my weights", "-o", "new/for maxtext"


def save_weights(folder, dtype=np.float32, without=None, **extra):
    random = np.random.default_rng(0)
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    shapes = {"embed_tokens": (8, 8), "norm": (8,)} | {f"layers.0.{name}": (8, 8) for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": (8,) for name in ("input", "post_attention")}
    weights = {f"model.{name}.weight": random.normal(size=shapes[name]).astype(dtype) for name in shapes}
    weights.pop(without, None)
    save_file(weights | extra, folder / "my weights/model.safetensors")
    return weights


def interpreter(folder, check):
    (python := folder / "env/bin/python").parent.mkdir(parents=True, exist_ok=True)
    python.write_text(INTERPRETER.format(folder=folder / "env", check=check))
    python.chmod(0o755)
    return python


def reporting(difference):
    report = {
        "maxtext_version": "0.2.7",
        "tokens": 8,
        "difference": difference,
        "largest_logit": 1.0,
        "tolerance": 1e-4,
    }
    return f"echo '{json.dumps(report)}' > \"$4\""


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def project(tmp_path):
    for name in ("out/.maxagent", "out/transformers_jax", "my weights"):
        (tmp_path / name).mkdir(parents=True)
    manifest = {"format": 1, "source": "src", "files": {}, "examples": {"source": EXAMPLES}}
    (tmp_path / "out/.maxagent/manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "out/tiny.py").write_text(MODEL)
    (tmp_path / "my weights/config.json").write_text('\ufeff{"architectures": ["TinyForCausalLM"]}\r\n')
    save_weights(tmp_path)
    return tmp_path


def take_project_modules():
    names = [name for name in sys.modules if name.partition(".")[0] in ("tiny", "nnx_support")]
    return {name: sys.modules.pop(name) for name in names}


@pytest.fixture
def in_process(monkeypatch):
    """Answer each entry here, where JAX is already imported."""

    def run(entry, request, job):
        with monkeypatch.context() as patch:
            patch.chdir(job.scratch)
            for name in ("path", "meta_path", "argv"):
                patch.setattr(sys, name, list(getattr(sys, name)))
            of_other_tests = take_project_modules()
            try:
                return sandbox.Outcome("ok", entry.decode_reply(entry.answer(entry.encode_request(request))))
            finally:
                take_project_modules()
                sys.modules.update(of_other_tests)

    monkeypatch.setattr(sandbox, "run", run)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_confined_children_write_the_folder_and_run_the_check(project):
    weights = save_weights(project, ml_dtypes.bfloat16)
    interpreter(project, reporting(2e-6))
    result = maxagent_json(*COMMAND, "--python", "env", cwd=project)
    folder = project / "new/for maxtext"
    assert (result["status"], result["logits"]["difference"], result["out"]) == ("verified", 2e-6, str(folder))
    assert (
        f"{project}/env/bin/python -m maxtext.trainers.pre_train.train '{folder}/config.yml'" in result["train_command"]
    )
    assert names_in(project) == {"out", "my weights", "env", "new"}

    config = yaml.safe_load((folder / "config.yml").read_text())
    assert (config["decoder_block"], config["head_dim"], config["normalization_layer_epsilon"]) == ("llama2", 8, 1e-5)
    assert config["logits_via_embedding"] and not config["normalize_embedding_logits"]
    assert config["skip_jax_distributed_system"]
    decoder = ocp.PyTreeCheckpointer().restore(config["load_parameters_path"])["params"]["params"]["decoder"]
    assert "logits_dense" not in decoder
    query = weights["model.layers.0.self_attn.q_proj.weight"].astype(np.float32)
    np.testing.assert_allclose(decoder["layers"]["self_attention"]["query"]["kernel"][:, 0, 0], query.T / 8**0.5, 1e-6)


def test_without_maxtext_it_is_unverified_and_only_force_overwrites(project, in_process):
    (folder := project / "new/for maxtext").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    (folder / "orbax_checkpoint/old").mkdir(parents=True)
    assert_refused(maxagent(*COMMAND, cwd=project), "not empty", "--force")
    finished = maxagent(*COMMAND, "--force", cwd=project)
    assert finished.returncode == 0, finished.stderr
    for phrase in ("unverified: MaxText has not run", "check_logits.py", "attention_dropout", "copy of the embeddings"):
        assert phrase in finished.stdout
    written = {"config.yml", "orbax_checkpoint", "check_logits.py", "expected_logits.npz", "requirements-maxtext.txt"}
    assert names_in(folder) == {"notes.txt", *written}
    assert "old" not in names_in(folder / "orbax_checkpoint")
    assert not yaml.safe_load((folder / "config.yml").read_text())["logits_via_embedding"]


@pytest.mark.parametrize("difference", [2e-4, None])
def test_logits_that_differ_leave_nothing(project, in_process, difference):
    python = interpreter(project, reporting(difference))
    assert maxagent_json(*COMMAND, "--python", python, cwd=project, status=1)["status"] == "mismatch"
    assert names_in(project) == {"out", "my weights", "env"}


def test_a_maxtext_that_fails_is_reported(project, in_process):
    python = interpreter(project, f"'{sys.executable}' -S -c 'import sympy'")
    assert_refused(maxagent(*COMMAND, "--python", python, cwd=project), "No module named 'sympy'", "requirements")
    assert names_in(project) == {"out", "my weights", "env"}


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("1e4 **", "2e4 **", "model.layers.*.self_attn"),
        ("jax.nn.silu", "jax.nn.relu", "model.layers.*.mlp"),
        ("x = x + layer.mlp", "x = x * 0.9 + layer.mlp", "model.norm"),
        ("return self.lm_head", "return 0.9 * self.lm_head", "lm_head"),
    ],
)
def test_edited_code_is_traced_to_its_part(project, in_process, old, new, part):
    (project / "out/tiny.py").write_text(MODEL.replace(old, new))
    result = maxagent_json(*COMMAND, cwd=project, status=1)
    assert (result["status"], [misfit["part"] for misfit in result["misfits"]]) == ("unsupported", [part])
    assert names_in(project) == {"out", "my weights"}


def test_a_model_of_the_users_own_is_told_what_does_not_fit(project, in_process):
    (project / "out/tiny.py").write_text(OWN_MODEL)
    (project / "out/nnx_support.py").touch()
    (project / "out/transformers_jax").rmdir()
    finished = maxagent(*COMMAND, cwd=project)
    assert finished.returncode == 1, finished.stderr
    assert "ln_f.weight: LayerNorm" in finished.stdout


def test_bad_input(project, in_process):
    assert_refused(maxagent("maxtext", "my weights", "-o", "new", cwd=project), "holds no migration")
    assert_refused(maxagent(*COMMAND, "--weights", "./absent", cwd=project), "does not exist")
    assert_refused(maxagent(*COMMAND, "--weights", "out", cwd=project), "config.json")
    assert_refused(maxagent(*COMMAND, "-o", "out/tiny.py", cwd=project), "Cannot write in")
    assert_refused(maxagent(*COMMAND, "--python", "out/tiny.py", cwd=project), "is no program")
    assert_refused(maxagent(*COMMAND, "--python", sys.executable, cwd=project), "has no MaxText")
    assert_refused(maxagent(*COMMAND, "--model", "Absent", cwd=project), "has no Absent")
    save_weights(project, without="model.norm.weight", value_head=np.ones(8, np.float32))
    assert_refused(maxagent(*COMMAND, cwd=project), "they lack model.norm.weight", "has no value_head")
    (project / "out/mine.py").write_text("import tiny\nclass Mine(tiny.TinyForCausalLM):\n    pass\n")
    assert_refused(maxagent(*COMMAND, cwd=project), "TinyForCausalLM or Mine", "--model")
    assert names_in(project) == {"out", "my weights"}
