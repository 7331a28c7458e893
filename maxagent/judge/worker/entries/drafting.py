"""The child that traces a reference at several shapes for the drafter. No candidate is ever imported here."""

import contextlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from maxagent.judge.protocol.replies import DraftedKernel, Drafts
from maxagent.judge.protocol.requests import DraftRequest
from maxagent.judge.protocol.task import Platform, Signature, Sizes, Task
from maxagent.judge.worker.inputs.workload_file import WorkloadFile
from maxagent.judge.worker.jaxpr import jaxprs
from maxagent.judge.worker.shrinking.dimensions import find_shrinkable_dimensions
from maxagent.kernels.hardware import AmdChip, TpuChip
from maxagent.kernels.worker.drafter import (
    Backend,
    CannotDraft,
    Cpu,
    KernelDraft,
    MosaicGpu,
    Tpu,
    TracedReference,
    draft,
)
from maxagent.kernels.worker.drafter.amd import draft_flydsl
from maxagent.kernels.worker.drafter.recurrence.associative import associative_scans_as_loops, interleaves

_VMEM_SHARE = 0.85  # The compiler keeps some for itself.
_SMALLEST_VMEM_MIB = 64


def write_drafts(request: DraftRequest) -> Drafts:
    """Have the drafter write kernels for the platform."""
    file, platform = WorkloadFile(request.seeded), request.platform
    with jaxprs.as_chip(platform):
        task = _with_dimensions(request.task, file)
        reference = _trace_reference(file, task, has_gradients=request.seeded.workload.grad)
        kernels = _drafts_of_associative_scans(request, file, task, reference)
    try:
        is_amd = isinstance(platform.chip, AmdChip)
        kernels += draft_flydsl(reference) if is_amd else draft(reference, _backend_for(platform))
    except CannotDraft as reason:
        if not kernels:
            return Drafts(reason=str(reason))
    distinct = {kernel.source: kernel.summary for kernel in kernels}
    return Drafts(kernels=[DraftedKernel(source=source, summary=summary) for source, summary in distinct.items()])


def _drafts_of_associative_scans(
    request: DraftRequest, file: WorkloadFile, task: Task, reference: TracedReference
) -> list[KernelDraft]:
    """Trace the reference again with its associative scans as loops, and keep the drafts that have those in kernels."""
    if request.platform.name != "tpu" or not any(map(interleaves, jaxprs.all_equations(reference.traces[0].jaxpr))):
        return []
    with associative_scans_as_loops():
        as_loops = _trace_reference(file, task, has_gradients=request.seeded.workload.grad)
    try:
        return [
            kernel for kernel in draft(as_loops, _backend_for(request.platform)) if "lax.scan(" not in kernel.source
        ]
    except CannotDraft:
        return []


def _backend_for(platform: Platform) -> Backend:
    if platform.name == "cuda":
        return MosaicGpu()
    vmem_mib = platform.chip.vmem_mib if isinstance(platform.chip, TpuChip) else _SMALLEST_VMEM_MIB
    usable_mib = int(_VMEM_SHARE * vmem_mib)
    return Cpu(usable_mib) if platform.name == "cpu" else Tpu(usable_mib)


def _with_dimensions(task: Task, file: WorkloadFile) -> Task:
    """A task for a device comes without its shrinkable dimensions, from which the drafter learns the sizes' roles."""
    if task.dimensions:
        return task
    known = enumerate(task.known_inputs())
    integers = {index: array for index, array in known if array is not None and array.dtype.kind in "biu"}
    dimensions = find_shrinkable_dimensions(file, task.full, file.trace(task.full), integers)
    return task.model_copy(update={"dimensions": dimensions})


