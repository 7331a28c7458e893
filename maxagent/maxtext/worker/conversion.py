"""Running the migrated model, and writing its parameters as MaxText's checkpoint."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util

from maxagent.errors import InputError
from maxagent.maxtext import fit, layout, reference
from maxagent.maxtext.emitted.check_logits import CHECKPOINT, EXPECTED_LOGITS
from maxagent.maxtext.protocol import Conversion, ConvertRequest, Decoder, Refusal
from maxagent.maxtext.worker.models import load_pretrained
from maxagent.migration.worker.public import SubmoduleCall, watching
from maxagent.sandbox.child import announce

_TOKENS = 256  # Enough to turn even the slow rotary features that Llama 3.1 rescales.
_CHUNK_BYTES = 2**25  # Each host of a slice then reads little more than its own share.
_UNTIED = (
    "The head is written as a copy of the embeddings, since MaxText's tied head would round them to bfloat16 and "
    "change the logits. To train them tied all the same, add logits_via_embedding=true to the command."
)


def convert(request: ConvertRequest) -> Conversion | Refusal:
    try:
        announce("loading the weights")
        return convert_model(load_pretrained(request), request.folder)
    except InputError as error:
        return Refusal(str(error))


def convert_model(model: Any, folder: Path) -> Conversion:
    """Write the checkpoint and the expected logits, if the model fits. This takes the weights out of the model."""
    name, fields = type(model).__name__, fit.fields_of(model.config)
    decoder = fit.fit(fields, fit.parameters_of(model))
    if not isinstance(decoder, Decoder):
        return Conversion(name, misfits=decoder)
    notes, variables = fit.training_notes(fields), model.state_dict()
    if variables[layout.HEAD] is variables[layout.EMBEDDING]:
        if layout.can_stay_tied(decoder, variables[layout.EMBEDDING][...]):
            decoder = dataclasses.replace(decoder, logits_via_embedding=True)
        else:
            notes.append(_UNTIED)

    announce("running the migrated model")
    tokens = np.random.default_rng(0).integers(decoder.vocab_size, size=min(_TOKENS, decoder.max_target_length))
    calls, logits = _run(model, tokens, reference.watched_paths(decoder))
    if not np.isfinite(logits).all():
        raise InputError(f"With these weights, {name} gives logits that are not finite. Give sound weights.")

    announce("converting the weights")
    weights = {key: variable.get_value() for key, variable in variables.items()}
    for variable in variables.values():
        variable.set_value(jnp.zeros(0))
    # Orbax would copy NumPy arrays before it wrote them.
    arrays = {path: jax.block_until_ready(jnp.asarray(array)) for path, array in layout.converted(decoder, weights)}
    if misfits := reference.differing_parts(decoder, arrays, tokens, calls, logits):
        return Conversion(name, misfits=misfits)

    announce("writing the checkpoint")
    np.savez(folder / EXPECTED_LOGITS, tokens=tokens, logits=logits)
    _save(arrays, folder / CHECKPOINT)
    return Conversion(name, decoder, notes=notes)


def _run(model: Any, tokens: np.ndarray, paths: set[str]) -> tuple[dict[str, reference.Call], np.ndarray]:
    """The calls of the modules at `paths`, and the logits."""
    calls = {}

    def first_array(values: Any) -> np.ndarray:
        array = np.asarray(next(leaf for leaf in jax.tree.leaves(values) if isinstance(leaf, jax.Array)))
        return array.reshape(-1, array.shape[-1])

    def record(call: SubmoduleCall, output: Any) -> None:
        given = call.args[:1] or call.kwargs.get("hidden_states")
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((given, output)))
        if call.path in paths and given is not None and not is_traced:
            calls[call.path] = reference.Call(first_array(given), first_array(output))

    with watching(model, "__call__", on_return=record):
        output = model(jnp.asarray(tokens)[None])
    return calls, first_array(getattr(output, "logits", output))


def _save(arrays: dict[str, jax.Array], path: Path) -> None:
    tree = {"params": {"params": traverse_util.unflatten_dict(arrays, sep="/")}}
    options = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=True, save_concurrent_gb=1)) as checkpointer:
        checkpointer.save(path, ocp.args.PyTreeSave(tree, save_args=options))
