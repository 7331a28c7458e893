"""One call of an example's function, and all that it leaves: its result, its files and changed arguments."""

import array
import collections
import copy
import dataclasses
import enum
import functools
import io
import itertools
import numbers
import re
from collections.abc import Callable, Iterator, MappingView, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from maxagent.migration.emitted.parity_kit import trees
from maxagent.migration.emitted.parity_kit.routes import follow, replacing
from maxagent.migration.protocol.cases import FunctionPlan
from maxagent.migration.protocol.labels import ResultLabel
from maxagent.migration.worker.shared.file_contents import file_arrays
from maxagent.migration.worker.shared.results import FunctionResults, LabelledArrays
from maxagent.migration.worker.shared.written_files import CallFiles

_MOST_ITEMS = 64  # Of a generator, which may be endless.
_DEVICE = re.compile(r"(cpu|cuda|gpu|tpu|mps)(:\d+)?")


@dataclasses.dataclass(frozen=True)
class Framework:
    """What differs between the two sides of a function's call."""

    is_array: trees.IsArray
    module_type: type
    read_checkpoint: Callable[[Path], Any]
    writable: Callable[[Any], Any]  # Makes of an argument one in which the function's writes will show.


class ObjectState:
    """Shares an object's attributes. Unlike an object that can be called, it is always taken for a plain record."""

    def __init__(self, owner: Any) -> None:
        self.__dict__ = vars(owner)


class FunctionCaller:
    """Calls the function in `call`, which is `[function, args, kwargs]` as the examples file built them."""

    def __init__(self, plan: FunctionPlan, call: list[Any], framework: Framework) -> None:
        self._plan, self._function, self._framework = plan, call[0], framework
        self.files = CallFiles({name: follow(call, route) for name, route in plan.paths.items()})
        self.wrote_files = False
        self.unpacked = False  # A result was one, such as a generator or a module, that is not compared as it is.

    def call(self, holder: Any, captured: Sequence[Any], args: Any, kwargs: Any) -> FunctionResults:
        """Call it with the modules that `holder` has now, which may be copies, and with the `captured` tensors."""
        plan, call = self._plan, [self._function, args, kwargs]
        streams = {name: copy.copy(follow(call, route)) for name, route in plan.streams.items()}
        changed = {name: self._framework.writable(follow(call, route)) for name, route in plan.changed.items()}
        replacements = [
            *((route, getattr(holder, name)) for name, routes in plan.modules.items() for route in routes),
            *zip(plan.captured, captured, strict=True),
            *((plan.streams[name], stream) for name, stream in streams.items()),
            *((plan.changed[name], argument) for name, argument in changed.items()),
        ]
        with replacing(call, replacements), self.files.watching() as written:
            output = returned = call[0](*call[1], **call[2])
            output = self.files.with_names(output)
            self.unpacked |= output is not returned
            results = FunctionResults(self._labelled(output, "output"))  # A generator runs only now.

        for name, argument in changed.items():
            results |= self._labelled(argument, f"argument {name}")
        for name, stream in streams.items():
            content = stream.getvalue()
            written[name] = content.encode() if isinstance(content, str) else content
        for name, content in written.items():
            results |= file_arrays(f"file {name}", content, self._framework.read_checkpoint, self._labelled)
        self.wrote_files |= bool(written)
        return results

    def _labelled(self, value: Any, name: str) -> LabelledArrays:
        leaves = trees.leaves(self._comparable(value), self._framework.is_array, name)
        return {ResultLabel(text, "output"): leaf for text, leaf in leaves}

    def _comparable(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """The value with a stand-in for each part that `trees.leaves` would pass over."""
        if id(value) in within:
            return ()
        inner = functools.partial(self._comparable, within=(*within, id(value)))
        if (stand_in := self._stand_in(value)) is not value:
            self.unpacked = True
            return inner(stand_in)
        if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
            return list(map(inner, value))
        if type(value) in (dict, collections.OrderedDict, collections.defaultdict):
            return {key: inner(item) for key, item in value.items()}
        return value

    def _stand_in(self, value: Any) -> Any:
        """What is compared in the place of `value`, such as the weights of a module. Mostly that is the value."""
        if self._framework.is_array(value):
            return value
        if isinstance(value, self._framework.module_type):
            return dict(value.state_dict())  # type: ignore[attr-defined]
        if type(value) is list and len(value) > _MOST_ITEMS and {*map(type, value)} in ({int}, {float}):
            return np.array(value)  # Each number would otherwise be a result of its own.
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return list(itertools.islice(value, _MOST_ITEMS))
        if isinstance(value, set | frozenset) and all(isinstance(item, numbers.Real | str | tuple) for item in value):
            return sorted(value, key=lambda item: (item, "") if isinstance(item, numbers.Real) else (0, repr(item)))
        if isinstance(value, range | MappingView | array.array):
            return list(value)  # type: ignore[arg-type]
        if isinstance(value, np.ndarray):
            return value.tolist() if value.dtype.kind in "OSU" else value
        if isinstance(value, enum.Enum) and not isinstance(value, numbers.Number | str):
            return value.name
        if type(value).__module__.startswith("PIL.") and hasattr(value, "getdata"):
            return np.asarray(value)
        if trees.is_plain_object(value) and not dataclasses.is_dataclass(value):
            return _with_texts(value)
        return value


def _with_texts(record: Any) -> Any:
    """A record that holds text as a dictionary. The name of a device is left out, since migration drops it."""
    fields = {name: item for name, item in vars(record).items() if item is not None and "device" not in name}
    fields = {name: item for name, item in fields.items() if not (isinstance(item, str) and _DEVICE.fullmatch(item))}
    return fields if any(isinstance(item, str) for item in fields.values()) else record
