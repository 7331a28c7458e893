"""Putting one PyTorch module through its trials, and writing down what JAX must reproduce."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maxagent.migration.cases import PRECISION_SECONDS, Case, Expected, Outputs, PrecisionRun, Trial, save_arrays
from maxagent.migration.inside import recording
from maxagent.migration.inside.importer import TookTooLong, time_limit
from maxagent.migration.inside.torch_state import StateCopy
from maxagent.migration.parity_kit import trees
from maxagent.sandbox.child import describe_exception

_JITTER = 2.0**-22  # A few roundings of float32.
_NOISY_RUNS = 4  # Normalising over a few values magnifies noise, and by very different amounts from run to run.
_LARGE_MODEL, _LARGE_WEIGHT = 2**20, 2**12

Arrays = dict[str, np.ndarray]


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.array(value)
    tensor = value.detach().to_dense().resolve_conj()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy().copy()


class SharedNoise(TorchDispatchMode):
    """Replaces PyTorch's draws, dropout's among them, with those that the JAX side gets."""

    drew = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or entering the mode imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_like")
        # On a CPU, fused attention is used only where there is no dropout.
        if torch.Tag.nondeterministic_seeded not in func.tags or name.startswith("_scaled_dot_product_flash"):
            return func(*args, **(kwargs or {}))
        self.drew = True
        chance = args[0].clone() if name == "bernoulli" else None
        result = func(*args, **(kwargs or {}))

        def draw(kind: str) -> torch.Tensor:
            return torch.from_numpy(recording.noise(kind, result.shape))

        def argument(index: int, default: Any) -> Any:
            return args[index] if len(args) > index else default

        bounds = [0, *(one for one in args if isinstance(one, int))]
        replacements: dict[str, Callable[[], torch.Tensor]] = {
            "randn": lambda: draw("normal"),
            "rand": lambda: draw("uniform"),
            "randperm": lambda: draw("uniform").argsort(stable=True),
            "randint": lambda: bounds[-2] + (draw("uniform") * (bounds[-1] - bounds[-2])).long(),
            "normal": lambda: args[0] + argument(1, 1) * draw("normal"),
            "normal_": lambda: argument(1, 0) + argument(2, 1) * draw("normal"),
            "uniform_": lambda: argument(1, 0) + (argument(2, 1) - argument(1, 0)) * draw("uniform"),
            "exponential_": lambda: draw("exponential") / argument(1, 1),
            "bernoulli": lambda: draw("uniform") < argument(1, chance),
            "bernoulli_": lambda: draw("uniform") < argument(1, 0.5),
        }
        return result.copy_(replacements[name]()) if name in replacements else result


def perturb(model: torch.nn.Module, *, constants: bool) -> None:
    """Weights keep their natural scale. Those that start as zeros, ones or unset memory would hide mistakes."""
    running = [buffer for name, buffer in model.named_buffers() if name.endswith(("running_mean", "running_var"))]
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point() and tensor.isnan().any():
                tensor.copy_(torch.where(tensor.isnan(), 0.2 * torch.randn_like(tensor), tensor))
        for tensor in (*model.parameters(), *running) if constants else ():
            if tensor.is_floating_point() and tensor.numel() and (tensor == tensor.flatten()[0]).all():
                spread = min(0.2, tensor[0].numel() ** -0.5) if tensor.ndim > 1 else 0.2
                tensor.add_((2 * torch.rand_like(tensor) - 1) * spread * (tensor.abs().max() or 1))


def _redraw_large_weights(model: torch.nn.Module) -> dict[str, tuple[int, list[int], float, float]]:
    """With their own mean and deviation, from recipes that the parity tests can repeat."""
    if sum(parameter.numel() for parameter in model.parameters()) < _LARGE_MODEL:
        return {}
    recipes = {}
    for seed, parameter in enumerate(model.parameters()):
        if parameter.numel() > _LARGE_WEIGHT and parameter.dtype == torch.float32 and parameter.std() > 0:
            recipe = seed, list(parameter.shape), parameter.mean().item(), parameter.std().item()
            parameter.data = torch.from_numpy(trees.seeded_weight(*recipe))
            recipes[id(parameter)] = recipe
    named = model.named_parameters(remove_duplicate=False)
    return {key: recipes[id(parameter)] for key, parameter in named if id(parameter) in recipes}


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def _jittered(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_floating_point() or tensor.is_sparse or torch.equal(tensor, tensor.round()):
        return tensor
    return tensor * (1 + _JITTER * torch.randn_like(tensor))


class Examiner:
    """`root` tells the project's frames from PyTorch's. Arrays are saved under `folder`."""

    def __init__(self, model: torch.nn.Module, arguments: tuple[Any, Any], root: Path, folder: Path) -> None:
        self._model, self._arguments, self._root, self._folder = model, arguments, root, folder
        self._inputs: list[torch.Tensor] = []
        self._tree = trees.encode(arguments, is_tensor, self._inputs)
        self._call_sites: dict[str, str] = {}
        self._notes: set[str] = set()
        self._draws_in_eval = False
        self._buffer_noise: dict[str, float] = {}
        self._fresh = {key: recording.statistics(to_numpy(value)) for key, value in self._state(model).items()}

    def examine(self, case: Case) -> Case:
        """Raises whatever the example as given raises. Further trials that PyTorch refuses are left out."""
        seeded = _redraw_large_weights(self._model)
        self._prepare_weights()
        state = self._state(self._model)
        save_arrays(self._folder, case.weights_file, {key: to_numpy(value) for key, value in state.items()})
        # It is used last, so that nothing which it leaves in the project's globals can reach the trials.
        narrow = StateCopy(self._model, _narrowed, _narrowed) if self._is_float32() and not case.path else None
        trials: list[Trial] = []
        for description, inputs, training, gradients in self._plan():
            trial = Trial(index=len(trials), description=description, training=training, gradients=gradients)
            with contextlib.suppress(Exception) if trials else contextlib.nullcontext():
                trials.append(self._try(case, trial, inputs))
        found = {"tree": self._tree, "trials": trials, "call_sites": self._call_sites}
        return case.model_copy(
            update={
                **found,
                "fresh_statistics": self._fresh,
                "seeded_weights": seeded,
                "draws_in_eval": self._draws_in_eval,
                "notes": sorted(self._notes),
                "precision_runs": self._try_bfloat16(case, narrow) if narrow else [],
            }
        )

    def _state(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {key: value for key, value in model.state_dict().items() if is_tensor(value)}

    def _is_float32(self) -> bool:
        tensors = *self._model.parameters(), *self._inputs
        return all(tensor.dtype == torch.float32 for tensor in tensors if tensor.is_floating_point())

    def _try_bfloat16(self, case: Case, narrow: StateCopy) -> list[PrecisionRun]:
        """Returns the runs that JAX can be judged on."""
        try:
            with time_limit(PRECISION_SECONDS), torch.random.fork_rng(devices=[]), narrow.in_use():
                self._model.eval()
                output = self._call(self._model, [_narrowed(tensor) for tensor in self._inputs])
                leaves = dict(trees.leaves(output, is_tensor, "output"))
                arrays = {name: to_numpy(leaf) for name, leaf in leaves.items()}
        except TookTooLong:
            return ["drift"]
        except (Exception, SystemExit) as error:
            Outputs(error=describe_exception(error, self._root, 200)).save(self._folder, case, "bfloat16")
            return ["drift"]
        floats = {name: leaf for name, leaf in leaves.items() if is_tensor(leaf) and leaf.is_floating_point()}
        dtypes = {name: str(leaf.dtype).removeprefix("torch.") for name, leaf in floats.items()}
        Outputs(dtypes=dtypes).save(self._folder, case, "bfloat16", arrays)
        return ["bfloat16", "drift"]

    def _prepare_weights(self) -> None:
        perturb(self._model, constants=False)
        original = {key: value.clone() for key, value in self._state(self._model).items()}
        perturb(self._model, constants=True)
        with contextlib.suppress(Exception), StateCopy(self._model).in_use():
            if _is_finite(self._forward(self._model.eval(), self._inputs)):
                return
        self._model.load_state_dict(original, strict=False)  # Some constant was an exponent or a size.

    def _plan(self) -> Iterator[tuple[str, list[torch.Tensor], bool, bool]]:
        given, signed = self._inputs, [_signed_like(tensor) for tensor in self._inputs]
        yield "in eval mode", given, False, False
        yield "in eval mode, on fresh inputs", signed, False, False
        batch = next((len(tensor) for tensor in given if tensor.ndim), None)
        if batch:
            longer = [torch.cat([one, one[:1]]) if one.ndim and len(one) == batch else one for one in given]
            yield "with another batch size", longer, False, False
        yield "in the backward pass", given, False, True
        yield "in train mode", given, True, False
        yield "in train mode, on a second call", signed, True, False

    def _try(self, case: Case, trial: Trial, inputs: list[torch.Tensor]) -> Trial:
        run = self._backward if trial.gradients else self._forward
        self._model.train(trial.training)
        # A run whose numbers are off by a rounding shows how much of a difference is only noise. It goes first,
        # so that a trial which PyTorch refuses leaves the model's state as it was.
        has_statistics = trial.training and any(name.endswith("running_var") for name in self._state(self._model))
        noisy = []
        for _ in range(_NOISY_RUNS if has_statistics else 1):
            with StateCopy(self._model, _jittered).in_use():
                noisy.append(run(self._model, [_jittered(tensor) for tensor in inputs]))
        if trial.index and not trial.gradients and not _is_finite(noisy[0]):
            raise ValueError("these inputs are outside the module's domain")
        with StateCopy(self._model).in_use() if trial.gradients else contextlib.nullcontext():
            results = run(self._model, inputs)
        if recording.drew_from_python():
            self._draws_in_eval |= not trial.training
            self._notes.add("it draws from Python's or NumPy's global generator, and under jit those draws are frozen")
        save_arrays(
            self._folder, case.inputs_file(trial), {str(index): to_numpy(one) for index, one in enumerate(inputs)}
        )
        save_arrays(self._folder, case.results_file(trial), results)
        dtypes = [tensor.dtype for tensor in (*inputs, *self._model.parameters()) if tensor.is_floating_point()]
        expected = [
            Expected.of(name, array, [one.get(name) for one in noisy], self._buffer_noise.get(name, 0))
            for name, array in results.items()
        ]
        if trial.training:
            self._buffer_noise = {one.name: one.largest_noise for one in expected if one.name.startswith("buffer")}
        return trial.model_copy(
            update={
                "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in inputs],
                "shapes": [list(tensor.shape) for tensor in inputs],
                "epsilon": max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0),
                "expected": expected,
            }
        )

    def _call(self, model: torch.nn.Module, inputs: list[torch.Tensor]) -> Any:
        args, kwargs = trees.decode(self._tree, [tensor.clone() for tensor in inputs], self._arguments)
        recording.seed_python()
        with SharedNoise() as noise:
            output = model(*args, **kwargs)
        self._draws_in_eval |= noise.drew and not model.training
        return output

    def _forward(self, model: torch.nn.Module, inputs: list[torch.Tensor]) -> Arrays:
        """In the order in which they were computed, so that the first difference is the cause of the others."""
        results: Arrays = {}
        # Grouped experts see their tokens in no fixed order, so only their own output can be compared.
        experts = tuple(f"{path}.".lstrip(".") for path, module in model.named_modules() if _groups_tokens(module))

        def on_call(path: str, count: int, args: Any, kwargs: Any, frame: Any) -> Callable[[Any], None]:
            while frame and not Path(frame.f_code.co_filename).is_relative_to(self._root):
                frame = frame.f_back
            site = f"{Path(frame.f_code.co_filename).relative_to(self._root)}, line {frame.f_lineno}" if frame else ""
            self._call_sites.setdefault(path, site)

            def on_return(output: Any) -> None:
                for name, leaf in trees.leaves(output, is_tensor, recording.call_name(path, count)):
                    sample = trees.sample(to_numpy(leaf), recording.SUBMODULE_SAMPLE)
                    results[f"{name} {tuple(leaf.shape)}"] = sample.copy()

            return (lambda output: None) if path.startswith(experts) else on_return

        with recording.watching(model, "forward", on_call):
            output = self._call(model, inputs)
        results |= {name: to_numpy(leaf) for name, leaf in trees.leaves(output, is_tensor, "output")}
        return results | {f"buffer {name}": to_numpy(buffer) for name, buffer in model.named_buffers()}

    def _backward(self, model: torch.nn.Module, inputs: list[torch.Tensor]) -> Arrays:
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
        outputs = [leaf for _, leaf in trees.leaves(self._call(model, inputs), is_tensor, "") if is_tensor(leaf)]
        outputs = [leaf for leaf in outputs if leaf.requires_grad and leaf.is_floating_point()]
        sources = {f"gradient of input {index}": tensor for index, tensor in enumerate(inputs)}
        sources |= {f"gradient of {name}": parameter for name, parameter in model.named_parameters()}
        sources = {
            name: tensor for name, tensor in sources.items() if tensor.requires_grad and tensor.is_floating_point()
        }
        cotangents = [torch.from_numpy(recording.noise("normal", leaf.shape)).to(leaf.dtype) for leaf in outputs]
        with SharedNoise():
            gradients = torch.autograd.grad(outputs, list(sources.values()), cotangents, materialize_grads=True)
        return {
            name: trees.sample(to_numpy(gradient), recording.GRADIENT_SAMPLE)
            for name, gradient in zip(sources, gradients, strict=True)
        }


def _groups_tokens(module: torch.nn.Module) -> bool:
    return {"has_gate", "is_transposed"} <= vars(module).keys()  # Set by transformers' `use_experts_implementation`.


def _signed_like(tensor: torch.Tensor) -> torch.Tensor:
    """Fresh values of both signs. Indices, masks and counts stay as they are."""
    if not tensor.is_floating_point() or tensor.is_sparse or torch.equal(tensor, tensor.round()):
        return tensor
    return torch.randn_like(tensor) * tensor.nan_to_num(0, 0, 0).square().mean().sqrt()


def _is_finite(results: Arrays) -> bool:
    """Infinities are how masks are written, so only NaN counts."""
    return not any(np.isnan(array).any() for name, array in results.items() if name.startswith("output"))
