"""Putting one migrated module through the trials that PyTorch's went through."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.results import attribute_leaves
from maxagent.migration.protocol.arrays import load_arrays, save_arrays
from maxagent.migration.protocol.cases import Case, Replay, Trial
from maxagent.migration.protocol.errors import RaisedError
from maxagent.migration.support_library import SUPPORT_MODULE
from maxagent.migration.worker.jax.precision import dtype_name, portable, record_runs
from maxagent.migration.worker.jax.state import PythonState
from maxagent.migration.worker.shared import recording

Arrays = dict[str, Any]


def described(error: BaseException, root: Path, limit: int = 300) -> RaisedError:
    return RaisedError.of(error, root, limit, library=SUPPORT_MODULE)


def load_inputs(folder: Path, name: str, dtypes: Sequence[str]) -> list[jax.Array]:
    """A 64-bit dtype is kept if the migrated code has switched such types on."""
    arrays = load_arrays(folder, name).values()
    return [jnp.asarray(array.astype(jnp.dtype(dtype)), dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | nnx.Variable)


def _values(leaves: Iterator[tuple[str, Any]]) -> Arrays:
    return {name: leaf[...] if isinstance(leaf, nnx.Variable) else leaf for name, leaf in leaves}


@contextlib.contextmanager
def _shared_noise() -> Iterator[None]:
    """Each stand-in still takes a key from its stream, so that a stream which jit cannot reach is an error."""

    def drawing(kind: str) -> Callable[..., jax.Array]:
        def draw(rngs: nnx.Rngs, shape: Any = (), dtype: Any = None) -> jax.Array:
            rngs()
            return jnp.asarray(recording.noise(kind, np.atleast_1d(shape).astype(int)), dtype)

        return draw

    def bernoulli(rngs: nnx.Rngs, p: Any = 0.5, shape: Any = None) -> jax.Array:
        return drawing("uniform")(rngs, jnp.shape(p) if shape is None else shape) < p

    def randint(rngs: nnx.Rngs, shape: Any, low: int, high: int) -> jax.Array:
        return low + (drawing("uniform")(rngs, shape) * (high - low)).astype(int)

    def permutation(rngs: nnx.Rngs, count: int) -> jax.Array:
        return drawing("uniform")(rngs, count).argsort()

    kinds = {kind: drawing(kind) for kind in ("normal", "uniform", "exponential")}
    with mock.patch.multiple(nnx.Rngs, bernoulli=bernoulli, randint=randint, permutation=permutation, **kinds):  # type: ignore[call-overload]
        yield


class _HiddenWrite(Exception):
    pass


class Replayer:
    """`twin` is the example's arguments as JAX builds them. `outcome` is filled in as the trials go."""

    def __init__(self, case: Case, model: Any, twin: Any, given: Path, root: Path, outcome: Replay) -> None:
        self._case, self._model, self._twin = case, model, twin
        self._given, self._root, self._outcome = given, root, outcome
        self._attributes = list(dict.fromkeys(path for trial in case.trials for path in trial.attributes))
        self._jitted: dict[bool, Any] = {False: nnx.jit(self._traced_forward), True: nnx.jit(self._backward)}
        self._state = PythonState(model)  # At the start of the trial.
        self._is_eager = {False: False, True: False}  # In the last forward and backward pass.

    def run(self) -> Callable[[], None] | None:
        """Returns what is left to do: the precision runs."""
        model, outcome = self._model, self._outcome
        statistics = {
            key: recording.statistics(np.asarray(variable[...])) for key, variable in model.state_dict().items()
        }
        outcome.fresh_statistics = recording.as_first_seen(model, statistics)
        streams = (node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.RngKey))
        keys = [jax.random.key_data(stream[...]).tobytes() for stream in streams]
        outcome.streams_differ = len(set(keys)) == len(keys)
        weights = load_arrays(self._given, self._case.weights_file)
        try:
            importlib.import_module(SUPPORT_MODULE).load_state_dict(model, weights)
        except ValueError as error:
            outcome.weights_error = " ".join(str(error).split())[:400]
            return None
        del weights
        precision_runs = self._precision_runs() if self._case.precision_runs else None
        for trial in self._case.trials:
            outcome.trial = trial.index
            model.train(trial.training)
            with _shared_noise():
                results = self._try(trial)
            if results is not None:
                arrays = {name: portable(array) for name, array in results.items()}
                save_arrays(Path(), self._case.results_file(trial), arrays)
                outcome.finished[trial.index] = {name: dtype_name(array) for name, array in results.items()}
        return precision_runs

    def _inputs(self, trial: Trial) -> list[jax.Array]:
        return load_inputs(self._given, self._case.inputs_file(trial), trial.dtypes)

    def _precision_runs(self) -> Callable[[], None]:
        """On the model as it is now."""
        model, state, first = nnx.clone(self._model), PythonState(self._model), self._case.trials[0]

        def results(model: Any, inputs: list[jax.Array]) -> Arrays:
            state.restore()
            attributes = self._attributes if model.training else first.attributes
            return self._call(model, inputs) | _values(attribute_leaves(model, attributes, _is_array))

        def run() -> None:
            model.train(False)
            try:
                with _shared_noise():
                    record_runs(
                        self._case,
                        model,
                        self._inputs(first),
                        results,
                        lambda error: str(described(error, self._root, 200)),
                    )
            finally:
                state.restore()

        return run

    def _try(self, trial: Trial) -> Arrays | None:
        """Under jit, and failing that eagerly. None if no gradient can be taken."""
        outcome, jit_error = self._outcome, None
        state = self._state = PythonState(self._model)
        if not (trial.is_edge and self._is_eager[trial.gradients]):
            try:
                self._is_eager[trial.gradients] = False
                return self._run(trial, self._jitted[trial.gradients], state)
            except Exception as error:
                jit_error = str(error) if isinstance(error, _HiddenWrite) else self._kind_and_place(error)
            self._is_eager[trial.gradients] = True
            state.restore()
        try:
            results = self._run(trial, self._backward if trial.gradients else self._forward, state)
        except jax.errors.JAXTypeError as error:
            if not (trial.gradients and outcome.jit_error):
                raise
            # It leaves JAX for Python or NumPy.
            outcome.gradient_error = self._kind_and_place(error)
            state.restore()
            return None
        outcome.jit_error = outcome.jit_error or f"{trial.description}, {jit_error}"
        return results

    def _kind_and_place(self, error: Exception) -> str:
        return type(error).__name__ + described(error, self._root).place

    def _run(self, trial: Trial, function: Callable[..., Arrays], state: PythonState) -> Arrays:
        inputs = self._inputs(trial)
        if trial.gradients:
            weights = {name: np.float32(weight) for name, weight in trial.cotangents.items()}
            results = function(self._model, inputs, weights)
            state.restore()
            return results
        model = nnx.clone(self._model) if trial.is_edge else self._model
        results = dict(function(model, inputs))
        # These are read from outside the call, as a training loop would read them.
        results |= _values(attribute_leaves(model, trial.attributes, _is_array))
        results |= {f"buffer {name}": buffer[...] for name, buffer in model.named_buffers()}
        if trial.is_edge:
            state.restore()
        return results

    def _call(self, model: Any, inputs: list[jax.Array]) -> Arrays:
        args, kwargs = trees.decode(self._case.argument_tree, inputs, self._twin)
        recording.seed_python()
        return _values(trees.leaves(model(*args, **kwargs), _is_array, "output"))

    def _forward(self, model: Any, inputs: list[jax.Array]) -> Arrays:
        results = {}

        def on_call(path: str, count: int, *_: Any) -> Callable[[Any], None]:
            def on_return(output: Any) -> None:
                for name, leaf in _values(trees.leaves(output, _is_array, recording.call_name(path, count))).items():
                    results[f"{name} {tuple(leaf.shape)}"] = trees.sample(leaf, recording.SUBMODULE_SAMPLE)

            return on_return

        with recording.watching(model, "__call__", on_call):
            outputs = self._call(model, inputs)
        return results | outputs

    def _traced_forward(self, model: Any, inputs: list[jax.Array]) -> Arrays:
        results = self._forward(model, inputs)
        # NNX has copied the containers that it follows, so a write that shows in the original is one that it misses.
        if hidden := self._state.changed().intersection(self._attributes):
            raise _HiddenWrite(f"it writes into {min(hidden)}, which jit takes for a constant")
        return results

    def _backward(self, model: Any, inputs: list[jax.Array], weights: Mapping[str, Any]) -> Arrays:
        def loss(sources: Arrays) -> jax.Array:
            copy = nnx.clone(model)
            for name, parameter in copy.named_parameters():
                parameter.set_value(sources.get(f"gradient of {name}", parameter[...]))
            given = [sources.get(f"gradient of input {index}", array) for index, array in enumerate(inputs)]
            leaves = self._call(copy, given) | _values(attribute_leaves(copy, self._attributes, _is_array))
            terms = (
                jnp.sum(leaf * recording.noise("normal", leaf.shape)) * weights[name]
                for name, leaf in leaves.items()
                if name in weights and jnp.issubdtype(leaf.dtype, jnp.floating)
            )
            return sum(terms, jnp.zeros(()))

        sources = {f"gradient of input {index}": array for index, array in enumerate(inputs)}
        sources |= {f"gradient of {name}": parameter[...] for name, parameter in model.named_parameters()}
        floats = {name: array for name, array in sources.items() if jnp.issubdtype(array.dtype, jnp.floating)}
        gradients = jax.grad(loss)(floats)
        return {name: trees.sample(gradient, recording.GRADIENT_SAMPLE) for name, gradient in gradients.items()}
