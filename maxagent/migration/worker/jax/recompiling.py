"""Finding the lines of migrated code for which JAX compiles again and again."""

import dis
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any, Self

import jax
from flax import nnx

from maxagent.migration.protocol.slow_lines import SlowLine
from maxagent.migration.support_library import is_support_file
from maxagent.migration.worker.jax.runs import attribute_values
from maxagent.migration.worker.shared.importer import project_path

_COMPILING = "/jax/core/compile/backend_compile_duration"
_LEAST_REPEATS = 2  # One more program is no pattern: a loop's first step often differs from the others.

Place = tuple[str, int]  # A file of the project, and a line.


class RecompileWatch:
    """While it is entered, this notes each operation that is compiled again at the same point of the same layer.

    Only a loop comes back to a point, so the blame goes to the line in the innermost frame that both visits share.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._last_visits: dict[tuple[Any, ...], list[FrameType]] = {}  # By point.
        self._repeats: Counter[tuple[Place, tuple[Any, ...]]] = Counter()

    def __enter__(self) -> Self:
        jax.monitoring.register_event_duration_secs_listener(self._on_event)
        return self

    def __exit__(self, *raised: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._on_event)
        self._last_visits.clear()

    def slow_lines(self) -> list[SlowLine]:
        totals: Counter[Place] = Counter()
        for (place, _), count in self._repeats.items():
            totals[place] += count
        places = {place for (place, _), count in self._repeats.items() if count >= _LEAST_REPEATS}
        cause = "a loop made JAX compile {} more programs, for shapes or constants that change from step to step"
        return [SlowLine(*place, "recompiles", cause.format(totals[place])) for place in sorted(places)]

    def _on_event(self, event: str, duration_secs: float, **details: str | int) -> None:
        if event != _COMPILING:
            return
        stack = list(_stack())
        frames = [frame for frame in stack if project_path(Path(frame.f_code.co_filename), self._root)]
        point = details.get("fun_name"), *((frame.f_code, frame.f_lasti) for frame in stack), *map(_layer_of, frames)
        earlier, self._last_visits[point] = self._last_visits.get(point, []), frames
        shared = [frame for frame, before in zip(frames, earlier, strict=False) if frame is before]
        for frame in shared:
            if file := _own_file(frame.f_code.co_filename, self._root):
                self._repeats[(file, frame.f_lineno), point] += 1
                break


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _layer_of(frame: FrameType) -> int | None:
    """A loop over layers runs the same lines on other shapes, but each layer is compiled only once."""
    owner = frame.f_locals.get("self")
    return id(owner) if isinstance(owner, nnx.Module) else None


def _own_file(filename: str, root: Path) -> str | None:
    file = project_path(Path(filename), root)
    return None if file is None or is_support_file(file) else file


def changing_attribute_lines(before: Any, after: Any, attributes: Iterable[str], root: Path) -> list[SlowLine]:
    """The lines that change those `attributes` which jit sees as other constants or other shapes after a call."""
    lines = []
    for path in attributes:
        file, line = line_that_changes(after, path, root)
        if file and line and _as_jit_sees(before, path) != _as_jit_sees(after, path):
            cause = f"jit compiles the module again on every call, since {path} has a new shape or Python value"
            lines.append(SlowLine(file, line, "recompiles", cause))
    return lines


def _as_jit_sees(model: Any, path: str) -> dict[Any, Any]:
    leaves = attribute_values(model, [path])
    return {label: leaf.shape if isinstance(leaf, jax.Array) else leaf.tobytes() for label, leaf in leaves.items()}


def line_that_changes(model: Any, path: str, root: Path) -> tuple[str | None, int | None]:
    """The first line past its module's constructor that sets the attribute at `path`, or failing that uses it."""
    owner, _, name = path.rpartition(".")
    modules = dict(model.named_modules())
    uses = []
    for cls in (*type(modules[owner]).__mro__, *type(model).__mro__):
        for method in vars(cls).values():
            if isinstance(method, FunctionType) and method.__name__ != "__init__":
                code = inspect.unwrap(method).__code__
                file = _own_file(code.co_filename, root)
                uses += [(file, step) for step in dis.get_instructions(code) if file and step.argval == name]
    uses.sort(key=lambda use: use[1].opname != "STORE_ATTR")
    return next(((file, step.positions.lineno) for file, step in uses if step.positions), (None, None))
