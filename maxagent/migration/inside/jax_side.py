"""The child that runs the migrated code. It cannot import torch, and never sees what PyTorch computed."""

import ast
import contextlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from flax import nnx

from maxagent.migration.cases import EXAMPLES_FILE, PRECISION_SECONDS, Case, Replay, Trial, load_arrays, save_arrays
from maxagent.migration.emit import SUPPORT_MODULE
from maxagent.migration.inside import recording
from maxagent.migration.inside.importer import ProjectImporter, TookTooLong, time_limit
from maxagent.migration.inside.jax_precision import portable, record_runs, weightless_clone
from maxagent.migration.parity_kit import trees
from maxagent.migration.parity_kit.example_guard import Example, ExampleGuard, as_example
from maxagent.sandbox.child import announce, describe_exception

_CASE_SECONDS = 600
_MOST_CACHED_BYTES = 2 * 2**30


class _NoTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "torch":
            raise ModuleNotFoundError("it needs a library that is built on torch", name=name)


def replay(
    root: str, package: str | None, examples: str, cases: list[dict[str, Any]], given: str, lenient: list[str]
) -> None:
    """Writes each case's `Replay` and arrays as it goes. Files in `lenient` did not import cleanly under PyTorch."""
    warnings.simplefilter("ignore")
    jax.config.update("jax_default_matmul_precision", "highest")
    sys.meta_path.insert(0, _NoTorch())
    # A library that only looks for torch, as transformers does for its tokenizers, must find none and go on.
    find_spec = importlib.util.find_spec
    importlib.util.find_spec = lambda name, package=None: None if name == "torch" else find_spec(name, package)
    guard = ExampleGuard()

    def transform(path: str, source: str, tree: ast.Module) -> ast.Module:
        return guard.guard(tree) if path == EXAMPLES_FILE else tree

    def tolerates(path: str, error: BaseException) -> bool:
        return path in lenient or path in importer.skipped or isinstance(error, NotImplementedError | TookTooLong)

    importer = ProjectImporter(Path(root), package, transform, tolerates)
    pending = [Case(**case) for case in cases]
    postponed: list[Callable[[], None]] = []
    try:
        for index, yielded in enumerate(importer.run_file(EXAMPLES_FILE, examples).examples()):
            example = as_example(yielded)
            while pending and pending[0].example == index:
                announce(str(pending[0].number))
                postponed += _replay_case(pending.pop(0), example, importer, Path(given))
            if not pending:
                break
        else:
            raise ValueError("the migrated examples ended early")
    except (Exception, SystemExit) as error:
        for case in pending:
            Path(case.replay_file).write_text(Replay(error=_described(error, importer.root)).model_dump_json())
    # These come once every `Replay` is written, so that not even a crash in them can change a verdict.
    while postponed:
        with contextlib.suppress(Exception, TookTooLong), time_limit(PRECISION_SECONDS):
            postponed.pop(0)()
        _limit_caches()


def _replay_case(case: Case, example: Example, importer: ProjectImporter, given: Path) -> list[Callable[[], None]]:
    """Returns what is left to do for the case: its precision runs."""
    outcome, postponed = Replay(), []
    try:
        with time_limit(_CASE_SECONDS):
            postponed = _Replayer(case, example, given, importer.root, outcome).run()
    except (Exception, TookTooLong) as error:
        outcome.error = _described(error, importer.root)
    outcome.skipped = importer.skipped
    Path(case.replay_file).write_text(outcome.model_dump_json())
    _limit_caches()
    return postponed


def _limit_caches() -> None:
    if psutil.Process().memory_info().rss > _MOST_CACHED_BYTES:
        jax.clear_caches()


def _described(error: BaseException, root: Path, limit: int = 300) -> str:
    return describe_exception(error, root, limit, library=f"{SUPPORT_MODULE}.py")


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | nnx.Variable)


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


