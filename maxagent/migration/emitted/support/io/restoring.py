"""Loading checkpoints. Only arrays, plain data and instances of the project's own classes are ever built."""

import collections
import datetime
import enum
import functools
import importlib
import io
import pkgutil
import re
import sys
from collections.abc import Callable
from os import PathLike
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from maxagent.migration.emitted.support.dtypes.wide import _as_wide_as_needed
from maxagent.migration.emitted.support.io.checkpoint_files import _read_records, _Record
from maxagent.migration.emitted.support.io.pickled_modules import (
    _PYTORCH_ACTIVATIONS,
    _empty_module,
    _fill_module,
    _is_module_state,
    _own_attributes,
    _stock_layer,
)
from maxagent.migration.emitted.support.io.saving import _JAX_FUNCTION_MODULES
from maxagent.migration.emitted.support.module import FrozenParam, Module
from maxagent.migration.emitted.support.nn.stock import _LIBRARY, _is_library_module, _library_global

TRUSTED_GLOBALS: set[str] = set()  # Each as "module:name". A checkpoint may call these with any arguments.

_DATA_TYPES = frozenset(
    f"{module}:{name}"
    for module, names in {
        "argparse": "Namespace",
        "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
        "collections": "Counter OrderedDict defaultdict deque",
        "datetime": "date datetime time timedelta timezone",
        "decimal": "Decimal",
        "fractions": "Fraction",
        "functools": "partial",
        "pathlib": "Path PosixPath PurePosixPath PureWindowsPath",
        "types": "SimpleNamespace",
    }.items()
    for name in names.split()
)


def _as_bytes(data: str | bytes) -> bytes:
    return data.encode("latin-1") if isinstance(data, str) else data


def _tensor_view(storage: Any, offset: int, shape: Any, strides: Any, dtype: Any = None, flags: Any = None) -> Any:
    """The NumPy view of `storage` that one of PyTorch's tensors describes."""
    dtype = np.dtype(dtype or storage.dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = [stride * dtype.itemsize for stride in strides]
    view = np.ndarray(shape, dtype, storage.content, offset * dtype.itemsize, strides)  # It checks the bounds.
    view = view.conj() if (flags or {}).get("conj") else view
    return -view if (flags or {}).get("neg") else view


def _numpy_dtype(name: Any, state: Any) -> np.dtype:
    if state and (state[3] or np.dtype(name).kind in "Mm"):
        raise ValueError("it holds a NumPy array of records or dates")
    return np.dtype(name).newbyteorder(state[1]) if state and state[1] == ">" else np.dtype(name)


def _numpy_array(shape: Any, dtype: np.dtype, is_fortran: bool, data: Any) -> np.ndarray:
    if isinstance(data, list):
        return np.fromiter(data, dtype, len(data)).reshape(shape)
    return np.frombuffer(_as_bytes(data), dtype).reshape(shape, order="F" if is_fortran else "C").copy()


def _is_project_file(file: str | Path) -> bool:
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _is_project_module(name: str) -> bool:
    if name == "__main__" or _is_library_module(name):
        return True
    file = getattr(sys.modules.get(name), "__file__", None)
    return name.partition(".")[0] not in sys.stdlib_module_names and bool(file and _is_project_file(file))


def _project_global(module: str, name: str) -> Any:
    """The project's class or function of this name, or None. Only a module that defines it is imported."""
    if module not in sys.modules and module.partition(".")[0] not in sys.stdlib_module_names:
        stem = module.replace(".", "/")
        files = (Path(folder, stem + end) for folder in sys.path for end in ("/__init__.py", ".py"))
        file = next(filter(Path.is_file, files), None)
        definition = rf"(class|def) {re.escape(name.partition('.')[0])}\b".encode()
        if file and _is_project_file(file) and re.search(definition, file.read_bytes()):
            importlib.import_module(module)
    outermost, *nested = name.split(".")
    if _is_library_module(module):
        found = _library_global(outermost)
    else:
        found = vars(sys.modules[module]).get(outermost) if _is_project_module(module) else None
    for part in nested:
        found = getattr(found, "__dict__", {}).get(part)
    is_own = callable(found) and _is_project_module(getattr(found, "__module__", None) or "")
    return found if is_own and name != "_Deferred" else None


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, set, frozenset, dict):
        return all(map(_is_plain_data, value.items() if type(value) is dict else value))
    leaves = int | float | complex | str | bytes | enum.Enum | PurePath | datetime.timedelta | datetime.timezone
    return value is None or isinstance(value, leaves | np.generic | np.ndarray | jax.Array)


