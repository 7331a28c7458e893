"""Running an examples file under PyTorch, and building each model that it yields."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from maxagent.migration.emitted.parity_kit.example_guard import Example, Failed, PassedOver
from maxagent.migration.protocol.cases import EXAMPLES_FILE
from maxagent.migration.protocol.stages import FatalStages
from maxagent.migration.worker.shared.draws import seed_python
from maxagent.migration.worker.shared.importer import ProjectImporter
from maxagent.migration.worker.shared.stages import OUT_OF_MEMORY, AnnouncingGuard, StageLost, exhausts_memory, stage
from maxagent.migration.worker.shared.time_limits import ending_a_hang
from maxagent.migration.worker.torch.functions import FunctionModule
from maxagent.migration.worker.torch.runs import CallArguments

_BUILDING_SECONDS = 900
_SHAPE_OF_AN_EXAMPLE = (
    "examples() must yield (module or function, args, kwargs), as in `yield model, (x,), {}` "
    "or `yield model.generate, (tokens, 8), {}`"
)


class StrictGuard(AnnouncingGuard):
    """Passes over only those statements that the process cannot survive. Any other error is for the user to fix."""

    lost_to: str | None = None  # What befell the example that is being built, as in "ran out of memory".

    def failed(self, error: Exception) -> Failed:
        if isinstance(error, NameError) and self._last_error:  # A star import that was passed over left no names.
            error = self._last_error
        if isinstance(error, PassedOver):
            self.lost_to = str(error)
        elif exhausts_memory(error):
            self.lost_to = OUT_OF_MEMORY
        if self.lost_to is None:
            raise error
        return super().failed(PassedOver(self.lost_to))


def yielded_examples(importer: ProjectImporter, source: str) -> Iterator[Any]:
    """Whatever the `examples()` of `source` yields, for `build`."""
    torch.manual_seed(0)
    seed_python()
    function = getattr(importer.run_file(EXAMPLES_FILE, source), "examples", None)
    if not callable(function):
        raise TypeError(f"it has no function examples(). {_SHAPE_OF_AN_EXAMPLE}")
    with unset_memory_as_nan():
        remaining = iter(function())
    end = object()
    while True:
        with unset_memory_as_nan(), ending_a_hang(_BUILDING_SECONDS):
            example = next(remaining, end)
        if example is end:
            return
        yield example
        torch.manual_seed(0)  # So that a change to one example leaves the others' recordings as they were.
        seed_python()


def building_stage(index: int, fatal: FatalStages) -> contextlib.AbstractContextManager[None]:
    """The stage in which to call `build` on the example at `index`."""
    return stage(f"building example {index}", _BUILDING_SECONDS, fatal)


def build(example: Any) -> tuple[torch.nn.Module, CallArguments]:
    """The model and arguments of something that `examples()` yielded. A function is wrapped in a module.

    Raises `TypeError` if it is no example.
    """
    if isinstance(example, Example):
        with unset_memory_as_nan():
            example = example.model(), *example.arguments()
    match example:
        case (model, tuple() | list() as args, dict() as kwargs):
            for value in (model, *args, *kwargs.values()):
                if isinstance(value, Failed):
                    value()  # Raises what befell the statement that should have made it.
            if getattr(model, "__name__", "") in ("forward", "__call__", "_wrapped_call_impl"):
                owner = getattr(model, "__self__", None)
                model = owner if isinstance(owner, torch.nn.Module) else model
            if isinstance(model, torch.nn.Module):
                return model, (tuple(args), kwargs)
            if callable(model) and not isinstance(model, type):
                wrapper = FunctionModule(model, tuple(args), kwargs)
                return wrapper, wrapper.arguments
    raise TypeError(_SHAPE_OF_AN_EXAMPLE)


def surviving_examples(
    importer: ProjectImporter, source: str, fatal: FatalStages
) -> Iterator[tuple[torch.nn.Module, CallArguments]]:
    """The examples that can be built, up to the first error. The importer must guard the examples file."""
    with contextlib.suppress(Exception, SystemExit):
        for index, yielded in enumerate(yielded_examples(importer, source)):
            try:
                with building_stage(index, fatal):
                    example = build(yielded)
            except (StageLost, PassedOver):
                continue
            yield example


@contextlib.contextmanager
def unset_memory_as_nan() -> Iterator[None]:
    """Make `torch.empty` give NaNs, so that weights which a constructor never fills can be told from the others."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
