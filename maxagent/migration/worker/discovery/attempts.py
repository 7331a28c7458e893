"""Trying one construction of a model, on the inputs that are known or on guessed ones."""

import contextlib
import importlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from maxagent.migration.worker.discovery import guesses
from maxagent.migration.worker.shared.results import output_arrays
from maxagent.migration.worker.shared.submodule_calls import SubmoduleCall, watching
from maxagent.migration.worker.shared.time_limits import TookTooLong, time_limit
from maxagent.migration.worker.torch.building import unset_memory_as_nan
from maxagent.migration.worker.torch.tensors import is_tensor
from maxagent.migration.worker.torch.weights import perturb

FAILURES = (Exception, SystemExit, TookTooLong)
# In parameters. A model over the first is used only if no smaller one can be built.
SMALL, LARGEST = 3_000_000, 150_000_000

_MOST_HINTED_SIZES = 4
_MOST_COMBINATIONS = 4  # Of the other inputs, for each guess at the first.
_SECONDS_PER_CALL = 20
_NAMESPACE = {"load": importlib.import_module, "torch": torch}  # What the examples file imports.
_IMAGE_SIDE = re.compile(r"(?:image|img|input)_?(?:size|res\w*)(?:: \w+)? ?= ?(\d+)")


@dataclass
class Attempt:
    """The `examples` that ran, as code, the classes that they `called`, and the first `error`."""

    examples: list[str] = field(default_factory=list)
    called: set[type] = field(default_factory=set)
    error: BaseException | None = None
    was_built: bool = False

    @property
    def was_too_large(self) -> bool:
        return isinstance(self.error, MemoryError | TookTooLong)


def attempt(
    construction: str, known_call: str | None, wanted: set[type], most_parameters: int, first_input: str | None = None
) -> Attempt:
    """Build the model, and call it if it holds a `wanted` class. A call is the code of its arguments and keywords.

    Without a known call the inputs are guessed, or only those after the `first_input`.
    """
    try:
        model = evaluate(construction, most_parameters)
    except FAILURES as error:
        return Attempt(error=error)
    result = Attempt(was_built=True)
    if not isinstance(model, torch.nn.Module) or wanted.isdisjoint(map(type, model.modules())):
        return result
    # Garbage from `torch.empty` would fail a call by chance. Only now is the model known to be small enough to fill.
    with contextlib.suppress(*FAILURES):  # A lazy layer has no weights yet.
        with unset_memory_as_nan():
            model = evaluate(construction, most_parameters)
        perturb(model, constants=False)

    def runs(call: str) -> bool:
        try:
            result.called |= _classes_called(model.eval(), *evaluate(call))
        except FAILURES as error:
            result.error = error if isinstance(error, TookTooLong) else result.error or error
            hinted_sizes.extend(filter(None, [_size_that_torch_expected(error)]))
            return False
        result.examples.append(f"{construction}, {call}")
        return True

    hinted_sizes: list[int] = []
    if known_call:
        runs(known_call)
        return result
    firsts = [first_input] if first_input else _first_inputs(model, construction, hinted_sizes)
    for inputs in _input_lists(model, firsts):
        if any(runs(f"[{', '.join(inputs)}], {keywords}") for keywords in _keywords_that_are_read(model, result)):
            any(runs(f"[{', '.join(inputs)}], {keywords}") for keywords in _keywords_for_a_loss(model, inputs[0]))
        if result.examples or result.was_too_large:
            break
    return result


def evaluate(code: str, most_parameters: int = LARGEST) -> Any:
    """Run a guess. It stops at the first parameter past the limit, before that one's memory is touched."""
    total = 0

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal total
        total += 0 if parameter is None else parameter.numel()
        if total > most_parameters:
            raise MemoryError("the model is too large for an example")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count), time_limit(_SECONDS_PER_CALL):
        return eval(code, dict(_NAMESPACE))