def _refusal(name: str) -> ValueError:
    """The error for a checkpoint that names something which may not be run."""
    if name.startswith("torch"):
        return ValueError(f"it holds PyTorch's {name.replace(':', '.')}. Under PyTorch, save a state_dict() instead")
    if name.startswith("jax."):
        return ValueError(
            "it is a pickle of a JAX module. Load it with the code that wrote it, and save a state_dict()"
        )
    return ValueError(
        f"it would run {name.replace(':', '.')}. If you trust the file, add {name!r} to {_LIBRARY}.TRUSTED_GLOBALS"
    )


def _resolved(name: str) -> Any:
    """The class or function that a checkpoint calls `name`. It raises unless that one is safe or trusted."""
    module, _, attribute = name.partition(":")
    if name in _DATA_TYPES or name in TRUSTED_GLOBALS:
        return pkgutil.resolve_name(name)
    if found := _PYTORCH_ACTIVATIONS.get(name) or _stock_layer(name):
        return found
    if module in ("torch", "numpy", "ml_dtypes") and isinstance(getattr(jnp, attribute, None), type(jnp.float32)):
        return getattr(jnp, attribute) if module == "torch" else getattr(jnp, attribute).dtype.type
    if module in _JAX_FUNCTION_MODULES and callable(found := getattr(importlib.import_module(module), attribute, None)):
        return found
    if module.startswith("flax.nnx.") or module == "flax.typing":
        found = getattr(sys.modules.get(module), attribute, None)
        if isinstance(found, type) and found.__module__ == module:
            return found
    elif (found := _project_global(module, attribute)) is not None:
        return found
    raise _refusal(name)


