"""One training run: its model, the settings for Tunix, and its folder of checkpoints and metrics."""

import argparse
import json
import math
import re
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import nnx_support as support
import optax
import orbax.checkpoint as ocp
import qwix
from flax import nnx
from tunix.sft import hooks

from . import policy
from .data import Texts
from .errors import first_line, refuse
from .options import BATCH_AXES
from .output import claim_output

_MAX_GRADIENT_NORM = 1.0
_IF_DIVERGED = "Lower --learning-rate, or --max-length to the model's. If it recurs, start afresh in another --output."
_SHOWN_LINES = 4  # Of an error that may name every tensor.

warnings.filterwarnings("ignore", "`with mesh:`")  # Tunix reads the mesh from nowhere else.


class Run:
    """`model` is what trains, and `reference` is the same model as it was loaded. Both are in eval mode."""

    def __init__(self, options: argparse.Namespace, mesh: jax.sharding.Mesh) -> None:
        self._options, self._mesh = options, mesh
        self._metrics, self._checkpoints = options.output / "metrics.jsonl", options.output / "checkpoints"
        try:
            self._tokenizer = policy.load_tokenizer(options.tokenizer or options.weights)
        except (OSError, ValueError) as error:
            name = options.tokenizer or options.weights
            refuse(f"{name} has no tokenizer ({first_line(error)}). Give --tokenizer a name or a folder.")
        try:
            loaded = policy.load(options.weights, mesh).eval()
        except (OSError, KeyError, ValueError) as error:
            cause = "\n".join(str(error).splitlines()[:_SHOWN_LINES])
            refuse(f"cannot load {options.weights}: {cause}\nGive other --weights, or see `load` in {policy.__file__}.")
        if not options.lora_rank and not jax.tree.leaves(nnx.state(loaded, nnx.Param)):
            refuse("every parameter of the model is frozen. Thaw some, or give --lora-rank.")
        self.reference = policy.adapter(loaded)
        self.model = policy.adapter(self._with_lora(loaded, mesh) if options.lora_rank else nnx.clone(loaded))
        self.texts = Texts(self._tokenizer, self.model.num_embed)
        self.optimizer = optax.chain(
            optax.clip_by_global_norm(_MAX_GRADIENT_NORM), optax.adamw(options.learning_rate, weight_decay=0.0)
        )

    def _with_lora(self, model: Any, mesh: jax.sharding.Mesh) -> Any:
        options = self._options
        alpha = 2 * options.lora_rank if options.lora_alpha is None else options.lora_alpha
        try:
            re.compile(options.lora_modules)
        except re.error as error:
            refuse(f"--lora-modules is no regular expression ({error}). Try .*_proj.")
        for parameter in model.parameters():
            if not isinstance(parameter, nnx.Param):  # qwix passes over a frozen one. Only adapters will train.
                parameter.__class__ = nnx.Param
        provider = qwix.LoraProvider(module_path=options.lora_modules, rank=options.lora_rank, alpha=alpha)
        arguments = policy.arguments(jnp.zeros((1, 2), jnp.int32))
        model(*arguments)  # qwix calls its copy, and what that notes on itself must also be in the reference.
        adapted = qwix.apply_lora_to_model(model, provider, *arguments, rngs=nnx.Rngs(options.seed))
        if not jax.tree.leaves(nnx.state(adapted, nnx.LoRAParam)):  # Tunix would then train every parameter.
            refuse(f"--lora-modules {options.lora_modules} matches no layer that qwix can adapt. Widen it.")
        return support.shard(adapted, mesh)

    def start(self, length: int) -> dict[str, Any]:
        """Begin a run on rows of `length` tokens. Returns the settings that every trainer of Tunix takes."""
        options = self._options
        self._check_length(length)
        claim_output(options, self.reference.model)
        return {
            "max_steps": options.steps,
            "eval_every_n_steps": options.steps,
            "data_sharding_axis": (BATCH_AXES,),
            "checkpoint_root_directory": str(self._checkpoints.resolve()),
            "checkpointing_options": ocp.CheckpointManagerOptions(
                # GRPO deep-copies these options, and with a bound method would copy the model too.
                should_save_fn=lambda step, latest: self._should_save(step),
                max_to_keep=2,
                cleanup_tmp_directories=True,
            ),
        }

    def _check_length(self, length: int) -> None:
        tokens, mask = jnp.zeros((1, length), jnp.int32), jnp.tri(length, dtype=bool)[None]
        try:
            nnx.eval_shape(lambda model: model(tokens, tokens, None, mask), self.reference)
        except Exception as error:  # Each model has its own way to say that its context is shorter.
            refuse(f"the model fails on {length} tokens ({first_line(error)}). Lower --max-length.")

    def _should_save(self, step: int) -> bool:
        """A run that has diverged ends here, before it replaces its good checkpoints or its result."""
        if step % self._options.checkpoint_every and step != self._options.steps:
            return False
        if not _all_finite(nnx.state(self.model, nnx.Param)):
            sys.exit(f"The weights after step {step} are not finite. {_IF_DIVERGED}")
        return True

    def prepare(self, trainer: Any) -> None:
        """Call this last before training. The trainer has restored any checkpoint."""
        self._resume_at(trainer.train_steps)
        # The cache saves time in each step, but fails on an array that is no variable, such as a plain attribute.
        only_variables = all(isinstance(leaf, nnx.Variable) for _, leaf in nnx.to_flat_state(nnx.state(self.model)))
        with self._mesh:
            trainer.jit_train_and_eval_step(cache_nnx_graph=only_variables)

    def _resume_at(self, step: int) -> None:
        """Forget the metrics of any steps that a killed run took after its last checkpoint."""
        if step > self._options.steps:
            refuse(f"{self._options.output} is already at step {step}. Raise --steps, or give another --output.")
        if step:
            print(f"Resuming after step {step}.", file=sys.stderr)
        lines = self._metrics.read_text().splitlines(keepends=True) if self._metrics.exists() else []
        self._metrics.write_text(
            "".join(line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step)
        )

    def record(self, step: int, name: str, value: float) -> None:
        if not math.isfinite(value):
            sys.exit(f"The {name} at step {step} is {value}. {_IF_DIVERGED}")
        print(f"step {step}: {name} {value:.4f}", flush=True)
        with self._metrics.open("a") as file:
            file.write(json.dumps({"step": step, name: value}) + "\n")

    def export(self) -> None:
        """Write the trained model for PyTorch, with any adapters merged."""
        print(f"Wrote {policy.export(self.model.model, self._tokenizer, self._options.output)}.")


@jax.jit
def _all_finite(state: nnx.State) -> jax.Array:
    return jnp.array([jnp.isfinite(array).all() for array in jax.tree.leaves(state)]).all()


class RecordLosses(hooks.TrainingHooks):
    """Has a trainer report each step's loss to the run."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_train_step_end(self, trainer: Any, step: int, loss: float) -> None:
        self._run.record(step, "loss", float(loss))

    def _ignore(self, *arguments: Any) -> None:
        pass

    on_train_start = on_train_end = on_train_step_start = on_eval_step_start = on_eval_step_end = _ignore
