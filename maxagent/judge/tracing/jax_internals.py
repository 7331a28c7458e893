"""Everything that the judge takes from JAX's private modules, so that a new JAX release breaks one file."""

import contextlib
import functools
import types
from typing import Any
from unittest import mock

import numpy as np
from jax._src import callback, source_info_util, tree_util
from jax._src.core import new_jaxpr_eqn
from jax._src.lib import xla_client
from jax._src.linear_util import DebugInfo

__all__ = ["DebugInfo", "new_jaxpr_eqn"]


def is_for_tracing(tree: Any) -> bool:
    """Whether a `PyTreeDef` is of the registry that knows Pallas's transformed references. The two do not mix."""
    try:
        tree_util.treedef_tuple([tree])
    except ValueError:
        return True
    return False


def tree_node(node_data: Any, children: list[Any], for_tracing: bool) -> Any:
    registry = tree_util.tracing_registry if for_tracing else tree_util.default_registry
    return tree_util.PyTreeDef.from_node_data_and_children(registry, node_data, children)


def line_in(file_name: str, source_info: Any) -> int:
    """The innermost line of that file which led to an equation, or 0."""
    frames = source_info_util.user_frames(source_info.traceback)
    return next((frame.start_line for frame in frames if frame.file_name.endswith(file_name)), 0)


_TRACEBACK = xla_client.Traceback.get_traceback


@functools.cache
def origin(file_name: str, line: int) -> Any:
    """Source information that points at a line. JAX only makes it for running code, so some is given that address."""
    one_line = (lambda: _TRACEBACK()).__code__.replace(co_filename=file_name, co_firstlineno=line, co_name="kernel")
    return source_info_util.new_source_info().replace(traceback=types.FunctionType(one_line, globals())())


def gpu_interpreter(detect_races: bool) -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=detect_races)


def callbacks_on_numpy() -> contextlib.AbstractContextManager[Any]:
    """The TPU interpreter calls back for every load and store. Wrapping each index in a JAX array doubles its time."""

    def call(*operands: Any, callback: Any, **_: Any) -> Any:
        return tree_util.tree_map(np.asarray, callback(*map(np.array, operands)))

    return mock.patch.object(callback, "io_callback_impl", call)


def warm_up() -> None:
    """Import what Pallas otherwise imports on first use, for the sake of processes forked from this one."""
    import jax._src.pallas.mosaic.interpret.interpret_pallas_call
    import jax._src.pallas.mosaic.pallas_call_registration
    import jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call
    import jax._src.pallas.mosaic_gpu.pallas_call_registration  # noqa: F401
