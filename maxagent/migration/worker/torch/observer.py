"""Observing PyTorch source as it runs: what each expression was, and which statements never ran."""

import ast
import builtins
import contextlib
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from maxagent.migration.protocol import observation as tag
from maxagent.migration.protocol.observation import FileObservations
from maxagent.migration.worker.torch import instrumentation
from maxagent.migration.worker.torch.value_tags import SAMPLED_ELEMENTS, is_variable, mark_as_variable, tags_of


class _Memory(NamedTuple):
    """The identities of a tensor and of its storage. References to them would keep every activation alive."""

    tensor: int
    storage: int


class _Versioned(NamedTuple):
    """A call's first argument, and if it is a tensor, how many times it had been written to before the call."""

    value: Any
    version: int | None


class Observer:
    """Collects what the code that it has instrumented reports. The `included` libraries count as the project's."""

    def __init__(self, included: Collection[str] = ()) -> None:
        self._included = included
        self._sites = instrumentation.SiteTable()
        self._tags: dict[int, set[str]] = defaultdict(set)  # By site.
        self._latest_memory: dict[int, _Memory | None] = {}  # By site.
        self._ran: set[tuple[str, int]] = set()  # Files and lines.
        setattr(builtins, instrumentation.OBSERVER_NAME, self)

    def instrument(self, path: str, source: str, tree: ast.Module) -> ast.Module:
        """Make a file's code report to this observer."""
        return instrumentation.instrument(path, source, tree, self._sites)

    def observations(self) -> dict[str, FileObservations]:
        """What has been seen so far, by file."""
        found = {}
        for path, lines in self._sites.statements.items():
            found[path] = FileObservations(unrun_lines=sorted(line for line in lines if (path, line) not in self._ran))
        for site, seen in self._tags.items():
            path, position = self._sites.places[site]
            tags = found[path].tags
            tags[position] = tags.get(position, frozenset()) | seen
        return found

    # What follows is called by the instrumented code.

    def ran(self, path: str, line: int) -> None:
        """Note that a statement ran."""
        self._ran.add((path, line))

    def value(self, site: int, value: Any) -> Any:
        """Note an expression's value, and pass it on."""
        try:
            self._tags[site].update(tags_of(value, self._included))
        except Exception:  # Objects that answer for any attribute can raise anything. Looking must not change the run.
            self._tags[site].add(tag.OTHER)
        with contextlib.suppress(Exception):
            self._latest_memory[site] = _memory_of(value)
            if site in self._sites.operands:
                self._tags[site].update(self._sharing_tags(site, value))
        return value

    def attribute(self, site: int, holder: Any, name: str, *default: Any) -> Any:
        """Read an attribute, and note its value. Only its holder can tell that a tensor is a buffer."""
        value = getattr(holder, name, *default)
        if isinstance(value, torch.Tensor):
            if name == "data" and is_variable(holder):
                mark_as_variable(value)
            elif _is_buffer(holder, name, value):
                self._tags[site].update({*tags_of(value), tag.VARIABLE} - {tag.PLAIN})
                self._latest_memory[site] = _memory_of(value)
                return value
        return self.value(site, value)

    def version(self, value: Any) -> _Versioned:
        """Look at a call's first argument before the call, for `effect`."""
        has_version = isinstance(value, torch.Tensor) and not value.is_inference()
        return _Versioned(value, value._version if has_version else None)

    def effect(self, site: int, argument: _Versioned, result: Any) -> Any:
        """Note a call's result, and whether the call wrote to its first argument."""
        if argument.version is not None and argument.value._version != argument.version:
            self._tags[site].add(tag.CHANGES_INPUT)
            if result is argument.value:
                self._tags[site].add(tag.RETURNS_INPUT)
        return self.value(site, result)

    def _sharing_tags(self, site: int, result: Any) -> set[str]:
        """The tags that say which of its operands the result shares memory with."""
        parts = result[:SAMPLED_ELEMENTS] if isinstance(result, list | tuple) else [result]
        memories = list(filter(None, map(_memory_of, parts)))
        found = set()
        for name, operand_site in self._sites.operands[site].items():
            operand = self._latest_memory.get(operand_site)
            for memory in memories:
                if operand and memory.storage == operand.storage:
                    relation = tag.IS_OPERAND if memory == operand else tag.VIEWS_OPERAND
                    found.add(relation + name)
        return {tag.OWN_MEMORY} if memories and not found else found


class TrialObserver(Observer):
    """An observer for which a line counts as run only if it ran in a call that JAX is compared on."""

    _is_paused = False
    _is_in_case = False

    def __init__(self, included: Collection[str] = ()) -> None:
        super().__init__(included)
        # The lines that each object's constructor ran, by its class and its identity.
        self._building_lines: defaultdict[tuple[type, int], set[tuple[str, int]]] = defaultdict(set)

    def ran(self, path: str, line: int) -> None:
        super().ran(path, line)
        frame: Any = None if self._is_in_case else sys._getframe(1)
        while frame and frame.f_code.co_name != "<module>":
            if frame.f_code.co_name in ("__init__", "__post_init__"):
                built = frame.f_locals.get("self")
                self._building_lines[type(built), id(built)].add((path, line))
            frame = frame.f_back

    @contextlib.contextmanager
    def in_case(self, objects: Iterable[Any]) -> Iterator[set[tuple[str, int]]]:
        """Gives the lines that built the `objects`, and adds to them those that count inside."""
        self._is_in_case = True
        try:
            with self._setting_lines_aside(is_paused=False) as lines:
                lines.update(*(self._building_lines.get((type(built), id(built)), ()) for built in objects))
                yield lines
        finally:
            self._is_in_case = False
            self._ran |= lines

    def value(self, site: int, value: Any) -> Any:
        return value if self._is_paused else super().value(site, value)  # Looking is most of a small model's time.

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """The lines that run inside count only if nothing is raised."""
        with self._setting_lines_aside(is_paused=False) as lines:
            yield
        self._ran |= lines

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The lines that run inside never count, and values are not looked at."""
        with self._setting_lines_aside(is_paused=True):
            yield

    @contextlib.contextmanager
    def _setting_lines_aside(self, *, is_paused: bool) -> Iterator[set[tuple[str, int]]]:
        outer = self._ran, self._is_paused
        self._ran, self._is_paused = set(), is_paused
        try:
            yield self._ran
        finally:
            self._ran, self._is_paused = outer


def _memory_of(value: Any) -> _Memory | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    return _Memory(id(value), value.untyped_storage()._cdata)


def _is_buffer(holder: Any, name: str, value: torch.Tensor) -> bool:
    """Whether the attribute is one of its holder's buffers, or a property that returns one."""
    buffers = vars(holder).get("_buffers", {}) if isinstance(holder, torch.nn.Module) else {}
    is_property = isinstance(getattr(type(holder), name, None), property)
    return name in buffers or (is_property and any(value is buffer for buffer in buffers.values()))
