"""The child that traces a reference at several shapes for the drafter. No candidate is ever imported here."""

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from maxagent.judge.protocol.task import Platform, SeededWorkload, Signature, Sizes, Task
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.shrinking.dimensions import find_shrinkable_dimensions
from maxagent.kernels.hardware import TpuChip
from maxagent.kernels.worker.drafter import CannotDraft, TracedReference, draft

_VMEM_SHARE = 0.85  # The compiler keeps some for itself.
_SMALLEST_VMEM_MIB = 64


def write_drafts(origin: dict[str, Any], task: dict[str, Any], platform: dict[str, Any]) -> dict[str, Any]:
    file, known, target = WorkloadFile(SeededWorkload(**origin)), Task(**task), Platform(**platform)
    with jaxprs.as_chip(target):
        if not known.dimensions:
            integers = {
                index: array
                for index, array in enumerate(known.known_inputs())
                if array is not None and array.dtype.kind in "biu"
            }
            known.dimensions = find_shrinkable_dimensions(file, known.full, file.trace(known.full), integers)
        reference = _reference(file, known, has_gradients=origin["workload"]["grad"])
    vmem = target.chip.vmem_mib if isinstance(target.chip, TpuChip) else _SMALLEST_VMEM_MIB
    try:
        return {"drafts": [vars(one) for one in draft(reference, int(_VMEM_SHARE * vmem), target.name == "cpu")]}
    except CannotDraft as reason:
        return {"drafts": [], "reason": str(reason)}


def _probes(task: Task) -> list[Sizes]:
    """The full shape, and each dial alone at two settings, which tell a multiple from a sum."""
    probes: list[Sizes] = [{}]
    for name, dial in task.dimensions.items():
        settings = []
        for size in sorted(dial.extents, reverse=True):
            with contextlib.suppress(ValueError):
                task.at({name: size})
                settings.append({name: size})
        probes += settings[:2]
    return probes


def _reference(file: WorkloadFile, task: Task, *, has_gradients: bool) -> TracedReference:
    function = file.module._forward if has_gradients else file.module.workload
    probes, traces, backward = _probes(task), [], []
    for sizes in probes:
        whole = task.at(sizes)
        signature = _without_cotangents(whole) if has_gradients else whole
        with file.at(sizes):
            traces.append(jaxprs.trace(function, signature))
            if has_gradients:
                backward.append(jax.make_jaxpr(_backward(function, signature))(*jaxprs.abstract(whole.inputs)))
    names = {
        re.sub(r"^CONFIG\[|\]$", "", name): (name, dial.full)
        for name, dial in task.dimensions.items()
        if " " not in name
    }
    values = {short: [sizes.get(name, full) for sizes in probes] for short, (name, full) in names.items()}
    count = len(signature.inputs) + len(signature.static_inputs)
    return TracedReference(traces, _argument_names(function, count), signature.static_inputs, values, backward)


def _without_cotangents(signature: Signature) -> Signature:
    *statics, (_, count) = sorted(signature.static_inputs.items())
    return Signature(inputs=signature.inputs[: -int(count)], static_inputs=dict(statics), outputs=[])


def _backward(function: Callable[..., Any], signature: Signature) -> Callable[..., Any]:
    forward, count = jaxprs.over_arrays(function, signature.static_inputs), len(signature.inputs)

    def floats(arrays: Any) -> list[Any]:
        return [one for one in arrays if jnp.issubdtype(one.dtype, jnp.floating)]

    def backward(*arrays: Any) -> Any:
        return floats(jax.vjp(lambda *inputs: floats(forward(*inputs)), *arrays[:count])[1](list(arrays[count:])))

    return backward


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return [*named, *["array"] * count][:count]
