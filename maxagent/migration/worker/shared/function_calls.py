"""One call of an example's function, and all that it leaves: its result, its files and changed arguments."""

import copy
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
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
            if isinstance(output, Iterator) and not isinstance(output, io.IOBase):
                output = list(itertools.islice(output, _MOST_ITEMS))

        output = self.files.with_names(output)
        self.unpacked |= output is not returned
        results = FunctionResults(self._labelled(output, "output"))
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
        leaves = trees.leaves(self._with_weights(value), self._framework.is_array, name)
        return {ResultLabel(text, "output"): leaf for text, leaf in leaves}

    def _with_weights(self, value: Any) -> Any:
        """The value with each module's weights in the place of the module, as for a function that converts a model."""
        if isinstance(value, self._framework.module_type):
            self.unpacked = True
            return dict(value.state_dict())  # type: ignore[attr-defined]
        if type(value) is list and len(value) > _MOST_ITEMS and {*map(type, value)} in ({int}, {float}):
            self.unpacked = True
            return np.array(value)  # Each number would otherwise be a result of its own.
        if type(value) in (list, tuple):
            return list(map(self._with_weights, value))
        if type(value) is dict:
            return {key: self._with_weights(item) for key, item in value.items()}
        return value