def _classes_called(model: torch.nn.Module, args: Any, kwargs: Any) -> set[type]:
    """Call the model, and return the classes of all that ran. Raises unless it returns a tensor."""
    modules, called = dict(model.named_modules()), [model]

    def note(call: SubmoduleCall) -> None:
        # JAX has no nested tensors, so a layer that gets one needs an example of its own.
        if not any(getattr(argument, "is_nested", False) for argument in call.args):
            called.append(modules[call.path])

    with torch.no_grad(), time_limit(_SECONDS_PER_CALL), watching(model, "forward", note):
        output = model(*args, **kwargs)
    tensors = [leaf for leaf in output_arrays(output, is_tensor).values() if is_tensor(leaf) and leaf.numel()]
    if not tensors:
        raise ValueError("it returns no tensor")
    if all(tensor.layout == torch.strided and tensor.isnan().all() for tensor in tensors):
        raise ValueError("it returns only NaN")
    return {type(module) for module in called}


def _first_inputs(model: torch.nn.Module, construction: str, hinted_sizes: list[int]) -> Iterator[str]:
    """Guesses at the first argument of `forward`. The caller adds to `hinted_sizes` as the earlier ones fail."""
    sides = _IMAGE_SIDE.findall(construction) or _IMAGE_SIDE.findall(str(inspect.signature(type(model).__init__)))
    yield from guesses.first_inputs(model.modules(), sides=map(int, sides[:1]))
    yield from guesses.first_inputs((), hinted_sizes[:_MOST_HINTED_SIZES])


def _input_lists(model: torch.nn.Module, first_inputs: Iterable[str]) -> Iterator[tuple[str, ...]]:
    """Guesses at the arguments of `forward`."""
    other_parameters, seen = required_parameters(model.forward)[1:], set()
    for first in first_inputs:
        options = [guesses.for_other_input(parameter, first) for parameter in other_parameters]
        for others in itertools.islice(itertools.product(*options), _MOST_COMBINATIONS):
            if (inputs := (first, *others)) not in seen:
                seen.add(inputs)
                yield inputs


def _keywords_that_are_read(model: torch.nn.Module, result: Attempt) -> Iterator[str]:
    """No keywords, and then guesses at one that `forward` failed to find in its `**kwargs`."""
    yield "{}"
    if isinstance(result.error, KeyError) and inspect.getfullargspec(model.forward).varkw:
        widths = dict.fromkeys(layer.in_features for layer in model.modules() if isinstance(layer, torch.nn.Linear))
        for guess in ["torch.randint(0, 2, (2,))", *(f"torch.rand(2, {width})" for width in list(widths)[:2])]:
            yield f"{{{result.error}: {guess}}}"


def _keywords_for_a_loss(model: torch.nn.Module, first_input: str) -> Iterator[str]:
    """Guesses at the optional arguments with which `forward` takes the branch that computes its loss."""
    parameters = inspect.signature(model.forward).parameters.values()
    switches = [f'"{each.name}": True' for each in parameters if each.default is False and each.name.endswith("_loss")]
    for parameter in parameters:
        if parameter.default is None and re.fullmatch("labels?|targets?|y", parameter.name):
            for guess in guesses.for_other_input(parameter, first_input):
                yield "{" + ", ".join([f'"{parameter.name}": {guess}', *switches]) + "}"
    if switches:
        yield "{" + ", ".join(switches) + "}"


def required_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    parameters = inspect.signature(function).parameters.values()
    return [
        parameter for parameter in parameters if parameter.default is parameter.empty and parameter.kind not in variadic
    ]


def _size_that_torch_expected(error: BaseException) -> int | None:
    """The input size that a convolution, a product or a layer norm says that it wanted. It only steers a guess."""
    match = re.search(r"to have (\d+) channels|and (\d+)x\d+\)|\*, (\d+)\]", str(error))
    return int(match[1] or match[2] or match[3]) if match else None
