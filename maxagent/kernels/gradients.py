"""`--grad`: a workload and its kernels are judged on their outputs and their gradients together.

Text is appended to both files, so that their line numbers stay and the judge needs to know nothing of it.
"""

_WITH_GRADIENTS = """

def _with_gradients(forward):
    import jax

    def is_float(value):
        return hasattr(value, "dtype") and jax.numpy.issubdtype(value.dtype, jax.numpy.inexact)

    def both(*arguments):
        count = int(arguments[-1])
        inputs, cotangents = arguments[: -count - 1], arguments[-count - 1 : -1]

        def of_floats(*floats):
            remaining = iter(floats)
            outputs = jax.tree.leaves(forward(*(next(remaining) if is_float(one) else one for one in inputs)))
            return list(filter(is_float, outputs)), [one for one in outputs if not is_float(one)]

        outputs, pull_back, others = jax.vjp(of_floats, *filter(is_float, inputs), has_aux=True)
        return outputs, others, pull_back(list(cotangents))

    return both


_forward, workload = workload, _with_gradients(workload)
"""
_WITH_COTANGENTS = """

def _with_cotangents(create):
    import functools

    import jax

    @functools.wraps(create)
    def create_all(**options):
        drawn = create(**options)
        inputs = tuple(drawn) if isinstance(drawn, (tuple, list)) else (drawn,)
        outputs = jax.tree.leaves(jax.eval_shape(lambda: _forward(*inputs)))
        floats = [one for one in outputs if jax.numpy.issubdtype(one.dtype, jax.numpy.inexact)]
        if not floats:
            raise TypeError("--grad needs a workload that returns floats")
        keys = jax.random.split(jax.random.key(271828), len(floats))
        cotangents = [jax.random.normal(key, one.shape, one.dtype) for key, one in zip(keys, floats)]
        return *inputs, *cotangents, str(len(floats))

    return create_all


create_inputs = _with_cotangents(create_inputs)
if "get_flops" in globals():  # Each product forward is two more backward.
    _forward_flops, get_flops = get_flops, lambda: 3 * _forward_flops()
"""


def kernel_with_gradients(source: str) -> str:
    return source + _WITH_GRADIENTS


def workload_with_gradients(source: str) -> str:
    """Its inputs end with a cotangent for each float output, and then their count as text."""
    return source + _WITH_GRADIENTS + _WITH_COTANGENTS
