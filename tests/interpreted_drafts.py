"""Drafting in this process, and running the drafts through XLA against their references."""

import jax
import numpy as np

from maxagent.judge.worker.jaxpr import rewrites
from maxagent.judge.worker.jaxpr.ref_views import with_plain_loads
from maxagent.kernels.knobs import read_knobs, write_knobs
from maxagent.kernels.worker.drafter import Tpu, TracedReference, draft
from maxagent.kernels.worker.drafter.reading import read_graph


def drawn(*shapes, dtype=np.float32):
    generator = np.random.default_rng(0)
    return [(generator.normal(size=shape) / 2).astype(dtype) for shape in shapes]


def drafts(function, inputs, vmem_mib=64):
    reference = TracedReference([jax.make_jaxpr(function)(*inputs)], list("abcdefg"[: len(inputs)]))
    return draft(reference, Tpu(vmem_mib))


def traced(source, inputs, **knobs):
    """With these knobs, and otherwise its smallest blocks, so that every grid axis has several steps."""
    source = write_knobs(source, {knob.name: min(knob.choices) for knob in read_knobs(source)} | knobs)
    exec(source, names := {})
    return jax.make_jaxpr(names["workload"])(*inputs)


def compiled(source, inputs, **knobs):
    program = with_plain_loads(traced(source, inputs, **knobs))
    interpreted = rewrites.with_kernels(program, lambda kernel: rewrites.with_params(kernel, interpret=True))
    return jax.jit(interpreted)


def assert_same(source, function, *input_lists, tolerance=1e-4, **knobs):
    kernel, reference = compiled(source, input_lists[0], **knobs), jax.jit(function)
    for inputs in input_lists:
        for got, wanted in zip(kernel(*inputs), jax.tree.leaves(reference(*inputs)), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
            got, wanted = np.asarray(got, np.float32), np.asarray(wanted, np.float32)
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * largest)


def graph_of(function, shapes, dtype=np.float32):
    return read_graph([jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))])


def with_sizes(arrays, *size_lists):
    return [[*arrays, np.array(sizes, np.int32)] for sizes in size_lists]