class _Replayer:
    def __init__(self, case: Case, example: Example, given: Path, root: Path, outcome: Replay) -> None:
        self._case, self._given, self._root, self._outcome = case, given, root, outcome
        self._model = dict(example.model().named_modules())[case.path]
        self._twin = None if trees.is_portable(case.tree) else example.arguments()
        self._jitted = {False: nnx.jit(self._forward), True: nnx.jit(self._backward)}

    def run(self) -> list[Callable[[], None]]:
        model, outcome = self._model, self._outcome
        outcome.fresh_statistics = {
            key: recording.statistics(np.asarray(one[...])) for key, one in model.state_dict().items()
        }
        keys = [
            jax.random.key_data(one[...]).tobytes() for _, one in nnx.iter_graph(model) if isinstance(one, nnx.RngKey)
        ]
        outcome.streams_differ = len(set(keys)) == len(keys)
        try:
            _load_weights(model, self._case, self._given)
        except ValueError as error:
            outcome.weights_error = " ".join(str(error).split())[:400]
            return []
        postponed = []
        with contextlib.suppress(Exception):
            postponed = [self._precision_runs()] if self._case.precision_runs else []
        for trial in self._case.trials:
            model.train(trial.training)
            if (results := self._try(trial, _inputs(self._case, trial, self._given))) is not None:
                if not trial.gradients:
                    results |= {f"buffer {name}": buffer[...] for name, buffer in model.named_buffers()}
                save_arrays(
                    Path(), self._case.results_file(trial), {name: portable(one) for name, one in results.items()}
                )
                outcome.finished.append(trial.index)
        return postponed

    def _precision_runs(self) -> Callable[[], None]:
        """On the model as it is now. The function does not hold `self`, so the weights can be freed meanwhile."""
        case, given, root, twin, model = self._case, self._given, self._root, self._twin, weightless_clone(self._model)

        def outputs(model: Any, inputs: list[jax.Array]) -> dict[str, Any]:
            return _outputs(_call(model, case, inputs, twin))

        def run() -> None:
            _load_weights(model, case, given)
            model.train(False)
            with _shared_noise():
                record_runs(
                    case,
                    model,
                    _inputs(case, case.trials[0], given),
                    outputs,
                    lambda error: _described(error, root, 200),
                )

        return run

    def _try(self, trial: Trial, inputs: list[jax.Array]) -> dict[str, Any] | None:
        outcome = self._outcome
        outcome.trial = trial.index
        with _shared_noise():
            try:
                return dict(self._jitted[trial.gradients](self._model, inputs))
            except Exception as error:
                jit_error = type(error).__name__ + _described(error, self._root, limit=0).lstrip("…")
            try:
                results = (self._backward if trial.gradients else self._forward)(self._model, inputs)
            except jax.errors.JAXTypeError:
                if trial.gradients and outcome.jit_error:  # It leaves JAX for Python or NumPy, and takes no gradient.
                    return None
                raise
        outcome.jit_error = outcome.jit_error or f"{trial.description}, {jit_error}"
        return results

    def _forward(self, model: Any, inputs: list[jax.Array]) -> dict[str, Any]:
        results = {}

        def on_call(path: str, count: int, *_: Any) -> Callable[[Any], None]:
            def on_return(output: Any) -> None:
                for name, leaf in trees.leaves(output, _is_array, recording.call_name(path, count)):
                    results[f"{name} {tuple(leaf.shape)}"] = trees.sample(leaf[...], recording.SUBMODULE_SAMPLE)

            return on_return

        with recording.watching(model, "__call__", on_call):
            output = _call(model, self._case, inputs, self._twin)
        return results | _outputs(output)

    def _backward(self, model: Any, inputs: list[jax.Array]) -> dict[str, Any]:
        def loss(sources: dict[str, jax.Array]) -> jax.Array:
            copy = nnx.clone(model)
            for name, parameter in copy.named_parameters():
                parameter.set_value(sources.get(f"gradient of {name}", parameter[...]))
            given = [sources.get(f"gradient of input {index}", one) for index, one in enumerate(inputs)]
            output = _call(copy, self._case, given, self._twin)
            floats = [
                leaf[...] for _, leaf in trees.leaves(output, _is_array, "") if jnp.issubdtype(leaf.dtype, jnp.floating)
            ]
            return sum((jnp.sum(leaf * recording.noise("normal", leaf.shape)) for leaf in floats), jnp.zeros(()))

        sources = {f"gradient of input {index}": array for index, array in enumerate(inputs)}
        sources |= {f"gradient of {name}": parameter[...] for name, parameter in model.named_parameters()}
        gradients = jax.grad(loss)(
            {name: one for name, one in sources.items() if jnp.issubdtype(one.dtype, jnp.floating)}
        )
        return {name: trees.sample(gradient, recording.GRADIENT_SAMPLE) for name, gradient in gradients.items()}


def _load_weights(model: Any, case: Case, given: Path) -> None:
    importlib.import_module(SUPPORT_MODULE).load_state_dict(model, load_arrays(given, case.weights_file))


def _inputs(case: Case, trial: Trial, given: Path) -> list[jax.Array]:
    arrays = load_arrays(given, case.inputs_file(trial))
    return [jnp.asarray(arrays[str(index)]).astype(getattr(jnp, dtype)) for index, dtype in enumerate(trial.dtypes)]


def _call(model: Any, case: Case, inputs: list[jax.Array], twin: Any) -> Any:
    args, kwargs = trees.decode(case.tree, inputs, twin)
    recording.seed_python()
    return model(*args, **kwargs)


def _outputs(output: Any) -> dict[str, Any]:
    return {name: leaf[...] for name, leaf in trees.leaves(output, _is_array, "output")}
