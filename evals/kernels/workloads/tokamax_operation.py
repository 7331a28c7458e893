"""One of tokamax's operations with the arguments and configuration of an autotuning record.

tokamax must be on `PYTHONPATH`, and needs Python 3.12 or newer.
"""

import contextlib
import functools
import importlib.util
import json
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

# Only the operations' own modules are needed. The package around them imports a profiler and kernels for GPUs.
if "tokamax" not in sys.modules:
    sys.modules["tokamax"] = importlib.util.module_from_spec(importlib.util.find_spec("tokamax"))
    sys.modules.update(dict.fromkeys(("xprof", "xprof.cli", "xprof.cli.tools"), mock.MagicMock()))
SETTINGS = {}  # `operation` is a module and a class. `call` and `timings` are the record, as its file has it.


@functools.cache
def _recorded():
    """The operation, its configuration, and its arguments with abstract arrays in them."""
    module, name = SETTINGS["operation"].split(":")
    operation = getattr(importlib.import_module(f"tokamax._src.ops.{module}"), name)()
    reader = importlib.import_module("tokamax._src.autotuning.cache")._get_cache_adapter(operation)
    ((arguments, timings),) = reader.validate_json(json.dumps({SETTINGS["call"]: SETTINGS["timings"]})).items()
    return operation, timings.fastest_config, dict(arguments)


def _is_array(leaf):
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _as_in_newer_jax():
    """tokamax was written for a JAX that names the mesh differently, and wraps a pipeline's indices in a step."""
    if hasattr(pltpu, "TensorCoreMesh"):
        return contextlib.nullcontext()
    usual = pltpu.emit_pipeline

    def emit_pipeline(body, **options):
        def with_step(indices, *refs):
            return body(types.SimpleNamespace(index=indices), *refs)

        return usual(with_step if options.get("_explicit_indices") else body, **options)

    names = {"TensorCoreMesh": pltpu.create_tensorcore_mesh, "emit_pipeline": emit_pipeline}
    return mock.patch.multiple(pltpu, create=True, **names)


def create_inputs():
    # Group sizes come with their values. Nothing else that is timed here depends on any.
    arrays = filter(_is_array, jax.tree.leaves(_recorded()[2]))
    return tuple(
        jnp.ones(array.shape, array.dtype) if isinstance(array, jax.ShapeDtypeStruct) else array for array in arrays
    )


def workload(*arrays):
    operation, config, arguments = _recorded()
    remaining = iter(arrays)
    given = jax.tree.map(lambda leaf: next(remaining) if _is_array(leaf) else leaf, arguments)
    with _as_in_newer_jax():
        return operation._fwd(**given, config=config)
