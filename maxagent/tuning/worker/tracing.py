"""Tracing a thin kernel file, to tell which of its variants are the same program."""

import contextlib
import hashlib
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from maxagent.judge.worker.public import as_chip, import_source, kernel_over_leaves, rebuild_structure, trace
from maxagent.kernels.gradients import kernel_with_gradients
from maxagent.tuning.protocol import KernelRequest


def import_kernel(request: KernelRequest, source: str) -> types.ModuleType:
    with as_chip(request.platform):
        return import_source("kernel", kernel_with_gradients(source) if request.grad else source)


def program_digest(request: KernelRequest, module: types.ModuleType) -> str:
    """Trace an imported kernel at the full shape, and hash its program."""
    tree = request.task.input_tree
    with as_chip(request.platform):
        structure = rebuild_structure(tree, request.source) if tree else None
        traced = trace(kernel_over_leaves(module.workload, structure), request.task.full)
    return hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", str(traced)).encode()).hexdigest()


@contextlib.contextmanager
def profiled(see: Callable[[types.FrameType, str, Any], None]) -> Iterator[None]:
    """Show `see` each call and each return."""
    sys.setprofile(see)
    try:
        yield
    finally:
        sys.setprofile(None)
