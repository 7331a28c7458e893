"""What transformers' models return, and the decorators on their calls."""

import contextvars
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # As transformers has called it over time.
# The lists that `capture_outputs` is filling.
_OPEN_RECORDS: contextvars.ContextVar[tuple[list[Any], ...]] = contextvars.ContextVar("records", default=())


class ModelOutput(Mapping[str, Any]):
    """A dataclass that is also a pytree, and a mapping and a tuple of those fields that are not None."""

    def __init_subclass__(cls) -> None:
        def flatten(output: Any) -> tuple[list[Any], tuple[str, ...]]:
            return [(jax.tree_util.GetAttrKey(name), value) for name, value in vars(output).items()], tuple(
                vars(output)
            )

        def unflatten(names: tuple[str, ...], values: Any) -> Any:
            output = object.__new__(cls)
            vars(output).update(zip(names, values, strict=True))
            return output

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __getattr__(self, name: str) -> Any:
        if name in _CACHE_NAMES:
            for other in _CACHE_NAMES:
                if other in vars(self):
                    return vars(self)[other]
        return object.__getattribute__(self, name)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return self.to_tuple()[key]
        if (value := getattr(self, key, None)) is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, value in vars(self).items() if value is not None])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def can_return_tuple(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a model's call, so that `return_dict=False` turns its output into a tuple."""

    @functools.wraps(function)
    def call(self: Any, *args: Any, return_dict: bool | None = None, **kwargs: Any) -> Any:
        output = function(self, *args, **kwargs)
        if return_dict is None:
            return_dict = getattr(getattr(self, "config", None), "return_dict", True)
        return output.to_tuple() if return_dict is False and isinstance(output, ModelOutput) else output

    return call


def merge_with_config_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a model's call, so that some arguments default to the configuration's values."""
    positional = list(inspect.signature(function).parameters)[1:]

    @functools.wraps(function)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = list(args)
        for name in ("use_cache", "vision_feature_layer", "vision_feature_select_strategy", "is_causal"):
            if (default := getattr(self.config, name, None)) is None:
                continue
            if name == "use_cache" and self.training and getattr(self, "gradient_checkpointing", False):
                default = False  # A cache would keep what checkpointing is there to free.
            if name in positional[: len(given)]:
                place = positional.index(name)
                given[place] = default if given[place] is None else given[place]
            elif kwargs.get(name) is None:
                kwargs[name] = default
        if kwargs.get("is_causal") not in (None, getattr(self.config, "is_causal", True)):
            raise NotImplementedError("The masks follow the configuration. Set is_causal there, not in a call.")
        return function(self, *given, **kwargs)

    return call


def deprecate_kwarg(old_name: str, version: str, new_name: str | None = None, **options: Any) -> Callable[..., Any]:
    """Decorate a function, so that the keyword `old_name` still works for `new_name`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if new_name and old_name in kwargs:
                kwargs.setdefault(new_name, kwargs.pop(old_name))
            return function(*args, **kwargs)

        return call

    return decorate


@dataclasses.dataclass
class OutputRecorder:
    """Which submodules' results go into a field such as `attentions`, and which part of each."""

    target_class: Any = None
    index: int = 0
    layer_name: str | None = None
    class_name: str | None = None
    capture_initial_hidden_state: bool = True
    num_hidden_layers_key: str = "num_hidden_layers"

    def part_of(self, output: Any) -> Any:
        return output[self.index] if isinstance(output, tuple) else output

    def matches(self, path: str, module: Any) -> bool:
        is_kind = isinstance(module, self.target_class or ()) or path.endswith(self.class_name or ())
        return is_kind and f".{(self.layer_name or path).strip('.')}." in f".{path}."


def _recorders(field: str, specs: Any) -> Iterator[OutputRecorder]:
    index = int("hidden_states" not in field)
    for spec in specs if isinstance(specs, list) else [specs]:
        if isinstance(spec, str):
            spec = OutputRecorder(index=index, class_name=spec)
        yield spec if isinstance(spec, OutputRecorder) else OutputRecorder(spec, index)


def _recording_class(base: Any, recorder: OutputRecorder, records: list[Any], records_input: bool) -> type:
    """A subclass of `base`, with the same name, whose calls append their results to `records`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = base.__call__(self, *args, **kwargs)
        part = recorder.part_of(output)
        if records_input and recorder.capture_initial_hidden_state and not records:
            records.append(args[0])
        if part is not None:
            records.append(part)
        return output

    return type(base.__name__, (base,), {"__call__": call})


def capture_outputs(function: Any = None, *, tie_last_hidden_states: bool = True) -> Any:
    """Fills the fields that `output_hidden_states`, `output_attentions` and their like ask for."""
    if function is None:
        return functools.partial(capture_outputs, tie_last_hidden_states=tie_last_hidden_states)

    @functools.wraps(function)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        def option(name: str) -> Any:
            return kwargs.get(name, getattr(self.config, name, None))

        specs = self._can_record_outputs or {}
        flags = {name: "attentions" if name.endswith("_attentions") else name for name in specs}
        fields: dict[str, list[Any]] = {name: [] for name, flag in flags.items() if option(f"output_{flag}")}
        # Classes are swapped for the length of the call only, so that NNX sees no change in the model.
        originals = [(path, module, type(module)) for path, module in self.named_modules()] if fields else []
        opened = _OPEN_RECORDS.set((*_OPEN_RECORDS.get(), *fields.values()))
        try:
            for name, records in fields.items():
                for recorder in _recorders(name, specs[name]):
                    for path, module, _ in originals:
                        if path and recorder.matches(path, module):
                            recording = _recording_class(type(module), recorder, records, name == "hidden_states")
                            object.__setattr__(module, "__class__", recording)
            output = function(self, *args, **kwargs)
        finally:
            _OPEN_RECORDS.reset(opened)
            for _, module, original in originals:
                object.__setattr__(module, "__class__", original)
        if states := fields.get("hidden_states"):
            ties = option("tie_last_hidden_states")
            if tie_last_hidden_states if ties is None else ties:
                states[-1] = getattr(output, "last_hidden_state", states[-1])
            if not isinstance(chosen := option("output_hidden_states"), bool):
                kept = {index % len(states) for index in ([chosen] if isinstance(chosen, int) else chosen)}
                states[:] = [state if index in kept else None for index, state in enumerate(states)]
        for name, records in fields.items():
            output[name] = tuple(records)
        return output

    return can_return_tuple(call)


class _Logger(logging.LoggerAdapter):
    """A logger with the extra methods of transformers' loggers."""

    @functools.cache  # noqa: B019
    def warning_once(self, *args: Any) -> None:
        self.warning(*args)

    warning_advice = warning_once

    def info_once(self, *args: Any) -> None:
        self.info(*args)


def get_logger(name: str | None = None) -> _Logger:
    return _Logger(logging.getLogger(name))


def is_known_to_hold(condition: Any) -> bool:
    """Whether `condition` is true. Under jit, one on the data is not known to be."""
    return not isinstance(condition, jax.core.Tracer) and bool(condition)


def require(condition: Any, msg: Any, error_type: type[Exception] = ValueError) -> None:
    """Raise unless `condition` holds. Under jit, a condition on the data cannot be checked and passes."""
    holds = condition() if callable(condition) else condition
    if not isinstance(holds, jax.core.Tracer) and not np.all(holds):
        raise error_type(msg() if callable(msg) else msg)
