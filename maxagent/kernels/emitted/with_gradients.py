"""Making a `workload` return its gradients too.

All that follows this docstring is appended to a user's file. So it imports only inside its function, and defines no
name but that function's.
"""
# mypy: allow-untyped-defs


def _with_gradients(forward):
    """Wrap `forward`. The new arguments are its own, a cotangent for each float output, and the count of those."""
    import jax

    def is_float(value):
        return hasattr(value, "dtype") and jax.numpy.issubdtype(value.dtype, jax.numpy.inexact)

    def both(*arguments):
        count = int(arguments[-1])
        inputs, cotangents = arguments[: -count - 1], arguments[-count - 1 : -1]
        leaves, structure = jax.tree.flatten(inputs)

        def of_floats(*floats):
            remaining = iter(floats)
            given = jax.tree.unflatten(structure, [next(remaining) if is_float(leaf) else leaf for leaf in leaves])
            outputs = jax.tree.leaves(forward(*given))
            return list(filter(is_float, outputs)), [output for output in outputs if not is_float(output)]

        outputs, pull_back, others = jax.vjp(of_floats, *filter(is_float, leaves), has_aux=True)
        return outputs, others, pull_back(list(cotangents))

    is_running = False

    def workload(*arguments, **options):
        # A custom gradient's rules often call the file's `workload` by its name, and mean the forward pass.
        nonlocal is_running
        if is_running:
            return forward(*arguments, **options)
        is_running = True
        try:
            return both(*arguments)
        finally:
            is_running = False

    return workload