class _Restorer:
    """Builds the values that records describe. `as_tensor` gets each tensor, as a view of the file."""

    def __init__(self, as_tensor: Callable[[np.ndarray], Any]) -> None:
        self._as_tensor = as_tensor
        self._parameters: dict[_Record, nnx.Variable] = {}
        self._built: dict[int, tuple[Any, Any]] = {}  # By id. Holding the original keeps its id from being reused.

    def restore(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, _Record):
            return _resolved(value.name)
        if id(value) in self._built:
            return self._built[id(value)][1]
        if isinstance(value, _Record):
            built = self._build(value)
        elif type(value) is dict:
            built = {self.restore(key): self.restore(item) for key, item in value.items()}
        elif type(value) in (list, tuple, set, frozenset):
            built = type(value)(map(self.restore, value))
        else:
            return value
        self._built[id(value)] = value, built
        return built

    def _build(self, record: _Record) -> Any:
        """The value of one record. What PyTorch and NumPy would call is done here instead."""
        restore, args = self.restore, record.args
        match record.name:
            case "safetensors:array":
                return self._as_tensor(restore(args[0]))
            case "safetensors:numpy":
                return np.array(restore(args[0]))
            case "safetensors:scalar":
                return restore(args[0])[()]
            case "torch._utils:_rebuild_tensor" | "torch._utils:_rebuild_tensor_v2":
                storage, offset, shape, strides = restore(args)[:4]
                return self._as_tensor(_tensor_view(storage, offset, shape, strides, None, *restore(args)[6:]))
            case "torch._utils:_rebuild_tensor_v3":
                return self._as_tensor(_tensor_view(*restore(args)[:4], *restore(args)[6:]))
            case "torch._utils:_rebuild_parameter" | "torch._utils:_rebuild_parameter_with_state":
                return restore(args[0])
            case "torch._tensor:_rebuild_from_type_v2":
                return self._build(args[0](*args[2]))
            case "torch:Size":
                return tuple(args[0])
            case "torch:device" | "jax:Device":
                return jax.devices()[0]
            case "torch.torch_version:TorchVersion":
                return str(args[0])
            case "numpy:dtype":
                return _numpy_dtype(restore(args[0]), record.state)
            case "numpy:array":
                return _numpy_array(args[2], np.dtype(args[1]), False, restore(args[0]))
            case "numpy._core.multiarray:_reconstruct":
                return _numpy_array(*restore(record.state)[-4:])
            case "numpy._core.numeric:_frombuffer":
                return _numpy_array(args[2], restore(args[1]), args[3] == "F", restore(args[0]))
            case "numpy._core.multiarray:scalar":
                return _numpy_array((), restore(args[0]), False, restore(args[1]))[()]
            case "jax._src.array:_reconstruct_array":
                return self._as_tensor(_numpy_array(*restore(args[2])[-4:]))
            case "jax.random:wrap_key_data":
                return jax.random.wrap_key_data(restore(args[0]), impl=args[1])
            case "_codecs:encode":
                return _as_bytes(args[0])
            case "builtins:xrange":
                return range(*args)
            case "pathlib:WindowsPath":
                return PureWindowsPath(*args)
        return self._module(record) if _is_module_state(record.state) else self._instance(record)

    def _module(self, record: _Record) -> Any:
        cls = _resolved(record.name)
        if not (isinstance(cls, type) and issubclass(cls, Module)):
            raise ValueError(f"{record.name} is a module in the file, and is none here. Load it from the migrated code")
        module = _empty_module(cls)
        self._built[id(record)] = record, module
        attributes = self.restore(_own_attributes(record.name, record.state))
        table = record.state["_parameters"]
        entries = table.entries if isinstance(table, _Record) else table.items()
        attributes["_parameters"] = {name: saved and self._parameter(saved) for name, saved in entries}
        _fill_module(module, attributes)
        return module

    def _parameter(self, record: _Record) -> nnx.Variable:
        """The variable for a record, which is the same one for all the modules that share it."""
        if record not in self._parameters:
            requires_grad = record.args[1]
            self._parameters[record] = (nnx.Param if requires_grad else FrozenParam)(self.restore(record))
        return self._parameters[record]

    def _instance(self, record: _Record) -> Any:
        """An object built as pickle would, except that only data types and trusted names are called."""
        if record.name == "builtins:getattr":  # Early releases of Python 3.11 pickle an enum's member so.
            match self.restore(record.args):
                case (enum.EnumMeta() as owner, str(member)) if member in owner.__members__:
                    return owner.__members__[member]
        cls, args = _resolved(record.name), self.restore(record.args)
        is_data_type = record.name in _DATA_TYPES or isinstance(cls, enum.EnumMeta)
        only_holds_arguments = cls in (functools.partial, collections.defaultdict)
        if record.name in TRUSTED_GLOBALS:
            instance = cls(*args) if record.is_call else cls.__new__(cls, *args)
        elif is_data_type and (only_holds_arguments or _is_plain_data(args)):
            instance = cls(*args)
        elif isinstance(cls, type) and not is_data_type and (not record.is_call or not args):
            instance = cls.__new__(cls, *args)
        else:
            raise _refusal(record.name)
        self._built[id(record)] = record, instance  # Its parts may refer back to it.
        for item in record.items:
            type(instance).append(instance, self.restore(item))
        for key, value in record.entries:
            instance[self.restore(key)] = self.restore(value)
        if record.state is not None:
            _set_state(instance, self.restore(record.state))
        return instance


def _set_state(instance: Any, state: Any) -> None:
    """Give an object its pickled state, as pickle does."""
    if hasattr(type(instance), "__setstate__"):
        type(instance).__setstate__(instance, state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)


def _read_checkpoint(f: Any, as_tensor: Callable[[np.ndarray], Any]) -> Any:
    is_path = isinstance(f, str | PathLike)
    data = b"" if is_path else f.read()
    with Path(f).open("rb") if is_path else io.BytesIO(data) as file:
        try:
            content = np.memmap(f, mode="r") if is_path else np.frombuffer(data, np.uint8)
            records = _read_records(file, content)
        except Exception as error:
            raise ValueError(
                f"{f} is damaged, or is no checkpoint that can be read here ({error}). Download or save it again."
            ) from None
    try:
        return _Restorer(as_tensor).restore(records)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(f"Cannot load {f}: {str(error).rstrip('.')}.") from error


def load(f: Any, map_location: Any = None, *pickle_options: Any, **options: Any) -> Any:
    """Read what `save` or `torch.save` wrote, or any safetensors file, with tensors as JAX arrays."""
    return _read_checkpoint(f, _as_wide_as_needed)
