"""Making a `create_inputs` draw cotangents too.

All that follows this docstring is appended to a user's file. So it imports only inside its function, and defines no
name but that function's.
"""
# mypy: allow-untyped-defs


def _with_cotangents(create, forward):
    """Wrap `create`. The count of the cotangents is text, so that the judge does not take it for a size."""
    import functools

    import jax

    @functools.wraps(create)
    def create_all(**options):
        drawn = create(**options)
        inputs = tuple(drawn) if isinstance(drawn, tuple | list) else (drawn,)
        outputs = jax.tree.leaves(jax.eval_shape(lambda: forward(*inputs)))
        floats = [output for output in outputs if jax.numpy.issubdtype(output.dtype, jax.numpy.inexact)]
        if not floats:
            raise TypeError("--grad needs a workload that returns floats")
        keys = jax.random.split(jax.random.key(271828), len(floats))
        cotangents = [jax.random.normal(key, like.shape, like.dtype) for key, like in zip(keys, floats, strict=True)]
        return *inputs, *cotangents, str(len(floats))

    return create_all