def _probe_shapes(task: Task) -> list[Sizes]:
    """The full shape, and each dimension alone at two sizes, which tell a multiple from a sum."""
    probes: list[Sizes] = [{}]
    for name, dimension in task.dimensions.items():
        alone = [{name: size} for size in sorted(dimension.extents, reverse=True)]
        # One that must stay a multiple of another may be able to shrink only together with it.
        together = [
            sizes | {other: size}
            for sizes in alone
            for other in dimension.exceeds
            for size in sorted(task.dimensions[other].extents, reverse=True)
            if size * dimension.full == sizes[name] * task.dimensions[other].full
        ]
        probes += (_possible(task, alone) or _possible(task, together))[:2]
    return probes


def _possible(task: Task, shapes: Sequence[Sizes]) -> list[Sizes]:
    possible = []
    for sizes in shapes:
        with contextlib.suppress(ValueError):
            task.at(sizes)
            possible.append(sizes)
    return possible


def _trace_reference(file: WorkloadFile, task: Task, *, has_gradients: bool) -> TracedReference:
    """Trace the forward pass, and with `has_gradients` the backward pass, at each of the probe shapes."""
    function = file.module._forward if has_gradients else file.module.workload
    probes = _probe_shapes(task)
    forward_traces, backward_traces = [], []
    for sizes in probes:
        whole = task.at(sizes)
        signature = _without_cotangents(whole) if has_gradients else whole
        with file.at(sizes):
            forward_traces.append(jaxprs.trace(function, signature))
            if has_gradients:
                arrays, count = jaxprs.abstract(whole.inputs), len(signature.inputs)
                forward = jaxprs.over_arrays(function, signature.static_inputs)
                backward_traces.append(traced_with_gradients(forward, arrays[:count], arrays[count:]))
    names = _argument_names(function, len(signature.inputs) + len(signature.static_inputs))
    sizes_by_name = _named_sizes(task, probes)
    config_keys = [name for name in sizes_by_name if f"CONFIG[{name}]" in task.dimensions]
    primitives = primitives_of(forward_traces[0])
    return TracedReference(
        forward_traces, names, signature.static_inputs, sizes_by_name, backward_traces, config_keys, primitives
    )


def primitives_of(traced: Any) -> set[str]:
    """The names of all that a trace uses. JAX's rules for a softmax give its true derivative, so they do not count."""
    equations = jaxprs.all_equations(traced.jaxpr)
    return {equation.primitive.name for equation in equations if not _is_softmax_rule(equation)}


def _is_softmax_rule(equation: Any) -> bool:
    if equation.primitive.name != "custom_jvp_call":
        return False
    name, _, place = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info.partition(" at ")
    return name in ("_softmax", "_logsumexp_impl") and "jax/_src/" in place


def _named_sizes(task: Task, probes: list[Sizes]) -> dict[str, list[int]]:
    """The value, at each probe shape, of every size that the workload's file names. `CONFIG[seq]` is called `seq`."""
    named = {name: full for name, full in task.full_sizes.items() if " " not in name}  # The others are "axes of 64".
    return {
        re.sub(r"^CONFIG\[|\]$", "", name): [sizes.get(name, full) for sizes in probes] for name, full in named.items()
    }


def _without_cotangents(signature: Signature) -> Signature:
    scalars = dict(sorted(signature.static_inputs.items())[:-1])
    return Signature(inputs=signature.inputs[: -signature.count_cotangents()], static_inputs=scalars, outputs=[])


def traced_with_gradients(forward: Callable[..., list[Any]], inputs: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """Trace a function from the inputs, followed by the cotangents, to the outputs and the float inputs' gradients."""
    count = len(inputs)

    def floats(arrays: Any) -> list[Any]:
        return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]

    def with_floats_apart(*arrays: Any) -> Any:
        outputs = forward(*arrays)
        return floats(outputs), outputs

    def both(*arrays: Any) -> Any:
        _, pull_back, outputs = jax.vjp(with_floats_apart, *arrays[:count], has_aux=True)
        return outputs, floats(pull_back(list(arrays[count:])))

    return jax.make_jaxpr(both)(*inputs, *cotangents)


def _argument_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first `count` arguments. Those that `*inputs` takes are each called "array"."""
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in positional][:count]
    return names + ["array"] * (count - len(names))
